"""The names, dtypes and shapes of each family's tensors, for the models of published_models.py."""

import math

BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


class Tensors(dict):
    """Maps a tensor's name to its dtype and shape. With `scales`, the matrices are in FP8."""

    def __init__(self, scales=None):
        self.scales = scales

    def add(self, prefix, shapes, dtype="BF16"):
        self.update({prefix + name: (dtype, shape) for name, shape in shapes.items()})

    def norms(self, prefix, names, width):
        self.add(prefix, {f"{name}.weight": [width] for name in names.split()})

    def matrices(self, prefix, **shapes):
        for name, shape in shapes.items():
            self[f"{prefix}{name}.weight"] = "F8_E4M3" if self.scales else "BF16", shape
            if self.scales:
                blocks = [math.ceil(size / 128) for size in shape]
                self[f"{prefix}{name}.weight_scale_inv"] = self.scales, blocks

    def mlp(self, prefix, d, f, names=("gate_proj", "up_proj", "down_proj")):
        self.matrices(prefix, **dict(zip(names, ([f, d], [f, d], [d, f]), strict=True)))

    def attention(self, prefix, d, q, kv):
        self.matrices(prefix, q_proj=[q, d], k_proj=[kv, d], v_proj=[kv, d], o_proj=[d, q])

    def layers(self, c, prefix="model."):
        """Adds what lies around the layers, and yields each layer's number and prefix."""
        embedding = [c["vocab_size"], c["hidden_size"]]
        self.add(prefix, {"embed_tokens.weight": embedding, "norm.weight": embedding[1:]})
        if not c.get("tie_word_embeddings"):
            self.add("", {"lm_head.weight": embedding})
        for i in range(c["num_hidden_layers"] + c.get("num_nextn_predict_layers", 0)):
            self.norms(f"{prefix}layers.{i}.", BLOCK_NORMS, c["hidden_size"])
            yield i, f"{prefix}layers.{i}."


BLOCK_NORMS = "input_layernorm post_attention_layernorm"


def qwen3(t, c):
    for _, at in t.layers(c):
        t.attention(f"{at}self_attn.", 4096, 4096, 1024)
        t.norms(f"{at}self_attn.", "q_norm k_norm", 128)
        t.mlp(f"{at}mlp.", 4096, 12288)


def gpt_oss(t, c):
    e = c["num_local_experts"]
    for _, at in t.layers(c):
        t.attention(f"{at}self_attn.", 2880, 4096, 512)
        sizes = {"q": 4096, "k": 512, "v": 512, "o": 2880}
        t.add(f"{at}self_attn.", {f"{n}_proj.bias": [s] for n, s in sizes.items()})
        t.add(at, {"self_attn.sinks": [64], "mlp.router.weight": [e, 2880], "mlp.router.bias": [e]})
        for name, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            stem = f"{at}mlp.experts.{name}"
            t.add(stem, {"_blocks": [e, rows, 90, 16], "_scales": [e, rows, 90]}, "U8")
            t.add(stem, {"_bias": [e, rows]})


def minimax(t, c):
    e = c["num_local_experts"]
    for _, at in t.layers(c):
        t.attention(f"{at}self_attn.", 3072, 6144, 1024)
        t.add(f"{at}self_attn.", {"q_norm.weight": [6144], "k_norm.weight": [1024]})
        moe = f"{at}block_sparse_moe."
        t.add(moe, {"gate.weight": [e, 3072], "e_score_correction_bias": [e]}, "F32")
        for expert in range(e):
            t.mlp(f"{moe}experts.{expert}.", 3072, 1536, ("w1", "w3", "w2"))


def latent_attention(t, at, c):
    d, heads, q_rank = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"]
    keys, values = heads * c["qk_nope_head_dim"], heads * c["v_head_dim"]
    if q_rank:
        t.matrices(at, q_a_proj=[q_rank, d], q_b_proj=[keys + heads * 64, q_rank])
        t.norms(at, "q_a_layernorm", q_rank)
    else:
        t.matrices(at, q_proj=[keys + heads * 64, d])
    t.matrices(at, kv_a_proj_with_mqa=[576, d], kv_b_proj=[keys + values, 512], o_proj=[d, values])
    t.norms(at, "kv_a_layernorm", 512)


def deepseek(t, c):
    d, e, f = c["hidden_size"], c["n_routed_experts"], c["moe_intermediate_size"]
    for i, at in t.layers(c):
        latent_attention(t, f"{at}self_attn.", c)
        if i < c["first_k_dense_replace"]:
            t.mlp(f"{at}mlp.", d, c["intermediate_size"])
            continue
        t.add(at, {"mlp.gate.weight": [e, d]})
        if c["topk_method"] == "noaux_tc":
            t.add(at, {"mlp.gate.e_score_correction_bias": [e]}, "F32")
        t.mlp(f"{at}mlp.shared_experts.", d, f * c["n_shared_experts"])
        for expert in range(e):
            t.mlp(f"{at}mlp.experts.{expert}.", d, f)
        if i == c["num_hidden_layers"]:
            embedding = [c["vocab_size"], d]
            t.add(at, {"embed_tokens.weight": embedding, "shared_head.head.weight": embedding})
            t.add(at, {"eh_proj.weight": [d, 2 * d]})
            t.norms(at, "enorm hnorm shared_head.norm", d)


def moonshot(t, c):
    deepseek(t, c)
    for _, at in t.layers(c):
        t.add(at, {"self_attn.rotary_emb.inv_freq": [c["hidden_size"] // 128]})


def delta_net(t, at, c):
    d, heads = c["hidden_size"], c["linear_num_value_heads"]
    qkv, values = 4096 + 128 * heads, 128 * heads
    is_next = c["model_type"] == "qwen3_next"
    if is_next:
        t.matrices(at, in_proj_qkvz=[qkv + values, d])
        t.add(at, {"in_proj_ba.weight": [2 * heads, d]})
    else:
        t.matrices(at, in_proj_qkv=[qkv, d], in_proj_z=[values, d])
        t.add(at, {"in_proj_a.weight": [heads, d], "in_proj_b.weight": [heads, d]})
    t.matrices(at, out_proj=[d, values])
    t.add(at, {"conv1d.weight": [qkv, 1, 4], "dt_bias": [heads]})
    t.add(at, {"A_log": [heads], "norm.weight": [128]}, "BF16" if is_next else "F32")


def hybrid_layer(t, at, c, linear, stacked):
    d, e, q = c["hidden_size"], c.get("num_experts"), 256 * c["num_attention_heads"]
    if linear:
        delta_net(t, f"{at}linear_attn.", c)
    else:
        t.attention(f"{at}self_attn.", d, q, 512)
        t.matrices(f"{at}self_attn.", q_proj=[2 * q, d])
        t.norms(f"{at}self_attn.", "q_norm k_norm", 256)
    if not e:
        t.mlp(f"{at}mlp.", d, c["intermediate_size"])
        return
    t.add(f"{at}mlp.", {"gate.weight": [e, d], "shared_expert_gate.weight": [1, d]})
    t.mlp(f"{at}mlp.shared_expert.", d, 512)
    if stacked:
        t.add(f"{at}mlp.experts.", {"gate_up_proj": [e, 1024, d], "down_proj": [e, d, 512]})
    for expert in range(0 if stacked else e):
        t.mlp(f"{at}mlp.experts.{expert}.", d, 512)


def qwen3_next(t, c, prefix="model.", stacked=False):
    d = c["hidden_size"]
    for i, at in t.layers(c, prefix):
        hybrid_layer(t, at, c, i % 4 != 3, stacked)
    hybrid_layer(t, "mtp.layers.0.", c, linear=False, stacked=False)
    t.norms("mtp.layers.0.", BLOCK_NORMS, d)
    t.norms("mtp.", "norm pre_fc_norm_embedding pre_fc_norm_hidden", d)
    t.add("mtp.", {"fc.weight": [d, 2 * d]})


def qwen3_5(t, config):
    qwen3_next(t, config["text_config"], "model.language_model.", stacked=not t.scales)
    v = config["vision_config"]
    d, f = v["hidden_size"], v["intermediate_size"]
    block = {"norm1": [d], "norm2": [d], "attn.qkv": [3 * d, d], "attn.proj": [d, d]}
    block |= {"mlp.linear_fc1": [f, d], "mlp.linear_fc2": [d, f]}
    modules = {f"blocks.{i}.{n}": shape for i in range(v["depth"]) for n, shape in block.items()}
    modules |= {"patch_embed.proj": [d, 3, 2, 16, 16], "merger.norm": [d]}
    modules["merger.linear_fc1"] = [4 * d, 4 * d]
    modules["merger.linear_fc2"] = [v["out_hidden_size"], 4 * d]
    for name, shape in modules.items():
        t.add(f"model.visual.{name}.", {"weight": shape, "bias": shape[:1]})
    t.add("model.visual.", {"pos_embed.weight": [2304, d]})


def gemma4(t, config):
    c, d = config["text_config"], 2816
    e, around_mlp = c["num_experts"], "pre_feedforward_layernorm post_feedforward_layernorm"
    for i, at in t.layers(c, "model.language_model."):
        head, kv_heads = (512, 2) if i % 6 == 5 else (256, 8)
        t.attention(f"{at}self_attn.", d, 16 * head, kv_heads * head)
        if i % 6 == 5:
            del t[f"{at}self_attn.v_proj.weight"]
        t.norms(f"{at}self_attn.", "q_norm k_norm", head)
        t.norms(at, f"{around_mlp} pre_feedforward_layernorm_2", d)
        t.norms(at, "post_feedforward_layernorm_1 post_feedforward_layernorm_2", d)
        t.mlp(f"{at}mlp.", d, 2112)
        t.add(f"{at}router.", {"proj.weight": [e, d], "scale": [d], "per_expert_scale": [e]})
        t.add(f"{at}experts.", {"gate_up_proj": [e, 1408, d], "down_proj": [e, d, 704]})
        t.add(at, {"layer_scalar": [1]})
    for i in range(27):
        at = f"model.vision_tower.encoder.layers.{i}."
        t.norms(at, f"{BLOCK_NORMS} {around_mlp}", 1152)
        t.norms(f"{at}self_attn.", "q_norm k_norm", 72)
        t.add(at, {f"self_attn.{name}_proj.linear.weight": [1152, 1152] for name in "qkvo"})
        t.mlp(f"{at}mlp.", 1152, 4304, [f"{name}_proj.linear" for name in ("gate", "up", "down")])
    patches = {"input_proj.weight": [1152, 768], "position_embedding_table": [2, 10240, 1152]}
    t.add("model.vision_tower.patch_embedder.", patches)
    t.add("model.vision_tower.", {"std_bias": [1152], "std_scale": [1152]})
    t.add("model.embed_vision.", {"embedding_projection.weight": [d, 1152]})
