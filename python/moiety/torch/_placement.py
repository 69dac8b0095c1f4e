"""Which rank has which elements of a tensor, and bringing them together.

Whatever a rank has of a tensor is one run of the whole tensor's elements: its experts are a run of
the first axis, and an optimizer's shard is a run within those.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moiety.torch._mesh import Mesh
from moiety.torch._ranks import STAGING, Ranks
from moiety.torch._sync import live_synchronisers
from moiety.torch._weights import live_experts, part_of


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def elements(tensor: Tensor, span: range, first: int = 0) -> Tensor:
    """A run of the whole, from a tensor that starts at element `first`. A view, if it can be."""
    return tensor.detach().reshape(-1)[span.start - first :][: len(span)]


@dataclass(frozen=True)
class Placement:
    """The first axis is cut among `ep` neighbours. With `sharded`, replicas cut each part again."""

    shape: tuple[int, ...]
    ep: int = 1
    sharded: bool = False

    @property
    def whole(self) -> range:
        return range(math.prod(self.shape))

    def held_shape(self, rank: int) -> tuple[int, ...]:
        if self.ep == 1:
            return self.shape
        return len(part_of(self.shape[0], self.ep, rank % self.ep)), *self.shape[1:]

    def held(self, rank: int) -> range:
        if self.ep == 1:
            return self.whole
        rows, each = part_of(self.shape[0], self.ep, rank % self.ep), math.prod(self.shape[1:])
        return range(rows.start * each, rows.stop * each)

    def span(self, rank: int, size: int) -> range:
        """The elements that a rank has."""
        held = self.held(rank)
        if not self.sharded:
            return held
        part = part_of(len(held), size // self.ep, rank // self.ep)
        return range(held.start + part.start, held.start + part.stop)

    def givers(self, recipient: int, size: int) -> range:
        """Ranks that have each element once between them, the recipient among them."""
        first = recipient - recipient % self.ep
        return range(size) if self.sharded else range(first, first + self.ep)


def bring(
    local: Tensor,
    placement: Placement,
    ranks: Ranks,
    recipients: Iterable[int],
    wanted: range | None = None,
) -> Tensor | None:
    """Collective: gives the recipients a flat copy of the wanted elements. No other gets any."""
    wanted = placement.whole if wanted is None else wanted
    mine = placement.span(ranks.rank, ranks.size)
    offer = elements(local, overlap(mine, wanted), mine.start)
    result, sends, receives = None, [], []
    for recipient in recipients:
        givers = placement.givers(recipient, ranks.size)
        if recipient != ranks.rank:
            sends += [(recipient, offer)] if ranks.rank in givers else []
            continue
        result = torch.empty(len(wanted), dtype=local.dtype, device=STAGING)
        for giver in givers:
            theirs = overlap(placement.span(giver, ranks.size), wanted)
            room = elements(result, theirs, wanted.start)
            if giver == ranks.rank:
                room.copy_(offer)
            else:
                receives.append((giver, room))
    ranks.exchange(sends, receives)
    return result


class Survey:
    """What the layers and parallelize say of some parameters, or of a model's."""

    def __init__(self, subject: nn.Module | Iterable[Tensor]) -> None:
        self.parameters = list(subject.parameters() if isinstance(subject, nn.Module) else subject)
        ids = {id(parameter) for parameter in self.parameters}
        self._placements: dict[int, Placement] = {}
        meshes: list[Mesh] = []
        for experts in list(live_experts):
            if not experts.mesh or not any(id(p) in ids for p in experts.parameters()):
                continue
            meshes.append(experts.mesh)
            for parameter in experts.sharded_parameters():
                experts.check_place(experts.mesh.rank)
                shape = (experts.total, *parameter.shape[1:])
                self._placements[id(parameter)] = Placement(shape, experts.ep)
        self.synchronisers = [
            sync for sync in list(live_synchronisers) if any(id(p) in ids for p in sync.parameters)
        ]
        meshes += [sync.mesh for sync in self.synchronisers if sync.mesh]
        self.mesh = max(meshes, key=lambda mesh: (mesh.size, mesh.ep), default=None)

    def placement(self, tensor: Tensor) -> Placement:
        return self._placements.get(id(tensor)) or Placement(tuple(tensor.shape))

    def describe(self, name: str, tensor: Tensor) -> str:
        """In words that are the same on all ranks."""
        placement = self.placement(tensor)
        return f"{name} {placement.shape} {tensor.dtype} ep={placement.ep}"
