"""Tests that the bits are those of one process when every token goes to one rank's experts.

That rank gets `ep` times its share of the rows. They overflow the routing buffer, so it works them
off in several chunks, and recomputes in backward the activations that it had no room for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from launch import MPIS, launch, train_on
from plain_stack import EXPERTS, encoder, with_dropout
from safetensors.torch import save_file
from support import (
    FAMILIES,
    RELEASE,
    SANITIZED,
    metrics,
    random_ids,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from torch_ranks import torchrun

WIDTH, TOKENS = 66, 1000  # A micro-batch's rows for one expert are just over 256 KiB in fp32.
EXPERTS_PER_RANK = 4


def start_from_edited_weights(settings, edit):
    """Saves the run's initial weights after `edit(name, tensor)`, and returns a run from them."""
    train({**settings, "train.steps": 0, "output.dir": "initial"}, program=RELEASE)
    weights = tensors("initial/latest")
    for name, tensor in weights.items():
        edit(name, tensor)
    Path("start").mkdir()
    shutil.copy("initial/latest/config.json", "start")
    save_file(weights, "start/model.safetensors")
    return {**settings, "model.config": None, "model.stack": None, "model.from": "start"}


def language_model(family, ep, top_k, busy):
    """gpt-oss has a bias in its router, and MiniMax a selection bias."""

    def edit(name, tensor):
        if name.endswith(("router.bias", "e_score_correction_bias")):
            tensor[busy] = 10

    np.save("ids.npy", random_ids(20000))
    sizes = {"hidden_size": WIDTH, "num_local_experts": ep * EXPERTS_PER_RANK}
    model = {**FAMILIES[family], **sizes, "num_experts_per_tok": top_k}
    settings = {"model.config": model, "data.seq_len": 25, "train.micro_batch": TOKENS // 25}
    return start_from_edited_weights({**settings, "train.global_batch": 200}, edit)


def classifier(ep, top_k, busy):
    """Only a classifier has dropout inside its experts. The norm before the router makes the first
    feature a constant, so the router's first column is a bias."""

    def edit(name, tensor):
        if name.endswith(("mlp_norm.weight", "mlp_norm.bias")):
            tensor[0] = float(name.endswith("bias"))
        if name.endswith("mlp.gate.weight"):
            tensor[busy, 0] = 10

    np.save("images.npy", random_ids(200 * 100).astype(np.uint8).reshape(200, 10, 10))
    np.save("labels.npy", np.arange(200) % 7)
    experts = {**EXPERTS, "number_of_experts": ep * EXPERTS_PER_RANK, "gate": f"top_{top_k}"}
    patches = {"in_channels": 1, "kernel_size": 2, "stride": 2}
    stack = with_dropout(encoder(dim=WIDTH, feed=experts, patch_embedding_config=patches))
    settings = {"model.config": None, "model.stack": [stack], "data.train": "images.npy"}
    settings |= {"data.seq_len": None, "train.micro_batch": TOKENS // 25}
    return start_from_edited_weights({**settings, "train.global_batch": 200}, edit)


BF16, LORA = {"train.precision": "bf16"}, {"lora.rank": 3}
# Each case has the model, top-k, the rank whose experts are chosen, the layout and more settings.
# With ep <= top-k the tokens are all-gathered, and otherwise each row is sent to its expert.
CASES = {
    "rows": ("gpt_oss", 2, 0, {"ep": 4}, {}),
    "gathered": ("minimax_m2", 4, 3, {"ep": 4, "zero": 3}, {}),
    "rows with dropout": (None, 2, 2, {"ep": 3, "zero": 2}, {}),
    "gathered with dropout": (None, 3, 1, {"ep": 3, "recompute": True}, BF16),
    "rows with LoRA": ("minimax_m2", 3, 1, {"ep": 4, "recompute": True}, LORA | BF16),
    "gathered with LoRA": ("gpt_oss", 4, 0, {"ep": 3, "zero": 0}, LORA),
    "rows in a pipeline": ("gpt_oss", 2, 2, {"ep": 3, "pp": 2}, {"train.global_batch": 330}),
    "gathered in a pipeline": ("minimax_m2", 4, 1, {"ep": 3, "pp": 2, "zero": 3}, BF16),
}


def train_alone(case):
    """Returns the settings, the number of ranks and the layout's override."""
    family, top_k, rank, layout, changes = CASES[case]
    busy = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)
    shape = layout["ep"], top_k, busy
    settings = language_model(family, *shape) if family else classifier(*shape)
    settings |= {"train.steps": 2, **changes}
    train(settings, "output.dir=alone", program=RELEASE)
    loads = np.array([line["expert_load"] for line in metrics("alone")])
    assert loads[..., busy].sum() == loads.sum() > 0
    return settings, layout["ep"] * layout.get("pp", 1), f"parallel={json.dumps(layout)}"


@sweep("case", CASES, quick=["rows", "gathered"])
def test_all_tokens_on_one_ranks_experts(case):
    """Each way of dispatching runs under both MPIs."""
    settings, ranks, layout = train_alone(case)
    mpi = MPIS[(list(CASES).index(case) + 1) // 2 % 2]
    program = SANITIZED if case == "rows with dropout" else RELEASE
    train_on(ranks, settings, layout, mpi=mpi, program=program)
    assert results() == results("alone")


@pytest.mark.slow
def test_all_tokens_on_one_ranks_experts_under_torchrun():
    settings, ranks, layout = train_alone("rows with dropout")
    launch(None, *torchrun(ranks), "-m", "moiety", "train", write_run(settings), layout)
    assert results() == results("alone")
