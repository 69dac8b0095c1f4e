"""moiety's Mixture-of-Experts layer and encoders for PyTorch models, on one process or many."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _problem:
    raise ModuleNotFoundError(
        "moiety.torch needs PyTorch; run `pip install torch safetensors numpy`", name="torch"
    ) from _problem

from moiety.torch._checkpoint import load, save
from moiety.torch._gradients import clip_grad_norm_, parallelize
from moiety.torch._importing.layers import import_checkpoint
from moiety.torch._losses import balance_loss, update_selection_biases, z_loss
from moiety.torch._mesh import Mesh
from moiety.torch._moe import MoE
from moiety.torch._optimizer import ShardedOptimizer
from moiety.torch._pretrained import from_pretrained
from moiety.torch._stack import Stack
from moiety.torch._trainers import parallelize_trainer
from moiety.torch._unshard import full_state_dict, unshard

__all__ = [
    "Mesh",
    "MoE",
    "ShardedOptimizer",
    "Stack",
    "balance_loss",
    "clip_grad_norm_",
    "from_pretrained",
    "full_state_dict",
    "import_checkpoint",
    "load",
    "parallelize",
    "parallelize_trainer",
    "save",
    "unshard",
    "update_selection_biases",
    "z_loss",
]
