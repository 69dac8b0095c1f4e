"""mt.Stack computes what xFormers' factory did, and behaves as an ordinary module."""

import copy
import io
import multiprocessing
import pickle

import moiety.torch as mt
import pytest
import torch
from compare import close, doubles
from plain_moe import ACTIVATIONS
from plain_stack import EXPERTS, encoder, plain_stack, with_dropout
from safetensors.torch import load_file
from support import SHARED
from test_torch_layer import assert_same_bits_as_fp32_copy
from torch_ranks import on_ranks

CASES = SHARED / "cases" / "xformers"
needs_cases = pytest.mark.skipif(not CASES.exists(), reason=f"needs xFormers' results in {CASES}")
ROTARY = {"use_rotary_embeddings": True}


def positions(name, **keys):
    return {"position_encoding_config": {"name": name, "seq_len": 9, **keys}}


def patches(channels, kernel, stride, padding=0):
    keys = {"in_channels": channels, "kernel_size": kernel, "stride": stride, "padding": padding}
    return {"patch_embedding_config": keys}


CONFIGS = {
    "pre": [encoder(heads=ROTARY)],
    "one layer": [encoder(layers=1)],
    "post": [encoder("post", attention={"causal": True})],
    "deepnorm": [encoder("deepnorm", layers=3), encoder("deepnorm", feed=EXPERTS)],
    "local": [encoder(attention={"name": "local"})],
    "local causal": [encoder(attention={"name": "local", "causal": True, "window_size": 2})],
    "no biases": [encoder(heads={"bias": False}, feed={"name": "FusedMLP", "bias": False})],
    "experts": [encoder(feed=EXPERTS), encoder("post", feed={**EXPERTS, "gate": "top_1"})],
    "experts, one layer": [encoder(layers=1, feed={**EXPERTS, "bias": False})],
    "reversible": [encoder(reversible=True, heads=ROTARY, **positions("sine"))],
    "reversible post": [encoder("post", reversible=True, feed=EXPERTS)],
    "reversible, two": [encoder(reversible=True, feed=EXPERTS), encoder("post", reversible=True)],
    "activations": [
        encoder("post", layers=1, feed={"activation": a}) for a in ACTIVATIONS if "glu" not in a
    ],
    "vocab": [encoder(**positions("vocab", vocab_size=11))],
    "class token": [encoder(**positions("learnable", add_class_token=True))],
    "hierarchy": [
        encoder(dim=9, **patches(2, 4, 3, 1), **positions("learnable")),
        encoder(**patches(9, 2, 1), **positions("sine")),
    ],
}
each_config = pytest.mark.parametrize("name", CONFIGS)


def build_stack(configs, mesh=None):
    torch.manual_seed(0)
    stack = mt.Stack.from_config(configs)
    with torch.no_grad():
        for parameter in stack.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    if mesh is None:
        return stack
    sharded = mt.Stack.from_config(configs, mesh)
    sharded.load_state_dict(stack.state_dict())
    return sharded


def input_for(name, batch=3):
    torch.manual_seed(1)
    if name == "vocab":
        return torch.randint(11, (batch, 8))
    return torch.randn(batch, *((2, 9, 9) if name == "hierarchy" else (9, 18))).requires_grad_()


def assert_matches_reference(configs, x, mask=None):
    stack = build_stack(configs)
    weights = doubles(stack.state_dict())
    theirs = x.detach().double().requires_grad_() if x.requires_grad else x
    torch.manual_seed(2)
    seeds = iter([int(torch.randint(2**62, ())) for _ in range(len(stack.layers) + 1)])
    want, balance = plain_stack(configs, weights, theirs, mask, seeds)
    dy = torch.randn(want.shape)
    ((want * dy).sum() + balance).backward()
    torch.manual_seed(2)
    got = stack(x, mask)
    ((got * dy).sum() + mt.balance_loss(stack)).backward()
    close(got, want, 1e-4)
    if x.requires_grad:
        close(x.grad, theirs.grad, 1e-4)
    for name, parameter in stack.named_parameters():
        close({name: parameter.grad}, {name: weights[name].grad}, 1e-4)


@each_config
def test_outputs_and_gradients_match_float64(name):
    assert_matches_reference(CONFIGS[name], input_for(name))


@each_config
def test_dropout_matches_float64(name):
    assert_matches_reference([with_dropout(config) for config in CONFIGS[name]], input_for(name))


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "hierarchy"])
def test_padding_is_hidden_from_attention_and_from_the_routers(name):
    x = input_for(name, 4)
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    mask[0, 5:] = mask[1, :3] = mask[2, 2::3] = mask[3] = False
    assert_matches_reference(CONFIGS[name], x, mask)


def test_sequences_longer_than_a_block_of_attention():
    configs = [with_dropout(encoder(heads=ROTARY)), encoder(attention={"name": "local"})]
    assert_matches_reference(configs, torch.randn(1, 140, 18, requires_grad=True))


@pytest.mark.parametrize("where", ["attention", "residual", "feed"])
def test_dropout_has_its_rate_keeps_the_mean_and_is_off_in_eval_mode(where):
    """The weights are chosen so that the block's output is the branch's dropout multipliers."""
    rate, dim = 0.25, 64
    config = encoder(
        dim=dim,
        heads={"num_heads": dim, "residual_dropout": rate * (where == "residual")},
        attention={"dropout": rate * (where == "attention")},
        feed={
            "activation": "relu",
            "hidden_layer_multiplier": 1,
            "dropout": rate * (where == "feed"),
        },
    )
    block = mt.Stack.from_config(config).layers[0].requires_grad_(False)
    for parameter in block.parameters():
        parameter.zero_()
    first, second = (block.mlp if where == "feed" else block.attention).values()
    first.bias.fill_(1)
    second.weight.copy_(torch.eye(dim))
    x, kept = torch.zeros(2000, 1, dim), (1 - rate) ** (2 if where == "feed" else 1)
    torch.manual_seed(0)
    y = block(x)
    assert y.unique().tolist() == pytest.approx([0, 1 / kept])
    assert (y != 0).float().mean() == pytest.approx(kept, abs=0.006)
    assert not y.equal(block(x))
    assert block.eval()(x).equal(x + 1)


@needs_cases
@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/case.json")))
def test_matches_xformers_reference_results(case):
    stack = mt.Stack.from_config(CASES / case / "config.yaml")
    stack.load_state_dict(mt.import_checkpoint(CASES / case / "model.safetensors"))
    theirs = load_file(CASES / case / "case.safetensors")
    x = theirs["x"].requires_grad_()
    y = stack(x)
    y.backward(theirs["dy"])
    close(y, theirs["y"], 1e-4)
    close(x.grad, theirs["grad.x"], 1e-4)
    gradients = mt.import_checkpoint(theirs, prefix="grad.")
    assert gradients.keys() == dict(stack.named_parameters()).keys()
    for name, parameter in stack.named_parameters():
        close({name: parameter.grad}, {name: gradients[name]}, 1e-4)


def output_of(pickled, x):
    with torch.no_grad():
        return pickle.dumps(pickle.loads(pickled).eval()(pickle.loads(x)))


@pytest.mark.slow
@needs_cases
def test_vit_b_takes_a_step_and_runs_in_a_spawned_process():
    stack = mt.Stack.from_config(CASES / "vit-b.yaml")
    assert sum(parameter.numel() for parameter in stack.parameters()) == 85_054_464
    x = torch.randn(1, 20, 768)
    before = stack.eval()(x).square().mean()
    stack.train()(x).square().mean().backward()
    torch.optim.SGD(stack.parameters(), 0.01).step()
    stack.zero_grad()
    y = stack.eval()(x)
    assert y.square().mean() < before
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        job = pool.apply_async(output_of, (pickle.dumps(stack), pickle.dumps(x)))
        assert pickle.loads(job.get(120)).equal(y)


def through_torch_save(stack):
    stream = io.BytesIO()
    torch.save(stack, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@each_config
def test_copies_at_any_moment(name):
    stack, x = build_stack([with_dropout(config) for config in CONFIGS[name]]), input_for(name)
    copiers = [copy.deepcopy, lambda stack: pickle.loads(pickle.dumps(stack)), through_torch_save]
    clones = [copier(stack) for copier in copiers]
    torch.manual_seed(3)
    y = stack(x)
    clones += [copier(stack) for copier in copiers]
    y.sum().backward()
    for clone in (*clones, *(copier(stack) for copier in copiers)):
        torch.manual_seed(3)
        assert clone(x).equal(y)


def test_a_reversible_stack_saves_only_each_layers_input():
    def saved_bytes(**keys):
        sizes = []
        stack = mt.Stack.from_config(encoder(**keys))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            stack(torch.randn(4, 50, 18))
        return sum(sizes) - sum(parameter.nbytes for parameter in stack.parameters())

    assert saved_bytes(reversible=True) <= 2 * (4 * 50 * 2 * 18) * 4 < saved_bytes() / 3


@pytest.mark.parametrize("name", ["experts", "reversible post", "class token"])
def test_unusual_inputs_and_modes(name):
    stack, x = build_stack(CONFIGS[name]), input_for(name)
    want = stack(x)
    assert stack(x.mT.contiguous().mT).equal(want)
    assert stack(x, torch.ones(3, 9)).equal(want)
    with torch.inference_mode():
        assert stack(x).equal(want)
    stack(x[:0]).sum().backward()
    assert all(not parameter.grad.any() for parameter in stack.parameters())
    assert stack(x[:, :0]).shape == (3, name == "class token", 18)
    assert torch.compile(stack, backend="eager")(x).equal(want)
    bf16_output = stack.bfloat16()(x.bfloat16())
    assert bf16_output.dtype == torch.bfloat16
    assert (bf16_output - want).abs().median() < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["pre", "no biases", "experts", "reversible, two"])
def test_16_bit_weights_give_the_bits_of_their_fp32_copy(name, dtype):
    assert_same_bits_as_fp32_copy(build_stack(CONFIGS[name]).to(dtype), input_for(name))


def test_frozen_parameters_change_no_other_gradient():
    stack, x = build_stack(CONFIGS["deepnorm"]), input_for("deepnorm")
    clone = copy.deepcopy(stack)
    for parameter in list(clone.parameters())[::3]:
        parameter.requires_grad_(False)
    for model in (stack, clone):
        (model(x) * x.detach()).sum().backward()
    for full, partly_frozen in zip(stack.parameters(), clone.parameters(), strict=True):
        grad = partly_frozen.grad
        assert grad.equal(full.grad) if partly_frozen.requires_grad else grad is None


@pytest.mark.parametrize("on_meta", [False, True])
def test_initialization_matches_xformers(on_meta):
    configs = [encoder("deepnorm", 192), encoder("deepnorm", 192, feed=EXPERTS)]
    with torch.device("meta" if on_meta else "cpu"):
        deep, plain = mt.Stack.from_config(configs), mt.Stack.from_config(encoder(dim=192))
    for stack in (deep, plain) if on_meta else ():
        stack.to_empty(device="cpu").reset_parameters()
    gain, first = 16**-0.25, deep.layers[0]
    for weight, variance in [
        (plain.layers[0].attention.qkv.weight, 0.5),
        (plain.layers[0].mlp.up.weight, 1 / 3),
        (first.attention.qkv.weight[:384], 0.5),
        (first.attention.qkv.weight[384:], gain**2),
        (first.mlp.down.weight, gain**2 * 2 / 3),
        (deep.layers[3].mlp.experts.down_proj, gain**2 * 2 / 3),
    ]:
        assert 192 * weight.var().item() == pytest.approx(variance, rel=0.05)
    assert not first.attention.out.bias.any()
    assert (first.mlp_norm.weight == 1).all()


def one_step(name, ep):
    mesh = mt.Mesh(ep) if ep else None
    stack = build_stack([with_dropout(config) for config in CONFIGS[name]], mesh)
    model, x = mt.parallelize(stack, mesh) if mesh else stack, input_for(name, 8).detach()
    x = x.chunk(4)[mesh.rank] if mesh else x
    before = copy.deepcopy(mt.full_state_dict(model))
    torch.manual_seed(4)
    model(x).sin().mean().backward()
    torch.optim.SGD(model.parameters(), 10).step()
    after = mt.unshard(pickle.loads(pickle.dumps(model))).state_dict()
    return {key: after[key] - value for key, value in before.items()}


@pytest.mark.parametrize("name", ["experts", "reversible, two", "vocab"])
def test_dropout_and_a_step_on_four_ranks_match_a_single_process(name):
    want = one_step(name, None)
    for got in on_ranks(4, one_step, name, 2):
        for key, change in want.items():
            close({key: got[key]}, {key: change}, 1e-4)


@pytest.mark.parametrize(
    ("name", "x", "mask", "message"),
    [
        ("pre", torch.zeros(9, 18), None, "batch, sequence, 18"),
        ("reversible post", torch.zeros(1, 9, 36), None, "batch, sequence, 18"),
        ("pre", torch.zeros(1, 9, 18).double(), None, "float32"),
        ("pre", [1], None, "pass a tensor"),
        ("pre", torch.zeros(1, 9, 18), torch.ones(1, 8), "one value for each"),
        ("pre", torch.zeros(1, 9, 18), torch.full((1, 9), -torch.inf), "False for padding"),
        ("vocab", torch.tensor([[11]]), None, "vocab_size"),
        ("vocab", torch.zeros(1, 3), None, "token ids"),
        ("reversible", torch.zeros(9, 18), None, "batch, sequence, 18"),
        ("hierarchy", torch.zeros(1, 2, 1, 9), None, "kernel_size"),
        ("class token", torch.zeros(1, 10, 18), None, "seq_len"),
        ("hierarchy", torch.zeros(1, 3, 9, 9), None, "batch, 2, height, width"),
        ("hierarchy", torch.zeros(1, 2, 9, 9), torch.ones(1, 9), "new patches"),
    ],
)
def test_a_wrong_input_is_explained(name, x, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_stack(CONFIGS[name])(x, mask)


def test_nan_in_the_padding_changes_nothing():
    stack, x = build_stack(CONFIGS["experts"]), input_for("experts")
    mask = (torch.arange(9) < 6).expand(3, 9)
    y = stack(x.where(mask[..., None], torch.nan), mask)[:, :6]
    y.sum().backward()
    assert y.equal(stack(x, mask)[:, :6])
    assert all(parameter.grad.isfinite().all() for parameter in stack.parameters())


def test_recomputation_uses_the_settings_of_the_original_pass():
    configs = [with_dropout(config) for config in CONFIGS["reversible, two"]]
    stack, other, x = build_stack(configs), mt.Stack.from_config(configs), input_for("pre")
    torch.manual_seed(5)
    want = torch.autograd.grad(stack(x).square().sum(), list(stack.parameters()))
    torch.manual_seed(5)
    y = torch.func.functional_call(other, dict(stack.named_parameters()), x)
    other.eval()
    got = torch.autograd.grad(y.square().sum(), list(stack.parameters()))
    assert all(map(torch.equal, got, want))

    y = stack(x)
    with torch.no_grad():
        stack.layers[0].attention.out.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_weight_may_be_parametrized_but_not_made_by_a_hook():
    stack, x = build_stack(CONFIGS["reversible"]), input_for("pre")
    up = torch.nn.utils.parametrizations.spectral_norm(stack.layers[0].mlp.up)
    stack(x).square().sum().backward()
    assert up.parametrizations.weight.original.grad.any()
    torch.nn.utils.spectral_norm(stack.layers[1].mlp.up)
    with pytest.raises(TypeError, match="parametrize"):
        stack(x)


def test_a_module_that_would_not_be_called_is_refused():
    stack = build_stack(CONFIGS["pre"])
    stack.layers[1].mlp.up = torch.nn.Sequential(stack.layers[1].mlp.up)
    with pytest.raises(TypeError, match=r"mlp\.up is a Sequential"):
        stack(input_for("pre"))
