"""Tests parallel.pack_weights: packed copies of frozen weights take memory, and change no bit."""

import pytest
import reference
import torch
from launch import train_on
from support import RELEASE, matrix_units, results, train
from sweeps import sweep
from test_plan import advised, find, plan

BF16 = {"model.config": None, "model.from": "start", "train.precision": "bf16", "train.steps": 2}
NOTE = "packed copies of the frozen weights"
# Each has the model's sizes and dtype, and what is trained.
CASES = {
    "LoRA": ({"dtype": torch.bfloat16}, {"lora.rank": 2}),
    "deeper than a block": ({"dtype": torch.float16, "intermediate_size": 1100}, {"lora.rank": 2}),
    "tied and stacked": ({"family": "granitemoe", "tie_word_embeddings": True}, {"lora.rank": 2}),
    "with biases": ({"family": "gpt_oss", "dtype": torch.bfloat16}, {"lora.rank": 2}),
    "some parts frozen": (
        {},
        {"model.freeze": ["*.experts.1.*", "*.2.w1.*", "*q_proj*", "*head*"]},
    ),
}


@pytest.mark.parametrize("unit", matrix_units())
@sweep("case", CASES, quick=["deeper than a block"])
def test_packing_once_changes_no_bit(case, unit):
    model, trained = CASES[case]
    reference.save_model(**model)
    settings, env = BF16 | trained, {"MOIETY_MATRIX_UNIT": unit}
    train(settings, "output.dir=alone", "parallel.pack_weights=never", program=RELEASE, env=env)
    train(settings, "parallel.pack_weights=always", "train.stop_at=1", env=env)
    train_on(
        2, settings, "parallel={ep: 2, zero: 3, pack_weights: always}", program=RELEASE, env=env
    )
    assert results() == results("alone")


@pytest.mark.parametrize("unit", matrix_units())
def test_the_default_packs_only_for_a_matrix_unit_and_says_so(unit):
    reference.save_model()
    settings, env = BF16 | {"lora.rank": 2}, {"MOIETY_MATRIX_UNIT": unit}
    assert (NOTE in train(settings, program=RELEASE, env=env).stderr) == (unit != "none")
    for number, change in enumerate(["parallel.pack_weights=never", "train.precision=fp32"]):
        done = train(settings, change, f"output.dir=other{number}", program=RELEASE, env=env)
        assert NOTE not in done.stderr


def test_plan_counts_the_copies_that_are_always_made():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    settings = {"model.config": {"model_type": "mixtral", **sizes}, "lora.rank": 2}
    settings["train.precision"] = "bf16"

    def added(zero, *overrides):
        always, never = (
            plan(settings, "--ranks=2", f"parallel.pack_weights={value}", *overrides)["layouts"]
            for value in ("always", "never")
        )
        layout = {"ep": 1, "pp": 1, "zero": zero, "recompute": False}
        return find(always, **layout)["weights"] - find(never, **layout)["weights"]

    dense, experts = 4 * 64 * 64 + 128 * 64, 4 * 3 * 64 * 96
    assert added(1) == 4 * (dense + experts)
    assert added(1, "model.quantize=nf4") == 4 * dense
    assert added(3) == added(1, "train.precision=fp32") == 0


def test_a_run_that_does_not_fit_is_first_told_to_drop_the_copies():
    reference.save_model(hidden_size=256, intermediate_size=1024)
    settings = BF16 | {"lora.rank": 2, "parallel.pack_weights": "always"}
    least = min(layout["memory"] for layout in plan(settings, "--tflops=1")["layouts"])
    advice = plan(settings, "--tflops=1", f"--memory={0.9 * least}")["advice"]
    assert advised(advice) == [["parallel.pack_weights=never"]]
