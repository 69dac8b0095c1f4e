/* The keys of a run file, as a table, and how each kind of value is read. */
#pragma once

#include "formats/yaml.h"
#include "train/run.h"

typedef enum {
    KEY_INTEGER, /* int64_t */
    KEY_OR_AUTO, /* int64_t, or AUTO */
    KEY_NUMBER,  /* double */
    KEY_PAIR,    /* double[2] */
    KEY_FLAG,    /* bool */
    KEY_CHOICE,  /* int: an index into `choices` */
    KEY_PATH,    /* char * */
    KEY_PATHS,   /* text_list */
} key_kind;

typedef struct {
    const char *name;
    key_kind kind;
    size_t offset;
    double least, most;  /* of a number, or of the length of a list */
    const char *choices; /* separated by a comma and a space */
    const char *example; /* only a key that must be given has one */
    bool decides_result;
    bool per_rank; /* it may differ between ranks; for a path, only the content must be the same */
} run_key;

/* NULL past the last. model.config and model.stack are not among them: their keys are the model's.
 */
const run_key *run_key_at(size_t index);

extern const moiety_run run_defaults;

/* A null value puts the default back. The message of a failure starts with the key's name. */
moiety_status run_key_assign(moiety_run *run, const run_key *key, yaml_document_t *document,
                             const yaml_node_t *value, moiety_error *err);

/* Frees the key's value, and puts the default back. */
void run_key_reset(moiety_run *run, const run_key *key);

/* Refuses a key that is not in the table, and names the one that was meant, if any is likely. */
moiety_status run_refuse_unknown(const char *name, moiety_error *err);

/* Refuses a path that only a shell could expand. For after the overrides, which may replace it. */
moiety_status run_check_paths(const moiety_run *run, moiety_error *err);

/* A copy of a path, with ~/ spelled out. NULL without memory. */
char *expand_home(const char *path);
