"""Tests data.document_mask against transformers on the same documents apart."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from chat_cases import source_of, tokenizer_of
from compare import close
from support import metrics, moiety, preview, random_ids, refused, train, write_records, write_run
from sweeps import sweep
from test_scenarios import RUN, SGD, gradients

EOS = 255
MASKED = {"data.document_mask": True}


def documents(lengths):
    return [[*random_ids(n - 1, EOS, seed=i).tolist(), EOS] for i, n in enumerate(lengths)]


def loss_and_gradients_apart(pieces):
    model = reference.load_model("start")
    pieces = [torch.tensor(piece) for piece in pieces if len(piece) > 1]
    total = sum(
        F.cross_entropy(model(input_ids=ids[None, :-1]).logits[0], ids[1:], reduction="sum")
        for ids in pieces
    )
    targets = sum(len(ids) - 1 for ids in pieces)
    (total / targets).backward()
    return total.item() / targets, targets, reference.gradients_of(model)


@sweep(
    "family",
    ["mixtral", "mistral", "qwen3_moe", "granitemoe", "deepseek_v3", "qwen3_next"],
    quick=["mixtral", "mistral", "qwen3_next"],
)
@sweep("length", [50, 400], quick=[50])
def test_packed_documents_give_the_loss_and_gradients_of_the_documents_apart(family, length):
    """A document that crosses the end of a sequence is two documents that share a token."""
    reference.save_model(family=family, eos_token_id=EOS)
    lengths = [20, 1, 1, 2, 26, 1, 130, 70, 3, 16]
    ids = np.concatenate(documents(lengths))
    np.save("ids.npy", ids)
    starts = np.cumsum([0, *lengths])
    pieces = []
    for first in range(0, len(ids) - 1, length):
        end = min(first + length + 1, len(ids))
        cuts = [first, *starts[(starts > first) & (starts < end)], end]
        pieces += [ids[a:b] for a, b in pairwise(cuts)]
    loss, targets, want = loss_and_gradients_apart(pieces)

    settings = {**RUN, **SGD, **MASKED, "data.seq_len": length, "router.balance": "none"}
    train({**settings, "train.steps": None, "train.epochs": 1, "train.micro_batch": 4})
    (line,) = metrics()
    assert (line["targets"], line["loss"]) == (targets, pytest.approx(loss, abs=1e-5))
    close(gradients(), want, 1e-4)
    done = moiety(
        "eval", "start", "--data", "ids.npy", "--seq-len", length, "--document-mask", "--json"
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(loss, abs=1e-5)


def first_tokens(settings, *overrides):
    """Returns the positions in the stream that are not targets."""
    (whole,) = preview({**MASKED, "data.seq_len": 5000, **settings}, *overrides)
    return [at for at, trained in enumerate(whole["trained"]) if not trained]


def test_a_record_is_one_document_whatever_it_holds():
    write_records("texts.jsonl", [{"text": "a\nb"}, {"text": ""}, {"text": "c"}])
    assert first_tokens({"data.train": "texts.jsonl"}) == [0, 4, 5]
    write_records(
        "ids.jsonl", [{"input_ids": [1, EOS, 2]}, {"input_ids": []}, {"input_ids": [3, 4]}]
    )
    assert first_tokens({"data.train": "ids.jsonl"}, f"model.config.eos_token_id={EOS}") == [0, 3]


def test_documents_of_one_token_are_refused():
    run = write_run({**MASKED, "data.train": write_records("empty.jsonl", [{"text": ""}] * 50)})
    refused("train", run, saying=["empty.jsonl has nothing to predict"])


def test_text_files_and_special_tokens_delimit_documents():
    tokenizer_of(source_of("qwen3")).save_pretrained("words")
    Path("a.txt").write_text("ab</s>c<s>d</s><s>e")
    Path("b.txt").write_text("fg")
    settings = {"data.train": "*.txt", "data.tokenizer": "words"}
    assert first_tokens(settings, "model.config.vocab_size=300") == [0, 3, 4, 7, 9]


def test_a_document_continues_in_the_next_shard():
    ids = np.concatenate(documents([5, 7, 4]))
    for name, piece in zip("abc", np.split(ids, [5, 8]), strict=True):
        np.save(f"{name}.npy", piece)
    run = write_run({**MASKED, "data.train": "[abc].npy"})
    refused("train", run, saying=["a.npy", "eos_token_id"])
    assert first_tokens({"data.train": "[abc].npy"}, f"model.config.eos_token_id={EOS}") == [
        0,
        5,
        12,
    ]


def test_a_step_without_targets_and_eval_as_in_training():
    np.save("ids.npy", np.r_[[EOS] * 100, random_ids(300, 20) + EOS - 19])
    settings = {**MASKED, "data.shuffle": False, "data.valid": "ids.npy"}
    train(settings, f"model.config.eos_token_id={EOS}")
    assert metrics()[0]["targets"] == 0
    assert not any("skipped" in line for line in metrics())
    result = json.loads(moiety("eval", "out", "--data", "ids.npy", "--json").stdout)
    assert result["loss"] == pytest.approx(metrics()[-1]["valid_loss"], rel=1e-8)
    changed = [f"model.config.eos_token_id={EOS}", "data.document_mask=false"]
    refused("train", "run.yaml", *changed, saying=["data.document_mask was true"])
