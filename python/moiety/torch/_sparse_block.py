"""Our layer in the place of an MoE block of transformers."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from moiety.torch._engine import Request, Weights
from moiety.torch._layer import MoE
from moiety.torch._mesh import Mesh
from moiety.torch._padding import take_mask
from moiety.torch._tensors import empty, require_tensor, uncompiled

# The layer's attributes, and their names in transformers' router and config.
SETTINGS = {
    "top_k": ("top_k", "num_experts_per_tok"),
    "normalize": ("norm_topk_prob", "norm_topk_prob"),
    "scale": ("routed_scaling_factor", "routed_scaling_factor"),
    "groups": ("num_group", "n_group"),
    "top_groups": ("topk_group", "topk_group"),
}


def _of_rows(request: Request, real: Tensor) -> Request:
    """These tokens draw the noise that they would among all."""
    places = request.indices["places"]
    if not places.numel():
        return request
    return replace(request, indices={"places": places[:, real.to(places.device)].contiguous()})


class SparseBlock(MoE):
    """It keeps the block's router, for its weights and hooks, and its shared expert."""

    def __init__(self, block: Any, router_name: str, config: Any, mesh: Mesh | None) -> None:
        router, down = getattr(block, router_name), block.experts.down_proj
        experts, dim, hidden = down.shape
        known = {ours: vars(router)[n] for ours, (n, _) in SETTINGS.items() if n in vars(router)}
        super().__init__(
            dim,
            hidden,
            experts,
            mesh=mesh,
            jitter=getattr(block, "jitter_noise", 0),
            scores="sigmoid" if hasattr(router, "e_score_correction_bias") else "softmax",
            device=down.device,
            dtype=down.dtype,
            **{"top_k": config.num_experts_per_tok, **known},
        )
        ours, self._router_name, self._router_kinds = self.experts, router_name, (type(router),)
        self._agreed = known
        self._modules.clear()
        for name, child in block.named_children():
            self.add_module(name, ours if name == "experts" else child)

    def _agree_with_router(self) -> None:
        """A setting may be changed on the layer or, as in transformers, on its router."""
        router = self._router()
        for ours, agreed in self._agreed.items():
            theirs = SETTINGS[ours][0]
            value = getattr(router, theirs, agreed)
            value = getattr(self, ours) if value == agreed else value
            self._agreed[ours] = vars(self)[ours] = vars(router)[theirs] = value

    def _padded(self, rows: Tensor, real: Tensor) -> Tensor:
        """Padding has the outputs that it has in transformers, but counts in no router loss.

        A second pass counts the real tokens, on this rank alone and with experts that are zero.
        With a capacity, padding is dropped instead, since it would take the real tokens' places.
        """
        request = self._request(len(rows), rows)
        counted = _of_rows(request, real)
        if request.settings.get("capacity_factor"):
            y = self._run(counted, rows[real])
            return y.new_zeros(rows.shape).index_copy(0, real, y)
        y, whole = self._compute(request, rows)
        shapes = {"up": (self.num_experts, 2, self.dim), "down": (self.num_experts, self.dim, 1)}
        blanks: Weights = {
            f: (f, s, empty(*s, device=rows.device).zero_()) for f, s in shapes.items()
        }
        counted = counted.within(Request({"hidden": 1, "ep": 1}, blanks, {}))
        zeros, entry = self._compute(counted, rows[real])
        self._ledger.add(replace(entry, versions=whole.versions), self.training)
        # Under reentrant checkpointing, a loss's gradient arrives only if the pass goes backward.
        return y + zeros[:0].sum()

    @uncompiled
    def _routed(self, x: Tensor, mask: Tensor | None) -> Tensor:
        self._agree_with_router()
        require_tensor("the input", x)
        noted = take_mask(x)
        y: Tensor = super().forward(x, noted if mask is None else mask)
        return y

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        y = self._routed(x, mask)
        shared = self._modules.get("shared_expert") or self._modules.get("shared_experts")
        if shared is None:
            return y
        gate = self._modules.get("shared_expert_gate")
        return y.add(shared(x) if gate is None else gate(x).sigmoid() * shared(x))


def describe_routing(model: Any, config: Any) -> None:
    """Gives the config those settings that have been changed alike in all layers."""
    blocks = [module for module in model.modules() if isinstance(module, SparseBlock)]
    for block in blocks:
        block._agree_with_router()
    for ours, (_, key) in SETTINGS.items():
        values = {getattr(block, ours) for block in blocks}
        if len(values) == 1 and hasattr(config, key):
            setattr(config, key, values.pop())
