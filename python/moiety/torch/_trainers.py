"""mt.parallelize_trainer, which makes a Trainer of transformers or TRL work with sharded experts.

A Trainer assumes that all ranks hold the same model. It wraps the model in DistributedDataParallel,
clips by the local gradient norm, and saves only what rank 0 holds. The methods that do so are
replaced on the instance, so that any subclass of Trainer works. Checkpoints keep their usual files.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from moiety.torch._collectives import Communicator
from moiety.torch._gradients import clip_grad_norm_, parallelize
from moiety.torch._mesh import Mesh, checked_mesh, communicator_of
from moiety.torch._optimizer import gather_state, local_state, require_elementwise
from moiety.torch._peft_models import adapter_state_dict, is_peft_model
from moiety.torch._placement import Placement, ShardingInfo
from moiety.torch._step_checks import SHARD_OPTION, parameters_of
from moiety.torch._unshard import gathered_state_dict

Trainer = TypeVar("Trainer")
Method = Callable[..., Any]  # the method that a function replaces


def _prepare_model(
    trainer: Any, prepare: Method, model: nn.Module, *arguments: Any, **options: Any
) -> Any:
    """In evaluation mode, accelerate applies autocast and compiles, but does not wrap in DDP."""
    if model is trainer.model:
        return prepare(model, *arguments[:1], **options | {"evaluation_mode": True})
    return prepare(model, *arguments, **options)


def _clip(
    accelerator: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm, norm_type).to(accelerator.device)


def _writers(trainer: Any, comm: Communicator) -> list[int]:
    """Rank 0 or, with save_on_each_node, each node's first rank. Collective."""
    comm.require_same(["a save of the trainer"], "what they call, which all ranks must")
    saves = comm.all_gather_object(bool(trainer.args.should_save))
    return [rank for rank in range(comm.size) if saves[rank]]


def _save_model(
    trainer: Any, comm: Communicator, save: Method, output_dir: str | None = None
) -> None:
    model = trainer.model
    has_adapter = is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)
    gather = adapter_state_dict if has_adapter else gathered_state_dict
    state = gather(model, _writers(trainer, comm))
    with comm.failing_together():
        if state is not None:
            save(output_dir, state_dict=state)


def _optimizer_of(trainer: Any) -> tuple[Optimizer, dict[int, Placement]]:
    """The optimizer inside accelerate's wrappers, and its sharded parameters by their number."""
    optimizer = trainer.optimizer
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    sharding = ShardingInfo(parameters_of(optimizer))
    placements = enumerate(map(sharding.placement, sharding.parameters))
    return optimizer, {number: placement for number, placement in placements if placement.ep > 1}


def _save_optimizer(trainer: Any, comm: Communicator, save: Method, output_dir: str) -> None:
    (optimizer, placements), writers = _optimizer_of(trainer), _writers(trainer, comm)
    local = {n: state for n, state in optimizer.state_dict()["state"].items() if n in placements}
    with comm.failing_together():
        for number, state in local.items():
            require_elementwise(state, placements[number], comm)
    full = {n: gather_state(local[n], placements[n], comm, writers) for n in sorted(local)}

    def unsharded(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        groups = [{k: v for k, v in g.items() if k != SHARD_OPTION} for g in saved["param_groups"]]
        return {**saved, "state": saved["state"] | full, "param_groups": groups}

    with comm.failing_together(), optimizer.register_state_dict_post_hook(unsharded):
        save(output_dir)


def _load_optimizer(trainer: Any, comm: Communicator, load: Method, checkpoint: str | None) -> None:
    optimizer, placements = _optimizer_of(trainer)

    def sharded(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        full = {number: state for number, state in saved["state"].items() if number in placements}
        local = {n: local_state(state, n, placements[n], comm) for n, state in full.items()}
        return {**saved, "state": saved["state"] | local}

    with comm.failing_together(), optimizer.register_load_state_dict_pre_hook(sharded):
        load(checkpoint)


_REPLACEMENTS: dict[str, Method] = {
    "_save": _save_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_optimizer_and_scheduler": _load_optimizer,
}


def _unpatched(owner: object, name: str) -> Method:
    """The class's own method, so that a second call of parallelize_trainer changes nothing."""
    return partial(getattr(type(owner), name), owner)


def _check(trainer: Any, ranks: int) -> None:
    if not all(hasattr(trainer, name) for name in ("accelerator", *_REPLACEMENTS)):
        raise TypeError(
            f"the trainer is a {type(trainer).__name__}; pass a Trainer of transformers 5 or TRL"
        )
    if trainer.accelerator.num_processes != ranks:
        raise ValueError(
            f"the trainer splits its data over {trainer.accelerator.num_processes} processes, but "
            f"the mesh has {ranks}; pass the model's mesh and, without GPUs, set use_cpu=True in "
            "the trainer's arguments"
        )
    conflicts = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled,
        "parallelism_config": getattr(trainer.accelerator, "parallelism_config", None),
        "model_init": trainer.model_init,
    }
    for name in (name for name, is_set in conflicts.items() if is_set):
        raise NotImplementedError(
            f"the trainer has {name}, which would replace or shard the model that moiety "
            "parallelizes; leave it out"
        )


def parallelize_trainer(trainer: Trainer, mesh: Mesh | None, *, overlap: bool = True) -> Trainer:
    """Parallelizes the model of a Trainer of transformers or TRL, in place of DDP. Collective.

    Returns the same trainer. It now clips by the norm over all ranks' experts, and its checkpoints
    are those of one process, which resume on any mesh. `save_model` is collective.
    """
    comm = communicator_of(checked_mesh(mesh))
    _check(trainer, comm.size)
    members = vars(trainer)
    parallelize(members["model"], mesh, overlap=overlap)
    accelerator = members["accelerator"]
    accelerator.prepare_model = partial(
        _prepare_model, trainer, _unpatched(accelerator, "prepare_model")
    )
    accelerator.clip_grad_norm_ = partial(_clip, accelerator)
    for name, replacement in _REPLACEMENTS.items():
        members[name] = partial(replacement, trainer, comm, _unpatched(trainer, name))
    return trainer
