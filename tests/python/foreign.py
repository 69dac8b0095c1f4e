"""Converts moiety's state dicts to the checkpoint layouts of other libraries, to test imports.

A function with the arguments `(w, ranks, rank)` returns what one of `ranks` ranks would save of an
MoE layer whose unsharded state dict is `w`.
"""

import json
import shutil
from pathlib import Path

import torch
from reference import load_model, save_model
from support import tensors


def tutel(w, ranks, rank):
    experts = len(w["gate.weight"])
    slices = max(ranks // experts, 1)
    padded = torch.nn.functional.pad(w["experts.down_proj_bias"], (0, -5 % slices))
    unsharded = {"fc1_w": w["experts.up_proj"], "fc2_w": w["experts.down_proj"].mT}
    unsharded |= {"fc1_bias": w["experts.up_proj_bias"], "fc2_bias": padded}
    local = {
        k: v.unflatten(1, (slices, -1)).flatten(0, 1).chunk(ranks)[rank]
        for k, v in unsharded.items()
    }
    state = {f"experts.batched_{k}": v for k, v in local.items()}
    return {**state, "gates.0.wg.weight": w["gate.weight"]}


def old_tutel(w, ranks, rank):
    """Uses the key names of Tutel 0.1."""
    state = {k: v.squeeze(0) for k, v in tutel(w, ranks, rank).items()}
    return {k.replace("batched_", "0.").replace("_w", "_weight"): v for k, v in state.items()}


def fastmoe(w, ranks, rank):
    names = {"htoh4.weight": "up_proj", "h4toh.weight": "down_proj"}
    names |= {"htoh4.bias": "up_proj_bias", "h4toh.bias": "down_proj_bias"}
    state = {f"experts.{k}": w[f"experts.{v}"].chunk(ranks)[rank] for k, v in names.items()}
    return {**state, "gate.gate.weight": w["gate.weight"]}


def fastmoe_per_expert(w, ranks, rank):
    state = fastmoe(w, ranks, rank)
    return {"gate.gate.weight": state.pop("gate.gate.weight")} | {
        key.replace("experts.", f"experts.{j}."): one
        for key, value in state.items()
        for j, one in enumerate(value.split(1))
    }


def colossal(w, ranks, rank, split=(0, 0, 0)):
    gate, up = w["experts.gate_up_proj"].mT.chunk(2, 2)
    unsharded = {"wi_gate": gate, "wi_up": up, "wo": w["experts.down_proj"].mT}
    state = {
        f"experts.{key}": value.chunk(ranks, axis)[rank]
        for (key, value), axis in zip(unsharded.items(), split, strict=True)
    }
    return {**state, "gate_weight": w["gate.weight"]} if rank == 0 else state


def colossal_tensor_parallel(w, ranks, rank):
    return colossal(w, ranks, rank, (2, 2, 1))


def write_ranks(library, w, ranks, name="{rank}.pt", prefix="ffn."):
    paths = [name.format(rank=rank, size=ranks) for rank in range(ranks)]
    for rank, path in enumerate(paths):
        state = {prefix + key: value.clone() for key, value in library(w, ranks, rank).items()}
        torch.save({"epoch": 3, "model": {**state, "norm.weight": torch.ones(5)}}, path)
    return paths


def write_colossal_mixtral(form):
    """Writes a Mixtral in one of ColossalAI's layouts, and returns the weight files.

    There are 2 pipeline stages. Each has 2 expert-parallel ranks, unless `form` is "gathered".
    """
    state = load_model(save_model(num_local_experts=4)).float().state_dict()
    folder = Path("colossal/modeling")
    folder.mkdir(parents=True)
    shutil.copy("start/config.json", folder)
    ranks, weight_map = 1 if form == "gathered" else 2, {}
    for stage in range(2):
        prefix = f"model.layers.{stage}.mlp."
        w = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        prefix = prefix.replace("mlp", "block_sparse_moe")
        dense = {k: v for k, v in state.items() if ".mlp." not in k and (".1." in k) == stage}
        for rank in range(ranks):
            local = {prefix + key: value for key, value in colossal(w, ranks, rank).items()}
            if form == "named":
                prefixes = (f"{prefix}experts.{2 * rank}", f"{prefix}experts.{2 * rank + 1}")
                prefixes += () if rank else (f"{prefix}gate",)
                local = {k: v for k, v in tensors("start").items() if k.startswith(prefixes)}
            local = {
                f"module.{k}": v.clone() for k, v in (local if rank else local | dense).items()
            }
            name = f"pytorch_model-stage-{stage + 1:05}-{rank + 1:05}-shard-00001.bin"
            name = name if ranks > 1 else f"pytorch_model-{stage + 1:05}.bin"
            torch.save(local, folder / name)
            weight_map = dict.fromkeys(local, name) | weight_map
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sorted(folder.glob("*.bin"))


XFORMERS_NAMES = {
    "layers.": "model.encoders.",
    "attention_norm": "wrap_att.layer.norm",
    "mlp_norm": "wrap_ff.layer.norm",
    "attention.qkv.": "mha.in_proj_container.in_proj_",
    "attention.out": "mha.proj",
    "mlp.up": "feedforward.mlp.0",
    "mlp.down": "feedforward.mlp.3",
    "mlp.gate": "feedforward.moe.gate.wg",
    "patches": "patch_emb.1",
    "positions.class_token": "pose_encoding.class_token",
    "positions.words": "pose_encoding.word_embeddings.weight",
}


def as_xformers(state, held=range(5)):
    """Renames a Stack's state dict to xFormers' keys, for a rank that has the experts `held`."""
    converted = {"head.weight": torch.ones(3)}
    for name, value in state.items():
        for ours, other in XFORMERS_NAMES.items():
            name = name.replace(ours, other)
        layer, _, kind = name.partition("mlp.experts.")
        for local, expert in enumerate(held if kind else ()):
            module = f"{3 * ('down' in kind)}.{'bias' if 'bias' in kind else 'weight'}"
            converted[f"{layer}feedforward.moe.experts.{local}.mlp.{module}"] = value[expert]
        if name.endswith("positions.weight") and "layers.0.positions.words" in state:
            converted[name.replace("positions", "pose_encoding.position_embeddings")] = value
        elif name.endswith("positions.weight"):
            converted[name.replace("positions.weight", "pose_encoding.pos_emb")] = value[None]
        elif not kind:
            converted[name] = value
    return converted
