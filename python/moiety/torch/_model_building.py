"""Builds a transformers model on the meta device, with mt.MoE in place of its MoE blocks."""

from typing import Any

import torch
from torch import nn

from moiety._native import ROUTER
from moiety.torch._mesh import Mesh
from moiety.torch._names import is_from_transformers, tensor_name, text_model_type
from moiety.torch._padding import capture_attention_mask
from moiety.torch._sparse_block import DeepseekV2Block, GptOssBlock, MiniMaxBlock, SparseBlock

_BLOCKS: dict[str, type[SparseBlock]] = {
    "deepseek_v2": DeepseekV2Block,
    "gpt_oss": GptOssBlock,
    "minimax_m2": MiniMaxBlock,
}


def _replace_block(layer: Any, config: Any, mesh: Mesh | None) -> bool:
    """Returns whether the layer has experts."""
    family = text_model_type(config)
    if family == "gemma4_text":
        from moiety.torch._gemma4 import replace_experts

        if has_experts := hasattr(layer, "experts"):
            replace_experts(layer, config, mesh)
        return has_experts
    *_, block_name, router_name, _ = (tensor_name(family, ROUTER) or "").split(".")
    block = getattr(layer, block_name)
    if not hasattr(block, "experts"):
        return False
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act is {config.hidden_act!r}; gated experts need 'silu'")
    setattr(layer, block_name, _BLOCKS.get(family, SparseBlock)(block, router_name, config, mesh))
    return True


def _compute_unsaved_buffers(module: nn.Module, model: Any) -> None:
    """Fills buffers such as RoPE's tables. `model` is the innermost one around the module."""
    model = module if is_from_transformers(module) else model
    buffers = module.named_buffers(recurse=False)
    unsaved = [(n, b) for n, b in buffers if n in module._non_persistent_buffers_set and b.is_meta]
    for name, buffer in unsaved:
        setattr(module, name, torch.empty_like(buffer, device="cpu"))
    if unsaved:
        model._init_weights(module)
    for child in module.children():
        _compute_unsaved_buffers(child, model)


def empty_model(config: Any, dtype: torch.dtype, mesh: Mesh | None) -> Any:
    """A multimodal config gives its own class, in which only the text model and the head train."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    text_config = config.get_text_config()
    is_multimodal = text_config is not config
    auto_class: Any = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    text_model = model.model.language_model if is_multimodal else model.model
    for layer in text_model.layers:
        if _replace_block(layer, text_config, mesh):
            capture_attention_mask(layer)
            layer.register_forward_pre_hook(capture_attention_mask)
    for part in model.model.children() if is_multimodal else ():
        part.requires_grad_(part is text_model)
    _compute_unsaved_buffers(model, model)
    return model
