"""Tests `moiety eval` and `moiety generate`."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from support import RELEASE, metrics, moiety, random_ids, refused, train
from sweeps import sweep

BYTES = "--tokenizer=bytes"


def evaluate(*arguments):
    return json.loads(moiety("eval", *arguments, "--json").stdout)


def generate(*arguments, **options):
    return json.loads(moiety("generate", "start", *arguments, BYTES, "--json", **options).stdout)


@sweep("length", [1, 37, 500, 9999], quick=[1, 37, 500])
def test_eval_covers_the_whole_file(length):
    model = reference.load_model(reference.save_model())
    ids = random_ids(60 if length == 1 else 2501)
    Path("text.txt").write_bytes(ids.astype(np.uint8).tobytes())
    result = evaluate("start", "--data", "text.txt", "--seq-len", length, BYTES)
    assert result["loss"] == pytest.approx(reference.mean_loss(model, ids, length), abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["tokens"] == len(ids) - 1


def test_eval_reproduces_a_runs_validation_loss():
    train({"data.valid": "ids.npy"})
    assert evaluate("out", "--data=ids.npy")["loss"] == metrics()[-1]["valid_loss"]
    assert moiety("eval", "out/latest", "--data", "ids.npy").stdout.startswith("loss 5.")


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 9, "tie_word_embeddings": True}])
@pytest.mark.parametrize("prompt", ["é", "a long prompt, " * 20])
def test_greedy_generation_matches_transformers(changes, prompt):
    model = reference.load_model(reference.save_model(eos_token_id=None, **changes))
    ids = torch.tensor([list(prompt.encode())])
    want = model.generate(ids, max_new_tokens=80, do_sample=False)[0, ids.shape[1] :].tolist()
    got = generate("--prompt", prompt, "--max-tokens", 80)
    assert got["ids"] == want

    raw = b"".join(bytes([i]) if i < 256 else "\ufffd".encode() for i in want)
    assert got["text"] == raw.decode(errors="replace")
    streamed = moiety("generate", "start", "--prompt", prompt, "--max-tokens=80", BYTES, text=False)
    assert streamed.stdout == prompt.encode() + raw + b"\n"


def test_generation_stops_at_an_eos_token():
    reference.save_model(eos_token_id=None)
    without_eos = generate("--prompt", "a", "--max-tokens", 9)["ids"]
    reference.save_model(eos_token_id=[258, without_eos[5]])
    assert generate("--prompt", "a")["ids"] == without_eos[: without_eos.index(without_eos[5])]


def test_sampling_is_determined_by_the_seed():
    reference.save_model(eos_token_id=None)
    arguments = ["--prompt", "a", "--max-tokens", 30, "--temperature", 1]
    assert generate(*arguments, "--threads", 1) == generate(*arguments, "--seed", 0)
    assert generate(*arguments, "--seed", 1) != generate(*arguments, "--seed", 0)
    assert generate(*arguments, "--top-k", 1) == generate(*arguments[:4])


SAMPLERS = [
    (["--temperature", 1], [0.1, 0.5, 0.15, 0.25]),
    (["--temperature", 0.5], [0.01, 0.25, 0.0225, 0.0625]),
    (["--top-k", 3], [0, 0.5, 0.15, 0.25]),
    (["--min-p", 0.25], [0, 0.5, 0.15, 0.25]),
    (["--top-k", 3, "--top-p", 0.8], [0, 0.5, 0, 0.25]),
    (["--top-p", 0.7], [0, 0.5, 0, 0.25]),
]


@sweep(("arguments", "want"), SAMPLERS, quick=SAMPLERS[-1:])
def test_samples_have_the_right_distribution(arguments, want):
    """The weights are set so that the model predicts the same four probabilities after any text."""
    model = reference.load_model(reference.save_model(vocab_size=4, eos_token_id=None))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.model.norm.weight.fill_(1)
        model.lm_head.weight[:, 0] = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    model.save_pretrained("start")
    draws = 3000
    ids = generate("--prompt", "\x01", "--max-tokens", draws, *arguments, program=RELEASE)["ids"]
    for token, weight in enumerate(want):
        p = weight / sum(want)
        assert abs(Counter(ids)[token] - draws * p) <= 4 * (draws * p * (1 - p)) ** 0.5


def test_bad_input_is_explained():
    reference.save_model(vocab_size=100)
    Path("one.txt").write_text("A")
    refused("eval", "start", "--data", "one.txt", BYTES, saying=["one.txt", "too little"])
    refused("eval", "start", "--data", "absent.txt", saying=["absent.txt"])
    refused("eval", "start/config.json", "--data", "one.txt", saying=["not a folder"])
    refused("generate", "start", "--prompt", "", BYTES, saying=["empty"])
    refused("generate", "start", "--prompt", "Az", BYTES, saying=["prompt", "id 122"])
