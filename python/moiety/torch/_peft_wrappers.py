"""Subclasses of PEFT's wrappers, for modules that hold sharded experts.

They keep PEFT's class names, because PEFT recognizes its wrappers by name. Importing this module
imports PEFT.
"""

from typing import Any

import torch
from peft.tuners.lora import layer
from peft.utils import other
from torch import Tensor

from moiety.torch._expert_shard import is_shard_key
from moiety.torch._lora import LoraShard, is_per_expert, lora_factors


class ParamWrapper(layer.ParamWrapper):
    """LoRA on one of the experts' weights, of which this rank holds its own experts' part."""

    def update_layer(self, adapter_name: str, *arguments: Any, **options: Any) -> None:
        """Makes the adapter of all experts, so that the seed gives the values of one process."""
        experts: Any = self.get_base_layer()
        self.num_experts = experts.total
        super().update_layer(adapter_name, *arguments, **options)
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
