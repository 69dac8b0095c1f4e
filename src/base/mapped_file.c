/* Memory-mapped files whose reads are verified against checksums. */
#include "base/mapped_file.h"

#include "base/checksum.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A process can map only some 65,000 files, so a part of up to SMALL bytes is loaded instead. */
enum { SMALL = 32 << 10, PIECE = 64 * MAPPED_BLOCK };

static uint32_t block_checksum(const unsigned char *bytes, int64_t size)
{
    return (uint32_t)checksum_of(bytes, (size_t)size, 0);
}

static moiety_status load(mapped_file *m, const input_file *file, range part, piece_visitor *visit,
                          void *user, moiety_error *err)
{
    *m = (mapped_file){.memory = malloc((size_t)part.count + 1), .part = {0, part.count}};
    if (!m->memory) return FAIL_MEMORY(err);
    const moiety_status status = input_read(file, part.begin, m->memory, (size_t)part.count, err);
    return status || !visit ? status : visit(user, m->memory, m->part, err);
}

/* Computes the blocks' checksums. It reads through the descriptor, so that a large file does not
 * become resident. */
static moiety_status first_pass(const mapped_file *m, const input_file *file, piece_visitor *visit,
                                void *user, moiety_error *err)
{
    unsigned char *bytes = malloc((size_t)min_i64(PIECE, m->part.count));
    moiety_status status = bytes ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t done = 0; !status && done < m->part.count; done += PIECE) {
        const int64_t size = min_i64(PIECE, m->part.count - done);
        status = input_read(file, m->part.begin + done, bytes, (size_t)size, err);
        for (int64_t at = 0; !status && at < size; at += MAPPED_BLOCK)
            m->checksums[(done + at) / MAPPED_BLOCK] =
                block_checksum(bytes + at, min_i64(MAPPED_BLOCK, size - at));
        if (!status && visit) status = visit(user, bytes, (range){done, size}, err);
    }
    free(bytes);
    return status;
}

moiety_status mapped_open(mapped_file *m, const input_file *file, range part, piece_visitor *visit,
                          void *user, moiety_error *err)
{
    if (part.count <= SMALL) return load(m, file, part, visit, user, err);
    *m = (mapped_file){.part = part, .path = strdup(file->path)};
    if (!m->path) return FAIL_MEMORY(err);
    void *memory;
    const moiety_status status = input_map(file, range_end(part), &memory, err);
    if (status) return status;
    m->memory = memory;
    m->checksums = malloc((size_t)ceil_div(part.count, MAPPED_BLOCK) * sizeof *m->checksums);
    if (!m->checksums) return FAIL_MEMORY(err);
    madvise(memory, (size_t)range_end(part), MADV_RANDOM);
    return first_pass(m, file, visit, user, err);
}

void mapped_close(mapped_file *m)
{
    if (!m->path)
        free(m->memory);
    else if (m->memory)
        munmap(m->memory, (size_t)range_end(m->part));
    free(m->checksums);
    free(m->path);
    *m = (mapped_file){0};
}

/* Reading a mapped page past the end of a truncated file raises SIGBUS. When the kernel reads the
 * page instead, to copy it into a pipe, the write call only fails. */
static bool copy_through_pipe(const int pipe[2], unsigned char *to, const unsigned char *from,
                              size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t written = write(pipe[1], from + done, size - done);
        if (written <= 0 || read(pipe[0], to + done, (size_t)written) != written) return false;
        done += (size_t)written;
    }
    return true;
}

static moiety_status read_block(mapped_reader *r, const mapped_file *m, int64_t number)
{
    if (!r->has_pipe && pipe2(r->pipe, O_CLOEXEC | O_NONBLOCK) != 0)
        return FAIL_IO(&r->cause, "make a pipe to read", m->path);
    r->has_pipe = true;
    const int64_t begin = m->part.begin + number * MAPPED_BLOCK;
    const int64_t size = min_i64(MAPPED_BLOCK, range_end(m->part) - begin);
    const int64_t in_page = begin % sysconf(_SC_PAGESIZE);
    /* This makes one disk request for the block, instead of one for each page. */
    madvise(m->memory + begin - in_page, (size_t)(in_page + size), MADV_WILLNEED);
    if (!copy_through_pipe(r->pipe, r->block, m->memory + begin, (size_t)size) ||
        block_checksum(r->block, size) != m->checksums[number])
        return FAIL(&r->cause, MOIETY_IO_FAILED,
                    "%s was changed while it was in use, or can no longer be read, near byte %lld",
                    m->path, (long long)begin);
    r->file = m;
    r->number = number;
    return MOIETY_OK;
}

void mapped_read(mapped_reader *r, const mapped_file *m, range bytes, void *out)
{
    if (!m->checksums && !r->status) {
        memcpy(out, m->memory + m->part.begin + bytes.begin, (size_t)bytes.count);
        return;
    }
    for (int64_t at = bytes.begin; !r->status && at < range_end(bytes);) {
        const int64_t number = at / MAPPED_BLOCK, within = at % MAPPED_BLOCK;
        const int64_t size = min_i64(MAPPED_BLOCK - within, range_end(bytes) - at);
        if (r->file != m || r->number != number) r->status = read_block(r, m, number);
        memcpy((char *)out + (at - bytes.begin), r->block + within, (size_t)size);
        at += size;
    }
    if (r->status) memset(out, 0, (size_t)bytes.count);
}

moiety_status mapped_reader_close(mapped_reader *r, moiety_error *err)
{
    for (int end = 0; r->has_pipe && end < 2; end++) close(r->pipe[end]);
    r->has_pipe = false;
    return r->status ? FAIL(err, r->status, "%s", r->cause.message) : MOIETY_OK;
}

moiety_status mapped_load(mapped_file *m, moiety_error *err)
{
    if (!m->checksums) return MOIETY_OK;
    const mapped_file loaded = {.memory = malloc((size_t)m->part.count),
                                .part = {0, m->part.count}};
    if (!loaded.memory) return FAIL_MEMORY(err);
    mapped_reader reader = {0};
    mapped_read(&reader, m, loaded.part, loaded.memory);
    mapped_close(m);
    *m = loaded;
    return mapped_reader_close(&reader, err);
}
