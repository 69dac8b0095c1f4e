"""The mt.MoE subclass that replaces a transformers MoE block."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from moiety.torch._layer_function import LayerInputs, NamedWeights
from moiety.torch._mesh import Mesh
from moiety.torch._moe import MoE
from moiety.torch._padding import pop_captured_mask
from moiety.torch._tensors import empty, require_tensor, uncompiled

# The layer's attributes, and their names in transformers' router and config.
SETTINGS = {
    "top_k": ("top_k", "num_experts_per_tok"),
    "normalize": ("norm_topk_prob", "norm_topk_prob"),
    "scale": ("routed_scaling_factor", "routed_scaling_factor"),
    "groups": ("num_group", "n_group"),
    "top_groups": ("topk_group", "topk_group"),
}


def _for_tokens(inputs: LayerInputs, token_indices: Tensor) -> LayerInputs:
    """The inputs for a subset of the tokens, which draw the same noise as in the full batch."""
    positions = inputs.indices["token_positions"]
    if not positions.numel():
        return inputs
    return replace(
        inputs,
        indices={"token_positions": positions[:, token_indices.to(positions.device)].contiguous()},
    )


class SparseBlock(MoE):
    """Replaces a block's experts, and keeps its shared expert and its router with any hooks."""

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
        self._synced_settings = known
        self._modules.clear()
        for name, child in block.named_children():
            self.add_module(name, ours if name == "experts" else child)

    def _sync_router_settings(self) -> None:
        """Copies a changed setting both ways: users set it on the layer, or on the router."""
        router = self._router()
        for ours, synced in self._synced_settings.items():
            theirs = SETTINGS[ours][0]
            value = getattr(router, theirs, synced)
            value = getattr(self, ours) if value == synced else value
            self._synced_settings[ours] = vars(self)[ours] = vars(router)[theirs] = value

    def _forward_padded(self, rows: Tensor, token_indices: Tensor) -> Tensor:
        """Gives padding the same output as in transformers, but counts it in no router loss.

        A second, local pass with all-zero experts collects the router statistics of the real
        tokens. With a capacity, padding is dropped instead, because it would displace real tokens.
        """
        inputs = self._inputs(len(rows), rows)
        counted = _for_tokens(inputs, token_indices)
        if inputs.settings.get("capacity_factor"):
            y = self._run(counted, rows[token_indices])
            return y.new_zeros(rows.shape).index_copy(0, token_indices, y)
        y, full_record = self._compute(inputs, rows)
        shapes = {"up": (self.num_experts, 2, self.dim), "down": (self.num_experts, self.dim, 1)}
        zero_experts: NamedWeights = {
            f: (f, s, empty(*s, device=rows.device).zero_()) for f, s in shapes.items()
        }
        counted = counted.without_lora().merged(
            LayerInputs({"hidden": 1, "ep": 1}, zero_experts, {})
        )
        zeros, record = self._compute(counted, rows[token_indices])
        self._aux_losses.add(replace(record, versions=full_record.versions), self.training)
        # Under reentrant checkpointing, a router loss gets its gradient only if the second pass is
        # in the graph.
        return y + zeros[:0].sum()

    @uncompiled
    def _routed_experts(self, x: Tensor, mask: Tensor | None) -> Tensor:
        self._sync_router_settings()
        require_tensor("the input", x)
        captured = pop_captured_mask(x)
        y: Tensor = super().forward(x, captured if mask is None else mask)
        return y

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        y = self._routed_experts(x, mask)
        shared = self._modules.get("shared_expert") or self._modules.get("shared_experts")
        if shared is None:
            return y
        gate = self._modules.get("shared_expert_gate")
        return y.add(shared(x) if gate is None else gate(x).sigmoid() * shared(x))


def describe_routing(model: Any, config: Any) -> None:
    """Writes into the config each routing setting that has the same value in all layers."""
    blocks = [module for module in model.modules() if isinstance(module, SparseBlock)]
    for block in blocks:
        block._sync_router_settings()
    for ours, (_, key) in SETTINGS.items():
        values = {getattr(block, ours) for block in blocks}
        if len(values) == 1 and hasattr(config, key):
            setattr(config, key, values.pop())
