"""Which tokens are padding: by a mask that is passed, or by a transformers layer's attention mask.

A decoder layer gives its MoE block the hidden states alone, so a hook on its attention notes the
mask. Gradient checkpointing replays the attention with the same arguments, and so the hook too.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from moiety.torch._ledger import in_backward
from moiety.torch._tensors import require_tensor, uncompiled

_MASKED_BELOW = -1e3  # additive masks use -1e4, the type's lowest number or -inf


def real_rows(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The numbers of the tokens in `x` that are not padding, or None if none is."""
    if mask is None:
        return None
    require_tensor("the mask", mask)
    if mask.shape != x.shape[:-1] or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"the mask has the shape {tuple(mask.shape)}, or values other than 0 and 1; pass "
            f"{tuple(x.shape[:-1])}, with True for a token and False for padding"
        )
    real = mask.flatten().nonzero().flatten()
    return real.to(x.device) if len(real) < mask.numel() else None


def _token_mask(attention_mask: Any, batch: int, length: int, cached: int | None) -> Tensor:
    """[batch, length]. In a mask over pairs of tokens, padding is what cannot attend to itself."""
    keys = attention_mask.shape[-1]
    first = keys - length if cached is None else min(cached, keys - length)
    if not isinstance(attention_mask, Tensor):  # flex attention's BlockMask
        device = attention_mask.kv_indices.device
        sequences, queries = (torch.arange(size, device=device) for size in (batch, length))
        own = attention_mask.mask_mod(sequences[:, None], 0, queries[None], queries[None] + first)
        return Tensor.expand(own, batch, length)
    if attention_mask.ndim == 2:  # flash attention's
        return attention_mask[:, first : first + length] != 0
    own = attention_mask.expand(batch, -1, length, keys).diagonal(first, 2, 3)
    return (own > _MASKED_BELOW if own.is_floating_point() else own != 0).any(1)


class _Latest(threading.local):
    mask: Tensor | None = None


_latest = _Latest()
# By the memory of a block's input, for a block that is checkpointed without its attention.
_for_replay: "weakref.WeakKeyDictionary[Any, Tensor | None]" = weakref.WeakKeyDictionary()


@uncompiled
def _note_mask(attention: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    _latest.mask = None
    if (mask := keywords.get("attention_mask")) is not None:
        cache = keywords.get("cache", keywords.get("past_key_values"))
        number = getattr(attention, "layer_idx", None)
        cached = None if cache is None or number is None else int(cache.get_seq_length(number))
        batch, length, _ = (arguments[0] if arguments else keywords["hidden_states"]).shape
        _latest.mask = _token_mask(mask, batch, length, cached)


@uncompiled
def watch_attention(layer: Any, _: object = None) -> None:
    """Also a decoder layer's forward pre-hook, since its attention may be replaced."""
    if _note_mask not in layer.self_attn._forward_pre_hooks.values():
        layer.self_attn.register_forward_pre_hook(_note_mask, with_kwargs=True)


def take_mask(x: Tensor) -> Tensor | None:
    """For the MoE block that has this input: the mask of the attention before it, if one ran."""
    mask, _latest.mask = _latest.mask, None
    if mask is not None and mask.shape != x.shape[:-1]:
        mask = None
    if in_backward():
        return _for_replay.get(x.untyped_storage(), mask)
    _for_replay[x.untyped_storage()] = mask
    return mask
