"""One layer of a stack. Its modules only hold weights: the engine computes the whole block."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moiety._native import ACTIVATIONS, NORM_PLACES
from moiety.torch._checks import MAX_SIZE
from moiety.torch._description import Encoder
from moiety.torch._devices import HOST
from moiety.torch._engine import Fate, Request, Weights, run_layer
from moiety.torch._front import Patches, Positions
from moiety.torch._layer import MoE
from moiety.torch._mesh import Mesh
from moiety.torch._ranks import Ranks
from moiety.torch._submodules import UnsupportedModule, refuse_hooks, require_kind
from moiety.torch._tensors import (
    check_tensor,
    draw_seed,
    places_of,
    uncompiled,
    world_rank,
)


def _indices(sequences: int, length: int, mask: Tensor | None) -> dict[str, Tensor]:
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=HOST) * length
    indices = {"places": places_of(sequences, length), "starts": starts}
    if mask is None:
        return indices
    if mask.shape != (sequences, length):
        raise ValueError(
            f"the mask is for {tuple(mask.shape)} tokens, and there are {(sequences, length)}; "
            "give it one value for each, except a class token, which both of those count"
        )
    real = mask.to(HOST, torch.bool).flatten()
    places = torch.where(real, real.cumsum(0) - 1, -1)
    return indices | {"real_rows": real.nonzero().flatten().int(), "real_places": places.int()}


class Block(nn.Module):
    """Takes and gives [batch, sequence, dim]; if it is reversible, two streams side by side.

    The first of a stack also holds that stack's `patches` and `positions`, for the Stack to apply.
    """

    def __init__(self, encoder: Encoder, first: bool, mesh: Mesh | None) -> None:
        super().__init__()
        e = self._encoder = encoder
        dim, bias = e.dim_model, e.feedforward_bias
        patches = e.in_channels, dim, e.kernel_size, e.stride, e.padding
        self.patches = Patches(*patches) if first and e.kernel_size else None
        self.positions = Positions(e) if first and e.positions != "none" else None
        self.attention_norm = nn.LayerNorm(dim)
        qkv, out = (nn.Linear(dim, width, e.attention_bias) for width in (3 * dim, dim))
        self.attention = nn.ModuleDict({"qkv": qkv, "out": out})
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp: nn.Module
        if e.number_of_experts:
            sizes = dim, e.hidden, e.number_of_experts, e.top_k
            self.mlp = MoE(*sizes, e.activation, bias, normalize=e.top_k > 1, mesh=mesh)
        else:
            up, down = nn.Linear(dim, e.hidden, bias), nn.Linear(e.hidden, dim, bias)
            self.mlp = nn.ModuleDict({"up": up, "down": down})
        self.final_norm = nn.LayerNorm(dim) if e.final_norm else None
        self._start_as_xformers()

    @torch.no_grad()
    def _start_as_xformers(self) -> None:
        """Where that differs from PyTorch's own start, which the weights have now."""
        parts = self.get_parameter("attention.qkv.weight").chunk(3)
        for part in parts:
            nn.init.xavier_uniform_(part, gain=math.sqrt(0.5))
        for product in self.attention.values():
            if isinstance(product.bias, Tensor):
                product.bias.zero_()
        if not (gain := self._encoder.start_gain):
            return
        for weight in (parts[2], self.get_parameter("attention.out.weight")):
            nn.init.xavier_normal_(weight, gain)
        for name, weight in self.mlp.named_parameters():
            if name in ("up.weight", "down.weight"):
                nn.init.xavier_normal_(weight, gain)
            elif name in ("experts.up_proj", "experts.down_proj"):  # scaled, to suit any mesh
                outputs, inputs = weight.shape[1:]
                weight.mul_(gain * math.sqrt(6 * inputs / (inputs + outputs)))

    def reset_parameters(self) -> None:
        for child in self.children():
            for module in child.values() if isinstance(child, nn.ModuleDict) else (child,):
                module.reset_parameters()  # type: ignore[operator]
        self._start_as_xformers()

    def _weights(self) -> Weights:
        dim, hidden = self._encoder.dim_model, self._encoder.hidden
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm": (dim,),
            "attention.qkv": (3 * dim, dim),
            "attention.out": (dim, dim),
            "mlp_norm": (dim,),
        }
        if self.final_norm is not None:
            shapes["final_norm"] = (dim,)
        if not isinstance(self.mlp, MoE):
            shapes |= {"mlp.up": (hidden, dim), "mlp.down": (dim, hidden)}
        found = {}
        for name, shape in shapes.items():
            module: Any = self.get_submodule(name)
            kind = nn.Linear if shape[1:] else nn.LayerNorm
            require_kind(name, module, [kind])
            refuse_hooks(name, module)
            if module._forward_pre_hooks:
                raise UnsupportedModule(
                    f"a hook makes the weight of {name}, but a block calls nothing there; use "
                    "torch.nn.utils.parametrize or parametrizations"
                )
            field = name.rpartition(".")[2]
            found[field] = f"{name}.weight", shape, module.weight
            if module.bias is not None:
                found[f"{field}_bias"] = f"{name}.bias", shape[:1], module.bias
            if kind is nn.LayerNorm and (module.bias is None or module.eps != 1e-5):
                raise ValueError(f"{name} is {module}; a block's norms have a bias, and eps=1e-05")
        return found

    def _settings(self, sequences: int) -> dict[str, float]:
        e = self._encoder
        settings: dict[str, float] = {
            "heads": e.num_heads,
            "bidirectional": not e.causal,
            "window": e.window,
            "rotary": e.rotary,
            "two_streams": e.reversible,
            "norm_place": NORM_PLACES.index(e.norm_place),
            "skip_scale": e.skip_scale,
            "sequences": sequences,
        }
        rates = {
            "attention_dropout": e.attention_dropout,
            "residual_dropout": e.residual_dropout,
            "feed_dropout": e.feedforward_dropout,
        }
        if not self.training or not any(rates.values()):
            return settings
        # Ranks with equal batches draw what one process would for those batches end to end.
        return settings | rates | {"seed": draw_seed(), "first": world_rank() * sequences}

    def _request(self, sequences: int, length: int, mask: Tensor | None) -> Request:
        e, indices = self._encoder, _indices(sequences, length, mask)
        mlp_kinds = [MoE, nn.ModuleDict] if e.number_of_experts else [nn.ModuleDict, MoE]
        require_kind("attention", self.attention, [nn.ModuleDict])
        require_kind("mlp", self.mlp, mlp_kinds)
        refuse_hooks("attention", self.attention)
        refuse_hooks("mlp", self.mlp)
        if not isinstance(self.mlp, MoE):
            kind = ACTIVATIONS.index(e.activation)
            inner = Request({"width": e.dim_model, "hidden": e.hidden, "activation": kind}, {}, {})
        elif self.mlp.dim != e.dim_model:
            raise ValueError(f"mlp has dim={self.mlp.dim}; use the block's, {e.dim_model}")
        else:
            inner = self.mlp._request(sequences * length)
        settings = self._settings(sequences) | {"real_count": len(indices.get("real_rows", ()))}
        return inner.within(Request(settings, self._weights(), indices))

    @uncompiled
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_tensor("the input", x)
        e = self._encoder
        if x.ndim != 3 or x.shape[2] != e.dim_model * (1 + e.reversible):
            raise ValueError(
                f"the input has the shape {tuple(x.shape)}; pass [batch, sequence, "
                f"{e.dim_model * (1 + e.reversible)}]"
            )
        if len(x) * x.shape[1] > MAX_SIZE:
            raise ValueError(f"{len(x) * x.shape[1]} tokens are too many; split the batch")
        request, mlp = self._request(len(x), x.shape[1], mask), self.mlp

        def compute(rows: Tensor, *weights: Tensor) -> Tensor:
            """A replay has the same request, and autograd sees to it that the weights are too."""
            if isinstance(mlp, MoE):
                return mlp._run(request, rows)
            return run_layer(request, rows, Ranks(), Fate())[0]

        inputs = x.reshape(-1, x.shape[2]), *(tensor for _, _, tensor in request.weights.values())
        replays = e.reversible and torch.is_grad_enabled()
        y = checkpoint(compute, *inputs, use_reentrant=False) if replays else compute(*inputs)
        return Tensor.view(y, x.shape)

    def extra_repr(self) -> str:
        e = self._encoder
        return (
            f"heads={e.num_heads}, causal={e.causal}, rotary={e.rotary}, norm={e.norm_place!r}, "
            f"activation={e.activation!r}, reversible={e.reversible}"
        )
