"""Adapters, hooks and replaced modules act as they do in transformers, or are refused."""

import copy
from functools import partial

import moiety.torch as mt
import peft
import pytest
import torch
from compare import close, doubles, gradients, same
from plain_moe import plain_moe
from plain_stack import encoder
from reference import load_model, routers_of, save_model
from support import random_ids
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch_ranks import on_ranks

IDS = torch.from_numpy(random_ids(2 * 13)).view(2, 13)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "attention": ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
    "router": ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight"]}),
    "experts": ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "transformers 4 names": ("mixtral", {"target_modules": ["gate", "w1", "w2", "w3"]}),
    "all linear": ("qwen2_moe", {"target_modules": "all-linear"}),
    "selection bias": (
        "glm4_moe",
        {"target_modules": [], "target_parameters": ["gate.weight", *EXPERTS]},
    ),
    "copied router": ("glm4_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "copied experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "copied blocks": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
}


def adapted(model, **keys):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **keys))


def trained_gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_results(ours, theirs):
    """Compares the two models' logits and gradients, and returns the logits of `ours`."""
    results = [model(IDS, labels=IDS) for model in (ours, theirs)]
    for result in results:
        result.loss.backward()
    close(results[0].logits, results[1].logits, 1e-4)
    close(trained_gradients(ours), trained_gradients(theirs), 1e-4)
    return results[0].logits


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_matches_transformers(name):
    family, keys = ADAPTERS[name]
    theirs = adapted(load_model(save_model(family=family)), **keys)
    for parameter in (p for p in theirs.parameters() if p.requires_grad):
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    theirs.save_pretrained("adapter")
    base = mt.from_pretrained("start")
    unadapted = base(IDS).logits
    ours = peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)
    logits = assert_same_results(ours, theirs)
    assert (logits - unadapted).abs().max() > 0.01
    with ours.disable_adapter():
        same(ours(IDS).logits, unadapted)
    same(copy.deepcopy(ours)(IDS).logits, logits)
    close(ours.merge_and_unload()(IDS).logits, logits, 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_router_losses_accumulate_through_an_adapter_under_checkpointing(reentrant):
    keys = {"target_modules": [], "target_parameters": ["gate.weight", *EXPERTS]}
    theirs = adapted(load_model(save_model()), **keys)
    ours = adapted(mt.from_pretrained("start"), **keys).train()
    ours.load_state_dict(theirs.state_dict())
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    task = sum(ours(row[None], labels=row[None]).loss for row in IDS)
    (task + mt.balance_loss(ours, "pooled")).backward()
    theirs.get_base_model().router_aux_loss_coef = 1
    for row in IDS:
        theirs(row[None], labels=row[None], output_router_logits=True).loss.backward()
    close(trained_gradients(ours), trained_gradients(theirs), 1e-4)


class Squashed(nn.Module):
    def forward(self, weight):
        return (5 * weight).tanh()


WEIGHT_CHANGES = {
    "prune": partial(prune.l1_unstructured, amount=0.4),
    "weight_norm": nn.utils.weight_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrize": partial(parametrize.register_parametrization, parametrization=Squashed()),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_computed_weights_follow_their_parameters_over_steps(change):
    models = mt.from_pretrained(save_model()), load_model("start")
    for model in models:
        block = model.model.layers[0].mlp
        WEIGHT_CHANGES[change](block.gate, "weight")
        WEIGHT_CHANGES[change](block.experts, "down_proj")
    for _ in range(2):
        assert_same_results(*models)
        for model in models:
            torch.optim.SGD(model.parameters(), lr=0.3).step()
            model.zero_grad()


def test_a_hook_may_read_the_router_and_add_a_loss_on_its_logits():
    models = mt.from_pretrained(save_model()), load_model("start")
    for model in models:
        seen = []
        for router in routers_of(model):
            router.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0]))
            router.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y[0]))
        loss = model(IDS, labels=IDS).loss
        assert len(seen) == 4
        (loss + sum(each.square().mean() for each in seen)).backward()
    close(*map(gradients, models), 1e-4)


@pytest.mark.parametrize("options", [{"router_bias": True}, {"cosine_dim": 4}], ids=str)
def test_a_hook_reads_the_logits_of_our_own_router(options):
    moe, x, seen = mt.MoE(6, 5, 4, **options), torch.randn(9, 6), []
    want = moe(x)
    moe.gate.register_forward_hook(lambda _, __, logits: seen.append(logits.softmax(1)))
    same(moe(x), want)
    close(seen, [plain_moe(moe, doubles(moe.state_dict()), x.double())[1]["probs"]])


def test_router_logits_are_those_after_the_jitter():
    model = mt.from_pretrained(save_model(router_jitter_noise=0.5)).train()
    mask = (torch.arange(13) < torch.tensor([[13], [6]])).long()
    for given in (None, mask):
        result = model(IDS, given, output_router_logits=True)
        close(mt.balance_loss(model, "pooled"), result.aux_loss)


def test_a_setting_may_be_changed_on_the_router_and_is_saved():
    ours, theirs = mt.from_pretrained(save_model()), load_model("start")
    for router in (*routers_of(ours), *routers_of(theirs)):
        router.top_k = 3
    logits = assert_same_results(ours, theirs)
    mt.save("saved", ours)
    close(logits, load_model("saved")(IDS).logits, 1e-4)


def doubled(value):
    return (2 * value[0], *value[1:]) if isinstance(value, tuple) else 2 * value


def first_of(value):
    return value[0] if isinstance(value, tuple) else value


def double_in_place(value):
    first_of(value).data.mul_(2)


def watch_gradient(value):
    first_of(value).retain_grad()


def on_module(change):
    return lambda owner, name: change(getattr(owner, name))


# Changes to a submodule that the C library would ignore, so the layer must refuse them.
IGNORED = {
    "new output": on_module(lambda m: m.register_forward_hook(lambda _, x, y: doubled(y))),
    "output": on_module(lambda m: m.register_forward_hook(lambda _, x, y: double_in_place(y))),
    "gradient": on_module(lambda m: m.register_forward_hook(lambda _, x, y: watch_gradient(y))),
    "new input": on_module(lambda m: m.register_forward_pre_hook(lambda _, x: doubled(x))),
    "input": on_module(lambda m: m.register_forward_pre_hook(lambda _, x: double_in_place(x))),
    "backward": on_module(lambda m: m.register_full_backward_hook(print)),
    "before backward": on_module(lambda m: m.register_full_backward_pre_hook(print)),
    "patched": on_module(lambda m: setattr(m, "forward", doubled)),
    "wrapped": lambda owner, name: setattr(owner, name, nn.Sequential(getattr(owner, name))),
}


@pytest.mark.parametrize("change", IGNORED)
def test_hooks_and_modules_that_c_would_ignore_are_refused(change):
    pretrained = mt.from_pretrained(save_model()).model.layers[0].mlp
    feed = {"name": "MixtureOfExperts", "number_of_experts": 3}
    block = mt.Stack.from_config(encoder(dim=38, heads={"num_heads": 2}, feed=feed)).layers[0]
    submodules = [
        *(
            (layer, name)
            for layer in (pretrained, mt.MoE(38, 5, 4))
            for name in ("gate", "experts")
        ),
        *(
            (block, name)
            for name in ("mlp", "mlp.gate", "mlp.experts", "attention.qkv", "mlp_norm")
        ),
    ]
    for layer, path in submodules:
        changed = copy.deepcopy(layer)
        owner, _, name = path.rpartition(".")
        IGNORED[change](changed.get_submodule(owner), name)
        with pytest.raises(NotImplementedError, match=name):
            changed(torch.randn(2, 3, 38))


def test_a_linear_layer_may_be_the_router_but_not_with_an_adapter_around_it():
    moe, x = mt.MoE(6, 5, 4), torch.randn(9, 6)
    moe.gate = nn.Linear(6, 4)
    close(moe(x), plain_moe(moe, doubles(moe.state_dict()), x.double())[0])
    with pytest.raises(NotImplementedError, match=r"gate is a Linear.*target_parameters"):
        adapted(moe, target_modules=["gate"])(x)


class Normalized(nn.Module):
    def forward(self, weight):
        return weight / weight.norm()


def adapt_on_ranks():
    mesh, found = mt.Mesh(2), {}
    keys = {"target_modules": ["q_proj"], "target_parameters": ["gate.weight"]}
    row = IDS[mesh.rank, None]
    for order in ("before", "after"):
        model = mt.from_pretrained("start", mesh)
        model = mt.parallelize(model, mesh) if order == "after" else model
        model = peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True)
        model = mt.parallelize(model, mesh) if order == "before" else model
        model(row, labels=row).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
        found[order] = trained_gradients(model)

    torch.manual_seed(mesh.rank)
    late = adapted(mt.parallelize(mt.from_pretrained("start", mesh), mesh), **keys)
    with pytest.raises(ValueError, match=r"lora_A.* drifted apart.*adapters included"):
        late(row, labels=row).loss.backward()
    unparallelized = adapted(mt.from_pretrained("start", mesh), target_modules=["q_proj"])
    unparallelized(row, labels=row).loss.backward()
    with pytest.raises(ValueError, match="not parallelized"):
        torch.optim.SGD([p for p in unparallelized.parameters() if p.requires_grad]).step()

    for change in (
        lambda moe: prune.l1_unstructured(moe.experts, "down_proj", 0.5),
        lambda moe: parametrizations.spectral_norm(moe.experts, "down_proj"),
        lambda moe: parametrizations.weight_norm(moe.experts, "down_proj", dim=1),
        lambda moe: parametrize.register_parametrization(moe.experts, "down_proj", Normalized()),
    ):
        change(moe := mt.MoE(6, 5, 4, mesh=mesh))
        with pytest.raises(NotImplementedError, match=r"sharded over ep=2 ranks.*ep=1"):
            moe(torch.randn(3, 6))
    for change in ("parametrize", "parametrized weight_norm"):
        outputs = []
        for where in (mesh, None):
            torch.manual_seed(0)
            WEIGHT_CHANGES[change]((moe := mt.MoE(6, 5, 4, mesh=where)).experts, "down_proj")
            outputs.append(moe(torch.randn(9, 6)))
        close(*outputs)
    return found


def adapt_replicated_experts():
    mesh = mt.Mesh(1)
    model = mt.from_pretrained("start", mesh)
    model = mt.parallelize(
        peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True), mesh
    )
    optimizer = mt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1)
    if mesh.rank == 0:
        with torch.no_grad():
            model(IDS)
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS[mesh.rank, None], labels=IDS[mesh.rank, None]).loss.backward()
        optimizer.step()
    mt.save("saved", model, optimizer)
    mt.load("saved", model, optimizer)
    return peft.get_peft_model_state_dict(model)


def test_an_adapter_on_replicated_experts():
    theirs = adapted(load_model(save_model()), target_modules=[], target_parameters=EXPERTS[::-1])
    theirs.save_pretrained("adapter")
    for _ in range(2):
        theirs.zero_grad()
        theirs(IDS, labels=IDS).loss.backward()
        torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    for found in on_ranks(2, adapt_replicated_experts):
        close(found, peft.get_peft_model_state_dict(theirs), 1e-4)


def test_adapters_on_several_ranks():
    keys = {"target_modules": ["q_proj"], "target_parameters": ["gate.weight"]}
    theirs = adapted(load_model(save_model()), **keys)
    theirs.save_pretrained("adapter")
    theirs(IDS, labels=IDS).loss.backward()
    for found in on_ranks(2, adapt_on_ranks):
        close(found, dict.fromkeys(found, trained_gradients(theirs)), 1e-4)
