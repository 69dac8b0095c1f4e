"""Helpers that compare tensors with reference values."""

import torch


def doubles(state):
    """Returns float64 copies of a dict's tensors, as leaves that require gradients."""
    return {name: value.detach().double().requires_grad_() for name, value in state.items()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def close(got, want, tolerance=1e-5):
    """Asserts max|got - want| <= tolerance * max|want| for each tensor in nested dicts or lists."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), (list(got), list(want))
        for name, value in want.items():
            try:
                close(got[name], value, tolerance)
            except AssertionError as problem:
                raise AssertionError(f"{name}: {problem}") from None
    elif isinstance(want, list):
        close(dict(enumerate(got)), dict(enumerate(want)), tolerance)
    elif isinstance(want, torch.Tensor):
        assert got.shape == want.shape, (got.shape, want.shape)
        if want.numel():
            error, size = (got.double() - want.double()).abs().max(), want.double().abs().max()
            assert error <= tolerance * size, f"off by {error.item():.3g} of {size.item():.3g}"
    else:
        assert got == want, (got, want)


def same(got, want):
    """Like `close`, but asserts exact equality."""
    close(got, want, 0)
