"""The process groups of this job, and finding the rank that a failed collective waited for."""

import json
import os
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

ROLL_CALL_SECONDS = 3
LAST_SUSPECT_SECONDS = 1

# Maps (pid, backend, purpose, members) to a group of this rank. The references are weak because
# torch.distributed owns the groups, and a forked child cannot use its parent's groups.
_groups: weakref.WeakValueDictionary[tuple[int, str, str, range], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)
# Maps the job's default group to the groups that have been made, with or without this rank.
_made: weakref.WeakKeyDictionary[object, set[tuple[str, str, range]]] = weakref.WeakKeyDictionary()


def group_containing(rank: int, stride: int, size: int, ranks: int) -> range:
    """A rank's group, among groups of `size` members that are `stride` apart."""
    first = rank - rank % (stride * size) + rank % stride
    return range(first, min(first + stride * size, ranks), stride)


def make_groups(
    stride: int, size: int, timeout: float, backend: str = "gloo", purpose: str = ""
) -> None:
    """Divides the ranks as group_containing does, and makes the missing groups. Collective.

    The members of a group must start its collectives in one order. Collectives that have no fixed
    order among each other need different purposes, and so get different groups.
    """
    ranks, made = dist.get_world_size(), _made.setdefault(dist.group.WORLD, set())
    for members in dict.fromkeys(group_containing(r, stride, size, ranks) for r in range(ranks)):
        if len(members) > 1 and (backend, purpose, members) not in made:
            group = dist.new_group(list(members), timedelta(seconds=timeout), backend=backend)
            made.add((backend, purpose, members))
            if isinstance(group, dist.ProcessGroup):  # only the group's members get a ProcessGroup
                _groups[os.getpid(), backend, purpose, members] = group


def find_group(
    members: range, backend: str = "gloo", purpose: str = ""
) -> dist.ProcessGroup | None:
    return _groups.get((os.getpid(), backend, purpose, members)) if dist.is_initialized() else None


def find_silent_ranks(rank: int, peers: list[int], timed_out: bool) -> tuple[list[int], bool]:
    """Returns the ranks that this one waited for in the end, and whether any wait has timed out.

    A failed collective does not say which rank was missing. But a peer that was only waiting fails
    too, and each rank that fails lists its own peers in the job's store.
    """
    found = [(peers, timed_out)]

    def ask() -> None:
        with suppress(RuntimeError):
            store = dist.distributed_c10d._get_default_store()
            if timed_out:
                store.set("moiety/timed_out", "")
            store.set(f"moiety/failed/{rank}", json.dumps(peers))
            failed, silent, end = {rank}, set(peers), deadline
            while silent and time.monotonic() < end:
                time.sleep(0.05)
                for peer in [peer for peer in silent if store.check([f"moiety/failed/{peer}"])]:
                    failed.add(peer)
                    end = deadline
                    silent.update(json.loads(store.get(f"moiety/failed/{peer}")))
                silent -= failed
                found.append((sorted(silent), store.check(["moiety/timed_out"])))
                if len(silent) == 1:
                    end = min(end, time.monotonic() + LAST_SUSPECT_SECONDS)

    # The store's host may be the frozen rank, and a call to the store takes no timeout.
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(ROLL_CALL_SECONDS)
    return found[-1]
