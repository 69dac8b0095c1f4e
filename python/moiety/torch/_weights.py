"""The modules that hold an MoE layer's weights, under transformers' names."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moiety.torch._expert_shard import ExpertShard, has_shards, live_shards
from moiety.torch._mesh import Mesh
from moiety.torch._replicas import is_sharded_by_fsdp
from moiety.torch._tensors import draw_seed


def _generators() -> Callable[[int], torch.Generator]:
    """Returns a function from a number to a seeded generator. It draws one global random number."""
    seed = draw_seed()
    return lambda number: torch.Generator().manual_seed(seed + number)


def _init_uniform(tensor: Tensor, fan_in: int, generator: torch.Generator) -> None:
    """nn.Linear's initialization, drawn on the CPU so that any device gets the same values."""
    values = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
    tensor.copy_(values.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator))


class Router(nn.Module):
    """The router's weights. A cosine router compares the projected tokens with `anchors`."""

    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        dim: int,
        experts: int,
        bias: bool,
        selection_bias: bool,
        cosine_dim: int | None,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory_kwargs))

        self.weight = parameter(cosine_dim or experts, dim)
        self.bias = parameter(cosine_dim or experts) if bias else None
        self.anchors = parameter(experts, cosine_dim) if cosine_dim else None
        self.temperature = parameter(1) if cosine_dim else None
        expert_bias = torch.empty(experts, dtype=torch.float32, device=self.weight.device)
        self.register_buffer("e_score_correction_bias", expert_bias if selection_bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        generator = _generators()(0)
        _init_uniform(self.weight, self.weight.shape[1], generator)
        if self.anchors is not None and self.temperature is not None:
            drawn = torch.empty(self.anchors.shape, dtype=torch.float32, device="cpu")
            self.anchors.copy_(drawn.normal_(0, 0.01, generator=generator))
            self.temperature.fill_(math.log(2))
        for bias in (self.bias, self.e_score_correction_bias):
            if bias is not None:
                bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """The logits without noise, for hooks to read. The C library computes its own."""
        bias = None if self.bias is None else self.bias.float()
        logits = functional.linear(x.float(), self.weight.float(), bias)
        if self.anchors is None or self.temperature is None:
            return logits
        tokens, anchors = (functional.normalize(t.float(), dim=-1) for t in (logits, self.anchors))
        return self.temperature.float().clamp(max=math.log(100)).exp() * tokens @ anchors.T


class Experts(ExpertShard):
    """This rank's experts, stacked along the first axis. Each weight is [out, in].

    SwiGLU's gate_up_proj holds the gate projection, which goes through SiLU, and then the up
    projection. A clamped SwiGLU's has a gate and an up output in turn.
    """

    hooks_stale = False  # set by conversion and loading, which can remove the gradient hooks

    def __init__(
        self,
        dim: int,
        hidden: int,
        total: int,
        gated: bool,
        bias: bool,
        mesh: Mesh | None,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__(total, mesh)
        self.up_name = "gate_up_proj" if gated else "up_proj"
        self.shapes: dict[str, tuple[int, ...]] = {
            self.up_name: (2 * hidden if gated else hidden, dim),
            "down_proj": (dim, hidden),
        }
        if bias:
            self.shapes |= {f"{name}_bias": shape[:1] for name, shape in self.shapes.items()}
        if self.is_transposed:
            self.shapes = {name: shape[::-1] for name, shape in self.shapes.items()}
        for name, shape in self.shapes.items():
            setattr(
                self,
                name,
                nn.Parameter(torch.empty(len(self.local_range), *shape, **factory_kwargs)),
            )
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses fully_shard, which replaces each parameter through this method."""
        if isinstance(value, Tensor) and is_sharded_by_fsdp(value) and self.ep > 1:
            raise _data_parallel_error("fully_shard")
        super().__setattr__(name, value)

    def forward(self, _: None = None) -> dict[str, Any]:
        """Returns the weights, as modified by the adapters and hooks around this call."""
        names = (name + end for name in (self.up_name, "down_proj") for end in ("", "_bias"))
        return {name: getattr(self, name, None) for name in names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        self.hooks_stale = True
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def sharded_parameters(self) -> list[nn.Parameter]:
        rows = (len(self.local_range),)
        return [p for p in self.parameters() if self.ep > 1 and p.shape[:1] == rows]

    def full_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return self.total, *parameter.shape[1:]

    def local_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        parts = {}
        for key in (prefix + name for name in self.shapes):
            value = state.get(key)
            if not isinstance(value, Tensor) or not value.ndim:
                continue
            if len(value) != self.total:
                raise ValueError(f"{key} has {len(value)} experts, and not {self.total}")
            parts[key] = value[self.local_range.start : self.local_range.stop]
        return parts

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.hooks_stale = True
        super()._load_from_state_dict(*arguments, **keywords)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.get_parameter("down_proj").is_meta:
            return
        generator_of = _generators()
        for index, expert in enumerate(self.local_range):
            generator = generator_of(expert)
            for name in self.shapes:
                fan_in = self.shapes[name.removesuffix("_bias")][0 if self.is_transposed else 1]
                _init_uniform(getattr(self, name)[index], fan_in, generator)


class TransposedExperts(Experts):
    """Each weight is [in, out]."""

    is_transposed = True


def _data_parallel_error(wrapper: str) -> NotImplementedError:
    return NotImplementedError(
        f"{wrapper} assumes that every parameter is the same on all ranks, but each rank has "
        "its own experts, which it would overwrite; use moiety.torch.parallelize(model, mesh) "
        "instead, parallelize_trainer for a Trainer of transformers or TRL, or a mesh with ep=1"
    )


def _refuse_plain_data_parallel(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs when a wrapper registers its model, which is before DDP broadcasts any weight."""
    wrappers = {"DistributedDataParallel", "FullyShardedDataParallel"}
    wrapper = next((k.__name__ for k in type(parent).__mro__ if k.__name__ in wrappers), None)
    if wrapper and child is not None:
        sharded = {id(p) for module in list(live_shards) for p in module.sharded_parameters()}
        # FSDP has flattened the parameters by now, and `replicate` passes a list of them alone.
        if has_shards(child) or any(id(parameter) in sharded for parameter in child.parameters()):
            raise _data_parallel_error(wrapper)


nn.modules.module.register_module_module_registration_hook(_refuse_plain_data_parallel)
