"""What a layer's router has done since its losses were last read. No copy or pickle has any of it.

Reentrant checkpointing runs a forward pass with no graph, and again with one during backward. The
first pass's sums are then a leaf. Their gradient is noted before the replay, which is known by
having the very same sums, and takes the gradient over.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from moiety._native import COUNT_CHOSEN
from moiety.torch._engine import Fate

_tracker = ModuleTracker()
_Debts = dict[tuple[int, ...], list[Fate]]  # passes that are owed a gradient, by their fingerprint


def in_backward() -> bool:
    return bool(_tracker.is_bw)


def _will_be_replayed() -> bool:
    """Forward-mode gradients are off within an autograd.Function, and not under no_grad."""
    return not (
        torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
        or torch._C._is_fwd_grad_enabled()
    )


class Standing(enum.IntEnum):
    """Only training passes pile up, and only those of the highest standing are read."""

    NO_GRADIENT = 0
    EVALUATION = 1
    TRAINING = 2


@dataclass
class Entry:
    sums: Tensor
    counts: Tensor
    tokens: int
    top_k: int
    fate: Fate
    versions: tuple[int, ...]  # of the weights; once they change, the pass cannot go backward
    device: torch.device  # of the pass; its sums and counts are on the host
    standing: Standing = Standing.NO_GRADIENT
    awaits_replay: bool = False
    owe: Callable[[Tensor], None] | None = None  # takes its sums' gradient, if it awaits one
    read_for: set[str] = field(default_factory=set)

    def fingerprint(self) -> tuple[int, ...]:
        return (*self.sums.detach().view(torch.int32).tolist(), *self.counts.flatten().tolist())


def _owe(owed: _Debts, key: tuple[int, ...], fate: Fate, gradient: Tensor) -> None:
    if fate.differentiated:
        raise RuntimeError(
            "under reentrant checkpointing, a router loss cannot go backward after the layer has; "
            "add it to the task's loss, or pass use_reentrant=False"
        )
    debts = owed.setdefault(key, [])
    if fate.owed is not None and any(other is fate for other in debts):
        fate.owed = fate.owed + gradient
    else:
        fate.owed = gradient
        debts.append(fate)
    # Autograd drops this if the pass fails, as when memory runs out and the step is tried again.
    torch.autograd.Variable._execution_engine.queue_callback(partial(setattr, fate, "is_due", True))


class Ledger:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._replays: list[Entry] = []  # for a loss that a checkpointed function reads itself
        self._owed: _Debts = {}
        self.latest: Tensor | None = None  # the counts
        self.loads: Tensor | None = None  # choices in training since the biases were updated

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Ledger, ()

    def add(self, entry: Entry, training: bool) -> None:
        if in_backward():
            self._settle(entry)
            return
        is_unpaid = any(fate.is_due for debts in self._owed.values() for fate in debts)
        self._owed.clear()
        if is_unpaid:
            raise NotImplementedError(
                "a router loss went backward without its layer, so under reentrant checkpointing "
                "it gave no gradient; add it to the task's loss, or pass use_reentrant=False"
            )
        self._replays.clear()
        entry.awaits_replay = _will_be_replayed()
        if entry.awaits_replay or entry.sums.requires_grad:
            entry.standing = Standing.TRAINING if training else Standing.EVALUATION
        self._entries = [
            earlier
            for earlier in self._entries
            if earlier.standing == Standing.TRAINING
            and earlier.versions == entry.versions
            and not (earlier.read_for or earlier.fate.differentiated)
        ]
        self._entries.append(entry)
        self.latest = entry.counts
        if training and (entry.awaits_replay or torch.is_grad_enabled()):
            chosen = entry.counts[COUNT_CHOSEN].long()
            self.loads = chosen if self.loads is None else self.loads + chosen

    def has_trained(self, versions: tuple[int, ...]) -> bool:
        """Whether a pass has gone backward, and the weights have changed to `versions` since."""
        return any(e.fate.differentiated and e.versions != versions for e in self._entries)

    def _settle(self, replay: Entry) -> None:
        self._replays.append(replay)
        if _will_be_replayed():  # one checkpoint within another
            return
        key = replay.fingerprint()
        if self._owed.get(key):
            replay.fate.owed = self._owed[key].pop(0).owed
        for entry in self._entries:
            if entry.awaits_replay and entry.fingerprint() == key:
                entry.fate.differentiated = True

    def take(self, loss: str) -> list[Entry]:
        """The passes that this loss has not been read for."""
        entries = self._replays if in_backward() and self._replays else self._entries
        best = max((entry.standing for entry in entries), default=0)
        taken = [e for e in entries if e.standing == best and loss not in e.read_for]
        for entry in taken:
            if entry.awaits_replay and not entry.sums.requires_grad:
                entry.owe = partial(_owe, self._owed, entry.fingerprint(), entry.fate)
                entry.sums.requires_grad_()
            entry.read_for.add(loss)
        return taken
