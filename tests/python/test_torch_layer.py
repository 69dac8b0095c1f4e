"""Compares mt.MoE in one process with a float64 reference in plain PyTorch."""

import contextlib
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import moiety.torch as mt
import pytest
import torch
from compare import close, doubles, gradients, same
from moiety._native import library
from plain_moe import ACTIVATIONS, plain_moe
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_net import Net, batch, loss_of

OPTIONS = [
    *({"activation": name, "bias": index % 2 == 0} for index, name in enumerate(ACTIVATIONS)),
    {"top_k": 1, "normalize": False, "router_bias": True},
    {"top_k": 6},
    {"top_k": 1, "capacity_factor": 0.9, "drop_order": "priority", "normalize": False},
    {"top_k": 3, "capacity_factor": 0.7, "cosine_dim": 7, "router_bias": True, "bias": True},
    {"capacity_factor": -0.9, "drop_order": "priority", "cosine_dim": 4},
    {"scores": "sigmoid", "scale": 2.5, "groups": 3, "top_groups": 2, "selection_bias": True},
    {"scores": "sigmoid", "normalize": False, "selection_bias": True},
]


def layer(**options):
    torch.manual_seed(1)
    moe = mt.MoE(19, 33, 6, **options)
    with torch.no_grad():
        for value in moe.state_dict().values():
            value.normal_(0, 0.3)
    return moe


def assert_matches_reference(moe, x):
    """Compares the output, router losses, gradients and expert load with the reference."""
    x.requires_grad_()
    dy = torch.randn(x.shape)
    y = moe(x)
    losses = {"layer": mt.balance_loss(moe), "z": mt.z_loss(moe)}
    ((y * dy).sum() + 3 * losses["layer"] + 0.5 * losses["z"]).backward()

    w = doubles({**moe.state_dict(), "x": x})
    want, router = plain_moe(moe, w, w["x"])
    ((want * dy).sum() + 3 * router["layer"] + 0.5 * router["z"]).backward()
    close({"y": y, **losses}, {"y": want, **{name: router[name] for name in losses}})
    got = {"x": x.grad, **{name: g for name, g in gradients(moe).items() if g is not None}}
    close(got, {name: w[name].grad for name in got})
    assert moe.expert_load.equal(router["load"])
    assert moe.dropped == router["dropped"]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_outputs_losses_and_gradients(options):
    moe = layer(**options)
    assert_matches_reference(moe, torch.randn(67, 19))
    assert all(gradient.any() for gradient in gradients(moe).values())
    assert (moe.dropped > 0) == ("capacity_factor" in options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(19),
        lambda: torch.randn(2, 3, 4, 19),
        lambda: torch.randn(19, 5, 3).permute(2, 1, 0),
        lambda: torch.randn(8, 50)[::2, 3:41:2],
        lambda: torch.randn(19).expand(4, 19),
        lambda: torch.randn(0, 19),
        lambda: torch.randn(3, 0, 19),
    ],
)
def test_any_leading_shape_and_strides(make):
    moe = layer(bias=True, capacity_factor=2)
    assert_matches_reference(moe, make())
    assert all(gradient is not None for gradient in gradients(moe).values())


def test_weights_that_are_not_contiguous():
    moe = layer()
    moe.experts.down_proj.data = moe.experts.down_proj.data.mT.contiguous().mT
    assert_matches_reference(moe, torch.randn(5, 19))


def test_an_idle_expert_gets_a_zero_gradient():
    moe = layer(router_bias=True)
    moe.gate.bias.data[2:] = -50
    assert_matches_reference(moe, torch.randn(20, 19))
    assert moe.experts.down_proj.grad[:2].any()
    assert not moe.experts.down_proj.grad[2:].any()


def test_frozen_parameters():
    moe = layer(bias=True)
    moe.experts.gate_up_proj.requires_grad_(False)
    moe.gate.weight.requires_grad_(False)
    assert_matches_reference(moe, torch.randn(9, 19))
    assert [name for name, g in gradients(moe).items() if g is None] == [
        "gate.weight",
        "experts.gate_up_proj",
    ]
    assert not moe.requires_grad_(False)(torch.randn(2, 19)).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    moe, x = layer(), torch.randn(9, 19)
    with mode():
        y, loss = moe(x), mt.balance_loss(moe)
    assert not y.requires_grad
    same({"y": y, "loss": loss}, {"y": moe(x), "loss": mt.balance_loss(moe)})


def test_eval_mode_drops_no_token_and_draws_no_noise():
    moe, x = layer(capacity_factor=0.5, noise=1, jitter=0.1).eval(), torch.randn(30, 19)
    before = torch.get_rng_state()
    y = moe(x)
    assert torch.get_rng_state().equal(before)
    same(y, layer()(x))


def test_noise_and_jitter_have_the_right_scale_and_follow_the_seed():
    x = torch.ones(20000, 1)
    moe = mt.MoE(1, 1, 2, 1, "relu", router_bias=True, noise=1)
    moe.load_state_dict({k: torch.ones_like(v) for k, v in moe.state_dict().items()})
    moe.gate.bias.data[0] += 0.5 * 2**0.5  # one std of the difference of the two logits' noise
    moe(x)
    assert moe.expert_load[0].item() / len(x) == pytest.approx(0.8413, abs=0.01)

    moe.noise, moe.jitter = 0, 0.25
    torch.manual_seed(3)
    y, other = moe(x.requires_grad_()), moe(x)
    assert (y.min().item(), y.max().item()) == pytest.approx((0.75, 1.25), abs=1e-3)
    assert not y.equal(other)
    y.sum().backward()
    close(x.grad, y)
    torch.manual_seed(3)
    same(moe(x), y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_types_are_computed_in_float32(dtype):
    moe, x = layer(selection_bias=True), torch.randn(9, 19).to(dtype).requires_grad_()
    same(moe(x), moe(x.float()).to(dtype))
    bias = moe.gate.e_score_correction_bias.clone()
    y = moe.to(dtype)(x)
    y.sum().backward()
    assert {y.dtype, x.grad.dtype, moe.experts.down_proj.grad.dtype} == {dtype}
    same(moe.gate.e_score_correction_bias, bias)
    half_gradients = {name: g.clone() for name, g in gradients(moe).items()}
    moe.float().zero_grad()
    moe(x.float()).sum().backward()
    same(half_gradients, {name: g.to(dtype) for name, g in gradients(moe).items()})


def assert_same_bits_as_fp32_copy(model, x):
    """Asserts that a model with 16-bit weights computes what the same values give in fp32."""
    results, dy = [], None
    for each in (model, copy.deepcopy(model).float()):
        x = x.detach().requires_grad_()
        y = each(x)
        dy = torch.randn_like(y) if dy is None else dy
        ((y * dy).sum() + mt.balance_loss(each) + mt.z_loss(each)).backward()
        results.append({"y": y, "x": x.grad, **gradients(each)})
    got, want = results
    # Autograd rounds each weight's fp32 gradient to the dtype of the weight.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            want[name] = want[name].to(parameter.dtype)
    same(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 67])  # one token takes the GEMV kernel, and 67 the GEMM
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_16_bit_weights_give_the_bits_of_their_fp32_copy(options, tokens, dtype):
    assert_same_bits_as_fp32_copy(layer(**options).to(dtype), torch.randn(tokens, 19))


def test_weights_of_mixed_dtypes_that_are_frozen_or_not_contiguous():
    moe = mt.MoE(64, 96, 4, bias=True)
    up, down = moe.experts.gate_up_proj, moe.experts.down_proj
    up.requires_grad_(False).data = up.data.bfloat16()
    down.data = down.data.half().mT.contiguous().mT
    assert_same_bits_as_fp32_copy(moe, torch.randn(40, 64))


def largest_allocation(function):
    """Calls the function, and returns the most bytes that one PyTorch operator allocated."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_not_copied(dtype):
    moe = mt.MoE(512, 32, 64, dtype=dtype)
    x = torch.randn(1, 512, dtype=dtype, requires_grad=True)
    smallest_weight = min(weight.nbytes for weight in moe.parameters())
    assert 0 < largest_allocation(lambda: moe(x)) < smallest_weight
    moe.requires_grad_(False)
    assert 0 < largest_allocation(lambda: moe(x).sum().backward()) < smallest_weight


def test_autocast():
    model, x = Net(), batch(0, 0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, x)
    loss.backward()
    close(loss, loss_of(Net(), x), 0.05)
    assert model.layers[0].experts.down_proj.grad.any()


def test_construction_on_the_meta_device():
    with torch.device("meta"):
        moe, other = (mt.MoE(19, 33, 6, selection_bias=True, cosine_dim=5) for _ in range(2))
        assert mt.MoE(2**14, 2**16, 2**10).experts.down_proj.is_meta
    with pytest.raises(RuntimeError, match="to_empty"):
        moe(torch.randn(1, 19))
    torch.manual_seed(5)
    moe.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(5)
    same(moe.state_dict(), mt.MoE(19, 33, 6, selection_bias=True, cosine_dim=5).state_dict())
    other.load_state_dict(moe.state_dict(), assign=True)
    x = torch.randn(4, 19)
    with torch.device("meta"):  # the layer must not allocate on the default device
        y = other(x)
    same(y, moe(x))


def test_experts_are_initialized_independently():
    weights = mt.MoE(8, 8, 16).experts.down_proj.flatten(1)
    assert len(weights.unique(dim=0)) == 16
    assert weights.std().item() == pytest.approx((3 * 8) ** -0.5, rel=0.1)


def test_several_forwards_before_a_backward():
    model, inputs = Net(), [batch(0, rank, tokens) for rank, tokens in enumerate((4, 0, 13))]
    task = sum(model(x).square().sum() / 10 for x in inputs)
    (task + 0.3 * mt.balance_loss(model)).backward()
    w = doubles(model.state_dict())
    sum(model.reference_loss(w, x) for x in inputs).backward()
    close(gradients(model), {name: value.grad for name, value in w.items()})


def test_two_backwards_through_one_forward():
    moe = layer()
    loss = moe(torch.randn(9, 19)).square().sum()
    loss.backward(retain_graph=True)
    once = {name: 2 * g for name, g in gradients(moe).items()}
    loss.backward()
    same(gradients(moe), once)


def with_offloading(function, *arguments):
    """Gives backward the saved tensors at other addresses, as offloading does."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone):
        return function(*arguments)


@pytest.mark.parametrize(
    "run",
    [
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        with_offloading,
    ],
    ids=["checkpoint", "reentrant", "offloaded"],
)
def test_checkpointing_changes_nothing(run):
    found = []
    for wrapper in (None, run):
        model = Net(noise=1, jitter=0.1, capacity_factor=1, selection_bias=True)
        model.wrapper = wrapper
        task = sum(model(batch(0, rank)).square().sum() for rank in range(2))
        loss = task + 3 * mt.balance_loss(model) + mt.z_loss(model)
        loss.backward()
        assert mt.balance_loss(model) == mt.z_loss(model) == 0
        assert model.layers[0]._aux_losses.expert_loads.sum() == 2 * 9 * 2
        found.append({"loss": loss, **gradients(model)})
    close(found[1], found[0], 1e-6)


def test_checkpointing_frees_the_activations():
    def retained_bytes(run):
        with torch.profiler.profile(profile_memory=True) as profile:
            y = run(moe, x)
        assert y.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    moe, x = mt.MoE(8, 512, 4), torch.randn(256, 8, requires_grad=True)
    assert retained_bytes(lambda f, x: f(x)) > 50 * retained_bytes(
        partial(checkpoint, use_reentrant=False)
    )


def test_under_torch_compile():
    model, x = Net(), batch(0, 0)
    loss = torch.compile(loss_of, backend="aot_eager")(mt.parallelize(model, mt.Mesh()), x)
    loss.backward()
    plain = Net()
    loss_of(plain, x).backward()
    close(gradients(model), gradients(plain))


def test_any_thread_count_gives_the_same_bits():
    moe, x, threads = mt.MoE(64, 96, 4), torch.randn(300, 64), torch.get_num_threads()
    want = moe(x)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            same(moe(x), want)
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(moe, [x] * 16):
            same(y, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_pass_without_copies(dtype, monkeypatch):
    seen, real = {}, library.moiety_py_layer

    def spy(call, *rest):
        fields = call._obj
        seen.update(x=fields.x.value, up=fields.up.value, dup=fields.up.grad)
        seen.setdefault("y", fields.y.value)
        return real(call, *rest)

    monkeypatch.setattr(library, "moiety_py_layer", spy)
    moe, x = layer().to(dtype), torch.randn(2, 5, 19)
    y = moe(x)
    y.sum().backward()
    up = moe.experts.gate_up_proj
    tensors = {"x": x, "y": y, "up": up, "dup": up.grad}
    if dtype != torch.float32:  # C writes the gradient in fp32, and autograd converts it
        del tensors["dup"], seen["dup"]
    assert seen == {name: tensor.data_ptr() for name, tensor in tensors.items()}


def test_the_c_call_releases_the_gil():
    """With thread switching off, the watcher sees this thread only where it released the GIL."""
    moe, x, me, seen = mt.MoE(256, 512, 4), torch.randn(512, 256), threading.get_ident(), set()
    finished, interval = threading.Event(), sys.getswitchinterval()

    def watch():
        while not finished.wait(1e-4):
            frame = sys._current_frames()[me]
            if caller := frame.f_back:
                seen.add((frame.f_code.co_name, caller.f_code.co_name))

    watcher = threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        for _ in range(1000):
            if ("call", "run") not in seen:
                moe(x)
    finally:
        finished.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert ("call", "run") in seen


def test_values_that_are_not_finite_stay_in_their_rows():
    moe, x = layer(capacity_factor=9, drop_order="priority"), torch.randn(6, 19)
    want = moe(x)[2:]
    x[0, 3], x[1, 4] = torch.nan, torch.inf
    y = moe(x)
    y.sum().backward()
    assert y[:2].isnan().all()
    same(y[2:], want)


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        (torch.zeros(3, 18), ValueError, r"\(3, 18\).*19"),
        (torch.zeros(()), ValueError, "last axis"),
        (torch.zeros(3, 19, dtype=torch.int64), TypeError, "int64"),
        (torch.zeros(3, 19, dtype=torch.float64), TypeError, "float64"),
        (torch.zeros(3, 19, device="meta"), RuntimeError, "meta"),
        (torch.zeros(3, 19).to_sparse(), TypeError, "sparse"),
        ([[0.0] * 19], TypeError, "list"),
        (torch.zeros(19).expand(2**30, 19), ValueError, "split the batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_input_raises(x, kind, message):
    with pytest.raises(kind, match=message):
        layer()(x)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: setattr(m.experts, "down_proj", nn.Parameter(torch.ones(5, 19, 33))), "shape"),
        (lambda m: setattr(m.gate.weight, "data", torch.ones(6, 1)), "gate.weight has the shape"),
        (lambda m: m.experts.down_proj.untyped_storage().resize_(8), "no memory"),
        (lambda m: setattr(m.gate, "weight", None), "gate.weight is None"),
        (lambda m: setattr(m, "top_k", 7), "top_k is 7; use 1 to 6"),
        (lambda m: setattr(m, "activation", "relu"), "gate_up_proj has the shape"),
        (lambda m: setattr(m, "num_experts", 8), "there are 6"),
        (lambda m: m.double(), "float64"),
    ],
)
def test_a_damaged_layer_raises(damage, message):
    moe = layer()
    y = moe(torch.randn(3, 19))
    damage(moe)
    with pytest.raises((TypeError, ValueError), match=message):
        moe(torch.randn(3, 19))
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        y.sum().backward()


def test_unsupported_autograd_uses_raise():
    moe, x = layer(), torch.randn(3, 19, requires_grad=True)
    (dx,) = torch.autograd.grad(moe(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        dx.sum().backward()
    y = moe(x)
    moe.experts.down_proj.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        y = moe(x)
    with pytest.raises(RuntimeError, match="altered"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim is 0"),
        ({"hidden": 2.5}, "hidden is 2.5; use an integer"),
        ({"experts": 1}, "top_k is 2; use 1 to 1"),
        ({"activation": nn.GELU()}, "'swiglu', 'relu'"),
        ({"capacity_factor": float("nan")}, "finite"),
        ({"noise": -1}, "at least 0"),
        ({"groups": 4}, "equal groups"),
        ({"groups": 3, "top_k": 3}, "top_k is 3; use 1 to 2"),
        ({"drop_order": "random"}, "'priority'"),
        ({"mesh": 2}, "moiety.torch.Mesh"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mt.MoE(**{"dim": 4, "hidden": 4, "experts": 6, **options})


def test_repr_shows_the_non_default_arguments():
    assert "dim=4, hidden=8, experts=3, top_k=2, noise=1\n" in repr(mt.MoE(4, 8, 3, noise=1))
