"""Counts what the ranks of an Open MPI job communicate in one step."""

import json
import shutil
from pathlib import Path

import numpy as np
from launch import launch
from support import BUILD, RELEASE, write_run

COUNTER = BUILD / "tests" / "c" / "libcount_mpi_calls.so"


def in_one_step(ranks, settings, layout, options, read):
    """Returns how much `read(rank)` grows from a job of one step to one of two, so that starting
    and saving cancel out. The longer job leaves its result in `out`."""
    command = [*options, RELEASE, "train", write_run(settings), f"parallel={json.dumps(layout)}"]
    totals = []
    for steps in (1, 2):
        shutil.rmtree("out", ignore_errors=True)
        launch("openmpi", "-n", ranks, *command, f"train.steps={steps}")
        totals.append(np.array([read(rank) for rank in range(ranks)]))
    return totals[1] - totals[0]


def calls_and_bytes(ranks, settings, layout):
    """Returns the most calls of a rank, and the most bytes that a rank's calls must send."""

    def read(rank):
        return [int(word) for word in Path(f"calls.{rank}").read_text().split()]

    return in_one_step(ranks, settings, layout, ["-x", f"LD_PRELOAD={COUNTER}"], read).max(axis=0)


def bytes_by_peer(ranks, settings, layout):
    """Returns the bytes from each rank to each other one, as Open MPI's monitoring counts them.

    Its default all-reduce is a tree, so this selects one that sends as much as a ring."""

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
    return in_one_step(ranks, settings, layout, options, read)
