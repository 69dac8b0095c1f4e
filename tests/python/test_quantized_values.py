"""Tests that the q8_0 and nf4 dtypes hold the very values of the gguf and bitsandbytes packages."""

import subprocess

import gguf
import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, get_4bit_type, quantize_4bit
from support import SANITIZED

QUANTIZE = SANITIZED.parent / "tests" / "c" / "quantize"
BLOCK = 64  # NF4's block, and two of Q8_0's


def run_quantize(dtype, values):
    return subprocess.run(
        [QUANTIZE, dtype, str(values.size)], input=values.tobytes(), capture_output=True, timeout=60
    )


def quantize(dtype, values):
    """Returns the bytes of the blocks, and the widened values."""
    result = run_quantize(dtype, values)
    assert result.returncode == 0, result.stderr
    blocks, widened = result.stdout[: -values.nbytes], result.stdout[-values.nbytes :]
    return blocks, np.frombuffer(widened, np.float32)


def normal(count, scale=0.02):
    return (np.random.default_rng(count).standard_normal(count) * scale).astype(np.float32)


def around(ties, largest):
    """Returns a block for each tie. It has the tie, its fp32 neighbours, and `largest` twice."""
    ties = np.asarray(ties, np.float32)
    blocks = np.zeros((len(ties), BLOCK), np.float32)
    blocks[:, 0], blocks[:, -1] = largest, -largest
    blocks[:, 1] = blocks[:, -2] = ties
    blocks[:, 2], blocks[:, 3] = np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)
    return blocks.ravel()


NF4 = get_4bit_type("nf4", "cpu").numpy()
NF4_TIES = (NF4[:-1] + NF4[1:]) / 2
Q8_0_TIES = np.arange(-126.5, 127)

CASES = {
    "normal": normal(4096 * BLOCK),
    "bf16 values": torch.from_numpy(normal(4096 * BLOCK)).bfloat16().float().numpy(),
    "many scales": np.concatenate([normal(BLOCK, 10.0**power) for power in range(-30, 6)]),
    "nf4 ties": np.concatenate([around(NF4_TIES * s, s) for s in (1, 2**-7, 3, 0.017)]),
    "q8_0 ties": np.concatenate([around(Q8_0_TIES * s, 127 * s) for s in (1, 2**-9, 3, 0.017)]),
    "zero blocks": np.concatenate([normal(BLOCK), normal(2 * BLOCK) * 0, normal(BLOCK)]),
    "ragged last block": normal(37 * 53),
    "ragged last block of ties": np.concatenate([normal(BLOCK), NF4_TIES * 3, np.float32([3])]),
    "ragged last block of zeros": np.concatenate([normal(BLOCK), np.zeros(5, np.float32)]),
    "one value": normal(1),
}


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))


@pytest.mark.parametrize("case", CASES)
def test_q8_0_has_the_bytes_and_values_of_gguf(case):
    values = CASES[case]
    blocks, widened = quantize("q8_0", values)
    want = gguf.quantize(np.pad(values, (0, -values.size % 32)), gguf.GGMLQuantizationType.Q8_0)
    assert blocks == want.tobytes()
    assert_same_bits(widened, gguf.dequantize(want, gguf.GGMLQuantizationType.Q8_0)[: values.size])


@pytest.mark.parametrize("case", CASES)
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile for each shape
def test_nf4_has_the_values_of_bitsandbytes(case):
    values = CASES[case]
    packed, state = quantize_4bit(torch.from_numpy(values), blocksize=BLOCK, quant_type="nf4")
    assert_same_bits(quantize("nf4", values)[1], dequantize_4bit(packed, state).numpy().ravel())


@pytest.mark.parametrize(
    ("dtype", "value"), [("q8_0", np.nan), ("q8_0", 1e7), ("nf4", np.nan), ("nf4", -np.inf)]
)
def test_a_value_that_does_not_fit_is_found(dtype, value):
    values = normal(3 * BLOCK)
    values[71] = value
    assert run_quantize(dtype, values).stderr == b"value 71 is refused\n"
