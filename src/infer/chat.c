/* A conversation with a model.
 *
 * Each answer renders and tokenizes the whole conversation again, as training does, because a
 * template may rewrite earlier turns. The decoder computes only what differs from its KV cache. */
#include "base/float_mode.h"
#include "formats/utf8.h"
#include "infer/generate.h"
#include "infer/prompt_encoder.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_DEFAULT_CONTEXT = 32768,
    /* A prompt's last tokens, which open the answer. In the next prompt, a template that drops the
     * reasoning of earlier turns has others in their place. */
    ANSWER_OPENING = 16,
};

struct moiety_chat {
    void (*note)(void *user, const char *text);
    void *user;
    int64_t context;
    json_object *system, *template_kwargs; /* either may be NULL */
    json_object *turns;                    /* a user's message and its answer in alternation */
    int64_t answers;                       /* so far, including the dropped ones */
    prompt_encoder encoder;
    encoded_prompt prompt;
    generation generation;
    token_stream stream;
};

static json_object *new_message(const char *role, text_span content)
{
    return JSON_OBJECT({"role", json_object_new_string(role)},
                       {"content", json_lossy_span(content)});
}

static moiety_status check_utf8(const char *text, const char *name, moiety_error *err)
{
    const size_t valid = utf8_valid_size(text, strlen(text));
    if (!text[valid]) return MOIETY_OK;
    return REFUSE(err, "%s is not valid UTF-8 at byte %zu; give it in UTF-8", name, valid);
}

static int64_t prompt_length(const moiety_chat *c)
{
    return (int64_t)(c->prompt.ids.size / sizeof(int32_t));
}

/* Sets the prompt to the conversation without its first `dropped` turns, and then `question`. */
static moiety_status render(moiety_chat *c, size_t dropped, const char *question, moiety_error *err)
{
    json_object *messages = json_object_new_array();
    if (c->system) json_object_array_add(messages, json_object_get(c->system));
    for (size_t i = dropped; i < json_item_count(c->turns); i++)
        json_object_array_add(messages, json_object_get(json_item(c->turns, i)));
    json_object_array_add(messages, new_message("user", (text_span){question, strlen(question)}));
    json_object *record = JSON_OBJECT(
        {"messages", messages}, {"chat_template_kwargs", json_object_get(c->template_kwargs)});
    char *line = json_format(record, (json_style){0});
    const moiety_status status =
        line ? prompt_encode(&c->encoder, record, (text_span){line, strlen(line)}, &c->prompt, err)
             : FAIL_MEMORY(err);
    free(line);
    json_object_put(record);
    return status;
}

/* ---- Opening ---- */

static moiety_status read_options(moiety_chat *c, const moiety_chat_options *options,
                                  moiety_error *err)
{
    const char *system = options->system, *kwargs = options->chat_template_kwargs;
    if (options->context < 0 || options->context > MAX_POSITIONS)
        return REFUSE(err, "the context is %lld tokens; use 1 to %d", (long long)options->context,
                      MAX_POSITIONS);
    moiety_status status = system ? check_utf8(system, "the system message", err) : MOIETY_OK;
    if (!status && system) c->system = new_message("system", (text_span){system, strlen(system)});
    if (status || !kwargs) return status;
    status = json_parse_object(&c->template_kwargs, kwargs, strlen(kwargs), "", SHORT_JSON, err);
    if (status != MOIETY_BAD_INPUT) return status;
    return REFUSE(err, "--chat-template-kwargs is not a JSON object; quote its keys, as in "
                       "'{\"enable_thinking\": false}'");
}

static moiety_status choose_context(moiety_chat *c, const moiety_model *m, moiety_error *err)
{
    const int64_t positions =
        json_as_int(json_object_object_get(m->config.values, "max_position_embeddings"));
    c->context = positions > 0 ? min_i64(positions, MAX_DEFAULT_CONTEXT) : MAX_DEFAULT_CONTEXT;
    return fit_cache_rows(m, &c->context, err);
}

/* Renders a first message, so that a fault of the template shows before the user has typed one. */
static moiety_status check_template(moiety_chat *c, const moiety_model *m, moiety_error *err)
{
    const record_encoder *records = &c->encoder.records;
    if (!records->chat && !*records->why_no_chat.message)
        return REFUSE(err,
                      "%s has no chat template; name a .jinja file or a chat model's folder with "
                      "--chat-template, or continue a text with `moiety generate`",
                      m->name.text);
    const moiety_status status = render(c, 0, "Hello", err);
    if (status) error_prefix(err, "%s", m->name.text);
    if (!status && c->note && prompt_encoder_note(&c->encoder))
        c->note(c->user, prompt_encoder_note(&c->encoder));
    return status;
}

moiety_status moiety_chat_open(moiety_chat **out, moiety_model *m,
                               const moiety_chat_options *options, moiety_error *err)
{
    moiety_chat *c = *out = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    const fenv_t caller_fenv = float_mode_pin();
    c->note = options->note;
    c->user = options->user;
    c->context = options->context;
    c->turns = json_object_new_array();
    const moiety_data_options data = {.chat_template = options->chat_template};
    moiety_status status = c->turns ? model_require_text(m, err) : FAIL_MEMORY(err);
    if (!status) status = read_options(c, options, err);
    if (!status) status = prompt_encoder_open(&c->encoder, m, &data, err);
    if (!status) status = check_template(c, m, err);
    if (!status && c->context == 0) status = choose_context(c, m, err);
    if (!status)
        status = generation_open(&c->generation, m, 1, c->context, "use a shorter context", err);
    float_mode_restore(&caller_fenv);
    if (!status) return MOIETY_OK;
    moiety_chat_free(c);
    *out = NULL;
    return status;
}

void moiety_chat_free(moiety_chat *c)
{
    if (!c) return;
    token_stream_free(&c->stream);
    generation_close(&c->generation);
    encoded_prompt_free(&c->prompt);
    prompt_encoder_close(&c->encoder);
    json_object_put(c->system);
    json_object_put(c->template_kwargs);
    json_object_put(c->turns);
    free(c);
}

/* ---- Answering ---- */

/* Renders a prompt that leaves the answer `max_tokens`, or a quarter of the context if that is
 * less. Dropping a turn changes all later positions, so that they are prefilled again. To keep that
 * rare, turns are dropped until half of the context is free. */
static moiety_status fit_prompt(moiety_chat *c, const char *question, int64_t max_tokens,
                                size_t *dropped, moiety_error *err)
{
    int64_t most = c->context - clamp_i64(c->context / 4, 1, max_i64(max_tokens, 1));
    moiety_status status = render(c, *dropped = 0, question, err);
    while (!status && prompt_length(c) > most && *dropped < json_item_count(c->turns)) {
        most = c->context / 2;
        status = render(c, *dropped += 2, question, err);
    }
    if (status || prompt_length(c) < c->context) return status;
    return REFUSE(err,
                  "the message makes a prompt of %lld tokens, which leaves no room in the context "
                  "of %lld; shorten it, or raise --context",
                  (long long)prompt_length(c), (long long)c->context);
}

static void note_dropped(const moiety_chat *c, size_t dropped)
{
    char text[160];
    snprintf(text, sizeof text,
             "the context of %lld tokens is nearly full, so the oldest %zu messages are dropped",
             (long long)c->context, dropped);
    if (dropped && c->note) c->note(c->user, text);
}

static moiety_status generate_answer(moiety_chat *c, const moiety_sampling *sampling,
                                     moiety_completion *answer, moiety_error *err)
{
    decode_request request = {.prompt = (const int32_t *)c->prompt.ids.bytes,
                              .length = prompt_length(c),
                              .sampling = *sampling,
                              .key = sampling_key(sampling->seed, c->answers),
                              .stop_id = prompt_stop_id(&c->encoder, &c->prompt),
                              .lasting_prefix = prompt_length(c) - ANSWER_OPENING};
    request.sampling.max_tokens = min_i64(sampling->max_tokens, c->context - request.length);
    moiety_status status =
        token_stream_begin(&c->stream, encoder_codec(c->encoder.records.text), NULL, 0, err);
    if (!status) status = generation_stream(&c->generation, &request, &c->stream, answer, err);
    answer->prompt = c->prompt.text.bytes;
    answer->prompt_size = c->prompt.text.size;
    return status;
}

moiety_status moiety_chat_answer(moiety_chat *c, const char *question,
                                 const moiety_sampling *sampling, moiety_token_callback emit,
                                 moiety_completion *answer, moiety_error *err)
{
    cancellation *cancel = &c->generation.runner.cancel;
    cancel->requested = cancel->agreed = false;
    *answer = (moiety_completion){0};
    fenv_t caller_fenv = float_mode_pin();
    c->stream.emit = emit;
    c->stream.user = c->user;
    c->stream.caller_fenv = &caller_fenv;
    size_t dropped = 0;
    moiety_status status = sampling_check(sampling, err);
    if (!status) status = check_utf8(question, "the message", err);
    if (!status) status = fit_prompt(c, question, sampling->max_tokens, &dropped, err);
    if (!status) note_dropped(c, dropped);
    if (!status) status = generate_answer(c, sampling, answer, err);
    c->stream.caller_fenv = NULL;
    float_mode_restore(&caller_fenv);
    if (status || (!answer->finish && answer->id_count == 0)) return status;

    if (dropped) json_object_array_del_idx(c->turns, 0, dropped);
    json_object_array_add(c->turns, new_message("user", (text_span){question, strlen(question)}));
    json_object *reply = new_message("assistant", (text_span){answer->text, answer->text_size});
    json_object_object_add(reply, "is_raw_answer", json_object_new_boolean(true));
    json_object_array_add(c->turns, reply);
    c->answers++;
    return MOIETY_OK;
}

void moiety_chat_interrupt(moiety_chat *c)
{
    c->generation.runner.cancel.requested = true;
}
