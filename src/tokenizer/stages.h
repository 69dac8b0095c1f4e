/* The way from a text to its words: added tokens, normalisers and pre-tokenisers as one list of
 * stages. Each rewrites a piece of text or splits it, and hands the results to the next. */
#pragma once

#include "tokenizer/added.h"
#include "tokenizer/bpe.h"
#include "tokenizer/normal_forms.h"

typedef enum {
    STAGE_ADDED,
    STAGE_FORM,
    STAGE_STRIP,
    STAGE_PREFIX,
    STAGE_REPLACE,
    STAGE_SPELL, /* each byte becomes its byte_spelling */
    STAGE_SPLIT,
} stage_kind;

/* What becomes of a delimiter. */
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_WITH_PREVIOUS,
    SPLIT_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_rule;

typedef struct {
    stage_kind kind;
    const added_set *added;
    normal_form form;
    bool left, right;              /* where to strip */
    text_span content;             /* to put before a piece, or in place of a match; borrowed */
    bool unless_there, first_only; /* of a prefix */
    text_pattern *pattern;
    split_rule rule;
    bool invert; /* the delimiters are what does not match */
} text_stage;

enum { MAX_STAGES = 48 };

typedef struct {
    text_stage stages[MAX_STAGES];
    int count;
} stage_list;

/* Each adds to the list, which then borrows from `part`. */
moiety_status stages_read_normalizer(stage_list *list, const json_object *part, moiety_error *err);
moiety_status stages_read_pre_tokenizer(stage_list *list, const json_object *part,
                                        moiety_error *err);
moiety_status stages_add(stage_list *list, text_stage stage, moiety_error *err);
void stages_free(stage_list *list);

typedef struct {
    const char *text;
    size_t size;
    size_t head; /* how many bytes come from the first character of the whole text */
    int depth;   /* for this many stages it only continues a piece that was cut */
} text_piece;

text_piece whole_text(const char *text, size_t size);

/* One thread's memory. All zero but for the matcher is a new one. */
typedef struct {
    matcher *matcher;
    byte_buffer rewritten[MAX_STAGES];
    bpe_memory bpe;
    int64_t growth; /* that the piece under way has left, in bytes */
    moiety_status status;
    moiety_error refusal;
} workbench;

workbench *workbench_new(void); /* NULL without memory */
void workbench_free(workbench *w);

/* A limit that was passed, or a lack of memory in `out` or in a search, since it was renewed. */
moiety_status workbench_status(const workbench *w, const byte_buffer *out, moiety_error *err);
void workbench_renew(workbench *w);

/* Adds the ids of a piece to `out` or, without a model, the text of its words. */
void stages_run(const stage_list *list, const bpe_model *model, workbench *w, text_piece piece,
                byte_buffer *out);

/* How many bytes all of a tokenizer's steps together may add to a text of this size. */
size_t most_growth(size_t size);
moiety_status refuse_growth(moiety_error *err);

/* Adds a text with `content` in place of each match, but stops once `out` has more than `most`
 * bytes. Returns how many of the bytes that it added come from the text's first `head`. */
size_t add_replaced(byte_buffer *out, size_t most, const text_pattern *pattern, matcher *m,
                    text_span content, text_piece piece);

/* A place where a text can be cut without changing its ids. */
typedef struct {
    size_t at;
    int depth; /* of the piece that starts there */
} text_cut;

/* The first from the byte `from` on, which is not 0; or else all zero. */
text_cut stages_find_cut(const stage_list *list, const bpe_model *model, matcher *m,
                         const char *text, size_t size, size_t from);
