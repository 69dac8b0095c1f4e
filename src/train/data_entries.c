/* Reading data.train and data.valid from YAML. */
#include "train/data_entries.h"

#include "base/path.h"
#include "formats/utf8.h"
#include "train/run_keys.h"

#include <math.h>
#include <stdlib.h>

#define EXAMPLE "{path: web/*.parquet, weight: 3}"

typedef struct {
    data_entries *list;
    const char *key;
    yaml_document_t *document;
    moiety_error *err;
} entry_reader;

static moiety_status refuse_node(const entry_reader *r, const char *what, const yaml_node_t *node,
                                 const char *fix)
{
    json_object *value;
    const bool has_json = !yaml_to_json(&value, r->document, node, NULL);
    error_set(r->err, "%s %s %s; %s", r->key, what,
              has_json ? json_quote(value).text : "a value of the wrong kind", fix);
    json_object_put(value);
    return MOIETY_BAD_INPUT;
}

static moiety_status add_pattern(const entry_reader *r, const yaml_node_t *node)
{
    data_entries *list = r->list;
    if (!yaml_text(node) || !*yaml_text(node) || yaml_is_null(node))
        return refuse_node(r, "has", node,
                           "give a path, a glob, or a list of them or of sources such as " EXAMPLE);
    size_t *grown = realloc(list->entry_of, (list->patterns.count + 1) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(r->err);
    list->entry_of = grown;
    grown[list->patterns.count] = list->names.count;
    char *path = expand_home(yaml_text(node));
    const moiety_status status =
        path ? text_list_add(&list->patterns, r->err, "%s", path) : FAIL_MEMORY(r->err);
    free(path);
    return status;
}

/* A name is a key in metrics.jsonl, so it must be unique, and valid UTF-8. */
static moiety_status add_name(const entry_reader *r, const char *name)
{
    text_list *names = &r->list->names;
    byte_buffer text = {0};
    utf8_add_lossy(&text, name, strlen(name));
    buffer_add(&text, "", 1);
    if (text.failed) {
        buffer_free(&text);
        return FAIL_MEMORY(r->err);
    }
    bool is_taken = false;
    for (size_t i = 0; i < names->count && names->count < 1000; i++)
        is_taken |= strcmp(names->items[i], text.bytes) == 0;
    const moiety_status status =
        is_taken || names->count >= 1000
            ? text_list_add(names, r->err, "%s#%zu", text.bytes, names->count + 1)
            : text_list_add(names, r->err, "%s", text.bytes);
    buffer_free(&text);
    return status;
}

static moiety_status add_entry(const entry_reader *r, const yaml_node_t *paths,
                               const yaml_node_t *name, double weight)
{
    data_entries *list = r->list;
    const size_t count = yaml_item_count(paths);
    moiety_status status = count ? MOIETY_OK : add_pattern(r, paths);
    for (size_t i = 0; !status && i < count; i++)
        status = add_pattern(r, yaml_item(r->document, paths, i));
    if (status) return status;
    double *grown = realloc(list->weights, (list->names.count + 1) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(r->err);
    list->weights = grown;
    grown[list->names.count] = weight;
    return add_name(r, yaml_text(name ? name : yaml_item(r->document, paths, 0)));
}

static moiety_status add_mapping(const entry_reader *r, const yaml_node_t *mapping)
{
    enum { PATH, WEIGHT, NAME, FIELDS };
    static const char *const fields[FIELDS] = {"path", "weight", "name"};
    const yaml_node_t *values[FIELDS] = {0};
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(r->document, pair->key);
        int field = 0;
        while (field < FIELDS && !(yaml_text(key) && !strcmp(yaml_text(key), fields[field])))
            field++;
        if (field == FIELDS || values[field])
            return refuse_node(r, "has a source with the unknown or repeated key", key,
                               "give each source a path, and optionally a weight and a name");
        values[field] = yaml_document_get_node(r->document, pair->value);
    }
    if (!values[PATH])
        return refuse_node(r, "has the source", mapping, "give it a path, as in " EXAMPLE);
    double weight = 1;
    if (values[WEIGHT] &&
        (!yaml_to_number(values[WEIGHT], &weight) || !(weight >= 0 && weight <= 1e30)))
        return refuse_node(r, "has the weight", values[WEIGHT], "use a number that is 0 or more");
    if (values[NAME] && !yaml_text(values[NAME]))
        return refuse_node(r, "has the name", values[NAME], "use one word");
    r->list->has_mappings = true;
    r->list->has_weights |= values[WEIGHT] != NULL;
    return weight > 0 ? add_entry(r, values[PATH], values[NAME], weight) : MOIETY_OK;
}

moiety_status data_entries_read(data_entries *list, const char *key, bool allows_fraction,
                                yaml_document_t *document, const yaml_node_t *node,
                                moiety_error *err)
{
    const entry_reader r = {list, key, document, err};
    double fraction;
    if (allows_fraction && yaml_to_number(node, &fraction) && !path_exists(yaml_text(node))) {
        if (!(fraction >= 0 && fraction < 1))
            return refuse_node(&r, "is", node, "give paths, or a fraction below 1, such as 0.02");
        list->fraction = fraction;
        return MOIETY_OK;
    }
    if (allows_fraction && yaml_text(node) && text_ends_with(yaml_text(node), "%") &&
        !path_exists(yaml_text(node)))
        return refuse_node(&r, "is", node, "write a percentage as a fraction, such as 0.02");
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < yaml_item_count(node); i++) {
        const yaml_node_t *item = yaml_item(document, node, i);
        status = item->type == YAML_MAPPING_NODE    ? add_mapping(&r, item)
                 : item->type == YAML_SEQUENCE_NODE ? add_pattern(&r, item)
                                                    : add_entry(&r, item, NULL, 1);
    }
    if (status || list->names.count || allows_fraction) return status;
    return refuse_node(&r, "is", node,
                       list->has_weights ? "give some source a weight above 0"
                                         : "give a path, a glob, or a list of them");
}

void data_entries_clear(data_entries *list)
{
    text_list_clear(&list->patterns);
    text_list_clear(&list->names);
    free(list->entry_of);
    free(list->weights);
    *list = (data_entries){0};
}
