"""Compares token ids with the tokenizers library, and checks that unsupported features fail."""

import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ODD_MODEL, RELEASE, refused, train, write_records
from sweeps import sweep
from texts import GAPS, PIPELINES, WORDS, awkward_text, save_tokenizer, tokenize, tokenizer_json
from tokenizers import Regex, Tokenizer, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

HUB_MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
]
SHORT_TEXTS = [
    "",
    *WORDS,
    *(gap + word + gap for gap in dict.fromkeys(GAPS) for word in ("<mask>", "a")),
]


def assert_records_match(library, texts, eos="</s>", **options):
    """Checks that the texts get the library's ids as JSON Lines records, each followed by EOS.

    moiety does not repeat a BOS or EOS that a text already has, so such texts get an extra letter.
    """
    texts = ["a" * t.startswith("<s>") + t + "a" * t.rstrip().endswith(eos) for t in texts]
    want, eos = [], library.token_to_id(eos)
    ends_with_eos = library.encode("").ids[-1:] == [eos]
    for encoding in library.encode_batch_fast(texts):
        want += encoding.ids + [eos] * (not ends_with_eos)
    assert (
        tokenize(write_records("data.jsonl", ({"text": text} for text in texts)), **options) == want
    )


def file_ids(library, text):
    """Returns the ids that a text file should get. Reading the file turns each CRLF into LF."""
    return library.encode(text.replace("\r\n", "\n")).ids


def save_byte_tokenizer(**components):
    """Saves a tokenizer without merges that prefixes a space, so the ids show word boundaries."""
    library = Tokenizer(models.BPE({c: i for i, c in enumerate(pre.ByteLevel.alphabet())}, []))
    library.normalizer = components.get("normalizer")
    library.pre_tokenizer = pre.Sequence(
        [*components.get("splits", []), pre.ByteLevel(add_prefix_space=True, use_regex=False)]
    )
    library.add_special_tokens(["</s>"])
    Path("words").mkdir(exist_ok=True)
    library.save("words/tokenizer.json")
    return library


@sweep("name", [*PIPELINES, *HUB_MODELS], quick=PIPELINES)
def test_ids_match_the_tokenizers_library(name):
    """The long text is tokenized in several chunks."""
    library = save_tokenizer(name)
    text = awkward_text(15_000)
    Path("long.txt").write_bytes(text.encode())
    assert tokenize("long.txt", "--threads", 3) == file_ids(library, text)
    eos = "<|endoftext|>" if library.token_to_id("</s>") is None else "</s>"
    assert_records_match(
        library, SHORT_TEXTS + [awkward_text(9, seed)[2:] for seed in range(99)], eos
    )


@pytest.mark.parametrize("name", ["gpt2", "olmoe", "llama2", "mistral", "roberta", "words"])
def test_a_chunk_boundary_may_fall_anywhere(name):
    """Each file puts a different byte of `tail` at 32 KiB, where the first chunk would end."""
    library = save_tokenizer(name)
    tail = "I'll  go\n\n <mask> e\u0301 1234<s> ▁x Fox<div>  😀"
    texts = ["a fox " * 6000] * len(tail.encode())
    texts = [text[: 2**15 - shift] + tail for shift, text in enumerate(texts)]
    for number, text in enumerate(texts):
        Path(f"{number:02}.txt").write_bytes(text.encode())
    want = [i for encoding in library.encode_batch_fast(texts) for i in encoding.ids]
    assert tokenize("*.txt", program=RELEASE) == want


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_each_split_behavior(behavior, invert):
    library = save_byte_tokenizer(splits=[pre.Split(Regex(r"[\n.e]|\d+"), behavior, invert)])
    text = awkward_text(9000)
    Path("text.txt").write_bytes(text.encode())
    assert tokenize("text.txt") == file_ids(library, text)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_each_metaspace_option(scheme, split):
    metaspace = pre.Metaspace(prepend_scheme=scheme, split=split)
    library = save_byte_tokenizer(normalizer=norm.NFKC(), splits=[pre.Digits(), metaspace])
    assert_records_match(library, [*SHORT_TEXTS, "a</s>b c", "</s>a", "½ a", "1a  b"])


def test_where_oniguruma_differs_from_pcre2():
    patterns = [r"\d{1,2}+", "se{1}?", "xe{,2}", r"[a[x-z]]+", r"\w$", r"^\S", r"\u00e9|[\W]"]
    for pattern in [*patterns, r"(?>\W{1,3}\s*)\p{P}"]:
        library = save_byte_tokenizer(normalizer=norm.Replace(Regex(pattern), "#"))
        assert_records_match(library, [awkward_text(400)])


UNICODE_COMPONENTS = {
    **{name: {"normalizer": getattr(norm, name)()} for name in ("NFC", "NFKD", "StripAccents")},
    "Lowercase": {"normalizer": norm.Lowercase()},
    "classes": {
        "normalizer": norm.Sequence(
            [
                norm.Replace(Regex(rf"\p{{{name}}}|\s"), chr(number))
                for number, name in enumerate(["Lu", "L", "Mn", "M", "N", "P", "S"])
            ]
        )
    },
    "Han": {
        "normalizer": norm.Sequence(
            [
                norm.Replace(Regex(r"[\p{Lo}\p{Lm}\p{M}&&[^\p{Han}]]"), "a"),
                norm.Replace(Regex(r"\p{Han}"), "b"),
            ]
        )
    },
    "Digits and Punctuation": {"splits": [pre.Digits(True), pre.Punctuation()]},
    "Whitespace": {"splits": [pre.Whitespace()]},
}


@pytest.mark.parametrize("name", UNICODE_COMPONENTS)
def test_characters_of_every_unicode_version(name):
    codes = [*range(0x3400), *range(0xA000, 0xAC80), *range(0xF900, 0x20000), 0x2EBF0, 0x31350]
    texts = [
        "".join(f"가{chr(code)}\u0334" for code in codes[start : start + 99])
        for start in range(0, len(codes), 99)
    ]
    assert_records_match(save_byte_tokenizer(**UNICODE_COMPONENTS[name]), texts, program=RELEASE)


def test_legacy_merges_and_a_wrong_added_token_id():
    saved = json.loads(tokenizer_json("gpt2"))
    model = {"vocab": saved["model"]["vocab"], "merges": map(" ".join, saved["model"]["merges"])}
    wrong_id = {**saved["added_tokens"][0], "content": "fox d", "id": 5000}
    library = save_tokenizer(
        "gpt2",
        model={**model, "merges": list(model["merges"])},
        added_tokens=[*saved["added_tokens"], wrong_id],
    )
    assert_records_match(library, ["a fox didn't", awkward_text(300)])


def test_truncation_and_padding_are_not_applied():
    library = save_tokenizer("gpt2")
    text = awkward_text(50)
    want = file_ids(library, text)
    library.enable_truncation(5)
    library.enable_padding(length=999)
    library.save("words/tokenizer.json")
    Path("text.txt").write_bytes(text.encode())
    assert tokenize("text.txt") == want


@sweep("name", ["tekken", "qwen", "deepseek2", "kimi", "llama2"], quick=["tekken", "llama2"])
def test_huge_words_do_not_take_quadratic_time(name):
    def text(size):
        return "".join(run * size + "1" for run in ["e", "H", " ", "\n ", "\u0301\u0323", "."])

    library = save_tokenizer(name)
    Path("text.txt").write_bytes(text(900).encode())
    assert tokenize("text.txt") == library.encode(text(900)).ids
    Path("text.txt").write_bytes(text(400_000).encode())
    tokenize("text.txt", "--threads=1", program=RELEASE, preexec_fn=rlimit(resource.RLIMIT_CPU, 9))


def rlimit(kind, value):
    return lambda: resource.setrlimit(kind, (value, value))


@sweep("name", ["qwen", "minimax", "kimi", "llama2", "mistral", "gemma"], quick=["qwen"])
def test_one_long_line_needs_little_memory(name):
    library = save_tokenizer(name)
    sentence = " The quick brown fox didn't jump;"
    Path("line.txt").write_text("A" + sentence * 1_000_000)
    arguments = ["line.txt", "--threads=1"]
    ids = tokenize(*arguments, program=RELEASE, preexec_fn=rlimit(resource.RLIMIT_DATA, 24 << 20))
    few, more = (library.encode("A" + sentence * count).ids for count in (8, 16))
    assert len(ids) == len(few) + (len(more) - len(few)) * (1_000_000 - 8) // 8
    assert ids[-20:] == more[-20:]


def test_the_dtype_is_the_smallest_that_fits():
    Path("text.txt").write_text("ab")
    assert tokenize("text.txt", tokenizer="bytes") == [97, 98]
    assert np.load("ids.npy").dtype == np.uint8
    for highest, dtype in [(65535, np.uint16), (65536, np.uint32)]:
        model = {"vocab": {"a": 1, "b": highest}, "merges": []}
        Path("t.json").write_text(json.dumps({"model": model}))
        assert tokenize("text.txt", tokenizer="t.json") == [1, highest]
        assert np.load("ids.npy").dtype == dtype


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {"pre_tokenizer": split}


BPE = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
UNSUPPORTED = {
    "Unigram": {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}},
    "WordPiece": {"model": {"type": "WordPiece", "vocab": {"a": 0}}},
    "dropout": {"model": {**BPE, "dropout": 0.1}},
    "end_of_word_suffix": {"model": {**BPE, "end_of_word_suffix": "</w>"}},
    "novelty": {"pre_tokenizer": {"type": "Whitespace", "novelty": True}},
    "Precompiled": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]}},
    "UnicodeScripts": {"pre_tokenizer": {"type": "UnicodeScripts"}},
    "Novel": {"post_processor": {"type": "Novel"}},
    "general category": split_by(r"\p{Greek}+"),
    "&&": split_by(r"[\p{L}&&a]"),
    "empty string": split_by("a*"),
    "backreference": split_by(r"(a)\1"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_feature_is_rejected_by_name(name):
    Path("t.json").write_text(json.dumps({"model": BPE, **UNSUPPORTED[name]}))
    Path("a.txt").write_text("a")
    saying = ["t.json", name, "ids in a .npy file"]
    refused("tokenize", "--tokenizer=t.json", "a.txt", "-o", "ids.npy", saying=saying)


def test_a_missing_or_invalid_tokenizer_is_rejected():
    Path("a.txt").write_text("a")
    command = ["tokenize", "--tokenizer=words", "a.txt", "-o", "ids.npy"]
    refused(*command, saying=["no tokenizer at words"])
    Path("words").mkdir()
    Path("words/tokenizer.model").write_bytes(b"\n\x0e")
    refused(*command, saying=["tokenizer.model", "no tokenizer.json", ".npy"])
    Path("words/tiktoken.model").write_text("IQ== 0")
    refused(*command, saying=["tiktoken.model", "convert_tiktoken_to_fast"])
    for model, message in [
        ({**BPE, "merges": ["a b"]}, 'merge "a b"'),
        ({**BPE, "vocab": {"a": -1}}, 'id of "a"'),
        ({**BPE, "unk_token": "?"}, "unk_token"),
        ({**BPE, "fuse_unk": "yes"}, "fuse_unk"),
    ]:
        Path("words/tokenizer.json").write_text(json.dumps({"model": model}))
        refused(*command, saying=[message])


def test_a_post_processor_on_the_bytes_tokenizer_is_applied():
    train({"model.config": {**ODD_MODEL, "vocab_size": 256}, "train.steps": 0})
    library = Tokenizer.from_file("out/latest/tokenizer.json")
    library.post_processor = processors.TemplateProcessing("! $A", special_tokens=[("!", 33)])
    library.save("templated.json")
    Path("a.txt").write_text("abc")
    assert tokenize("a.txt", tokenizer="templated.json") == library.encode("abc").ids != [*b"abc"]


@pytest.mark.parametrize(("generation", "want"), [({"eos_token_id": 5}, 5), ({}, 2)])
def test_records_get_the_same_eos_id_as_in_training(generation, want):
    """Mixtral's default eos_token_id is 2."""
    train({"model.config": {**ODD_MODEL, "vocab_size": 256}, "train.steps": 0})
    shutil.copytree("out/latest/", "words")
    Path("words/config.json").write_text(json.dumps(ODD_MODEL))
    Path("words/generation_config.json").write_text(json.dumps(generation))
    assert tokenize(write_records("a.jsonl", [{"text": "ab"}])) == [*b"ab", want]
