"""Averaging a model's gradients over the ranks, once a backward pass is over.

An expert's gradient arrives summed over the `ep` ranks whose tokens it took, and is divided by that
as it arrives. What then remains, for experts and all else, is a mean over replicas. That leaves
alone what is equal on them already, so gradients may accumulate over any number of passes.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from moiety.torch._mesh import Mesh, ranks_of
from moiety.torch._nccl import nearest
from moiety.torch._ranks import STAGING, Ranks, buckets, staged
from moiety.torch._replicas import drift_error, first_drifted, is_sharded_by_fsdp
from moiety.torch._shard_gradients import spread_overflow
from moiety.torch._tensors import uncompiled
from moiety.torch._weights import Experts

ATTRIBUTE = "_moiety_synchroniser"

live_synchronisers: "weakref.WeakSet[Synchroniser]" = weakref.WeakSet()


def renew_hooks() -> None:
    """For a model that is entered through its parts, so that its own forward hooks never run."""
    for sync in list(live_synchronisers):
        if (model := sync.model()) is not None:
            sync.renew(model)


def renew_stale_hooks() -> None:
    """For one that has been given parameters, as by PEFT, whose wrapper also skips those hooks."""
    for sync in list(live_synchronisers):
        if sync.is_stale and (model := sync.model()) is not None:
            sync.follow(model)


def _mark_stale(*_: object) -> None:
    for sync in list(live_synchronisers):
        sync.is_stale = True


nn.modules.module.register_module_module_registration_hook(_mark_stale)
nn.modules.module.register_module_parameter_registration_hook(_mark_stale)


def is_parallelized(parameter: Tensor) -> bool:
    return any(id(parameter) in sync.ids for sync in list(live_synchronisers))


def name_of(parameter: Tensor | None) -> str:
    """For a message."""
    for model in filter(lambda m: m is not None, [s.model() for s in live_synchronisers]):
        for name, candidate in model.named_parameters():
            if candidate is parameter:
                return str(name)
    return "a parameter" + ("" if parameter is None else f" of shape {tuple(parameter.shape)}")


def refuse_fsdp(parameters: Iterable[Tensor]) -> None:
    if any(map(is_sharded_by_fsdp, parameters)):
        raise NotImplementedError(
            "FSDP has sharded parameters of this model, and moiety.torch's parallelize, "
            "clip_grad_norm_, save and load need them whole; leave FSDP out, or with ep=1 use "
            "PyTorch's own functions in their place"
        )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _average(gradients: list[Tensor], ranks: Ranks, ep: int) -> None:
    for bucket in buckets(gradients, lambda gradient: gradient):
        way = nearest(ranks, bucket[0].device, ranks.replicas(ep))
        parts = [staged(gradient, way.staging).view(-1) for gradient in bucket]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        way.sum_(flat, ep).div_(ranks.size // ep)
        for gradient, mean in zip(bucket, flat.split([len(p) for p in parts]), strict=True):
            gradient.copy_(mean.view(gradient.shape))


class Synchroniser:
    """Lies in the model and is copied with it. Hooks on tensors are not, so a copy sets its own."""

    def __init__(self, model: nn.Module, mesh: Mesh | None) -> None:
        self.__setstate__(
            {"model": model, "mesh": mesh, "parameters": [], "ep_sizes": [], "handles": []}
        )
        self.renew(model)
        self.handles = [
            model.register_forward_pre_hook(self._before_forward),
            model.register_forward_hook(self._after_forward),
            model.register_load_state_dict_post_hook(self.renew),
        ]
        vars(model).update({ATTRIBUTE: self, "no_sync": self.no_sync})

    def __getstate__(self) -> dict[str, Any]:
        names = ("mesh", "parameters", "ep_sizes", "handles")
        return {"model": self.model(), **{name: vars(self)[name] for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["model"]  # None in a shallow copy that has outlived it
        self.model: Callable[[], Any] = (lambda: None) if model is None else weakref.ref(model)
        self.mesh: Mesh | None = state["mesh"]
        self.handles = state["handles"]
        self._hooks: list[RemovableHandle] = []
        self._paused = self._accumulates = self.is_stale = False
        self._queued: Callable[[], object] = lambda: None
        self._watch(state["parameters"], state["ep_sizes"])
        live_synchronisers.add(self)

    def leave(self, model: nn.Module) -> None:
        self._watch([], [])
        live_synchronisers.discard(self)
        for handle in self.handles:
            handle.remove()
        del vars(model)[ATTRIBUTE], vars(model)["no_sync"]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here leave their gradients for the next one outside to average."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def renew(self, model: nn.Module, *_: object) -> None:
        """Converting or loading a model can replace its parameters, or swap their contents."""
        parameters = list(model.parameters())
        refuse_fsdp(parameters)
        ep_sizes = {
            id(parameter): module.ep
            for module in model.modules()
            if isinstance(module, Experts)
            for parameter in module.sharded_parameters()
        }
        self._watch(parameters, [ep_sizes.get(id(parameter), 1) for parameter in parameters])

    def follow(self, model: nn.Module) -> None:
        if set(map(id, model.parameters())) != self.ids:
            self.renew(model)
        self.is_stale = False

    def _watch(self, parameters: list[nn.Parameter], ep_sizes: list[int]) -> None:
        for hook in self._hooks:
            hook.remove()
        self.parameters, self.ep_sizes, self._hooks = parameters, ep_sizes, []
        self.ids = set(map(id, parameters))
        self._checks = 0
        me = weakref.ref(self)

        def divide(ep: int, gradient: Tensor) -> Tensor:
            return gradient / ep if me() else gradient

        def accumulated(_: Tensor) -> None:
            if sync := me():
                sync._accumulates = True
                sync._queue()

        for parameter, ep in zip(parameters, ep_sizes, strict=True):
            can_learn = parameter.is_floating_point() or parameter.is_complex()
            if not can_learn or parameter.is_inference():
                continue
            learns = parameter.requires_grad  # a frozen one may be thawed, but takes no hook
            parameter.requires_grad_(True)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(accumulated))
            if ep > 1:
                self._hooks.append(
                    parameter.register_hook(unserializable_hook(partial(divide, ep)))
                )
            for hooks in ("_post_accumulate_grad_hooks", "_backward_hooks"):
                if (known := getattr(parameter, hooks)) is not None:
                    setattr(parameter, hooks, known)  # or swapped contents would not call them
            parameter.requires_grad_(learns)

    @uncompiled
    def _before_forward(self, model: nn.Module, _: object) -> None:
        self.follow(model)

    @uncompiled
    def _after_forward(self, model: nn.Module, _: object, output: object) -> None:
        """Queued from here, the averaging comes after the whole backward pass. From a parameter, it
        would come after each of the inner ones that reentrant checkpointing makes."""
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._queue())

    def _queue(self) -> None:
        # True in a plain backward(), even if it reaches no parameter on this rank.
        self._accumulates |= torch.autograd._is_checkpoint_valid()
        # Only autograd holds the callback, and drops it even if the pass fails.
        if self._queued() is None:
            callback = partial(self._finish)
            self._queued = weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    @torch.no_grad()
    def _finish(self) -> None:
        accumulates, self._accumulates, self._queued = self._accumulates, False, lambda: None
        if self._paused or not accumulates:
            return
        ranks = ranks_of(self.mesh)
        if ranks.size == 1:
            return
        self._require_no_drift(ranks)
        present = [parameter.grad is not None for parameter in self.parameters]
        anywhere = ranks.sum_(torch.tensor(present, dtype=torch.int32, device=STAGING)).tolist()
        by_ep = defaultdict(list)
        for parameter, ep, used in zip(self.parameters, self.ep_sizes, anywhere, strict=True):
            if not used:
                continue
            gradient = parameter.grad
            parameter.grad = (
                torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            )
            by_ep[ep].append(parameter.grad)
        for ep, gradients in by_ep.items():
            if ranks.size > ep:
                _average(gradients, ranks, ep)
        spread_overflow(self.parameters, self.ep_sizes, ranks)

    def _require_no_drift(self, ranks: Ranks) -> None:
        """The first check of these parameters takes all their elements, and later ones a window."""
        replicated = list(zip(self.parameters, self.ep_sizes, strict=True))
        index = first_drifted(replicated, ranks, self._checks or None)
        if index is not None:
            raise drift_error(name_of(self.parameters[index] if index < len(replicated) else None))
        self._checks += 1
