/* Tests of finding data files, telling their formats, and locating the ids in token files. Each
 * test runs in an empty folder. */
#include "base/buffer.h"
#include "base/folder.h"
#include "formats/data_format.h"
#include "formats/data_paths.h"
#include "formats/token_file.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#define BYTES(literal) literal, sizeof(literal) - 1
#define RECORD "{\"text\": \"a\"}"
#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n"
#define ZEROS "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
#define ARROW_STREAM "\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0"

static moiety_error err;

static int enter_empty_folder(void **state)
{
    const char *parent = getenv("TMPDIR");
    *state = text_format("%s/moiety-test-XXXXXX", parent ? parent : "/tmp");
    return !*state || !mkdtemp(*state) || chdir(*state);
}

static int remove_folder(void **state)
{
    const bool failed = chdir("/") || folder_remove(*state, NULL);
    free(*state);
    return failed;
}

static void write_file(const char *path, const void *bytes, size_t size)
{
    unlink(path);
    assert_false(folder_make(path_parent(path).text, &err));
    gzFile file = gzopen(path, text_ends_with(path, ".gz") ? "w" : "wT");
    assert_int_equal(gzwrite(file, bytes, (unsigned)size), size);
    assert_false(gzclose(file));
}

static void assert_says(const char *text, const char *part)
{
    if (!strstr(text, part)) fail_msg("\"%s\" lacks \"%s\"", text, part);
}

static void assert_refused(moiety_status status, const char *saying)
{
    if (status != MOIETY_BAD_INPUT) fail_msg("there is no refusal that says \"%s\"", saying);
    assert_says(err.message, saying);
}

/* ---- Formats ---- */

static void assert_format(const char *name, const void *bytes, size_t size, data_format expected)
{
    write_file(name, bytes, size);
    for (int allows_binary = 0; allows_binary < 2; allows_binary++) {
        data_format format;
        if (data_format_of(&format, name, allows_binary, &err)) fail_msg("%s", err.message);
        if (format != expected) fail_msg("%s has format %d, not %d", name, format, expected);
    }
}

TEST(a_format_follows_from_the_name_and_the_content)
{
    static const struct {
        const char *name, *bytes;
        size_t size;
        data_format format;
    } cases[] = {
        {"empty.txt", BYTES(""), FORMAT_TEXT},
        {"empty.jsonl", BYTES(""), FORMAT_JSON_LINES},
        {"a.NDJSON.gz", BYTES(RECORD), FORMAT_JSON_LINES},
        {"a.json", BYTES("\xef\xbb\xbf \n[1]"), FORMAT_JSON_ARRAY},
        {"wide.json.gz", BYTES("\xff\xfe \0[\0]\0"), FORMAT_JSON_ARRAY},
        {"a.csv", BYTES(RECORD), FORMAT_CSV},
        {"a.TSV.gz", BYTES("a\tb"), FORMAT_TSV},
        {"a.parquet", BYTES(""), FORMAT_PARQUET},
        {"a.parquet.gzip", BYTES("PAR1\x15\4"), FORMAT_PARQUET},
        {"table.bin", BYTES("PAR1\x15\4PAR1"), FORMAT_PARQUET},
        {"a.feather", BYTES(""), FORMAT_ARROW},
        {"table.txt", BYTES("ARROW1\0\0"), FORMAT_ARROW},
        {"stream", BYTES(ARROW_STREAM), FORMAT_ARROW},
        {"ids", BYTES(NPY_MAGIC "\1"), FORMAT_TOKEN_IDS},
        {"like-gzip.bin", BYTES("\x1f\x8b\x08\0\1\2"), FORMAT_TOKEN_IDS},
        {"like-zip.bin", BYTES("PK\3\4" ZEROS "\1\1"), FORMAT_TOKEN_IDS},
        {"like-parquet.bin", BYTES("PAR1\x15\4\1\1"), FORMAT_TOKEN_IDS},
        {"like-arrow.bin", BYTES(ARROW_STREAM), FORMAT_TOKEN_IDS},
        {"like-pickle.npy", BYTES("\x80\x02\1\0"), FORMAT_TOKEN_IDS},
        {"like-gguf.bin", BYTES("GGUF\3\0\7\0"), FORMAT_TOKEN_IDS},
        {"one.txt", BYTES(RECORD), FORMAT_JSON_LINES},
        {"two.data.gz", BYTES("\n{\"n\": NaN}\r\n\r\n{broken"), FORMAT_JSON_LINES},
        {"wide.txt", BYTES("\xfe\xff\0{\0\"\0a\0\"\0:\0001\0}"), FORMAT_JSON_LINES},
        {"lists.txt", BYTES("[" RECORD "]\n[" RECORD "]\n"), FORMAT_JSON_LINES},
        {"array", BYTES("[\n {\n  \"a\": 1\n },\n " RECORD "\n]\n"), FORMAT_JSON_ARRAY},
        {"prose.txt", BYTES(RECORD " is a record.\n" RECORD), FORMAT_TEXT},
        {"front-matter.md", BYTES(RECORD "\nA title\n"), FORMAT_TEXT},
        {"settings.txt", BYTES("{\n\"a\": 1\n}\n"), FORMAT_TEXT},
        {"code.txt", BYTES("{ \"use strict\"; }\n{}"), FORMAT_TEXT},
        {"notes.txt", BYTES("[1] A footnote"), FORMAT_TEXT},
        {"unclosed.txt", BYTES("{\"Hello"), FORMAT_TEXT},
        {"latin-1.txt", BYTES("caf\xe9 cr\xe8me br\xfbl\xe9\x65"), FORMAT_TEXT},
        {"terminal.log", BYTES("\033[1m\a\b\b\f\033[0m\033[K\f\x1a"), FORMAT_TEXT},
        {"no-mark.txt", BYTES("\x31\4\x43\4\x3b\4\x3e\4\x3a\4\n\0"), FORMAT_TEXT},
        {"tags.txt", BYTES("ID3 tags hold a title."), FORMAT_TEXT},
        {"golf.txt", BYTES("PAR1 is rare."), FORMAT_TEXT},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_format(cases[i].name, cases[i].bytes, cases[i].size, cases[i].format);
}

TEST(records_are_recognized_past_the_sample)
{
    byte_buffer text = {0};
    buffer_format(&text, "%9000s{\"text\": \"%90000s\"}\n", "", "a");
    assert_format("long.txt", text.bytes, text.size, FORMAT_JSON_LINES);
    text.bytes[8000] = '[';
    assert_format("long.txt", text.bytes, text.size, FORMAT_JSON_ARRAY);
    assert_format("long.jsonl", text.bytes, text.size, FORMAT_JSON_ARRAY);
    buffer_free(&text);
}

TEST(other_files_are_refused_by_name)
{
    static const struct {
        const char *name, *bytes;
        size_t size;
        const char *saying;
        bool is_text_if_allowed;
    } cases[] = {
        {"a.txt", BYTES(LFS_POINTER), "git lfs pull", true},
        {"a.parquet", BYTES(LFS_POINTER), "git lfs pull"},
        {"a.jsonl.zst", BYTES(LFS_POINTER), "git lfs pull"},
        {"a.bin", BYTES(LFS_POINTER), "git lfs pull"},
        {"a.pdf", BYTES("%PDF-1.7\n"), "a PDF", true},
        {"a.txt.gz", BYTES("\x89PNG\r\n"), "PNG", true},
        {"a.docx", BYTES("PK\3\4"), "Word", true},
        {"a.csv", BYTES("PK\3\4 xl/workbook.xml"), "Excel"},
        {"a.mp3", BYTES("ID3\4\0\0\0\0\1\2\xff\xfb"), "MP3", true},
        {"a.db", BYTES("SQLite format 3\0"), "SQLite", true},
        {"a.pkl", BYTES("\x80\x04\x95"), "pickle", true},
        {"a", BYTES("\3757zXZ\0"), "xz", true},
        {"a", BYTES("BZh91AY&SY"), "bzip2", true},
        {"a.dat", BYTES("\1\0\2\0\x90\1\3\0\xf0\2"), "a binary file", true},
        {"a.jsonl", BYTES(ZEROS), "a binary file"},
        {"a.tar.gz", BYTES("words"), "does not read .tar"},
        {"a.bin", BYTES("PK\3\4PK\5\6" ZEROS), "zip"},
        {"a.bin", BYTES("PK\3\4 archive/data.pkl"), "PyTorch"},
        {"a.bin", BYTES("GGUF\3\0\0\0"), "GGUF"},
        {"a.bin", BYTES("\x20\0\0\0\0\0\0\0{\"a\":{\"dtype\""), "safetensors"},
        {"a.bin.gz", BYTES("\1\0"), "token ids, which cannot be read compressed"},
        {"a.gz", BYTES(NPY_MAGIC), "token ids, which cannot be read compressed"},
        {"a.parquet.gz", BYTES("PAR1\x15"), "decompress"},
        {"a.idx", BYTES(MEGATRON_INDEX_MAGIC), "name the .bin"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        data_format format;
        write_file(cases[i].name, cases[i].bytes, cases[i].size);
        assert_refused(data_format_of(&format, cases[i].name, false, &err), cases[i].saying);
        assert_says(err.message, cases[i].name);
        const moiety_status status = data_format_of(&format, cases[i].name, true, &err);
        assert_int_equal(!status && format == FORMAT_TEXT, cases[i].is_text_if_allowed);
    }
}

/* ---- Token files ---- */

static token_file opened;

static moiety_status open_ids(const char *path, const char *type)
{
    input_file file;
    token_file_close(&opened);
    assert_false(input_open(&file, path, &err));
    const moiety_status status =
        token_file_open(&opened, &file, raw_type_named(type), "HINT", &err);
    input_close(&file);
    return status;
}

static void assert_ids(const char *path, const char *type, int64_t offset, int64_t count, int size)
{
    if (open_ids(path, type)) fail_msg("%s", err.message);
    assert_int_equal(opened.layout.offset, offset);
    assert_int_equal(opened.layout.count, count);
    assert_int_equal(opened.layout.size, size);
}

TEST(an_npy_file_may_lack_its_header)
{
    const struct {
        npy_header header;
        uint16_t ids[4];
    } file = {npy_header_for(4, 2)};
    write_file("a.npy", &file, sizeof file);
    assert_ids("a.npy", "uint16", sizeof file.header, 4, 2);
    assert_false(opened.is_raw || opened.contradicts_type);
    assert_ids("a.npy", "int32", sizeof file.header, 4, 2);
    assert_true(opened.contradicts_type);
    assert_refused(token_file_refuse_type(&opened, "a.npy", raw_type_named("int32"), &err),
                   "type uint16, as its header says, but the type is given as int32");

    write_file("a.npy", file.ids, 6);
    assert_ids("a.npy", "uint16", 0, 3, 2);
    assert_true(opened.is_raw);
    assert_refused(open_ids("a.npy", "none"), "HINT");
    assert_refused(open_ids("a.npy", "uint32"), "not a multiple");
    for (size_t size = 0; size < NPY_MAGIC_SIZE; size += 3) {
        write_file("a.npy", &file, size);
        assert_refused(open_ids("a.npy", "none"), "truncated");
    }
}

TEST(an_llm_c_header_gives_the_type_and_the_count)
{
    int32_t file[256 + 7] = {20240520, 1, 12};
    write_file("a.bin", file, 1024 + 24);
    assert_ids("a.bin", "none", 1024, 12, 2);
    assert_ids("a.bin", "uint16", 1024, 12, 2);
    assert_refused(open_ids("a.bin", "uint32"), "given as uint32");
    write_file("a.bin", file, 1024 + 22);
    assert_refused(open_ids("a.bin", "none"), "truncated");
    write_file("a.bin", file, 1024 + 26);
    assert_refused(open_ids("a.bin", "none"), "too long");

    memcpy(file, (int32_t[]){20240801, 7, 7}, 12);
    write_file("a.bin", file, sizeof file);
    assert_ids("a.bin", "none", 1024, 7, 4);
    file[0] = 20240326;
    write_file("a.bin", file, sizeof file);
    assert_refused(open_ids("a.bin", "uint16"), "20240326");
}

/* Sequence i has i % 4 ids of type int32. */
enum { SEQUENCES = 2400, IDS = SEQUENCES / 4 * 6 };

static byte_buffer megatron_index(int64_t per_document)
{
    const int64_t bounds = per_document ? SEQUENCES / per_document + 1 : 1;
    byte_buffer index = {0};
    buffer_add(&index, BYTES(MEGATRON_INDEX_MAGIC "\1\0\0\0\0\0\0\0\4"));
    buffer_add(&index, (int64_t[]){SEQUENCES, bounds}, 16);
    for (int32_t i = 0; i < SEQUENCES; i++) buffer_add(&index, &(int32_t){i % 4}, 4);
    for (int64_t i = 0, offset = 0; i < SEQUENCES; offset += 4 * (i++ % 4))
        buffer_add(&index, &offset, 8);
    for (int64_t i = 0; i < bounds; i++) buffer_add(&index, &(int64_t){i * per_document}, 8);
    write_file("a.idx", index.bytes, index.size);
    write_file("a.bin", (int32_t[IDS]){0}, IDS * sizeof(int32_t));
    return index;
}

static moiety_status count_visit(void *user, int64_t position, moiety_error *unused)
{
    (void)unused;
    ((char *)user)[position]++;
    return MOIETY_OK;
}

TEST(a_megatron_index_gives_the_documents_in_any_range)
{
    for (int64_t per_document = 0; per_document <= 3; per_document++) {
        byte_buffer index = megatron_index(per_document);
        buffer_free(&index);
        assert_ids("a.bin", "none", 0, IDS, 4);
        assert_int_equal(opened.documents, SEQUENCES / max_i64(per_document, 1));
        char starts[IDS] = {0};
        for (int64_t i = 0, at = 0; i < SEQUENCES; at += i++ % 4)
            if (i % max_i64(per_document, 1) == 0) starts[at] = 1;
        for (int64_t part = 7; part / 2 < IDS; part *= 9) {
            char visits[IDS] = {0};
            for (int64_t at = 0; at < IDS; at += part)
                assert_false(
                    token_file_documents(&opened, (range){at, part}, count_visit, visits, &err));
            assert_memory_equal(visits, starts, IDS);
        }
    }
}

TEST(a_megatron_index_is_checked)
{
    static const struct {
        size_t at;
        char byte;
        const char *saying;
    } changes[] = {{0, 'v', "does not start like"},
                   {9, 2, "version 2"},
                   {17, 6, "type code 6"},
                   {17, 8, "belongs to another dataset"},
                   {18, 1, "do not match the counts"},
                   {33, 127, "do not match the counts"},
                   {34 + 4 * SEQUENCES + 8 * 6, 0, "document 6 is out of order"},
                   {34 + 12 * SEQUENCES + 8 * 9 + 3, 1, "document 9 is out of order"}};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        byte_buffer index = megatron_index(1);
        index.bytes[changes[i].at] = changes[i].byte;
        write_file("a.idx", index.bytes, index.size);
        buffer_free(&index);
        moiety_status status = open_ids("a.bin", "none");
        if (!status)
            status =
                token_file_documents(&opened, (range){0, IDS}, count_visit, (char[IDS]){0}, &err);
        assert_refused(status, changes[i].saying);
    }
    assert_refused(open_ids("a.bin", "uint16"), "int32, as a.idx says");
    token_file_close(&opened);
}

/* ---- Paths ---- */

static void make_files(const char *paths)
{
    char *copy = strdup(paths), *rest = copy;
    for (const char *path; (path = strsep(&rest, " "));) write_file(path, BYTES("a"));
    free(copy);
}

static void assert_list(text_list *list, const char *expected)
{
    byte_buffer joined = {0};
    for (size_t i = 0; i < list->count; i++)
        buffer_format(&joined, "%s%s", i ? " " : "", list->items[i]);
    assert_string_equal(joined.bytes ? joined.bytes : "", expected);
    buffer_free(&joined);
    text_list_clear(list);
}

static void assert_glob(const char *pattern, const char *expected)
{
    text_list paths = {0};
    assert_false(glob_expand(pattern, &paths, &err));
    assert_list(&paths, expected);
}

static void assert_data(const char *pattern, const char *expected, const char *expected_notes)
{
    text_list paths = {0}, notes = {0};
    if (data_paths_expand(pattern, &paths, &notes, &err)) fail_msg("%s", err.message);
    assert_list(&paths, expected);
    assert_list(&notes, expected_notes);
}

TEST(two_stars_match_any_number_of_folders)
{
    make_files("s/a.x s/.b.x s/[c]/d.x s/[c]/e/f.x s/.g/h.x t/i.x");
    assert_false(symlink("..", "s/[c]/up") || symlink("../t", "s/link"));
    assert_glob("s/**/*.x", "s/[c]/d.x s/[c]/e/f.x s/a.x s/link/i.x");
    assert_glob("**/i.x", "s/link/i.x t/i.x");
    assert_glob("[t]/**/**/i.x", "t/i.x");
    assert_glob("t/**", "t/ t/i.x");
    assert_glob("s/**.x", "s/a.x");
    assert_refused(glob_expand("none/**", &(text_list){0}, &err), "no file matches none/**");
}

TEST(a_folder_stands_for_the_data_files_below_it)
{
    make_files("s/b.TXT s/a/x.jsonl.zst s/a-b.csv s/c.bin s/c.idx s/.d.txt s/.e/f.txt blob "
               "s/README.md s/a/licenses.jsonl s/a/g.py");
    assert_false(symlink("../blob", "s/h.parquet") || symlink("..", "s/a/up"));
    const char *files = "s/a-b.csv s/b.TXT s/c.bin s/h.parquet s/a/licenses.jsonl s/a/x.jsonl.zst";
#define LEFT_OUT ": left out 2 files or folders that are not data: s/README.md, s/a/g.py"
    assert_data("s/", files, "s/" LEFT_OUT);
    assert_data("s/**", files, "s/**" LEFT_OUT);
    assert_data("s/c*", "s/c.bin", "");
    assert_data("s/c", "s/c.bin", "");
    assert_data("s/README.md", "s/README.md", "");
    make_files("code/a.py");
    assert_refused(data_paths_expand("code", &(text_list){0}, NULL, &err), "only code/a.py");
}

TEST(models_and_a_runs_output_are_not_data)
{
    make_files("a.txt b.jsonl merges.txt metrics.jsonl base/tokenizer.json base/notes.txt "
               "out/.moiety-lock out/metrics.jsonl out/samples.txt cache/0123456789abcdef.ids");
    assert_data(".", "./a.txt ./b.jsonl",
                ".: left out 4 files or folders that are not data: ./base/, ./merges.txt, "
                "./metrics.jsonl, ./out/");
    assert_data("**/[bs]*.*", "b.jsonl",
                "**/[bs]*.*: left out 1 file or folder that is not data: out/samples.txt");
    assert_data("out/*.txt", "out/samples.txt", "");
}

static void assert_held_out(const char *pattern, const char *expected)
{
    text_list paths = {0};
    if (data_paths_expand_held_out(pattern, &paths, NULL, &err)) fail_msg("%s", err.message);
    assert_list(&paths, expected);
}

#define ONLY_TRAINING " has several splits, so only its training split is read; left out "

TEST(a_folder_gives_the_split_that_is_asked_for)
{
    make_files("test/train-0.csv test/latest.csv");
    assert_data("test", "test/latest.csv test/train-0.csv", "");
    assert_held_out("test", "test/latest.csv test/train-0.csv");
    make_files("test/TEST/train_tools.csv");
    assert_held_out("test", "test/TEST/train_tools.csv");
    make_files("test/x_val_0.csv");
    assert_data("test", "test/latest.csv test/train-0.csv",
                "test" ONLY_TRAINING "test/TEST/train_tools.csv and 1 more");
    assert_held_out("test", "test/x_val_0.csv");

    make_files("a/dev/eval_train.txt a/dev/eval_test.txt");
    assert_data("a", "a/dev/eval_train.txt", "a" ONLY_TRAINING "a/dev/eval_test.txt");
    make_files("b/notes.txt b/train_test/test.txt b/train_test/valid.txt");
    assert_data("b", "b/notes.txt b/train_test/test.txt b/train_test/valid.txt", "");
    assert_held_out("b", "b/notes.txt b/train_test/valid.txt");
}

TEST(a_glob_that_the_first_release_read_keeps_all_its_matches)
{
    make_files("d/test.jsonl d/train.jsonl d/test.parquet d/train.parquet e/test/a.txt "
               "e/train/a.txt");
    assert_data("d/*.jsonl", "d/test.jsonl d/train.jsonl", "");
    assert_data("e/**/*.txt", "e/test/a.txt e/train/a.txt", "");
    assert_data("d/*.parquet", "d/train.parquet", "d/*.parquet" ONLY_TRAINING "d/test.parquet");
    assert_held_out("d/**/*.jsonl", "d/test.jsonl");
    assert_held_out("e/*", "e/test/a.txt");
}

TEST(a_dataset_dict_gives_one_split)
{
    make_files("d/dataset_dict.json d/train/state.json d/train/dataset_info.json "
               "d/train/data-0.arrow d/train/cache-1.arrow d/test/data-0.arrow");
    assert_data("d/train", "d/train/data-0.arrow",
                "d/train: left out 3 files or folders that are not data: d/train/cache-1.arrow, "
                "d/train/dataset_info.json, d/train/state.json");
    assert_held_out("d", "d/test/data-0.arrow");
    make_files("d/unsupervised/data-0.arrow");
    assert_refused(data_paths_expand("d", &(text_list){0}, NULL, &err), "such as d/train");
}

TEST(a_repository_in_the_hub_cache_gives_its_current_snapshot)
{
    make_files("r/blobs/0 r/refs/main r/snapshots/a1/x.parquet r/snapshots/a12/x.parquet "
               "s/snapshots/a/x.parquet s/snapshots/b/x.parquet");
    assert_refused(data_paths_expand("r", &(text_list){0}, NULL, &err), "such as r/snapshots/a1");
    FILE *reference = fopen("r/refs/main", "w");
    assert_false(!reference || fputs("a1\n", reference) < 0 || fclose(reference));
    assert_held_out("r", "r/snapshots/a1/x.parquet");
    assert_held_out("r/snapshots/a12", "r/snapshots/a12/x.parquet");
    assert_data("*/**/*.parquet",
                "r/snapshots/a1/x.parquet s/snapshots/a/x.parquet s/snapshots/b/x.parquet",
                "*/**/*.parquet has several snapshots, so only r/snapshots/a1 is read, which "
                "refs/main names");
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_empty_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(a_format_follows_from_the_name_and_the_content),
        IN_FOLDER(records_are_recognized_past_the_sample),
        IN_FOLDER(other_files_are_refused_by_name),
        IN_FOLDER(an_npy_file_may_lack_its_header),
        IN_FOLDER(an_llm_c_header_gives_the_type_and_the_count),
        IN_FOLDER(a_megatron_index_gives_the_documents_in_any_range),
        IN_FOLDER(a_megatron_index_is_checked),
        IN_FOLDER(two_stars_match_any_number_of_folders),
        IN_FOLDER(a_folder_stands_for_the_data_files_below_it),
        IN_FOLDER(models_and_a_runs_output_are_not_data),
        IN_FOLDER(a_folder_gives_the_split_that_is_asked_for),
        IN_FOLDER(a_glob_that_the_first_release_read_keeps_all_its_matches),
        IN_FOLDER(a_dataset_dict_gives_one_split),
        IN_FOLDER(a_repository_in_the_hub_cache_gives_its_current_snapshot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
