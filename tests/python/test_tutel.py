"""Compares mt.MoE's routing and gradients with results that Tutel computed."""

import json

import moiety.torch as mt
import pytest
from compare import close, gradients
from safetensors.torch import load_file
from support import SHARED

CASES = ["route_top1_cap1", "route_top2_cap1", "route_top2_cap1_bpr", "route_cosine_top2"]


def tutel_gradients(stored, prefix):
    """Converts Tutel's gradients as if they were weights. A gradient that is absent is zero."""
    weights = [name for name in stored if name.startswith(("gates.", "experts."))]
    theirs = {name: stored.get(prefix + name, 0 * stored[name]) for name in weights}
    return {**mt.import_checkpoint(theirs), "x": stored[prefix + "x"]}


@pytest.mark.parametrize("name", CASES)
def test_matches_tutel_reference_results(name):
    folder = SHARED / "cases" / "tutel" / name
    if not folder.exists():
        pytest.skip(f"{folder} is not there")
    case = json.loads((folder / "case.json").read_text())
    stored = load_file(folder / "case.safetensors")
    moe = mt.MoE(
        *(case[key] for key in ("model_dim", "hidden", "experts", "k")),
        activation=case["activation"].removesuffix("_erf"),
        bias=True,
        router_bias="proj_dim" in case["gate"],
        normalize=case["k"] > 1,
        capacity_factor=case["capacity_factor"],
        drop_order="priority" if case["batch_prioritized_routing"] else "token",
        cosine_dim=case["gate"].get("proj_dim"),
    )
    moe.load_state_dict(mt.import_checkpoint({k: v for k, v in stored.items() if "grad" not in k}))
    x = stored["x"].requires_grad_()
    y, loss = moe(x), mt.balance_loss(moe, "first_choice")
    close(y, stored["y"])
    assert loss.item() == pytest.approx(stored["l_aux"].item(), rel=1e-6)
    assert moe.dropped == case["dropped_choices"]

    for prefix, objective in (("grad.", (y * stored["dy"]).sum()), ("aux_grad.", loss)):
        moe.zero_grad()
        x.grad = None
        objective.backward(retain_graph=True)
        close({**gradients(moe), "x": x.grad}, tutel_gradients(stored, prefix))
