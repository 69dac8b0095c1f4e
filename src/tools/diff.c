/* `moiety diff`: comparing two models or checkpoints tensor by tensor, in bounded memory. */
#include "tools/dequantized.h"
#include "tools/tool_input.h"

#include "base/float_mode.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* CHUNK counts elements, and MAX_ELEMENT_BYTES is the size of a double. */
enum { CHUNK = 1 << 16, MAX_ELEMENT_BYTES = 8, SIDES = 2 };

/* The difference between two tensors with the same name. */
typedef struct {
    /* One of "values", "bytes", "shape", "type" and "missing", or NULL if the tensors are equal. */
    const char *differs_in;
    state_part part;
    const stored_tensor *sides[SIDES]; /* NULL for an input that lacks the tensor */
    /* The number of differing elements, and the index of the largest difference. */
    int64_t count, at;
    double largest, values[SIDES];
} difference;

typedef struct {
    tool_input inputs[SIDES];
    listing parts[PART_COUNT][SIDES];
    dequantized values[PART_COUNT][SIDES];
    char *chunks[SIDES];
    progress_counter progress;
    int64_t compared, differing;
    difference first, worst;
} comparison;

/* 0 and -0 are different, but all NaNs are equal. */
static bool same_number(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static void compare_numbers(const comparison *c, difference *d, range elements)
{
    for (int64_t i = 0; i < elements.count; i++) {
        const double a = dtype_value_at(c->chunks[0], d->sides[0]->type, i);
        const double b = dtype_value_at(c->chunks[1], d->sides[1]->type, i);
        if (same_number(a, b)) continue;
        const double distance = isnan(a - b) ? INFINITY : fabs(a - b);
        if (d->count++ > 0 && distance <= d->largest) continue;
        d->differs_in = "values";
        d->at = elements.begin + i;
        d->largest = distance;
        d->values[0] = a;
        d->values[1] = b;
    }
}

/* Tensors that are not floating-point are compared byte by byte. */
static moiety_status compare_values(comparison *c, difference *d, const listed_tensor *pair[SIDES],
                                    moiety_error *err)
{
    const bool floats = d->sides[0]->type != DTYPE_OTHER,
               same_dtype = d->sides[0]->type == d->sides[1]->type;
    int64_t size[SIDES];
    for (int side = 0; side < SIDES; side++)
        size[side] = max_i64((int64_t)dtype_size(d->sides[side]->type), 1);
    const int64_t count = d->sides[0]->bytes / size[0];
    for (int64_t done = 0; done < count; done += CHUNK) {
        const range next = {done, min_i64(CHUNK, count - done)};
        for (int side = 0; side < SIDES; side++) {
            const range bytes = {next.begin * size[side], next.count * size[side]};
            const moiety_status status =
                dequantized_read(&c->values[d->part][side], &c->parts[d->part][side], pair[side],
                                 bytes, c->chunks[side], err);
            if (status) return status;
        }
        progress_add(&c->progress, next.count * size[0]);
        if (same_dtype && memcmp(c->chunks[0], c->chunks[1], (size_t)(next.count * size[0])) == 0)
            continue;
        if (floats)
            compare_numbers(c, d, next);
        else
            d->differs_in = "bytes";
    }
    return MOIETY_OK;
}

static const char *mismatch(const stored_tensor *a, const stored_tensor *b)
{
    if (!a || !b) return "missing";
    if (!shape_equal(a->shape, b->shape)) return "shape";
    const bool floats = a->type != DTYPE_OTHER && b->type != DTYPE_OTHER;
    return floats || (strcmp(a->type_name, b->type_name) == 0 && a->bytes == b->bytes) ? NULL
                                                                                       : "type";
}

static moiety_status compare_tensors(comparison *c, state_part part, const listed_tensor *a,
                                     const listed_tensor *b, moiety_error *err)
{
    difference d = {.part = part, .sides = {a ? &a->stored : NULL, b ? &b->stored : NULL}};
    d.differs_in = mismatch(d.sides[0], d.sides[1]);
    const moiety_status status =
        d.differs_in ? MOIETY_OK : compare_values(c, &d, (const listed_tensor *[]){a, b}, err);
    c->compared++;
    if (d.differs_in && c->differing++ == 0) c->first = d;
    if (d.count && (!c->worst.differs_in || d.largest > c->worst.largest)) c->worst = d;
    return status;
}

static moiety_status compare_part(comparison *c, state_part part, moiety_error *err)
{
    const listing *a = &c->parts[part][0], *b = &c->parts[part][1];
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i < a->count; i++)
        status = compare_tensors(c, part, &a->tensors[i],
                                 listing_find(b, a->tensors[i].stored.name), err);
    for (int64_t i = 0; !status && i < b->count; i++) {
        if (!listing_find(a, b->tensors[i].stored.name))
            status = compare_tensors(c, part, NULL, &b->tensors[i], err);
    }
    return status;
}

/* JSON cannot represent NaN or infinity as numbers, so they become strings. */
static json_object *json_number(double value)
{
    if (isfinite(value)) return json_object_new_double(value);
    return json_object_new_string(isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

static shape unravel_index(shape s, int64_t element)
{
    shape position = {s.axes};
    for (int axis = s.axes - 1; axis >= 0; element /= s.length[axis--])
        position.length[axis] = element % s.length[axis];
    return position;
}

static json_object *tensor_to_json(const stored_tensor *t)
{
    return t ? JSON_OBJECT({"type", json_object_new_string(t->type_name)},
                           {"shape", shape_to_json(t->shape)})
             : NULL;
}

static json_object *difference_to_json(const difference *d)
{
    if (!d->differs_in) return NULL;
    const stored_tensor *either = d->sides[0] ? d->sides[0] : d->sides[1];
    char name[2 * MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", state_part_names(d->part).prefix, either->name);
    json_object *out = JSON_OBJECT(
        {"name", json_object_new_string(name)},
        {"differs_in", json_object_new_string(d->differs_in)},
        {"tensors", JSON_ARRAY(tensor_to_json(d->sides[0]), tensor_to_json(d->sides[1]))});
    if (d->count == 0) return out;
    json_object_object_add(out, "differing_elements", json_object_new_int64(d->count));
    json_object_object_add(out, "largest_difference", json_number(d->largest));
    json_object_object_add(out, "at", shape_to_json(unravel_index(either->shape, d->at)));
    json_object_object_add(out, "values",
                           JSON_ARRAY(json_number(d->values[0]), json_number(d->values[1])));
    return out;
}

static json_object *parts_only_in(const comparison *c, int side)
{
    json_object *names = json_object_new_array();
    for (state_part part = 0; part < PART_COUNT; part++) {
        if (c->inputs[side].has[part] && !c->inputs[1 - side].has[part])
            json_object_array_add(names, json_object_new_string(state_part_names(part).name));
    }
    return names;
}

/* Quantized tensors are compared by their values, or as they are stored if moiety cannot read them.
 */
static moiety_status list_side(comparison *c, state_part part, int side, moiety_error *err)
{
    listing *l = &c->parts[part][side];
    const moiety_status status = tool_input_list(l, &c->inputs[side], part, err);
    if (status) return status;
    return dequantized_open(&c->values[part][side], l, NULL) == MOIETY_NO_MEMORY ? FAIL_MEMORY(err)
                                                                                 : MOIETY_OK;
}

static moiety_status compare(comparison *c, moiety_error *err)
{
    moiety_status status = c->chunks[0] && c->chunks[1] ? MOIETY_OK : FAIL_MEMORY(err);
    for (state_part part = 0; part < PART_COUNT; part++) {
        const bool in_both = c->inputs[0].has[part] && c->inputs[1].has[part];
        for (int side = 0; in_both && !status && side < SIDES; side++)
            status = list_side(c, part, side, err);
        c->progress.total += listing_bytes(&c->parts[part][0]);
    }
    for (state_part part = 0; !status && part < PART_COUNT; part++)
        status = compare_part(c, part, err);
    return status;
}

moiety_status moiety_diff(char **json, const char *first, const char *second,
                          moiety_progress_callback report, void *user, moiety_error *err)
{
    const fenv_t caller_mode = float_mode_pin();
    comparison c = {.progress = {report, user}};
    for (int side = 0; side < SIDES; side++)
        c.chunks[side] = malloc((size_t)CHUNK * MAX_ELEMENT_BYTES);
    moiety_status status = tool_input_find(&c.inputs[0], first, err);
    if (!status) status = tool_input_find(&c.inputs[1], second, err);
    if (!status) status = compare(&c, err);

    json_object *out = JSON_OBJECT({"same", json_object_new_boolean(c.differing == 0)},
                                   {"tensors", json_object_new_int64(c.compared)},
                                   {"differing", json_object_new_int64(c.differing)});
    json_object_object_add(out, "first", difference_to_json(&c.first));
    json_object_object_add(out, "worst", difference_to_json(&c.worst));
    json_object_object_add(out, "not_compared",
                           JSON_ARRAY(parts_only_in(&c, 0), parts_only_in(&c, 1)));
    for (int side = 0; side < SIDES; side++) {
        for (state_part part = 0; part < PART_COUNT; part++) {
            dequantized_free(&c.values[part][side]);
            listing_free(&c.parts[part][side]);
        }
        free(c.chunks[side]);
    }
    status = return_json(json, out, status, err);
    float_mode_restore(&caller_mode);
    return status;
}
