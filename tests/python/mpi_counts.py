"""Counts what the ranks of an Open MPI job communicate."""

import json
import shutil
from pathlib import Path

import numpy as np
from launch import launch
from support import BUILD, RELEASE, write_run

COUNTER = BUILD / "tests" / "c" / "libcount_mpi_calls.so"
COUNTING = ["-x", f"LD_PRELOAD={COUNTER}"]


def in_job(ranks, settings, layout, options, read, steps):
    """Trains `out` up to a step, and returns `read(rank)` for every rank."""
    command = [*options, RELEASE, "train", write_run(settings), f"parallel={json.dumps(layout)}"]
    launch("openmpi", "-n", ranks, *command, f"train.stop_at={steps}")
    return np.array([read(rank) for rank in range(ranks)])


def in_one_step(ranks, settings, layout, options, read):
    """Returns how much `read(rank)` grows from a job of one step to one of two, so that starting
    and saving cancel out."""
    totals = []
    for steps in (1, 2):
        shutil.rmtree("out", ignore_errors=True)
        totals.append(in_job(ranks, settings, layout, options, read, steps))
    return totals[1] - totals[0]


def read_counts(rank):
    return [int(word) for word in Path(f"calls.{rank}").read_text().split()]


def calls_and_bytes(ranks, settings, layout):
    """Returns the most calls of a rank in a step, and the most bytes that those must send."""
    return in_one_step(ranks, settings, layout, COUNTING, read_counts).max(axis=0)


def calls_by_part(ranks, settings, layout):
    """Returns the most calls of a rank in each part of a run, which leaves 3 steps in `out`."""

    def calls(steps):
        return in_job(ranks, settings, layout, COUNTING, read_counts, steps)[:, 0]

    shutil.rmtree("out", ignore_errors=True)
    one = calls(1)
    shutil.rmtree("out")
    step = calls(2) - one
    parts = {"step": step, "start and save": one - step, "resume and save": calls(3) - step}
    return {name: counts.max() for name, counts in parts.items()}


def bytes_by_peer(ranks, settings, layout, machines=None):
    """Returns the bytes from each rank to each other one, as Open MPI's monitoring counts them.

    Its default all-reduce is a tree, so this selects one that sends as much as a ring. `machines`
    has a digit for each rank, which is the machine that MPI reports for it."""

    def read(rank):
        sent = [0] * ranks
        for row in map(str.split, Path(f"sent.{rank}.prof").read_text().splitlines()):
            if row[:1] == ["E"] and row[1] != row[2]:
                sent[int(row[2])] += int(row[3])
        return sent

    parameters = {
        "pml": "ob1,monitoring",
        "pml_monitoring_enable": 1,
        "pml_monitoring_enable_output": 3,
        "pml_monitoring_filename": "sent",
        "coll_libnbc_iallreduce_algorithm": "rabenseifner",
    }
    options = [word for parameter in parameters.items() for word in ("--mca", *parameter)]
    options += [*COUNTING, "-x", f"MACHINES={machines}"] if machines else []
    return in_one_step(ranks, settings, layout, options, read)
