"""Tests reading the configs and the state dicts of xFormers' model factory."""

import json
from pathlib import Path

import moiety.torch as mt
import pytest
import torch
from foreign import as_xformers
from plain_stack import EXPERTS, encoder
from support import assert_same_tensors

PATCHES = {"in_channels": 3, "kernel_size": 2, "stride": 2}
SINE = {"name": "sine"}

REFUSED = [
    (encoder(attention={"casual": True}), "attention.casual is not a key.*did you mean causal"),
    (encoder(attention={"name": "nystrom", "num_landmarks": 4}), '"nystrom".*local'),
    (encoder(attention={"window_size": 3}), "window_size is not a key"),
    (encoder(attention={"name": "local", "window_size": 4}), "window_size is 4.*odd"),
    (encoder(attention={"dropout": 1.5}), "attention.dropout is 1.5.*0 to 1"),
    (encoder(attention={"causal": "yes please"}), "causal.*true or false"),
    (encoder(block_type="decoder", multi_head_config_cross={}), 'block_type is "decoder"'),
    (encoder(num_layer=2), "did you mean num_layers"),
    (encoder(dim=None), "dim_model is null"),
    (encoder(feed={"dropout": float("nan")}), 'dropout is "NaN"'),
    (encoder(layers=0), "num_layers is 0"),
    (encoder(heads={"num_heads": 4}), "num_heads is 4.*divides"),
    (encoder(heads={"num_heads": 2, "use_rotary_embeddings": True}), "in pairs"),
    (encoder(heads={"dim_key": 9}), "dim_key is 9"),
    (encoder(heads={"out_proj": torch.nn.Identity()}), "out_proj is not a key"),
    (encoder(multi_head_config=None), "multi_head_config is null"),
    (encoder(feed={"name": "Conv2DFeedforward"}), "Conv2DFeedforward"),
    (encoder(feed={"activation": "tanh"}), '"tanh".*smelu'),
    (encoder(feed={**EXPERTS, "gate": "round_robin"}), "round_robin.*top_2"),
    (encoder(feed={**EXPERTS, "number_of_experts": 1}), "top_1"),
    (encoder(residual_norm_style="post"), "keep one"),
    (encoder(normalization="skip"), '"skip"'),
    (encoder(simplicial_embeddings={"L": 2}), "simplicial_embeddings"),
    (encoder("deepnorm", reversible=True), "cannot be combined with deepnorm"),
    (encoder(position_encoding_config={"name": "learnable"}), "seq_len is not set"),
    (encoder(patch_embedding_config={**PATCHES, "out_channels": 4}), "out_channels is 4"),
    ([encoder(), encoder(reversible=True)], r"stack\.1\.reversible"),
    ([encoder("deepnorm"), encoder()], "deepnorm in all"),
    ([encoder(), encoder(dim=9)], "previous stack's dim_model is 18"),
    ([encoder(), encoder(patch_embedding_config=PATCHES)], "in_channels"),
    ([encoder(reversible=True, position_encoding_config=SINE)] * 2, "only in the first stack"),
    ({"stack_configs": [encoder()], "tied": True}, "tied is not a key"),
    ({"model_type": "llama"}, "llama"),
    ([], "list of 1 to"),
    ([3], "encoder's keys"),
]


@pytest.mark.parametrize(("config", "saying"), REFUSED)
def test_an_unsupported_option_is_refused_by_name(config, saying):
    with pytest.raises(ValueError, match=saying):
        mt.Stack.from_config(config)


def output(config):
    torch.manual_seed(0)
    return mt.Stack.from_config(config)(torch.randn(2, 5, 18))


def test_every_form_of_a_config_gives_the_same_model():
    first, second = encoder(), encoder("post", layers=3)
    want = output([first, second])
    newer = {**encoder(None), "residual_norm_style": "pre", "normalization": "layernorm"}
    by_default = encoder(None, layers=3, feed={"name": "FusedMLP"}, use_triton=False)
    Path("anchors.yaml").write_text(
        f"- &first {json.dumps(first)}\n- layer_norm_style: post\n  <<: *first\n  num_layers: 3\n"
    )
    for config in (
        {"z": first, "a": second},
        {"stack_configs": {"z": first, "a": second}, "tie_embedding_weights": False},
        {"xformer": {"_target_": "xFormerConfig", "stack_configs": [first, second]}},
        {"first_config": first, "second_config": second},
        [encoder(attention={"num_rules": 3, "num_heads": 3, "dim_model": 18}), second],
        (newer, by_default),
        "anchors.yaml",
    ):
        assert output(config).equal(want)
    assert not output([second, first]).equal(want)
    with pytest.warns(UserWarning, match="weight_init has no effect"):
        output({"stack_configs": first, "weight_init": "timm"})


def test_a_message_names_the_file():
    Path("typo.yaml").write_text(json.dumps(encoder(attention={"casual": True})))
    with pytest.raises(
        ValueError, match=r"typo\.yaml: stack\.multi_head_config\.attention\.casual"
    ):
        mt.Stack.from_config("typo.yaml")
    with pytest.raises(TypeError, match="from_config"):
        mt.Stack(encoder())
    with pytest.raises(FileNotFoundError):
        mt.Stack.from_config("gone.yaml")


@pytest.mark.parametrize(
    "embedding",
    [
        {"position_encoding_config": {"name": "vocab", "seq_len": 4, "vocab_size": 7}},
        {
            "position_encoding_config": {
                "name": "learnable",
                "seq_len": 4,
                "add_class_token": True,
            },
            "patch_embedding_config": PATCHES,
        },
    ],
)
def test_importing_embeddings_and_the_experts_of_two_ranks(embedding):
    configs = [encoder(**embedding), encoder(feed={**EXPERTS, "number_of_experts": 4})]
    state = mt.Stack.from_config(configs).state_dict()
    ranks = [as_xformers(state, local) for local in (range(2), range(2, 4))]
    assert_same_tensors(mt.import_checkpoint(ranks), state)
    with pytest.raises(ValueError, match=r"2 experts.*has 4"):
        mt.import_checkpoint(ranks[0], "model")


def test_importing_separate_projections_and_fused_mlps():
    state = mt.Stack.from_config(encoder()).state_dict()
    theirs = {}
    for name, value in as_xformers(state).items():
        if "in_proj_container" in name:
            for letter, part in zip("qkv", value.chunk(3), strict=True):
                theirs[
                    name.replace(".in_proj_w", f".{letter}_proj.w").replace(
                        ".in_proj_b", f".{letter}_proj.b"
                    )
                ] = part
        elif name.endswith("0.feedforward.mlp.3.bias"):
            theirs[name] = theirs[name.replace("mlp.3", "mlp.2")] = value / 2
        elif not name.endswith("1.feedforward.mlp.0.bias"):
            theirs[name.replace("mlp.3", "mlp.2")] = value
    state["layers.1.mlp.up.bias"].zero_()
    assert_same_tensors(mt.import_checkpoint(theirs), state)


@pytest.mark.parametrize(
    ("key", "saying"),
    [
        ("decoders.0.mha.proj.weight", "decoders.*which no Stack has"),
        ("encoders.0.mha.attention.E.weight", r"attention\.E.*which no Stack has"),
        ("encoders.0.wrap_att.layer.sublayer.proj.bias", "two different values"),
    ],
)
def test_importing_rejects_unknown_and_conflicting_tensors(key, saying):
    theirs = as_xformers(mt.Stack.from_config(encoder()).state_dict())
    with pytest.raises(ValueError, match=saying):
        mt.import_checkpoint({**theirs, f"model.{key}": torch.ones(18)})
