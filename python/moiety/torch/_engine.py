"""The C engine's MoE layer and block under autograd. They work in PyTorch's memory, on its threads.

All that backward needs is in saved tensors, which checkpointing may drop and offloading may move.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moiety import _native
from moiety._native import (
    APPLY,
    BACKWARD,
    COUNT_KINDS,
    ROUTE,
    Buffer,
    LayerCall,
    TensorPointers,
    library,
)
from moiety.torch._devices import HOST, engine_on, multiplies_in_bf16
from moiety.torch._link import Link
from moiety.torch._ranks import Ranks
from moiety.torch._tensors import (
    check_tensor,
    draw_seed,
    empty,
    floats,
    places_of,
    uncompiled,
    world_rank,
)

_NOWHERE = 64  # the address of an empty tensor: to C, null means that there is none


def _sink(field: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The engine writes the large products' weight gradients, and adds to the others."""
    room = empty(*shape, device=device)
    return room if field in ("up", "down", "qkv", "out") else room.zero_()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr() or _NOWHERE


@dataclass
class Fate:
    """What becomes of a forward pass. It has no tie to the graph, which can therefore hold it."""

    differentiated: bool = False
    owed: Tensor | None = None  # a gradient of the sums that came by another way
    is_due: bool = False  # the backward pass that brought it has ended


Weights = dict[str, tuple[str, tuple[int, ...], Tensor]]  # by field: a name, a shape, the tensor


@dataclass(frozen=True)
class Request:
    """Fields of a call, by their kind."""

    settings: dict[str, float]
    weights: Weights
    indices: dict[str, Tensor]  # of int32, on the host

    def within(self, outer: "Request") -> "Request":
        return Request(
            self.settings | outer.settings,
            self.weights | outer.weights,
            self.indices | outer.indices,
        )


@dataclass(frozen=True)
class Recipe:
    """All that a call has but the tensors which autograd follows."""

    settings: dict[str, float]
    weights: dict[str, tuple[str, tuple[int, ...]]]
    indices: dict[str, Tensor]
    selection_bias: Tensor | None
    held: int  # experts on this rank
    ranks: Ranks
    fate: Fate


class _Pass:
    """A call, and the tensors that it points into."""

    def __init__(self, recipe: Recipe, x: Tensor, weights: tuple[Tensor, ...]) -> None:
        self.device = x.device
        self.call = LayerCall(**recipe.settings, gpu=x.is_cuda)
        self.link = Link(recipe.ranks if self.call.ep > 1 else Ranks())
        self.call.world = self.link.handle
        if x.is_cuda and self.call.ep > 1:
            self.call.direct = self.link.between_gpus(x.device, recipe.ranks.team(self.call.ep))
        self.shape = self.call.tokens, self.call.width * (1 + self.call.two_streams)
        self._alive: list[Tensor | None] = []
        self.point("x", floats("the input", x, self.shape, x.device))
        for (field, (name, shape)), weight in zip(recipe.weights.items(), weights, strict=True):
            self.point(field, floats(name, weight, shape, x.device))
        for field, indices in recipe.indices.items():
            where = HOST if field == "starts" else x.device
            setattr(self.call, field, self.keep(indices.to(where, non_blocking=True)))

    def keep(self, tensor: Tensor | None) -> int | None:
        self._alive.append(tensor)
        return _address(tensor)

    def point(self, field: str, value: Tensor | None) -> None:
        setattr(self.call, field, TensorPointers(self.keep(value)))

    def point_gradient(self, field: str, gradient: Tensor) -> Tensor:
        getattr(self.call, field).grad = self.keep(gradient)
        return gradient

    def measure(self, stage: int) -> None:
        _native.call(library.moiety_py_layer, ctypes.byref(self.call), stage, True)

    def lend(self, field: str, memory: Tensor | None = None) -> Tensor:
        """Gives a field the memory that was measured for it: this, or new."""
        size = getattr(self.call, field).bytes
        if memory is None:
            memory = empty(size, dtype=torch.uint8, device=self.device)
        memory = intact(memory, torch.uint8, self.device)
        if memory.nbytes != size:
            raise RuntimeError(_ALTERED)
        setattr(self.call, field, Buffer(self.keep(memory), size))
        return memory

    def run(self, stage: int) -> None:
        self.lend("work")
        with self.link.in_use(), engine_on(self.device, self.call.bf16) as self.call.dev:
            _native.call(library.moiety_py_layer, ctypes.byref(self.call), stage, False)
        self._alive.pop()


_ALTERED = (
    "what a layer of moiety saved for backward has come back altered; saved-tensor hooks must "
    "restore integer tensors exactly"
)


def intact(saved: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if saved.dtype != dtype or saved.device != device:
        raise RuntimeError(_ALTERED)
    return saved.contiguous()


class LayerFunction(torch.autograd.Function):
    """Gives y; the sums over the tokens of each expert's probability and of the z loss; and the
    counts, [COUNT_KINDS, experts]. The last two are on the host."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        work = _Pass(recipe, x, weights)
        experts = work.call.experts
        if recipe.selection_bias is not None:
            bias = floats("the selection bias", recipe.selection_bias, (experts,), x.device)
            work.point("selection_bias", bias)
        y, sums = empty(*work.shape, device=x.device), empty(experts + 1)
        counts = empty(COUNT_KINDS * experts + work.call.ep * (1 + recipe.held), dtype=torch.int32)
        work.point("y", y)
        work.point("sums", sums)
        work.call.counts = work.keep(counts)
        kept = []
        for stage, field in ((ROUTE, "routed"), (APPLY, "applied")):
            work.measure(stage)
            kept.append(work.lend(field))
            work.run(stage)

        ctx.recipe = recipe
        # Detached, since in older PyTorch a parameter that checkpointing restores loses its hooks.
        ctx.save_for_backward(counts, *kept, x, *(weight.detach() for weight in weights))
        reported = counts[: COUNT_KINDS * experts].view(COUNT_KINDS, experts).clone()
        ctx.mark_non_differentiable(reported)
        return y.to(x.dtype), sums, reported

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dsums: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        recipe: Recipe = ctx.recipe
        counts, routed, applied, x, *weights = ctx.saved_tensors
        work = _Pass(recipe, x, tuple(weights))
        work.call.counts = work.keep(intact(counts, torch.int32, HOST))
        work.point("y", empty(0))
        work.point_gradient("y", floats("the output's gradient", dy, work.shape, x.device))
        if recipe.fate.owed is not None:
            dsums = dsums + recipe.fate.owed
        dsums = floats("the losses' gradient", dsums, (work.call.experts + 1,), HOST)
        work.point_gradient("sums", dsums)
        dx = work.point_gradient("x", empty(*work.shape, device=x.device))
        gradients = [
            work.point_gradient(field, _sink(field, shape, x.device)) if wanted else None
            for (field, (_, shape)), wanted in zip(
                recipe.weights.items(), ctx.needs_input_grad[2:], strict=True
            )
        ]
        work.measure(BACKWARD)
        work.lend("routed", routed)
        work.lend("applied", applied)
        work.run(BACKWARD)
        recipe.fate.differentiated = True
        return None, dx, *gradients


def run_layer(
    request: Request,
    rows: Tensor,
    ranks: Ranks,
    fate: Fate,
    held: int = 0,
    selection_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    place = {"rank": ranks.rank, "ranks": ranks.size, "ep": 1, "tokens": len(rows)}
    place["bf16"] = multiplies_in_bf16(rows)
    shapes = {field: (name, shape) for field, (name, shape, _) in request.weights.items()}
    recipe = Recipe(
        place | request.settings, shapes, request.indices, selection_bias, held, ranks, fate
    )
    tensors = (tensor for _, _, tensor in request.weights.values())
    y, sums, counts = LayerFunction.apply(recipe, rows, *tensors)
    return y, sums, counts


@uncompiled
def dropout_factors(x: Tensor, rate: float) -> Tensor:
    """For [sequences, length, width], drawn as a block draws its own."""
    check_tensor("the input", x)
    sequences, length, width = x.shape
    factors = empty(*x.shape, device=x.device).fill_(1)
    places = places_of(sequences, length).to(x.device, non_blocking=True)
    first, seed, tokens = world_rank() * sequences, draw_seed(), sequences * length
    with engine_on(x.device) as handle:
        library.moiety_py_drop(
            handle, factors.data_ptr(), tokens, width, rate, seed, first, places.data_ptr()
        )
    return factors.to(x.dtype)


def jittered(rows: Tensor, settings: dict[str, float], places: Tensor) -> Tensor:
    """The rows as the router gets them in a pass with these settings."""
    if not (amount := settings.get("jitter")):
        return rows
    factors = empty(*rows.shape, device=rows.device).fill_(1)
    places = places.to(rows.device, non_blocking=True)
    with engine_on(rows.device) as handle:
        library.moiety_py_jitter(
            handle, factors.data_ptr(), *rows.shape, amount, settings["seed"], places.data_ptr()
        )
    return (rows * factors).to(rows.dtype)
