"""Training's messages between GPUs, by PyTorch's NCCL. They are queued, and no host waits for them.

All else goes by gloo, and so do these where ranks share a GPU, which NCCL refuses.
"""

import hashlib
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moiety.torch._ranks import STAGING, Ranks, staged

# By process and members. A group starts NCCL only when it is first used.
_groups: weakref.WeakValueDictionary[tuple[int, range], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)
_usable: weakref.WeakKeyDictionary[dist.ProcessGroup, bool] = weakref.WeakKeyDictionary()
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, set[range]] = weakref.WeakKeyDictionary()


def make_nccl_groups(ranks: Ranks, ep: int) -> None:
    """Collective: for all ranks, each team and each set of replicas, if every rank sees a GPU."""
    if not all(ranks.gather(dist.is_nccl_available() and torch.cuda.device_count() > 0)):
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


def _gpus_differ(ranks: Ranks, device: torch.device, members: range) -> bool:
    """NCCL_HOSTID can tell NCCL that two ranks on one GPU are on different hosts."""
    name = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
    digest = torch.tensor(list(hashlib.sha256(name.encode()).digest()), device=STAGING)
    others = [(rank, digest.clone()) for rank in members if rank != ranks.rank]
    ranks.exchange([(rank, digest) for rank, _ in others], others)
    return len(torch.stack([digest, *(d for _, d in others)]).unique(dim=0)) == len(members)


def nearest(ranks: Ranks, device: torch.device, members: range) -> Ranks:
    """The way between the members for tensors on this device. Collective among them."""
    group = _groups.get((os.getpid(), members)) if device.type == "cuda" else None
    if group is None:
        return ranks
    direct = GpuRanks(ranks.rank, ranks.size, ranks.timeout, lambda _: group, device)
    if group not in _usable:
        _usable[group] = _gpus_differ(ranks, device, members)
        if _usable[group]:  # all members must be in its first call, and an exchange may lack some
            direct.sum_(torch.zeros(1, device=device))
    return direct if _usable[group] else ranks
