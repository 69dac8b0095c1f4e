"""Opens PEFT adapters, makes PEFT's wrappers shard them with the experts, and saves them unsharded.

PEFT has no extension point for `target_parameters`. A wrapper registers the module that it wraps
before it makes any tensor, so PyTorch's hook on module registration serves as one.
"""

import re
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from moiety._native import PathName
from moiety.torch._expert_shard import has_shards, is_shard_key
from moiety.torch._lora import LoraShard
from moiety.torch._mesh import communicator_of
from moiety.torch._placement import ShardingInfo
from moiety.torch._routed_experts import RoutedExperts
from moiety.torch._submodules import peft_chain
from moiety.torch._tensor_files import read_json
from moiety.torch._unshard import gathered_state_dict

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Finds where a name of the text model alone lacks the "language_model." that it has in a multimodal
# model. The name may be a regular expression, in which the dots are escaped.
_IN_TEXT_MODEL = r"\bmodel(\\?\.)(?=layers|embed_tokens|norm)"
_IN_MULTIMODAL_MODEL = r"model\1language_model\1"
_KEYS_WITH_NAMES = (
    *("target_modules", "exclude_modules", "target_parameters", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices"),
)


def is_peft_model(model: nn.Module) -> bool:
    module = sys.modules.get("peft.peft_model")
    return isinstance(model, getattr(module, "PeftModel", ()))


def base_of_adapter(folder: Path) -> tuple[str, str | None]:
    """The name and the revision of an adapter's base model."""
    config = read_json(folder / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} has no base_model_name_or_path; set it to the base model"
        )
    if not any((folder / file).is_file() for file in _ADAPTER_WEIGHTS):  # PEFT would ask the hub
        raise FileNotFoundError(
            f"{folder / _ADAPTER_WEIGHTS[0]} is missing; restore it from a copy"
        )
    return name, config.get("revision")


def _with_multimodal_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_multimodal_names(name): item for name, item in value.items()}
    if isinstance(value, list | set):
        return type(value)(map(_with_multimodal_names, value))
    return re.sub(_IN_TEXT_MODEL, _IN_MULTIMODAL_MODEL, value) if isinstance(value, str) else value


def with_adapter(base: Any, folder: Path) -> Any:
    """The PeftModel of the adapter in `folder`, in which every one of its tensors has been used.

    Over a multimodal model, the adapter may also have the names of the text model alone.
    """
    try:
        import peft
    except ModuleNotFoundError as problem:
        raise ModuleNotFoundError(
            f"{folder} is an adapter, which needs PEFT; run `pip install peft`", name="peft"
        ) from problem
    config = peft.PeftConfig.from_pretrained(str(folder))
    is_multimodal = hasattr(base.base_model, "language_model")
    for key in _KEYS_WITH_NAMES if is_multimodal else ():
        if hasattr(config, key):
            setattr(config, key, _with_multimodal_names(getattr(config, key)))
    return peft.PeftModel.from_pretrained(
        base,
        folder,
        config=config,
        is_trainable=not config.is_prompt_learning,  # PEFT cannot train those further
        key_mapping={_IN_TEXT_MODEL: _IN_MULTIMODAL_MODEL} if is_multimodal else None,
        strict_adapter_check="error",
    )


def _is_of_adapter(name: str) -> bool:
    return not {"lora_A", "lora_B", "modules_to_save"}.isdisjoint(name.split("."))


def adapter_state_dict(model: nn.Module, recipients: Iterable[int]) -> dict[str, Any] | None:
    """A state dict with the unsharded adapters, but without the base's experts. Collective."""
    return gathered_state_dict(model, recipients, _is_of_adapter)


def _save_adapters(model: Any, save_directory: PathName, *arguments: Any, **options: Any) -> None:
    """PeftModel.save_pretrained. Collective if an adapter is sharded and no state dict is given."""
    save = partial(type(model).save_pretrained, model, save_directory, *arguments)
    given = options.get("state_dict")
    keys = model.state_dict() if given is None else given
    if not any(is_shard_key(key) and _is_of_adapter(key) for key in keys):
        save(**options)
        return
    if given is not None:
        raise ValueError(
            "state_dict has only this rank's part of the experts' adapters; leave it out and call "
            "save_pretrained on all ranks, or pass moiety.torch.full_state_dict(model)"
        )
    comm = communicator_of(ShardingInfo(model).mesh)
    comm.require_same(["a call of save_pretrained"], "what they call, which all ranks must")
    writes = comm.all_gather_object(bool(options.get("is_main_process", comm.rank == 0)))
    state = adapter_state_dict(model, [rank for rank in range(comm.size) if writes[rank]])
    with comm.failing_together():
        if state is not None:
            save(**options | {"state_dict": state})


def load_unsharded_adapter(model: Any, *arguments: Any, **options: Any) -> Any:
    """transformers' own load_adapter, which bypasses load_state_dict and so cannot shard."""
    before = sum(isinstance(part, LoraShard) for part in model.modules())
    try:
        return type(model).load_adapter(model, *arguments, **options)
    finally:
        if sum(isinstance(part, LoraShard) for part in model.modules()) > before:
            raise NotImplementedError(
                "transformers' load_adapter cannot shard an adapter on the experts; open it with "
                "moiety.torch.from_pretrained(ADAPTER, mesh), or peft.PeftModel.from_pretrained"
            )


def _needs_our_wrapper(module: nn.Module) -> bool:
    return has_shards(module) or isinstance(peft_chain(module)[-1], RoutedExperts)


def _adapt_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in ("base_layer", "original_module", "base_model") or child is None:
        return
    kind = type(parent)
    if is_peft_model(parent):
        if has_shards(child):
            vars(parent)["save_pretrained"] = partial(_save_adapters, parent)
    elif kind.__module__.startswith("peft.") and _needs_our_wrapper(child):
        from moiety.torch import _peft_wrappers

        for ours in (_peft_wrappers.ParamWrapper, _peft_wrappers.ModulesToSaveWrapper):
            if kind is ours.__base__:
                parent.__class__ = ours


nn.modules.module.register_module_module_registration_hook(_adapt_wrapper)
