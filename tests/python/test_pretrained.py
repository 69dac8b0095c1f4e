"""Evaluates, samples, upcycles and fine-tunes a real model from the Hub, given by its name."""

import json
from pathlib import Path

import pytest
import reference
import torch
from downloads import download
from launch import train_on
from support import RELEASE, ROOT, metrics, moiety, write_records
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhere is Zürich?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def downloaded():
    return download(NAME, "*.json", "*.txt", "model.safetensors")


def moiety_json(*arguments):
    return json.loads(moiety(*arguments, "--json", program=RELEASE).stdout)


def transformers_loss_and_answer(folder):
    """Returns transformers' loss on text.txt, and its greedy answer to the prompt."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    loss = reference.mean_loss(model, tokenizer(Path("text.txt").read_text()).input_ids, 64)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[
        0, prompt.input_ids.shape[1] :
    ]
    return loss, tokenizer.decode(ids, skip_special_tokens=True)


def assert_loss_and_answer(model, loss, answer):
    evaluated = moiety_json("eval", model, "--data", "text.txt", "--seq-len", 64)
    assert evaluated["loss"] == pytest.approx(loss, abs=1e-4)
    assert moiety_json("generate", model, "--prompt", PROMPT, "--max-tokens", 12)["text"] == answer


@pytest.mark.slow
def test_from_the_hub_to_a_fine_tuned_moe(downloaded):
    Path("text.txt").write_text((ROOT / "README.md").read_text()[:500])
    loss, answer = transformers_loss_and_answer(downloaded)
    assert answer.startswith("Zürich is")
    assert_loss_and_answer(NAME, loss, answer)
    moiety_json("convert", NAME, "moe", "--experts", 4, "--top-k", 2)
    assert_loss_and_answer("moe", loss, answer)

    sums = [{"prompt": f"{a} and {a % 7} make", "completion": f" [{a + a % 7}]"} for a in range(40)]
    settings = {
        "model.config": None,
        "model.from": "moe",
        "model.freeze": ["*embed*", "model.layers.?.*", "model.layers.1?.*", "*.2[0-7].*"],
        "data.train": write_records("train.jsonl", sums[8:]),
        "data.valid": write_records("valid.jsonl", sums[:8]),
        "train.steps": None,
        "train.epochs": 1,
        "train.global_batch": 8,
        "train.micro_batch": 4,
        "train.eval_every": 1,
        "optimizer.lr": 3e-4,
    }
    before = moiety_json("eval", "moe", "--data", "valid.jsonl")["loss"]
    train_on(2, settings, program=RELEASE)
    assert before > metrics()[0]["valid_loss"] > metrics()[-1]["valid_loss"]
    assert_loss_and_answer("out", *transformers_loss_and_answer("out/latest"))
    for path in Path().rglob("*.safetensors"):
        path.unlink()
