"""Tests that training reaches the validation loss of transformers' Mixtral on real text."""

from pathlib import Path

import pytest
from support import RELEASE, SHARED, metrics, train

SHAKESPEARE = SHARED / "data" / "tinyshakespeare.txt"


@pytest.mark.slow
@pytest.mark.skipif(not SHAKESPEARE.exists(), reason=f"needs char-rnn's text at {SHAKESPEARE}")
def test_shakespeare():
    text = SHAKESPEARE.read_bytes()
    split = len(text) * 9 // 10
    Path("train.txt").write_bytes(text[:split])
    Path("valid.txt").write_bytes(text[split:])
    model = {
        "model_type": "mixtral",
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 170,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    for precision in ("fp32", "bf16"):
        train(
            {"model.config": model, "output.dir": precision},
            "data={train: train.txt, valid: valid.txt, seq_len: 64}",
            "train={steps: 2000, global_batch: 12, micro_batch: 12}",
            "optimizer={lr: 1e-3, warmup: 100}",
            f"train.precision={precision}",
            program=RELEASE,
        )
    fp32, bf16 = (metrics(precision)[-1]["valid_loss"] for precision in ("fp32", "bf16"))
    assert fp32 < 1.74
    assert bf16 == pytest.approx(fp32, abs=0.02)
