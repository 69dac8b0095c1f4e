"""The Mixture-of-Experts layer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from moiety._native import ACTIVATIONS, COUNT_CHOSEN, COUNT_ROWS, MAX_EXPERTS
from moiety.torch._checks import MAX_SIZE, one_of, real_number, whole_number
from moiety.torch._devices import HOST
from moiety.torch._engine import Fate, Request, Weights, jittered, run_layer
from moiety.torch._ledger import Entry, Ledger
from moiety.torch._mesh import Mesh, checked_mesh, ranks_of
from moiety.torch._padding import real_rows
from moiety.torch._replicas import checksums
from moiety.torch._submodules import experts_tensors, peft_chain, router_tensors
from moiety.torch._sync import is_parallelized, renew_hooks, renew_stale_hooks
from moiety.torch._tensors import (
    check_tensor,
    draw_seed,
    places_of,
    require_tensor,
    uncompiled,
    world_rank,
)
from moiety.torch._unparallelized import (
    NOT_PARALLELIZED,
    calling_modules,
    note_mesh,
    parameters_behind,
)
from moiety.torch._weights import Experts, Router


class MoE(nn.Module):
    """Sends each token to its `top_k` best experts, and adds up their weighted results.

    The input is [..., dim], and the output is like it. With a `mesh`, this rank holds a share of
    the experts, and both passes are collective: a rank with no tokens passes an empty input.

    Args:
        hidden: An expert's inner width.
        activation: "swiglu", or ungated "gelu", "gelu_tanh", "relu", "silu", "leaky_relu",
            "squared_relu", "star_relu" or "smelu".
        bias: The experts' two products have biases.
        router_bias: The router's product has one.
        normalize: A token's chosen scores are divided by their sum.
        capacity_factor: In training, an expert takes at most top_k * floor(factor * ceil(tokens /
            experts)) choices from each rank. 0 drops nothing.
        drop_order: Choices queue in "token" order, or by "priority", the surest tokens first.
        noise: In training, normal noise with a deviation of noise / experts is added to the logits.
        jitter: In training, each input is multiplied by a number from 1 - jitter to 1 + jitter.
        scores: The logits' "softmax", or the "sigmoid" of each.
        scale: Multiplies the chosen scores.
        groups: Runs of experts, of which a token chooses within its `top_groups` best.
        selection_bias: Is added to the scores for choosing alone. See update_selection_biases.
        cosine_dim: Makes the gate a cosine one, which compares tokens and experts at this width.
    """

    _router_name = "gate"
    _router_kinds: tuple[type[nn.Module], ...] = (Router, nn.Linear)

    def __init__(
        self,
        dim: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        activation: str = "swiglu",
        bias: bool = False,
        router_bias: bool = False,
        normalize: bool = True,
        capacity_factor: float = 0,
        mesh: Mesh | None = None,
        *,
        drop_order: str = "token",
        noise: float = 0,
        jitter: float = 0,
        scores: str = "softmax",
        scale: float = 1,
        groups: int = 1,
        top_groups: int = 1,
        selection_bias: bool = False,
        cosine_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.hidden, self.num_experts = dim, hidden, experts
        self.top_k, self.activation, self.normalize = top_k, activation, normalize
        self.capacity_factor, self.drop_order = capacity_factor, drop_order
        self.noise, self.jitter = noise, jitter
        self.scores, self.scale, self.groups, self.top_groups = scores, scale, groups, top_groups
        self.cosine_dim = cosine_dim
        self._settings()

        where = {"device": device, "dtype": dtype}
        self.gate = Router(dim, experts, router_bias, selection_bias, cosine_dim, **where)
        gated = activation == "swiglu"
        self.experts = Experts(dim, hidden, experts, gated, bias, checked_mesh(mesh), **where)
        self._ledger = Ledger()

    @property
    def mesh(self) -> Mesh | None:
        return self._experts().mesh

    @property
    def expert_load(self) -> Tensor:
        """How often this rank's tokens chose each expert in the latest pass, dropped or not."""
        if self._ledger.latest is None:
            return torch.zeros(self.num_experts, dtype=torch.int64, device=HOST)
        return self._ledger.latest[COUNT_CHOSEN].long()

    @property
    def dropped(self) -> int:
        """How many of those choices the capacity dropped."""
        counts = self._ledger.latest
        return 0 if counts is None else int((counts[COUNT_CHOSEN] - counts[COUNT_ROWS]).sum())

    def reset_parameters(self) -> None:
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def _router(self) -> nn.Module:
        return peft_chain(self.get_submodule(self._router_name))[-1]

    def _experts(self) -> Experts:
        return cast(Experts, peft_chain(self.experts)[-1])

    def _selection_bias(self) -> Tensor | None:
        return getattr(self._router(), "e_score_correction_bias", None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """The selection bias stays float32: its steps would be lost in a narrower type."""
        before = self._selection_bias()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self._selection_bias()
        if before is not None and after is not None and after.dtype != before.dtype:
            self._router().e_score_correction_bias = before.to(after.device)
        return self

    def _settings(self) -> dict[str, float]:
        """Checked for each pass, since the attributes may be changed in between."""
        experts = whole_number("experts", self.num_experts, most=MAX_EXPERTS)
        groups = whole_number("groups", self.groups)
        top_groups = whole_number("top_groups", self.top_groups, most=groups)
        if groups > 1 and (experts % groups or experts == groups):
            raise ValueError(
                f"groups is {groups}, which does not cut {experts} experts into equal groups of 2 "
                "or more; change either"
            )
        in_training = {
            "capacity_factor": real_number("capacity_factor", self.capacity_factor),
            "noise": real_number("noise", self.noise, least=0),
            "jitter": real_number("jitter", self.jitter, least=0),
        }
        cosine_dim = self.cosine_dim
        return {
            "width": whole_number("dim", self.dim),
            "hidden": whole_number("hidden", self.hidden),
            "experts": experts,
            "top_k": whole_number("top_k", self.top_k, most=experts // groups * top_groups),
            "router_rows": experts
            if cosine_dim is None
            else whole_number("cosine_dim", cosine_dim),
            "activation": one_of("activation", self.activation, ACTIVATIONS),
            "sigmoid": one_of("scores", self.scores, ("softmax", "sigmoid")),
            "normalise": bool(self.normalize),
            "groups": groups,
            "top_groups": top_groups,
            "by_priority": one_of("drop_order", self.drop_order, ("token", "priority")),
            "scale": real_number("scale", self.scale, least=1e-30),
            **(in_training if self.training else {}),
        }

    def _weights(self, router_input: Callable[[], Tensor] | None) -> Weights:
        """For each of the engine's fields that the layer fills: a name, a shape and the tensor."""
        router = self._router_name
        tensors = {
            "experts": experts_tensors(self.experts),
            router: router_tensors(
                router, self.get_submodule(router), self._router_kinds, self.dim, router_input
            ),
        }
        experts = self._experts()
        held = len(experts.held)
        if experts.total != self.num_experts:
            raise ValueError(f"num_experts is {self.num_experts}, but there are {experts.total}")
        rows = self.cosine_dim or self.num_experts
        up_rows = 2 * self.hidden if self.activation == "swiglu" else self.hidden
        wanted = {
            "router": (router, "weight", (rows, self.dim)),
            "router_bias": (router, "bias", (rows,)),
            "up": ("experts", experts.up_name, (held, up_rows, self.dim)),
            "up_bias": ("experts", f"{experts.up_name}_bias", (held, up_rows)),
            "down": ("experts", "down_proj", (held, self.dim, self.hidden)),
            "down_bias": ("experts", "down_proj_bias", (held, self.dim)),
        }
        if self.cosine_dim:
            wanted["anchors"] = router, "anchors", (self.num_experts, rows)
            wanted["temperature"] = router, "temperature", (1,)
        found = {}
        for field, (owner, name, shape) in wanted.items():
            tensor = tensors[owner][name]
            if isinstance(tensor, Tensor):
                found[field] = f"{owner}.{name}", shape, tensor
            elif not field.endswith("bias"):
                raise TypeError(f"{owner}.{name} is {tensor!r}, where a tensor is needed")
        return found

    def _request(self, tokens: int, rows: Tensor | None = None) -> Request:
        """Within a block there are no `rows`: the engine computes them."""
        settings = self._settings()
        if tokens * settings["top_k"] > MAX_SIZE:
            raise ValueError(f"{tokens} tokens are too many for one call; split the batch")
        random = bool(settings.get("noise") or settings.get("jitter"))
        # Ranks that were seeded alike still draw their own noise.
        settings["seed"] = draw_seed() + world_rank() if random else 0
        places = places_of(1, tokens if random else 0)
        weights = self._weights(None if rows is None else partial(jittered, rows, settings, places))
        return Request(settings | {"ep": self._experts().ep}, weights, {"places": places})

    def _versions(self, request: Request) -> tuple[int, ...]:
        """Of the weights and, where those are computed, of the parameters that train."""
        tensors = [tensor for _, _, tensor in request.weights.values()]
        if not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
            tensors += [parameter for parameter in self.parameters() if parameter.requires_grad]
        return tuple(tensor._version for tensor in tensors if not tensor.is_inference())

    def _check_unparallelized(self, mesh: Mesh, rows: Tensor, versions: tuple[int, ...]) -> None:
        """An optimizer's step is checked as it begins. An update by hand shows only now."""
        experts = self._experts()
        if mesh.ep > 1 and not experts.replaced and self._ledger.has_trained(versions):
            raise ValueError(f"the sharded experts' layer has been updated, but {NOT_PARALLELIZED}")
        note_mesh([self], mesh)
        if not any(parameter.requires_grad for parameter in experts.parameters()):
            note_mesh([*calling_modules(), *parameters_behind(rows)], mesh)

    def _compute(self, request: Request, rows: Tensor) -> tuple[Tensor, Entry]:
        """The request is this layer's, or that within a block's."""
        experts, versions = self._experts(), self._versions(request)
        is_sharded = request.settings["ep"] > 1
        ranks = ranks_of(experts.mesh if is_sharded else None)
        if is_sharded:
            experts.check_place(ranks.rank)
        if experts.replaced:
            renew_hooks()
        if torch.is_grad_enabled():
            renew_stale_hooks()
        is_on_mesh = experts.mesh and experts.mesh.size > 1 and request.settings["ep"] == experts.ep
        if experts.mesh and is_on_mesh and not any(map(is_parallelized, experts.parameters())):
            if is_sharded:  # an update through `.data` changes no version
                versions += tuple(checksums([p for p in self.parameters() if not p.is_meta], 0))
            self._check_unparallelized(experts.mesh, rows, versions)
        experts.replaced = False
        fate, held = Fate(), request.weights["up"][1][0]
        y, sums, counts = run_layer(request, rows, ranks, fate, held, self._selection_bias())
        routed = len(request.indices.get("real_rows", rows))
        return y, Entry(sums, counts, routed, self.top_k, fate, versions, rows.device)

    def _run(self, request: Request, rows: Tensor) -> Tensor:
        y, entry = self._compute(request, rows)
        self._ledger.add(entry, self.training)
        return y

    def _padded(self, rows: Tensor, real: Tensor) -> Tensor:
        """The rows that are not listed in `real` skip the layer, and give zeros."""
        kept = rows[real]
        y = self._run(self._request(len(kept), kept), kept)
        return y.new_zeros(rows.shape).index_copy(0, real, y)

    @uncompiled
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is [...], and False for padding, which counts in no loss, load or capacity."""
        require_tensor("the input", x)
        check_tensor("the input", x)
        if x.shape[-1:] != (self.dim,):
            raise ValueError(
                f"the input has the shape {tuple(x.shape)}; its last axis must be dim, {self.dim}"
            )
        rows, real = x.reshape(-1, self.dim), real_rows(mask, x)
        if real is not None:
            return Tensor.view(self._padded(rows, real), x.shape)
        return Tensor.view(self._run(self._request(len(rows), rows), rows), x.shape)

    def extra_repr(self) -> str:
        shown = {"dim": self.dim, "hidden": self.hidden, "experts": self.num_experts}
        for name, parameter in inspect.signature(MoE.__init__).parameters.items():
            value = vars(self).get(name, parameter.default)
            if name == "top_k" or value != parameter.default:
                shown[name] = value
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())
