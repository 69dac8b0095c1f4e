/* From libyaml's events to its document. */
#include "formats/yaml_compose.h"

typedef struct {
    yaml_parser_t *parser;
    yaml_document_t *document;
    json_t *anchors; /* the node that each names */
} composer;

/* Each gives a node's index, or one of these. */
enum { FAILED = 0, NO_MORE = -1 };
static int take_node(composer *c);

static int follow_alias(composer *c, const yaml_event_t *event)
{
    const json_t *node = json_object_get(c->anchors, (const char *)event->data.alias.anchor);
    if (node) return (int)json_integer_value(node);
    c->parser->problem = "found an alias with no anchor before it";
    c->parser->problem_mark = event->start_mark;
    return FAILED;
}

static int mark_node(composer *c, int node, const yaml_event_t *event, const yaml_char_t *anchor)
{
    if (node == FAILED) return FAILED;
    yaml_document_get_node(c->document, node)->start_mark = event->start_mark;
    if (anchor && json_object_set_new(c->anchors, (const char *)anchor, json_integer(node)))
        return FAILED;
    return node;
}

static int add_node(composer *c, const yaml_event_t *e)
{
    yaml_document_t *d = c->document;
    switch (e->type) {
    case YAML_ALIAS_EVENT: return follow_alias(c, e);
    case YAML_SCALAR_EVENT:
        return mark_node(
            c, yaml_document_add_scalar(d, NULL, e->data.scalar.value, -1, e->data.scalar.style), e,
            e->data.scalar.anchor);
    case YAML_SEQUENCE_START_EVENT:
        return mark_node(c, yaml_document_add_sequence(d, NULL, e->data.sequence_start.style), e,
                         e->data.sequence_start.anchor);
    case YAML_MAPPING_START_EVENT:
        return mark_node(c, yaml_document_add_mapping(d, NULL, e->data.mapping_start.style), e,
                         e->data.mapping_start.anchor);
    default: return NO_MORE;
    }
}

static int fill(composer *c, int node, bool is_mapping)
{
    for (int first; (first = take_node(c)) != FAILED;) {
        if (first == NO_MORE) return node;
        const int value = is_mapping ? take_node(c) : first;
        if (value <= 0) break;
        if (!(is_mapping ? yaml_document_append_mapping_pair(c->document, node, first, value)
                         : yaml_document_append_sequence_item(c->document, node, value)))
            break;
    }
    return FAILED;
}

static int take_node(composer *c)
{
    yaml_event_t event;
    if (!yaml_parser_parse(c->parser, &event)) return FAILED;
    const yaml_event_type_t type = event.type;
    const int node = add_node(c, &event);
    yaml_event_delete(&event);
    if (type == YAML_STREAM_START_EVENT || type == YAML_DOCUMENT_START_EVENT) return take_node(c);
    const bool opens = type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT;
    return node != FAILED && opens ? fill(c, node, type == YAML_MAPPING_START_EVENT) : node;
}

bool yaml_compose(yaml_parser_t *parser, yaml_document_t *document)
{
    if (!yaml_document_initialize(document, NULL, NULL, NULL, 1, 1)) return false;
    composer c = {parser, document, json_object()};
    const int root = c.anchors ? take_node(&c) : FAILED;
    const bool whole = root == NO_MORE || (root != FAILED && take_node(&c) == NO_MORE);
    json_decref(c.anchors);
    if (!whole) yaml_document_delete(document);
    return whole;
}
