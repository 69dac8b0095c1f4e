"""Checks that the replicas of a tensor are equal.

In training, each check compares the next window of every tensor, so its cost does not grow with the
model's width. A difference as small as rounding, as between different processors, is no error: all
replicas then take the first replica's values.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from moiety.torch._collectives import Communicator, staged

WINDOW = 2048  # elements
ROUNDING = 1e-6  # relative to a tensor's largest magnitude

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
    """The CRC-32 of each tensor's window number `check` or, with None, of the whole tensor."""
    if check is None or not tensors:
        return [zlib.crc32(staged(_bytes(tensor, None)).numpy().data) for tensor in tensors]
    windows = [_bytes(tensor, check).to(tensors[-1].device) for tensor in tensors]
    on_host = staged(torch.cat(windows))  # so that the host waits for a GPU only once
    return [zlib.crc32(window.numpy().data) for window in on_host.split(list(map(len, windows)))]


def _differs_by_rounding(tensor: Tensor | None, ep: int, comm: Communicator) -> bool:
    """Whether the replicas differ only by rounding. If so, it makes them equal. Collective."""
    assert tensor is not None
    first = tensor.detach().to_dense().clone()
    comm.broadcast_(first, ep)
    largest = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    is_close = not tensor.is_sparse and torch.allclose(tensor, first, 0, ROUNDING * largest, True)
    if not all(comm.all_gather_object(is_close)):
        return False
    tensor.data.copy_(first)
    return True


@torch.no_grad()
def first_drifted(
    tensors: Sequence[Replicated], comm: Communicator, check: int | None
) -> int | None:
    """Returns the index of a tensor whose replicas differ, or None, on all ranks. Collective.

    `check` is the number of this check, which selects the windows. None compares all elements.
    """
    replicated = {
        index: tensor
        for index, (tensor, ep) in enumerate(tensors)
        if tensor is not None and not tensor.is_meta and comm.size > ep
    }
    crcs = checksums(list(replicated.values()), check)
    by_ep: dict[int, dict[int, tuple[str, int]]] = defaultdict(dict)
    for (index, tensor), checksum in zip(replicated.items(), crcs, strict=True):
        by_ep[tensors[index][1]][index] = f"{tensor.dtype}{tuple(tensor.shape)}", checksum

    digests = comm.all_gather_object(
        {ep: zlib.crc32(repr(each).encode()) for ep, each in by_ep.items()}
    )
    eps = sorted({ep for theirs in digests for ep in theirs})
    if all(digests[r].get(ep) == digests[r % ep].get(ep) for ep in eps for r in range(comm.size)):
        return None
    for ep in eps:
        gathered = comm.all_gather_object(by_ep[ep])
        for index in sorted({index for theirs in gathered for index in theirs}):
            found = [theirs.get(index, ("", 0)) for theirs in gathered]
            if all(each == found[rank % ep] for rank, each in enumerate(found)):
                continue
            comparable = all(
                layout and layout == found[r % ep][0] for r, (layout, _) in enumerate(found)
            )
            if not comparable or not _differs_by_rounding(tensors[index][0], ep, comm):
                return index
    return None


def drift_error(name: str) -> ValueError:
    return ValueError(
        f"the replicas of {name} have drifted apart: the ranks hold different values. Build the "
        "whole model, adapters included, before moiety.torch.parallelize(model, mesh), clip with "
        "moiety.torch.clip_grad_norm_, and make the same update on all ranks. Calling parallelize "
        "again gives all ranks the first replica's values"
    )
