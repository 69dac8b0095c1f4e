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

void add_block_checksums(byte_buffer *checksums, const void *bytes, size_t size)
{
    for (int64_t at = 0; at < (int64_t)size; at += MAPPED_BLOCK) {
        const uint32_t sum = block_checksum((const unsigned char *)bytes + at,
                                            min_i64(MAPPED_BLOCK, (int64_t)size - at));
        buffer_add(checksums, &sum, sizeof sum);
    }
}

int64_t block_checksums_size(int64_t size)
{
    return ceil_div(size, MAPPED_BLOCK) * (int64_t)sizeof(uint32_t);
}

static moiety_status load(unsigned char **memory, const input_file *file, range part,
                          moiety_error *err)
{
    *memory = malloc((size_t)part.count + 1);
    return *memory ? input_read(file, part.begin, *memory, (size_t)part.count, err)
                   : FAIL_MEMORY(err);
}

/* Sets `*within` to where the range lies in the mapping. */
static moiety_status map(unsigned char **memory, range *within, const input_file *file, range part,
                         moiety_error *err)
{
    *within = (range){part.begin % sysconf(_SC_PAGESIZE), part.count};
    void *mapping;
    const moiety_status status =
        input_map(file, part.begin - within->begin, range_end(*within), &mapping, err);
    if (!status) madvise(mapping, (size_t)range_end(*within), MADV_RANDOM);
    *memory = mapping;
    return status;
}

static moiety_status load_or_map(mapped_file *m, const input_file *file, range part,
                                 moiety_error *err)
{
    *m = (mapped_file){.part = {0, part.count}, .offset = part.begin};
    if (part.count <= SMALL) return load(&m->memory, file, part, err);
    m->path = strdup(file->path);
    return m->path ? map(&m->memory, &m->part, file, part, err) : FAIL_MEMORY(err);
}

/* It reads through the descriptor, so that a large file does not become resident. */
moiety_status mapped_open(mapped_file *m, const input_file *file, range part, moiety_error *err)
{
    moiety_status status = load_or_map(m, file, part, err);
    if (status || !m->path) return status;
    byte_buffer checksums = {0};
    unsigned char *bytes = malloc((size_t)min_i64(PIECE, part.count));
    if (!bytes) return FAIL_MEMORY(err);
    for (int64_t done = 0; !status && done < part.count; done += PIECE) {
        const size_t size = (size_t)min_i64(PIECE, part.count - done);
        status = input_read(file, part.begin + done, bytes, size, err);
        if (!status) add_block_checksums(&checksums, bytes, size);
    }
    free(bytes);
    m->checksums = (unsigned char *)checksums.bytes;
    return status ? status : buffer_status(&checksums, err);
}

static moiety_status refuse_change(const char *path, int64_t offset, moiety_error *err)
{
    return FAIL(err, MOIETY_IO_FAILED,
                "%s was changed while it was in use, or can no longer be read, near byte %lld",
                path, (long long)offset);
}

moiety_status mapped_open_checked(mapped_file *m, const input_file *file, range part,
                                  const input_file *checksums, int64_t offset, moiety_error *err)
{
    const range stored = {offset, block_checksums_size(part.count)};
    moiety_status status = load_or_map(m, file, part, err);
    if (!status)
        status = stored.count <= SMALL
                     ? load(&m->checksums, checksums, stored, err)
                     : map(&m->checksums, &m->checksum_part, checksums, stored, err);
    if (status || m->path) return status;
    for (int64_t at = 0; !status && at < part.count; at += MAPPED_BLOCK) {
        const uint32_t sum = block_checksum(m->memory + at, min_i64(MAPPED_BLOCK, part.count - at));
        if (memcmp(&sum, m->checksums + block_checksums_size(at), sizeof sum) != 0)
            status = refuse_change(file->path, part.begin + at, err);
    }
    free(m->checksums);
    m->checksums = NULL;
    return status;
}

static void release(unsigned char *memory, bool is_mapped, range within)
{
    if (!is_mapped)
        free(memory);
    else if (memory)
        munmap(memory, (size_t)range_end(within));
}

void mapped_close(mapped_file *m)
{
    release(m->memory, m->path, m->part);
    release(m->checksums, m->checksum_part.count, m->checksum_part);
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

/* Leaves the pages that a read has touched to the page cache, so that the process's resident size
 * does not grow with the file. A fault can also map the pages around it, up to a huge page. */
static void unmap_pages(const mapped_file *m, int64_t begin, int64_t size)
{
    enum { AROUND = 2 << 20 };
    const range pages =
        range_overlap((range){(begin / AROUND - 1) * AROUND, size + 3 * (int64_t)AROUND},
                      (range){0, range_end(m->part)});
    madvise(m->memory + pages.begin, (size_t)pages.count, MADV_DONTNEED);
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
    const int64_t at = number * MAPPED_BLOCK;
    uint32_t sum;
    if (!copy_through_pipe(r->pipe, r->block, m->memory + begin, (size_t)size) ||
        !copy_through_pipe(r->pipe, (unsigned char *)&sum,
                           m->checksums + m->checksum_part.begin + block_checksums_size(at),
                           sizeof sum) ||
        block_checksum(r->block, size) != sum)
        return refuse_change(m->path, m->offset + at, &r->cause);
    unmap_pages(m, begin, size);
    r->file = m;
    r->number = number;
    return MOIETY_OK;
}

void mapped_read(mapped_reader *r, const mapped_file *m, range bytes, void *out)
{
    if (!m->path && !r->status) {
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
    if (!m->path) return MOIETY_OK;
    const mapped_file loaded = {.memory = malloc((size_t)m->part.count),
                                .part = {0, m->part.count}};
    if (!loaded.memory) return FAIL_MEMORY(err);
    mapped_reader reader = {0};
    mapped_read(&reader, m, loaded.part, loaded.memory);
    mapped_close(m);
    *m = loaded;
    return mapped_reader_close(&reader, err);
}
