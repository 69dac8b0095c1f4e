"""Counts a token's multiply-adds in the forward pass of a workload's model, from its config."""

from typing import Any, NamedTuple

Config = dict[str, Any]


class Cost(NamedTuple):
    weights: int  # one for each weight of a matrix that the token is multiplied by
    mixing: int  # between tokens


def attention_cost(c: Config, length: int, window: int) -> Cost:
    width, heads = c["hidden_size"], c["num_attention_heads"]
    head_dim = c.get("head_dim", width // heads)
    gates = heads if c.get("model_type") == "qwen3_5_moe_text" else 0
    weights = width * head_dim * (2 * (heads + c["num_key_value_heads"]) + gates)
    pairs = length * window - window**2 // 2
    return Cost(weights, 2 * heads * head_dim * pairs // length)


def latent_cost(c: Config, length: int) -> Cost:
    width, heads, rope = c["hidden_size"], c["num_attention_heads"], c["qk_rope_head_dim"]
    keys, values = heads * (c["qk_nope_head_dim"] + rope), heads * c["v_head_dim"]
    down = width * (c["q_lora_rank"] + c["kv_lora_rank"] + rope)
    up = c["q_lora_rank"] * keys + c["kv_lora_rank"] * (keys - heads * rope + values)
    return Cost(down + up + values * width, (keys + values) * length // 2)


def delta_cost(c: Config) -> Cost:
    """Counts the recurrent form, which reads a head's state twice and updates it once."""
    heads, key_dim = c["linear_num_value_heads"], c["linear_key_head_dim"]
    keys, values = c["linear_num_key_heads"] * key_dim, heads * c["linear_value_head_dim"]
    return Cost(c["hidden_size"] * (2 * keys + 3 * values + 2 * heads), 3 * key_dim * values)


def mixer_cost(c: Config, length: int, layer: int) -> Cost:
    kind = c["layer_types"][layer] if "layer_types" in c else "full_attention"
    if kind == "linear_attention":
        return delta_cost(c)
    if "kv_lora_rank" in c:
        return latent_cost(c, length)
    window = c["sliding_window"] if kind == "sliding_attention" else length
    return attention_cost(c, length, min(window, length))


def feed_forward_weights(c: Config, layer: int) -> int:
    if layer < c.get("first_k_dense_replace", 0):
        return int(3 * c["hidden_size"] * c["intermediate_size"])
    experts = c.get("num_local_experts") or c.get("n_routed_experts") or c["num_experts"]
    each = c.get("moe_intermediate_size") or c["intermediate_size"]
    shared = c.get("shared_expert_intermediate_size", each * c.get("n_shared_experts", 0))
    return int(c["hidden_size"] * (experts + 3 * (each * c["num_experts_per_tok"] + shared)))


def model_cost(c: Config, length: int) -> Cost:
    layers = range(c["num_hidden_layers"])
    mixers = [mixer_cost(c, length, layer) for layer in layers]
    weights = sum(mixers[layer].weights + feed_forward_weights(c, layer) for layer in layers)
    return Cost(weights + c["hidden_size"] * c["vocab_size"], sum(m.mixing for m in mixers))
