/* JSON Lines and plain text, in any encoding and packing, on to their sequences. Each line is also
 * compared with Jansson's reading of it. */
#include "uses.h"

#include "formats/json.h"
#include "formats/json_lines.h"
#include "formats/utf8.h"

#include <stdlib.h>

static const char *const names[] = {"data.jsonl", "data.txt", "long.jsonl", "long.txt", NULL};

/* A long file is its input many times over, so that it is read in several pieces. */
static void complete(const char *name, byte_buffer *file)
{
    enum { LONG_BYTES = 70000 };
    while (strncmp(name, "long", 4) == 0 && file->size && file->size < LONG_BYTES) {
        EXPECT(buffer_reserve(file, file->size));
        buffer_add(file, file->bytes, file->size);
    }
}

static void expect_same(text_span ours, const json_t *theirs)
{
    EXPECT(json_is_string(theirs) && ours.size == json_string_length(theirs));
    EXPECT(memcmp(ours.bytes, json_string_value(theirs), ours.size) == 0);
}

static void compare_line(char *line, size_t size)
{
    enum { SHALLOW = 200 }; /* a line of this size is within the limit on nesting */
    if (utf8_valid_size(line, size) < size || memchr(line, '\r', size) || memchr(line, 0, size))
        return;
    json_t *theirs = json_loadb(line, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, NULL);
    const bool plain_keys = size <= SHALLOW && !memmem(line, size, "\\u00", 4);
    line_record ours;
    const bool read = passes(json_line_read(&ours, line, size, &problem));
    if (plain_keys && json_is_string(json_object_get(theirs, "text"))) EXPECT(read);
    if (theirs && read && ours.kind == LINE_TEXT)
        expect_same(ours.text, json_object_get(theirs, "text"));
    if (theirs && read && ours.kind == LINE_PROMPT) {
        expect_same(ours.prompt, json_object_get(theirs, "prompt"));
        expect_same(ours.completion, json_object_get(theirs, "completion"));
    }
    json_decref(theirs);
}

static void exercise(void)
{
    put_text("words.json", "{\"pre_tokenizer\": {\"type\": \"Whitespace\"}, \"model\": "
                           "{\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}}");
    for (const char *const *name = names; *name; name++) {
        if (path_exists(*name))
            use_corpus(*name, text_ends_with(*name, ".txt") ? "words.json" : "bytes", "none");
    }
    char *text;
    size_t size;
    if (file_read_all(names[0], 1 << 20, &text, &size, NULL)) return;
    for (char *line = text, *end; line < text + size; line = end + 1) {
        end = memchr(line, '\n', (size_t)(text + size - line));
        if (!end) end = text + size;
        compare_line(line, (size_t)(end - line));
    }
    free(text);
}

const fuzz_target target = {names, .complete = complete, .exercise = exercise};
