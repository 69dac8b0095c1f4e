/* Comparing two models or checkpoints, tensor by tensor and a piece at a time. */
#include "tools/subject.h"

#include "base/float_mode.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE = 1 << 16, WIDEST_NUMBER = 8, SIDES = 2 }; /* elements, bytes */

/* How two tensors of one name differ. */
typedef struct {
    const char *how; /* "values", "bytes", "shape", "type" or "missing"; NULL: they do not */
    state_part part;
    const stored_tensor *sides[SIDES]; /* NULL on the side that lacks it */
    int64_t count, at;                 /* of the elements that differ, and the one that does most */
    double largest, values[SIDES];
} difference;

typedef struct {
    subject subjects[SIDES];
    listing parts[PART_COUNT][SIDES];
    char *pieces[SIDES];
    progress_counter progress;
    int64_t compared, differing;
    difference first, worst;
} comparison;

/* Bits count, so that 0 and -0 differ; but one NaN is as good as another. */
static bool same_number(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static void compare_numbers(const comparison *c, difference *d, range elements)
{
    for (int64_t i = 0; i < elements.count; i++) {
        const double a = dtype_value_at(c->pieces[0], d->sides[0]->type, i);
        const double b = dtype_value_at(c->pieces[1], d->sides[1]->type, i);
        if (same_number(a, b)) continue;
        const double gap = isnan(a - b) ? INFINITY : fabs(a - b);
        if (d->count++ == 0 || gap > d->largest)
            *d = (difference){
                "values", d->part, {d->sides[0], d->sides[1]}, d->count, elements.begin + i,
                gap,      {a, b}};
    }
}

/* A type that is not floating-point is taken byte by byte. */
static moiety_status compare_values(comparison *c, difference *d, const listed_tensor *pair[SIDES],
                                    moiety_error *err)
{
    const bool floats = d->sides[0]->type != DTYPE_OTHER,
               alike = d->sides[0]->type == d->sides[1]->type;
    int64_t size[SIDES];
    for (int side = 0; side < SIDES; side++)
        size[side] = floats ? (int64_t)dtype_size(d->sides[side]->type) : 1;
    const int64_t count = d->sides[0]->bytes / size[0];
    for (int64_t done = 0; done < count; done += PIECE) {
        const range next = {done, min_i64(PIECE, count - done)};
        for (int side = 0; side < SIDES; side++) {
            const range bytes = {next.begin * size[side], next.count * size[side]};
            const moiety_status status =
                listing_read(&c->parts[d->part][side], pair[side], bytes, c->pieces[side], err);
            if (status) return status;
        }
        progress_add(&c->progress, next.count * size[0]);
        if (alike && memcmp(c->pieces[0], c->pieces[1], (size_t)(next.count * size[0])) == 0)
            continue;
        if (floats)
            compare_numbers(c, d, next);
        else
            d->how = "bytes";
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
    difference d = {NULL, part, {a ? &a->stored : NULL, b ? &b->stored : NULL}};
    d.how = mismatch(d.sides[0], d.sides[1]);
    const moiety_status status =
        d.how ? MOIETY_OK : compare_values(c, &d, (const listed_tensor *[]){a, b}, err);
    c->compared++;
    if (d.how && c->differing++ == 0) c->first = d;
    if (d.count && (!c->worst.how || d.largest > c->worst.largest)) c->worst = d;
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

/* JSON has no numbers for the others. */
static json_object *json_number(double value)
{
    if (isfinite(value)) return json_object_new_double(value);
    return json_object_new_string(isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

static shape position_in(shape s, int64_t element)
{
    shape position = {s.axes};
    for (int axis = s.axes - 1; axis >= 0; element /= s.length[axis--])
        position.length[axis] = element % s.length[axis];
    return position;
}

static json_object *describe_side(const stored_tensor *t)
{
    return t ? JSON_OBJECT({"type", json_object_new_string(t->type_name)},
                           {"shape", shape_to_json(t->shape)})
             : NULL;
}

static json_object *describe(const difference *d)
{
    if (!d->how) return NULL;
    const stored_tensor *either = d->sides[0] ? d->sides[0] : d->sides[1];
    char name[2 * MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", names_of(d->part).prefix, either->name);
    json_object *out = JSON_OBJECT(
        {"name", json_object_new_string(name)}, {"differs_in", json_object_new_string(d->how)},
        {"tensors", JSON_ARRAY(describe_side(d->sides[0]), describe_side(d->sides[1]))});
    if (d->count == 0) return out;
    json_object_object_add(out, "differing_elements", json_object_new_int64(d->count));
    json_object_object_add(out, "largest_difference", json_number(d->largest));
    json_object_object_add(out, "at", shape_to_json(position_in(either->shape, d->at)));
    json_object_object_add(out, "values",
                           JSON_ARRAY(json_number(d->values[0]), json_number(d->values[1])));
    return out;
}

static json_object *parts_of_one(const comparison *c, int side)
{
    json_object *names = json_object_new_array();
    for (state_part part = 0; part < PART_COUNT; part++) {
        if (c->subjects[side].has[part] && !c->subjects[1 - side].has[part])
            json_object_array_add(names, json_object_new_string(names_of(part).name));
    }
    return names;
}

static moiety_status compare(comparison *c, moiety_error *err)
{
    moiety_status status = c->pieces[0] && c->pieces[1] ? MOIETY_OK : FAIL_MEMORY(err);
    for (state_part part = 0; part < PART_COUNT; part++) {
        const bool in_both = c->subjects[0].has[part] && c->subjects[1].has[part];
        for (int side = 0; in_both && !status && side < SIDES; side++)
            status = subject_list(&c->parts[part][side], &c->subjects[side], part, err);
        c->progress.total += listing_bytes(&c->parts[part][0]);
    }
    for (state_part part = 0; !status && part < PART_COUNT; part++)
        status = compare_part(c, part, err);
    return status;
}

moiety_status moiety_diff(char **json, const char *first, const char *second,
                          moiety_progress_callback report, void *user, moiety_error *err)
{
    const fenv_t callers = float_mode_pin();
    comparison c = {.progress = {report, user}};
    for (int side = 0; side < SIDES; side++) c.pieces[side] = malloc((size_t)PIECE * WIDEST_NUMBER);
    moiety_status status = subject_find(&c.subjects[0], first, err);
    if (!status) status = subject_find(&c.subjects[1], second, err);
    if (!status) status = compare(&c, err);

    json_object *out = JSON_OBJECT({"same", json_object_new_boolean(c.differing == 0)},
                                   {"tensors", json_object_new_int64(c.compared)},
                                   {"differing", json_object_new_int64(c.differing)});
    json_object_object_add(out, "first", describe(&c.first));
    json_object_object_add(out, "worst", describe(&c.worst));
    json_object_object_add(out, "not_compared",
                           JSON_ARRAY(parts_of_one(&c, 0), parts_of_one(&c, 1)));
    for (int side = 0; side < SIDES; side++) {
        for (state_part part = 0; part < PART_COUNT; part++) listing_free(&c.parts[part][side]);
        free(c.pieces[side]);
    }
    status = return_json(json, out, status, err);
    float_mode_restore(&callers);
    return status;
}
