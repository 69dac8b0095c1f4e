"""Tests groups that have several ranks on each of several machines, which MPI is made to report."""

import pytest
from launch import launch, train_on
from mpi_counts import COUNTING, bytes_by_peer
from support import ODD_MODEL, RELEASE, results, train, write_run
from sweeps import sweep
from test_plan import BALANCED, find, plan

SETTINGS = {"train.global_batch": 12, "train.micro_batch": 1, "train.steps": 3}
LAYOUTS = {
    "ZeRO 1": "parallel={ep: 1, zero: 1}",
    "ZeRO 3, with tokens all-gathered": "parallel={ep: 2, zero: 3}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@sweep("machines", ["000111", "012012", "110022", "000011"], quick=["012012"])
def test_the_placement_of_ranks_changes_no_bit(machines, layout):
    train(SETTINGS, "output.dir=alone", program=RELEASE)
    options = ["-n", len(machines), *COUNTING, "-x", f"MACHINES={machines}"]
    launch("openmpi", *options, RELEASE, "train", write_run(SETTINGS), LAYOUTS[layout])
    assert results() == results("alone")


@sweep("layout", LAYOUTS, quick=["ZeRO 1"])
def test_two_machines_under_mpich_change_no_bit(layout):
    train(SETTINGS, "output.dir=alone", program=RELEASE)
    train_on(6, SETTINGS, LAYOUTS[layout], mpi="mpich", env={"MPIR_CVAR_NUM_CLIQUES": "2"})
    assert results() == results("alone")


@pytest.mark.slow
def test_gradients_and_weights_leave_a_machine_once():
    """A ring of 8 sends 7/8 of them to the other machine, and all pairs would send them twice."""
    settings = {"model.config": {**ODD_MODEL, **BALANCED}, "train.global_batch": 16}
    layout = {"ep": 1, "pp": 1, "zero": 1, "recompute": False}
    ring = find(plan(settings, "--ranks=8", "--ranks-per-node=4")["layouts"], **layout)
    sent = bytes_by_peer(8, settings, layout, machines="00001111")
    assert sent[:4, 4:].sum() == pytest.approx(ring["network"] * 4 / 7, rel=0.05)
    assert sent.sum(axis=1).max() == pytest.approx(ring["sent"], rel=0.05)
