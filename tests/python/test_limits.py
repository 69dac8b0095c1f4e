"""Files past the limits of docs/limits.md are refused at once, in little memory, and clearly."""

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


def capped(*arguments, status=0, kib=256 << 10):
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
    """`saying` has the file and the limit. A mend follows a semicolon."""
    message = capped(*arguments, status=2, **options).stderr
    for piece in [*saying, "; "]:
        assert piece in message


def put(path, content):
    """A number stands for that many zeros, which take no room, after the bytes that go with it."""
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
    return pytest.mark.parametrize(("content", "saying"), cases.values(), ids=list(cases))


MODEL_USES = [
    ["inspect", "model"],
    ["eval", "model", "--data", "text.txt"],
    ["train", "run.yaml", "model.from=model", "model.config=null"],
]
PLAN = ["plan", "run.yaml", "--ranks=2", "model.from=model", "model.config=null"]

# ---- YAML ----

LAUGHS = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"
MERGES = "[&a0 {}, " + ", ".join(f"&a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}" for n in range(12)) + "]"
YAML_VALUES = {
    "aliases of aliases": (LAUGHS, "limit of 250000"),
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
    put("stack.yaml", content)
    overrides = ["model.config=null", "model.stack=stack.yaml"]
    refused("train", "run.yaml", *overrides, saying=["stack.yaml:1", saying])
    put("run.yaml", f"data:\n  train: {content}")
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
    put("run.yaml", content)
    refused("train", "run.yaml", saying=["run.yaml", saying])


def test_the_key_of_an_override_is_utf8():
    refused("train", "run.yaml", b"model.config.\xff=1", saying=["override", "UTF-8"])


def test_what_a_run_asks_for():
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
    put("model/config.json", content)
    for use in [*MODEL_USES, PLAN]:
        refused(*use, saying=["model/config.json", saying])


def safetensors(*entries, data=8):
    """Each entry is a type, a shape and two offsets."""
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
        "a shape that wraps": (safetensors(["F32", [2**62, 4], [0, 0]], data=0), "takes 7.37"),
        "likewise of integers": (safetensors(["I8", [2**32, 2**32], [0, 0]], data=0), "takes 1.8"),
        "axes": (safetensors(["F32", [1] * 9, [0, 4]], data=4), "limit of 8"),
        "offsets past the end": (safetensors(["U8", [2**63 - 1], [0, 2**63 - 1]]), "truncated"),
        "a long name": (with_length(json.dumps({"a" * 9999: {}})), "limit of 512 bytes"),
    }
)
def test_a_tensor_file(content, saying):
    put("model/model.safetensors", content)
    for use in [*MODEL_USES, ["convert", "model", "copy"], ["diff", "model", "model"]]:
        refused(*use, saying=["model/model.safetensors", saying])


@each(
    {
        "shared": (safetensors(["F32", [2], [0, 8]], ["F32", [1], [4, 8]]), "t1 overlap"),
        "between": (safetensors(["F16", [1], [0, 2]], ["F32", [1], [4, 8]]), "to no tensor"),
        "after": (safetensors(["F32", [1], [0, 4]]), "to no tensor"),
    }
)
def test_every_byte_is_one_tensors(content, saying):
    put("model/model.safetensors", content)
    refused("convert", "model", "copy", saying=["model/model.safetensors", saying])


def test_the_largest_number_can_be_reported():
    for name, value in (("a", 0), ("b", 1.7976931348623157e308)):
        put(name, safetensors(["F64", [1], [0, 8]], data=0) + struct.pack("<d", value))
    found = json.loads(capped("diff", "a", "b", "--json", status=1).stdout)
    assert found["first"]["values"] == [0, 1.7976931348623157e308]


OUTSIDE = ["../elsewhere.safetensors", str(CHECKPOINT / "model.safetensors"), "..", "", "a" * 9999]


@each({**JSON_FILES, **{n[-24:]: ({"weight_map": {"a": n}}, "same folder") for n in OUTSIDE}})
def test_an_index(content, saying):
    Path("model/model.safetensors").rename("elsewhere.safetensors")
    put("model/model.safetensors.index.json", content)
    for use in MODEL_USES:
        refused(*use, saying=["model/model.safetensors.index.json", saying])


def test_a_shard_may_be_a_link_as_in_the_hubs_cache():
    Path("model/model.safetensors").rename("blob")
    Path("model/a.safetensors").symlink_to("../blob")
    put("model/model.safetensors.index.json", {"weight_map": {"a": "a.safetensors"}})
    capped("eval", "model", "--data", "text.txt")


def test_a_trainer_json_past_the_limits_is_damage():
    shutil.copytree(STORED / "out", "out")
    put("out/step-000002/trainer.json", "[" * 100000)
    message = capped("train", "run.yaml").stderr
    assert "trainer.json is damaged" in message
    assert "resuming from out/step-000001" in message


# ---- What is no file ----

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
def test_something_else_in_a_files_place(path, content, saying):
    Path(path).unlink(missing_ok=True)
    content(path)
    for use in MODEL_USES[1:]:
        refused(*use, saying=[path, saying])


def test_a_pipe_in_the_logs_place():
    shutil.copytree(STORED / "out", "out", ignore=shutil.ignore_patterns("*.jsonl"))
    os.mkfifo("out/metrics.jsonl")
    refused("train", "run.yaml", saying=["out/metrics.jsonl", "in the way"])


# ---- Data ----


def zstd(start, byte, size, window_bits=17):
    """A frame of those bytes, and then of one byte `size` times over."""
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
        "a length that lies": (npy("<i8", (2**61,)), "truncated"),
        "a length past 64 bits": (npy("<i8", (2**70,)), "truncated"),
        "more than can be mapped": ((npy("|u1", (1 << 40,)), (1 << 40) + 128), "ulimit -v"),
    }
)
def test_token_ids(content, saying):
    put("ids.npy", content)
    refused("train", "run.yaml", "data.train=ids.npy", saying=["ids.npy", saying])


@each(
    {
        "lengths that wrap": (idx(2**32 - 1, 2**32 - 1, 2**32 - 1), "limit of 2^52"),
        "likewise in .npy": (npy("|u1", (2**62, 28, 28)), "limit of 2^52"),
        "a length that lies": (idx(2**31, 28, 28), "truncated"),
        "a bomb": (zstd(idx(2**31, 28, 28), b"\0", 1 << 33), "too big for memory"),
        "a bomb that lies": (
            zlib.compress(idx(1, 28, 28) + bytes(1 << 20), wbits=31),
            "extra bytes",
        ),
        "a window": (zstd(idx(1, 28, 28), b"\0", 0, window_bits=31), "--long"),
    }
)
def test_images(content, saying):
    put("images", content)
    put("labels", idx(1) + b"\0")
    run = ROOT / "examples/fashion-mnist.yaml"
    refused("train", run, "data={train: images, valid: null}", saying=["images", saying])


def tokenizing(path, tokenizer="bytes"):
    return "tokenize", "--tokenizer", tokenizer, path, "-o", "ids.npy"


def test_text_that_unpacks_without_end():
    put("a.jsonl.zst", zstd(b"", b" ", 0)[:6] + (zstd(b"\n", b" ", 1 << 17)[6:] * 100000))
    refused(*tokenizing("a.jsonl.zst"), saying=["a.jsonl.zst", "limit of 256 MiB and 200 times"])


def test_a_line_without_end():
    put("a.jsonl", (b'{"text": "', 1 << 40))
    refused(*tokenizing("a.jsonl"), saying=["a.jsonl:1", "too big for memory"])
    refused(*tokenizing("a.jsonl"), saying=["a.jsonl:1", "limit of 256 MiB"], kib="unlimited")


def test_a_deep_record():
    put("a.jsonl", '{"text": "a", "b": ' + "[" * 100000)
    refused(*tokenizing("a.jsonl"), saying=["a.jsonl:1", "limit of 200 levels"])


def test_more_small_files_than_a_process_can_map():
    put("a.bin", b"ab")
    put("run.yaml", Path("run.yaml").read_text().replace("text.txt", f"[{'a.bin,' * 70000}]", 1))
    capped("train", "run.yaml", "data.dtype=uint8", "train.steps=0")
    assert "140000 tokens" in Path("out/latest/trainer.json").read_text()


# ---- Tokenizers ----

BPE = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}}
DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


def splitting(regex):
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
        "steps that double": (
            {**BPE, "normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 40}},
            "limit of 32 bytes",
        ),
        "a long pattern": (splitting("a" + "{1}" * 10000), "limit of 16384 bytes"),
        "a long repeat": (splitting("a{60000}b"), "limit of 1000"),
        "exponential repeats": (splitting("(a+)+[bc]"), "limit of 2^30 steps"),
        "a scan from every place": (splitting("a*+[bc]|a"), "limit of 2^30 steps"),
    }
)
def test_a_tokenizer(content, saying):
    put("tokenizer.json", content)
    put("a.txt", "a" * 100000)
    refused(*tokenizing("a.txt", "tokenizer.json"), saying=["tokenizer.json", saying])


def test_a_decoder_that_doubles():
    vocab = {"a" * (n + 1): n for n in range(256)}
    decoder = {"type": "Sequence", "decoders": [DOUBLE] * 40}
    put("model/tokenizer.json", {"model": {"vocab": vocab, "merges": []}, "decoder": decoder})
    refused("generate", "model", "--prompt", "a", saying=["tokenizer.json", "limit of 32 bytes"])


def test_tokens_that_share_an_id_merge_alike_in_a_long_word():
    model = {"vocab": {"a": 0, "b": 1, "c": 0, "ab": 2}, "merges": ["a b"]}
    put("tokenizer.json", {"model": model})
    put("a.txt", "cb" * 100)
    capped(*tokenizing("a.txt", "tokenizer.json"))
    assert Path("ids.npy").read_bytes()[128:] == b"\2" * 100


def test_a_word_without_end():
    put("tokenizer.json", BPE)
    put("a.txt", "a" * (8 << 20))
    refused(*tokenizing("a.txt", "tokenizer.json"), saying=["a.txt:1", "a word is too big"])
