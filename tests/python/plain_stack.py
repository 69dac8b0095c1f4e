"""A reference for xFormers' encoders in plain PyTorch, and helpers that build their configs."""

import math

import numpy as np
import torch
from plain_moe import ACTIVATIONS
from torch.nn import functional

EXPERTS = {"name": "MixtureOfExperts", "number_of_experts": 5, "gate": "top_2"}
# The dropout sites, with their values in the C library's rng_site.
PROBABILITIES, AFTER_ATTENTION, HIDDEN, AFTER_FFN, POSITIONS = range(2, 7)


def encoder(style="pre", dim=18, layers=2, heads=None, attention=None, feed=None, **more):
    attention = {"name": "scaled_dot_product", **(attention or {})}
    feed = {"name": "MLP", "activation": "gelu", "hidden_layer_multiplier": 2, **(feed or {})}
    return {
        "block_type": "encoder",
        "dim_model": dim,
        "num_layers": layers,
        "layer_norm_style": style,
        "multi_head_config": {"num_heads": 3, "attention": attention, **(heads or {})},
        "feedforward_config": feed,
        **more,
    }


def with_dropout(config):
    heads, feed = config["multi_head_config"], config["feedforward_config"]
    attention = {**heads["attention"], "dropout": 0.2}
    positions = config.get("position_encoding_config", {})
    if positions.get("name") == "vocab":
        config = {**config, "position_encoding_config": {**positions, "dropout": 0.4}}
    return {
        **config,
        "multi_head_config": {**heads, "residual_dropout": 0.1, "attention": attention},
        "feedforward_config": {**feed, "dropout": 0.3},
    }


def philox(key, *counter, blocks=1):
    """Philox blocks from NumPy, which increments its counter before it draws."""
    number = sum(word << 64 * i for i, word in enumerate(counter))
    generator = np.random.Philox(key=key[0] + (key[1] << 64), counter=(number - 1) % 2**256)
    return generator.random_raw(4 * blocks)


def derive_key(key, a, b=0):
    return [int(word) for word in philox(key, a, b, 2**64 - 1)[:2]]


def dropout_factors(seed, site, shape, rate, slot=None, head=0):
    """The dropout multipliers of docs/numerics.md, for [sequences, positions, elements]."""
    if not rate or seed is None:
        return torch.ones(shape, dtype=torch.float64)
    numbers = np.empty(shape)
    for row in np.ndindex(*shape[:2]):
        key = derive_key(derive_key((seed, 0), site), *row)
        key = key if slot is None else derive_key(key, slot)
        numbers[row] = philox(key, head << 28, blocks=shape[2]).view(np.uint16)[: shape[2]]
    return torch.from_numpy((numbers >= round(rate * 2**16)) / (1 - rate))


def linear(w, name, x):
    return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def norm(w, name, x):
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def apply_rope(x):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(half).double() / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def attend(config, w, x, mask, seed):
    heads, kind = config["num_heads"], config["attention"]
    q, k, v = linear(w, "attention.qkv", x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if config.get("use_rotary_embeddings"):
        q, k = apply_rope(q), apply_rope(k)
    distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    visible = distance >= 0 if kind.get("causal") else torch.ones_like(distance).bool()
    if kind["name"] == "local":
        visible = visible & (
            distance.abs() <= kind.get("window_size", 5) // (1 if kind.get("causal") else 2)
        )
    if mask is not None:
        visible = visible & mask[:, None, None]
    probabilities = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -1e300).softmax(
        -1
    ) * visible
    shape, rate = (*x.shape[:2], x.shape[1]), kind.get("dropout")
    kept = torch.stack(
        [dropout_factors(seed, PROBABILITIES, shape, rate, head=h) for h in range(heads)], 1
    )
    y = linear(w, "attention.out", ((probabilities * kept) @ v).transpose(1, 2).flatten(2))
    return y * dropout_factors(seed, AFTER_ATTENTION, y.shape, config.get("residual_dropout"))


def feed_forward(config, w, x, mask, seed, losses):
    activate, rate = ACTIVATIONS[config["activation"]], config.get("dropout")
    if config["name"] != "MixtureOfExperts":
        hidden = activate(linear(w, "mlp.up", x))
        y = linear(w, "mlp.down", hidden * dropout_factors(seed, HIDDEN, hidden.shape, rate))
        return y * dropout_factors(seed, AFTER_FFN, y.shape, rate)

    def expert_linear(name, chosen, x):
        y = (w[f"mlp.experts.{name}"][chosen] @ x[..., None])[..., 0]
        return y + w[f"mlp.experts.{name}_bias"][chosen] if config.get("bias", True) else y

    top_k, y = int(config["gate"][4:]), 0
    probabilities = linear(w, "mlp.gate", x).softmax(-1)
    gates, choices = probabilities.topk(top_k)
    gates = gates / gates.sum(-1, keepdim=True) if top_k > 1 else gates
    for slot in range(top_k):
        hidden = activate(expert_linear("up_proj", choices[..., slot], x))
        hidden = hidden * dropout_factors(seed, HIDDEN, hidden.shape, rate, slot)
        y = y + gates[..., slot, None] * expert_linear("down_proj", choices[..., slot], hidden)
    real = torch.ones(x.shape[:2]).bool() if mask is None else mask
    fractions = (
        choices[real].flatten().bincount(minlength=probabilities.shape[-1]) / real.sum() / top_k
    )
    losses.append(len(fractions) * (fractions * probabilities[real].mean(0)).sum())
    return y * real[..., None] * dropout_factors(seed, AFTER_FFN, y.shape, rate)


def embed(config, w, x, mask, seeds):
    if patches := config.get("patch_embedding_config"):
        if x.ndim == 3:
            x = x.mT.unflatten(2, (math.isqrt(x.shape[1]), -1))
        steps = patches["stride"], patches.get("padding", 0)
        x = functional.conv2d(x, w["patches.weight"], w["patches.bias"], *steps).flatten(2).mT
    positions = config.get("position_encoding_config", {})
    if positions.get("name") == "sine":
        column = torch.arange(x.shape[2]).double()
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-2 * (column // 2) / x.shape[2])
        x = x + torch.where(column % 2 == 0, angles.sin(), angles.cos())
    if positions.get("name") == "vocab":
        x = w["positions.words"][x]
    if positions.get("add_class_token"):
        x = torch.cat([w["positions.class_token"].expand(len(x), 1, -1), x], 1)
        mask = None if mask is None else torch.cat([torch.ones(len(x), 1).bool(), mask], 1)
    if positions.get("name") in ("vocab", "learnable"):
        x = x + w["positions.weight"][: x.shape[1]]
    if positions.get("dropout") and seeds:
        x = x * dropout_factors(next(seeds), POSITIONS, x.shape, positions["dropout"])
    return x, mask


def block(config, w, x, mask, seed, losses):
    style = config.get("layer_norm_style") or config.get("residual_norm_style", "post")
    parts = {
        "attention_norm": lambda x: attend(config["multi_head_config"], w, x, mask, seed),
        "mlp_norm": lambda x: feed_forward(config["feedforward_config"], w, x, mask, seed, losses),
    }
    for name, f in parts.items():
        if config.get("reversible"):
            x = x[1], x[0] + (f(norm(w, name, x[1])) if style == "pre" else norm(w, name, f(x[1])))
        elif style == "pre":
            x = x + f(norm(w, name, x))
        else:
            alpha = (2 * config["num_layers"]) ** 0.25 if style == "deepnorm" else 1
            x = norm(w, name, alpha * x + f(x))
    has_final_norm = style == "pre" and config["num_layers"] == 1 and not config.get("reversible")
    return norm(w, "final_norm", x) if has_final_norm else x


def plain_stack(configs, weights, x, mask=None, seeds=None):
    """Returns the output and the balance loss. Dropout is on if `seeds`, an iterator, is given."""
    layers = [(config, i) for config in configs for i in range(config["num_layers"])]
    reversible, losses = configs[0].get("reversible"), []
    for number, (config, index) in enumerate(layers):
        w = {name.removeprefix(f"layers.{number}."): value for name, value in weights.items()}
        if index == 0:
            x, mask = embed(config, w, x, mask, seeds)
        x = (x, x) if reversible and number == 0 else x
        x = block(config, w, x, mask, next(seeds) if seeds else None, losses)
    return (x[0] + x[1]) / 2 if reversible else x, sum(losses) / max(len(losses), 1)


def plain_classifier(configs, weights, pixels):
    y, balance = plain_stack(configs, weights, pixels)
    y = norm(weights, "norm", y)
    has_class_token = "layers.0.positions.class_token" in weights
    return linear(weights, "head", y[:, 0] if has_class_token else y.mean(1)), balance
