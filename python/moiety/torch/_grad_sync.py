"""Averages a model's gradients over the ranks in each backward pass.

An expert's gradient arrives summed over the `ep` ranks that sent it tokens, and a hook divides it
by `ep`. After that, every gradient only needs a mean over its replicas. The mean does not change a
part that is equal on all replicas already, so gradients can accumulate over any number of passes.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from moiety.torch._collectives import Communicator
from moiety.torch._expert_shard import ExpertShard
from moiety.torch._mesh import Mesh, communicator_of
from moiety.torch._reduction import Reducer
from moiety.torch._replicas import drift_error, first_drifted, is_sharded_by_fsdp
from moiety.torch._shard_gradients import propagate_overflow
from moiety.torch._tensors import uncompiled

SYNC_ATTRIBUTE = "_moiety_grad_sync"

live_gradient_syncs: "weakref.WeakSet[GradientSync]" = weakref.WeakSet()


def reinstall_hooks() -> None:
    """Re-hooks all models. If only submodules are called, a model's own forward hooks never run."""
    for sync in list(live_gradient_syncs):
        if (model := sync.model()) is not None:
            sync.reinstall(model)


def reinstall_stale_hooks() -> None:
    """Re-hooks models that have gained parameters. PEFT's wrapper skips their forward hooks."""
    for sync in list(live_gradient_syncs):
        if sync.is_stale and (model := sync.model()) is not None:
            sync.reinstall_if_changed(model)


def _mark_stale(*_: object) -> None:
    for sync in list(live_gradient_syncs):
        sync.is_stale = True


nn.modules.module.register_module_module_registration_hook(_mark_stale)
nn.modules.module.register_module_parameter_registration_hook(_mark_stale)


def is_parallelized(parameter: Tensor) -> bool:
    return any(id(parameter) in sync.ids for sync in list(live_gradient_syncs))


def name_of(parameter: Tensor | None) -> str:
    """A parameter's name, for an error message."""
    for model in filter(lambda m: m is not None, [s.model() for s in live_gradient_syncs]):
        for name, candidate in model.named_parameters():
            if candidate is parameter:
                return str(name)
    return "a parameter" + ("" if parameter is None else f" of shape {tuple(parameter.shape)}")


def refuse_fsdp(parameters: Iterable[Tensor]) -> None:
    if any(map(is_sharded_by_fsdp, parameters)):
        raise NotImplementedError(
            "FSDP has sharded parameters of this model, and moiety.torch's parallelize, "
            "clip_grad_norm_, save and load need them unsharded; leave FSDP out, or with ep=1 use "
            "PyTorch's own functions in their place"
        )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


class GradientSync:
    """Holds the hooks that parallelize installs.

    It is an attribute of the model, and is copied with it. PyTorch does not copy hooks on tensors,
    so a copy installs its own.
    """

    def __init__(self, model: nn.Module, mesh: Mesh | None, overlap: bool) -> None:
        self.__setstate__(
            {"model": model, "mesh": mesh, "parameters": [], "ep_sizes": [], "handles": []}
            | {"overlap": overlap}
        )
        self.reinstall(model)
        self.handles = [
            model.register_forward_pre_hook(self._before_forward),
            model.register_forward_hook(self._after_forward),
            model.register_load_state_dict_post_hook(self.reinstall),
        ]
        vars(model).update({SYNC_ATTRIBUTE: self, "no_sync": self.no_sync})

    def __getstate__(self) -> dict[str, Any]:
        names = ("mesh", "overlap", "parameters", "ep_sizes", "handles")
        return {"model": self.model(), **{name: vars(self)[name] for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["model"]  # None in a shallow copy that has outlived the model
        self.model: Callable[[], Any] = (lambda: None) if model is None else weakref.ref(model)
        self.mesh: Mesh | None = state["mesh"]
        self.handles = state["handles"]
        self._hooks: list[RemovableHandle] = []
        self.overlap: bool = state.get("overlap", True)
        self._reducer = Reducer(self.overlap)
        self._paused = self._accumulates = self.is_stale = False
        self._queued: Callable[[], object] = lambda: None
        self._hook_parameters(state["parameters"], state["ep_sizes"])
        live_gradient_syncs.add(self)

    def remove_from(self, model: nn.Module) -> None:
        self._hook_parameters([], [])
        live_gradient_syncs.discard(self)
        for handle in self.handles:
            handle.remove()
        del vars(model)[SYNC_ATTRIBUTE], vars(model)["no_sync"]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Skips the gradient all-reduce. The next backward pass outside this context does it."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def reinstall(self, model: nn.Module, *_: object) -> None:
        """Hooks the current parameters. Converting or loading a model can replace or swap them."""
        parameters = list(model.parameters())
        refuse_fsdp(parameters)
        ep_sizes = {
            id(parameter): module.ep
            for module in model.modules()
            if isinstance(module, ExpertShard)
            for parameter in module.sharded_parameters()
        }
        self._hook_parameters(
            parameters, [ep_sizes.get(id(parameter), 1) for parameter in parameters]
        )

    def reinstall_if_changed(self, model: nn.Module) -> None:
        if set(map(id, model.parameters())) != self.ids:
            self.reinstall(model)
        self.is_stale = False

    def _hook_parameters(self, parameters: list[nn.Parameter], ep_sizes: list[int]) -> None:
        for hook in self._hooks:
            hook.remove()
        self.parameters, self.ep_sizes, self._hooks = parameters, ep_sizes, []
        self._reducer.parameters, self._reducer.ep_sizes = parameters, ep_sizes
        self.ids = set(map(id, parameters))
        self._checks = 0
        weak_self = weakref.ref(self)

        def divide(ep: int, gradient: Tensor) -> Tensor:
            return gradient / ep if weak_self() else gradient

        def accumulated(index: int, parameter: Tensor) -> None:
            if sync := weak_self():
                sync._accumulates = True
                sync._queue_all_reduce()
                # Another hook could still change the gradient unnoticed, through `.data`.
                if not sync._paused and len(parameter._post_accumulate_grad_hooks or ()) == 1:
                    sync._reducer.accumulated(index)

        for index, (parameter, ep) in enumerate(zip(parameters, ep_sizes, strict=True)):
            is_differentiable = parameter.is_floating_point() or parameter.is_complex()
            if not is_differentiable or parameter.is_inference():
                continue
            trainable = parameter.requires_grad  # hook frozen ones too, as they may be unfrozen
            parameter.requires_grad_(True)
            self._hooks.append(
                parameter.register_post_accumulate_grad_hook(partial(accumulated, index))
            )
            if ep > 1:
                self._hooks.append(
                    parameter.register_hook(unserializable_hook(partial(divide, ep)))
                )
            for hooks in ("_post_accumulate_grad_hooks", "_backward_hooks"):
                if (known := getattr(parameter, hooks)) is not None:
                    setattr(parameter, hooks, known)  # re-attaches the hooks after swap_tensors
            parameter.requires_grad_(trainable)

    @uncompiled
    def _before_forward(self, model: nn.Module, _: object) -> None:
        self.reinstall_if_changed(model)

    @uncompiled
    def _after_forward(self, model: nn.Module, _: object, output: object) -> None:
        """Queues the all-reduce from the output, so that it runs after the outermost backward pass.

        Queued from a parameter, it would run after each inner pass of reentrant checkpointing.
        """
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._queue_all_reduce())

    def _queue_all_reduce(self) -> None:
        # True in a plain backward(), even if it reaches no parameter on this rank.
        self._accumulates |= torch.autograd._is_checkpoint_valid()
        # Only autograd holds the callback, and drops it even if the pass fails.
        if self._queued() is None:
            callback = partial(self._all_reduce_gradients)
            self._queued = weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    @torch.no_grad()
    def _all_reduce_gradients(self) -> None:
        accumulates, self._accumulates, self._queued = self._accumulates, False, lambda: None
        if self._paused or not accumulates:
            return
        comm = communicator_of(self.mesh)
        if comm.size > 1:
            self._require_no_drift(comm)
            self._reducer.finish(comm)
            propagate_overflow(self.parameters, self.ep_sizes, comm)
        self._reducer.forget_pass()

    def _require_no_drift(self, comm: Communicator) -> None:
        """Compares the parameters' replicas: all elements at first, and later one window."""
        replicated = list(zip(self.parameters, self.ep_sizes, strict=True))
        index = first_drifted(replicated, comm, self._checks or None)
        if index is not None:
            raise drift_error(name_of(self.parameters[index] if index < len(replicated) else None))
        self._checks += 1
