/* Fuzzes the JSON parser. A value that it accepts must read back unchanged once it is written. */
#include "harness.h"

#include "formats/json.h"

#include <stdlib.h>

static void expect_round_trip(const json_object *value, json_limits limits, json_style style)
{
    char *written = json_format(value, style);
    json_object *again;
    EXPECT(!json_parse(&again, (text_span){written, strlen(written)}, "again", limits, NULL,
                       &last_error));
    char *rewritten = json_format(again, style);
    EXPECT(strcmp(written, rewritten) == 0);
    EXPECT(json_object_equal((json_object *)value, again));
    json_object_put(again);
    free(rewritten);
    free(written);
}

static void exercise(void)
{
    char *text;
    size_t size;
    if (file_read_all("any.json", 1 << 20, &text, &size, NULL)) return;
    json_limits limits = LONG_JSON;
    limits.allows_nul = size % 2;
    json_object *value;
    if (succeeded(
            json_parse(&value, (text_span){text, size}, "any.json", limits, NULL, &last_error))) {
        expect_round_trip(value, limits, (json_style){0});
        expect_round_trip(value, limits, (json_style){.indented = true, .sorted_keys = true});
    }
    json_object_put(value);
    free(text);
}

const fuzz_target target = {NAMES("any.json"), .exercise = exercise};
