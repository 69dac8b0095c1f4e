"""Helpers that write model folders in bf16 and fp16, and compare runs that start from them."""

import random
import shutil
from fnmatch import fnmatchcase

import torch
from safetensors.torch import save_file
from support import assert_same_tensors, results, tensors

MIXED = [torch.bfloat16, torch.float16, torch.float32]


def convert(source, target, dtypes, seed=0):
    """Copies a model folder. Each tensor is converted to a dtype that is drawn from `dtypes`."""
    draw = random.Random(seed)
    shutil.copytree(source, target)
    weights = {name: t.to(draw.choice(dtypes)) for name, t in sorted(tensors(source).items())}
    save_file(weights, f"{target}/model.safetensors", {"format": "pt"})
    return target


def matching(weights, globs):
    return {name: t for name, t in weights.items() if any(fnmatchcase(name, g) for g in globs)}


def assert_same_values(folder, fp32_folder, stems=("model", "optimizer/exp_avg_sq")):
    """Asserts that two runs have the same metrics, and the same tensors once those are in fp32."""
    assert results(folder)[1] == results(fp32_folder)[1]
    for stem in stems:
        widened = {name: t.float() for name, t in tensors(f"{folder}/latest", stem).items()}
        assert_same_tensors(widened, tensors(f"{fp32_folder}/latest", stem))
