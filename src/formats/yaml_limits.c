/* Enforces the limits on the size and depth of a YAML document. */
#include "formats/yaml_limits.h"

enum { MAX_DEPTH = 32, MAX_VALUES = 250000, MAX_ANCHORS = 1000 };

typedef struct {
    const char *name;
    moiety_error *err;
    int depth, values, anchors;
    size_t bytes;
} document_counts;

static moiety_status check_counts(const document_counts *c, size_t line, const char *fix)
{
    if (c->depth > MAX_DEPTH)
        return REFUSE(c->err, "%s:%zu: the value nests deeper than the limit of %d levels; %s",
                      c->name, line, MAX_DEPTH, fix);
    if (c->values > MAX_VALUES)
        return REFUSE(c->err, "%s:%zu: there are more keys and values than the limit of %d; %s",
                      c->name, line, MAX_VALUES, fix);
    if (c->bytes > MAX_YAML_BYTES)
        return REFUSE(c->err, "%s:%zu: the values have more than the limit of %d bytes; %s",
                      c->name, line, MAX_YAML_BYTES, fix);
    return MOIETY_OK;
}

static moiety_status count_token(document_counts *c, const yaml_token_t *token)
{
    const size_t line = token->start_mark.line + 1;
    switch (token->type) {
    case YAML_TAG_DIRECTIVE_TOKEN:
        return REFUSE(c->err, "%s:%zu: %%TAG is not supported; remove that line", c->name, line);
    case YAML_ANCHOR_TOKEN:
        if (++c->anchors <= MAX_ANCHORS) return MOIETY_OK;
        return REFUSE(c->err, "%s:%zu: there are more anchors than the limit of %d; use fewer",
                      c->name, line, MAX_ANCHORS);
    case YAML_SCALAR_TOKEN:
        if (memchr(token->data.scalar.value, 0, token->data.scalar.length))
            return REFUSE(c->err, "%s:%zu: a string holds a zero byte; remove it", c->name, line);
        break;
    case YAML_BLOCK_SEQUENCE_START_TOKEN:
    case YAML_BLOCK_MAPPING_START_TOKEN:
    case YAML_FLOW_SEQUENCE_START_TOKEN:
    case YAML_FLOW_MAPPING_START_TOKEN: c->depth++; break;
    case YAML_BLOCK_END_TOKEN:
    case YAML_FLOW_SEQUENCE_END_TOKEN:
    case YAML_FLOW_MAPPING_END_TOKEN: c->depth -= c->depth > 0; break;
    /* Every value, even an empty one, follows one of these tokens. */
    case YAML_BLOCK_ENTRY_TOKEN:
    case YAML_FLOW_ENTRY_TOKEN:
    case YAML_KEY_TOKEN: c->values++; break;
    default: break;
    }
    return check_counts(c, line, "is it the right file?");
}

moiety_status yaml_check_text(const char *text, size_t size, const char *name, moiety_error *err)
{
    yaml_parser_t scanner;
    if (!yaml_parser_initialize(&scanner)) return FAIL_MEMORY(err);
    yaml_parser_set_input_string(&scanner, (const unsigned char *)text, size);
    document_counts c = {name, err};
    moiety_status status = MOIETY_OK;
    yaml_token_t token;
    while (!status && !scanner.stream_end_produced && yaml_parser_scan(&scanner, &token)) {
        status = count_token(&c, &token);
        yaml_token_delete(&token);
    }
    if (scanner.error == YAML_MEMORY_ERROR) status = FAIL_MEMORY(err);
    yaml_parser_delete(&scanner);
    return status;
}

static moiety_status count_node(document_counts *c, yaml_document_t *document, int index)
{
    const yaml_node_t *node = yaml_document_get_node(document, index);
    if (!node) return MOIETY_OK;
    const bool is_scalar = node->type == YAML_SCALAR_NODE;
    c->values++;
    c->bytes += is_scalar ? node->data.scalar.length : 0;
    c->depth += !is_scalar;
    moiety_status status = check_counts(c, yaml_line(node), "look for an alias that repeats");
    if (node->type == YAML_SEQUENCE_NODE) {
        const yaml_node_item_t *item = node->data.sequence.items.start;
        for (; !status && item < node->data.sequence.items.top; item++)
            status = count_node(c, document, *item);
    } else if (node->type == YAML_MAPPING_NODE) {
        const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
        for (; !status && pair < node->data.mapping.pairs.top; pair++) {
            status = count_node(c, document, pair->key);
            if (!status) status = count_node(c, document, pair->value);
        }
    }
    c->depth -= !is_scalar;
    return status;
}

moiety_status yaml_check_aliases(yaml_document_t *document, const char *name, moiety_error *err)
{
    enum { ROOT = 1 };
    return count_node(&(document_counts){name, err}, document, ROOT);
}
