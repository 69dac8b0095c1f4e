"""Saves a checkpoint of over 4 GB on 4 ranks and loads it on 3, beside a plain copy of its files
and beside torch.distributed.checkpoint with the same tensors."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from arguments import parser_for
from contenders import write_run
from layouts import ON_THIS_MACHINE, Layout, plan_for
from workload import load_workloads

SAVING, LOADING = Layout(4, ep=2, zero=3), Layout(3, zero=3)
SIZES = {"hidden_size": 1024, "intermediate_size": 3584}


@dataclass(frozen=True)
class Measure:
    seconds: float
    extra_mb: float = 0  # on the rank with most, beyond its state
    first_seconds: float = 0  # of the first snapshot


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def remove(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()


def set_cache(folder: Path, warm: bool) -> None:
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while warm and file.read(1 << 24):
                pass
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy(folder: Path, to: Path, warm: bool) -> Measure:
    set_cache(folder, warm)
    started = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", folder, to], check=True)
    subprocess.run(["sync", *files_in(to), to], check=True)
    seconds = time.perf_counter() - started
    remove(to)
    return Measure(seconds)


def rows_of(output: str) -> list[list[float]]:
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def ours(
    args: argparse.Namespace, run: Path, layout: Layout, loaded_mb: float, *more: str
) -> Measure:
    """`loaded_mb` is the state that a rank is about to load, and does not have before."""
    timer = [args.mpiexec, "-n", str(layout.ranks), args.build / "checkpoint_timer"]
    parallel = json.dumps({**layout.keys, "threads": 1})
    rows = rows_of(subprocess.check_output([*timer, run, f"parallel={parallel}", *more], text=True))
    extra = max(r[2] - r[1] for r in rows) - loaded_mb
    return Measure(max(r[0] for r in rows), extra, max(r[3] for r in rows))


def peer(action: str, folder: Path, shapes: Path, ranks: int) -> Measure:
    script = [sys.executable, str(Path(__file__).with_name("checkpoint_peer.py"))]
    command = [*script, action, str(folder), str(shapes)]
    Path(f"{folder}.{action}").unlink(missing_ok=True)
    jobs = [
        subprocess.Popen([*command, str(rank), str(ranks)], stdout=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    rows = rows_of("".join(job.communicate(timeout=900)[0] for job in jobs))
    if any(job.returncode for job in jobs):
        sys.exit(f"torch.distributed.checkpoint failed to {action}")
    extra = max(r[2] - r[1] - (r[3] if action == "load" else 0) for r in rows)
    return Measure(max(r[0] for r in rows), extra)


def write_shapes(checkpoint: Path, to: Path) -> Path:
    shapes = {}
    for path in checkpoint.rglob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        del header["__metadata__"]
        stem = path.stem.split("-")[0]
        shapes.update({f"{stem}/{name}": entry["shape"] for name, entry in header.items()})
    to.write_text(json.dumps(shapes))
    return to


def take_turn(args: argparse.Namespace, run: Path, state_mb: float) -> dict[str, Measure]:
    """Saves start from memory, and so does the copy that they are held to; loads from the disk."""
    folder = run.parent
    checkpoint, theirs = folder / "out" / "step-000001", folder / "peer"
    later = ours(args, run, SAVING, 0, "train.steps=5", "output.keep=1", "output.save_every=2")
    turn = {"first save": replace(later, seconds=later.first_seconds), "later save": later}
    remove(folder / "out")
    turn["moiety save"] = ours(args, run, SAVING, 0)
    turn["copy save"] = copy(checkpoint, folder / "copy", warm=True)
    turn["copy load"] = copy(checkpoint, folder / "copy", warm=False)
    set_cache(checkpoint, warm=False)
    turn["moiety load"] = ours(args, run, LOADING, state_mb)
    shapes = write_shapes(checkpoint, folder / "shapes.json")
    gigabytes = sum(path.stat().st_size for path in files_in(checkpoint)) / 1e9
    remove(folder / "out")

    turn["peer save"] = peer("save", theirs, shapes, SAVING.ranks)
    set_cache(theirs, warm=False)
    turn["peer load"] = peer("load", theirs, shapes, LOADING.ranks)
    remove(theirs)
    times = ", ".join(f"{name} {measure.seconds:.1f} s" for name, measure in turn.items())
    print(f"{gigabytes:.2f} GB: {times}", file=sys.stderr)
    return turn


def print_table(turns: list[dict[str, Measure]]) -> None:
    names = {
        "first": "moiety's first snapshot",
        "later": "a later one",
        "moiety": "moiety",
        "peer": "torch.distributed.checkpoint",
        "copy": "`cp` and `sync`",
    }
    print("| | seconds | times the copy | most MB beyond a rank's state |\n|---|---|---|---|")
    for action in ("save", "load"):
        for who, name in names.items():
            if f"{who} {action}" not in turns[0]:
                continue
            measures = [turn[f"{who} {action}"] for turn in turns]
            seconds = statistics.median(m.seconds for m in measures)
            copying = statistics.median(turn[f"copy {action}"].seconds for turn in turns)
            extra = "" if who == "copy" else f"{max(m.extra_mb for m in measures):.0f}"
            print(f"| {action}: {name} | {seconds:.1f} | {seconds / copying:.2f} | {extra} |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--mpiexec", default="mpiexec")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the build's)")
    args = parser.parse_args()
    os.environ.update(ON_THIS_MACHINE, GLOO_SOCKET_IFNAME="lo")
    coarse = load_workloads()["coarse"]
    workload = replace(coarse, config=coarse.config | SIZES, seq_len=64, micro_batch=1)
    with tempfile.TemporaryDirectory(dir=args.folder or args.build) as name:
        run = write_run(workload, Path(name).resolve())
        # The weights are half of AdamW's moments; the plan's own figure has room for a layer too.
        state_mb = 1.5 * plan_for(args.build / "moiety", run, LOADING)["optimizer"] / 1e6
        print_table([take_turn(args, run, state_mb) for _ in range(args.repeats)])


if __name__ == "__main__":
    main()
