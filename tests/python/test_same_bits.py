"""Tests that the thread count and the instruction set change no bit of the result."""

import random

import numpy as np
import pytest
from support import ODD_MODEL, RELEASE, instruction_sets, random_ids, results, train
from sweeps import sweep


def draw_run(seed):
    draw = random.Random(seed)
    kv_heads, experts = draw.randint(1, 2), draw.randint(1, 9)
    model = {
        **ODD_MODEL,
        "vocab_size": draw.randint(256, 700),
        "hidden_size": draw.randint(5, 150),
        "intermediate_size": draw.randint(1, 150),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw.randint(1, 3),
        "head_dim": 2 * draw.randint(1, 20),
        "sliding_window": draw.choice([None, draw.randint(1, 100)]),
        "num_local_experts": experts,
        "num_experts_per_tok": draw.randint(1, min(experts, 3)),
        "tie_word_embeddings": draw.random() < 0.5,
    }
    return {
        "model.config": model,
        "data.seq_len": draw.randint(1, 200),
        "data.valid": "valid.npy",
        "train.micro_batch": draw.randint(1, 4),
        "train.seed": seed,
        "router.balance": draw.choice(["layer", "pooled", "none"]),
        "optimizer.name": "muon" if seed == 3 else "adamw",
    }


@sweep("seed", range(4), quick=[2])
def test_every_thread_count_and_instruction_set_saves_the_same_files(seed):
    np.save("valid.npy", random_ids(300))
    settings = draw_run(seed)
    train(settings)
    for isa in instruction_sets():
        for threads in (1, 2, 3):
            folder = f"{isa}-{threads}"
            overrides = [f"parallel.threads={threads}", f"output.dir={folder}"]
            train(settings, *overrides, program=RELEASE, env={"MOIETY_ISA": isa})
            assert results(folder) == results(), folder


@pytest.mark.parametrize("override", ["train.seed=1", "train.micro_batch=3", "data.shuffle=false"])
def test_the_seed_the_micro_batch_and_shuffling_do_change_the_bits(override):
    train()
    train({}, override, "output.dir=other")
    assert results("other")[0]["model.safetensors"] != results()[0]["model.safetensors"]
