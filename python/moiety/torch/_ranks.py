"""Messages between the ranks. Every wait has a deadline, and a process alone sends nothing.

Tensors may lie on any device: they are staged on the one that the groups need.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate, pairwise, zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

STAGING = torch.device("cpu")  # the groups are gloo's
BUCKET_BYTES = 32 << 20

_SHARED_KINDS = (FileNotFoundError, FileExistsError, OSError, MemoryError, TypeError, ValueError)

T = TypeVar("T")


def staged(tensor: Tensor, device: torch.device = STAGING) -> Tensor:
    return tensor.detach().to(device).contiguous()


def buckets(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> Iterator[list[T]]:
    """Runs of tensors of one type, to travel as one message."""
    filling: dict[torch.dtype, tuple[list[T], int]] = {}
    for item in items:
        tensor = tensor_of(item)
        bucket, size = filling.get(tensor.dtype, ([], 0))
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


@dataclass(frozen=True)
class Ranks:
    """Where a method takes `ep`, it works among the ranks that hold the same experts."""

    rank: int = 0
    size: int = 1
    timeout: float = 0
    group: Callable[[int], Any] = lambda ep: None
    staging: torch.device = STAGING

    def replicas(self, ep: int) -> range:
        return range(self.rank % ep, self.size, ep)

    def team(self, ep: int) -> range:
        """The neighbours that hold one copy of the experts between them."""
        first = self.rank - self.rank % ep
        return range(first, first + ep)

    @contextmanager
    def _explained(self, peer: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as cause:
            who = "another rank" if peer is None else f"rank {peer}"
            waited = "timed out" in str(cause).lower()
            raise RuntimeError(
                f"{who} has not answered for {self.timeout:g} seconds; look for a rank that is "
                "frozen or left out a call, or raise the timeout if the work is just slow"
                if waited
                else f"{who} has ended, or cannot be reached; its own output has the cause"
            ) from cause

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Two ranks list the messages between them in one order. `receives` are staged already."""
        group = self.group(1)
        posted: list[tuple[int, Any]] = []
        for post, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in ((p, staged(t)) for p, t in messages if t.numel()):
                with self._explained(peer):
                    posted.append((peer, post(tensor, peer, group)))
        for peer, work in posted:
            with self._explained(peer):
                work.wait(timedelta(seconds=self.timeout))

    def sum_(self, tensor: Tensor, ep: int = 1) -> Tensor:
        """In place, of a tensor that is staged already."""
        if self.size > ep and tensor.numel():
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=self.timeout)
            with self._explained():
                self.group(ep).allreduce([tensor], options).wait()
        return tensor

    def broadcast_(self, tensor: Tensor, ep: int = 1) -> None:
        """From the first of the replicas."""
        if self.size == ep or not tensor.numel():
            return
        copy = staged(tensor)
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=self.timeout)
        with self._explained():
            self.group(ep).broadcast([copy.view(-1).view(torch.uint8)], options).wait()
        tensor.detach().copy_(copy)

    def gather(self, value: T) -> list[T]:
        """Gives every rank each one's small value."""
        if self.size == 1:
            return [value]
        mine = pickle.dumps(value)
        sizes = torch.zeros(self.size, dtype=torch.int64, device=STAGING)
        sizes[self.rank] = len(mine)
        starts = [0, *accumulate(self.sum_(sizes).tolist())]
        everyones = bytearray(starts[-1])
        everyones[starts[self.rank] : starts[self.rank + 1]] = mine
        self.sum_(torch.frombuffer(everyones, dtype=torch.uint8))
        return [pickle.loads(everyones[a:b]) for a, b in pairwise(starts)]

    def require_same(self, lines: Sequence[str], what: str) -> None:
        """Ranks that went on with different ideas of `what` would mix up their messages."""
        if len(set(self.gather(hashlib.sha256(repr(lines).encode()).digest()))) == 1:
            return
        first, *others = self.gather(list(lines))
        for rank, theirs in enumerate(others, 1):
            for a, b in zip_longest(first, theirs, fillvalue="nothing"):
                if a != b:
                    raise ValueError(
                        f"the ranks differ in {what}: rank 0 has {a} where rank {rank} has {b}; "
                        "make them the same"
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work with no message in it: if it fails on one rank, all raise its cause."""
        try:
            yield
        except Exception as failure:
            kind = next((k for k in _SHARED_KINDS if isinstance(failure, k)), RuntimeError)
            self.gather((kind, str(failure)))
            raise
        news: list[Any] = self.gather(None)
        for rank, failed in enumerate(news):
            if failed:
                raise failed[0](f"rank {rank}: {failed[1]}")
