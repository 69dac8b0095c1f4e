"""Runs the examples in docs/pytorch.md and docs/stacks.md, in order and unmodified."""

import inspect
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import moiety
import moiety.torch as mt
import numpy as np
import pytest
import torch
from foreign import as_xformers, tutel, write_colossal_mixtral, write_ranks
from launch import launch
from plain_stack import encoder
from reference import load_model, save_with_tokenizer
from support import (
    RELEASE,
    ROOT,
    assert_same_tensors,
    results,
    tensors,
    train,
    write_records,
    write_run,
)
from torch_ranks import torchrun


def run_line(line):
    program, *words = shlex.split(line)
    if program == "torchrun":
        assert words[0] == "--nproc-per-node"
        return launch(None, *torchrun(words[1]), *words[2:]).stdout
    assert program == "python"
    return launch(None, sys.executable, *words).stdout


@pytest.mark.slow
def test_the_examples_in_the_pytorch_guide(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", "datasets")
    write_colossal_mixtral("stacked")
    shutil.move("colossal", "checkpoints/epoch-0_step-500")
    save_with_tokenizer("models/mixtral")
    write_records("examples.jsonl", [{"text": "a b a"}] * 16)
    write_run({"train.steps": 5})
    Path("tutel").mkdir()
    theirs = mt.MoE(64, 128, 8, activation="relu", bias=True).state_dict()
    write_ranks(tutel, theirs, 4, "tutel/{rank}-of-{size}.ckpt")

    names, printed = {}, ""
    page = (ROOT / "docs/pytorch.md").read_text()
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page, re.M | re.S):
        if language == "sh":
            printed += "".join(map(run_line, code.splitlines()))
        elif script := re.match(r"# (\w+\.py)\n", code):
            Path(script[1]).write_text(code)
        else:
            exec(code, names)

    losses = dict(re.findall(r"step (\d+): loss (\S+)", printed))
    assert list(losses) == ["20", "40", "60"]
    assert float(losses["60"]) < float(losses["20"]) / 2
    assert not names["model"].lm_head.weight.equal(tensors("models/mixtral")["lm_head.weight"])
    assert names["moe"].experts.down_proj.equal(theirs["experts.down_proj"])
    load_model("models/imported")
    load_model("models/merged")
    adapter = mt.from_pretrained("models/sft").named_parameters()
    assert all(p.any() for name, p in adapter if "experts.lora_B" in name)
    train({"train.steps": 5}, "output.dir=uninterrupted", program=RELEASE)
    assert results() == results("uninterrupted")


def test_the_examples_in_the_stacks_guide():
    np.save("images.npy", np.zeros((4, 28, 28), np.uint8))
    np.save("labels.npy", np.arange(4))
    short = ["data={train: images.npy, valid: null}", "train.steps=1"]
    launch(None, RELEASE, "train", ROOT / "examples/fashion-mnist.yaml", *short)
    Path("encoder.yaml").write_text(json.dumps(encoder()))
    theirs = mt.Stack.from_config(encoder()).state_dict()
    torch.save(as_xformers(theirs), "xformers.pt")
    names = {}
    for code in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/stacks.md").read_text(), re.M | re.S
    ):
        exec(code, names)
    assert (names["y"].shape, names["logits"].shape) == ((8, 16, 64), (5, 10))
    assert_same_tensors(names["stack"].state_dict(), theirs)


def test_the_reference_has_every_public_name_and_argument():
    page = (ROOT / "docs/python-reference.md").read_text()
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", page))))
    for public in (moiety.Trainer, *(getattr(mt, name) for name in mt.__all__)):
        assert {public.__name__, *inspect.signature(public).parameters} <= documented
