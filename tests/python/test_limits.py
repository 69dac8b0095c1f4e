"""Tests that input beyond docs/limits.md is refused quickly, in little memory, and clearly."""

import json
import os
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
from support import RELEASE, ROOT

CPU_SECONDS = 10
STORED = ROOT / "tests/formats/1"
CHECKPOINT = STORED / "out/step-000002"


def run_limited(*arguments, status=0, kib=256 << 10):
    """Runs the command with limits on its address space and its CPU time."""
    limits = f'ulimit -v {kib} && ulimit -t {CPU_SECONDS} && exec "$@"'
    done = subprocess.run(
        ["sh", "-c", limits, "sh", RELEASE, *arguments],
        capture_output=True,
        errors="replace",
        timeout=120,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == status, done.stderr
    return done


def refused(*arguments, saying, **options):
    """Asserts that the error has each string in `saying`, and a fix after a semicolon."""
    message = run_limited(*arguments, status=2, **options).stderr
    for piece in [*saying, "; "]:
        assert piece in message


def write_file(path, content):
    """Writes bytes, text or JSON. A (content, size) pair makes a sparse file of that size."""
    start, size = content if isinstance(content, tuple) else (content, None)
    start = json.dumps(start) if isinstance(start, dict | list) else start
    Path(path).write_bytes(start.encode() if isinstance(start, str) else start)
    if size:
        os.truncate(path, size)


@pytest.fixture(autouse=True)
def small_run_and_model(in_empty_folder):
    for name in ("run.yaml", "text.txt"):
        shutil.copy(STORED / name, name)
    Path("model").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(CHECKPOINT / name, "model")


def each(cases):
    """Parametrizes a test by a dict that maps a case's name to its content and expected error."""
    return pytest.mark.parametrize(("content", "saying"), cases.values(), ids=list(cases))


MODEL_COMMANDS = [
    ["inspect", "model"],
    ["eval", "model", "--data", "text.txt"],
    ["train", "run.yaml", "model.from=model", "model.config=null"],
]
PLAN = ["plan", "run.yaml", "--ranks=2", "model.from=model", "model.config=null"]

# ---- YAML ----

BILLION_LAUGHS = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"
MERGES = "[&a0 {}, " + ", ".join(f"&a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}" for n in range(12)) + "]"
YAML_VALUES = {
    "aliases of aliases": (BILLION_LAUGHS, "limit of 250000"),
    "merges of merges": (MERGES, "limit of 250000"),
    "aliases of a long string": (f"[&a {'x' * 50000}{', *a' * 9000}]", "limit of 16777216 bytes"),
    "an alias with no anchor": ("[&a 1, *b]", "undefined alias"),
    "an alias in itself": ("&a {b: *a}", "limit of 32 levels"),
    "brackets": ("[" * 100000, "limit of 32 levels"),
    "anchors": (f"[{', '.join(f'&a{n} 1' for n in range(1001))}]", "limit of 1000"),
    "a zero byte": ('["a\\0b"]', "zero byte"),
}


@each(YAML_VALUES)
def test_a_yaml_value(content, saying):
    refused("train", "run.yaml", f"data.train={content}", saying=["override data.train", saying])
    write_file("stack.yaml", content)
    overrides = ["model.config=null", "model.stack=stack.yaml"]
    refused("train", "run.yaml", *overrides, saying=["stack.yaml:1", saying])
    write_file("run.yaml", f"data:\n  train: {content}")
    refused("plan", "run.yaml", "--ranks=2", saying=["run.yaml:2", saying])


@each(
    {
        "size": ((b"", 1 << 40), "limit of 16777216 bytes"),
        "values": (f"data: {{train: [{'a,' * 250001}]}}", "limit of 250000"),
        "indentation": ("- " * 100000, "limit of 32 levels"),
        "a tag's prefix": ("%TAG !a! tag:a\n---\na: 1", "%TAG"),
        "a key": (f"? model.stack{'.a' * 100000}\n: 1", "limit of 200 bytes"),
        "edits": ("".join(f"model.stack.a{n}: 1\n" for n in range(2000)), "limit of 8192 bytes"),
    }
)
def test_a_run_file(content, saying):
    write_file("run.yaml", content)
    refused("train", "run.yaml", saying=["run.yaml", saying])


def test_the_key_of_an_override_must_be_utf8():
    refused("train", "run.yaml", b"model.config.\xff=1", saying=["override", "UTF-8"])


def test_too_many_globs_and_too_large_a_micro_batch():
    globs = f"model.freeze=[{'a,' * 4097}]"
    refused("train", "run.yaml", globs, saying=["model.freeze", "limit is 4096"])
    batch = ["data.seq_len=1000000", "train={global_batch: 1000, micro_batch: 1000}"]
    for command in (["train"], ["plan", "--ranks=1"]):
        refused(*command, "run.yaml", *batch, saying=["train.micro_batch", "too big for memory"])


# ---- Models ----

CONFIG = json.loads((CHECKPOINT / "config.json").read_text())
JSON_FILES = {
    "size": ((b"{", 1 << 40), "larger than the limit of"),
    "depth": ('{"a":' * 100000, "limit of 64 levels"),
}


@each(
    {
        **JSON_FILES,
        "values": ('{"a": [' + "{}," * (1 << 19), "limit of 524288"),
        "layers": ({**CONFIG, "num_hidden_layers": 10**9}, "1 to 4096"),
        "experts": ({**CONFIG, "num_local_experts": 10**9}, "1 to 65536"),
        "a width past 64 bits": ({**CONFIG, "hidden_size": 10**30}, "1 to 16777216"),
        "tensors": (
            {**CONFIG, "num_hidden_layers": 4096, "num_local_experts": 65536},
            "limit is 1048576",
        ),
        "parameters": (
            {
                **CONFIG,
                "hidden_size": 2**24,
                "intermediate_size": 2**24,
                "num_local_experts": 2**16,
            },
            "limit is 1e+15",
        ),
    }
)
def test_a_config(content, saying):
    write_file("model/config.json", content)
    for command in [*MODEL_COMMANDS, PLAN]:
        refused(*command, saying=["model/config.json", saying])


def safetensors(*entries, data=8):
    """Returns a safetensors file. Each entry is a dtype, a shape and a pair of data offsets."""
    keys = ("dtype", "shape", "data_offsets")
    header = {f"t{n}": dict(zip(keys, entry, strict=True)) for n, entry in enumerate(entries)}
    return with_length(json.dumps(header)) + bytes(data)


def with_length(header):
    return struct.pack("<Q", len(header)) + header.encode()


@each(
    {
        "a huge header": ((struct.pack("<Q", 1 << 33), 1 << 34), "limit is 100000000"),
        "a header past the end": (struct.pack("<Q", 99999999) + b"{}", "truncated"),
        "a header that memory cannot hold": (with_length("[" + "{}," * 1000000), "for memory"),
        "depth": (with_length("[" * 100000), "limit of 64 levels"),
        "a shape that overflows": (safetensors(["F32", [2**62, 4], [0, 0]], data=0), "takes 7.37"),
        "an integer shape that overflows": (
            safetensors(["I8", [2**32, 2**32], [0, 0]], data=0),
            "takes 1.8",
        ),
        "axes": (safetensors(["F32", [1] * 9, [0, 4]], data=4), "limit of 8"),
        "offsets past the end": (safetensors(["U8", [2**63 - 1], [0, 2**63 - 1]]), "truncated"),
        "a long name": (with_length(json.dumps({"a" * 9999: {}})), "limit of 512 bytes"),
    }
)
def test_a_tensor_file(content, saying):
    write_file("model/model.safetensors", content)
    for command in [*MODEL_COMMANDS, ["convert", "model", "copy"], ["diff", "model", "model"]]:
        refused(*command, saying=["model/model.safetensors", saying])


@each(
    {
        "overlap": (safetensors(["F32", [2], [0, 8]], ["F32", [1], [4, 8]]), "t1 overlap"),
        "a gap": (safetensors(["F16", [1], [0, 2]], ["F32", [1], [4, 8]]), "to no tensor"),
        "trailing bytes": (safetensors(["F32", [1], [0, 4]]), "to no tensor"),
    }
)
def test_every_data_byte_must_belong_to_exactly_one_tensor(content, saying):
    write_file("model/model.safetensors", content)
    refused("convert", "model", "copy", saying=["model/model.safetensors", saying])


def test_diff_can_report_the_largest_double():
    for name, value in (("a", 0), ("b", 1.7976931348623157e308)):
        write_file(name, safetensors(["F64", [1], [0, 8]], data=0) + struct.pack("<d", value))
    found = json.loads(run_limited("diff", "a", "b", "--json", status=1).stdout)
    assert found["first"]["values"] == [0, 1.7976931348623157e308]


OUTSIDE = ["../elsewhere.safetensors", str(CHECKPOINT / "model.safetensors"), "..", "", "a" * 9999]


@each({**JSON_FILES, **{n[-24:]: ({"weight_map": {"a": n}}, "same folder") for n in OUTSIDE}})
def test_a_safetensors_index(content, saying):
    Path("model/model.safetensors").rename("elsewhere.safetensors")
    write_file("model/model.safetensors.index.json", content)
    for command in MODEL_COMMANDS:
        refused(*command, saying=["model/model.safetensors.index.json", saying])


def test_a_shard_may_be_a_link_as_in_the_hubs_cache():
    Path("model/model.safetensors").rename("blob")
    Path("model/a.safetensors").symlink_to("../blob")
    write_file("model/model.safetensors.index.json", {"weight_map": {"a": "a.safetensors"}})
    run_limited("eval", "model", "--data", "text.txt")


def test_a_trainer_json_beyond_the_limits_counts_as_damaged():
    shutil.copytree(STORED / "out", "out")
    write_file("out/step-000002/trainer.json", "[" * 100000)
    message = run_limited("train", "run.yaml").stderr
    assert "trainer.json is damaged" in message
    assert "resuming from out/step-000001" in message


# ---- Paths that are not regular files ----

SPECIAL = {
    "a pipe": (os.mkfifo, "pipe"),
    "a device": (lambda path: os.symlink("/dev/zero", path), "device"),
    "a loop": (lambda path: os.symlink(Path(path).name, path), "loop"),
    "a folder": (os.mkdir, "folder"),
}


@each(SPECIAL)
@pytest.mark.parametrize(
    "path", ["model/config.json", "model/model.safetensors", "model/tokenizer.json", "text.txt"]
)
def test_an_input_that_is_not_a_regular_file(path, content, saying):
    Path(path).unlink(missing_ok=True)
    content(path)
    for command in MODEL_COMMANDS[1:]:
        refused(*command, saying=[path, saying])


def test_a_log_that_is_a_pipe():
    shutil.copytree(STORED / "out", "out", ignore=shutil.ignore_patterns("*.jsonl"))
    os.mkfifo("out/metrics.jsonl")
    refused("train", "run.yaml", saying=["out/metrics.jsonl", "in the way"])


# ---- Data ----


def zstd(start, byte, size, window_bits=17):
    """Returns an unterminated zstd frame that holds `start` and then `size` copies of `byte`."""
    raw = (len(start) << 3).to_bytes(3, "little") + start
    run = (1 << 20 | 2).to_bytes(3, "little") + byte
    return b"\x28\xb5\x2f\xfd\0" + bytes([window_bits - 10 << 3]) + raw + run * (size >> 17)


def npy(kind, shape):
    header = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}}}".ljust(118)
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode()


def idx(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


@each(
    {
        "a header": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "limit is 4096"),
        "a length beyond the file": (npy("<i8", (2**61,)), "truncated"),
        "a length past 64 bits": (npy("<i8", (2**70,)), "truncated"),
        "more than can be mapped": ((npy("|u1", (1 << 40,)), (1 << 40) + 128), "ulimit -v"),
    }
)
def test_token_ids(content, saying):
    write_file("ids.npy", content)
    refused("train", "run.yaml", "data.train=ids.npy", saying=["ids.npy", saying])


@each(
    {
        "IDX lengths that overflow": (idx(2**32 - 1, 2**32 - 1, 2**32 - 1), "limit of 2^52"),
        ".npy lengths that overflow": (npy("|u1", (2**62, 28, 28)), "limit of 2^52"),
        "a length beyond the file": (idx(2**31, 28, 28), "truncated"),
        "a decompression bomb": (zstd(idx(2**31, 28, 28), b"\0", 1 << 33), "too big for memory"),
        "more data than the header says": (
            zlib.compress(idx(1, 28, 28) + bytes(1 << 20), wbits=31),
            "extra bytes",
        ),
        "a huge zstd window": (zstd(idx(1, 28, 28), b"\0", 0, window_bits=31), "--long"),
    }
)
def test_images(content, saying):
    write_file("images", content)
    write_file("labels", idx(1) + b"\0")
    run = ROOT / "examples/fashion-mnist.yaml"
    refused("train", run, "data={train: images, valid: null}", saying=["images", saying])


def tokenize_command(path, tokenizer="bytes"):
    return "tokenize", "--tokenizer", tokenizer, path, "-o", "ids.npy"


def test_text_that_is_a_decompression_bomb():
    write_file("a.jsonl.zst", zstd(b"", b" ", 0)[:6] + (zstd(b"\n", b" ", 1 << 17)[6:] * 100000))
    refused(
        *tokenize_command("a.jsonl.zst"), saying=["a.jsonl.zst", "limit of 256 MiB and 200 times"]
    )


def test_a_huge_line():
    write_file("a.jsonl", (b'{"text": "', 1 << 40))
    refused(*tokenize_command("a.jsonl"), saying=["a.jsonl:1", "too big for memory"])
    refused(*tokenize_command("a.jsonl"), saying=["a.jsonl:1", "limit of 256 MiB"], kib="unlimited")


def test_a_deeply_nested_record():
    write_file("a.jsonl", '{"text": "a", "b": ' + "[" * 100000)
    refused(*tokenize_command("a.jsonl"), saying=["a.jsonl:1", "limit of 200 levels"])


def test_more_small_files_than_a_process_can_map():
    write_file("a.bin", b"ab")
    write_file(
        "run.yaml", Path("run.yaml").read_text().replace("text.txt", f"[{'a.bin,' * 70000}]", 1)
    )
    run_limited("train", "run.yaml", "data.dtype=uint8", "train.steps=0")
    assert "140000 tokens" in Path("out/latest/trainer.json").read_text()


# ---- Tokenizers ----

BPE = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}}
DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


def tokenizer_with_regex(regex):
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}
    return {**BPE, "pre_tokenizer": split}


TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "s"}}] * 10000,
    "special_tokens": {"s": {"ids": [0] * 10000}},
}


@each(
    {
        **JSON_FILES,
        "an id": ({"model": {"vocab": {"a": 2**31}, "merges": []}}, "0 to 4194303"),
        "an added token": ({**BPE, "added_tokens": [{"content": "a" * 1025}]}, "limit of 1024"),
        "a template": ({**BPE, "post_processor": TEMPLATE}, "limit of 256 ids"),
        "normalizers that double the text": (
            {**BPE, "normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 40}},
            "limit of 32 bytes",
        ),
        "a long pattern": (tokenizer_with_regex("a" + "{1}" * 10000), "limit of 16384 bytes"),
        "a long repeat": (tokenizer_with_regex("a{60000}b"), "limit of 1000"),
        "exponential backtracking": (tokenizer_with_regex("(a+)+[bc]"), "limit of 2^30 steps"),
        "quadratic scanning": (tokenizer_with_regex("a*+[bc]|a"), "limit of 2^30 steps"),
    }
)
def test_a_tokenizer(content, saying):
    write_file("tokenizer.json", content)
    write_file("a.txt", "a" * 100000)
    refused(*tokenize_command("a.txt", "tokenizer.json"), saying=["tokenizer.json", saying])


def test_decoders_that_double_the_text():
    vocab = {"a" * (n + 1): n for n in range(256)}
    decoder = {"type": "Sequence", "decoders": [DOUBLE] * 40}
    write_file(
        "model/tokenizer.json", {"model": {"vocab": vocab, "merges": []}, "decoder": decoder}
    )
    refused("generate", "model", "--prompt", "a", saying=["tokenizer.json", "limit of 32 bytes"])


def test_tokens_that_share_an_id_merge_alike_in_a_long_word():
    model = {"vocab": {"a": 0, "b": 1, "c": 0, "ab": 2}, "merges": ["a b"]}
    write_file("tokenizer.json", {"model": model})
    write_file("a.txt", "cb" * 100)
    run_limited(*tokenize_command("a.txt", "tokenizer.json"))
    assert Path("ids.npy").read_bytes()[128:] == b"\2" * 100


def test_a_huge_word():
    write_file("tokenizer.json", BPE)
    write_file("a.txt", "a" * (8 << 20))
    refused(*tokenize_command("a.txt", "tokenizer.json"), saying=["a.txt:1", "a word is too big"])
