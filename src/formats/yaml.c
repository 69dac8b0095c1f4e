/* Loads YAML with libyaml, interprets its scalars, and converts it to JSON values. */
#include "formats/yaml.h"

#include "base/file.h"
#include "formats/encoding.h"
#include "formats/utf8.h"
#include "formats/yaml_limits.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Appends the fix for a syntax error in `line`. libyaml does not name the characters that come with
 * pasted text, and some of them are invisible. A no-break space fails only in the line after it. */
static void append_fix(const char *text, size_t size, size_t line, moiety_error *err)
{
    for (size_t i = 0, current = 1; i < size && current <= line; current += text[i++] == '\n') {
        if (current + 1 >= line && i + 1 < size && memcmp(text + i, NO_BREAK_SPACE, 2) == 0) {
            error_append(err, "; replace the no-break space (U+00A0) in line %zu by a space",
                         current);
            return;
        }
        const bool starts_line = current == line && (i == 0 || text[i - 1] == '\n');
        if (starts_line && (text[i] == '\t' || text[i] == '`')) {
            error_append(err, text[i] == '`' ? "; remove the Markdown code fence"
                                             : "; indent with spaces instead of tabs");
            return;
        }
    }
    error_append(err, "; indent with spaces, close brackets, and quote a value that starts with *");
}

static moiety_status parse_failure(const yaml_parser_t *parser, const char *text, size_t size,
                                   const char *name, moiety_error *err)
{
    if (parser->error == YAML_MEMORY_ERROR || !parser->problem) return FAIL_MEMORY(err);
    size_t line = parser->problem_mark.line + 1;
    if (parser->error == YAML_READER_ERROR) {
        for (size_t i = 0; i < parser->problem_offset && i < size; i++) line += text[i] == '\n';
        return REFUSE(err, "%s:%zu: %s; save the file as UTF-8 text", name, line, parser->problem);
    }
    error_set(err, "%s:%zu: not valid YAML: %s", name, line, parser->problem);
    if (parser->context)
        error_append(err, " %s from line %zu", parser->context, parser->context_mark.line + 1);
    append_fix(text, size, line, err);
    return MOIETY_BAD_INPUT;
}

static moiety_status parse_utf8(yaml_document_t *document, const char *text, size_t size,
                                const char *name, moiety_error *err)
{
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) return FAIL_MEMORY(err);
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, size);
    moiety_status status = MOIETY_OK;
    yaml_document_t next;
    if (!yaml_parser_load(&parser, document)) {
        status = parse_failure(&parser, text, size, name, err);
    } else if (!yaml_parser_load(&parser, &next)) {
        status = parse_failure(&parser, text, size, name, err);
        yaml_document_delete(document);
    } else {
        const yaml_node_t *second_root = yaml_document_get_root_node(&next);
        if (second_root && !yaml_is_null(second_root)) {
            status = REFUSE(err, "%s:%zu: a second document starts here; remove the --- before it",
                            name, yaml_line(second_root));
            yaml_document_delete(document);
        }
        yaml_document_delete(&next);
    }
    yaml_parser_delete(&parser);
    return status;
}

static moiety_status load(yaml_document_t *document, const char *text, size_t size,
                          const char *name, moiety_error *err)
{
    byte_buffer utf8 = {0};
    moiety_status status = transcode_all(&utf8, text, size, name, err);
    if (!status) status = yaml_check_text(utf8.bytes, utf8.size, name, err);
    if (!status) status = parse_utf8(document, utf8.bytes, utf8.size, name, err);
    buffer_free(&utf8);
    return status;
}

static moiety_status check_aliases_or_delete(yaml_document_t *document, const char *name,
                                             moiety_error *err)
{
    const moiety_status status = yaml_check_aliases(document, name, err);
    if (status) yaml_document_delete(document);
    return status;
}

moiety_status yaml_parse(yaml_document_t *document, const char *text, size_t size, const char *name,
                         moiety_error *err)
{
    const moiety_status status = load(document, text, size, name, err);
    return status ? status : check_aliases_or_delete(document, name, err);
}

moiety_status yaml_parse_override(yaml_document_t *document, const char *text, const char *name,
                                  moiety_error *err)
{
    const moiety_status status = load(document, text, strlen(text), name, err);
    if (!status) return check_aliases_or_delete(document, name, err);
    if (status != MOIETY_BAD_INPUT || *text == '[' || *text == '{') return status;
    if (utf8_valid_size(text, strlen(text)) < strlen(text)) return status;
    if (!yaml_document_initialize(document, NULL, NULL, NULL, 1, 1)) return FAIL_MEMORY(err);
    if (!yaml_document_add_scalar(document, NULL, (const yaml_char_t *)text, -1,
                                  YAML_DOUBLE_QUOTED_SCALAR_STYLE)) {
        yaml_document_delete(document);
        return FAIL_MEMORY(err);
    }
    return check_aliases_or_delete(document, name, err);
}

const char *yaml_text(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static bool is_plain(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_one_of(const yaml_node_t *node, const char *a, const char *b, const char *c)
{
    const char *text = yaml_text(node);
    return text && (!strcasecmp(text, a) || !strcasecmp(text, b) || !strcasecmp(text, c));
}

size_t yaml_item_count(const yaml_node_t *node)
{
    return node->type == YAML_SEQUENCE_NODE
               ? (size_t)(node->data.sequence.items.top - node->data.sequence.items.start)
               : 1;
}

const yaml_node_t *yaml_item(yaml_document_t *document, const yaml_node_t *node, size_t index)
{
    return node->type == YAML_SEQUENCE_NODE
               ? yaml_document_get_node(document, node->data.sequence.items.start[index])
               : node;
}

bool yaml_is_null(const yaml_node_t *node)
{
    return !node || (is_plain(node) && is_one_of(node, "", "~", "null"));
}

bool yaml_to_bool(const yaml_node_t *node, bool *value)
{
    *value = is_one_of(node, "true", "yes", "on");
    return *value || is_one_of(node, "false", "no", "off");
}

enum { MAX_NUMBER_CHARS = 80 };

/* Copies a scalar without the underscores that follow its digits. Returns false if it has any other
 * character that is not in `allowed`. */
static bool copy_number_text(const yaml_node_t *node, const char *allowed,
                             char out[MAX_NUMBER_CHARS])
{
    const char *text = yaml_text(node);
    if (!text || strlen(text) >= MAX_NUMBER_CHARS) return false;
    size_t length = 0;
    for (; *text; text++) {
        if (*text == '_' && length && out[length - 1] >= '0' && out[length - 1] <= '9') continue;
        if (!strchr(allowed, *text)) return false;
        out[length++] = *text;
    }
    out[length] = '\0';
    return length > 0;
}

bool yaml_to_number(const yaml_node_t *node, double *value)
{
    char text[MAX_NUMBER_CHARS], *end;
    if (!copy_number_text(node, "0123456789+-.eE", text)) return false;
    locale_t c_locale = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!c_locale) return false;
    *value = strtod_l(text, &end, c_locale);
    freelocale(c_locale);
    return !*end && isfinite(*value);
}

static bool parse_decimal_integer(const yaml_node_t *node, int64_t *value)
{
    char text[MAX_NUMBER_CHARS], *end;
    if (!copy_number_text(node, "0123456789+-", text)) return false;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return !*end && errno == 0;
}

bool yaml_to_integer(const yaml_node_t *node, int64_t *value)
{
    if (parse_decimal_integer(node, value)) return true;
    double number;
    if (!yaml_to_number(node, &number) || number != floor(number) || fabs(number) > 0x1p53)
        return false;
    *value = (int64_t)number;
    return true;
}

static json_object *scalar_to_json(const yaml_node_t *node)
{
    bool boolean;
    int64_t integer;
    double number;
    if (yaml_is_null(node)) return NULL;
    if (is_plain(node) && yaml_to_bool(node, &boolean)) return json_object_new_boolean(boolean);
    if (is_plain(node) && parse_decimal_integer(node, &integer))
        return json_object_new_int64(integer);
    if (is_plain(node) && yaml_to_number(node, &number)) return json_object_new_double(number);
    return json_object_new_string(yaml_text(node));
}

static moiety_status convert_items(json_object *list, yaml_document_t *document,
                                   const yaml_node_t *node, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    const yaml_node_item_t *item = node->data.sequence.items.start;
    for (; !status && item < node->data.sequence.items.top; item++) {
        json_object *value;
        status = yaml_to_json(&value, document, yaml_document_get_node(document, *item), err);
        if (!status) json_object_array_add(list, value);
    }
    return status;
}

/* Applies the merge key `<<: *anchor`. The mapping's own keys take precedence over merged keys, and
 * earlier anchors over later ones. */
static moiety_status apply_merge_key(json_object *object, moiety_error *err)
{
    json_object *merged = json_object_get(json_object_object_get(object, "<<"));
    if (!json_remove(object, "<<")) return MOIETY_OK;
    const size_t count = json_object_is_type(merged, json_type_array) ? json_item_count(merged) : 1;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < count; i++) {
        json_object *other =
            json_object_is_type(merged, json_type_array) ? json_item(merged, i) : merged;
        if (!json_object_is_type(other, json_type_object))
            status = REFUSE(err, "<< is %s; give it a mapping's alias", json_quote(other).text);
        else
            json_merge_missing(object, other);
    }
    json_object_put(merged);
    return status;
}

static moiety_status convert_pairs(json_object *object, yaml_document_t *document,
                                   const yaml_node_t *node, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
    for (; !status && pair < node->data.mapping.pairs.top; pair++) {
        const char *key = yaml_text(yaml_document_get_node(document, pair->key));
        if (!key) return REFUSE(err, "a key is a list or a mapping; use a string");
        if (json_has(object, key)) return REFUSE(err, "%.200s is given twice; keep one", key);
        json_object *value;
        status = yaml_to_json(&value, document, yaml_document_get_node(document, pair->value), err);
        if (!status) json_object_object_add(object, key, value);
    }
    return status ? status : apply_merge_key(object, err);
}

moiety_status yaml_to_json(json_object **out, yaml_document_t *document, const yaml_node_t *node,
                           moiety_error *err)
{
    *out = NULL;
    const bool scalar = !node || node->type == YAML_SCALAR_NODE;
    const bool list = !scalar && node->type == YAML_SEQUENCE_NODE;
    json_object *value = scalar ? scalar_to_json(node)
                         : list ? json_object_new_array()
                                : json_object_new_object();
    const moiety_status status =
        scalar ? MOIETY_OK : (list ? convert_items : convert_pairs)(value, document, node, err);
    if (status)
        json_object_put(value);
    else
        *out = value;
    return status;
}

moiety_status yaml_read_json(json_object **out, const char *path, moiety_error *err)
{
    *out = NULL;
    char *text;
    size_t size;
    yaml_document_t document;
    moiety_status status = file_read_all(path, MAX_YAML_BYTES, &text, &size, err);
    if (!status) status = yaml_parse(&document, text, size, path, err);
    free(text);
    if (status) return status;
    status = yaml_to_json(out, &document, yaml_document_get_root_node(&document), err);
    if (status) error_prefix(err, "%s", path);
    yaml_document_delete(&document);
    return status;
}
