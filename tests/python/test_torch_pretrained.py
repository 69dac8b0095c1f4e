"""Compares the models of mt.from_pretrained with those of transformers in float64."""

import copy
import json
import pickle
from pathlib import Path
from unittest import mock

import moiety.torch as mt
import pytest
import torch
from compare import close, gradients, same
from moiety.torch._tensor_files import TensorFiles
from reference import load_model, save_model
from safetensors.torch import save_file
from support import FAMILIES, assert_same_tensors, moiety, random_ids, tensors, train
from torch_ranks import on_ranks

IDS = torch.from_numpy(random_ids(4 * 13)).view(4, 13)
DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "granite")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_and_saves_the_same_files(family):
    ours, theirs = mt.from_pretrained(save_model(family=family)), load_model("start")
    assert type(ours) is type(theirs)
    assert any(isinstance(m, mt.MoE) for m in ours.modules()) == (family not in DENSE_FAMILIES)
    same(ours.state_dict(), theirs.state_dict())
    results = [model(IDS, labels=IDS) for model in (ours, theirs)]
    for result in results:
        result.loss.backward()
    close(results[0].logits, results[1].logits, 1e-4)
    close(gradients(ours), gradients(theirs), 1e-4)
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        same(clone(IDS).logits, results[0].logits)

    mt.save("saved", ours)
    assert_same_tensors(tensors("saved"), tensors("start"))
    same(load_model("saved").state_dict(), theirs.state_dict())
    assert "unusable" not in json.loads(moiety("inspect", "saved", "--json").stdout)


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_a_dense_family_has_no_router_loss_and_resumes(family):
    model = mt.from_pretrained(save_model(family=family)).train()
    optimizer = mt.ShardedOptimizer(model, torch.optim.AdamW)
    model(IDS, labels=IDS).loss.backward()
    assert mt.balance_loss(model) == mt.z_loss(model) == 0
    optimizer.step()
    mt.save("saved", model, optimizer)
    resumed = mt.from_pretrained("start")
    resumed_optimizer = mt.ShardedOptimizer(resumed, torch.optim.AdamW)
    mt.load("saved", resumed, resumed_optimizer)
    same(resumed.state_dict(), model.state_dict())
    same(resumed_optimizer.state_dict(), optimizer.state_dict())


def test_transformers_own_features():
    ours, theirs = mt.from_pretrained(save_model(), router_aux_loss_coef=1.0), load_model("start")
    theirs.router_aux_loss_coef = 1.0
    options = {"max_new_tokens": 6, "do_sample": False}
    assert ours.generate(IDS, **options).equal(theirs.generate(IDS, **options))
    ours.save_pretrained("by_transformers")
    assert_same_tensors(tensors("by_transformers"), tensors("start"))

    ours.gradient_checkpointing_enable()
    mask = (torch.arange(13) < torch.tensor([[13], [4], [9], [13]])).long()
    for model in (ours, theirs):
        model.train()(IDS, mask, labels=IDS, output_router_logits=True).loss.backward()
    close(gradients(ours), gradients(theirs), 1e-4)


def test_stacked_and_sharded_files_other_dtypes_and_a_runs_output_folder():
    want = mt.from_pretrained(save_model()).state_dict()
    save_model("stacked", save={"save_original_format": False, "max_shard_size": "20KB"})
    same(mt.from_pretrained("stacked", attn_implementation="eager").state_dict(), want)
    bf16_model = mt.from_pretrained("start", dtype=torch.bfloat16)
    assert bf16_model(IDS).logits.dtype == torch.bfloat16
    same(bf16_model.state_dict(), {name: value.bfloat16() for name, value in want.items()})
    train({"model.config": None, "model.from": "start", "train.steps": 0})
    same(mt.from_pretrained("out").state_dict(), want)


def tune(ep):
    mesh = mt.Mesh(ep)
    with mock.patch.object(
        TensorFiles, "read", autospec=True, side_effect=TensorFiles.read
    ) as read:
        model = mt.parallelize(mt.from_pretrained("start", mesh), mesh)
    names = [call.args[1].split(".") for call in read.call_args_list]
    for part in (model, model.model):
        with pytest.raises(RuntimeError, match=r"moiety\.torch\.save"):
            part.save_pretrained("wrong")
    optimizer = mt.ShardedOptimizer(model, torch.optim.SGD, lr=0.5, momentum=0.9)
    model(IDS[mesh.rank, None], labels=IDS[mesh.rank, None]).loss.backward()
    optimizer.step()
    mt.save("tuned", model, optimizer)
    fresh = mt.from_pretrained("start", mesh)
    mt.load("tuned", fresh)
    same(fresh.state_dict(), model.state_dict())
    unsharded = mt.unshard(model)
    if mesh.rank == 0:
        unsharded.save_pretrained("unsharded")
    return sorted({int(name[5]) for name in names if "experts" in name})


def test_tuning_on_four_ranks():
    theirs = load_model(save_model(family="qwen2_moe", tie_word_embeddings=True))
    assert on_ranks(4, tune, 2) == [[0, 1, 2], [3, 4]] * 2
    theirs(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.5).step()
    close(load_model("tuned").state_dict(), theirs.state_dict())
    assert_same_tensors(tensors("unsharded"), tensors("tuned"))


def generate_for_longer_on_one_rank():
    mesh = mt.Mesh(2, timeout=30)
    model = pickle.loads(pickle.dumps(copy.deepcopy(mt.from_pretrained("start", mesh))))
    return model.generate(IDS[:1], max_new_tokens=2 + 3 * mesh.rank, do_sample=False)


def test_ranks_generate_texts_of_different_lengths():
    want = load_model(save_model()).generate(IDS[:1], max_new_tokens=5, do_sample=False)
    same(on_ranks(2, generate_for_longer_on_one_rank), [want[:, :-3], want])


def test_what_cannot_be_loaded_is_named():
    with pytest.raises(ValueError, match="hf download nobody/nothing"):
        mt.from_pretrained("nobody/nothing")
    save_model()
    with pytest.raises(TypeError, match="device_map is not a key"):
        mt.from_pretrained("start", device_map="auto")
    with pytest.raises(ValueError, match="hidden_act is 'gelu'"):
        mt.from_pretrained("start", hidden_act="gelu")
    with pytest.warns(UserWarning, match="does not use model.layers.1"):
        mt.from_pretrained("start", num_hidden_layers=1)
    with pytest.raises(ValueError, match="one tensor in the model, but differ"):
        mt.from_pretrained("start", tie_word_embeddings=True)
    stored, lost = tensors("start"), "model.layers.1.block_sparse_moe.experts.4.w3.weight"
    save_file({k: v.clone() for k, v in stored.items() if k != lost}, "start/model.safetensors")
    with pytest.raises(ValueError, match=f"lacks {lost}"):
        mt.from_pretrained("start")
    Path("start/model.safetensors").rename("start/pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="python -m moiety import"):
        mt.from_pretrained("start")
    Path("start/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="model_type is 'gpt2'"):
        mt.from_pretrained("start")


def test_init_weights_keeps_the_loaded_weights():
    model = mt.from_pretrained(save_model(), dtype=torch.bfloat16)
    before = copy.deepcopy(model.state_dict())
    model.init_weights()
    same(model.state_dict(), before)
    assert model.dtype == torch.bfloat16
