"""Sends training's GPU tensors by PyTorch's NCCL, queued on the stream without blocking the host.

Everything else goes by gloo. GPU tensors do too, unless the job's default group has NCCL. That is
taken as the user's promise that each rank has its own GPU; otherwise even creating an NCCL group
can fail.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moiety.torch._collectives import Communicator, staged

# Maps (pid, members) to their NCCL group.
_groups: weakref.WeakValueDictionary[tuple[int, range], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)
_started: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
# Maps the job's gloo group to the member ranges that have an NCCL group, with or without this rank.
_created: weakref.WeakKeyDictionary[dist.ProcessGroup, set[range]] = weakref.WeakKeyDictionary()


def make_nccl_groups(comm: Communicator, ep: int) -> None:
    """Creates NCCL groups for all ranks, each EP group and each replica group. Collective."""
    if "nccl" not in dist.get_backend_config():
        return
    ep_groups = [range(first, first + ep) for first in range(0, comm.size, ep)]
    replica_groups = [range(ep_rank, comm.size, ep) for ep_rank in range(ep)]
    created = _created.setdefault(comm.group(1), set())
    for members in (range(comm.size), *ep_groups, *replica_groups):
        if len(members) > 1 and members not in created:
            created.add(members)
            group = dist.new_group(list(members), timedelta(seconds=comm.timeout), backend="nccl")
            if isinstance(group, dist.ProcessGroup):  # only the group's members get a ProcessGroup
                _groups[os.getpid(), members] = group


@dataclass(frozen=True)
class NcclCommunicator(Communicator):
    """Runs `send_recv` and `all_reduce_` in one NCCL group, with that group's timeout."""

    def send_recv(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        messages = [
            dist.P2POp(post, staged(tensor, self.staging), peer, self.group(1))
            for post, listed in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in listed
            if tensor.numel()
        ]
        with self._explaining_failure(), torch.cuda.device(self.staging):
            for work in dist.batch_isend_irecv(messages) if messages else ():
                work.wait()

    def all_reduce_(self, tensor: Tensor, ep: int = 1) -> Tensor:
        with self._explaining_failure():
            dist.all_reduce(tensor, group=self.group(ep))
        return tensor


def communicator_for_device(
    comm: Communicator, device: torch.device, members: range
) -> Communicator:
    """The communicator for tensors on `device`: NCCL's if the members have a group, else `comm`.

    Collective among the members.
    """
    group = _groups.get((os.getpid(), members)) if device.type == "cuda" else None
    if group is None:
        return comm
    nccl = NcclCommunicator(comm.rank, comm.size, comm.timeout, lambda _: group, device)
    # All members must take part in a group's first call, which send_recv does not guarantee.
    if group not in _started:
        nccl.all_reduce_(torch.zeros(1, device=device))
        _started.add(group)
    return nccl
