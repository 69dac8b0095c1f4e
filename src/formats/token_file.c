/* Locating the ids in a file of token ids.
 *
 * A shard of llm.c or modded-nanogpt starts with 256 int32 values: a magic number, a version and
 * the number of ids, and then zeros.
 *
 * Megatron's .bin holds only ids. Its .idx holds a header; each sequence's length in ids, as int32;
 * each sequence's offset in bytes, as int64; the document bounds, which are sequence numbers from 0
 * to the number of sequences, as int64; and, if it is multimodal, a byte for each sequence. */
#include "formats/token_file.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define COPY_AGAIN "copy or download it again"

enum {
    SHARD_HEADER_WORDS = 256,
    SHARD_HEADER_BYTES = 4 * SHARD_HEADER_WORDS,
    INDEX_HEADER_BYTES = 34
};

static const char *const type_names[] = {"none", "uint8", "uint16", "uint32", "uint64",
                                         "int8", "int16", "int32",  "int64"};

int raw_type_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (strcmp(name, type_names[i]) == 0) return (int)i;
    }
    return -1;
}

static integer_layout layout_of_type(int raw_type)
{
    return (integer_layout){.size = 1 << (raw_type - 1) % 4, .is_signed = raw_type > 4};
}

static int type_of_layout(const integer_layout *layout)
{
    return 1 + __builtin_ctz((unsigned)layout->size) + (layout->is_signed ? 4 : 0);
}

moiety_status token_file_refuse_type(const token_file *t, const char *path, int raw_type,
                                     moiety_error *err)
{
    const char *stored = type_names[type_of_layout(&t->layout)];
    return REFUSE(
        err,
        "%s holds ids of type %s, as %s says, but the type is given as %s; leave the type "
        "out, or give %s",
        path, stored, t->index.path ? t->index.path : "its header", type_names[raw_type], stored);
}

/* Read as 16-bit ids, 32-bit ids stay within the vocabulary, but every second one is a high half.
 */
static bool starts_like_32_bit_ids(const int32_t *header, int64_t size)
{
    enum { LARGE_VOCAB = 1 << 18, MIN_DISTINCT = 32 };
    if (size < SHARD_HEADER_BYTES) return false;
    bool is_seen[256] = {false};
    int distinct = 0;
    for (int i = 0; i < SHARD_HEADER_WORDS; i++) {
        if (header[i] < 0 || header[i] >= LARGE_VOCAB) return false;
        distinct += !is_seen[header[i] % 256];
        is_seen[header[i] % 256] = true;
    }
    return distinct >= MIN_DISTINCT;
}

static moiety_status open_raw(token_file *t, const input_file *file, int raw_type,
                              const char *raw_type_hint, moiety_error *err)
{
    if (raw_type == 0)
        return REFUSE(err, "%s %sholds raw ids, whose type is not stored; state the type, as in %s",
                      file->path,
                      text_ends_with(file->path, ".npy") ? "has no .npy header, so it " : "",
                      raw_type_hint);
    t->is_raw = true;
    t->layout = layout_of_type(raw_type);
    t->layout.count = file->size / t->layout.size;
    if (file->size % t->layout.size == 0) return MOIETY_OK;
    return REFUSE(err,
                  "%s has %lld bytes, which is not a multiple of the id size %d; state its true "
                  "type, or copy it again",
                  file->path, (long long)file->size, t->layout.size);
}

/* Returns the size of the ids in a shard with this header, or 0 if it is not a shard's. */
static int shard_id_size(const int32_t *header)
{
    if (header[0] == 20240520 && header[1] == 1) return 2; /* GPT-2's tokenizer */
    if (header[0] == 20240801 && header[1] == 7) return 4; /* Llama 3's */
    return 0;
}

/* llm.c's models, tokenizers and evaluation sets are .bin files too, with a date as magic. */
static bool is_other_llm_c_file(const int32_t *header, int64_t size)
{
    if (size < SHARD_HEADER_BYTES || header[0] / 10000 != 2024) return false;
    for (int i = SHARD_HEADER_WORDS / 2; i < SHARD_HEADER_WORDS; i++) {
        if (header[i]) return false;
    }
    return true;
}

static moiety_status open_shard(token_file *t, const input_file *file, const int32_t *header,
                                moiety_error *err)
{
    t->layout = (integer_layout){
        .offset = SHARD_HEADER_BYTES, .count = (uint32_t)header[2], .size = shard_id_size(header)};
    const int64_t expected = t->layout.offset + t->layout.count * t->layout.size;
    if (file->size == expected) return MOIETY_OK;
    return REFUSE(
        err,
        "%s %s: its llm.c header declares %lld ids of type %s, which make %lld bytes, and "
        "it has %lld; " COPY_AGAIN,
        file->path, file->size < expected ? "is truncated" : "is too long",
        (long long)t->layout.count, type_names[type_of_layout(&t->layout)], (long long)expected,
        (long long)file->size);
}

static int64_t offsets_at(const token_file *t)
{
    return INDEX_HEADER_BYTES + 4 * t->sequences;
}

static int64_t bounds_at(const token_file *t)
{
    return offsets_at(t) + 8 * t->sequences;
}

static moiety_status read_index_header(token_file *t, moiety_error *err)
{
    /* Megatron's codes 6 and 7 are floating-point types. */
    static const integer_layout layouts[] = {[1] = {.size = 1},
                                             [2] = {.size = 1, .is_signed = true},
                                             [3] = {.size = 2, .is_signed = true},
                                             [4] = {.size = 4, .is_signed = true},
                                             [5] = {.size = 8, .is_signed = true},
                                             [8] = {.size = 2}};
    struct __attribute__((packed)) {
        char magic[sizeof MEGATRON_INDEX_MAGIC - 1];
        uint64_t version;
        uint8_t type_code;
        int64_t sequences, bounds;
    } header = {0};
    _Static_assert(sizeof header == INDEX_HEADER_BYTES, "the header has no padding");
    const char *path = t->index.path;
    const int64_t size = t->index.size;
    const moiety_status status =
        input_read(&t->index, 0, &header, (size_t)min_i64(size, sizeof header), err);
    if (status) return status;
    if (memcmp(header.magic, MEGATRON_INDEX_MAGIC, sizeof header.magic) != 0)
        return REFUSE(err,
                      "%s does not start like the index of a Megatron dataset; if it is a Git LFS "
                      "pointer, run `git lfs pull`, and to read the .bin as raw ids, move it away",
                      path);
    const bool fits = header.sequences >= 0 && header.sequences < size / 12 && header.bounds >= 0 &&
                      header.bounds < size / 8;
    t->sequences = fits ? header.sequences : 0;
    t->bounds = fits ? header.bounds : 0;
    const int64_t extra = size - bounds_at(t) - 8 * t->bounds;
    if (size >= INDEX_HEADER_BYTES && header.version != 1)
        return REFUSE(
            err, "%s is a Megatron index of version %llu, but only version 1 is read; " COPY_AGAIN,
            path, (unsigned long long)header.version);
    if (!fits || (extra != 0 && extra != t->sequences))
        return REFUSE(err,
                      "%s is truncated or damaged: its %lld bytes do not match the counts in its "
                      "header; " COPY_AGAIN,
                      path, (long long)size);
    if (header.type_code >= COUNT_OF(layouts) || !layouts[header.type_code].size)
        return REFUSE(err,
                      "%s has the type code %d, which is not one of Megatron's integer types; "
                      "write the dataset with uint16 or int32 ids",
                      path, header.type_code);
    t->layout = layouts[header.type_code];
    t->documents = t->bounds > 1 ? t->bounds - 1 : t->sequences;
    return MOIETY_OK;
}

static moiety_status open_indexed(token_file *t, const input_file *file, const char *index_path,
                                  moiety_error *err)
{
    int32_t last_length = 0;
    int64_t last_offset = 0;
    moiety_status status = input_open(&t->index, index_path, err);
    if (!status) status = read_index_header(t, err);
    if (!status && t->sequences)
        status = input_read(&t->index, offsets_at(t) - 4, &last_length, sizeof last_length, err);
    if (!status && t->sequences)
        status = input_read(&t->index, bounds_at(t) - 8, &last_offset, sizeof last_offset, err);
    if (status) return status;
    t->layout.count = file->size / t->layout.size;
    const uint64_t expected =
        (uint64_t)last_offset + (uint64_t)last_length * (uint64_t)t->layout.size;
    if (expected == (uint64_t)file->size && file->size % t->layout.size == 0) return MOIETY_OK;
    return REFUSE(err,
                  "%s has %lld bytes, but its index %s describes %llu; one of them is truncated or "
                  "belongs to another dataset, so copy or download both again",
                  file->path, (long long)file->size, index_path, (unsigned long long)expected);
}

/* Returns `path` with the three letters of its extension replaced. */
static file_path with_extension(const char *path, const char *extension)
{
    file_path other;
    snprintf(other.text, sizeof other.text, "%.*s%s", (int)strlen(path) - 3, path, extension);
    return other;
}

bool is_megatron_index_path(const char *path)
{
    return text_ends_with(path, ".idx") && path_exists(with_extension(path, "bin").text);
}

moiety_status token_file_open(token_file *t, const input_file *file, int raw_type,
                              const char *raw_type_hint, moiety_error *err)
{
    *t = (token_file){0};
    int32_t header[SHARD_HEADER_WORDS] = {0};
    moiety_status status =
        input_read(file, 0, header, (size_t)min_i64(file->size, sizeof header), err);
    if (status) return status;
    const bool is_cut_npy =
        !raw_type && text_ends_with(file->path, ".npy") &&
        memcmp(header, NPY_MAGIC, (size_t)min_i64(file->size, NPY_MAGIC_SIZE)) == 0;
    const bool is_npy = is_cut_npy || memcmp(header, NPY_MAGIC, NPY_MAGIC_SIZE) == 0;
    const file_path index =
        text_ends_with(file->path, ".bin") ? with_extension(file->path, "idx") : (file_path){""};
    if (is_npy)
        status = npy_read_layout(&t->layout, file, err);
    else if (shard_id_size(header))
        status = open_shard(t, file, header, err);
    else if (path_exists(index.text))
        status = open_indexed(t, file, index.text, err);
    else if (is_other_llm_c_file(header, file->size))
        return REFUSE(
            err,
            "%s has an llm.c header with the magic number %d and version %d, which is not "
            "that of a shard of token ids; leave it out",
            file->path, header[0], header[1]);
    else if (raw_type && layout_of_type(raw_type).size == 2 &&
             starts_like_32_bit_ids(header, file->size))
        return REFUSE(
            err,
            "read as %s, every second id of %s is below 4; its ids have 32 bits, so give uint32",
            type_names[raw_type], file->path);
    else
        return open_raw(t, file, raw_type, raw_type_hint, err);
    if (status) return status;
    t->contradicts_type = raw_type && raw_type != type_of_layout(&t->layout);
    return t->contradicts_type && !is_npy ? token_file_refuse_type(t, file->path, raw_type, err)
                                          : MOIETY_OK;
}

void token_file_close(token_file *t)
{
    input_close(&t->index);
    *t = (token_file){0};
}

/* An int64 array in the index, which is read a block at a time. */
typedef struct {
    const input_file *file;
    int64_t offset, count;
    range loaded;
    int64_t block[512];
} index_array;

static moiety_status read_entry(int64_t *value, index_array *a, int64_t i, moiety_error *err)
{
    if (i < a->loaded.begin || i >= range_end(a->loaded)) {
        const int64_t begin = i - i % (int64_t)COUNT_OF(a->block);
        a->loaded = (range){begin, min_i64(COUNT_OF(a->block), a->count - begin)};
        const moiety_status status =
            input_read(a->file, a->offset + 8 * begin, a->block, (size_t)a->loaded.count * 8, err);
        if (status) return status;
    }
    *value = a->block[i - a->loaded.begin];
    return MOIETY_OK;
}

typedef struct {
    const token_file *file;
    index_array offsets, bounds;
} index_reader;

static moiety_status refuse_document(const token_file *t, int64_t document, moiety_error *err)
{
    return REFUSE(err,
                  "%s is damaged: document %lld is out of order or outside the .bin; " COPY_AGAIN,
                  t->index.path, (long long)document);
}

/* Finds the position of a document's first id. */
static moiety_status find_document(int64_t *position, index_reader *r, int64_t document,
                                   moiety_error *err)
{
    const token_file *t = r->file;
    const int64_t size = t->layout.count * t->layout.size;
    int64_t sequence = document, offset = size;
    moiety_status status =
        t->bounds > 1 ? read_entry(&sequence, &r->bounds, document, err) : MOIETY_OK;
    if (status) return status;
    if (sequence < 0 || sequence > t->sequences) return refuse_document(t, document, err);
    if (sequence < t->sequences && (status = read_entry(&offset, &r->offsets, sequence, err)))
        return status;
    *position = offset / t->layout.size;
    return offset < 0 || offset > size || offset % t->layout.size
               ? refuse_document(t, document, err)
               : MOIETY_OK;
}

moiety_status token_file_documents(const token_file *t, range ids, document_visitor *visit,
                                   void *user, moiety_error *err)
{
    index_reader r = {
        t, {&t->index, offsets_at(t), t->sequences}, {&t->index, bounds_at(t), t->bounds}};
    /* The last bound starts a document too, if sequences follow it. */
    const int64_t count = t->bounds > 1 ? t->bounds : t->sequences;
    const int64_t end = min_i64(range_end(ids), t->layout.count);
    int64_t first = 0, position = 0;
    for (int64_t above = count; first < above;) {
        const int64_t middle = first + (above - first) / 2;
        const moiety_status status = find_document(&position, &r, middle, err);
        if (status) return status;
        if (position < ids.begin)
            first = middle + 1;
        else
            above = middle;
    }
    for (int64_t document = first, previous = ids.begin - 1; document < count; document++) {
        moiety_status status = find_document(&position, &r, document, err);
        if (status || position >= end) return status;
        if (position < max_i64(previous, ids.begin)) return refuse_document(t, document, err);
        if (position > previous && (status = visit(user, position, err))) return status;
        previous = position;
    }
    return MOIETY_OK;
}
