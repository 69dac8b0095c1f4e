"""Converts the state dict of a model from xFormers' factory to a Stack's names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moiety.torch._importing.rank_files import RankState

State = dict[str, Tensor]

_LAYER = re.compile(r"encoders\.(?:blocks\.)?(\d+)\.(.+)")
_SUBLAYERS = {
    **dict.fromkeys(("mha", "wrap_att", "f"), "attention"),
    **dict.fromkeys(("feedforward", "wrap_ff", "g"), "mlp"),
}
_FIRST_KEYS = re.compile(rf"((?:.*\.)?)encoders\.(?:blocks\.)?\d+\.(?:{'|'.join(_SUBLAYERS)})\..+")

# Maps a key within a layer, without the wrappers' names, to a Stack's. NAME~LABEL is one part of
# the tensor NAME.
_NAMES = {
    r"attention\.rotary_embeddings\.inv_freq": "",
    r"(attention|mlp)\.norm\.(weight|bias)": r"\1_norm.\2",
    r"attention\.in_proj_container\.in_proj_(weight|bias)": r"attention.qkv.\1",
    r"attention\.in_proj_container\.([qkv])_proj[._](weight|bias)": r"attention.qkv.\2~\1",
    r"attention\.proj\.(weight|bias)": r"attention.out.\1",
    r"mlp\.mlp\.[01]\.(weight|bias)": r"mlp.up.\1",
    r"mlp\.mlp\.[23]\.(weight|bias)": r"mlp.down.\1",
    r"mlp\.(?:moe\.)?gate\.wg\.weight": "mlp.gate.weight",
    r"mlp\.moe\.experts\.(\d+)\.mlp\.0\.weight": r"mlp.experts.up_proj~\1",
    r"mlp\.moe\.experts\.(\d+)\.mlp\.0\.bias": r"mlp.experts.up_proj_bias~\1",
    r"mlp\.moe\.experts\.(\d+)\.mlp\.3\.weight": r"mlp.experts.down_proj~\1",
    r"mlp\.moe\.experts\.(\d+)\.mlp\.3\.bias": r"mlp.experts.down_proj_bias~\1",
    r"pose_encoding\.(?:pos_emb|position_embeddings\.weight)": "positions.weight",
    r"pose_encoding\.word_embeddings\.weight": "positions.words",
    r"pose_encoding\.class_token": "positions.class_token",
    r"patch_emb\.1\.(weight|bias)": r"patches.\1",
}


def stacks_in(ranks: Sequence[RankState]) -> set[str]:
    """The key prefixes of the xFormers encoders in the files."""
    keys = (key for rank in ranks for key in rank.tensors)
    return {found[1] for key in keys if (found := _FIRST_KEYS.fullmatch(key))}


def _our_name(rank: RankState, key: str) -> str | None:
    """A Stack's name for the key: "" for a tensor that is not a weight, None for an unknown one."""
    layer = _LAYER.fullmatch(re.sub(r"^(rev_)?enc_(?=pose_encoding)", "encoders.0.", key))
    if not layer:
        return None
    first, *words = layer[2].split(".")
    inner = [word for word in words if word not in ("layer", "sublayer", "net")]
    plain = ".".join([_SUBLAYERS.get(first, first), *inner])
    # If two norms wrap the feed-forward part, the outer one is the stack's final norm.
    second_norm = key.replace("wrap_ff.norm.", "wrap_ff.sublayer.layer.norm.")
    if second_norm != key and rank.get(second_norm) is not None:
        return f"layers.{layer[1]}.final_norm.{words[-1]}"
    for pattern, name in _NAMES.items():
        if found := re.fullmatch(pattern, plain):
            return name and f"layers.{layer[1]}.{found.expand(name)}"
    return None


def _renamed(rank: RankState) -> State:
    """xFormers stores most tensors under two keys. FusedMLP may split a bias into two summands."""
    parts: dict[str, State] = defaultdict(dict)
    for full_key, tensor in rank.tensors.items():
        key = full_key.removeprefix(rank.prefix)
        if full_key != rank.prefix + key or not re.match(r"(en|de)coders\.|(rev_)?enc_pose_", key):
            continue
        name = _our_name(rank, key)
        if name is None:
            raise ValueError(
                f"{rank.name} has {full_key}, which no Stack has; a Stack supports only "
                "encoders with scaled_dot_product or local attention"
            )
        module = re.search(r"mlp\.(\d)\.\w+$", key)
        if name and not parts[name].setdefault(module[1] if module else "", tensor).equal(tensor):
            raise ValueError(
                f"{rank.name} has two different values for {name}, one in {full_key}; pass a "
                "state dict as xFormers gave it"
            )
    state = {name: torch.stack(list(found.values())).sum(0) for name, found in parts.items()}
    for name in (name for name in parts if name.endswith("down.weight") and "2" in parts[name]):
        mlp = name.removesuffix("down.weight")  # a FusedMLP, whose biases may be unsaved zeros
        for bias, size in zip(("down.bias", "up.bias"), state[name].shape, strict=True):
            state.setdefault(mlp + bias, state[name].new_zeros(size))
    return state


def _labelled_parts(
    rank: RankState, state: State, name: str, labels: Iterable[object]
) -> list[Tensor]:
    try:
        return [state[f"{name}~{label}"] for label in labels]
    except KeyError as error:
        raise ValueError(
            f"{rank.name} lacks a part of {name}; pass its complete state dict"
        ) from error


def import_stack(ranks: Sequence[RankState]) -> State:
    """Concatenates the ranks' experts, and takes every other tensor from the first rank."""
    states = [_renamed(rank) for rank in ranks]
    merged = {}
    for name in dict.fromkeys(key.partition("~")[0] for key in states[0]):
        if name in states[0]:
            merged[name] = states[0][name]
        elif ".experts." not in name:
            merged[name] = torch.cat(_labelled_parts(ranks[0], states[0], name, "qkv"))
        else:
            local = range(sum(key.startswith(f"{name}~") for key in states[0]))
            each = (_labelled_parts(*pair, name, local) for pair in zip(ranks, states, strict=True))
            merged[name] = torch.stack([part for parts in each for part in parts])
    for name, tensor in merged.items():
        router = merged.get(name.partition("experts.")[0] + "gate.weight")
        if ".experts." in name and router is not None and len(router) != len(tensor):
            raise ValueError(
                f"{name} has {len(tensor)} experts, and the router in {ranks[0].name} has "
                f"{len(router)}; pass the file of every rank in one group, and no other"
            )
        if name.endswith("positions.weight"):
            merged[name] = tensor.flatten(0, -2)
    return merged
