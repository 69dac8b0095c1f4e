"""The config keys and tensors of published models, and sparse folders that have only their headers.

The models are by OpenAI (gpt-oss), MiniMax, DeepSeek, Moonshot AI (Moonlight and Kimi), Z.ai (GLM),
the Qwen team and Google DeepMind (Gemma). The facts come from public listings of their files, most
of them from github.com/gogongxt/python. Those listings also count each model's tensors and
elements, and test_published.py checks the shapes here against the counts.
"""

import copy
import json
import math
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from published_tensors import (
    BYTES,
    Tensors,
    deepseek,
    gemma4,
    gpt_oss,
    minimax,
    moonshot,
    qwen3,
    qwen3_5,
    qwen3_next,
)


def keys(text, **more):
    """A config from words of the form key=value. A value is JSON, or else a string."""

    def value(word):
        try:
            return json.loads(word)
        except ValueError:
            return word

    return {key: value(word) for key, word in (pair.split("=") for pair in text.split())} | more


USUAL = "attention_dropout=0.0 hidden_act=silu initializer_range=0.02 use_cache=true"
FP8 = keys("quant_method=fp8 fmt=e4m3 activation_scheme=dynamic weight_block_size=[128,128]")

QWEN3_YARN = keys(
    f"""{USUAL} model_type=qwen3 architectures=["Qwen3ForCausalLM"] attention_bias=false
    bos_token_id=151643 eos_token_id=151645 head_dim=128 hidden_size=4096 intermediate_size=12288
    max_position_embeddings=131072 max_window_layers=36 num_attention_heads=32 num_hidden_layers=36
    num_key_value_heads=8 rms_norm_eps=1e-6 rope_theta=1000000 sliding_window=null
    tie_word_embeddings=false torch_dtype=bfloat16 use_sliding_window=false vocab_size=151936""",
    rope_scaling=keys(
        "rope_type=yarn factor=4.0 original_max_position_embeddings=32768",
        attn_factor=0.8782488562869419,
    ),
)
GPT_OSS = keys(
    f"""{USUAL} model_type=gpt_oss architectures=["GptOssForCausalLM"] attention_bias=true
    eos_token_id=200002 pad_token_id=199999 experts_per_token=4 head_dim=64 hidden_size=2880
    initial_context_length=4096 intermediate_size=2880 max_position_embeddings=131072
    num_attention_heads=64 num_experts_per_tok=4 num_hidden_layers=24 num_key_value_heads=8
    num_local_experts=32 output_router_logits=false rms_norm_eps=1e-5 rope_theta=150000
    router_aux_loss_coef=0.9 sliding_window=128 swiglu_limit=7.0 tie_word_embeddings=false
    vocab_size=201088""",
    layer_types=["sliding_attention", "full_attention"] * 12,
    rope_scaling=keys(
        """rope_type=yarn beta_fast=32.0 beta_slow=1.0 factor=32.0
        original_max_position_embeddings=4096 truncate=false"""
    ),
    quantization_config={
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
            *("model.embed_tokens", "lm_head"),
        ],
    },
)
GPT_OSS_120B = GPT_OSS | keys(
    "num_hidden_layers=36 num_local_experts=128", layer_types=GPT_OSS["layer_types"][:2] * 18
)
MINIMAX_M2_7 = keys(
    """model_type=minimax_m2 architectures=["MiniMaxM2ForCausalLM"] dtype=bfloat16 head_dim=128
    hidden_act=silu hidden_size=3072 intermediate_size=1536 max_position_embeddings=204800
    mtp_transformer_layers=1 num_attention_heads=48 num_experts_per_tok=8 num_hidden_layers=62
    num_key_value_heads=8 num_local_experts=256 num_mtp_modules=3 qk_norm_type=per_layer
    rms_norm_eps=1e-6 rope_theta=5000000 rotary_dim=64 scoring_func=sigmoid
    shared_intermediate_size=0 tie_word_embeddings=false use_cache=true use_mtp=true
    use_qk_norm=true use_routing_bias=true vocab_size=200064""",
    attn_type_list=[1] * 62,
    auto_map={"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
    quantization_config=FP8
    | keys('fmt=float8_e4m3fn modules_to_not_convert=["gate","e_score_correction_bias","lm_head"]'),
)
MINIMAX_M2 = MINIMAX_M2_7 | keys(
    """attention_dropout=0.0 max_position_embeddings=196608 mlp_intermediate_size=8192
    sliding_window=null"""
)

YARN = "type=yarn beta_fast=32 beta_slow=1 factor=40 original_max_position_embeddings=4096"
DEEPSEEK_V2_LITE = keys(
    f"""{USUAL} model_type=deepseek_v2 architectures=["DeepseekV2ForCausalLM"] attention_bias=false
    aux_loss_alpha=0.001 bos_token_id=100000 eos_token_id=100001 first_k_dense_replace=1
    hidden_size=2048 intermediate_size=10944 kv_lora_rank=512 max_position_embeddings=163840
    moe_intermediate_size=1408 moe_layer_freq=1 n_group=1 n_routed_experts=64 n_shared_experts=2
    norm_topk_prob=false num_attention_heads=16 num_experts_per_tok=6 num_hidden_layers=27
    num_key_value_heads=16 pretraining_tp=1 q_lora_rank=null qk_nope_head_dim=128
    qk_rope_head_dim=64 rms_norm_eps=1e-6 rope_theta=10000 routed_scaling_factor=1.0
    scoring_func=softmax seq_aux=true tie_word_embeddings=false topk_group=1 topk_method=greedy
    torch_dtype=bfloat16 v_head_dim=128 vocab_size=102400""",
    auto_map={"AutoConfig": "configuration_deepseek.DeepseekV2Config"},
    rope_scaling=keys(f"{YARN} mscale=0.707 mscale_all_dim=0.707"),
)
DEEPSEEK_V2 = DEEPSEEK_V2_LITE | keys(
    """ep_size=1 hidden_size=5120 intermediate_size=12288 moe_intermediate_size=1536 n_group=8
    n_routed_experts=160 num_attention_heads=128 num_hidden_layers=60 num_key_value_heads=128
    q_lora_rank=1536 routed_scaling_factor=16.0 topk_group=3 topk_method=group_limited_greedy""",
    rope_scaling=keys(f"{YARN} mscale=1.0 mscale_all_dim=1.0"),
)
DEEPSEEK_V3 = DEEPSEEK_V2 | keys(
    """model_type=deepseek_v3 architectures=["DeepseekV3ForCausalLM"] bos_token_id=0 eos_token_id=1
    first_k_dense_replace=3 hidden_size=7168 intermediate_size=18432 moe_intermediate_size=2048
    n_routed_experts=256 n_shared_experts=1 norm_topk_prob=true num_experts_per_tok=8
    num_hidden_layers=61 num_nextn_predict_layers=1 routed_scaling_factor=2.5 scoring_func=sigmoid
    topk_group=4 topk_method=noaux_tc vocab_size=129280""",
    auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    quantization_config=FP8,
)
DEEPSEEK_V3_1 = DEEPSEEK_V3 | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}
KIMI_K2 = DEEPSEEK_V3 | keys(
    """model_type=kimi_k2 bos_token_id=163584 eos_token_id=163585 first_k_dense_replace=1
    max_position_embeddings=131072 n_group=1 n_routed_experts=384 num_attention_heads=64
    num_key_value_heads=64 num_nextn_predict_layers=0 rope_theta=50000.0 routed_scaling_factor=2.827
    topk_group=1 vocab_size=163840""",
    rope_scaling=DEEPSEEK_V3["rope_scaling"] | keys("beta_fast=1.0 beta_slow=1.0 factor=32.0"),
)
MOONLIGHT = {k: v for k, v in DEEPSEEK_V2_LITE.items() if k != "rope_scaling"} | keys(
    """model_type=deepseek_v3 architectures=["DeepseekV3ForCausalLM"] bos_token_id=163584
    eos_token_id=163586 ep_size=1 intermediate_size=11264 max_position_embeddings=8192
    norm_topk_prob=true num_nextn_predict_layers=0 rms_norm_eps=1e-5 rope_theta=50000.0
    routed_scaling_factor=2.446 scoring_func=sigmoid topk_method=noaux_tc vocab_size=163840""",
    auto_map=DEEPSEEK_V3["auto_map"],
)
GLM_4_7_FLASH = keys(
    """model_type=glm4_moe_lite architectures=["Glm4MoeLiteForCausalLM"] attention_bias=false
    attention_dropout=0.0 pad_token_id=154820 eos_token_id=[154820,154827,154829] hidden_act=silu
    hidden_size=2048 intermediate_size=10240 max_position_embeddings=202752
    moe_intermediate_size=1536 topk_method=noaux_tc norm_topk_prob=true num_attention_heads=20
    n_group=1 topk_group=1 n_routed_experts=64 n_shared_experts=1 routed_scaling_factor=1.8
    num_experts_per_tok=4 first_k_dense_replace=1 num_hidden_layers=47 num_key_value_heads=20
    num_nextn_predict_layers=1 partial_rotary_factor=1.0 rms_norm_eps=1e-5 rope_scaling=null
    rope_theta=1000000 tie_word_embeddings=false dtype=bfloat16 q_lora_rank=768 kv_lora_rank=512
    qk_nope_head_dim=192 qk_rope_head_dim=64 v_head_dim=256 vocab_size=154880"""
)

HYBRID = f"""{USUAL} full_attention_interval=4 head_dim=256 linear_conv_kernel_dim=4
    linear_key_head_dim=128 linear_num_key_heads=16 linear_value_head_dim=128 mlp_only_layers=[]
    max_position_embeddings=262144 num_key_value_heads=2 rms_norm_eps=1e-6"""
HYBRID_MOE = """hidden_size=2048 linear_num_value_heads=32 moe_intermediate_size=512
    num_attention_heads=16 router_aux_loss_coef=0.001 shared_expert_intermediate_size=512"""
QWEN3_NEXT = keys(
    f"""{HYBRID} {HYBRID_MOE} model_type=qwen3_next architectures=["Qwen3NextForCausalLM"]
    bos_token_id=151643 decoder_sparse_step=1 eos_token_id=151645 intermediate_size=5120
    norm_topk_prob=true num_experts=512 num_experts_per_tok=10 num_hidden_layers=48
    output_router_logits=false partial_rotary_factor=0.25 rope_scaling=null rope_theta=10000000
    tie_word_embeddings=false torch_dtype=bfloat16 use_sliding_window=false vocab_size=151936"""
)


def qwen3_5_config(top, layers, text, vision):
    return keys(
        f"""{top} image_token_id=248056 video_token_id=248057 vision_end_token_id=248054
        vision_start_token_id=248053""",
        text_config=keys(
            f"""{HYBRID} {text} attention_bias=false attn_output_gate=true dtype=bfloat16
            eos_token_id=248044 mamba_ssm_dtype=float32 mtp_num_hidden_layers=1
            mtp_use_dedicated_embeddings=false num_hidden_layers={layers} vocab_size=248320""",
            layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
            rope_parameters=keys(
                """mrope_interleaved=true mrope_section=[11,11,10] partial_rotary_factor=0.25
                rope_theta=10000000 rope_type=default"""
            ),
        ),
        vision_config=keys(
            f"""{vision} deepstack_visual_indexes=[] hidden_act=gelu_pytorch_tanh in_channels=3
            initializer_range=0.02 num_position_embeddings=2304 patch_size=16 spatial_merge_size=2
            temporal_patch_size=2"""
        ),
    )


QWEN3_5_35B = qwen3_5_config(
    """model_type=qwen3_5_moe architectures=["Qwen3_5MoeForConditionalGeneration"]
    tie_word_embeddings=false""",
    40,
    f"{HYBRID_MOE} model_type=qwen3_5_moe_text num_experts=256 num_experts_per_tok=8",
    "depth=27 hidden_size=1152 intermediate_size=4304 num_heads=16 out_hidden_size=2048",
)
QWEN3_5_SMALL = qwen3_5_config(
    'model_type=qwen3_5 architectures=["Qwen3_5ForConditionalGeneration"] tie_word_embeddings=true',
    24,
    """model_type=qwen3_5_text hidden_size=1024 intermediate_size=3584 linear_num_value_heads=16
    num_attention_heads=8 tie_word_embeddings=true""",
    "depth=12 hidden_size=768 intermediate_size=3072 num_heads=12 out_hidden_size=1024",
)
GEMMA_4 = keys(
    """model_type=gemma4 architectures=["Gemma4ForConditionalGeneration"] audio_config=null
    audio_token_id=258881 boa_token_id=256000 boi_token_id=255999 dtype=bfloat16 eoa_token_id=258883
    eoa_token_index=258883 eoi_token_id=258882 image_token_id=258880 initializer_range=0.02
    tie_word_embeddings=true video_token_id=258884 vision_soft_tokens_per_image=280""",
    text_config=keys(
        """model_type=gemma4_text attention_bias=false attention_dropout=0.0 attention_k_eq_v=true
        bos_token_id=2 dtype=bfloat16 enable_moe_block=true eos_token_id=1
        final_logit_softcapping=30.0 global_head_dim=512 head_dim=256
        hidden_activation=gelu_pytorch_tanh hidden_size=2816 hidden_size_per_layer_input=0
        initializer_range=0.02 intermediate_size=2112 max_position_embeddings=262144
        moe_intermediate_size=704 num_attention_heads=16 num_experts=128
        num_global_key_value_heads=2 num_hidden_layers=30 num_key_value_heads=8
        num_kv_shared_layers=0 pad_token_id=0 rms_norm_eps=1e-6 sliding_window=1024
        tie_word_embeddings=true top_k_experts=8 use_bidirectional_attention=vision use_cache=true
        use_double_wide_mlp=false vocab_size=262144 vocab_size_per_layer_input=262144""",
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
        rope_parameters={
            "full_attention": keys(
                "partial_rotary_factor=0.25 rope_theta=1000000.0 rope_type=proportional"
            ),
            "sliding_attention": keys("rope_theta=10000.0 rope_type=default"),
        },
    ),
    vision_config=keys(
        """model_type=gemma4_vision default_output_length=280 global_head_dim=72 head_dim=72
        hidden_activation=gelu_pytorch_tanh hidden_size=1152 intermediate_size=4304
        num_attention_heads=16 num_hidden_layers=27 num_key_value_heads=16 patch_size=16
        pooling_kernel_size=3 position_embedding_size=10240 standardize=true
        use_clipped_linears=false rope_parameters={"rope_theta":100.0,"rope_type":"default"}"""
    ),
)


@dataclass(frozen=True)
class Published:
    config: dict
    layout: Callable
    counts: tuple[int, int] | None = (
        None  # the tensors and their elements, where a listing has them
    )
    scales: str | None = None  # the dtype of the FP8 matrices' scales
    few_layers: int = 2  # enough for one layer of each kind

    def tensors(self, config=None):
        found = Tensors(self.scales)
        self.layout(found, config or self.config)
        return found

    def shortened(self):
        """The config with only the first layers, and the vision tower as it is."""
        config = copy.deepcopy(self.config)
        text = config.get("text_config", config)
        text["num_hidden_layers"] = self.few_layers
        for key in text.keys() & {"layer_types", "attn_type_list"}:
            del text[key][self.few_layers :]
        return config


def in_fp8(config):
    return config | {"quantization_config": FP8}


PUBLISHED = {
    "DeepSeek-R1-0528-Qwen3-8B": Published(QWEN3_YARN, qwen3),
    "gpt-oss-20b": Published(GPT_OSS, gpt_oss, (459, 11_956_805_184)),
    "gpt-oss-120b": Published(GPT_OSS_120B, gpt_oss),
    "MiniMax-M2": Published(MINIMAX_M2, minimax, None, "F32"),
    "MiniMax-M2.7": Published(MINIMAX_M2_7, minimax, (96_103, 228_703_644_928), "F32"),
    "DeepSeek-V2-Lite": Published(DEEPSEEK_V2_LITE, deepseek, (5_291, 15_706_484_224)),
    "DeepSeek-V2": Published(DEEPSEEK_V2, deepseek),
    "DeepSeek-R1": Published(DEEPSEEK_V3, deepseek, (91_991, 684_531_386_000), "F32", 4),
    "DeepSeek-V3.1": Published(DEEPSEEK_V3_1, deepseek, None, "F32", 4),
    "Moonlight-16B-A3B": Published(MOONLIGHT, moonshot),
    "Kimi-K2": Published(KIMI_K2, moonshot, (139_644, 1_026_470_731_056), "F32"),
    "GLM-4.7-Flash": Published(GLM_4_7_FLASH, deepseek, (9_703, 31_221_488_576)),
    "Qwen3-Next-80B-A3B": Published(QWEN3_NEXT, qwen3_next, (75_944, 81_324_862_720), None, 4),
    "Qwen3-Next-80B-A3B-FP8": Published(
        in_fp8(QWEN3_NEXT), qwen3_next, (151_479, 81_329_784_384), "F32", 4
    ),
    "Qwen3.5-35B-A3B": Published(QWEN3_5_35B, qwen3_5, (1_811, 35_951_822_704), None, 4),
    "Qwen3.5-35B-A3B-FP8": Published(in_fp8(QWEN3_5_35B), qwen3_5, None, "BF16", 4),
    "Qwen3.5-0.8B": Published(QWEN3_5_SMALL, qwen3_5, (488, 873_438_784), None, 4),
    "gemma-4-26B-A4B": Published(GEMMA_4, gemma4, (1_013, 25_805_936_206), None, 6),
}


def write_sparse_file(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -BYTES[item[1][0]]):
        size = math.prod(shape) * BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def write_headers(folder, name):
    """Writes a shortened model as sparse files of zeros, and returns its config.

    The files are named as Qwen3.5's are, and a weight's scales may lie in another than the weight.
    """
    config, files, size = PUBLISHED[name].shortened(), defaultdict(dict), 0
    for key, (dtype, shape) in PUBLISHED[name].tensors(config).items():
        files[f"model.safetensors-{size >> 31:05}.safetensors"][key] = dtype, shape
        size += math.prod(shape) * BYTES[dtype]
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    index = {"weight_map": {key: file for file, tensors in files.items() for key in tensors}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    for file, tensors in files.items():
        write_sparse_file(Path(folder, file), tensors)
    return config
