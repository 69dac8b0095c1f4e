"""Makes small multimodal wrappers with transformers, laid out as the published ones are."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from support import FAMILIES, tensors
from transformers import AutoConfig, AutoModelForImageTextToText

QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 5,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 38,
    "num_position_embeddings": 4,
}
GEMMA_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 5,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
    "use_clipped_linears": True,  # Their bounds are infinite, and have no axes.
}
VISION = {"qwen3_5": QWEN_VISION, "qwen3_5_moe": QWEN_VISION, "gemma4": GEMMA_VISION}
PROCESSOR_FILES = ["preprocessor_config.json", "video_preprocessor_config.json"]

# transformers ignores these, so they can have any dtype. One is larger than a writer's chunk.
PREDICTION_LAYER = {
    "mtp.fc.weight": torch.arange(600_001.0),
    "mtp.layers.0.a.weight": torch.tensor([1.0, -3.0, 0.5]).to(torch.float8_e4m3fn),
    "mtp.layers.0.a.weight_scale_inv": torch.tensor([[1e-300]], dtype=torch.float64),
    "mtp.layers.0.count": torch.tensor(2**60 + 1),
    "mtp.layers.0.empty": torch.zeros(0, 3),
}


def is_carried(name):
    return name != "lm_head.weight" and not name.startswith("model.language_model.")


def carried(folder):
    """Returns each carried tensor's dtype, shape and bytes."""
    return {
        name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for name, t in tensors(folder).items()
        if is_carried(name)
    }


def edit_weights(folder, edit):
    edited = {name: t.clone() for name, t in edit(tensors(folder)).items()}
    save_file(edited, Path(folder, "model.safetensors"), {"format": "pt"})


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit_model_config(folder, text=None, **changes):
    config = config_of(folder) | changes
    config["text_config"] |= text or {}
    Path(folder, "config.json").write_text(json.dumps(config))


def save_wrapper(kind="qwen3_5_moe", folder="start", **changes):
    """The language model is in fp32, and the vision tower in bf16."""
    text = {**FAMILIES[f"{kind}_text"], "initializer_range": 0.15, **changes}
    shared = {key: text[key] for key in text.keys() & {"tie_word_embeddings"}}
    keys = copy.deepcopy({"text_config": text, "vision_config": VISION[kind], **shared})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **keys))
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(0, 0.15)
        for name, tensor in model.named_parameters():
            if not tensor.any() or "router" in name or name.endswith("gate.weight"):
                tensor.normal_(0, 0.15)
    model.save_pretrained(folder, save_original_format=False)  # with stacked experts
    more = {} if kind == "gemma4" else PREDICTION_LAYER
    edit_weights(
        folder, lambda all: {k: t.bfloat16() if is_carried(k) else t for k, t in all.items()} | more
    )
    for name in PROCESSOR_FILES:
        Path(folder, name).write_text(json.dumps({"name": name}))
    return folder


def load_wrapper(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    assert [type(model).__name__] == config_of(folder)["architectures"]
    return model
