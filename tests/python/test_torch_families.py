"""mt.from_pretrained for the families whose blocks, routers or folders differ from Mixtral's."""

import copy
import json
import pickle
from pathlib import Path

import moiety.torch as mt
import peft
import pytest
import torch
from compare import close, gradients, same
from reference import load_model, our_logits, routers_watched, save_model
from support import random_ids, tensors, train
from sweeps import sweep
from torch_ranks import on_ranks
from wrapper_models import PROCESSOR_FILES, VISION, carried, load_wrapper, save_wrapper

IDS = torch.from_numpy(random_ids(4 * 13)).view(4, 13)
MASK = (torch.arange(13) < torch.tensor([[13], [4], [9], [13]])).long()
UNUSUAL = ["gpt_oss", "minimax_m2", "deepseek_v2", "gemma4_text", "qwen3_5_moe_text"]
BIASED = ["minimax_m2", "deepseek_v3", "glm4_moe_lite"]
LORA = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    "init_lora_weights": False,
}


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, mt.MoE)]


@sweep("family", [*UNUSUAL, "qwen3_next", "deepseek_v3"], quick=UNUSUAL)
def test_router_losses_leave_out_padding_and_generation_is_the_same(family):
    ours, theirs = mt.from_pretrained(save_model(family=family)), load_model("start")
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": MASK.flip(1)}
    assert ours.generate(IDS, **options).equal(theirs.generate(IDS, **options))

    ours = mt.from_pretrained("start").train()
    ours.gradient_checkpointing_enable()
    real, labels = MASK.flatten().bool(), IDS.masked_fill(MASK == 0, -100)
    with routers_watched(theirs) as seen:
        results = [model(IDS, attention_mask=MASK, labels=labels) for model in (ours, theirs)]
    close(*(result.logits[MASK.bool()] for result in results), 1e-4)
    terms = []
    for layer, (each, chosen) in zip(layers_of(ours), seen, strict=True):
        load = torch.bincount(chosen[real].flatten(), minlength=layer.num_experts)
        same(layer.expert_load, load)
        scores = each[real].sigmoid() if family in BIASED else each[real].exp()
        probabilities = (scores / scores.sum(-1, keepdim=True)).mean(0)
        balance = len(load) * (load / load.sum() * probabilities).sum()
        terms.append(balance + each[real].logsumexp(-1).square().mean())
    losses = [mt.balance_loss(ours) + mt.z_loss(ours), torch.stack(terms).mean()]
    close(*losses, 1e-4)
    for result, loss in zip(results, losses, strict=True):
        (result.loss + loss).backward()
    close(gradients(ours), gradients(theirs), 1e-4)


@sweep("family", BIASED, quick=["minimax_m2"])
def test_selection_biases_stay_in_fp32_balance_and_are_saved(family):
    model = mt.from_pretrained(save_model(family=family), dtype=torch.bfloat16).train().half()
    before = {k: v.clone() for k, v in model.state_dict().items() if "e_score" in k}
    same(before, {key: load_model("start").state_dict()[key].float() for key in before})
    model(IDS)
    loads = [layer.expert_load.float() for layer in layers_of(model)]
    mt.update_selection_biases(model, 0.01)
    mt.save("saved", model)
    saved = load_model("saved").state_dict()
    for (key, bias), load in zip(before.items(), loads, strict=True):
        close(saved[key], bias + 0.01 * (load.mean() - load).sign())
    fresh = mt.from_pretrained("start")
    fresh.load_state_dict(tensors("saved"))
    same(fresh.state_dict(), saved)


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **copy.deepcopy(LORA)))


def tune(families):
    mesh = mt.Mesh(2, timeout=120)
    ids = IDS.chunk(2)[mesh.rank]
    for family in families:
        full, lora = (mt.from_pretrained(family, mesh) for _ in range(2))
        for model in (full, lora := adapted(lora)):
            mt.parallelize(model, mesh)(ids, labels=ids).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.5).step()
        mt.save(f"{family}-tuned", full)
        fresh = mt.from_pretrained(family, mesh)
        mt.load(f"{family}-tuned", fresh)
        same(fresh.state_dict(), full.state_dict())
        lora.save_pretrained(f"{family}-adapter")
        unsharded = pickle.loads(pickle.dumps(mt.unshard(full)))
        close(unsharded(IDS).logits, full(IDS).logits)
        mt.save(f"{family}-merged", lora.merge_and_unload())


@pytest.mark.slow
def test_tuning_in_full_and_with_lora_on_two_ranks():
    on_ranks(2, tune, [save_model(family, family=family) for family in UNUSUAL])
    for family in UNUSUAL:
        full, lora = load_model(family), adapted(load_model(family))
        for model in (full, lora):
            model(IDS, labels=IDS).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.5).step()
        close(load_model(f"{family}-tuned").state_dict(), full.state_dict(), 1e-4)
        adapter = tensors(f"{family}-adapter", "adapter_model")
        close(adapter, peft.get_peft_model_state_dict(lora), 1e-4)
        close(load_model(f"{family}-merged")(IDS).logits, lora(IDS).logits, 1e-4)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("precision", ["fp32", "bf16 weights", "autocast"])
def test_transposed_experts_in_each_precision(precision, tokens):
    # All experts are chosen and nothing is clamped, so that rounding changes no decision.
    sizes = {"hidden_size": 150, "intermediate_size": 70, "num_experts_per_tok": 5}
    save_model(dtype=torch.bfloat16, family="gpt_oss", swiglu_limit=1000.0, **sizes)
    dtype = torch.bfloat16 if precision == "bf16 weights" else torch.float32
    x, dy, results = torch.randn(1, tokens, 150), torch.randn(1, tokens, 150), []
    for model, rows in (
        (mt.from_pretrained("start", dtype=dtype), x.clone().requires_grad_()),
        (load_model("start"), x.double().requires_grad_()),
    ):
        block = model.model.layers[0].mlp
        with torch.autocast("cpu", enabled=precision == "autocast"):
            y, _ = block(rows)
        (y * dy).sum().backward()
        results.append([y, rows.grad, gradients(block)])
    close(*results, 1e-4 if precision == "fp32" else 3e-2)


def test_deepseek_v2_routes_without_groups_too():
    keys = {"topk_method": "greedy", "n_group": None, "topk_group": None}
    ours, theirs = mt.from_pretrained(save_model(family="deepseek_v2", **keys)), load_model("start")
    close(ours(IDS).logits, theirs(IDS).logits, 1e-4)
    for layer in layers_of(ours):
        layer.groups, layer.top_k = layer.num_experts, 1
    mt.save("saved", ours)
    close(ours(IDS).logits, load_model("saved")(IDS).logits, 1e-4)


def test_gemmas_routing_follows_its_settings_and_refuses_a_hook_that_changes_it():
    model = mt.from_pretrained(save_model(family="gemma4_text"))
    for layer in layers_of(model):
        layer.top_k = 1
    mt.save("saved", model)
    close(model(IDS).logits, load_model("saved")(IDS).logits, 1e-4)
    router = model.model.layers[0].router
    for hook in (lambda w: 2 * w, lambda w: w.mul_(2)):
        with (
            router.register_forward_hook(lambda _, __, out, f=hook: (out[0], f(out[1]), out[2])),
            pytest.raises(NotImplementedError, match="let a hook on the router only read"),
        ):
            model(IDS)


@sweep("kind", VISION, quick=["qwen3_5_moe"])
def test_a_multimodal_model_trains_its_text_model_and_saves_the_rest_unchanged(kind):
    ours, theirs = mt.from_pretrained(save_wrapper(kind), use_cache=False), load_wrapper("start")
    assert type(ours) is type(theirs)
    assert not ours.config.text_config.use_cache
    results = [model(IDS, labels=IDS) for model in (ours, theirs)]
    for result in results:
        result.loss.backward()
    close(results[0].logits, results[1].logits, 1e-4)
    close(gradients(ours), gradients(theirs), 1e-4)

    ours = mt.from_pretrained("start", dtype=torch.bfloat16)  # as the vision tower is stored
    mt.parallelize(ours, None)(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(ours.parameters(), lr=0.1).step()
    mt.save("ours", ours)
    mt.load("ours", ours)
    pickle.loads(pickle.dumps(copy.deepcopy(ours))).save_pretrained("theirs")
    assert all(Path("ours", name).exists() for name in PROCESSOR_FILES)
    want = {name: t.nan_to_num() for name, t in ours.state_dict().items()}
    for folder in ("ours", "theirs"):
        assert carried(folder) == carried("start")
        for model in (load_wrapper(folder), mt.from_pretrained(folder)):
            same({n: t.bfloat16().nan_to_num() for n, t in model.state_dict().items()}, want)


@sweep("kind", ["qwen3_5_moe", "gemma4"], quick=["qwen3_5_moe"])
def test_the_commands_adapter_merges_into_a_multimodal_model(kind):
    lora = {"lora.rank": 3, "lora.expert_rank": 2, "lora.also_train": ["embed_tokens"]}
    train({"model.config": None, "model.from": save_wrapper(kind), "optimizer.lr": 0.05, **lora})
    model, want = mt.from_pretrained("out"), our_logits("out/latest", IDS[0])
    close(model(IDS[:1]).logits[0], want, 1e-4)
    model.save_pretrained("adapter")
    close(our_logits("adapter", IDS[0]), want, 1e-4)
    mt.save("merged", model.merge_and_unload())
    close(load_wrapper("merged")(IDS[:1]).logits[0], want, 1e-4)
    assert carried("merged").keys() == carried("start").keys()


def test_a_text_model_that_transformers_took_out_of_its_wrapper_opens():
    """transformers saves it with the text model's config and the wrapper's tensor names."""
    want = load_model(save_wrapper())
    want.save_pretrained("text")
    assert "model.language_model.norm.weight" in tensors("text")
    close(mt.from_pretrained("text")(IDS).logits, want(IDS).logits, 1e-4)


def test_kimi_k2_is_a_deepseek_v3():
    want = mt.from_pretrained(save_model(family="deepseek_v3"))(IDS).logits
    config = {**json.loads(Path("start/config.json").read_text()), "model_type": "kimi_k2"}
    Path("start/config.json").write_text(json.dumps(config))
    mt.save("saved", mt.from_pretrained("start"))
    close(want, load_model("saved")(IDS).logits, 1e-4)
