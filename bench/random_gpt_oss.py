"""Writes a model of gpt-oss-20b's shape with random weights, in the published MXFP4 layout."""

import json
import math
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

LAYERS, EXPERTS, WIDTH, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 24, 32, 2880, 64, 8, 64, 201088
LAYER_BYTES, OTHER_BYTES = 0.48e9, 2.4e9
POOL = 2**22 + 1  # Drawing every weight would take minutes, so this many are repeated.


def config(layers: int) -> dict[str, object]:
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    return {
        "model_type": "gpt_oss",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "rope_theta": 150000,
        "rope_scaling": {**yarn, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},
    }


def repeated(pool: torch.Tensor, *shape: int) -> torch.Tensor:
    count = math.prod(shape)
    return pool.repeat(-(-count // POOL))[:count].reshape(shape)


def normal(*shape: int) -> torch.Tensor:
    return repeated((0.02 * torch.randn(POOL)).bfloat16(), *shape)


def integers(low: int, high: int, *shape: int) -> torch.Tensor:
    return repeated(torch.randint(low, high, (POOL,), dtype=torch.uint8), *shape)


def layer() -> dict[str, torch.Tensor]:
    tensors = {"self_attn.sinks": normal(HEADS)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"{name}.weight"] = 1 + normal(WIDTH)
    for name, outputs, inputs in [
        ("self_attn.q_proj", HEADS * HEAD_DIM, WIDTH),
        ("self_attn.k_proj", KV_HEADS * HEAD_DIM, WIDTH),
        ("self_attn.v_proj", KV_HEADS * HEAD_DIM, WIDTH),
        ("self_attn.o_proj", WIDTH, HEADS * HEAD_DIM),
        ("mlp.router", EXPERTS, WIDTH),
    ]:
        tensors |= {f"{name}.weight": normal(outputs, inputs), f"{name}.bias": normal(outputs)}
    for name, outputs in [
        ("mlp.experts.gate_up_proj", 2 * WIDTH),
        ("mlp.experts.down_proj", WIDTH),
    ]:
        tensors[f"{name}_blocks"] = integers(0, 256, EXPERTS, outputs, WIDTH // 32, 16)
        tensors[f"{name}_scales"] = integers(118, 121, EXPERTS, outputs, WIDTH // 32)
        tensors[f"{name}_bias"] = normal(EXPERTS, outputs)
    return tensors


def write_model(folder: Path, layers: int) -> None:
    """Holds one file's tensors in memory at a time."""
    needed = layers * LAYER_BYTES + OTHER_BYTES
    if shutil.disk_usage(folder).free < 1.2 * needed:
        sys.exit(f"{folder} has too little space for {needed / 1e9:.0f} GB; set TMPDIR")
    torch.manual_seed(0)
    weight_map: dict[str, str] = {}

    def save(tensors: dict[str, torch.Tensor]) -> None:
        file = f"model-{len(set(weight_map.values())):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file))

    save({"model.embed_tokens.weight": normal(VOCAB, WIDTH)})
    for number in range(layers):
        save({f"model.layers.{number}.{name}": value for name, value in layer().items()})
    save({"model.norm.weight": 1 + normal(WIDTH), "lm_head.weight": normal(VOCAB, WIDTH)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config(layers)))
