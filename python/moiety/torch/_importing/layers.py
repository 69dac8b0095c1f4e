"""mt.import_checkpoint, and the readers for an MoE layer of Tutel, FastMoE or ColossalAI."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations, groupby

import torch
from torch import Tensor

from moiety.torch._checks import abbreviated
from moiety.torch._importing.rank_files import RankState, Source, open_ranks
from moiety.torch._importing.xformers import State, import_stack, stacks_in


def _router(ranks: Sequence[RankState], key: str) -> Tensor:
    """A router tensor, which must be equal on all ranks. Some libraries save it on rank 0 only."""
    first = ranks[0].require(key)
    for rank in ranks[1:]:
        theirs = rank.get(key)
        if theirs is not None and not theirs.equal(first):
            raise ValueError(
                f"{rank.prefix}{key} differs between {ranks[0].name} and {rank.name}; pass the "
                "files of one checkpoint"
            )
    return first


def _any_rank_has(ranks: Sequence[RankState], key: str) -> bool:
    return any(rank.get(key) is not None for rank in ranks)


def _expert_count_error(ranks: Sequence[RankState], experts: int, found: str) -> ValueError:
    return ValueError(
        f"the router in {ranks[0].name} has {experts} experts, but {found}; pass the file of every "
        "rank in one expert-parallel group, and no other"
    )


def _stacked(ranks: Sequence[RankState], parts: list[Tensor], experts: int) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"the experts of {abbreviated([r.name for r in ranks])} differ in their shapes"
        )
    count = sum(len(part) for part in parts)
    if count != experts:
        raise _expert_count_error(ranks, experts, f"the {len(ranks)} given hold {count}")
    return torch.cat(parts)


def _tutel_router(ranks: Sequence[RankState]) -> State:
    if not _any_rank_has(ranks, "gates.0.sim_matrix"):
        return {"gate.weight": _router(ranks, "gates.0.wg.weight")}
    return {
        "gate.weight": _router(ranks, "gates.0.cosine_projector.weight"),
        "gate.bias": _router(ranks, "gates.0.cosine_projector.bias"),
        "gate.anchors": _router(ranks, "gates.0.sim_matrix").T,
        "gate.temperature": _router(ranks, "gates.0.temperature"),
    }


def _with_one_gate(ranks: Sequence[RankState], gate: int | None) -> list[RankState]:
    """Keeps one gate of a Tutel layer that has several, and renames its keys to those of gate 0."""
    gates = f"{ranks[0].prefix}gates."
    pattern = re.compile(re.escape(gates) + r"(\d+)\.(.*)")
    found = [{m[0]: m for key in rank.tensors if (m := pattern.fullmatch(key))} for rank in ranks]
    numbers = sorted({int(match[1]) for each in found for match in each.values()}) or [0]
    if (len(numbers) > 1 and gate is None) or (gate or 0) not in numbers:
        raise ValueError(
            f"gate is {gate!r}, but the layer in {ranks[0].name} has the gates {numbers} and an "
            "MoE has one; pass as gate the gate_index that the layer was called with"
        )
    chosen = []
    for rank, matches in zip(ranks, found, strict=True):
        tensors = {key: tensor for key, tensor in rank.tensors.items() if key not in matches}
        for key, match in matches.items():
            if int(match[1]) == (gate or 0):
                tensors[f"{gates}0.{match[2]}"] = rank.tensors[key]
        chosen.append(replace(rank, tensors=tensors))
    return chosen


def _tutel(ranks: Sequence[RankState]) -> State:
    """Reads a Tutel layer. Its stored shapes vary, so only the order of the elements is used.

    With more ranks than experts, each rank has a slice of one expert, and the last may be padded.
    """
    state = _tutel_router(ranks)
    experts, dim = (
        len(state.get("gate.anchors", state["gate.weight"])),
        state["gate.weight"].shape[1],
    )
    if experts % len(ranks) and len(ranks) % experts:
        raise _expert_count_error(ranks, experts, f"there are {len(ranks)} files")
    slices = max(len(ranks) // experts, 1)

    def joined(key: str, *shape: int) -> Tensor:
        """Joins the ranks' tensors into [experts, *shape], where -1 is the hidden size."""
        parts = [rank.require(f"experts.{key}") for rank in ranks]
        if parts[0].ndim == 3 and len(parts[0]) * len(ranks) != experts * slices:
            raise _expert_count_error(
                ranks, experts, f"the files hold {len(parts[0]) * len(ranks)}"
            )
        sizes = {part.numel() for part in parts}
        each, over = divmod(parts[0].numel() * len(ranks), experts)
        used = each if shape == (-1,) else dim if shape == (dim,) else each - each % dim
        if len(sizes) > 1 or over or not 0 <= each - used < slices or not used:
            raise _expert_count_error(
                ranks, experts, f"{key} does not divide into that many of width {dim}"
            )
        flat = torch.cat([part.reshape(-1) for part in parts]).view(experts, each)
        return flat[:, :used].reshape(experts, *shape)

    if any(_any_rank_has(ranks, f"experts.W_fc{n}") for n in (1, 2, 3)):
        gate_up = torch.cat([joined("W_fc1", dim, -1), joined("W_fc2", dim, -1)], 2)
        down = joined("W_fc3", -1, dim)
        return {**state, "experts.gate_up_proj": gate_up.mT, "experts.down_proj": down.mT}
    old = _any_rank_has(ranks, "experts.0.fc1_weight")
    weight, bias = (
        ("0.fc{}_weight", "0.fc{}_bias") if old else ("batched_fc{}_w", "batched_fc{}_bias")
    )
    state["experts.up_proj"] = joined(weight.format(1), -1, dim)
    state["experts.down_proj"] = joined(weight.format(2), -1, dim).mT
    for name, key, size in (("up", bias.format(1), -1), ("down", bias.format(2), dim)):
        if _any_rank_has(ranks, f"experts.{key}"):
            state[f"experts.{name}_proj_bias"] = joined(key, size)
    return state


def _fastmoe_tensors(rank: RankState, key: str) -> list[Tensor]:
    """A rank's tensors for `key`, from FastMoE's fused layout or its module-per-expert layout."""
    pattern = re.compile(re.escape(rank.prefix) + r"experts\.(\d+)\.")
    numbers = [int(found[1]) for name in rank.tensors if (found := pattern.match(name))]
    if not numbers:
        return [rank.require(f"experts.{key}")]
    return [rank.require(f"experts.{number}.{key}") for number in range(max(numbers) + 1)]


def _fastmoe(ranks: Sequence[RankState]) -> State:
    if _any_rank_has(ranks, "gate.w_gate"):
        warnings.warn("the gate's learned noise, w_noise, is left out", stacklevel=3)
        state = {"gate.weight": _router(ranks, "gate.w_gate").T}
    else:
        state = {"gate.weight": _router(ranks, "gate.gate.weight")}
    if _any_rank_has(ranks, "gate.gate.bias"):
        state["gate.bias"] = _router(ranks, "gate.gate.bias")

    # Under Megatron's tensor parallelism, each group has a part of the hidden units.
    groups = [list(group) for _, group in groupby(ranks, lambda rank: rank.tensor_parallel_rank)]
    for ours, theirs, hidden_axis in (
        ("up_proj", "htoh4.weight", 1),
        ("down_proj", "h4toh.weight", 2),
        ("up_proj_bias", "htoh4.bias", 1),
        ("down_proj_bias", "h4toh.bias", None),
    ):
        keys = (key for rank in ranks for key in rank.tensors if key.startswith(rank.prefix))
        if "bias" in ours and not any(key.endswith(theirs) for key in keys):
            continue
        parts = [
            _stacked(
                group,
                [tensor for rank in group for tensor in _fastmoe_tensors(rank, theirs)],
                len(state["gate.weight"]),
            )
            for group in groups
        ]
        total = torch.cat(parts, hidden_axis) if hidden_axis else torch.stack(parts).sum(0)
        state[f"experts.{ours}"] = total
    return state


def colossal(ranks: Sequence[RankState]) -> State:
    router = _router(ranks, "gate_weight")

    def joined(key: str, hidden_axis: int) -> Tensor:
        """Returns [experts, out, in], from expert-parallel or tensor-parallel shards."""
        parts = [rank.require(f"experts.{key}") for rank in ranks]
        if any(len(part) != len(router) for part in parts):
            return _stacked(ranks, parts, len(router)).mT
        repeated = all(part.equal(parts[0]) for part in parts[1:])
        return (parts[0] if repeated else torch.cat(parts, hidden_axis)).mT

    state = {"gate.weight": router, "experts.down_proj": joined("wo", 1)}
    if _any_rank_has(ranks, "experts.wi"):
        return {**state, "experts.up_proj": joined("wi", 2)}
    gate, up = joined("wi_gate", 2), joined("wi_up", 2)
    if gate.shape != up.shape:
        raise ValueError(
            f"{ranks[0].prefix}experts.wi_gate is wider than wi_up, as in OpenMoE, whose experts "
            "multiply three terms; moiety has no such expert"
        )
    return {**state, "experts.gate_up_proj": torch.cat([gate, up], 1)}


# Maps a pattern for what follows "experts." in a key to the reader for that library.
_LIBRARIES: dict[str, Callable[[Sequence[RankState]], State]] = {
    r"batched_fc[12]_\w+|W_fc[123]|0\.fc[12]_\w+": _tutel,
    r"(\d+\.)?(htoh4|h4toh)\.\w+": _fastmoe,
    r"wi|wi_gate|wi_up|wo": colossal,
}


def layers_in(ranks: Sequence[RankState]) -> dict[str, Callable[[Sequence[RankState]], State]]:
    """Maps the key prefix of each MoE layer to the function that reads it."""
    return {
        found[1]: reader
        for rank in ranks
        for key in rank.tensors
        for pattern, reader in _LIBRARIES.items()
        if (found := re.fullmatch(rf"((?:.*\.)?)experts\.(?:{pattern})", key))
    }


def _choose_layer(prefixes: Sequence[str], prefix: str, where: str) -> str:
    """Finds the layer that `prefix` names. Wrappers and nested dicts may have prepended to it."""
    prefix += "." if prefix and not prefix.endswith(".") else ""
    fitting = [known for known in prefixes if f".{known}".endswith(f".{prefix}")]
    if prefix in prefixes or len(fitting) == 1:
        return prefix if prefix in prefixes else fitting[0]
    if not prefixes:
        raise ValueError(
            f"{where} has no experts of Tutel, FastMoE or ColossalAI, and no encoder of xFormers; "
            "pass their files"
        )
    known = abbreviated([repr(known) for known in fitting or prefixes])
    raise ValueError(f"prefix is {prefix!r}, which is not one layer of {where}; use one of {known}")


def _require_consistent_shapes(state: State, where: str) -> None:
    experts, dim, hidden = state["experts.down_proj"].shape
    wanted = {
        "experts.up_proj": (experts, hidden, dim),
        "experts.gate_up_proj": (experts, 2 * hidden, dim),
        "experts.up_proj_bias": (experts, hidden),
        "experts.down_proj_bias": (experts, dim),
        "gate.weight": (len(state["gate.weight"]), dim),
    }
    for name in (name for name in wanted if name in state and state[name].shape != wanted[name]):
        raise ValueError(
            f"{name} has the shape {tuple(state[name].shape)} in {where}, and not {wanted[name]}; "
            "a rank is missing, or the experts' output is not as wide as their input"
        )


def _require_both_biases(state: State, where: str) -> None:
    if ("experts.up_proj_bias" in state) != ("experts.down_proj_bias" in state):
        raise ValueError(
            f"the experts in {where} have only one of their two biases; if they were trained so, "
            "pass the state dicts with zeros for the other"
        )


def _refuse_repeated_ranks(ranks: Sequence[RankState], state: State) -> None:
    """Detects a rank that is given twice in place of a missing one, where all shapes still fit.

    Equal ranks are legitimate if each holds the whole layer, or if all experts are equal, as they
    are after upcycling.
    """
    down, prefix = state["experts.down_proj"], f"{ranks[0].prefix}experts."
    by_rank = [
        {k: t for k, t in r.tensors.items() if k.startswith(prefix) and t.ndim} for r in ranks
    ]
    total = sum(tensor.numel() for name, tensor in state.items() if name.startswith("experts."))
    if all(sum(tensor.numel() for tensor in each.values()) >= total for each in by_rank):
        return
    is_upcycled = all(expert.equal(down[0]) for expert in down[1:])
    for (a, ours), (b, theirs) in combinations(zip(ranks, by_rank, strict=True), 2):
        if not ours or ours.keys() != theirs.keys():
            continue
        if all(
            t.is_set_to(theirs[k]) if is_upcycled else t.equal(theirs[k]) for k, t in ours.items()
        ):
            raise ValueError(
                f"{a.name} and {b.name} hold the same experts, so one rank is given twice; pass "
                "the file of every rank in one expert-parallel group, and no other"
            )


def import_checkpoint(
    rank_files: Source | Iterable[Source], prefix: str = "", *, gate: int | None = None
) -> dict[str, Tensor]:
    """Converts another library's checkpoint to a full state dict.

    It reads an MoE from the ranks' files of Tutel, FastMoE or ColossalAI, or a Stack from a model
    of xFormers' factory. `rank_files` are paths, a glob, a Tutel pattern with {rank} and {size}, or
    state dicts in rank order. `prefix` is the layer's path in their keys, and is optional if there
    is one layer. `gate` is the gate_index of a Tutel layer that has several gates. The files do not
    record top_k, the activation or the capacity: pass those to the MoE yourself.
    """
    ranks = open_ranks(rank_files)
    if not ranks:
        raise ValueError("only a .master file was given; add each rank's")
    layers = layers_in(ranks)
    chosen = _choose_layer(
        [*layers, *sorted(stacks_in(ranks) - set(layers))], prefix, ranks[0].name
    )
    ranks = [replace(rank, prefix=chosen) for rank in ranks]
    if chosen not in layers:
        return import_stack(ranks)
    state = layers[chosen](_with_one_gate(ranks, gate))
    where = abbreviated([rank.name for rank in ranks])
    _require_consistent_shapes(state, where)
    _require_both_biases(state, where)
    _refuse_repeated_ranks(ranks, state)
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
