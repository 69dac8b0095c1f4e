"""Training's messages between GPUs, by PyTorch's NCCL. They are queued, and no host waits for them.

All else goes by gloo. So do these unless the job's default group has NCCL, which is the program's
word that each rank has a GPU of its own: merely making a group of NCCL's can fail otherwise.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moiety.torch._ranks import Ranks, staged

# By process and members.
_groups: weakref.WeakValueDictionary[tuple[int, range], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)
_started: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
# By the job's group of gloo's. It also has those that this rank is no member of.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, set[range]] = weakref.WeakKeyDictionary()


def make_nccl_groups(ranks: Ranks, ep: int) -> None:
    """Collective: for all ranks, each team and each set of replicas."""
    if "nccl" not in dist.get_backend_config():
        return
    teams = [range(first, first + ep) for first in range(0, ranks.size, ep)]
    replicas = [range(place, ranks.size, ep) for place in range(ep)]
    made = _made.setdefault(ranks.group(1), set())
    for members in (range(ranks.size), *teams, *replicas):
        if len(members) > 1 and members not in made:
            made.add(members)
            group = dist.new_group(list(members), timedelta(seconds=ranks.timeout), backend="nccl")
            if isinstance(group, dist.ProcessGroup):  # on its members
                _groups[os.getpid(), members] = group


@dataclass(frozen=True)
class GpuRanks(Ranks):
    """For `exchange` and `sum_` within one group, which has the deadline."""

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        messages = [
            dist.P2POp(post, staged(tensor, self.staging), peer, self.group(1))
            for post, listed in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in listed
            if tensor.numel()
        ]
        with self._explained(), torch.cuda.device(self.staging):
            for work in dist.batch_isend_irecv(messages) if messages else ():
                work.wait()

    def sum_(self, tensor: Tensor, ep: int = 1) -> Tensor:
        with self._explained():
            dist.all_reduce(tensor, group=self.group(ep))
        return tensor


def nearest(ranks: Ranks, device: torch.device, members: range) -> Ranks:
    """The way between the members for tensors on this device. Collective among them."""
    group = _groups.get((os.getpid(), members)) if device.type == "cuda" else None
    if group is None:
        return ranks
    direct = GpuRanks(ranks.rank, ranks.size, ranks.timeout, lambda _: group, device)
    if (
        group not in _started
    ):  # all members must be in its first call, and an exchange may lack some
        direct.sum_(torch.zeros(1, device=device))
        _started.add(group)
    return direct
