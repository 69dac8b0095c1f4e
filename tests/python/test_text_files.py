"""Tests the encodings and compression of text and JSON Lines, the EOS token, and `tokenize`."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest
import reference
from support import moiety, refused, train, write_records, write_run
from texts import awkward_text, save_tokenizer, tokenize
from transformers import AutoTokenizer

TEXT = awkward_text(300).replace("\r", "")


def zstd(data, *options):
    return subprocess.run(
        ["zstd", "-q", *options], input=data, capture_output=True, check=True
    ).stdout


def in_two_frames(compress):
    return lambda text: (
        compress(text.encode()[:1001]) + compress(b"") + compress(text.encode()[1001:])
    )


FILE_FORMATS = {
    "UTF-8 BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16 and CRLF": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: ("\ufeff" + text).encode("utf-32-le"),
    "UTF-32 BE and CRLF": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-32-be"),
    "gzip members": in_two_frames(gzip.compress),
    "zstd frames": in_two_frames(zstd),
    "compressed UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def assert_refused(path, content, *saying, tokenizer="words"):
    Path(path).write_bytes(content)
    refused("tokenize", "--tokenizer", tokenizer, path, "-o", "no.npy", saying=saying)
    assert not list(Path().glob("*no.npy"))


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_encoding_and_compression_do_not_change_the_ids(file_format):
    """Both files are long enough that characters and CRLFs straddle the chunks that are read."""
    library = save_tokenizer("gpt2")
    text = TEXT * 20 + "😀\n" * 70_000
    Path("à b.TXT").write_bytes(FILE_FORMATS[file_format](text))
    assert tokenize("à b.TXT") == library.encode(text).ids

    lines = (json.dumps({"text": TEXT}, ensure_ascii=False) + "\n \n\n") * 40 + '{"text": "a"}'
    name = (
        "a.JSONL.GZ"
        if "gzip" in file_format
        else "a.ndjson.zst"
        if "zstd" in file_format
        else "a.json"
    )
    Path(name).write_bytes(FILE_FORMATS[file_format](lines))
    assert bytes(tokenize(name, tokenizer="bytes")).decode() == (TEXT + "\n") * 40 + "a\n"


def test_every_crlf_becomes_lf_and_a_lone_cr_stays():
    library = save_tokenizer("gpt2")
    # A file is read 64 KiB at a time, so these put each CR at the end of a chunk.
    straddling = [("a " * 2**15)[:-shift] + "\r\r\nb\rc" for shift in (1, 2, 5)]
    texts = ["a\r\nb\nc\r\n", "a\nb\r\n", "a\rb\r", "\r", "", *straddling]
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_bytes(text.encode())
    want = [i for text in texts for i in library.encode(text.replace("\r\n", "\n")).ids]
    assert tokenize("*.txt") == want


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_utf16_and_utf32_without_a_bom_are_refused(encoding):
    """All of these files are also valid UTF-8."""
    save_tokenizer("gpt2")
    for text in ("Hello", "Съешь булок", "булок\n"):
        assert_refused("a.txt", text.encode(encoding), "a.txt:1:", "byte order mark", "iconv -f")
    assert_refused(
        "a.jsonl", '{"text": "a"}'.encode(encoding), "a.jsonl:1:", "UTF-16", tokenizer="bytes"
    )


def test_utf8_may_hold_zero_bytes():
    library = save_tokenizer("gpt2")
    for text, encoding in (("ab\0c d\n", "utf-8"), ("\0 a", "utf-8-sig")):
        Path("text.txt").write_bytes(text.encode(encoding))
        assert tokenize("text.txt") == library.encode(text).ids


def test_the_bytes_tokenizer_does_not_decode_text():
    data = b"\xef\xbb\xbfa\r\n\xff\x00" * 20_000
    padded = gzip.compress(data[:9]) + bytes(40_000) + gzip.compress(data[9:]) + bytes(2)
    for content in (data, padded, zstd(data), zstd(data, "--long=28")):
        Path("text.txt").write_bytes(content)
        assert bytes(tokenize("text.txt", tokenizer="bytes")) == data


@pytest.mark.parametrize("compress", [gzip.compress, zstd])
def test_truncated_and_corrupt_archives_are_refused(compress):
    archive = compress(TEXT.encode())
    for size in (2, 99, len(archive) - 1):
        assert_refused("a.txt.gz", archive[:size], "a.txt.gz", "truncated", tokenizer="bytes")
    flipped = archive[:-6] + bytes([archive[-6] ^ 1]) + archive[-5:]
    for content in (flipped, archive + b"more of something else", archive + b"?" + archive[1:]):
        assert_refused("a.txt", content, "a.txt", "corrupt", tokenizer="bytes")


def test_invalid_text_and_binary_files_are_refused():
    save_tokenizer("gpt2")
    assert_refused("a.txt", b"one\n" * 50_000 + b"caf\xe9 noir\n", "a.txt:50001:", "0xe9", "UTF-8")
    assert_refused("a.txt", b"one\n\xf0\x9f", "a.txt:2:", "UTF-8")
    assert_refused("a.txt", "a\nb\ud83dcd".encode("utf-16", "surrogatepass"), "a.txt:2:", "UTF-16")
    assert_refused("a.txt", "a\nb".encode("utf-32") + b"\0\0\x11\0", "a.txt:2:", "UTF-32")
    assert_refused("a.txt", "a\n\nb".encode("utf-16")[:-1], "a.txt:3:", "UTF-16")
    assert_refused("a.txt", b"\x93NUMPY\x01", "token ids", tokenizer="bytes")
    for name in ("a.XZ", "a.zip", "a.tar.gz"):
        assert_refused(name, b"some bytes", name, tokenizer="bytes")


def test_a_long_record_after_a_blank_line():
    Path("a.jsonl").write_text("\n" + json.dumps({"text": TEXT * 99}))
    assert bytes(tokenize("a.jsonl", tokenizer="bytes")).decode() == TEXT * 99 + "\n"
    assert_refused(
        "a.json", json.dumps([TEXT] * 99).encode(), "a.json: record 1:", "array", tokenizer="bytes"
    )


def test_other_keys_may_hold_anything():
    others = r'"n": 1e999, "id": 123456789012345678901234567890, "x": [NaN, {"text": "\ud83d"}]'
    others += r', "n": -Infinity, "text\u0000": 1, "\udc00": {"text": 1, "text": 2}'
    Path("a.jsonl").write_text(
        rf'{{{others}, "text": "a\u0000\/\ud83d\ude00", "prompt": null}}' + "\r"
        '\ufeff{"prompt": "unused", "text": ""}'
    )
    assert bytes(tokenize("a.jsonl", tokenizer="bytes")).decode() == "a\0/😀\n\n"


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ('{"content": "a", "id": 1}', ['"content", "id"', '"text"']),
        ('{"prompt": "a"}', ['columns "prompt"', '"completion"']),
        ('{"text": null}', ["not a string"]),
        ('{"text": "a", "prompt": "b", "completion": "c"}', ["cannot mark"]),
        ('{"input_ids": [1]}', ["line 1", "one kind"]),
        ('{"text": "a", "text": "b"}', ["twice"]),
        (r'{"text": "\ud83d"}', ["half a character"]),
        ('{"text": "a"} {"text": "b"}', ["column 15"]),
        ('{"text": "a', ["closing quote", "one line"]),
        ("{'text': 'a'}", ["double quotes"]),
        ('[{"text": "a"}]', ["JSON array", "object"]),
        ("plain words", ["not a JSON object"]),
    ],
)
def test_the_first_bad_record_is_named(line, saying):
    good = '{"text": "a"}\n\n' * 5000
    content = f"{good}{line}\n{good}{{}}\n".encode()
    assert_refused("a.jsonl", content, "a.jsonl:10001:", *saying, tokenizer="bytes")


def test_which_file_sets_the_eos_token():
    library = save_tokenizer("gpt2")
    write_records("data.jsonl", [{"text": ""}])
    assert tokenize("data.jsonl") == [library.token_to_id("</s>")]
    for name, content, want in [
        ("config.json", {"eos_token_id": [77, 78]}, 2),  # 77 is not special, so it is ignored.
        ("config.json", {"eos_token_id": [3, 78]}, 3),
        ("special_tokens_map.json", {"eos_token": {"content": "<s>"}}, 1),
        ("tokenizer_config.json", {"eos_token": None}, 1),
        ("tokenizer_config.json", {"eos_token": "<|im_start|>"}, 3),
    ]:
        Path("words", name).write_text(json.dumps(content), "utf-16")
        assert tokenize("data.jsonl") == [want]
        assert tokenize("data.jsonl", tokenizer="words/tokenizer.json") == [want]

    Path("words/special_tokens_map.json").unlink()
    Path("words/config.json").unlink()
    Path("words/tokenizer_config.json").write_text('{"eos_token": "<new>"}')
    assert tokenize("data.jsonl") == [AutoTokenizer.from_pretrained("words").eos_token_id]
    save_tokenizer("gpt2", "no-eos", added_tokens=[])
    assert_refused("a.jsonl", b'{"text": "a"}', "EOS token", "eos_token", tokenizer="no-eos")


@pytest.mark.parametrize("file_format", ["UTF-8 BOM", "UTF-16 and CRLF", "UTF-32"])
def test_a_models_json_files_may_have_a_byte_order_mark(file_format):
    library = save_tokenizer("gpt2", reference.save_model())
    Path("start/tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    for path in Path("start").glob("*.json"):
        path.write_bytes(FILE_FORMATS[file_format](path.read_text()))
    Path("a.txt").write_text(TEXT)
    assert tokenize("a.txt", tokenizer="start") == library.encode(TEXT).ids
    os.remove("ids.npy")
    train({"model.config": None, "model.from": "start", "train.steps": 1})
    assert AutoTokenizer.from_pretrained("out/latest")(TEXT).input_ids == library.encode(TEXT).ids


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        ("  seq_len", "\tseq_len", "instead of tabs"),
        ("model:", "```yaml\nmodel:", "Markdown"),
        ("  train: ", "  train:\xa0", "no-break space (U+00A0) in line 4"),
    ],
)
def test_a_yaml_error_names_the_character_that_was_pasted(old, new, saying):
    run = Path(write_run())
    run.write_text(run.read_text().replace(old, new, 1))
    refused("train", run, saying=["not valid YAML", saying])


def test_the_tokenize_command():
    Path("b.txt").write_text("bb")
    Path("a.txt").write_text("a")
    command = ["tokenize", "--tokenizer", "bytes"]
    assert tokenize("b.txt", "*.txt", tokenizer="bytes") == list(b"bbabb")
    summary = json.loads(moiety(*command, "*.txt", "-o", "new/ids.npy", "--json").stdout)
    assert summary == {
        "path": "new/ids.npy",
        **{"tokens": 3, "dtype": "uint8", "vocab_size": 256, "files": 2, "bytes": 3},
    }

    before = Path("ids.npy").read_bytes()
    write_records("data.jsonl", [{"prompt": "a", "completion": "b"}])
    refused(*command, "a.txt", "data.jsonl", "-o", "ids.npy", saying=["jsonl:1:", "data.train"])
    assert Path("ids.npy").read_bytes() == before
    os.link("a.txt", "same.npy")
    refused(*command, "a.txt", "-o", "same.npy", saying=["replace the input a.txt"])
    refused(*command, "a.txt", "-o", "ids.bin", saying=[".npy"])
    refused(*command, "a.txt", "-o", "new", saying=["folder"])
    refused(*command, "absent.txt", "-o", "ids.npy", saying=["absent.txt"])
    refused(*command, "a.txt", saying=["-o OUT.npy"])
