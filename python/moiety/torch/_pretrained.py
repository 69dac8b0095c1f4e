"""mt.from_pretrained: transformers' own models, with mt.MoE in place of their MoE blocks."""

import copy
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moiety._native import ROUTER, PathName, check_base, find_model
from moiety.torch._checks import abbreviated
from moiety.torch._mesh import Mesh, checked_mesh
from moiety.torch._model_building import empty_model
from moiety.torch._model_files import accept_saved_names, read_model
from moiety.torch._names import TOKENIZER_ATTRIBUTE, is_from_transformers, tensor_name
from moiety.torch._peft_models import (
    ADAPTER_CONFIG,
    base_of_adapter,
    load_unsharded_adapter,
    with_adapter,
)
from moiety.torch._prediction_layers import carried_names, carry, prediction_tensors
from moiety.torch._quantized_files import ModelFiles
from moiety.torch._stack import Stack
from moiety.torch._tensor_files import read_json
from moiety.torch._tokenizer_files import read_tokenizer_files
from moiety.torch._unparallelized import register_mesh
from moiety.torch._unshard import save_whole_model

# Keywords of transformers that only concern downloading. Nothing is downloaded here.
_DOWNLOAD_KEYWORDS = ("token", "proxies", "local_files_only")
# Keywords that transformers' configs accept without having an attribute of that name.
_IMPLEMENTATION_KEYWORDS = ("attn_implementation", "experts_implementation")
# Published model types that transformers knows under another name.
_ALIASES = {"kimi_k2": "deepseek_v3"}


def _refuse_unknown(names: list[str]) -> None:
    if names:
        raise TypeError(f"{abbreviated(names)} is not a key of the model's config; leave it out")


def _in_hub_cache(
    name: str, revision: str | None, cache_dir: PathName | None, subfolder: str
) -> Path:
    """The hub cache's snapshot folder that has a model or an adapter in `subfolder`."""
    from huggingface_hub import try_to_load_from_cache

    files = [Path(subfolder, file) for file in ("config.json", ADAPTER_CONFIG)]
    for file in files:
        found = try_to_load_from_cache(
            name, str(file), str(cache_dir) if cache_dir else None, revision
        )
        if isinstance(found, str):
            return Path(found).parents[len(file.parts) - 1]
    options = {"--revision": revision, "--cache-dir": cache_dir}
    flags = "".join(f" {option} {value}" for option, value in options.items() if value)
    raise ValueError(
        f"the hub cache has no {files[0]} for revision {revision or 'main'} of {name}; run "
        f"`hf download {name}{flags}`"
    )


def _locate(
    name: PathName, revision: str | None, cache_dir: PathName | None, subfolder: str
) -> Path:
    if Path(name).exists() and revision not in (None, "main"):
        raise ValueError(
            f"revision is {revision!r}, but {name} is a folder, which has no revisions; name the "
            "model as the hub does, or the folder that holds that revision"
        )
    if not Path(name).exists() and (revision not in (None, "main") or cache_dir or subfolder):
        name = _in_hub_cache(str(name), revision, cache_dir, subfolder)
    return find_model(Path(name, subfolder) if subfolder else name)


def _config_class(transformers: Any, stored: dict[str, Any], path: Path) -> Any:
    model_type, text_config = str(stored.get("model_type")), stored.get("text_config")
    model_type = _ALIASES.get(model_type, model_type)
    family = f"{model_type}_text" if isinstance(text_config, dict) else model_type
    if not tensor_name(family, ROUTER):
        raise ValueError(
            f"{path}: model_type is {stored.get('model_type')!r}, which is not one of moiety's "
            "families; put moiety.torch.MoE into that model yourself"
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise ImportError(
            f"transformers {transformers.__version__} has no {model_type}; run "
            "`pip install -U transformers`"
        )
    return transformers.CONFIG_MAPPING[model_type]


def _read_config(transformers: Any, folder: Path, settings: dict[str, Any]) -> Any:
    stored = read_json(folder / "config.json")
    config_class = _config_class(transformers, stored, folder / "config.json")
    if settings.get("quantization_config"):
        raise ValueError(f"{folder} would be quantized; leave quantization_config out")
    if (folder / ADAPTER_CONFIG).exists():
        raise NotImplementedError(
            f"{folder} also holds a PEFT adapter, which would be left out; move it to a folder of "
            "its own, and open that"
        )
    # The weights become floats, and the model is transformers' own.
    for keys in (stored, stored.get("text_config")):
        if isinstance(keys, dict):
            keys.pop("quantization_config", None)
            keys.pop("auto_map", None)
    stored["model_type"] = config_class.model_type
    # transformers drops some keywords without listing them as unused.
    whole = config_class.from_dict(copy.deepcopy(stored))
    text = whole.get_text_config()
    own = {k: v for k, v in settings.items() if k in _IMPLEMENTATION_KEYWORDS or hasattr(whole, k)}
    others = settings.keys() - own.keys() - {"quantization_config"}
    _refuse_unknown(sorted(key for key in others if not hasattr(text, key)))
    if others:
        stored["text_config"] |= {key: settings[key] for key in others}
    config = config_class.from_dict(stored, **own)
    config.name_or_path = folder
    return config


def _load_weights(model: Any, files: ModelFiles, mesh: Mesh | None) -> None:
    """Loads the weights into a model that is on the meta device."""
    state, unused = read_model(model, files, mesh.rank if mesh else 0)
    model.load_state_dict(state, assign=True)
    if unused:
        warnings.warn(
            f"the model does not use {abbreviated(unused)} of {files.folder}", stacklevel=4
        )


def _load_generation_config(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)


def _classifier(folder: Path, mesh: Mesh | None, dtype: torch.dtype, config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        model = Stack.from_config(config, mesh).to(dtype)
    _load_weights(model, ModelFiles(folder), mesh)
    return model


def _language_model(
    folder: Path, mesh: Mesh | None, dtype: torch.dtype, settings: dict[str, Any]
) -> Any:
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise ImportError("from_pretrained needs transformers 5; run `pip install -U transformers`")
    model = empty_model(_read_config(transformers, folder, settings), dtype, mesh)
    files = ModelFiles(folder)
    _load_weights(model, files, mesh)
    carry(model, files, prediction_tensors(model, files.names))
    for part in (*model.modules(), *model.parameters(), *model.buffers()):
        part._is_hf_initialized = True  # else a wrapping model's post_init reinitializes it
    _load_generation_config(model, folder)
    vars(model)[TOKENIZER_ATTRIBUTE] = read_tokenizer_files(folder)
    model.register_load_state_dict_pre_hook(accept_saved_names)
    if mesh:
        register_mesh([model], mesh)
    if carried_names(model):
        model.save_pretrained = partial(save_whole_model, model)
    if mesh and mesh.ep > 1:
        for part in filter(is_from_transformers, model.modules()):
            part.save_pretrained = partial(save_whole_model, part)
        model.load_adapter = partial(load_unsharded_adapter, model)
        # A rank that has finished must still run its experts for the others.
        model.generate = partial(type(model).generate, model, synced_gpus=True)
    return model


def _adapted_model(
    folder: Path,
    mesh: Mesh | None,
    dtype: torch.dtype,
    cache_dir: PathName | None,
    settings: dict[str, Any],
) -> Any:
    name, revision = base_of_adapter(folder)
    try:
        base_folder = _locate(name, revision, cache_dir, "")
    except ValueError as problem:
        raise ValueError(
            f"cannot find {name}, the base model that {folder / ADAPTER_CONFIG} names: {problem}. "
            "If it has moved, use peft.PeftModel.from_pretrained(mt.from_pretrained(BASE), ADAPTER)"
        ) from None
    if _holds_only_an_adapter(base_folder):
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} names {name} as its base model, which is an adapter too; "
            "merge that into its own base, and name the result"
        )
    check_base(folder, base_folder)
    base = from_pretrained(
        name, mesh, dtype=dtype, revision=revision, cache_dir=cache_dir, **settings
    )
    # An adapter that was trained with new tokens or a new chat template has its own tokenizer.
    vars(base)[TOKENIZER_ATTRIBUTE] = read_tokenizer_files(folder) or vars(base).get(
        TOKENIZER_ATTRIBUTE, {}
    )
    _load_generation_config(base, folder)
    return with_adapter(base, folder)


def _holds_only_an_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def from_pretrained(
    name: PathName,
    mesh: Mesh | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
    cache_dir: PathName | None = None,
    subfolder: str = "",
    **settings: Any,
) -> Any:
    """Loads a transformers causal LM whose MoE blocks are mt.MoE, or a classifier as a Stack.

    `name` is a Hugging Face folder, a run's output folder, or a model in the local hub cache. Each
    rank reads only its own experts. `revision`, `cache_dir` and `subfolder` are as in transformers,
    but nothing is downloaded. `settings` override keys of the config. The model is in eval mode.
    A PEFT adapter's folder gives a trainable PeftModel over the base model that it names.
    """
    if "torch_dtype" in settings:  # as a key of the config, it would be silently ignored
        raise TypeError("from_pretrained has no keyword torch_dtype; pass dtype")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}; use one such as torch.float32")
    mesh, folder = checked_mesh(mesh), _locate(name, revision, cache_dir, subfolder or "")
    if _holds_only_an_adapter(folder):
        return _adapted_model(folder, mesh, dtype, cache_dir, settings).eval()
    stored = read_json(folder / "config.json")
    if settings.pop("force_download", False):
        raise ValueError("force_download is set, but moiety downloads nothing; run `hf download`")
    if settings.pop("trust_remote_code", False) and stored.get("auto_map"):
        raise NotImplementedError(
            f"trust_remote_code asks for the code that {folder} names, but moiety only uses "
            "transformers' own model; leave it out to use that"
        )
    settings = {key: value for key, value in settings.items() if key not in _DOWNLOAD_KEYWORDS}
    if stored.get("model_type") != "moiety_stack":
        model = _language_model(folder, mesh, dtype, settings).eval()
        if not (Path(name).exists() or revision or cache_dir or subfolder):
            # PEFT records this name as an adapter's base. A path in the cache is not portable.
            model.name_or_path = model.config.name_or_path = str(name)
        return model
    _refuse_unknown([key for key in settings if key not in stored])
    return _classifier(folder, mesh, dtype, stored | settings).eval()
