"""Subclasses of PEFT's wrappers, for experts that are sharded or that the model calls itself.

They keep PEFT's class names, because PEFT recognizes its wrappers by name. Importing this module
imports PEFT.
"""

from typing import Any

import torch
from peft.tuners.lora import layer
from peft.utils import other
from torch import Tensor

from moiety.torch._expert_shard import is_shard_key
from moiety.torch._lora import LoraShard, active_factors, is_per_expert, lora_factors
from moiety.torch._routed_experts import RoutedExperts


class ParamWrapper(layer.ParamWrapper):
    """LoRA on one of the experts' weights, of which this rank holds its own experts' part."""

    def update_layer(self, adapter_name: str, *arguments: Any, **options: Any) -> None:
        """Makes the adapter of all experts, so that the seed gives the values of one process."""
        experts: Any = self.get_base_layer()
        self.num_experts = experts.total
        super().update_layer(adapter_name, *arguments, **options)
        if experts.ep == 1:
            return
        if not is_per_expert(self):
            raise NotImplementedError(
                f"PEFT's adapter on {self.parameter_name} cannot be sharded over ep={experts.ep} "
                "ranks; target the experts' weight matrices with PEFT 0.22 or later, or use ep=1"
            )
        for matrices in (self.lora_A, self.lora_B):
            full: Any = matrices[adapter_name].weight
            matrices[adapter_name] = LoraShard(full, experts, is_b=matrices is self.lora_B)

    def get_delta_weight(self, adapter_name: str, *arguments: Any, **options: Any) -> Tensor:
        a, b = lora_factors(self, adapter_name)
        weight: Tensor = getattr(self.get_base_layer(), self.parameter_name)
        return torch.bmm(b, a).to(weight)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Any:
        """Passes the factors on to experts that take them, so that no adapted weight is kept."""
        if not isinstance(self.get_base_layer(), RoutedExperts) or not is_per_expert(self):
            return super().forward(x, *arguments, **options)
        self._check_forward_args(x, *arguments, **options)  # type: ignore[no-untyped-call]
        if factors := active_factors(self):
            options["lora"] = options.get("lora", {}) | {self.parameter_name: factors}
        return self.base_layer(x, *arguments, **options)


class ModulesToSaveWrapper(other.ModulesToSaveWrapper):
    """A trainable copy of sharded experts. PEFT would require the shard keys in every adapter."""

    def adapter_state_dict(  # type: ignore[override]
        self, adapter_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            key: state_dict[stored]
            for key, stored in self._stored_keys(adapter_name).items()
            if stored in state_dict or not is_shard_key(key)
        }

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        return {k: v for k, v in self._stored_keys(adapter_name).items() if not is_shard_key(k)}

    def _stored_keys(self, adapter_name: str) -> dict[str, str]:
        return dict(super().adapter_state_dict_load_map(adapter_name))  # type: ignore[no-untyped-call]
