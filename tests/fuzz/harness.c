/* Writes each fuzzer input as files, runs the target on them, and checks its failures. */
#include "harness.h"

#include "base/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define HEADING_START "\n==> "
#define HEADING_END " <==\n"

moiety_error last_error;

static struct {
    file_path scratch, work; /* `work` is inside `scratch`. */
    int original_folder;
    text_list fixture_names;
    byte_buffer *fixture_files;
} state;

void report_finding(const char *what, const char *file, int line)
{
    fprintf(stderr, "%s:%d: expected %s; the last message was: %s\n", file, line, what,
            last_error.message);
    abort();
}

bool succeeded(moiety_status status)
{
    if (status) {
        EXPECT(status == MOIETY_BAD_INPUT || status == MOIETY_DAMAGED || status == MOIETY_DIVERGED);
        EXPECT(strstr(last_error.message, "; "));
    }
    last_error.message[0] = '\0';
    return !status;
}

void write_file(const char *name, const void *bytes, size_t size)
{
    EXPECT(!folder_make(path_parent(name).text, &last_error));
    const int descriptor = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    EXPECT(descriptor >= 0 && write(descriptor, bytes, size) == (ssize_t)size);
    close(descriptor);
}

void write_text(const char *name, const char *text)
{
    write_file(name, text, strlen(text));
}

void fill_length(byte_buffer *file, size_t at, size_t size)
{
    if (file->size < at + size || memcmp(file->bytes + at, "########", size) != 0) return;
    const char *rest = file->bytes + at + size, *end = memchr(rest, '\n', file->size - at - size);
    const uint64_t length = end ? (uint64_t)(end - rest) + 1 : file->size - at - size;
    memcpy(file->bytes + at, &length, size);
}

static void remove_scratch(void)
{
    folder_remove(state.scratch.text, NULL);
}

static void read_fixture(void)
{
    EXPECT(!folder_walk(target.fixture, &state.fixture_names, &last_error));
    state.fixture_files = calloc(state.fixture_names.count, sizeof *state.fixture_files);
    EXPECT(state.fixture_files);
    for (size_t i = 0; i < state.fixture_names.count; i++) {
        byte_buffer *file = &state.fixture_files[i];
        const file_path path = path_join(target.fixture, state.fixture_names.items[i]);
        EXPECT(!file_read_all(path.text, 1 << 20, &file->bytes, &file->size, &last_error));
    }
}

static void set_up(void)
{
    const char *tmpdir = getenv("TMPDIR");
    state.scratch = path_join(tmpdir && *tmpdir ? tmpdir : "/tmp", "moiety-fuzz-XXXXXX");
    EXPECT(mkdtemp(state.scratch.text));
    atexit(remove_scratch);
    state.work = path_join(state.scratch.text, "work");
    state.original_folder = open(".", O_RDONLY | O_DIRECTORY);
    setenv("HF_HUB_CACHE", state.scratch.text, 1);
    if (target.fixture) read_fixture();
}

/* Returns the first heading from `at` on that names one of the target's files, or else `end`. */
static const char *find_heading(const char *at, const char *end, const char **name)
{
    for (; (at = memmem(at, (size_t)(end - at), HEADING_START, strlen(HEADING_START))); at++) {
        for (const char *const *known = target.names; *known; known++) {
            char heading[128];
            const int length =
                snprintf(heading, sizeof heading, HEADING_START "%s" HEADING_END, *known);
            *name = *known;
            if (end - at >= length && memcmp(at, heading, (size_t)length) == 0) return at;
        }
    }
    return end;
}

static void write_input_files(const char *at, const char *end)
{
    for (size_t i = 0; i < state.fixture_names.count; i++)
        write_file(state.fixture_names.items[i], state.fixture_files[i].bytes,
                   state.fixture_files[i].size);
    for (const char *name = target.names[0], *next = NULL;; name = next) {
        const char *stop = find_heading(at, end, &next);
        byte_buffer file = {0};
        EXPECT(buffer_reserve(&file, 1));
        buffer_add(&file, at, (size_t)(stop - at));
        if (target.fix_up) target.fix_up(name, &file);
        if (file.size || stop == end || name != target.names[0])
            write_file(name, file.bytes, file.size);
        buffer_free(&file);
        if (stop == end) return;
        at = stop + strlen(HEADING_START) + strlen(next) + strlen(HEADING_END);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!*state.scratch.text) set_up();
    EXPECT(!folder_make(state.work.text, &last_error) && chdir(state.work.text) == 0);
    write_input_files((const char *)data, (const char *)data + size);
    target.exercise();
    EXPECT(fchdir(state.original_folder) == 0 && !folder_remove(state.work.text, &last_error));
    return 0;
}
