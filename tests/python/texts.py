"""Makes text that is hard to tokenize, and small tokenizers with well-known models' pipelines."""

import json
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import moiety
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

SENTENCES = """The quick brown fox didn't jump; it's HERE, they'll say. I'M sure we'Ve 1234567 more
Où est le cafe\u0301 déjà vu, Straße İstanbul ǅungla Ångström ﬁnal x\u0323\u0307y\u0307\u0323 ½ x²
Съешь ещё этих мягких булок. ΟΔΟΣ και λόγος. مرحبا بالعالم ١٢٣ שלום עולם
東京は日本の首都です。 カタカナ、漢字。 你好世界 안녕하세요 \u1112\u1161\u11ab
สวัสดีครับ नमस्ते दुनिया १२३
😀 👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f \U0001fae9 \U00011f04\U00010d50 \U0002ebf0 \ua7cb ▁ ▁▁x
def f(x): return x**2+0x1F # {"a":[1,2.5e-3]} a/b//c <div> </s> <s> snake_case camelCaseHTTP
<|endoftext|> <|im_start|>user <mask> <0x0A> |||EMAIL||| ... --- $9.99 50% \x00 \x1b[0m \ufffd"""
WORDS = SENTENCES.split()
GAPS = [*" " * 30, *["\n", "\n\n", "", "\t", "  ", " \n ", "\r\n", "\r", " " * 7, "\n" + " " * 31]]
GAPS += [*"\xa0\u3000\u2028\x85\x0b\x0c\x1f\u180e\u200b\ufeff"]


def awkward_text(words, seed=0):
    """Returns random words and whitespace, after a first line of one letter."""
    rng = random.Random(seed)
    return "A\n" + "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(words))


CONTRACTIONS_AND_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS_AND_SPACE = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|" + WHITE_SPACE
WORD_PREFIX, UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"{WORD_PREFIX}{UPPER}*{LOWER}+|{WORD_PREFIX}{UPPER}+{LOWER}*|"
TEKKEN += r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + WHITE_SPACE
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = rf"{WORD_PREFIX}{UPPER}*{LOWER}+{CONTRACTION}|{WORD_PREFIX}{UPPER}+{LOWER}*{CONTRACTION}|"
O200K += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + WHITE_SPACE
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")
QWEN_3_5 = CONTRACTIONS_AND_LETTERS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
QWEN_3_5 += r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + WHITE_SPACE
DEEPSEEK_3 = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ\u30a0-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + WHITE_SPACE,
]
DEEPSEEK_2 = [
    "[\r\n]",
    "\\s?[A-Za-zµÀ-ÖØ-öø-ƺ\u0391-ΡΣ-ϵϷ-ҁ\U00010400-\U0001044f]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-。]+",
    r"\s+$",
    "[一-龥ࠀ-一가-\ud7ff]+",
]


def byte_level(*steps, regex=False, prefix=False):
    splits = [pre.Split(Regex(s), "isolated") if isinstance(s, str) else s for s in steps]
    return {
        "pre_tokenizer": pre.Sequence([*splits, pre.ByteLevel(prefix, use_regex=regex)]),
        "decoder": decoders.ByteLevel(),
    }


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])


SENTENCEPIECE = {
    "byte_fallback": True,
    "fuse_unk": True,
    "unk_token": "<unk>",
    "post_processor": template("<s> $A"),
    "decoder": decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    ),
}
LLAMA_3 = byte_level(CONTRACTIONS_AND_LETTERS + r"\p{N}{1,3}" + SYMBOLS_AND_SPACE)
PIPELINES = {
    "gpt2": {**byte_level(regex=True), "post_processor": processors.ByteLevel()},
    "roberta": {
        **byte_level(regex=True, prefix=True),
        "post_processor": processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        "added": [AddedToken("<mask>", lstrip=True)],
    },
    "smollm2 and granite": byte_level(pre.Digits(individual_digits=True), regex=True),
    "olmoe": {
        **byte_level(regex=True),
        "normalizer": norm.NFC(),
        "added": [AddedToken(" " * count, normalized=True) for count in range(24, 1, -1)],
    },
    "llama3": {
        **LLAMA_3,
        "ignore_merges": True,
        "post_processor": processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
    },
    "glm4": {**LLAMA_3, "ignore_merges": True, "post_processor": template("</s> <s> $A")},
    "qwen": {
        **byte_level(CONTRACTIONS_AND_LETTERS + r"\p{N}" + SYMBOLS_AND_SPACE),
        "normalizer": norm.NFC(),
    },
    "tekken": {**byte_level(TEKKEN), "ignore_merges": True},
    "qwen3_5": {**byte_level(QWEN_3_5), "normalizer": norm.NFC()},
    "gpt_oss": {**byte_level(O200K), "ignore_merges": True},
    "minimax": {
        **byte_level(pre.Split(Regex(O200K), "removed", invert=True)),
        "normalizer": norm.NFC(),
    },
    "kimi": {**byte_level(KIMI), "ignore_merges": True},
    "deepseek2": byte_level(*DEEPSEEK_2, pre.Digits(individual_digits=True)),
    "deepseek3": {**byte_level(*DEEPSEEK_3), "normalizer": norm.Sequence([])},
    "llama2": {
        **SENTENCEPIECE,
        "normalizer": norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]),
        "added": [AddedToken("<mask>", normalized=True)],
    },
    "mistral": {
        **SENTENCEPIECE,
        "pre_tokenizer": pre.Metaspace(prepend_scheme="first", split=False),
    },
    "gemma": {
        **SENTENCEPIECE,
        "normalizer": norm.Replace(" ", "▁"),
        "pre_tokenizer": pre.Split(" ", "merged_with_previous"),
        "decoder": decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        ),
    },
    "metaspace": {
        "unk_token": "<unk>",
        "normalizer": norm.Sequence([norm.NFKC(), norm.Replace(Regex(" {2,}"), " ")]),
        "pre_tokenizer": pre.Metaspace(),
        "decoder": decoders.Metaspace(),
        "post_processor": template("$A </s>"),
    },
    "words": {
        "unk_token": "<unk>",
        "fuse_unk": True,
        "normalizer": norm.Sequence(
            [norm.NFD(), norm.Lowercase(), norm.StripAccents(), norm.Strip()]
        ),
        "pre_tokenizer": pre.Sequence([pre.Whitespace(), pre.Digits(), pre.Punctuation()]),
        "added": [AddedToken("Fox", single_word=True), AddedToken("<div>", rstrip=True)],
    },
}


def train_tokenizer(components):
    """Trains a BPE tokenizer and returns its tokenizer.json.

    Without a pre-tokenizer, merges span words. Some characters are removed from the training text,
    so that the unk_token and the byte fallback get used.
    """
    options = {
        k: components[k] for k in ("unk_token", "fuse_unk", "ignore_merges") if k in components
    }
    tokenizer = Tokenizer(models.BPE(**options))
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if name in components:
            setattr(tokenizer, name, components[name])
    is_byte_level = isinstance(components.get("decoder"), decoders.ByteLevel)
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>", "<|im_start|>"],
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else [],
        show_progress=False,
    )
    corpus = awkward_text(3000, seed=99).replace("😀", "").replace("東", "").replace("<0x", "")
    tokenizer.train_from_iterator(corpus.split("\x0c"), trainer)
    saved = json.loads(tokenizer.to_str())
    if components.get("byte_fallback"):
        vocab = saved["model"]["vocab"]
        vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
        saved["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens(components.get("added", []))
    return tokenizer.to_str()


@cache
def tokenizer_json(name):
    """Returns the tokenizer.json of a pipeline in PIPELINES, or of a model on the Hub."""
    if name in PIPELINES:
        return train_tokenizer(PIPELINES[name])
    last_error = None
    for cached in (True, False):
        try:
            path = hf_hub_download(name, "tokenizer.json", local_files_only=cached)
            return Path(path).read_text()
        except OSError as error:
            last_error = error
    return pytest.skip(f"{name} cannot be downloaded: {last_error}")


def save_tokenizer(name, folder="words", **changes):
    """Saves tokenizer.json with `changes` to its keys, and returns it as a tokenizers.Tokenizer."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(
        json.dumps({**json.loads(tokenizer_json(name)), **changes})
    )
    return Tokenizer.from_file(f"{folder}/tokenizer.json")


def tokenize(*arguments, tokenizer="words", **options):
    """Runs `moiety tokenize` and returns the ids as a list."""
    moiety("tokenize", "--tokenizer", tokenizer, *arguments, "-o", "ids.npy", **options)
    return np.load("ids.npy").tolist()
