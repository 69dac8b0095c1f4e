"""Tests a job of 64 ranks, and that a rank's MPI calls grow with neither ranks nor experts."""

import subprocess

import pytest
from launch import mpiexec
from mpi_counts import COUNTER, calls_and_bytes, calls_by_part
from support import BUILD, ODD_MODEL, RELEASE, results, train

# These wait for communication that has been counted, or do not communicate in a step.
UNCOUNTED = ("Type_", "Test", "Iprobe", "Request_free", "Error_string", "Init", "Query_thread")
UNCOUNTED += ("Abort", "Comm_rank", "Comm_size", "Comm_free", "Comm_set_errhandler")


def mpi_symbols(library, which):
    listing = subprocess.check_output(["nm", "--dynamic", which, library], text=True)
    return {word[4:] for word in listing.split() if word.startswith("MPI_")}


def test_every_call_that_communicates_is_counted():
    mpiexec("openmpi")
    used = mpi_symbols(BUILD / "libmoiety_openmpi.so", "--undefined-only")
    counted = mpi_symbols(COUNTER, "--defined-only")
    assert used & counted
    assert [name for name in used - counted if not name.startswith(UNCOUNTED)] == []


def settings_for(ranks, experts):
    """Every rank gets one micro-batch."""
    model = {**ODD_MODEL, "num_local_experts": experts, "tie_word_embeddings": True}
    batch = {"train.global_batch": ranks, "train.micro_batch": 1}
    return {"model.config": model, "train.steps": 3, **batch}


def calls_in_a_step(ranks, experts, **layout):
    return calls_and_bytes(ranks, settings_for(ranks, experts), layout)[0]


@pytest.mark.slow
@pytest.mark.parametrize("ep", [2, 4], ids=["tokens all-gathered", "rows sent"])
def test_calls_do_not_grow_with_the_experts(ep):
    assert 0 < calls_in_a_step(4, 128, ep=ep) <= calls_in_a_step(4, 4, ep=ep)


@pytest.mark.slow
def test_64_ranks_give_the_bits_of_one_process_with_no_more_calls_than_8():
    few = calls_by_part(8, settings_for(8, 37), {"ep": 4, "zero": 3})
    many = calls_by_part(64, settings_for(64, 37), {"ep": 16, "zero": 3})
    assert all(0 < many[part] <= few[part] for part in few), (few, many)
    train(settings_for(64, 37), "output.dir=alone", program=RELEASE)
    assert results() == results("alone")
