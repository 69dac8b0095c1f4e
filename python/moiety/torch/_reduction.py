"""Averages gradients in buckets, and starts their all-reduces during the backward pass.

The buckets depend only on which parameters have a gradient on any rank, so the result has the same
bits whether or not a bucket started early. To start early, a pass assumes the buckets of the last
one, in the order in which those became ready, and reduces a copy of each. A rank that lacks a
gradient falls behind the others, and catches up at the end; no rank waits before that. A bucket
that was assumed wrongly, or whose gradients changed after the start on any rank, is reduced again.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from moiety.torch._collectives import STAGING_DEVICE, Communicator, Pending, bucketed, staged
from moiety.torch._mesh import OVERLAPPED
from moiety.torch._nccl import communicator_for_device


@dataclass(frozen=True)
class _Bucket:
    """Parameters whose gradients share an all-reduce. All ranks have the same indices."""

    indices: tuple[int, ...]
    ep: int
    dtype: torch.dtype
    lengths: tuple[int, ...] = field(compare=False)
    device: torch.device = field(compare=False)


class _AllReduce:
    """A bucket's all-reduce, in at least fp32. Without `gradients`, this rank adds zeros."""

    def __init__(
        self, bucket: _Bucket, gradients: Sequence[Tensor], comm: Communicator, in_place: bool
    ) -> None:
        comm = communicator_for_device(comm, bucket.device)
        dtype = torch.promote_types(bucket.dtype, torch.float32)
        parts = [staged(gradient.to_dense(), comm.staging).view(-1) for gradient in gradients]
        if not parts:
            self._flat = torch.zeros(sum(bucket.lengths), dtype=dtype, device=comm.staging)
        else:
            self._flat = (parts[0] if in_place and len(parts) == 1 else torch.cat(parts)).to(dtype)
        self._read = [(gradient, gradient._version) for gradient in gradients]
        self._members = comm.replica_group(bucket.ep)
        self.pending: Pending = comm.start_all_reduce(self._flat, self._members)

    def has_read(self, gradients: Sequence[Tensor | None]) -> bool:
        """Whether these are the gradients that it started with, unchanged."""
        pairs = zip(gradients, self._read, strict=True)
        return all(now is then and then._version == version for now, (then, version) in pairs)

    def write_mean(self, gradients: Sequence[Tensor]) -> None:
        self.pending.wait()
        means = self._flat.div_(len(self._members)).split([g.numel() for g in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))


@dataclass
class _Schedule:
    """The all-reduces that may start early. All ranks have the same owner and buckets.

    A job has one schedule, because the ranks could interleave two models' buckets differently. The
    all-reduces of a backward pass that raised stay in `started`, and the next pass completes them.
    """

    comm: Communicator
    owner: Callable[[], "Reducer | None"] = lambda: None
    buckets: list[_Bucket] = field(default_factory=list)
    needs_agreement: bool = False  # see start_agreed_buckets
    connected: set[int] = field(default_factory=set)  # the `ep` of the groups that NCCL has used
    started: list[_AllReduce] = field(default_factory=list)

    def connect_groups(self) -> None:
        """NCCL's first collective in a group blocks the host, so it must not be an early one."""
        overlapped = replace(self.comm, purpose=OVERLAPPED)
        for bucket in self.buckets:
            comm = communicator_for_device(overlapped, bucket.device)
            if comm is not overlapped and bucket.ep not in self.connected:
                comm.all_reduce_(torch.zeros(1, device=comm.staging), bucket.ep)
                self.connected.add(bucket.ep)

    def start_next(self, gradients: Sequence[Tensor]) -> None:
        comm = replace(self.comm, purpose=OVERLAPPED)
        self.started.append(_AllReduce(self.buckets[len(self.started)], gradients, comm, False))


_schedules: weakref.WeakKeyDictionary[object, _Schedule] = weakref.WeakKeyDictionary()  # by job
_lock = threading.Lock()  # autograd has a thread for each device


def _schedule() -> _Schedule | None:
    return _schedules.get(dist.group.WORLD) if dist.is_initialized() else None


def _maximum(values: list[int], comm: Communicator, members: range) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.int64, device=STAGING_DEVICE)
    comm.start_all_reduce(tensor, members, dist.ReduceOp.MAX).wait()
    return tensor


def start_agreed_buckets(comm: Communicator, ep: int) -> None:
    """Starts the buckets that are ready on all ranks of an expert-parallel group. Collective.

    NCCL can deadlock if two ranks order an all-reduce and an all-to-all differently. So a model
    whose all-to-all uses NCCL starts buckets only here, in the backward pass of its MoE layers.
    """
    with _lock:
        schedule = _schedule()
        owner = schedule.owner() if schedule and schedule.needs_agreement else None
        ready = owner.ready_count(schedule) if owner and schedule else 0
        agreed = -int(_maximum([-ready], comm, comm.ep_group(ep)))
        if owner and schedule:
            owner.start_up_to(schedule, agreed)


class Reducer:
    """Reduces the gradients of one model. `ep_sizes` has the `ep` of each parameter."""

    def __init__(self, starts_early: bool) -> None:
        self._starts_early = starts_early
        self.parameters: Sequence[Tensor] = ()
        self.ep_sizes: Sequence[int] = ()
        self._expected = Counter[int]()  # `_counts` of the last pass
        self.forget_pass()

    def forget_pass(self) -> None:
        self._counts = Counter[int]()  # how often each gradient has been accumulated in this pass
        self._times: dict[int, int] = {}  # the number of each gradient's last accumulation
        self._time = 0

    def accumulated(self, index: int) -> None:
        """Notes that autograd has added to a gradient, and starts the buckets that are ready."""
        with _lock:
            self._counts[index] += 1
            self._times[index] = self._time = self._time + 1
            schedule = _schedule()
            if schedule and schedule.owner() is self and not schedule.needs_agreement:
                self.start_up_to(schedule, self.ready_count(schedule))

    def _fits(self, bucket: _Bucket) -> bool:
        """Whether the bucket's parameters still have the sizes that it was made for."""
        found = [self.parameters[i].numel() for i in bucket.indices if i < len(self.parameters)]
        return tuple(found) == bucket.lengths

    def _gradients(self, bucket: _Bucket) -> list[Tensor]:
        return [g for i in bucket.indices if (g := self.parameters[i].grad) is not None]

    def _is_ready(self, bucket: _Bucket) -> bool:
        return (
            self._starts_early
            and all(self._counts[i] >= max(self._expected[i], 1) for i in bucket.indices)
            and self._fits(bucket)
            and len(self._gradients(bucket)) == len(bucket.indices)
        )

    def ready_count(self, schedule: _Schedule) -> int:
        count = len(schedule.started)
        while count < len(schedule.buckets) and self._is_ready(schedule.buckets[count]):
            count += 1
        return count

    def start_up_to(self, schedule: _Schedule, count: int) -> None:
        for bucket in schedule.buckets[len(schedule.started) : count]:
            schedule.start_next(self._gradients(bucket))

    def _is_outdated(self, schedule: _Schedule, number: int) -> bool:
        bucket = schedule.buckets[number]
        if not self._fits(bucket):
            return True
        gradients = [self.parameters[i].grad for i in bucket.indices]
        return number < len(schedule.started) and not schedule.started[number].has_read(gradients)

    def _make_buckets(self, indices: list[int], longest: list[int], size: int) -> list[_Bucket]:
        """Buckets in about the order of a backward pass. `longest` is equal on all ranks."""
        buckets = []
        for ep in sorted({self.ep_sizes[i] for i in indices} - {size}):
            same_ep = (i for i in reversed(indices) if self.ep_sizes[i] == ep)
            parts = bucketed(same_ep, lambda i: (self.parameters[i].dtype, longest[i]))
            for held in map(sorted, parts):
                first, lengths = (
                    self.parameters[held[0]],
                    [self.parameters[i].numel() for i in held],
                )
                buckets.append(_Bucket(tuple(held), ep, first.dtype, tuple(lengths), first.device))
        return buckets

    def finish(self, comm: Communicator) -> None:
        """Makes each gradient that any rank has the mean over its replicas. Collective."""
        schedule, count = _schedule() or _Schedule(comm), len(self.parameters)
        assumed = schedule.buckets if schedule.owner() is self else []
        local = [int(parameter.grad is not None) for parameter in self.parameters]
        local += [parameter.numel() for parameter in self.parameters]
        local += [self._times.get(index, 1 << 62) for index in range(count)]
        local += [self._is_outdated(schedule, number) for number in range(len(assumed))]
        agreed = _maximum(
            [*local, len(schedule.started), self._starts_early], comm, range(comm.size)
        )
        used, longest, times, outdated, (started, overlaps) = (
            part.tolist() for part in agreed.split([count, count, count, len(assumed), 2])
        )

        indices = [index for index in range(count) if used[index]]
        for parameter in (self.parameters[index] for index in indices):
            gradient = parameter.grad
            parameter.grad = (
                torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            )
        buckets = self._make_buckets(indices, longest, comm.size)
        early = [b for b, o in zip(assumed[:started], outdated, strict=False) if not o]
        valid = set(early) & set(buckets)
        for bucket in assumed[len(schedule.started) : started]:
            schedule.start_next(self._gradients(bucket) if bucket in valid else ())
        if assumed or not started:  # Otherwise another model's backward pass is not finished.
            buckets.sort(key=lambda bucket: max(times[index] for index in bucket.indices))
            by_nccl = any(communicator_for_device(comm, b.device) is not comm for b in buckets)
            agrees = by_nccl and max(self.ep_sizes) > 1
            following = _Schedule(comm, weakref.ref(self), buckets, agrees, schedule.connected)
            if overlaps:
                following.connect_groups()
            _schedules[dist.group.WORLD] = following
        self._expected = self._counts

        for bucket in assumed[:started]:
            all_reduce = schedule.started.pop(0)
            if bucket in valid:
                all_reduce.write_mean(self._gradients(bucket))
            else:
                all_reduce.pending.wait()
        for bucket in (bucket for bucket in buckets if bucket not in valid):
            gradients = self._gradients(bucket)
            _AllReduce(bucket, gradients, comm, True).write_mean(gradients)
