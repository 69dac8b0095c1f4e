/* moiety train */
#include "breakdown.h"
#include "findings.h"
#include "signals.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety train RUN.yaml [key=value ...] [--accept-changes] [--profile] [--json]\n"
    "\n"
    "Trains the model that the run file describes. The same command again resumes from the newest\n"
    "checkpoint in output.dir. An override is a dotted key and a YAML value.\n"
    "Under mpiexec or srun the ranks share the work, and the result keeps the same bits.\n"
    "Ctrl-C, SIGTERM or SIGHUP saves the last finished step at once, and ends. SIGUSR1 first\n"
    "finishes the step that is under way.\n"
    "\n"
    "options:\n"
    "  --accept-changes    resume although settings or data that decide the result have changed\n"
    "  --profile           print where a step's time goes, at the end\n"
    "  --json              print the result as JSON\n"
    "\n"
    "a run file (docs/run-file.md has every key):\n"
    "  model:\n"
    "    config: {model_type: mixtral, vocab_size: 256, hidden_size: 128, intermediate_size: 256,\n"
    "             num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2,\n"
    "             num_local_experts: 8, num_experts_per_tok: 2}\n"
    "  data: {train: corpus.txt, seq_len: 128}\n"
    "  train: {steps: 1000, global_batch: 16}\n"
    "  optimizer: {lr: 2e-3, warmup: 50}\n"
    "  output: {dir: runs/first}\n"
    "\n"
    "examples:\n"
    "  moiety train run.yaml\n"
    "  moiety train run.yaml optimizer.lr=1e-3 output.dir=runs/slower\n"
    "  moiety train run.yaml model.from=runs/first data.train=more.txt output.dir=runs/tuned\n"
    "  mpiexec -n 8 moiety train run.yaml parallel.ep=2 parallel.pp=2\n";

typedef struct {
    bool accepts, profiles, json;
} choices;

static void print_notes(moiety_trainer *trainer, bool speaks, progress_meter *meter)
{
    for (const char *note; (note = moiety_trainer_next_note(trainer));) {
        progress_clear(meter);
        if (speaks) fprintf(stderr, "moiety: %s\n", note);
    }
}

/* Of the log, which are shown where it has them. */
static const char *const fields[] = {"loss", "valid_loss", "ema_valid_loss", "valid_accuracy",
                                     "ema_valid_accuracy"};
enum { FIELDS = sizeof fields / sizeof *fields };

static void show_step(const moiety_trainer *trainer, progress_meter *meter)
{
    const int64_t step = (int64_t)moiety_trainer_value(trainer, "step");
    const double valid = moiety_trainer_value(trainer, "valid_loss");
    char details[256];
    size_t used = 0;
    for (size_t i = 0; i < FIELDS; i++) {
        const double value = moiety_trainer_value(trainer, fields[i]);
        if (i == 0 || !isnan(value))
            used += (size_t)snprintf(details + used, sizeof details - used, "%s %.4f  ", fields[i],
                                     value);
        if (used >= sizeof details) used = sizeof details - 1;
    }
    snprintf(details + used, sizeof details - used, "%.0f tokens/s",
             moiety_trainer_value(trainer, "tokens_per_s"));
    const bool first_in_log = !meter->terminal && step == meter->first + 1;
    progress_update(meter, step, details, first_in_log || !isnan(valid) || step == meter->total);
}

static int print_result(const moiety_trainer *trainer, choices chosen, int64_t profiled)
{
    const bool json = chosen.json;
    const char *checkpoint = moiety_trainer_checkpoint(trainer);
    const int64_t step = (int64_t)moiety_trainer_value(trainer, "step");
    json_object *result =
        json ? JSON_OBJECT({"step", json_object_new_int64(step)},
                           {"checkpoint", checkpoint ? json_lossy_string(checkpoint) : NULL})
             : NULL;
    if (!json) printf("step %lld", (long long)step);
    const bool skipped = moiety_trainer_value(trainer, "skipped") == 1;
    for (size_t i = 0; i < FIELDS; i++) {
        const double value = moiety_trainer_value(trainer, fields[i]);
        if (isnan(value) && !(i == 0 && skipped)) continue;
        if (json)
            json_object_object_add(result, fields[i],
                                   isnan(value) ? NULL : json_object_new_double(value));
        else
            printf("  %s %.4f", fields[i], value);
    }
    if (json && !moiety_trainer_done(trainer))
        json_object_object_add(result, "interrupted", json_object_new_boolean(true));
    json_object *parts = chosen.profiles ? breakdown_of(trainer, profiled) : NULL;
    if (json && chosen.profiles) json_object_object_add(result, "profile", parts);
    if (json) return print_json(result);
    printf("  checkpoint %s\n", checkpoint ? checkpoint : "none");
    if (parts) print_breakdown(parts, profiled);
    json_object_put(parts);
    return EXIT_DONE;
}

/* A signal on any one rank stops all of them. They hear of it as they would of a failure. */
static moiety_status agree_on_signal(moiety_comm *world, bool *stops, moiety_error *news)
{
    const char *name = signal_received();
    if (name) snprintf(news->message, sizeof news->message, "stopped by %s", name);
    const moiety_status status =
        moiety_comm_agree(world, name ? MOIETY_INTERRUPTED : MOIETY_OK, news);
    *stops = status == MOIETY_INTERRUPTED;
    return *stops ? MOIETY_OK : status;
}

/* Its mpiexec kills the ranks one second after it has signalled them. */
static bool is_under_open_mpi(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") != NULL;
}

/* Before the first step there is nothing worth a checkpoint, which would bind the folder to these
 * settings. */
static moiety_status stop_early(moiety_trainer *trainer, bool speaks, progress_meter *meter,
                                moiety_error *err)
{
    const moiety_error news = *err;
    const bool saves = moiety_trainer_value(trainer, "step") > 0;
    if (speaks && saves && is_under_open_mpi())
        fputs("moiety: if mpiexec ends first, a save from CPUs goes on in the background\n",
              stderr);
    const moiety_status status = saves ? moiety_trainer_save(trainer, err) : MOIETY_OK;
    print_notes(trainer, speaks, meter);
    if (speaks && !status)
        fprintf(stderr, "moiety: %s; the same command goes on from here\n", news.message);
    return status;
}

/* Only one rank speaks. `*profiled` counts the steps in the profile, unless it is NULL. The first
 * step is slow, since it touches all memory for the first time, and counts only if it is alone. */
static moiety_status take_steps(moiety_trainer *trainer, moiety_comm *world, int64_t *profiled,
                                moiety_error *err)
{
    const bool speaks = moiety_comm_rank(world) == 0;
    progress_meter meter = progress_start("step", (int64_t)moiety_trainer_value(trainer, "step"),
                                          (int64_t)moiety_trainer_value(trainer, "last_step"));
    print_notes(trainer, speaks, &meter);
    if (speaks && !moiety_trainer_done(trainer))
        fprintf(stderr,
                "moiety: %.0f parameters, of which %.0f are trainable and %.0f are active for each "
                "token\n",
                moiety_trainer_value(trainer, "parameters"),
                moiety_trainer_value(trainer, "trainable_parameters"),
                moiety_trainer_value(trainer, "active_parameters"));
    moiety_status status =
        is_under_open_mpi() ? moiety_trainer_protect_saves(trainer, err) : MOIETY_OK;
    bool stops = false;
    signals_interrupt(trainer);
    for (int64_t taken = 0; !status && !moiety_trainer_done(trainer); taken++) {
        status = agree_on_signal(world, &stops, err);
        if (status || stops) break;
        if (profiled && taken < 2) moiety_trainer_start_profile(trainer);
        if (profiled) *profiled = taken ? taken : 1;
        status = moiety_trainer_step(trainer, err);
        print_notes(trainer, speaks, &meter);
        if (speaks && !status) show_step(trainer, &meter);
        if (status == MOIETY_INTERRUPTED) status = MOIETY_OK; /* the next round hears by whom */
    }
    progress_clear(&meter);
    if (stops) status = stop_early(trainer, speaks, &meter, err);
    signals_interrupt(NULL);
    return status;
}

/* A failure that the ranks agreed on is printed by the first. A lost rank ends them all. */
static int fail(moiety_comm *world, moiety_status status, const moiety_error *err)
{
    if (moiety_comm_rank(world) == 0 || status == MOIETY_RANK_LOST) report_failure(status, err);
    if (status == MOIETY_RANK_LOST) moiety_comm_abort(world, EXIT_FAILED);
    return exit_status_of(status);
}

typedef struct {
    moiety_comm *world;
    progress_meter meter;
} tokenizing;

/* It can take hours, and there is nothing to save yet, so a signal ends it at once. */
static void watch_tokenizing(void *user, int64_t done, int64_t total)
{
    tokenizing *t = user;
    show_megabytes(&t->meter, done, total);
    if (!signal_received()) return;
    progress_clear(&t->meter);
    fprintf(stderr, "moiety: stopped by %s while tokenizing; the files that are done stay cached\n",
            signal_received());
    moiety_comm_abort(t->world, EXIT_FAILED);
    _Exit(EXIT_FAILED);
}

static int train_on(moiety_comm *world, const words *rest, choices chosen)
{
    const bool speaks = moiety_comm_rank(world) == 0;
    moiety_error err;
    moiety_run *run;
    moiety_trainer *trainer = NULL;
    moiety_status status =
        moiety_run_load(&run, rest->items[0], rest->items + 1, rest->count - 1, &err);
    status = moiety_comm_agree(world, status, &err);
    if (!status && chosen.accepts) moiety_run_accept_changes(run);
    tokenizing watched = {world, progress_start("tokenized MB", 0, 0)};
    if (!status) moiety_run_watch_tokenizing(run, watch_tokenizing, &watched);
    if (!status) status = moiety_trainer_open(&trainer, run, world, &err);
    progress_clear(&watched.meter);
    int outcome = status ? fail(world, status, &err) : EXIT_DONE;
    int64_t profiled = 0;
    if (!status &&
        (status = take_steps(trainer, world, chosen.profiles ? &profiled : NULL, &err))) {
        fail(world, status, &err);
        outcome = EXIT_FAILED;
    }
    if (!status && speaks) outcome = print_result(trainer, chosen, profiled);
    moiety_trainer_free(trainer);
    moiety_run_free(run);
    return outcome;
}

/* Ranks can be given different arguments, and one that left alone would hang the others. */
static int agree_on_usage(moiety_comm *world, int outcome, moiety_error *problem)
{
    const moiety_status own = outcome == EXIT_FAILED ? MOIETY_NO_MEMORY : MOIETY_BAD_INPUT;
    const moiety_status status =
        moiety_comm_agree(world, outcome == GO_ON ? MOIETY_OK : own, problem);
    if (!status) return GO_ON;
    if (status != MOIETY_BAD_INPUT) return fail(world, status, problem);
    if (outcome == GO_ON) outcome = EXIT_BAD_INPUT;
    return moiety_comm_rank(world) == 0 ? explain_usage(&train_command, outcome, problem) : outcome;
}

static int run_on(moiety_comm *world, int argc, char **argv)
{
    choices chosen = {0};
    words rest = {0};
    const option options[] = {{"--accept-changes", .flag = &chosen.accepts},
                              {"--profile", .flag = &chosen.profiles},
                              {"--json", .flag = &chosen.json},
                              {.takes_overrides = true}};
    moiety_error problem = {"name a run file"};
    int outcome = parse_arguments(argc, argv, options, &rest, &problem);
    if (outcome == GO_ON && rest.count == 0) outcome = EXIT_BAD_INPUT;
    outcome = agree_on_usage(world, outcome, &problem);
    if (outcome == GO_ON && rest.items) outcome = train_on(world, &rest, chosen);
    free(rest.items);
    return outcome;
}

int train_in(moiety_comm *world, int argc, char **argv)
{
    moiety_error err;
    signals_watch();
    if (moiety_comm_rank(world) == 0) signals_acknowledge();
    const int outcome = run_on(world, argc, argv);
    fflush(stdout);
    const moiety_status status = moiety_comm_close(world, &err);
    return status ? fail(world, status, &err) : outcome;
}

static int run(int argc, char **argv)
{
    moiety_error err;
    moiety_comm *world;
    signals_watch(); /* MPI can take seconds to start */
    const moiety_status status = moiety_comm_open(&world, &err);
    return status ? report_failure(status, &err) : train_in(world, argc, argv);
}

const command train_command = {"train", "train a model, or resume training", help, run};
