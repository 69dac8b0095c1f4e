"""Computes which rank holds which elements of a sharded tensor, and gathers them.

A rank's part is one contiguous range of the tensor in shard order, which is the flattened parts of
the `ep` ranks, one after the other. An optimizer's shard is a range within such a part. Shard order
is the flattened tensor's own order, unless the experts are interleaved, as in LoRA's B.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moiety.torch._collectives import STAGING_DEVICE, Communicator
from moiety.torch._expert_shard import live_shards, split_evenly
from moiety.torch._grad_sync import live_gradient_syncs
from moiety.torch._mesh import Mesh


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def elements(tensor: Tensor, span: range, first: int = 0) -> Tensor:
    """The elements `span` of the full tensor, as a view if possible. `tensor` starts at `first`."""
    return tensor.detach().reshape(-1)[span.start - first :][: len(span)]


@dataclass(frozen=True)
class Placement:
    """How a tensor of the unsharded `shape` is split over the ranks.

    Its `experts` are split over `ep` ranks, and lie in it as in an ExpertShard. With `sharded`, as
    for ZeRO-1 optimizer state, the replicas of each part split that part again.
    """

    shape: tuple[int, ...]
    ep: int = 1
    experts: int = 1
    interleaved: bool = False
    sharded: bool = False

    @property
    def full_span(self) -> range:
        return range(math.prod(self.shape))

    def _local_experts(self, rank: int) -> range:
        return split_evenly(self.experts, self.ep, rank % self.ep)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if self.ep == 1:
            return self.shape
        shape, axis = list(self.shape), -1 if self.interleaved else 0
        shape[axis] = shape[axis] // self.experts * len(self._local_experts(rank))
        return tuple(shape)

    def local_span(self, rank: int) -> range:
        """The elements of the parameter that a rank holds, before any optimizer sharding."""
        experts, size = self._local_experts(rank), len(self.full_span) // self.experts
        return self.full_span if self.ep == 1 else range(experts.start * size, experts.stop * size)

    def read(self, read_flat: Callable[[range], Tensor], span: range) -> Tensor:
        """The elements `span` in shard order, from a reader of the flattened unsharded tensor."""
        if not self.interleaved:
            return read_flat(span)
        counts = [len(self._local_experts(rank)) for rank in range(self.ep)]
        parts = read_flat(self.full_span).view(-1, self.experts).split(counts, 1)
        return elements(torch.cat([part.flatten() for part in parts]), span).clone()

    def from_shard_order(self, flat: Tensor) -> Tensor:
        if not self.interleaved:
            return flat
        rows = len(flat) // self.experts
        parts = [
            elements(flat, self.local_span(rank)).view(rows, len(self._local_experts(rank)))
            for rank in range(self.ep)
        ]
        return torch.cat(parts, 1).flatten()

    def span(self, rank: int, size: int) -> range:
        """The elements that a rank holds, after the optimizer's sharding if there is any."""
        local = self.local_span(rank)
        if not self.sharded:
            return local
        part = split_evenly(len(local), size // self.ep, rank // self.ep)
        return range(local.start + part.start, local.start + part.stop)

    def senders(self, recipient: int, size: int) -> range:
        """The ranks, the recipient included, that together hold each element exactly once."""
        first = recipient - recipient % self.ep
        return range(size) if self.sharded else range(first, first + self.ep)


def _all_gather(local: Tensor, placement: Placement, comm: Communicator) -> Tensor:
    """The flat tensor in shard order, on every rank. The parts are padded to one length."""
    senders = placement.senders(comm.rank, comm.size)
    spans = [placement.span(sender, comm.size) for sender in senders]
    padded = torch.zeros(max(map(len, spans)), dtype=local.dtype, device=STAGING_DEVICE)
    padded[: local.numel()] = local.detach().reshape(-1)
    gathered = padded.new_empty(len(senders), len(padded))
    comm.start_all_gather(gathered.view(-1), padded, senders).wait()
    in_order = sorted(range(len(spans)), key=lambda i: spans[i].start)
    return torch.cat([gathered[i, : len(spans[i])] for i in in_order])


def gather_to(
    local: Tensor,
    placement: Placement,
    comm: Communicator,
    recipients: Collection[int],
    wanted: range | None = None,
) -> Tensor | None:
    """Returns a flat copy of the `wanted` elements on each recipient, else None. Collective.

    Of an interleaved tensor, all elements must be wanted.
    """
    wanted = placement.full_span if wanted is None else wanted
    if len(set(recipients)) == comm.size > 1 and wanted == placement.full_span:
        return placement.from_shard_order(_all_gather(local, placement, comm))
    local_range = placement.span(comm.rank, comm.size)
    outgoing = elements(local, overlap(local_range, wanted), local_range.start)
    result, sends, receives = None, [], []
    for recipient in recipients:
        senders = placement.senders(recipient, comm.size)
        if recipient != comm.rank:
            sends += [(recipient, outgoing)] if comm.rank in senders else []
            continue
        result = torch.empty(len(wanted), dtype=local.dtype, device=STAGING_DEVICE)
        for sender in senders:
            remote_range = overlap(placement.span(sender, comm.size), wanted)
            target = elements(result, remote_range, wanted.start)
            if sender == comm.rank:
                target.copy_(outgoing)
            else:
                receives.append((sender, target))
    comm.send_recv(sends, receives)
    return None if result is None else placement.from_shard_order(result)


class ShardingInfo:
    """The mesh and placements of some parameters, from the live ExpertShards and GradientSyncs."""

    def __init__(self, subject: nn.Module | Iterable[Tensor]) -> None:
        self.parameters = list(subject.parameters() if isinstance(subject, nn.Module) else subject)
        ids = {id(parameter) for parameter in self.parameters}
        self._placements: dict[int, Placement] = {}
        meshes: list[Mesh] = []
        for module in list(live_shards):
            if not module.mesh or not any(id(p) in ids for p in module.parameters()):
                continue
            meshes.append(module.mesh)
            for parameter in module.sharded_parameters():
                module.check_ep_rank(module.mesh.rank)
                self._placements[id(parameter)] = Placement(
                    module.full_shape(parameter), module.ep, module.total, module.interleaved
                )
        self.gradient_syncs = [
            sync for sync in list(live_gradient_syncs) if any(id(p) in ids for p in sync.parameters)
        ]
        meshes += [sync.mesh for sync in self.gradient_syncs if sync.mesh]
        self.mesh = max(meshes, key=lambda mesh: (mesh.size, mesh.ep), default=None)

    def placement(self, tensor: Tensor) -> Placement:
        return self._placements.get(id(tensor)) or Placement(tuple(tensor.shape))

    def describe(self, name: str, tensor: Tensor) -> str:
        """Describes a tensor in a string that is equal on all ranks, for comparing their models."""
        placement = self.placement(tensor)
        return f"{name} {placement.shape} {tensor.dtype} ep={placement.ep}"
