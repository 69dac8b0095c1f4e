/* What the Python package calls besides the public interface. It is private: _native.py mirrors it,
 * and the two change together. Python checks every size and pointer before it gets here. */
#pragma once

#include "base/error.h"
#include "comm/transport.h"
#include "compute/gpu.h"

/* ---- Ranks ---- */

/* Each returns false if it failed, and has then kept the reason on its own side. */
typedef bool py_exchange(const message *messages, size_t count, double timeout, moiety_error *why);
typedef bool py_sum(int64_t *words, size_t count, double timeout, moiety_error *why);

/* A world whose messages the caller carries. A rank's messages to itself never reach `exchange`.
 * End it with moiety_comm_close, which is collective, or moiety_py_comm_free, which is not. */
MOIETY_API moiety_status moiety_py_comm(moiety_comm **out, int rank, int size, double timeout,
                                        py_exchange *exchange, py_sum *sum, moiety_error *err);
MOIETY_API void moiety_py_comm_free(moiety_comm *world);

/* ---- Devices ---- */

MOIETY_API moiety_status moiety_py_cpu_open(device **out, int threads, moiety_error *err);
MOIETY_API moiety_status moiety_py_gpu_open(device **out, int index, moiety_error *err);
MOIETY_API void moiety_py_device_close(device *dev);

/* These go around each use of a GPU, as in gpu_device. */
MOIETY_API void moiety_py_gpu_enter(gpu_device *gpu, void *stream, scratch_allocator *unshard,
                                    bool bf16);
MOIETY_API moiety_status moiety_py_gpu_leave(gpu_device *gpu, moiety_error *err);

/* ---- The MoE layer, and an encoder's block ---- */

/* Values and their gradient. A weight that is left out has neither; a frozen one has no gradient.
 */
typedef struct {
    float *value, *grad;
} py_pair;

typedef struct {
    void *memory;
    size_t bytes;
} py_memory;

typedef enum { STAGE_ROUTE, STAGE_APPLY, STAGE_BACKWARD } py_stage;

/* One pass through a layer. Between its stages, all that it has lies in the caller's memory, which
 * may move or be computed again. */
typedef struct {
    int64_t width, hidden, experts, top_k, router_rows, activation;
    int64_t sigmoid, normalise, groups, top_groups, by_priority;
    double scale, capacity_factor, noise, jitter;
    uint64_t seed;
    int64_t first; /* the number by which the first sequence draws */
    int64_t rank, ranks, ep, tokens, gpu, bf16;
    device *dev;
    moiety_comm *world;
    py_exchange *direct; /* as in a carrier, and also for a rank's messages to itself; or NULL */

    py_pair x, y; /* the gradient of y is given, and that of x is written */
    py_pair router, router_bias, selection_bias, anchors, temperature;
    py_pair up, up_bias, down, down_bias; /* this rank's experts, stacked */
    const int32_t *places; /* [2][tokens]: each one's sequence and position, if anything draws */

    /* With `heads`, a whole block lies around the layer. With no experts, `up` and `down` are then
     * one MLP's. */
    int64_t heads, bidirectional, window, rotary, two_streams, norm_place;
    double skip_scale, attention_dropout, residual_dropout, feed_dropout;
    int64_t sequences, real_count;
    const int32_t *starts, *real_rows, *real_places; /* as in `sequences`; all are of one length */
    py_pair attention_norm, attention_norm_bias, qkv, qkv_bias, out, out_bias;
    py_pair mlp_norm, mlp_norm_bias, final_norm, final_norm_bias;

    /* On the host. */
    int32_t *counts; /* [COUNT_KINDS][experts], and then the dispatch's record */
    py_pair sums;    /* over the tokens: each expert's probability, and then the z loss */

    py_memory routed, applied; /* what the first two stages keep */
    py_memory work;
} py_layer;

/* With `measures` it only sets the `bytes` of `work`, and of the block that the stage keeps. */
MOIETY_API moiety_status moiety_py_layer(py_layer *call, py_stage stage, bool measures,
                                         moiety_error *err);

/* A balance loss is the sum of `slopes` times the probabilities' sums. `counts` is as above. */
MOIETY_API void moiety_py_balance(float *slopes, int kind, int64_t experts, int64_t top_k,
                                  int64_t tokens, const int32_t *counts,
                                  const int64_t *pooled_counts);

MOIETY_API void moiety_py_nudge(device *dev, float *bias, const int64_t *loads, int64_t experts,
                                double rate);

/* Dropout in place, by a seed, a first sequence and places as in py_layer. */
MOIETY_API void moiety_py_drop(device *dev, float *x, int64_t tokens, int64_t width, double rate,
                               uint64_t seed, int64_t first, const int32_t *places);

/* Multiplies `x` in place by the factors that a layer with this seed and these places draws. */
MOIETY_API void moiety_py_jitter(device *dev, float *x, int64_t tokens, int64_t width,
                                 double amount, uint64_t seed, const int32_t *places);

/* Checks the stacks, or a classifier's config, in the file at `path` or else in the JSON `text`.
 * Gives {"encoders": [...], "notes": [...]} and, for a classifier, its "image", which has the
 * "config" to save. */
MOIETY_API moiety_status moiety_py_describe_stack(char **json, const char *path, const char *text,
                                                  moiety_error *err);

/* ---- Folders ---- */

enum { PY_PATH_BYTES = 4096 };

/* The folder of a model that is named by its path, its run's output folder or its hub name. */
MOIETY_API moiety_status moiety_py_find_model(char *folder, const char *named, moiety_error *err);

enum { PY_ROUTER, PY_EXPERT_GATE, PY_EXPERT_UP, PY_EXPERT_DOWN };

/* Writes a family's name for one of the four weights above into `name`, which has PY_PATH_BYTES:
 * its key in a state_dict with `in_memory`, and otherwise its name in a checkpoint. # stands for
 * the layer's number, and then the expert's. Returns false for an unknown family. */
MOIETY_API bool moiety_py_tensor_name(char *name, const char *model_type, int which,
                                      bool in_memory);

/* ---- Training ---- */

MOIETY_API int moiety_py_main(int argc, char **argv, moiety_comm *world);

MOIETY_API const char *moiety_py_output_dir(const moiety_run *run);

/* Collective: whether no job is using the run's folder, and none has saved past `step` there. */
MOIETY_API moiety_status moiety_py_folder_is_free(bool *is_free, const moiety_run *run,
                                                  int64_t step, moiety_comm *world,
                                                  moiety_error *err);

/* Whether moiety_trainer_wait would have anything to do; alike on all ranks. */
MOIETY_API bool moiety_py_is_saving(const moiety_trainer *trainer);

/* moiety_trainer_wait for a rank that goes alone: it sends no message, and knows only its part. */
MOIETY_API moiety_status moiety_py_leave_save(moiety_trainer *trainer, moiety_error *err);

/* The latest line of metrics.jsonl, or NULL. Give it, and all else that is to be freed, to
 * moiety_py_free. */
MOIETY_API char *moiety_py_metrics(const moiety_trainer *trainer);
MOIETY_API void moiety_py_free(void *memory);
