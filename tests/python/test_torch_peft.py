"""PEFT over mt.from_pretrained gives what it gives over transformers' model, on any mesh."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import moiety.torch as mt
import peft
import pytest
import torch
import transformers
from compare import close, same
from reference import load_model, save_model
from safetensors.torch import load_file, save_file
from support import FAMILIES, random_ids
from torch_ranks import on_ranks

IDS = torch.from_numpy(random_ids(12 * 7)).view(12, 7)
MOE_FAMILIES = [name for name, keys in FAMILIES.items() if any("experts" in key for key in keys)]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    "all linear": {"target_modules": "all-linear"},
    "parameters": {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "use_rslora": True},
    "module names": {"target_modules": ["o_proj", "gate_proj", "up_proj", "w1", "w3"]},
    "copied experts": {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    "copied blocks": {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "lm_head"]},
}


def adapted(model, targets="parameters", r=2, **keys):
    """Adds an adapter whose B is not zero. It is a function of the model's shapes."""
    torch.manual_seed(0)
    keys = copy.deepcopy(TARGETS[targets]) | keys
    return peft.get_peft_model(
        model, peft.LoraConfig(r=r, lora_alpha=1, init_lora_weights=False, **keys)
    )


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def saved_adapter(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


def step(model, optimizer, ids):
    """Takes a clipped step, and returns the gradient norm."""
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return norm


def cases():
    quick = {("qwen2_moe", "all linear"), ("granitemoe", "parameters")}
    for family in MOE_FAMILIES:
        for targets in ("all linear", "parameters", "module names"):
            marks = [] if (family, targets) in quick else [pytest.mark.slow]
            yield pytest.param(family, targets, marks=marks)


@pytest.mark.parametrize(("family", "targets"), list(cases()))
def test_the_same_config_gives_the_same_adapter_and_gradients(family, targets):
    theirs = adapted(load_model(save_model(family=family)), targets)
    ours = adapted(mt.from_pretrained("start"), targets).train()
    close(trainable(ours), trainable(theirs))
    ours.activation_checkpointing_enable()
    losses = [model(IDS, labels=IDS).loss for model in (ours, theirs)]
    for loss in losses:
        loss.backward()
    close(*losses)
    close(*({name: p.grad for name, p in m.named_parameters()} for m in (ours, theirs)), 1e-4)

    ours.eval().save_pretrained("adapter")
    logits = ours(IDS).logits
    reopened = transformers.AutoModelForCausalLM.from_pretrained(
        "adapter", experts_implementation="eager"
    )
    close(reopened(IDS).logits, logits, 1e-4)
    same(mt.from_pretrained("adapter")(IDS).logits, logits)
    mt.save("merged", ours.merge_and_unload())
    close(load_model("merged")(IDS).logits, logits, 1e-4)


def test_an_update_smaller_than_a_bf16_weights_rounding_is_not_lost():
    save_model(dtype=torch.bfloat16)
    narrow, wide = (
        adapted(mt.from_pretrained("start", dtype=t)) for t in (torch.bfloat16, torch.float32)
    )
    assert {p.dtype for p in trainable(narrow).values()} == {torch.float32}
    wide.load_state_dict(trainable(narrow), strict=False)
    x, results = torch.randn(9, wide.config.hidden_size), []
    for model in (narrow, wide):
        block = model.get_base_model().model.layers[0].mlp
        y = block(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), trainable(block).values())])
    same(*results)
    assert narrow(IDS).logits.dtype == torch.bfloat16


def test_no_adapted_weights_are_kept_for_the_backward_pass():
    model = adapted(mt.from_pretrained(save_model()))
    weights = [p for p in model.parameters() if p.ndim == 3]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(IDS)
    stacks = {t.data_ptr() for t in kept if t.shape in {weight.shape for weight in weights}}
    assert stacks == {weight.data_ptr() for weight in weights}


def test_several_adapters_with_padding_and_a_switch_before_the_backward_pass():
    mask = (torch.arange(7) < torch.arange(2, 14)[:, None]).long()
    results = []
    for model in map(adapted, (mt.from_pretrained(save_model()), load_model("start"))):
        model.add_adapter(
            "other", peft.LoraConfig(r=3, init_lora_weights=False, **TARGETS["parameters"])
        )
        model.base_model.set_adapter(["default", "other"])
        loss, both = model(IDS, mask, labels=IDS).loss, trainable(model)
        model.set_adapter("other")
        model.set_requires_grad("default")
        results.append([loss, *torch.autograd.grad(loss, both.values()), model(IDS).logits])
        model.merge_adapter()
        results[-1].append(model(IDS).logits)
        with model.disable_adapter():
            results[-1].append(model(IDS).logits)
    close(*results, 1e-4)


def test_an_adapters_folder_is_checked():
    adapted(load_model(save_model())).save_pretrained("adapter")
    model = mt.from_pretrained("adapter", dtype=torch.bfloat16, num_experts_per_tok=1)
    assert (model.dtype, model.config.num_experts_per_tok) == (torch.bfloat16, 1)
    assert not model.training
    assert len(trainable(model)) == len(saved_adapter("adapter"))

    config = json.loads(Path("adapter/adapter_config.json").read_text())
    shutil.copytree("adapter", "changed")
    for keys, kind, message in [
        ({"base_model_name_or_path": "moved"}, ValueError, "cannot find moved, the base model"),
        ({"base_model_name_or_path": None}, ValueError, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "changed"}, ValueError, "is an adapter too"),
        ({"target_modules": ["k_proj"]}, RuntimeError, "missing adapter keys"),
    ]:
        Path("changed/adapter_config.json").write_text(json.dumps(config | keys))
        with pytest.raises(kind, match=message):
            mt.from_pretrained("changed")
    Path("changed/adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"adapter_model\.safetensors is missing"):
        mt.from_pretrained("changed")


def sgd(model):
    return mt.ShardedOptimizer(trainable(model).values(), torch.optim.SGD, lr=3, momentum=0.9)


def tune(ep, targets):
    """Takes a step, saves, loads on another mesh, and takes one more."""
    mesh = mt.Mesh(ep)
    ids = IDS.chunk(mesh.size)[mesh.rank]
    model = mt.parallelize(adapted(mt.from_pretrained("start", mesh), targets), mesh)
    optimizer = sgd(model)
    norms = [step(model, optimizer, ids)]
    model.save_pretrained("first")
    mt.save("state", model, optimizer)
    optimizer.consolidate_state_dict(-1)

    mesh = mt.Mesh(mesh.size if ep < mesh.size else 1)
    model = mt.parallelize(mt.from_pretrained("first", mesh), mesh)
    loaded, copied = sgd(model), sgd(model)
    weights = copy.deepcopy(model.state_dict())
    mt.load("state", model, loaded)
    copied.load_state_dict(optimizer.state_dict())
    same(model.state_dict(), weights)
    same(list(copied.state.values()), list(loaded.state.values()))
    norms.append(step(model, loaded, ids))

    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    model.save_pretrained("second", is_main_process=mesh.rank == 1)
    with model.disable_adapter():
        unadapted = model(IDS).logits
    logits = [model(IDS).logits, mt.unshard(model)(IDS).logits]
    mt.save("merged", model.merge_and_unload())
    return norms, logits, unadapted


@pytest.mark.parametrize(
    ("family", "targets", "ranks", "ep", "experts"),
    [
        ("qwen3_moe", "all linear", 4, 2, 3),  # with ep=4, three ranks have one expert and one none
        pytest.param("granitemoe", "parameters", 3, 3, 5, marks=pytest.mark.slow),
        pytest.param("mixtral", "copied experts", 4, 2, 5, marks=pytest.mark.slow),
        pytest.param("mixtral", "copied blocks", 2, 2, 5, marks=pytest.mark.slow),
    ],
)
def test_tuning_on_a_mesh_gives_the_adapter_of_one_process(family, targets, ranks, ep, experts):
    key = "num_experts" if family == "qwen3_moe" else "num_local_experts"
    theirs = load_model(save_model(family=family, **{key: experts, "num_experts_per_tok": 2}))
    unadapted = theirs(IDS).logits
    theirs = adapted(theirs, targets)
    found = on_ranks(ranks, tune, ep, targets)
    optimizer, norms = torch.optim.SGD(trainable(theirs).values(), lr=3, momentum=0.9), []
    for folder in ("first", "second"):
        norms.append(step(theirs, optimizer, IDS))
        close(saved_adapter(folder), peft.get_peft_model_state_dict(theirs), 1e-4)
    logits = theirs(IDS).logits
    for each in found:
        close(list(each), [norms, [logits] * 2, unadapted], 1e-4)
    close(load_model("merged")(IDS).logits, logits, 1e-4)


class RowNormalized(torch.optim.Optimizer):
    """Treats stacked experts independently, but not the experts of a B, which share its rows."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= p.grad / p.grad.norm(dim=1, keepdim=True)


def misuse():
    mesh = mt.Mesh(2, timeout=30)
    model = adapted(mt.from_pretrained("start", mesh))
    model(IDS, labels=IDS).loss.backward()
    with pytest.raises(ValueError, match="not parallelized"):
        torch.optim.SGD(trainable(model).values()).step()
    with pytest.raises(ValueError, match=r"RowNormalized .* each element independently"):
        step(mt.parallelize(model, mesh), RowNormalized(trainable(model).values()), IDS)

    with pytest.raises(ValueError, match="only this rank's part of the experts' adapters"):
        model.save_pretrained("wrong", state_dict=model.state_dict())
    with pytest.raises(ValueError, match="rank 0 has a call of save_pretrained where rank 1"):
        mt.full_state_dict(model) if mesh.rank else model.save_pretrained("wrong")
    whole = mt.full_state_dict(model)
    if mesh.rank == 0:
        model.save_pretrained("alone", state_dict=whole)
        Path("occupied").touch()
    with pytest.raises(ValueError, match="should be a directory"):
        model.save_pretrained("occupied")

    local = peft.get_peft_model_state_dict(model)
    peft.set_peft_model_state_dict(model, local)
    save_file(local, f"rank{mesh.rank}.safetensors")
    torch.distributed.barrier()
    with pytest.raises(RuntimeError, match=r"lora_A.* is a shard with experts"):
        peft.set_peft_model_state_dict(model, load_file(f"rank{1 - mesh.rank}.safetensors"))
    # With rank 1, the whole adapter has the shapes that one rank's part has with rank 2.
    with pytest.raises(RuntimeError, match=r"but the model's adapter has .* for all 4 experts"):
        peft.set_peft_model_state_dict(model, saved_adapter("thin"))
    with pytest.raises(NotImplementedError, match="down_proj_bias cannot be sharded over ep=2"):
        adapted(
            mt.MoE(6, 5, 4, bias=True, mesh=mesh),
            target_modules=[],
            target_parameters=["experts.down_proj_bias"],
        )
    with pytest.raises(NotImplementedError, match="load_adapter cannot shard"):
        mt.from_pretrained("start", mesh).load_adapter("thin", ignore_mismatched_sizes=True)

    late = adapted(mt.parallelize(mt.from_pretrained("start", mesh), mesh))
    return step(late, sgd(late), IDS.chunk(2)[mesh.rank])


def test_a_shard_is_never_taken_for_the_whole_adapter():
    save_model(num_local_experts=4)
    adapted(load_model("start"), r=1, target_modules=[]).save_pretrained("thin")
    norms = on_ranks(2, misuse)
    theirs = adapted(load_model("start"))
    assert not Path("wrong").exists()
    close(saved_adapter("alone"), peft.get_peft_model_state_dict(theirs))
    close(norms, [step(theirs, torch.optim.SGD(theirs.parameters()), IDS)] * 2, 1e-4)
