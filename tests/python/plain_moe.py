"""The float64 reference for mt.MoE in plain PyTorch, which runs every expert on every token."""

import math

import torch
import torch.nn.functional as F


def clamped_swiglu(x):
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


ACTIVATIONS = {
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "star_relu": lambda x: 0.8944 * F.relu(x) ** 2 - 0.4472,
    "smelu": lambda x: torch.where(x.abs() < 2, (x + 2) ** 2 / 8, F.relu(x)),
    "geglu_tanh": lambda x: F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
    "glu": lambda x: x.chunk(2, -1)[0].sigmoid() * x.chunk(2, -1)[1],
    "clamped_swiglu": clamped_swiglu,
}


def within_capacity(probs, choice, factor, by_priority):
    """Which of the choices [tokens, top_k] fit into their experts' capacity, by Tutel's rule."""
    tokens, top_k = choice.shape
    capacity = top_k * math.floor(abs(factor) * math.ceil(tokens / probs.shape[1]))
    order = probs.max(1).values.argsort(descending=True) if by_priority else torch.arange(tokens)
    queue = F.one_hot(choice[order].T.flatten(), probs.shape[1])
    ahead = (queue.cumsum(0) * queue).sum(1) - 1
    return (capacity > ahead.view(top_k, tokens).T)[order.argsort()] | (factor == 0)


def top_k_experts(moe, scores):
    if moe.groups > 1:
        grouped = scores.unflatten(1, (moe.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(moe.top_groups).indices
        excluded = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best, False)
        scores = grouped.masked_fill(excluded[..., None], -math.inf).flatten(1)
    return scores.topk(moe.top_k).indices


def plain_moe(moe, w, x):
    """Returns y and the router's statistics, for the settings of `moe` and the state dict `w`."""
    rows = x.reshape(-1, moe.dim)
    logits = F.linear(rows, w["gate.weight"], w.get("gate.bias"))
    if "gate.anchors" in w:
        length = w["gate.temperature"].clamp(max=math.log(100)).exp()
        logits = length * F.normalize(logits) @ F.normalize(w["gate.anchors"]).T
    scores = logits.sigmoid() if moe.scores == "sigmoid" else logits.softmax(1)
    probs = scores / scores.sum(1, keepdim=True)
    choice = top_k_experts(moe, scores + w.get("gate.e_score_correction_bias", 0))
    gates = scores.gather(1, choice)
    gates = moe.scale * (gates / gates.sum(1, keepdim=True) if moe.normalize else gates)
    factor = moe.capacity_factor if moe.training else 0
    kept = within_capacity(probs, choice, factor, moe.drop_order == "priority")

    up = "experts.gate_up_proj" if "glu" in moe.activation else "experts.up_proj"
    pre = torch.einsum("td,ehd->teh", rows, w[up]) + w.get(f"{up}_bias", 0)
    results = torch.einsum("teh,edh->ted", ACTIVATIONS[moe.activation](pre), w["experts.down_proj"])
    results = results + w.get("experts.down_proj_bias", 0)
    y = (torch.zeros_like(probs).scatter(1, choice, gates * kept)[..., None] * results).sum(1)

    experts, tokens = probs.shape[1], max(len(rows), 1)
    chosen, mean = F.one_hot(choice, experts).double(), probs.sum(0) / tokens
    return y.view(x.shape), {
        "layer": experts * (chosen.mean(1).sum(0) / tokens * mean).sum(),
        "first_choice": experts * (chosen[:, 0].sum(0) / tokens * mean).sum(),
        "z": logits.logsumexp(1).square().sum() / tokens,
        "load": chosen.sum((0, 1)).long(),
        "probs": probs,
        "dropped": int((~kept).sum()),
    }
