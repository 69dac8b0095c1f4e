/* `moiety chat` holds a conversation with a model, in a terminal or over a pipe. */
#include "escaping.h"
#include "model_options.h"
#include "sampling_options.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

static const char help[] =
    "usage: moiety chat MODEL [options]\n"
    "\n"
    "Answers each line of the input, through the model's chat template. MODEL is a Hugging Face\n"
    "folder, the name of a model in the local Hub cache, or a run's output.dir. In a terminal,\n"
    "Ctrl-C stops an answer, Ctrl-D ends the chat, and \\ at the end of a line continues the\n"
    "message. Only the answers go to stdout. The model's generation_config.json gives the\n"
    "defaults for sampling.\n"
    "\n"
    "options:\n"
    "  --system TEXT      the system message\n"
    "  --chat-template F  the template (default: the tokenizer's)\n"
    "  --chat-template-kwargs JSON  its variables, such as '{\"enable_thinking\": false}'\n"
    "  --context N        drop the oldest turns to stay within N tokens\n"
    "                     (default: the model's limit, but at most 32768)\n"
    "  --max-tokens N     stop an answer after this many tokens\n"
    "                     (default: the model's max_new_tokens, or else 2048)\n"
    "  --temperature T    the sampling temperature; 0 is greedy\n" SAMPLING_OPTIONS_HELP
        MODEL_OPTIONS_HELP "  --json             print each answer as a line of JSON\n"
    "\n"
    "examples:\n"
    "  moiety chat runs/chat\n"
    "  echo 'What is the capital of Peru?' | moiety chat runs/chat --system 'Be brief.'\n";

typedef struct {
    moiety_chat_options chat;
    sampling_options sampling;
    model_options model;
    bool json;
} command_options;

typedef struct {
    moiety_chat *chat;
    moiety_sampling sampling;
    bool json, is_interactive;
    text_printer printer;
    long long line; /* of the input */
} session;

/* ---- Ctrl-C ---- */

static moiety_chat *_Atomic interruptible;

static void interrupt_answer(int number)
{
    (void)number;
    moiety_chat_interrupt(interruptible);
}

/* Ctrl-C ends a read of the terminal, but must not make the output of an answer fail. */
static void catch_ctrl_c(const session *s, bool restarts_calls)
{
    const struct sigaction action = {.sa_handler = interrupt_answer,
                                     .sa_flags = restarts_calls ? SA_RESTART : 0};
    if (s->is_interactive) sigaction(SIGINT, &action, NULL);
}

/* ---- Reading ---- */

/* Appends a line without its end to `message`. Returns false at the end of the input, or if a
 * signal or an error has ended the read. */
static bool read_line(session *s, FILE *message, bool *continues)
{
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size = getline(&line, &capacity, stdin);
    const bool has_line = size > 0 && !ferror(stdin);
    if (has_line) {
        const ssize_t start = s->line++ == 0 && strncmp(line, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
        if (size > start && line[size - 1] == '\n') size--;
        if (size > start && line[size - 1] == '\r') size--;
        *continues = s->is_interactive && size > start && line[size - 1] == '\\';
        if (*continues) line[size - 1] = '\n';
        fwrite(line + start, 1, (size_t)(size - start), message);
    }
    free(line);
    return has_line;
}

/* Returns NO_EXIT with a message for the caller to free, which is empty after Ctrl-C. */
static int read_message(session *s, char **message)
{
    size_t size;
    FILE *text = open_memstream(message, &size);
    if (!text) return report_no_memory();
    bool has_line = true, continues = true;
    catch_ctrl_c(s, false);
    for (const char *prompt = "> "; has_line && continues; prompt = ". ") {
        if (s->is_interactive) fputs(prompt, stderr);
        has_line = read_line(s, text, &continues);
    }
    const int cause = errno;
    catch_ctrl_c(s, true);
    if (fclose(text) != 0 || !*message) return report_no_memory();
    if (has_line && strlen(*message) == size) return NO_EXIT;
    if (has_line) {
        fprintf(stderr, "moiety: error: line %lld has a NUL byte; give the input in UTF-8\n",
                s->line);
        return EXIT_BAD_INPUT;
    }
    if (s->is_interactive) fputs(feof(stdin) ? "\n" : "\n(Ctrl-D ends the chat)\n", stderr);
    if (feof(stdin)) return EXIT_OK;
    if (cause != EINTR) {
        fprintf(stderr, "moiety: error: cannot read the input: %s\n", strerror(cause));
        return EXIT_FAILED;
    }
    clearerr(stdin);
    **message = '\0';
    return NO_EXIT;
}

/* ---- Answering ---- */

static void print_chat_note(void *user, const char *text)
{
    (void)user;
    fprintf(stderr, "moiety: %s\n", text);
}

static bool print_token(void *user, int32_t id, const char *text, size_t size)
{
    (void)id;
    print_piece(&((session *)user)->printer, (text_span){text, size});
    return fflush(stdout) == 0;
}

static int finish_answer(session *s, const moiety_completion *answer)
{
    if (s->json) {
        json_object *result = completion_as_json(answer);
        if (result)
            json_object_object_add(result, "cached_tokens",
                                   json_object_new_int64(answer->cached_tokens));
        if (print_json(result) != EXIT_OK) return EXIT_FAILED;
    } else {
        print_end(&s->printer);
        putchar('\n');
    }
    if (fflush(stdout) != 0 || ferror(stdout)) return EXIT_FAILED;
    if (!s->json && answer->finish == MOIETY_FINISHED_BY_LENGTH)
        fprintf(stderr, "moiety: the answer was cut after %zu tokens; %s raises that limit\n",
                answer->id_count,
                (int64_t)answer->id_count < s->sampling.max_tokens ? "--context" : "--max-tokens");
    if (s->is_interactive) fputc('\n', stderr);
    return NO_EXIT;
}

/* In a terminal, the chat goes on after a message that is refused. */
static int answer_message(session *s, const char *message)
{
    moiety_error err;
    moiety_completion answer;
    const moiety_status status = moiety_chat_answer(s->chat, message, &s->sampling,
                                                    s->json ? NULL : print_token, &answer, &err);
    if (!status) return finish_answer(s, &answer);
    if (s->is_interactive || status != MOIETY_BAD_INPUT) {
        const int exit_status = report_failure(status, &err);
        return status == MOIETY_BAD_INPUT ? NO_EXIT : exit_status;
    }
    fprintf(stderr, "moiety: error: line %lld: %s\n", s->line, err.message);
    return EXIT_BAD_INPUT;
}

static int converse(session *s)
{
    struct sigaction before;
    sigaction(SIGINT, NULL, &before);
    interruptible = s->chat;
    if (s->is_interactive) fputs("Ctrl-C stops an answer, and Ctrl-D ends the chat.\n\n", stderr);
    int exit_status = NO_EXIT;
    while (exit_status == NO_EXIT) {
        char *message = NULL;
        exit_status = read_message(s, &message);
        if (exit_status == NO_EXIT && message && message[strspn(message, " \t\n")])
            exit_status = answer_message(s, message);
        free(message);
    }
    sigaction(SIGINT, &before, NULL);
    return exit_status;
}

static int chat(const char *folder, const command_options *opts)
{
    moiety_model *model;
    int exit_status = load_model(&model, folder, &opts->model);
    if (exit_status != NO_EXIT) return exit_status;
    session s = {.sampling = {.max_tokens = 2048},
                 .json = opts->json,
                 .is_interactive = isatty(STDIN_FILENO),
                 .printer = printer_for_stdout()};
    moiety_chat_options chat_options = opts->chat;
    chat_options.note = print_chat_note;
    chat_options.user = &s;
    moiety_error err;
    moiety_status status =
        moiety_model_default_sampling(model, asks_for_sampling(&opts->sampling), &s.sampling, &err);
    override_sampling(&s.sampling, &opts->sampling);
    if (!status) status = moiety_chat_open(&s.chat, model, &chat_options, &err);
    exit_status = status ? report_failure(status, &err) : converse(&s);
    moiety_chat_free(s.chat);
    moiety_model_free(model);
    return exit_status;
}

static int run(int argc, char **argv)
{
    command_options opts = {.sampling = NO_SAMPLING_OPTIONS};
    string_list models = {0};
    const option options[] = {
        {"--system", .text = &opts.chat.system},
        {"--chat-template", .text = &opts.chat.chat_template},
        {"--chat-template-kwargs", .text = &opts.chat.chat_template_kwargs},
        {"--context", .integer = &opts.chat.context, .min = 2, .max = 1 << 24},
        SAMPLING_OPTIONS(opts.sampling),
        MODEL_OPTIONS(opts.model),
        {"--json", .flag = &opts.json},
        {0}};
    int exit_status = parse_arguments_or_report(&chat_command, argc, argv, options, &models);
    if (exit_status == NO_EXIT && models.count == 0)
        exit_status = usage_error(&chat_command, "name a model's folder");
    if (exit_status == NO_EXIT && models.count > 1)
        exit_status = usage_error(&chat_command,
                                  "unexpected '%s'; name one model, and type or pipe the messages",
                                  models.items[1]);
    if (exit_status == NO_EXIT) exit_status = chat(models.items[0], &opts);
    free(models.items);
    return exit_status;
}

const command chat_command = {"chat", "talk to a model through its chat template", help, run};
