"""Helpers that make adapters with PEFT, read adapters, and quantize models with outside code."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import reference
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import FAMILIES
from transformers import AutoModelForCausalLM

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
FROM_BASE = {"model.config": None, "model.from": "base"}
FROM_ADAPTER = {"model.config": None, "model.from": "adapter"}
ONE_SGD_STEP = {
    "train.steps": 1,
    "data.shuffle": False,
    "optimizer.name": "sgd",
    "optimizer.lr": 1,
    "optimizer.clip": 0,
    "optimizer.weight_decay": 0,
    "optimizer.schedule": "constant",
    "router.balance_weight": 0.1,
}


def has_experts(family):
    return bool({"num_experts_per_tok", "top_k_experts"} & FAMILIES[family].keys())


def everything(model):
    """Returns LoraConfig's arguments for attention, the dense and shared MLPs, and the experts."""
    linear = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    return {
        "target_modules": [name for name in linear if "_proj" in name],
        "target_parameters": FUSED if has_experts(model.config.model_type) else None,
    }


def save_adapter(folder="adapter", base="base", **options):
    """Saves an adapter whose B is not zero, and returns PEFT's model of it in float64."""
    model = reference.load_model(base)
    if "target_modules" not in options:
        options |= everything(model)
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", **options})
        model = get_peft_model(model, config, autocast_adapter_dtype=False)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).float())
    model.save_pretrained(folder)
    edit_tensors(folder, lambda tensors: {name: t.float() for name, t in tensors.items()})
    return model


def adapter_tensors(folder="out/latest"):
    return load_file(Path(folder, "adapter_model.safetensors"))


def edit_tensors(folder, edit):
    edited = {name: t.contiguous().clone() for name, t in edit(adapter_tensors(folder)).items()}
    save_file(edited, Path(folder, "adapter_model.safetensors"), {"format": "pt"})


def adapter_config(folder="out/latest"):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def edit_config(folder, **changes):
    config = adapter_config(folder) | changes
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


def fused(tensors):
    """Converts per-expert keys to PEFT's fused ones. Gate and up must have the same A."""
    out, layers = {}, {}
    for name, value in tensors.items():
        stem, found, rest = name.partition(".experts.")
        if found and rest[0].isdigit():
            expert, projection, factor, _ = rest.split(".")
            projection = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(
                projection, projection
            )
            layer = layers.setdefault(stem.replace("block_sparse_moe", "mlp") + ".experts", {})
            layer.setdefault((projection, factor), {})[int(expert)] = value
        else:
            out[name] = value
    for stem, layer in layers.items():
        stacked = {k: torch.stack([v[e] for e in range(len(v))]) for k, v in layer.items()}
        pairs = {stem: (stacked["down_proj", "lora_A"], stacked["down_proj", "lora_B"])}
        if ("gate_proj", "lora_A") in stacked:
            assert stacked["gate_proj", "lora_A"].equal(stacked["up_proj", "lora_A"])
            b = torch.cat([stacked["gate_proj", "lora_B"], stacked["up_proj", "lora_B"]], 1)
            pairs[f"{stem}.base_layer"] = (stacked["gate_proj", "lora_A"], b)
        for module, (a, b) in pairs.items():
            out[f"{module}.lora_A.weight"] = a.flatten(0, 1)
            out[f"{module}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    return out


def loaded_both_ways(folder):
    """Yields the adapter as transformers opens it, and as PEFT does, in float64."""
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    yield AutoModelForCausalLM.from_pretrained(str(folder), **options)
    base = reference.load_model(adapter_config(folder)["base_model_name_or_path"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|[Uu]nexpected).*")
        yield PeftModel.from_pretrained(base, str(folder), autocast_adapter_dtype=False)


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(np.asarray(ids, np.int64))[None]).logits[0]


def dequantized(matrix, kind):
    """Returns the values of one matrix after gguf or bitsandbytes has quantized it."""
    flat = matrix.float().flatten()
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % 64))
    if kind == "q8_0":
        import gguf

        q8_0 = gguf.GGMLQuantizationType.Q8_0
        values = torch.from_numpy(gguf.dequantize(gguf.quantize(padded.numpy(), q8_0), q8_0))
    else:
        import bitsandbytes.functional as bnb

        with torch.compiler.set_stance("force_eager"):  # it would compile for each shape
            values = bnb.dequantize_4bit(*bnb.quantize_4bit(padded, blocksize=64, quant_type="nf4"))
    return values.flatten()[: len(flat)].view(matrix.shape)


def save_dequantized(source, folder, kind):
    """Copies a model, with the values that quantizing gives its routed experts, in fp32."""
    shutil.copytree(source, folder)
    tensors = load_file(Path(folder, "model.safetensors"))
    for name, value in tensors.items():
        if ".experts." in name:
            tensors[name] = dequantized(value, kind)
        elif name.endswith("_linear.weight"):
            rows = value.shape[1] // (2 if "input_linear" in name else 1)
            matrices = value.flatten(0, 1).split(rows)
            tensors[name] = torch.cat([dequantized(m, kind) for m in matrices]).view(value.shape)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return folder
