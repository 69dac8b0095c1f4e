/* Any JSON text. Our reading of it must be Jansson's, and must survive being written out. */
#include "harness.h"

#include "formats/json.h"

#include <stdlib.h>

static bool only_python_reads(const json_error_t *why)
{
    return json_error_code(why) == json_error_numeric_overflow || strstr(why->text, "'NaN'") ||
           strstr(why->text, "'Infinity'") || strstr(why->text, "invalid token near '-'");
}

static void exercise(void)
{
    enum { SHALLOW = 200 }; /* a text of this size is within the limit on nesting */
    char *text;
    size_t size;
    if (file_read_all("any.json", 1 << 20, &text, &size, NULL)) return;
    const bool zeros = size % 2;
    const size_t flags = JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | (zeros ? JSON_ALLOW_NUL : 0);
    json_error_t why = {0};
    json_t *ours, *theirs = memchr(text, 0, size) ? NULL : json_loadb(text, size, flags, &why);
    if (json_load_text(&ours, text, size, zeros, &problem)) {
        EXPECT(strstr(problem.message, "not valid JSON"));
        EXPECT(!theirs || (size > SHALLOW && strstr(problem.message, "nesting")));
    } else {
        EXPECT(theirs ? json_equal(ours, theirs) : only_python_reads(&why));
        char *written = json_text_of(ours, JSON_ENCODE_ANY);
        json_t *again = json_load_own(written);
        EXPECT(json_equal(again, ours));
        json_decref(again);
        free(written);
    }
    json_decref(ours);
    json_decref(theirs);
    free(text);
}

const fuzz_target target = {NAMES("any.json"), .exercise = exercise};
