/* The decoders of a tokenizer.json. Each turns a list of tokens into another.
 *
 * A token's text depends on what comes before it. So new ids are decoded after a few earlier ones,
 * and their text is what that adds to the text of the earlier ones alone. */
#include "tokenizer/decoder.h"

#include "tokenizer/parts.h"

#include <ctype.h>
#include <stdlib.h>

typedef enum { JOIN, FUSE, BYTE_LEVEL, BYTE_FALLBACK, METASPACE, REPLACE, STRIP } step_kind;

typedef struct {
    step_kind kind;
    text_pattern *pattern;
    text_span content;
    int64_t left, right; /* how many to strip */
    bool prepended;
} decoding_step;

struct text_decoder {
    const text_codec *codec;
    decoding_step steps[MAX_STAGES];
    int step_count;
    bool falls_back;
    matcher *matcher;
    byte_buffer ids;
    size_t earlier;     /* how many of the ids have had their text taken */
    byte_buffer tokens; /* each is followed by a fence */
    size_t most_bytes;  /* that those may grow to */
    byte_buffer next, bytes, before, text;
};

static const char fence = '\xff'; /* a byte that UTF-8 never has */

/* ---- Reading ---- */

static moiety_status add_step(text_decoder *d, decoding_step step, moiety_error *err)
{
    d->falls_back |= step.kind == BYTE_FALLBACK;
    if (d->step_count < MAX_STAGES) {
        d->steps[d->step_count++] = step;
        return MOIETY_OK;
    }
    pattern_free(step.pattern);
    return REFUSE(err, "more than %d steps are not supported" USE_NPY, MAX_STAGES);
}

static moiety_status read_plain(void *d, const json_object *part, moiety_error *err)
{
    static const char *const types[] = {"Fuse", "ByteLevel", "ByteFallback", NULL};
    int index;
    const moiety_status status = part_choice(&index, part, "type", types, err);
    return status ? status : add_step(d, (decoding_step){(step_kind)(FUSE + index)}, err);
}

static moiety_status read_metaspace(void *d, const json_object *part, moiety_error *err)
{
    const text_span mark = part_text(part, "replacement");
    int scheme = PREPEND_NEVER;
    moiety_status status = part_prepend_scheme(&scheme, part, err);
    decoding_step step = {METASPACE, .content = {" ", 1}, .prepended = scheme != PREPEND_NEVER};
    if (!status) status = pattern_compile(&step.pattern, mark.bytes, mark.size, true, err);
    return status ? status : add_step(d, step, err);
}

static moiety_status read_replace(void *d, const json_object *part, moiety_error *err)
{
    text_pattern *pattern;
    const moiety_status status = part_pattern(&pattern, part, err);
    if (status) return status;
    return add_step(d, (decoding_step){REPLACE, pattern, part_text(part, "content")}, err);
}

static moiety_status read_strip(void *d, const json_object *part, moiety_error *err)
{
    return add_step(d,
                    (decoding_step){STRIP, NULL, part_text(part, "content"),
                                    json_as_int(json_object_object_get(part, "start")),
                                    json_as_int(json_object_object_get(part, "stop"))},
                    err);
}

static const part_type decoders[] = {
    {"Fuse", "", read_plain},
    {"ByteLevel", BYTE_LEVEL_OPTIONS, read_plain},
    {"ByteFallback", "", read_plain},
    {"Metaspace", METASPACE_OPTIONS, read_metaspace},
    {"Replace", "pattern:O content:S", read_replace},
    {"Strip", "content:S start:I stop:I", read_strip},
    {0},
};

static moiety_status read_steps(text_decoder *d, moiety_error *err)
{
    const json_object *part = json_object_object_get(d->codec->file, "decoder");
    if (!json_object_is_type(part, json_type_object))
        return add_step(d, (decoding_step){JOIN}, err);
    const moiety_status status =
        part_read(&(part_role){"decoder", "decoders", decoders}, part, d, err);
    char *fix = status && err ? strstr(err->message, USE_NPY) : NULL;
    if (fix) *fix = '\0';
    if (fix) error_append(err, "; generate with transformers");
    if (status) error_prefix(err, "tokenizer.json");
    return status;
}

/* ---- Decoding a list ---- */

/* The byte that a token such as <0x0A> stands for, or -1. */
static int fallback_byte(text_span token)
{
    const char *t = token.bytes;
    if (token.size != 6 || memcmp(t, "<0x", 3) != 0 || t[5] != '>') return -1;
    return isxdigit((unsigned char)t[3]) && isxdigit((unsigned char)t[4])
               ? (int)strtol(t + 3, NULL, 16)
               : -1;
}

/* A run of byte tokens is one token if all of it is valid, and otherwise U+FFFD for each. */
static void end_byte_run(text_decoder *d)
{
    const bool valid = utf8_valid_size(d->bytes.bytes, d->bytes.size) == d->bytes.size;
    for (size_t i = 0; i < d->bytes.size; i++) {
        buffer_add(&d->next, valid ? d->bytes.bytes + i : REPLACEMENT_CHARACTER, valid ? 1 : 3);
        if (!valid || i + 1 == d->bytes.size) buffer_add(&d->next, &fence, 1);
    }
    d->bytes.size = 0;
}

/* A token with a character that spells no byte, such as an added one, stands for its own bytes. */
static void add_spelled_bytes(byte_buffer *out, text_span token)
{
    const size_t start = out->size;
    for (const char *at = token.bytes; at < token.bytes + token.size;) {
        const int32_t code = utf8_next(&at);
        int byte = 0;
        while (byte < BYTE_IDS && byte_spelling((unsigned char)byte) != code) byte++;
        if (byte == BYTE_IDS) {
            out->size = start;
            buffer_add(out, token.bytes, token.size);
            return;
        }
        buffer_add(out, &(unsigned char){(unsigned char)byte}, 1);
    }
}

static text_span stripped(text_span token, const decoding_step *step)
{
    const text_span mark = step->content;
    for (int64_t i = 0; i < step->left && mark.size && token.size >= mark.size; i++) {
        if (memcmp(token.bytes, mark.bytes, mark.size) != 0) break;
        token = (text_span){token.bytes + mark.size, token.size - mark.size};
    }
    for (int64_t i = 0; i < step->right && mark.size && token.size >= mark.size; i++) {
        if (memcmp(token.bytes + token.size - mark.size, mark.bytes, mark.size) != 0) break;
        token.size -= mark.size;
    }
    return token;
}

static void decode_token(text_decoder *d, const decoding_step *step, text_span token, bool first)
{
    if (step->kind == BYTE_LEVEL) {
        add_spelled_bytes(&d->bytes, token);
        return;
    }
    if (step->kind == BYTE_FALLBACK && fallback_byte(token) >= 0) {
        buffer_add(&d->bytes, &(unsigned char){(unsigned char)fallback_byte(token)}, 1);
        return;
    }
    end_byte_run(d);
    if (step->kind == STRIP) token = stripped(token, step);
    if (step->kind == JOIN && !first) buffer_add(&d->next, " ", 1);
    if (step->pattern)
        add_replaced(&d->next, d->most_bytes, step->pattern, d->matcher,
                     first && step->prepended ? (text_span){0} : step->content,
                     (text_piece){token.bytes, token.size});
    else
        buffer_add(&d->next, token.bytes, token.size);
    if (step->kind != FUSE) buffer_add(&d->next, &fence, 1);
}

static void run_step(text_decoder *d, const decoding_step *step)
{
    d->next.size = d->bytes.size = 0;
    for (size_t at = 0;
         at < d->tokens.size && !d->tokens.failed && d->next.size <= d->most_bytes;) {
        const char *start = d->tokens.bytes + at, *end = memchr(start, fence, d->tokens.size - at);
        decode_token(d, step, (text_span){start, (size_t)(end - start)}, at == 0);
        at += (size_t)(end - start) + 1;
    }
    if (step->kind == BYTE_LEVEL)
        utf8_add_lossy(&d->next, d->bytes.bytes, d->bytes.size);
    else
        end_byte_run(d);
    if (step->kind == FUSE || step->kind == BYTE_LEVEL) buffer_add(&d->next, &fence, 1);
    const byte_buffer done = d->tokens;
    d->tokens = d->next;
    d->tokens.failed |= done.failed || d->bytes.failed;
    d->next = done;
}

/* Under `bytes`, an id past them shows as U+FFFD. The library passes over an id without a token. */
static moiety_status decode(text_decoder *d, size_t first, size_t end, byte_buffer *out,
                            moiety_error *err)
{
    const int32_t *ids = (const int32_t *)d->ids.bytes;
    d->tokens.size = out->size = 0;
    if (d->ids.failed || !buffer_reserve(out, 1)) return FAIL_MEMORY(err);
    for (size_t i = first; !d->codec && i < end; i++) {
        const char byte = (char)ids[i];
        buffer_add(out, ids[i] < BYTE_IDS ? &byte : REPLACEMENT_CHARACTER,
                   ids[i] < BYTE_IDS ? 1 : 3);
    }
    for (size_t i = first; d->codec && i < end; i++) {
        const text_span token = codec_text(d->codec, ids[i]);
        buffer_add(&d->tokens, token.bytes, token.size);
        if (token.bytes) buffer_add(&d->tokens, &fence, 1);
    }
    d->most_bytes = d->tokens.size + most_growth(d->tokens.size);
    for (int i = 0; i < d->step_count; i++) {
        run_step(d, &d->steps[i]);
        if (d->tokens.size > d->most_bytes) return refuse_growth(err);
    }
    const moiety_status status = matcher_status(d->matcher, err);
    if (status) return status;
    for (size_t i = 0; i < d->tokens.size; i++) {
        if (d->tokens.bytes[i] != fence) buffer_add(out, d->tokens.bytes + i, 1);
    }
    return d->tokens.failed ? FAIL_MEMORY(err) : buffer_status(out, err);
}

/* ---- Streaming ---- */

static size_t id_count(const text_decoder *d)
{
    return d->ids.size / sizeof(int32_t);
}

moiety_status decoder_add(text_decoder *d, int32_t id, bool *waits, moiety_error *err)
{
    add_id(&d->ids, id);
    *waits = false;
    if (!d->codec) return MOIETY_OK;
    const text_span token = codec_text(d->codec, id);
    *waits = !token.bytes || (d->falls_back && fallback_byte(token) >= 0);
    if (*waits) return MOIETY_OK;
    const moiety_status status = decode(d, d->earlier, id_count(d), &d->text, err);
    *waits = !status && d->text.size >= 3 &&
             memcmp(d->text.bytes + d->text.size - 3, REPLACEMENT_CHARACTER, 3) == 0;
    return status;
}

/* A bad byte token spoils those before it, but what has been shown cannot be taken back. */
moiety_status decoder_take(text_decoder *d, text_span *text, moiety_error *err)
{
    moiety_status status = decode(d, 0, d->earlier, &d->before, err);
    if (!status) status = decode(d, 0, id_count(d), &d->text, err);
    const size_t shown = d->before.size;
    const bool extends =
        !status && d->text.size >= shown && memcmp(d->text.bytes, d->before.bytes, shown) == 0;
    if (!status) status = decode(d, d->earlier, id_count(d), &d->before, err);
    if (status) return status;
    *text = extends ? (text_span){d->text.bytes + shown, d->text.size - shown}
                    : (text_span){d->before.bytes, d->before.size};
    if (d->before.size) buffer_drop(&d->ids, d->earlier * sizeof(int32_t));
    d->earlier = id_count(d);
    return MOIETY_OK;
}

moiety_status decoder_open(text_decoder **out, const text_codec *codec, const int32_t *prompt,
                           size_t count, moiety_error *err)
{
    text_decoder *d = *out = calloc(1, sizeof *d);
    if (!d) return FAIL_MEMORY(err);
    *d = (text_decoder){codec, .matcher = matcher_new(), .earlier = count};
    buffer_add(&d->ids, prompt, count * sizeof *prompt);
    moiety_status status = d->matcher ? buffer_status(&d->ids, err) : FAIL_MEMORY(err);
    if (!status && codec) status = read_steps(d, err);
    if (!status) return MOIETY_OK;
    decoder_free(d);
    *out = NULL;
    return status;
}

void decoder_free(text_decoder *d)
{
    if (!d) return;
    for (int i = 0; i < d->step_count; i++) pattern_free(d->steps[i].pattern);
    matcher_free(d->matcher);
    byte_buffer *buffers[] = {&d->ids, &d->tokens, &d->next, &d->bytes, &d->before, &d->text, NULL};
    for (byte_buffer **b = buffers; *b; b++) buffer_free(*b);
    free(d);
}
