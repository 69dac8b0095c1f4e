"""Compares the effect of tokenizer config files with AutoTokenizer, before and after saving."""

import json
import random
import shutil
from pathlib import Path

import pytest
import reference
from downloads import download
from support import FAMILIES, RELEASE, digests, moiety, record, refused, train, write_records
from sweeps import sweep
from texts import PIPELINES, awkward_text, save_tokenizer, tokenize, tokenizer_json
from transformers import AutoTokenizer, dynamic_module_utils

TOKENS = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|endoftext|>", "<mask>", "<pad>", "[PAD]"]
TOKENS += ["<|padding|>", "<eos>", "<think>", "s>x", "Fox", "quick", "e"]
TEXT = awkward_text(150).replace("\r", "") + "".join(f" {t} {t}x  1{t}" for t in TOKENS) + "."
CLASSES = ["Llama", "Qwen2", "Qwen3_5", "GPT2", "GPTNeoX", "Roberta", "Gemma"]
CLASSES = [f"{name}Tokenizer" for name in CLASSES]
CLASSES += ["LlamaTokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend"]
KEYS = ["bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "sep_token"]
KEYS += ["tool_token", "image_token"]
FROM_START = {"model.config": None, "model.from": "start"}


def write_json(path, value):
    Path(path).write_text(json.dumps(value))


def moiety_ids(folder, text=TEXT, **options):
    Path("text.txt").write_bytes(text.encode())
    return tokenize("text.txt", tokenizer=folder, **options)


def transformers_ids(folder, text=TEXT):
    return AutoTokenizer.from_pretrained(folder)(text).input_ids


def random_subset(rng, items, max_count):
    return rng.sample(items, rng.randint(0, max_count))


def random_token(rng, flags=("lstrip", "rstrip", "single_word", "normalized"), **more):
    chosen = {flag: rng.random() < 0.5 for flag in random_subset(rng, flags, len(flags))}
    return {"content": rng.choice(TOKENS), **chosen, **more}


def random_config(rng):
    def token():
        return rng.choice([rng.choice(TOKENS), random_token(rng, __type="AddedToken")])

    flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
    choices = {
        "split_special_tokens": True,
        "add_prefix_space": rng.random() < 0.5,
        "legacy": rng.random() < 0.5,
        "add_bos_token": rng.random() < 0.5,
        "add_eos_token": True,
        "additional_special_tokens": [token(), token()],
        "extra_special_tokens": rng.choice([[], {}, [token()], {"own_token": token()}]),
        "added_tokens_decoder": {
            i: random_token(rng, flags) for i in random_subset(rng, range(2000), 5)
        },
        "tokenizer_class": rng.choice(CLASSES),
    }
    config = {key: choices[key] for key in random_subset(rng, list(choices), len(choices))}
    config |= {key: token() for key in random_subset(rng, KEYS, 4)}
    return config | {key: None for key in random_subset(rng, ["bos_token", "pad_token"], 1)}


def write_random_folder(seed, folder="words"):
    """Writes a folder with a random pipeline, tokenizer class and set of config files."""
    rng = random.Random(seed)
    shutil.rmtree(folder, ignore_errors=True)
    library = save_tokenizer(rng.choice(list(PIPELINES)), folder)
    if rng.random() < 0.2:
        library.enable_padding(pad_token="[PAD]")
        library.save(f"{folder}/tokenizer.json")
    special_map = {k: rng.choice([rng.choice(TOKENS), random_token(rng)]) for k in KEYS}
    special_map["additional_special_tokens"] = random_subset(rng, TOKENS, 2)
    special_map["extra_special_tokens"] = rng.choice([[random_token(rng)], {"a_token": "<think>"}])
    files = {
        "tokenizer_config.json": (0.9, random_config(rng)),
        "special_tokens_map.json": (0.4, dict(random_subset(rng, list(special_map.items()), 4))),
        "added_tokens.json": (0.3, {t: rng.randrange(2000) for t in random_subset(rng, TOKENS, 3)}),
        "config.json": (0.8, {"model_type": rng.choice([*FAMILIES, "gpt2", "roberta"])}),
    }
    for name, (probability, value) in files.items():
        if rng.random() < probability:
            write_json(Path(folder, name), value)
    return rng


@sweep("first_seed", range(0, 150, 50), quick=[0])
def test_random_folders_give_the_ids_of_autotokenizer(first_seed):
    for seed in range(first_seed, first_seed + 50):
        write_random_folder(seed)
        assert moiety_ids("words") == transformers_ids("words"), seed


@sweep("first_seed", range(0, 40, 20), quick=[0])
def test_a_checkpoint_of_any_family_keeps_the_ids(first_seed):
    for seed in range(first_seed, first_seed + 20):
        family = write_random_folder(seed).choice(list(FAMILIES))
        model = {**FAMILIES[family], "vocab_size": 1300}
        shutil.rmtree("out", ignore_errors=True)
        train({"model.config": model, "data.tokenizer": "words", "train.steps": 0})
        assert (
            transformers_ids("out/latest") == moiety_ids("out/latest") == transformers_ids("words")
        ), seed


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
    ],
)
def test_published_tokenizers(name):
    folder = download(name, "*.json", ignore_patterns=["*/*"])
    want = transformers_ids(folder)
    assert (
        moiety_ids(name, program=RELEASE)
        == moiety_ids(f"{folder}/tokenizer.json", program=RELEASE)
        == want
    )
    for family in ("mixtral", "qwen3_moe"):
        model = {**FAMILIES[family], "vocab_size": 50304}
        settings = {"model.config": model, "data.tokenizer": name, "output.dir": family}
        train(settings, "train.steps=0", program=RELEASE)
        saved, source = (AutoTokenizer.from_pretrained(f) for f in (f"{family}/latest", folder))
        assert saved(TEXT).input_ids == want
        assert saved.special_tokens_map == source.special_tokens_map
        assert saved.chat_template == source.chat_template


@pytest.mark.parametrize("legacy", [False, True])
def test_upcycling_keeps_the_ids_of_a_llamatokenizer(legacy):
    """AutoTokenizer gives every mixtral model the generic class, so the files must be rewritten."""
    library = save_tokenizer("llama2", reference.save_model(family="llama"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": "{{ 1 }}"}
    write_json("start/tokenizer_config.json", config)
    moiety("convert", "start", "moe", "--experts", 2)
    text = " " + TEXT
    assert (
        transformers_ids("moe", text) == moiety_ids("moe", text) == transformers_ids("start", text)
    )
    assert transformers_ids("moe", text) != library.encode(text).ids
    saved, source = (AutoTokenizer.from_pretrained(folder) for folder in ("moe", "start"))
    assert (saved.eos_token, saved.chat_template) == ("</s>", "{{ 1 }}")
    assert saved.decode(transformers_ids("moe", text)) == source.decode(
        transformers_ids("moe", text)
    )

    write_json("start/tokenizer_config.json", {"tokenizer_class": "CodeLlamaTokenizer"})
    refused("convert", "start", "other", "--experts", 2, saying=["CodeLlamaTokenizer", "mixtral"])


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "granite"])
def test_upcycling_keeps_the_ids_whichever_class_the_config_declares(family):
    """qwen2 and granite ignore the declared class. qwen3, qwen2_moe and qwen3_moe follow it."""
    save_tokenizer("llama3", reference.save_model(family=family))
    for name in (None, "Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer", "TokenizersBackend"):
        write_json("start/tokenizer_config.json", {"tokenizer_class": name} if name else {})
        moe = f"moe-{name}"
        moiety("convert", "start", moe, "--experts", 2)
        assert (
            moiety_ids("start")
            == transformers_ids("start")
            == moiety_ids(moe)
            == transformers_ids(moe)
        ), name


@pytest.mark.parametrize("pipeline", ["bytes", "gpt2", "llama2"])
def test_a_qwen2_checkpoint_keeps_a_tokenizer_of_another_class(pipeline, monkeypatch):
    """Without an auto_map, AutoTokenizer gives every qwen2 model the class Qwen2Tokenizer."""
    if pipeline == "bytes":
        name, want = "bytes", list(TEXT.encode())
    else:
        name, want = "words", save_tokenizer(pipeline).encode(TEXT).ids
    model = {**FAMILIES["qwen2"], "vocab_size": 1300}
    train({"model.config": model, "data.tokenizer": name, "train.steps": 0})
    train(FROM_START, "train.steps=0", "model.from=out", "output.dir=next")
    moiety("convert", "out", "moe", "--experts", 2)
    for folder in ("out/latest", "next/latest", "moe"):
        assert moiety_ids(folder) == transformers_ids(folder) == want, folder

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.syspath_prepend(Path("modules").absolute())
    trusted = AutoTokenizer.from_pretrained("out/latest", trust_remote_code=True)
    assert trusted(TEXT).input_ids == want


@sweep("pipeline", ["llama3", "mistral"], quick=["mistral"])
def test_fix_mistral_regex_applies_only_to_an_old_mistral_config(pipeline):
    model = json.loads(tokenizer_json(pipeline))["model"]
    model["vocab"] |= {f"<{i}>": len(model["vocab"]) + i for i in range(100_000)}
    library = save_tokenizer(pipeline, reference.save_model(family="mistral"), model=model)
    write_json("start/tokenizer_config.json", {"fix_mistral_regex": True})
    assert (
        moiety_ids("start", program=RELEASE)
        == transformers_ids("start")
        == library.encode(TEXT).ids
    )

    config = json.loads(Path("start/config.json").read_text())
    write_json("start/config.json", {**config, "transformers_version": "4.50.0"})
    moiety("convert", "start", "moe", "--experts", 2, program=RELEASE)
    assert (
        moiety_ids("start", program=RELEASE) == transformers_ids("start") == transformers_ids("moe")
    )
    assert transformers_ids("start") != library.encode(TEXT).ids


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"tokenizer_class": "CodeLlamaTokenizerFast"}, "CodeLlamaTokenizerFast"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "auto_map"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
    ],
)
def test_an_unsupported_config_is_rejected_by_name(config, name):
    save_tokenizer("gpt2")
    write_json("words/tokenizer_config.json", config)
    Path("a.txt").write_text("a")
    command = ["tokenize", "--tokenizer=words", "a.txt", "-o", "ids.npy"]
    refused(*command, saying=["words", "tokenizer_config.json", name])


def test_the_config_files_of_the_bytes_tokenizer_are_applied():
    train({"data.tokenizer": "bytes", "train.steps": 0})
    shutil.copytree("out/latest/", "words")
    config = json.loads(Path("words/tokenizer_config.json").read_text())
    write_json("words/tokenizer_config.json", {**config, "pad_token": "[PAD]"})
    train({"data.tokenizer": "words", "train.steps": 0, "output.dir": "again"})
    assert moiety_ids("words", "a[PAD]\n") == transformers_ids("words", "a[PAD]\n") == [97, 256, 10]
    assert transformers_ids("again/latest", "a[PAD]\n") == [97, 256, 10]


def test_each_config_file_invalidates_cached_ids():
    """The tokenizer's fingerprint does not change, so only different ids can prevent resuming."""
    save_tokenizer("gpt2")
    write_records("data.jsonl", [{"text": TEXT}])
    settings = {"data.train": "data.jsonl", "data.tokenizer": "words", "data.cache": "cache"}
    seen = []
    for name, value in [
        ("tokenizer_config.json", {"eos_token": "</s>"}),
        ("special_tokens_map.json", {"pad_token": "[PAD]"}),
        ("added_tokens.json", {"<think>": 1000}),
        ("config.json", {"model_type": "qwen3_moe"}),
    ]:
        write_json(f"words/{name}", value)
        train(settings, "model.config.vocab_size=999", "train.steps=0", f"output.dir=out-{name}")
        seen.append(record(f"out-{name}/latest")["settings"])
        assert seen[-1]["data.train"].startswith(f"{len(transformers_ids('words')) + 1} tokens")
    assert len({each["data.train"] for each in seen}) == len(seen)
    assert len({each["data.tokenizer"] for each in seen}) == 1


def test_a_run_keeps_its_vocabulary_when_its_tokenizer_gains_a_token():
    count = save_tokenizer("gpt2").get_vocab_size()
    model = {key: value for key, value in FAMILIES["mixtral"].items() if key != "vocab_size"}
    settings = {"model.config": model, "data.tokenizer": "words"}
    train(settings, "train.stop_at=1")
    write_json("words/tokenizer_config.json", {"pad_token": "[PAD]"})
    train(settings)
    assert (record()["step"], record()["settings"]["model.vocab_size"]) == (3, count)


COPIED_FILES = {
    "chat_template.jinja": b"{{ messages[0].content }}",
    "chat_template.json": b'{"chat_template": "x"}',
    "additional_chat_templates/tool use \xe9.jinja": b"tools",
    "tekken.json": b"{}",
    "qwen.tiktoken": b"IQ== 0\r\n",
    "tiktoken.model": b"IQ== 0\n",
    "tokenizer.model.v3": b"\n\0a\0b\0\xff",
    "own.py": b"from .helper import split\n",
    "helper.py": b"from . import tables\n",
    "tables.py": b"",
}


@pytest.mark.parametrize("tokenizer", [None, "start/tokenizer.json"])
def test_every_tokenizer_and_chat_template_file_is_copied(tokenizer):
    save_tokenizer("gpt2", reference.save_model(family="mistral"))
    config = {"eos_token": "</s>", "auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}
    write_json("start/tokenizer_config.json", config)
    Path("start/additional_chat_templates").mkdir()
    for name, content in {**COPIED_FILES, "train.py": b"", "README.md": b""}.items():
        Path("start", name).write_bytes(content)
    settings = {**FROM_START, "data.tokenizer": tokenizer, "optimizer.ema": 0.5}
    train(settings, "output.save_every=1", "output.keep=1")
    assert [path.name for path in Path("out").glob("*step-*")] == ["step-000003"]
    moiety("convert", "out", "converted", "--dtype", "bf16")
    moiety("convert", "out", "moe", "--experts", 2)

    names = [*COPIED_FILES, "tokenizer.json", "tokenizer_config.json"]
    want = {name: digests("start")[name] for name in names}
    for folder in ("out/latest/", "out/latest/ema", "converted", "converted/ema", "moe"):
        assert want.items() <= digests(folder).items(), folder
        assert not {"train.py", "README.md"} & digests(folder).keys()
    assert want.keys() <= record("converted")["checksums"].keys()
    templates = AutoTokenizer.from_pretrained("moe", trust_remote_code=False).chat_template
    assert templates["tool use \xe9"] == "tools"


def test_a_chat_template_is_copied_with_the_bytes_tokenizer():
    reference.save_model(vocab_size=256)
    train(FROM_START, "train.steps=0", "output.dir=first")
    Path("first/latest/chat_template.jinja").write_text("{{ 1 }}")
    train(FROM_START, "train.steps=0", "model.from=first")
    assert AutoTokenizer.from_pretrained("out/latest").chat_template == "{{ 1 }}"


def test_a_tokenizer_given_as_a_bare_file_ignores_the_model_config():
    for pipeline in PIPELINES:
        library = save_tokenizer(pipeline, "words")
        Path("words/tokenizer_config.json").unlink(missing_ok=True)
        write_json("words/config.json", FAMILIES["qwen3_moe"])
        assert moiety_ids("words/tokenizer.json") == library.encode(TEXT).ids, pipeline


def test_a_run_resumes_with_its_rewritten_tokenizer_after_the_initial_model_is_deleted():
    reference.save_model(family="qwen3_moe", vocab_size=4000)
    library = save_tokenizer(next(iter(PIPELINES)), "start")
    library.add_special_tokens(["<|turn|>"])
    library.save("start/tokenizer.json")
    Path("start/tokenizer_config.json").unlink(missing_ok=True)
    config = json.loads(Path("start/config.json").read_text())
    write_json("start/config.json", {**config, "eos_token_id": library.token_to_id("<|turn|>")})
    Path("text.txt").write_text("to be or not to be, " * 50)
    settings = {"model.config": None, "model.from": "start", "data.train": "text.txt"}
    train(settings, "output.dir=uninterrupted")
    train(settings, "train.stop_at=1")
    assert digests("out/latest/")["tokenizer.json"] != digests("start")["tokenizer.json"]
    shutil.rmtree("start")
    train(settings, "train.stop_at=2")
    train(settings)
    assert digests("out/latest/") == digests("uninterrupted/latest/")
