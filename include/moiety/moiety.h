/* The public interface of libmoiety: train, load, copy, evaluate and sample Mixture-of-Experts
 * models.
 *
 * The library never prints, exits or keeps global state. Objects are independent of each other
 * unless an entry says that one is borrowed; use each from one thread at a time. Every `_free`
 * accepts NULL, and every `*out` is NULL after a failure.
 *
 * A release that changes the layout of a struct raises the soname, and programs must then be
 * recompiled. Zero will be the default of any added field, so initialize each struct with {0}. */
#ifndef MOIETY_MOIETY_H
#define MOIETY_MOIETY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define MOIETY_API __attribute__((visibility("default")))
#else
#define MOIETY_API
#endif

/* ---- Errors ---- */

/* A later release may add more. Any but 0 is a failure. */
typedef enum moiety_status {
    MOIETY_OK = 0,
    MOIETY_BAD_INPUT = 1, /* a setting or a file is wrong, or the model cannot fit in memory */
    MOIETY_NO_MEMORY = 2, /* an allocation failed */
    MOIETY_IO_FAILED = 3, /* the system failed a read or a write */
    MOIETY_DIVERGED = 4,  /* numbers stopped being finite */
    MOIETY_RANK_LOST = 5, /* another rank does not answer: report it, and call moiety_comm_abort */
    MOIETY_DAMAGED = 6,   /* a checkpoint or a serialized model is not as it was written */
    MOIETY_DEVICE_FAILED = 7, /* a GPU or its driver did */
    MOIETY_INTERRUPTED = 8,   /* by moiety_trainer_interrupt; the trainer is sound */
} moiety_status;

/* Filled by a call that fails, with the place, the cause and the mend. May be NULL. */
typedef struct moiety_error {
    char message[2048];
} moiety_error;

/* Hears how much of a long call's work is done. */
typedef void (*moiety_progress_callback)(void *user, int64_t done, int64_t total);

/* The library's version, such as "0.1.0". */
MOIETY_API const char *moiety_version(void);

/* The CPU instruction sets that this build runs on this machine, fastest first; NULL past the
 * last. The first is used unless the environment variable MOIETY_ISA names another. */
MOIETY_API const char *moiety_instruction_set(size_t index);

/* ---- Ranks ---- */

/* The processes of one job. NULL stands for a process that is alone.
 *
 * Every rank must make the same *collective* calls in the same order. All then get the same status
 * and message, except that MOIETY_RANK_LOST reaches only those that still answer: at first just the
 * lowest of them, so that it is reported once. */
typedef struct moiety_comm moiety_comm;

/* Joins the job that mpiexec or srun started, initialising MPI unless the program has. `*out` is
 * NULL if there is no launcher or no other rank. Where Open MPI has tied the calling thread to one
 * core without being asked, this unties it. Call it once, and from the main thread. */
MOIETY_API moiety_status moiety_comm_open(moiety_comm **out, moiety_error *err);

MOIETY_API int moiety_comm_rank(const moiety_comm *world);
MOIETY_API int moiety_comm_size(const moiety_comm *world);

/* Collective: gives all ranks the status and message of the lowest that failed. Call it after
 * anything that can fail on one rank alone, so that the others do not wait for it. */
MOIETY_API moiety_status moiety_comm_agree(moiety_comm *world, moiety_status status,
                                           moiety_error *err);

/* Collective: leaves the job and frees `world`. If a rank is lost, it does neither. */
MOIETY_API moiety_status moiety_comm_close(moiety_comm *world, moiety_error *err);

/* Has the launcher end all of the job's processes, this one too. Returns only if it is alone. */
MOIETY_API void moiety_comm_abort(moiety_comm *world, int exit_status);

/* ---- Training ---- */

/* The settings of a training run: a run file with its overrides. */
typedef struct moiety_run moiety_run;

/* Reads a run file and applies `key=value` overrides in order. Free with moiety_run_free. */
MOIETY_API moiety_status moiety_run_load(moiety_run **out, const char *path,
                                         const char *const *overrides, size_t override_count,
                                         moiety_error *err);
MOIETY_API void moiety_run_free(moiety_run *run);

/* Says whether `name` is a key of a run file, is near one, or is what another trainer calls a
 * setting. If so, `advice` tells the user what to write, as in "did you mean optimizer.lr?". */
MOIETY_API bool moiety_run_suggest_key(const char *name, moiety_error *advice);

/* Lets the run resume a checkpoint that other settings or data made, as long as its tensors fit. */
MOIETY_API void moiety_run_accept_changes(moiety_run *run);

/* Has `report` hear how many bytes of the data are done, if opening a trainer has to tokenize it.
 */
MOIETY_API void moiety_run_watch_tokenizing(moiety_run *run, moiety_progress_callback report,
                                            void *user);

typedef struct moiety_trainer moiety_trainer;

/* Opens a run, from the newest whole checkpoint in its output folder if there is one.
 *
 * Collective. All input is checked before anything but the cache of token ids is written. `run` and
 * `world` are borrowed and must outlive the trainer. Free `*out` with moiety_trainer_free. */
MOIETY_API moiety_status moiety_trainer_open(moiety_trainer **out, const moiety_run *run,
                                             moiety_comm *world, moiety_error *err);

/* True once the last step is taken and saved. */
MOIETY_API bool moiety_trainer_done(const moiety_trainer *trainer);

/* Collective: takes one optimizer step, logs it, and validates and saves when they are due. After
 * a failure other than MOIETY_INTERRUPTED, the newest checkpoint is whole, and the trainer may only
 * be freed. If a data file has changed, it saves the last finished step and fails.
 *
 * Unless it is the last step's, a save may go on in a thread after this returns. A later step or
 * moiety_trainer_wait reports its failure. */
MOIETY_API moiety_status moiety_trainer_step(moiety_trainer *trainer, moiety_error *err);

/* Has the moiety_trainer_step that is under way, or else the next, return MOIETY_INTERRUPTED on all
 * ranks within moments. The trainer is then at its last finished step, and can be saved or go on.
 * If that step's validation was interrupted, the next moiety_trainer_step does only that.
 *
 * One rank's call is enough. A signal handler or another thread may make it. */
MOIETY_API void moiety_trainer_interrupt(moiety_trainer *trainer);

/* Collective: waits until a save that is going on is whole, or reports its failure, after which the
 * trainer is as after one of moiety_trainer_save. moiety_trainer_free waits too, but in silence. */
MOIETY_API moiety_status moiety_trainer_wait(moiety_trainer *trainer, moiety_error *err);

/* Collective: saves a checkpoint now, unless this step has one, and waits until it is whole. After
 * a failure the newest is whole and, unless a rank is lost, the trainer can go on. */
MOIETY_API moiety_status moiety_trainer_save(moiety_trainer *trainer, moiety_error *err);

/* Collective, for a job whose launcher kills it soon after a signal. From now on, if all ranks are
 * interrupted and then killed within a save, forked processes complete that save. A job that opens
 * the folder meanwhile waits for them. On GPUs it has no effect. */
MOIETY_API moiety_status moiety_trainer_protect_saves(moiety_trainer *trainer, moiety_error *err);

/* A field of the latest line of metrics.jsonl, or one of "step", "last_step" (where this trainer
 * will stop), "parameters", "trainable_parameters" and "active_parameters". NaN when there is no
 * such value. */
MOIETY_API double moiety_trainer_value(const moiety_trainer *trainer, const char *name);

/* Counts, from zero, where this rank's time goes in the steps from now on. That slows a GPU. */
MOIETY_API void moiety_trainer_start_profile(moiety_trainer *trainer);

/* The name of the index-th part of a step, with its seconds so far; NULL past the last. The parts
 * are for people to read, and can differ in another version. */
MOIETY_API const char *moiety_trainer_profile(const moiety_trainer *trainer, size_t index,
                                              double *seconds);

/* The folder of the newest checkpoint, or NULL before the first. Valid until the next step. A save
 * that is still going on does not count yet, and may prune this one. */
MOIETY_API const char *moiety_trainer_checkpoint(const moiety_trainer *trainer);

/* The oldest remark for the user that has not been read yet, such as a default that was taken or
 * an update that was skipped; NULL when there is none. Valid until the next call. */
MOIETY_API const char *moiety_trainer_next_note(moiety_trainer *trainer);

MOIETY_API void moiety_trainer_free(moiety_trainer *trainer);

/* ---- Planning ---- */

/* What a run would cost on each layout of a number of ranks. */
typedef struct moiety_plan moiety_plan;

/* Reads the model's config, and neither its weights nor the data. The recommended layout is the
 * fastest that needs at most `memory` bytes on any rank (0: no limit). Free with moiety_plan_free.
 */
MOIETY_API moiety_status moiety_plan_make(moiety_plan **out, const moiety_run *run, int ranks,
                                          double memory, moiety_error *err);
MOIETY_API void moiety_plan_free(moiety_plan *plan);

/* A remark for the user, such as a default that was taken; NULL past the last. */
MOIETY_API const char *moiety_plan_note(const moiety_plan *plan, size_t index);

MOIETY_API size_t moiety_plan_layout_count(const moiety_plan *plan);

/* A field of one layout in the JSON of `moiety plan`, such as "ep" or "memory"; or "recommended".
 * True is 1. NaN when there is no such value. */
MOIETY_API double moiety_plan_value(const moiety_plan *plan, size_t index, const char *name);

/* ---- Trained models ---- */

typedef struct moiety_model moiety_model;

/* Loads a Hugging Face folder, a model in the local hub cache by its name, or the newest checkpoint
 * of a run's output folder. `threads` is 0 for every available core. A checkpoint's weights are
 * held to their checksums. Free with moiety_model_free. */
MOIETY_API moiety_status moiety_model_load(moiety_model **out, const char *folder, int threads,
                                           moiety_error *err);
MOIETY_API void moiety_model_free(moiety_model *model);

/* Replaces the model's tokenizer by `bytes`, a tokenizer.json, its folder or a name in the hub
 * cache. A model that has none refuses text until then, unless its vocabulary is the 256 bytes. A
 * failure leaves the model as it was. */
MOIETY_API moiety_status moiety_model_set_tokenizer(moiety_model *model, const char *tokenizer,
                                                    moiety_error *err);

/* A model reads either text or images, and has 0 for the other. */
MOIETY_API int64_t moiety_model_vocab_size(const moiety_model *model);
MOIETY_API int64_t moiety_model_class_count(const moiety_model *model);

/* Writes the next-token logits after each of `count` ids to `logits[count][vocab_size]`. */
MOIETY_API moiety_status moiety_model_logits(moiety_model *model, const int32_t *ids, size_t count,
                                             float *logits, moiety_error *err);

typedef struct moiety_evaluation {
    double loss;     /* mean cross-entropy in nats */
    int64_t tokens;  /* how many were predicted */
    int64_t seq_len; /* the length that was used */
    int64_t cut;     /* prompts with their completions that were longer, and lost their end */
} moiety_evaluation;

/* Measures the loss over all of the files that `data` names by path or glob, end to end, cut into
 * sequences of `seq_len`. With 0 that is the length the model was trained at or, when that is
 * unknown, at most 1024. `id_type`, such as "uint16", is the dtype of the ids in .bin files, and
 * may be NULL if there are none. `report`, which may be NULL, hears how many tokens are done. */
MOIETY_API moiety_status moiety_model_evaluate(moiety_model *model, const char *const *data,
                                               size_t data_count, const char *id_type,
                                               int64_t seq_len, moiety_progress_callback report,
                                               void *user, moiety_evaluation *result,
                                               moiety_error *err);

typedef struct moiety_classification {
    double loss;     /* mean cross-entropy in nats */
    double accuracy; /* the share of the images whose label is the likeliest class */
    int64_t images;
} moiety_classification;

/* Measures a classifier over all of the IDX or .npy files that `images` names by path or glob. Each
 * has a file in `labels` or, if that is empty, one whose name has "labels" in the place of
 * "images". `report`, which may be NULL, hears how many images are done. */
MOIETY_API moiety_status moiety_model_evaluate_images(moiety_model *model,
                                                      const char *const *images, size_t image_count,
                                                      const char *const *labels, size_t label_count,
                                                      moiety_progress_callback report, void *user,
                                                      moiety_classification *result,
                                                      moiety_error *err);

typedef struct moiety_sampling {
    int64_t max_tokens; /* at most this many new tokens */
    double temperature; /* 0: always the likeliest token */
    int64_t top_k;      /* draw among this many likeliest tokens; 0: all */
    double top_p;       /* and among the fewest that hold this much probability; 0 or 1: all */
    uint64_t seed;
} moiety_sampling;

/* Receives each new token and its `size` bytes of text, which need not be whole characters, and are
 * none for a token that waits for the next. Returns false to stop. */
typedef bool (*moiety_token_callback)(void *user, int32_t id, const char *text, size_t size);

/* Continues `prompt` until `max_tokens`, the model's end token, or the callback says stop. */
MOIETY_API moiety_status moiety_model_generate(moiety_model *model, const char *prompt,
                                               const moiety_sampling *sampling,
                                               moiety_token_callback emit, void *user,
                                               moiety_error *err);

/* ---- Copies ----
 *
 * A model is plain data: it has no tie to ranks, a trainer or a folder. Free each `*out` with
 * moiety_model_free. */

typedef enum moiety_contents {
    MOIETY_WEIGHTS = 0,
    MOIETY_AVERAGE = 1, /* that optimizer.ema keeps, as a model's weights */
    MOIETY_WEIGHTS_AND_OPTIMIZER =
        2, /* all that a checkpoint has, so that the run can go on from it */
} moiety_contents;

enum { MOIETY_ALL_RANKS = -1 };

/* Collective: puts a whole model together from the trainer's shards, on the rank `recipient` or on
 * MOIETY_ALL_RANKS. The others get NULL, receive nothing and need no memory. */
MOIETY_API moiety_status moiety_trainer_collect(moiety_model **out, moiety_trainer *trainer,
                                                moiety_contents what, int recipient,
                                                moiety_error *err);

/* Like moiety_trainer_open, with `model` in the place of model.from. One that has its optimizer is
 * resumed as a checkpoint would be, unless the output folder has one that is as far on.
 *
 * Collective. Every rank passes an equal model, which it may free as soon as this returns. */
MOIETY_API moiety_status moiety_trainer_open_from(moiety_trainer **out, const moiety_run *run,
                                                  const moiety_model *model, moiety_comm *world,
                                                  moiety_error *err);

MOIETY_API moiety_status moiety_model_copy(moiety_model **out, const moiety_model *model,
                                           moiety_error *err);

/* All that the model holds, as bytes for any machine and any later release. free() them. */
MOIETY_API moiety_status moiety_model_serialize(const moiety_model *model, void **bytes,
                                                size_t *size, moiety_error *err);
MOIETY_API moiety_status moiety_model_deserialize(moiety_model **out, const void *bytes,
                                                  size_t size, int threads, moiety_error *err);

/* Writes the first `room` values of a tensor, and returns how many it has, or -1 if there is no
 * such tensor. A weight goes by its saved name; "optimizer/exp_avg/", "optimizer/exp_avg_sq/",
 * "optimizer/momentum_buffer/" or "ema/" before that names its state. */
MOIETY_API int64_t moiety_model_tensor(const moiety_model *model, const char *name, float *values,
                                       size_t room);

/* ---- Text ---- */

/* Writes the token ids of the files that `data` names by path or glob to a .npy file, which appears
 * whole or not at all. `tokenizer` is "bytes", a tokenizer.json, its folder or a model's name in
 * the local hub cache. `threads` is 0 for every available core. `report`, which may be NULL, hears
 * how many bytes of the files are done.
 * `*json` is what `moiety tokenize` prints with --json; free() it. */
MOIETY_API moiety_status moiety_tokenize(char **json, const char *tokenizer,
                                         const char *const *data, size_t data_count, const char *to,
                                         int threads, moiety_progress_callback report, void *user,
                                         moiety_error *err);

/* ---- Reports ---- */

/* Writes one HTML page of plots to `to`, which appears whole or not at all, and replaces only an
 * earlier page. Each of `runs` is an output folder or its metrics.jsonl, and may be in use.
 * Other files and folders among them are left out, as long as one run remains.
 * `report`, which may be NULL, hears how many bytes of the logs are done.
 * `*json` is what `moiety report` prints with --json; free() it. */
MOIETY_API moiety_status moiety_report(char **json, const char *const *runs, size_t run_count,
                                       const char *to, moiety_progress_callback report, void *user,
                                       moiety_error *err);

/* ---- Folders ----
 *
 * These take a Hugging Face folder of any family, a checkpoint or a run's output folder, and the
 * first two a single safetensors file as well. They need little memory, whatever its size.
 * `report`, which may be NULL, hears how many bytes are done. `*json` is what the command of the
 * same name prints with --json; free() it. Damage and differences are findings there, not failures.
 */

MOIETY_API moiety_status moiety_inspect(char **json, const char *path,
                                        moiety_progress_callback report, void *user,
                                        moiety_error *err);

MOIETY_API moiety_status moiety_diff(char **json, const char *first, const char *second,
                                     moiety_progress_callback report, void *user,
                                     moiety_error *err);

/* All zero changes nothing but the size of the files. */
typedef struct moiety_conversion {
    const char *dtype; /* of the weights and their average: "fp32", "bf16" or "fp16"; NULL: as is */
    int64_t shard_bytes; /* the most in a file, unless one tensor is larger; 0: 1 GiB */
    bool weights_only;   /* leave out the optimizer, the average and trainer.json */
    /* With experts, a dense Llama or Mistral becomes a Mixtral with the same outputs. Each expert
     * is a copy of its layer's MLP, and the routers are drawn from the seed. */
    int64_t experts, top_k;
    uint64_t seed;
} moiety_conversion;

/* `to` must be new or empty. It appears whole, or not at all. */
MOIETY_API moiety_status moiety_convert(char **json, const char *from, const char *to,
                                        const moiety_conversion *how,
                                        moiety_progress_callback report, void *user,
                                        moiety_error *err);

#ifdef __cplusplus
}
#endif

#endif
