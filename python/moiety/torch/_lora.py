"""PEFT's LoRA on stacked experts: the layout of its two matrices, and a rank's shard of them.

For E experts and rank r, PEFT has one A of [E * r, in] and one B of [out, r * E]. Expert e's j-th
row of A is e * r + j, but its j-th column of B is j * E + e.
"""

from typing import Any

import torch
from torch import Tensor, nn

from moiety.torch._expert_shard import ExpertShard

# A as [experts, r, in], and the scaled B as [experts, out, r], so that the update is B A. For a
# transposed weight they are the transposes of B and of A.
Factors = tuple[Tensor, Tensor]


class LoraShard(ExpertShard):
    """Replaces the nn.Linear of an A or a B. It has PEFT's layout for this rank's experts alone."""

    bias = None

    def __init__(self, full: Tensor, experts: ExpertShard, is_b: bool) -> None:
        super().__init__(experts.total, experts.mesh)
        self.shape, self.interleaved = tuple(full.shape), is_b
        self.weight = nn.Parameter(self._local_part(full.detach()).clone(), full.requires_grad)

    def _local_part(self, full: Tensor) -> Tensor:
        local = slice(self.local_range.start, self.local_range.stop)
        if self.interleaved:
            return full.reshape(len(full), -1, self.total)[..., local].flatten(1).contiguous()
        return full.reshape(self.total, -1, full.shape[1])[local].flatten(0, 1)

    def sharded_parameters(self) -> list[nn.Parameter]:
        return [self.weight] if self.ep > 1 else []

    def full_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return self.shape

    def local_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        key = f"{prefix}weight"
        if not isinstance(value := state.get(key), Tensor):
            return {}
        if tuple(value.shape) != self.shape:
            raise ValueError(
                f"{key} has the shape {tuple(value.shape)}, but the model's adapter has "
                f"{self.shape} for all {self.total} experts"
            )
        return {key: self._local_part(value)}


def is_per_expert(wrapper: Any) -> bool:
    """Whether a ParamWrapper has the layout above. One on a bias has not."""
    if wrapper.get_base_layer().is_transposed:
        return bool(vars(wrapper).get("_param_ndim") == 3)
    return bool(vars(wrapper).get("_did_swap_in_out_features"))


def lora_factors(wrapper: Any, adapter: str) -> Factors:
    """The fp32 factors of one of a ParamWrapper's adapters, for this rank's experts."""
    experts, r = len(wrapper.get_base_layer().local_range), wrapper.r[adapter]
    a, b = (matrices[adapter].weight.float() for matrices in (wrapper.lora_A, wrapper.lora_B))
    a = a.unflatten(0, (experts, r))
    b = wrapper.scaling[adapter] * b.unflatten(1, (r, experts)).permute(2, 0, 1)
    return (b.mT, a.mT) if wrapper.get_base_layer().is_transposed else (a, b)


def active_factors(wrapper: Any) -> Factors | None:
    """The factors that a ParamWrapper's forward would apply: its active adapters' as one."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    if wrapper.disable_adapters or wrapper.merged:
        return None
    each = [lora_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.r]
    if len(each) < 2:
        return each[0] if each else None
    return torch.cat([a for a, _ in each], 1), torch.cat([b for _, b in each], 2)
