"""Compares the text that `moiety generate` prints with transformers and the tokenizers library."""

import json
from pathlib import Path

import pytest
import reference
import torch
from support import moiety, refused
from texts import save_tokenizer, tokenize
from transformers import AutoTokenizer


def save_tokenizer_and_model(name, **changes):
    """The model has a few more ids than the tokenizer, as real models do."""
    library = save_tokenizer(name, "start", **changes)
    reference.save_model(vocab_size=library.get_vocab_size() + 9, eos_token_id=None)
    return library


def generate(prompt, *arguments):
    process = moiety("generate", "start", "--prompt", prompt, *arguments, "--threads=1", "--json")
    return json.loads(process.stdout)


def test_tokens_that_only_the_config_lists_are_added_as_in_transformers():
    count = save_tokenizer("llama3").get_vocab_size()
    added_tokens = {
        count + 1: {"content": "</think>", "lstrip": True, "special": True},
        count: {"content": "<think>", "special": False},
    }
    config = {"tokenizer_class": "TokenizersBackend", "added_tokens_decoder": added_tokens}
    Path("words/tokenizer_config.json").write_text(json.dumps(config))
    text = "a<think>b  </think></s>"
    Path("a.txt").write_text(text)
    ids = tokenize("a.txt")
    assert ids == AutoTokenizer.from_pretrained("words")(text).input_ids
    assert ids.index(count) < ids.index(count + 1)


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_greedy_text_matches_transformers(name):
    save_tokenizer_and_model(name)
    config = {"tokenizer_class": "TokenizersBackend", "add_bos_token": False, "bos_token": "<s>"}
    config["model_max_length"] = int(1e30)  # transformers writes this to mean no limit.
    Path("start/tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, prompt = AutoTokenizer.from_pretrained("start"), "Où est 😀 the fox"
    ids = tokenizer(prompt).input_ids
    model = reference.load_model("start")
    all_ids = model.generate(torch.tensor([ids]), max_new_tokens=60, do_sample=False)[0].tolist()
    got = generate(prompt, "--max-tokens", 60)
    assert got["ids"] == all_ids[len(ids) :]
    assert prompt + got["text"] == tokenizer.decode(all_ids[1:])
    streamed = moiety("generate", "start", "--prompt", prompt, "--max-tokens=60", text=False)
    assert streamed.stdout.decode() == prompt + got["text"] + "\n"


@pytest.mark.parametrize("name", ["gpt2", "llama2", "metaspace", "words"])
def test_any_ids_decode_as_in_the_tokenizers_library(name):
    library = save_tokenizer_and_model(name)
    got = generate("the fox", "--max-tokens", 600, "--temperature", 99)
    ids = library.encode("the fox", add_special_tokens=False).ids + got["ids"]
    assert "the fox" + got["text"] == library.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_generation_that_stops_inside_a_utf8_character(name):
    library = save_tokenizer_and_model(name)
    sampling = ["--temperature", 99, "--max-tokens"]
    ids = generate("a", *sampling, 99)["ids"]
    length = next(n for n in range(1, 99) if library.decode(ids[:n]).endswith("\ufffd"))
    stopped_by_max_tokens = generate("a", *sampling, length)
    assert stopped_by_max_tokens["ids"] == ids[:length]
    assert stopped_by_max_tokens["text"].endswith("\ufffd")
    Path("start/generation_config.json").write_text(json.dumps({"eos_token_id": ids[length]}))
    assert generate("a", *sampling, 99) == stopped_by_max_tokens


def test_an_unsupported_decoder_and_an_invalid_prompt_are_rejected():
    save_tokenizer_and_model("gpt2", decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    refused("generate", "start", "--prompt", "a", saying=["WordPiece", "with transformers"])
    refused("generate", "start", "--prompt", "caf\udce9", saying=["UTF-8"])
