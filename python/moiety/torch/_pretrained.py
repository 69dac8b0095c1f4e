"""transformers' own models, with our layer in the place of their MoE blocks."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moiety._native import PathName, find_model
from moiety.torch._checks import some_of
from moiety.torch._layer import MoE
from moiety.torch._mesh import Mesh, checked_mesh
from moiety.torch._model_files import read_model
from moiety.torch._names import ROUTER, tensor_name
from moiety.torch._stack import Stack
from moiety.torch._tensor_files import TensorFiles, read_json
from moiety.torch._whole import refuse_save_pretrained


class SparseBlock(MoE):
    """It keeps the block's router, for its weights and hooks, and its shared expert."""

    def __init__(self, block: Any, router_name: str, config: Any, mesh: Mesh | None) -> None:
        router, down = getattr(block, router_name), block.experts.down_proj
        experts, dim, hidden = down.shape
        super().__init__(
            dim,
            hidden,
            experts,
            config.num_experts_per_tok,
            normalize=getattr(router, "norm_topk_prob", True),
            mesh=mesh,
            jitter=getattr(block, "jitter_noise", 0),
            scores="sigmoid" if hasattr(router, "e_score_correction_bias") else "softmax",
            scale=getattr(router, "routed_scaling_factor", 1),
            groups=getattr(router, "num_group", 1),
            top_groups=getattr(router, "topk_group", 1),
            device=down.device,
            dtype=down.dtype,
        )
        ours, self._router_name = self.experts, router_name
        self._modules.clear()
        for name, child in block.named_children():
            self.add_module(name, ours if name == "experts" else child)

    def forward(self, x: Tensor) -> Tensor:
        if self._router()._forward_hooks:  # by which output_router_logits collects them
            self._router()(x.reshape(-1, self.dim))
        y: Tensor = super().forward(x)
        shared = self._modules.get("shared_expert") or self._modules.get("shared_experts")
        if shared is None:
            return y
        gate = self._modules.get("shared_expert_gate")
        return y.add(shared(x) if gate is None else gate(x).sigmoid() * shared(x))


def _read_config(transformers: Any, folder: Path, settings: dict[str, Any]) -> Any:
    stored = read_json(folder / "config.json")
    if not tensor_name(str(stored.get("model_type")), ROUTER, True):
        raise ValueError(
            f"{folder / 'config.json'}: model_type is {stored.get('model_type')!r}, which is none "
            "of moiety's families; put moiety.torch.MoE into that model yourself"
        )
    if stored.get("quantization_config"):
        raise ValueError(f"{folder} is quantized; use the model's floating-point weights")
    config, unknown = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, **settings
    )
    if refused := [name for name in unknown if name in settings]:
        raise TypeError(f"{some_of(refused)} is no key of the model's config; leave it out")
    return config


def _replace_blocks(model: Any, mesh: Mesh | None) -> None:
    config = model.config
    pattern = tensor_name(config.model_type, ROUTER, True) or ""
    *_, block_name, router_name, _ = pattern.split(".")
    for layer in model.model.layers:
        block = getattr(layer, block_name)
        if not hasattr(block, "experts"):
            continue
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act is {config.hidden_act!r}; gated experts need 'silu'")
        setattr(layer, block_name, SparseBlock(block, router_name, config, mesh))


def _fill(model: Any, folder: Path, mesh: Mesh | None) -> None:
    """From the meta device."""
    state, unused = read_model(model, TensorFiles(folder, "model"), mesh.rank if mesh else 0)
    model.load_state_dict(state, assign=True)
    if unused := [name for name in unused if not name.endswith("rotary_emb.inv_freq")]:
        warnings.warn(f"the model does not use {some_of(unused)} of {folder}", stacklevel=4)


def _classifier(folder: Path, mesh: Mesh | None, dtype: torch.dtype, config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        model = Stack.from_config(config, mesh).to(dtype)
    _fill(model, folder, mesh)
    return model


def _language_model(
    folder: Path, mesh: Mesh | None, dtype: torch.dtype, settings: dict[str, Any]
) -> Any:
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise ImportError("from_pretrained needs transformers 5; run `pip install -U transformers`")
    config = _read_config(transformers, folder, settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    _replace_blocks(model, mesh)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its table is not saved

    _fill(model, folder, mesh)
    for part in (*model.modules(), *model.parameters(), *model.buffers()):
        part._is_hf_initialized = True  # or post_init, of a model around this one, draws it anew
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if mesh and mesh.ep > 1:
        model.save_pretrained = refuse_save_pretrained
    return model


def from_pretrained(
    name: PathName, mesh: Mesh | None = None, *, dtype: torch.dtype = torch.float32, **settings: Any
) -> Any:
    """transformers' causal language model, in evaluation mode, whose MoE blocks are ours; or the
    Stack of a classifier that the command saved.

    `name` is a Hugging Face folder, a run's output folder, or a model in the local hub cache. Of
    the experts, only this rank's are read. `settings` replace keys of the config.
    """
    dtype = settings.pop("torch_dtype", dtype)  # its older name in transformers
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}; use one such as torch.float32")
    mesh, folder = checked_mesh(mesh), find_model(name)
    stored = read_json(folder / "config.json")
    if stored.get("model_type") != "moiety_stack":
        return _language_model(folder, mesh, dtype, settings).eval()
    if refused := [key for key in settings if key not in stored]:
        raise TypeError(f"{some_of(refused)} is no key of the model's config; leave it out")
    return _classifier(folder, mesh, dtype, stored | settings).eval()
