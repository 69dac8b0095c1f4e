"""The MoE layer by itself (tests/c/moe_layer.c), against Tutel's results and its rules."""

import ctypes
import json
import math

import pytest
import torch
import torch.nn.functional as F
from reference import assert_each_close
from safetensors.torch import load_file
from support import BUILD, SHARED

CASES = ["route_top1_cap1", "route_top2_cap1", "route_top2_cap1_bpr", "route_cosine_top2"]
ACTIVATIONS = {"relu": (1, F.relu), "gelu_erf": (2, F.gelu)}
SIZES = ["tokens", "width", "hidden", "experts", "top_k", "router_rows"]
# Tutel's names for each.
WEIGHTS = {
    "router": ("gates.0.wg.weight", "gates.0.cosine_projector.weight"),
    "router_bias": ("gates.0.cosine_projector.bias",),
    "anchors": ("gates.0.sim_matrix",),
    "temperature": ("gates.0.temperature",),
    "up": ("experts.batched_fc1_w",),
    "up_bias": ("experts.batched_fc1_bias",),
    "down": ("experts.batched_fc2_w",),
    "down_bias": ("experts.batched_fc2_bias",),
}


class LayerCase(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in [*SIZES, "activation", "normalise", "by_priority"]),
        *((name, ctypes.c_double) for name in ["capacity_factor", "balance_weight"]),
        *((name, ctypes.c_void_p * 2) for name in ["x", "y", *WEIGHTS]),
        ("balance_loss", ctypes.c_double),
        ("dropped", ctypes.c_int64),
    )


def run_layer(settings, given, dy, balance_weight):
    """Gives y, the gradients of (y * dy).sum() + balance_weight * loss, the loss and the drops."""
    values = {name: value.float().contiguous() for name, value in given.items()}
    grads = {name: torch.zeros_like(value) for name, value in values.items()}
    y, dy = torch.empty_like(values["x"]), dy.float()
    experts, hidden, width = values["up"].shape
    case = LayerCase(
        *(len(y), width, hidden, experts, settings["k"], len(values["router"])),
        *(ACTIVATIONS[settings["activation"]][0], settings["k"] > 1),
        *(settings["batch_prioritized_routing"], settings["capacity_factor"], balance_weight),
        y=(y.data_ptr(), dy.data_ptr()),
        **{name: (values[name].data_ptr(), grads[name].data_ptr()) for name in values},
    )
    library = ctypes.CDLL(str(BUILD / "tests" / "c" / "libmoe_layer.so"))
    assert library.run_layer(ctypes.byref(case)) == 0
    return y, grads, case.balance_loss, case.dropped


def by_our_names(stored, prefix=""):
    found = {
        ours: stored[prefix + theirs]
        for ours, names in {"x": ("x",), **WEIGHTS}.items()
        for theirs in names
        if prefix + theirs in stored
    }
    return {k: v.transpose(-1, -2) if k in ("anchors", "down") else v for k, v in found.items()}


@pytest.mark.parametrize("name", CASES)
def test_tutels_own_results(name):
    folder = SHARED / "cases" / "tutel" / name
    if not folder.exists():
        pytest.skip(f"{folder} is not there")
    settings = json.loads((folder / "case.json").read_text())
    stored = load_file(folder / "case.safetensors")
    given = by_our_names(stored)

    y, grads, loss, dropped = run_layer(settings, given, stored["dy"], 0)
    assert_each_close({"y": y, **grads}, {"y": stored["y"], **by_our_names(stored, "grad.")}, 1e-5)
    assert loss == pytest.approx(stored["l_aux"].item(), rel=1e-6)
    assert dropped == settings["dropped_choices"]

    want = by_our_names(stored, "aux_grad.")
    _, grads, _, _ = run_layer(settings, given, torch.zeros_like(y), 1)
    assert_each_close({name: grads.pop(name) for name in want}, want, 1e-5)
    assert not any(grad.any() for grad in grads.values())


def admitted(probs, choice, factor, by_priority):
    tokens, top_k = choice.shape
    capacity = top_k * math.floor(abs(factor) * math.ceil(tokens / probs.shape[1]))
    order = probs.max(1).values.argsort(descending=True) if by_priority else torch.arange(tokens)
    queue = F.one_hot(choice[order].T.flatten(), probs.shape[1])
    ahead = (queue.cumsum(0) * queue).sum(1) - 1
    return (capacity > ahead.view(top_k, tokens).T)[order.argsort()] | (factor == 0)


def by_the_rules(settings, w):
    logits = F.linear(w["x"], w["router"], w.get("router_bias"))
    if "anchors" in w:
        scale = w["temperature"].clamp(max=math.log(100)).exp()
        logits = scale * F.normalize(logits) @ F.normalize(w["anchors"]).T
    probs = logits.softmax(1)
    gates, choice = probs.topk(settings["k"])
    if settings["k"] > 1:
        gates = gates / gates.sum(1, keepdim=True)
    kept = admitted(
        probs, choice, settings["capacity_factor"], settings["batch_prioritized_routing"]
    )
    activation = ACTIVATIONS[settings["activation"]][1]
    hidden = activation(torch.einsum("td,ehd->teh", w["x"], w["up"]) + w["up_bias"])
    results = torch.einsum("teh,edh->ted", hidden, w["down"]) + w["down_bias"]
    weights = torch.zeros_like(probs).scatter(1, choice, gates * kept)
    first = F.one_hot(choice[:, 0], probs.shape[1]).double().mean(0)
    loss = probs.shape[1] * (first * probs.mean(0)).sum()
    return (weights[..., None] * results).sum(1), loss, (~kept).sum().item()


@pytest.mark.parametrize(
    ("k", "factor", "by_priority", "cosine"),
    [(1, 1.25, True, False), (3, 0.7, False, True), (2, -0.9, True, True), (2, 0, False, False)],
)
def test_tutels_rules(k, factor, by_priority, cosine):
    settings = {
        "k": k,
        "capacity_factor": factor,
        "batch_prioritized_routing": by_priority,
        "activation": "gelu_erf" if cosine else "relu",
    }
    shapes = {"x": (67, 19), "router": (7 if cosine else 5, 19), "up": (5, 33, 19)}
    shapes |= {"up_bias": (5, 33), "down": (5, 19, 33), "down_bias": (5, 19)}
    shapes |= {"router_bias": (7,), "anchors": (5, 7), "temperature": (1,)} if cosine else {}
    torch.manual_seed(k)
    given = {name: (0.4 * torch.randn(shape)).double() for name, shape in shapes.items()}
    dy = torch.randn(67, 19)
    y, grads, loss, dropped = run_layer(settings, given, dy, 3)

    want, want_loss, want_dropped = by_the_rules(
        settings, {name: value.requires_grad_() for name, value in given.items()}
    )
    ((want * dy).sum() + 3 * want_loss).backward()
    wanted = {"y": want, **{name: value.grad for name, value in given.items()}}
    assert_each_close({"y": y, **grads}, wanted, 1e-5)
    assert loss == pytest.approx(want_loss.item(), rel=1e-6)
    assert dropped == want_dropped
    assert (dropped > 0) == (factor != 0)
