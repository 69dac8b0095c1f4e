"""mt.from_pretrained gives MXFP4 and FP8 weights the values that transformers gives them."""

import json
from pathlib import Path
from unittest import mock

import moiety.torch as mt
import pytest
import torch
from compare import same
from moiety.torch._quantized_files import ModelFiles
from moiety.torch._tensor_files import TensorFiles
from quantized_cases import CASES, save_quantized
from reference import load_model, save_model
from safetensors.torch import save_file
from support import assert_same_tensors, tensors
from sweeps import sweep
from torch_ranks import on_ranks
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = {"quant_method": "fp8", "weight_block_size": [4, 16]}


def rewrite(folder, stored, quantization):
    save_file({k: v.clone() for k, v in stored.items()}, Path(folder, "model.safetensors"))
    path = Path(folder, "config.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization})
    )


def save_fp8(folder="start", scale_dtype=torch.float32):
    """Returns the float tensors. No side of a matrix is a multiple of its block's."""
    floats = {k: v.clone() for k, v in tensors(save_model(folder, family="qwen3_moe")).items()}
    floats["mtp.fc_proj.weight"] = torch.randn(7, 19)
    stored = dict(floats)
    for name in (name for name in floats if name.endswith("_proj.weight")):
        rows, columns = floats[name].shape
        padded = torch.randn(-(-rows // 4) * 4, -(-columns // 16) * 16).to(torch.float8_e4m3fn)
        scales = torch.rand(len(padded) // 4, padded.shape[1] // 16).to(scale_dtype)
        values = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)
        stored[name], floats[name] = (t[:rows, :columns].contiguous() for t in (padded, values))
        stored[f"{name}_scale_inv"] = scales
    rewrite(folder, stored, FP8)
    return floats


def save_mxfp4(folder="start"):
    save_model(folder, family="gpt_oss", hidden_size=64, intermediate_size=32, num_local_experts=5)
    floats = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    stored = dict(floats)
    for name in (name for name in floats if name.endswith("_proj")):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(folder, stored, {"quant_method": "mxfp4"})
    return floats


@pytest.mark.parametrize(
    "save", [save_mxfp4, save_fp8, lambda: save_fp8(scale_dtype=torch.bfloat16)]
)
def test_weights_are_dequantized_and_saved_as_floats(save):
    floats = save()
    model = mt.from_pretrained("start")
    mt.load("start", model)
    mt.save("ours", model)
    model.save_pretrained("theirs")
    for folder in ("ours", "theirs"):
        assert_same_tensors(tensors(folder), floats)
        assert "quantization_config" not in Path(folder, "config.json").read_text()


@sweep("case", CASES, quick=["fp8 with scales in bytes", "fp8 with one scale a matrix"])
def test_every_form_that_the_command_reads_has_the_same_values(case):
    save_quantized(case)
    same(mt.from_pretrained("base").state_dict(), mt.from_pretrained("plain").state_dict())


def test_stacked_gate_and_up_that_were_quantized_apart_under_a_text_config():
    stored = tensors(save_model(family="gemma4_text"))
    name = "model.layers.0.experts.gate_up_proj"
    codes = torch.randn(5, 2, 13, 38).to(torch.float8_e4m3fn)
    scales = torch.rand(5, 2, 2, 1)
    want = codes.float() * scales[:, :, torch.arange(13) // 10]
    stored |= {name: codes.flatten(1, 2), f"{name}_scale_inv": scales.flatten(1, 2)}
    rewrite("start", stored | {f"{name}_activation_scale": torch.ones(5)}, None)
    keys = {"quantization_config": FP8 | {"weight_block_size": [10, 64]}}
    Path("start/config.json").write_text(json.dumps({"text_config": keys}))
    files = ModelFiles(Path("start"))
    assert files.read(name, range(want.numel())).equal(want.flatten())
    assert files.names == stored.keys() - {f"{name}_scale_inv"}


def read_on_a_mesh():
    """Returns the experts of which this rank has read any quantized value."""
    mesh, experts = mt.Mesh(2), {}
    for folder in ("mxfp4", "fp8"):
        with mock.patch.object(
            TensorFiles, "read", autospec=True, side_effect=TensorFiles.read
        ) as read:
            model = mt.from_pretrained(folder, mesh)
        mt.save(f"{folder}-saved", model)
        reads = [call.args[1:] for call in read.call_args_list if ".experts." in call.args[1]]
        experts[folder] = {
            int(name.split(".")[5]) if folder == "fp8" else span.start // len(span)
            for name, span in reads
            if "bias" not in name
        }
    return experts


@pytest.mark.slow
def test_each_rank_reads_only_its_experts():
    floats = {"mxfp4": save_mxfp4("mxfp4"), "fp8": save_fp8("fp8")}
    want = [dict.fromkeys(floats, experts) for experts in ({0, 1, 2}, {3, 4})]
    assert on_ranks(2, read_on_a_mesh) == want
    for folder, values in floats.items():
        assert_same_tensors(tensors(f"{folder}-saved"), values)


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "gptq"])
def test_a_quantization_config_above_floats_is_no_obstacle(method):
    want = load_model(save_model()).state_dict()
    rewrite("start", tensors("start"), {"quant_method": method})
    same(mt.from_pretrained("start").state_dict(), want)


def test_what_cannot_be_dequantized_is_named():
    save_fp8("fp8"), save_mxfp4("mxfp4")
    fp8, mxfp4 = ({k: v.clone() for k, v in tensors(f).items()} for f in ("fp8", "mxfp4"))
    q, down = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.down_proj"
    without_scales = {name: tensor for name, tensor in fp8.items() if name != f"{q}_scale_inv"}
    for folder, stored, quantization, message in [
        ("fp8", without_scales, FP8, f"{q} in fp8 is F8_E4M3, so it is quantized in a form"),
        ("fp8", fp8 | {q: fp8[q].float()}, FP8, "is F32 .* where F8_E4M3"),
        ("fp8", fp8 | {q: fp8[q].flatten()}, FP8, q),
        ("fp8", fp8, FP8 | {"weight_block_size": [4, 8]}, r"_scale_inv in fp8 is F32 \(\d+, \d+\)"),
        ("fp8", fp8, FP8 | {"weight_block_size": [4, 0]}, r"weight_block_size .* is \[4, 0\]"),
        ("fp8", fp8, None, "is F8_E4M3, .* with their scales and quantization_config"),
        ("mxfp4", mxfp4 | {f"{down}_scales": torch.ones(5, 64, 1)}, {}, "_scales in mxfp4 is F32"),
        (
            "mxfp4",
            mxfp4 | {f"{down}_blocks": mxfp4[f"{down}_blocks"][1:]},
            {},
            r"U8 \(5, 64, 1, 16",
        ),
    ]:
        rewrite(folder, stored, quantization)
        with pytest.raises(ValueError, match=message):
            mt.from_pretrained(folder)
