"""Collectives over torch.distributed. Every wait has a timeout, and one process sends nothing.

Tensors may be on any device. They are staged on the device that the process group needs.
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

STAGING_DEVICE = torch.device("cpu")  # the default groups use gloo
BUCKET_BYTES = 32 << 20

# The other ranks re-raise these exceptions with the same type, and any other as a RuntimeError.
_FORWARDED_EXCEPTIONS = (
    FileNotFoundError,
    FileExistsError,
    OSError,
    MemoryError,
    TypeError,
    ValueError,
)

T = TypeVar("T")


def staged(tensor: Tensor, device: torch.device = STAGING_DEVICE) -> Tensor:
    """The tensor, contiguous and on the device from which a process group can send it."""
    return tensor.detach().to(device).contiguous()


def bucketed(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> Iterator[list[T]]:
    """Groups the items into buckets of one dtype and at most BUCKET_BYTES, to send each at once."""
    open_buckets: dict[torch.dtype, tuple[list[T], int]] = {}
    for item in items:
        tensor = tensor_of(item)
        bucket, size = open_buckets.get(tensor.dtype, ([], 0))
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        open_buckets[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in open_buckets.values())


@dataclass(frozen=True)
class Communicator:
    """This rank and its process groups.

    A method that takes `ep` acts on `replica_group(ep)`, which for the default of 1 is all ranks.
    """

    rank: int = 0
    size: int = 1
    timeout: float = 0
    group: Callable[[int], Any] = lambda ep: None
    staging: torch.device = STAGING_DEVICE

    def replica_group(self, ep: int) -> range:
        """The ranks that hold the same experts as this one. For ep=1 that is all ranks."""
        return range(self.rank % ep, self.size, ep)

    def ep_group(self, ep: int) -> range:
        """The consecutive ranks, this one included, that together hold one copy of the experts."""
        first = self.rank - self.rank % ep
        return range(first, first + ep)

    @contextmanager
    def _explaining_failure(self, peer: int | None = None) -> Iterator[None]:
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

    def send_recv(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Sends and receives (peer, tensor) pairs. Both peers must list them in the same order.

        The tensors in `receives` must be on the staging device.
        """
        group = self.group(1)
        posted: list[tuple[int, Any]] = []
        for post, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in ((p, staged(t)) for p, t in messages if t.numel()):
                with self._explaining_failure(peer):
                    posted.append((peer, post(tensor, peer, group)))
        for peer, work in posted:
            with self._explaining_failure(peer):
                work.wait(timedelta(seconds=self.timeout))

    def all_reduce_(self, tensor: Tensor, ep: int = 1) -> Tensor:
        """Sums in place. The tensor must be on the staging device."""
        if self.size > ep and tensor.numel():
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=self.timeout)
            with self._explaining_failure():
                self.group(ep).allreduce([tensor], options).wait()
        return tensor

    def broadcast_(self, tensor: Tensor, ep: int = 1) -> None:
        """Broadcasts in place, from the first replica."""
        if self.size == ep or not tensor.numel():
            return
        copy = staged(tensor)
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, timedelta(seconds=self.timeout)
        with self._explaining_failure():
            self.group(ep).broadcast([copy.view(-1).view(torch.uint8)], options).wait()
        tensor.detach().copy_(copy)

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. The values must be small and picklable."""
        if self.size == 1:
            return [value]
        pickled = pickle.dumps(value)
        sizes = torch.zeros(self.size, dtype=torch.int64, device=STAGING_DEVICE)
        sizes[self.rank] = len(pickled)
        starts = [0, *accumulate(self.all_reduce_(sizes).tolist())]
        gathered = bytearray(starts[-1])
        gathered[starts[self.rank] : starts[self.rank + 1]] = pickled
        self.all_reduce_(torch.frombuffer(gathered, dtype=torch.uint8))
        return [pickle.loads(gathered[a:b]) for a, b in pairwise(starts)]

    def require_same(self, lines: Sequence[str], what: str) -> None:
        """Raises on all ranks unless `lines` are equal on all. `what` names them in the message.

        Ranks that disagree would go on to mismatch their collectives.
        """
        if len(set(self.all_gather_object(hashlib.sha256(repr(lines).encode()).digest()))) == 1:
            return
        first, *others = self.all_gather_object(list(lines))
        for rank, theirs in enumerate(others, 1):
            for a, b in zip_longest(first, theirs, fillvalue="nothing"):
                if a != b:
                    raise ValueError(
                        f"the ranks differ in {what}: rank 0 has {a} where rank {rank} has {b}; "
                        "make them the same"
                    )

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, all ranks raise. The block must not communicate."""
        try:
            yield
        except Exception as failure:
            kind = next((k for k in _FORWARDED_EXCEPTIONS if isinstance(failure, k)), RuntimeError)
            self.all_gather_object((kind, str(failure)))
            raise
        outcomes: list[Any] = self.all_gather_object(None)
        for rank, failed in enumerate(outcomes):
            if failed:
                raise failed[0](f"rank {rank}: {failed[1]}")
