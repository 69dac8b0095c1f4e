"""Checking that the ranks which should hold the same tensor do.

In training, each check takes the next window of every tensor, so its cost does not grow with the
model's width. A difference of rounding alone, as between unlike processors, is not an error: all
replicas then take the first one's values.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from moiety.torch._ranks import Ranks, staged

WINDOW = 2048  # elements
ROUNDING = 1e-6  # of a tensor's largest value

Replicated = tuple[Tensor | None, int]  # a tensor, and the `ep` of its placement


def is_sharded_by_fsdp(parameter: Tensor) -> bool:
    flags = ("_is_flat_param", "_fsdp_flattened")
    return type(parameter).__name__ == "DTensor" or any(getattr(parameter, f, 0) for f in flags)


def _bytes(tensor: Tensor, check: int | None) -> Tensor:
    flat = tensor.detach().to_dense().reshape(-1)
    if check is not None and len(flat) > WINDOW:
        start = check % -(-len(flat) // WINDOW) * WINDOW
        flat = flat[start : start + WINDOW]
    return flat.contiguous().view(torch.uint8)


def checksums(tensors: list[Tensor], check: int | None) -> list[int]:
    """Of each tensor's window for this check or, with None, of all its elements."""
    if check is None or not tensors:
        return [zlib.crc32(staged(_bytes(tensor, None)).numpy().data) for tensor in tensors]
    windows = [_bytes(tensor, check).to(tensors[-1].device) for tensor in tensors]
    on_host = staged(torch.cat(windows))  # so that the host waits for a GPU only once
    return [zlib.crc32(window.numpy().data) for window in on_host.split(list(map(len, windows)))]


def _differs_by_rounding(tensor: Tensor | None, ep: int, ranks: Ranks) -> bool:
    """Collective. If so, the replicas are equal afterwards."""
    assert tensor is not None
    first = tensor.detach().to_dense().clone()
    ranks.broadcast_(first, ep)
    largest = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    is_close = not tensor.is_sparse and torch.allclose(tensor, first, 0, ROUNDING * largest, True)
    if not all(ranks.gather(is_close)):
        return False
    tensor.data.copy_(first)
    return True


@torch.no_grad()
def first_drifted(tensors: Sequence[Replicated], ranks: Ranks, check: int | None) -> int | None:
    """Collective: gives all ranks the index of a tensor whose replicas differ, or None.

    `check` counts the checks, and chooses the windows. With None, all elements are compared.
    """
    held = {
        index: tensor
        for index, (tensor, ep) in enumerate(tensors)
        if tensor is not None and not tensor.is_meta and ranks.size > ep
    }
    crcs = checksums(list(held.values()), check)
    by_ep: dict[int, dict[int, tuple[str, int]]] = defaultdict(dict)
    for (index, tensor), checksum in zip(held.items(), crcs, strict=True):
        by_ep[tensors[index][1]][index] = f"{tensor.dtype}{tuple(tensor.shape)}", checksum

    digests = ranks.gather({ep: zlib.crc32(repr(each).encode()) for ep, each in by_ep.items()})
    eps = sorted({ep for theirs in digests for ep in theirs})
    if all(digests[r].get(ep) == digests[r % ep].get(ep) for ep in eps for r in range(ranks.size)):
        return None
    for ep in eps:
        everyones = ranks.gather(by_ep[ep])
        for index in sorted({index for theirs in everyones for index in theirs}):
            found = [theirs.get(index, ("", 0)) for theirs in everyones]
            if all(each == found[rank % ep] for rank, each in enumerate(found)):
                continue
            fit = all(form and form == found[r % ep][0] for r, (form, _) in enumerate(found))
            if not fit or not _differs_by_rounding(tensors[index][0], ep, ranks):
                return index
    return None


def drift_error(name: str) -> ValueError:
    return ValueError(
        f"the replicas of {name} have drifted apart: the ranks hold different values. Build the "
        "whole model, adapters included, before moiety.torch.parallelize(model, mesh), clip with "
        "moiety.torch.clip_grad_norm_, and make the same update on all ranks. Calling parallelize "
        "again gives all ranks the first replica's values"
    )
