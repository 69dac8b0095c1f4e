"""Computes the digests of the operations and of small runs, which pin every bit of the arithmetic.

tests/digests/N.json holds the digests of numerics version N. Running this file adds the digests
that the build's version lacks, and never changes a stored digest:

    PYTHONPATH=build/python scripts/python.sh tests/python/digest_cases.py
"""

import hashlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from plain_stack import EXPERTS, encoder, with_dropout
from support import (
    BUILD,
    FAMILIES,
    RELEASE,
    ROOT,
    metrics,
    record,
    tensors,
    train,
    write_records,
)

MATRIX_UNITS = ["amx", "avx512_bf16", "none"]
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
PATCHES = {
    "patch_embedding_config": {"in_channels": 2, "kernel_size": 4, "stride": 3, "padding": 1}
}
POSITIONS = {"name": "learnable", "seq_len": 12, "add_class_token": True}
IMAGES = {
    "model.config": None,
    "data.train": "images.npy",
    "data.valid": "images.npy",
    "data.seq_len": None,
}

# Together, these runs use every family, router option, optimizer, schedule and kind of data.
RUNS = {family: {} for family in FAMILIES} | {
    "mixtral": {"optimizer.warmup": 2, "optimizer.ema": 0.5},
    "mixtral with float sums": {"train.exact": False, "router.balance": "none"},
    "qwen2_moe": {
        "router.balance": "first_choice",
        "router.capacity_factor": 0.8,
        "router.z_weight": 0.01,
        "optimizer.schedule": "linear",
        "optimizer.min_lr": 0.001,
    },
    "qwen3_moe": {
        "router.balance": "pooled",
        "router.noise": 1,
        "router.jitter": 0.1,
        "optimizer.name": "sgd",
        "optimizer.momentum": 0.9,
        "optimizer.clip": 0.1,
    },
    "olmoe": {
        "router.capacity_factor": 1,
        "router.drop_order": "priority",
        "optimizer.schedule": "wsd",
        "optimizer.clip": 0,
        "train.steps": 11,
    },
    "granitemoe": {
        "data.train": ["ids.npy", "examples.jsonl"],
        "train.steps": None,
        "train.epochs": 1,
        "model.freeze": ["*.layers.0.*"],
    },
    "glm4_moe": {"router.balance": "bias", "optimizer.schedule": "constant"},
    "deepseek_v3": {"router.balance": "bias"},
    "llama": {
        "model.config": {**FAMILIES["llama"], "rope_scaling": LLAMA3_ROPE, "mlp_bias": True},
        "optimizer.name": "sgd",
        "data.shuffle": False,
    },
    "mistral": {
        "model.config": {
            **FAMILIES["mistral"],
            "rope_scaling": LINEAR_ROPE,
            "attention_dropout": 0.2,
        },
    },
    "qwen3_next with muon": {"optimizer.name": "muon", "optimizer.ema": 0.5},
    "classifier": {
        **IMAGES,
        "model.stack": [
            with_dropout(
                encoder("pre", **PATCHES, position_encoding_config=POSITIONS, feed=EXPERTS)
            ),
            encoder("post", layers=1, heads={"use_rotary_embeddings": True}),
        ],
    },
    "classifier that is reversible": {
        **IMAGES,
        "model.stack": [
            encoder(
                "post",
                **PATCHES,
                position_encoding_config={"name": "sine"},
                reversible=True,
                feed=EXPERTS,
            )
        ],
    },
}

LOGGED = ["loss", "balance_loss", "z_loss", "grad_norm", "lr", "expert_load", "dropped", "accuracy"]
TENSOR_FILES = ["model", "ema/model"] + [
    f"optimizer/{name}" for name in ("exp_avg", "exp_avg_sq", "momentum_buffer")
]


def fixed_bytes(name, count):
    """NumPy does not promise that its generators give the same numbers in every version."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)


def write_data():
    np.save("ids.npy", fixed_bytes("train", 400))
    np.save("valid.npy", fixed_bytes("valid", 90))
    np.save("images.npy", fixed_bytes("pixels", 11 * 2 * 9 * 13).reshape(11, 2, 9, 13))
    np.save("labels.npy", np.arange(11) % 7)
    examples = [{"prompt": "ab"[:n] * n, "completion": "wxyz"[n % 3 :] * n} for n in range(1, 8)]
    write_records("examples.jsonl", examples)


def run_digest(name):
    """Trains in the working directory. Hashes values, not files, so the file format may change."""
    write_data()
    family = FAMILIES.get(name.split()[0])
    train({"model.config": family, "data.valid": "valid.npy", **RUNS[name]}, program=RELEASE)
    log = metrics()
    logged = [[line.get(key) for key in LOGGED] for line in log]
    digest = hashlib.sha256(
        json.dumps([logged, log[-1]["valid_loss"], log[-1].get("ema_valid_loss")]).encode()
    )
    for stem in TENSOR_FILES:
        if any(Path("out/latest").glob(f"{stem}[.-]*safetensors")):
            for key, value in sorted(tensors(stem=stem).items()):
                digest.update(f"{stem} {key}".encode() + value.float().numpy().tobytes())
    return digest.hexdigest()[:32]


def listed_digests(program, *arguments):
    command = [BUILD / "tests" / "c" / program, *arguments, "--digests"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = [line.split(maxsplit=2) for line in listed.stdout.splitlines() if line.startswith("ok")]
    return {name: digest for _, digest, name in rows}


def operation_digests():
    """`make test-c` shows that every instruction set and thread count gives the same digests."""
    return listed_digests("test_operations")


def bf16_digests(unit):
    """A matrix unit that this machine lacks is emulated."""
    return listed_digests("test_bf16_operations", unit)


def digest_file():
    """Returns the digest file for the numerics version that the build writes into checkpoints."""
    write_data()
    train({"train.steps": 0, "output.dir": "version"}, program=RELEASE)
    return ROOT / "tests" / "digests" / f"{record('version/latest')['numerics_version']}.json"


def add_missing_digests():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        path = digest_file()
        stored = json.loads(path.read_text()) if path.exists() else {"operations": {}, "runs": {}}
        stored["operations"] = operation_digests() | stored["operations"]
        for unit in MATRIX_UNITS:
            stored[f"bf16 on {unit}"] = bf16_digests(unit) | stored.get(f"bf16 on {unit}", {})
        for name in RUNS:
            if name not in stored["runs"]:
                os.chdir(tempfile.mkdtemp(dir=folder))
                stored["runs"][name] = run_digest(name)
        path.write_text(json.dumps(stored, indent=2) + "\n")
        os.chdir(ROOT)


if __name__ == "__main__":
    add_missing_digests()
