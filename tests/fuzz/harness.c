/* Laying an input out as files, and judging failures. */
#include "harness.h"

#include "base/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OPENING "\n==> "
#define CLOSING " <==\n"

moiety_error problem;

static struct {
    file_path scratch, work; /* the second lies in the first */
    int callers_folder;
    text_list fixture_names;
    byte_buffer *fixture_files;
} bench;

void report_finding(const char *what, const char *file, int line)
{
    fprintf(stderr, "%s:%d: expected %s; the last message was: %s\n", file, line, what,
            problem.message);
    abort();
}

bool passes(moiety_status status)
{
    if (status) {
        EXPECT(status == MOIETY_BAD_INPUT || status == MOIETY_DAMAGED || status == MOIETY_DIVERGED);
        EXPECT(strstr(problem.message, "; "));
    }
    problem.message[0] = '\0';
    return !status;
}

void put_file(const char *name, const void *bytes, size_t size)
{
    EXPECT(!folder_make(path_parent(name).text, &problem));
    const int descriptor = open(name, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    EXPECT(descriptor >= 0 && write(descriptor, bytes, size) == (ssize_t)size);
    close(descriptor);
}

void put_text(const char *name, const char *text)
{
    put_file(name, text, strlen(text));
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
    folder_remove(bench.scratch.text, NULL);
}

static void read_fixture(void)
{
    EXPECT(!folder_walk(target.fixture, &bench.fixture_names, &problem));
    bench.fixture_files = calloc(bench.fixture_names.count, sizeof *bench.fixture_files);
    EXPECT(bench.fixture_files);
    for (size_t i = 0; i < bench.fixture_names.count; i++) {
        byte_buffer *file = &bench.fixture_files[i];
        const file_path path = path_join(target.fixture, bench.fixture_names.items[i]);
        EXPECT(!file_read_all(path.text, 1 << 20, &file->bytes, &file->size, &problem));
    }
}

static void set_up(void)
{
    const char *place = getenv("TMPDIR");
    bench.scratch = path_join(place && *place ? place : "/tmp", "moiety-fuzz-XXXXXX");
    EXPECT(mkdtemp(bench.scratch.text));
    atexit(remove_scratch);
    bench.work = path_join(bench.scratch.text, "work");
    bench.callers_folder = open(".", O_RDONLY | O_DIRECTORY);
    setenv("HF_HUB_CACHE", bench.scratch.text, 1);
    if (target.fixture) read_fixture();
}

/* The first line from `at` on that starts one of the target's files, or else `end`. */
static const char *find_heading(const char *at, const char *end, const char **name)
{
    for (; (at = memmem(at, (size_t)(end - at), OPENING, strlen(OPENING))); at++) {
        for (const char *const *known = target.names; *known; known++) {
            char heading[128];
            const int length = snprintf(heading, sizeof heading, OPENING "%s" CLOSING, *known);
            *name = *known;
            if (end - at >= length && memcmp(at, heading, (size_t)length) == 0) return at;
        }
    }
    return end;
}

static void lay_out(const char *at, const char *end)
{
    for (size_t i = 0; i < bench.fixture_names.count; i++)
        put_file(bench.fixture_names.items[i], bench.fixture_files[i].bytes,
                 bench.fixture_files[i].size);
    for (const char *name = target.names[0], *next = NULL;; name = next) {
        const char *stop = find_heading(at, end, &next);
        byte_buffer file = {0};
        EXPECT(buffer_reserve(&file, 1));
        buffer_add(&file, at, (size_t)(stop - at));
        if (target.complete) target.complete(name, &file);
        if (file.size || stop == end || name != target.names[0])
            put_file(name, file.bytes, file.size);
        buffer_free(&file);
        if (stop == end) return;
        at = stop + strlen(OPENING) + strlen(next) + strlen(CLOSING);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!*bench.scratch.text) set_up();
    EXPECT(!folder_make(bench.work.text, &problem) && chdir(bench.work.text) == 0);
    lay_out((const char *)data, (const char *)data + size);
    target.exercise();
    EXPECT(fchdir(bench.callers_folder) == 0 && !folder_remove(bench.work.text, &problem));
    return 0;
}
