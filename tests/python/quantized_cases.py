"""Writes small checkpoints in MXFP4 and FP8, each with the float model that it stands for."""

import json
import re
import shutil
from pathlib import Path

import reference
import torch
from safetensors.torch import save_file
from support import FAMILIES, tensors
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

WIDE = {"hidden_size": 192, "head_dim": 32, "moe_intermediate_size": 64}
WIDE_LATENT = {
    "hidden_size": 192,
    "moe_intermediate_size": 64,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
}

# Each case has a family, its sizes, and for FP8 the block size and the scales' dtype.
CASES = {
    "mxfp4": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 128}),
    "mxfp4 with rows of 1.5 blocks": ("gpt_oss", {"hidden_size": 96, "intermediate_size": 32}),
    "fp8": ("qwen3_moe", WIDE, [64, 64], torch.float32),
    "fp8 with smaller edge blocks": ("qwen3_moe", WIDE, [128, 128], torch.bfloat16),
    "fp8 with odd sizes": ("minimax_m2", {}, [7, 16], torch.float32),
    "fp8 with ue8m0 scales": ("qwen3_moe", WIDE, [1, 64], torch.float8_e8m0fnu),
    "fp8 with scales in bytes": ("qwen3_moe", WIDE, [1, 32], torch.uint8),
    "fp8 with one scale a matrix": ("qwen3_moe", WIDE, None, torch.float32),
    "fp8 in latent attention": ("deepseek_v3", WIDE_LATENT, [128, 128], torch.float32),
    "fp8 in a delta-net": ("qwen3_5_moe_text", WIDE, [128, 128], torch.bfloat16),
    "fp8 in a fused delta-net": ("qwen3_next", WIDE, [128, 128], torch.float32),
    "fp8 stacked": ("gemma4_text", WIDE, [32, 64], torch.float32),
    "fp8 stacked, blocks across gate and up": ("gemma4_text", WIDE, [48, 64], torch.float32),
}


def in_mxfp4(name, value):
    """Returns random stored tensors in place of a tensor, and the values that they stand for."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: value}, value
    experts, inputs, outputs = value.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    scales[0, 0, 0] = 0  # subnormal values
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales)


def in_fp8(name, value, block, scale_type):
    """Like in_mxfp4. The first layer's output projection is one of modules_to_not_convert."""
    if not re.search(r"(_proj\w*|\.w[123])\.weight$|_proj$", name):
        return {name: value}, value
    if ".0.self_attn.o_proj" in name or "router" in name:
        return {name: value}, value
    codes = torch.randint(256, value.shape, dtype=torch.uint8)
    codes = torch.where(codes % 128 == 127, codes - 1, codes).view(torch.float8_e4m3fn)
    size = block or value.shape[-2:]
    grid = [-(-length // each) for length, each in zip(value.shape[-2:], size, strict=True)]
    scales = (torch.rand(*value.shape[:-2], *grid) + 0.2) / 1000
    scales = scales.to(torch.float8_e8m0fnu if scale_type == torch.uint8 else scale_type)
    values = _dequantize_fp8_weight(codes, scales, block, torch.float32)
    stored = scales.view(scale_type) if block else scales.reshape(())
    return {name: codes, f"{name}_scale_inv": stored}, values


def rewrite(folder, stored):
    save_file(stored, Path(folder, "model.safetensors"), {"format": "pt"})


def set_quantization(folder, keys):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": keys}))


def save_quantized(case, **changes):
    """Writes the folders `base`, which is quantized, and `plain`, which has its values."""
    family, sizes, *fp8 = CASES[case]
    keys = {"initializer_range": 0.05, **sizes, **changes}
    if "num_local_experts" in keys and "num_experts" in FAMILIES[family]:
        keys["num_experts"] = keys.pop("num_local_experts")
    reference.save_model("plain", torch.bfloat16, family=family, **keys)
    quantize_plain(*fp8)


def quantize_plain(*fp8):
    """Writes `base` in the shape of the model in `plain`, and gives that its values."""
    shutil.copytree("plain", "base")
    stored, plain = {}, {}
    for name, value in sorted(tensors("plain").items()):
        parts, plain[name] = in_fp8(name, value, *fp8) if fp8 else in_mxfp4(name, value)
        stored |= parts
    assert len(stored) > len(plain)
    rewrite("base", stored)
    rewrite("plain", plain)
    keys = {"quant_method": "mxfp4"}
    if fp8:
        keys = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": fp8[0]}
        keys["modules_to_not_convert"] = ["lm_head", "model.layers.0.self_attn.o_proj"]
    set_quantization("base", keys)
