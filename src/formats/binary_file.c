/* Recognizing files that are not training data, by their extension, by their signature, or by their
 * share of control characters. */
#include "formats/binary_file.h"

#include "base/integer.h"
#include "base/text.h"
#include "formats/decompress.h"
#include "formats/utf8.h"

#define EXTRACT_TEXT "extract its text into a .txt or .jsonl file"
#define UNPACK "unpack it, and name the files that it holds"
#define RECOMPRESS "decompress it, or compress it with gzip or zstd instead"
#define SAVE_IDS "if it holds token ids, save them with numpy.save, and otherwise leave it out"
#define NOT_A_MODEL "leave it out of the data"
#define LEAVE_OUT "leave it out, since a language model trains on text, records or token ids"

typedef enum {
    ANY_FILE,    /* Neither text nor token ids start so. */
    NOT_IDS,     /* Token ids can start so. */
    BINARY_ONLY, /* Text can start so too. */
} signature_scope;

typedef struct {
    const char *magic;
    size_t size;
    signature_scope scope;
    const char *what, *fix;
    size_t offset;
} signature;

#define MAGIC(literal) literal, sizeof(literal) - 1

static const signature signatures[] = {
    {MAGIC("version https://git-lfs.github.com/spec/"), ANY_FILE,
     "a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository"},
    {MAGIC("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"), ANY_FILE, "a PyTorch file", SAVE_IDS},
    {MAGIC("GGUF\2\0\0\0"), ANY_FILE, "a GGUF model", NOT_A_MODEL},
    {MAGIC("GGUF\3\0\0\0"), ANY_FILE, "a GGUF model", NOT_A_MODEL},
    {MAGIC("SQLite format 3\0"), ANY_FILE, "an SQLite database",
     "export its table as CSV or JSON Lines"},
    {MAGIC("\x89HDF\r\n\x1a\n"), ANY_FILE, "an HDF5 file", SAVE_IDS},
    {MAGIC("%PDF-1."), NOT_IDS, "a PDF", EXTRACT_TEXT ", as with pdftotext"},
    {MAGIC("%PDF-2."), NOT_IDS, "a PDF", EXTRACT_TEXT ", as with pdftotext"},
    {MAGIC("\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"), NOT_IDS, "a Microsoft Office file",
     "save it as plain text or as CSV"},
    {MAGIC("\x89PNG"), NOT_IDS, "a PNG image", LEAVE_OUT},
    {MAGIC("\xff\xd8\xff"), NOT_IDS, "a JPEG image", LEAVE_OUT},
    {MAGIC("GIF8"), BINARY_ONLY, "a GIF image", LEAVE_OUT},
    {MAGIC("II*\0"), NOT_IDS, "a TIFF image", LEAVE_OUT},
    {MAGIC("MM\0*"), NOT_IDS, "a TIFF image", LEAVE_OUT},
    {MAGIC("WEBPVP8"), BINARY_ONLY, "a WebP image", LEAVE_OUT, .offset = 8},
    {MAGIC("WAVE"), BINARY_ONLY, "WAV audio", LEAVE_OUT, .offset = 8},
    {MAGIC("ID3"), BINARY_ONLY, "MP3 audio", LEAVE_OUT},
    {MAGIC("fLaC"), BINARY_ONLY, "FLAC audio", LEAVE_OUT},
    {MAGIC("OggS"), BINARY_ONLY, "Ogg audio", LEAVE_OUT},
    {MAGIC("ftyp"), BINARY_ONLY, "an MP4 or HEIF media file", LEAVE_OUT, .offset = 4},
    {MAGIC("ustar"), BINARY_ONLY, "a tar archive", UNPACK, .offset = 257},
    {MAGIC("7z\xbc\xaf\x27\x1c"), NOT_IDS, "a 7z archive", UNPACK},
    {MAGIC("Rar!\x1a\x07"), NOT_IDS, "a RAR archive", UNPACK},
    {MAGIC("\3757zXZ\0"), NOT_IDS, "compressed with xz", RECOMPRESS},
    {MAGIC("1AY&SY"), NOT_IDS, "compressed with bzip2", RECOMPRESS, .offset = 4},
    {MAGIC("\x04\x22\x4d\x18"), NOT_IDS, "compressed with LZ4", RECOMPRESS},
    {MAGIC("\x80\x02"), NOT_IDS, "a Python pickle", "save its content as JSON Lines"},
    {MAGIC("\x80\x03"), NOT_IDS, "a Python pickle", "save its content as JSON Lines"},
    {MAGIC("\x80\x04"), NOT_IDS, "a Python pickle", "save its content as JSON Lines"},
    {MAGIC("\x80\x05"), NOT_IDS, "a Python pickle", "save its content as JSON Lines"},
    {MAGIC("\177ELF"), NOT_IDS, "a program", LEAVE_OUT},
};

bool sample_starts_with(const file_sample *s, const char *magic, size_t size)
{
    return s->size >= size && memcmp(s->start, magic, size) == 0;
}

bool sample_ends_with(const file_sample *s, const char *magic, size_t size)
{
    return memcmp(s->end + sizeof s->end - size, magic, size) == 0;
}

static bool contains(const file_sample *s, const char *text)
{
    return memmem(s->start, s->size, text, strlen(text)) != NULL;
}

/* Text holds white space, and a terminal's log also bells, backspaces and escapes. */
static bool is_control(uint32_t code)
{
    return code < ' ' && (code < '\a' || code > '\r') && code != '\033';
}

/* Returns whether the bytes read as UTF-16 or UTF-32 text. Random bytes have few control characters
 * when they are read so, but they have few ASCII characters too. */
static bool is_wide_text(const file_sample *s, size_t width, bool big_endian)
{
    const size_t count = s->size / width;
    size_t ascii = 0, controls = 0;
    bool has_mark = false;
    for (size_t i = 0; i < count; i++) {
        uint32_t code = 0;
        for (size_t b = 0; b < width; b++)
            code =
                code << 8 | (unsigned char)s->start[i * width + (big_endian ? b : width - 1 - b)];
        has_mark |= i == 0 && code == 0xfeff;
        controls += is_control(code);
        ascii += code < 0x80;
    }
    return has_mark || (controls == 0 && ascii > count / 32);
}

/* A tenth of random bytes are control characters. Binary data is seldom valid UTF-8, so text that
 * is valid may have more of them. */
static bool is_binary(const file_sample *s)
{
    enum { CUT_CHARACTER = 3, ALWAYS_ALLOWED = 2 };
    size_t controls = 0;
    for (size_t i = 0; i < s->size; i++) controls += is_control((unsigned char)s->start[i]);
    const bool is_utf8 = utf8_valid_size(s->start, s->size) + CUT_CHARACTER >= s->size;
    return controls > ALWAYS_ALLOWED + s->size / (is_utf8 ? 5 : 32) && !is_wide_text(s, 2, false) &&
           !is_wide_text(s, 2, true) && !is_wide_text(s, 4, false) && !is_wide_text(s, 4, true);
}

static moiety_status refuse_as(const file_sample *s, const char *what, const char *fix,
                               moiety_error *err)
{
    return REFUSE(err, "%s is %s; %s", s->path, what, fix);
}

static moiety_status refuse_zip(const file_sample *s, moiety_error *err)
{
    if (text_ends_with(s->path, ".docx") || contains(s, "word/"))
        return refuse_as(s, "a Word document", "save it as plain text", err);
    if (text_ends_with(s->path, ".xlsx") || contains(s, "xl/work"))
        return refuse_as(s, "an Excel workbook", "save its sheet as CSV", err);
    if (contains(s, "data.pkl")) return refuse_as(s, "a PyTorch file", SAVE_IDS, err);
    return refuse_as(s, "a zip archive", UNPACK, err);
}

static bool is_safetensors(const file_sample *s)
{
    return s->size > 10 && memcmp(s->start + 4, "\0\0\0\0{\"", 6) == 0 &&
           (contains(s, "\"dtype\"") || contains(s, "\"__metadata__\""));
}

moiety_status refuse_known_binary(const file_sample *s, bool may_be_ids, moiety_error *err)
{
    /* A zip archive ends with a record of 22 bytes, unless it has a comment or is truncated. */
    if (STARTS_WITH(s, "PK\3\4") &&
        (!may_be_ids || memcmp(s->end, "PK\5\6", 4) == 0 || contains(s, "data.pkl")))
        return refuse_zip(s, err);
    if (is_safetensors(s)) return refuse_as(s, "a safetensors file", SAVE_IDS, err);
    for (const signature *k = signatures; k < signatures + COUNT_OF(signatures); k++) {
        if (s->size < k->offset + k->size || memcmp(s->start + k->offset, k->magic, k->size) != 0)
            continue;
        if (k->scope == ANY_FILE || (!may_be_ids && (k->scope == NOT_IDS || is_binary(s))))
            return refuse_as(s, k->what, k->fix, err);
    }
    return MOIETY_OK;
}

moiety_status refuse_unknown_binary(const file_sample *s, moiety_error *err)
{
    if (!is_binary(s)) return MOIETY_OK;
    return refuse_as(
        s, "a binary file, not text",
        "if it holds raw token ids, give it the extension .bin; to train on its bytes, "
        "name the tokenizer `bytes` explicitly",
        err);
}

moiety_status refuse_binary_name(const char *path, moiety_error *err)
{
    static const struct {
        const char *extension, *fix;
    } kinds[] = {{".bz2", RECOMPRESS}, {".xz", RECOMPRESS},       {".zip", UNPACK},
                 {".tar", UNPACK},     {".tgz", UNPACK},          {".npz", SAVE_IDS},
                 {".pt", SAVE_IDS},    {".safetensors", SAVE_IDS}};
    const file_path name = without_compression_suffix(path);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (text_ends_with(name.text, kinds[i].extension))
            return REFUSE(err, "%s: this version does not read %s files; %s", path,
                          kinds[i].extension, kinds[i].fix);
    }
    return MOIETY_OK;
}
