"""Times saving a checkpoint of over 4 GB on 4 ranks and loading it on 3, against `cp` of its files
and against torch.distributed.checkpoint with the same tensors."""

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
class Measurement:
    seconds: float
    extra_mb: float = 0  # the most memory that any rank needs beyond its training state
    first_seconds: float = 0  # how long the first async save blocks training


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


def copy(folder: Path, to: Path, warm: bool) -> Measurement:
    set_cache(folder, warm)
    started = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", folder, to], check=True)
    subprocess.run(["sync", *files_in(to), to], check=True)
    seconds = time.perf_counter() - started
    remove(to)
    return Measurement(seconds)


def rows_of(output: str) -> list[list[float]]:
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def ours(
    args: argparse.Namespace, run: Path, layout: Layout, loaded_mb: float, *more: str
) -> Measurement:
    """`loaded_mb` is the size of the state that a rank loads, which is not counted as extra."""
    timer = [args.mpiexec, "-n", str(layout.ranks), args.build / "checkpoint_timer"]
    parallel = json.dumps({**layout.keys, "threads": 1})
    rows = rows_of(subprocess.check_output([*timer, run, f"parallel={parallel}", *more], text=True))
    extra = max(r[2] - r[1] for r in rows) - loaded_mb
    return Measurement(max(r[0] for r in rows), extra, max(r[3] for r in rows))


def peer(action: str, folder: Path, shapes: Path, ranks: int) -> Measurement:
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
    return Measurement(max(r[0] for r in rows), extra)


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


def measure_once(args: argparse.Namespace, run: Path, state_mb: float) -> dict[str, Measurement]:
    """Saves are compared with a copy from the page cache, and loads with a copy from the disk."""
    folder = run.parent
    checkpoint, theirs = folder / "out" / "step-000001", folder / "peer"
    later = ours(args, run, SAVING, 0, "train.steps=5", "output.keep=1", "output.save_every=2")
    repeat = {"first save": replace(later, seconds=later.first_seconds), "later save": later}
    remove(folder / "out")
    repeat["moiety save"] = ours(args, run, SAVING, 0)
    repeat["copy save"] = copy(checkpoint, folder / "copy", warm=True)
    repeat["copy load"] = copy(checkpoint, folder / "copy", warm=False)
    set_cache(checkpoint, warm=False)
    repeat["moiety load"] = ours(args, run, LOADING, state_mb)
    shapes = write_shapes(checkpoint, folder / "shapes.json")
    gigabytes = sum(path.stat().st_size for path in files_in(checkpoint)) / 1e9
    remove(folder / "out")

    repeat["peer save"] = peer("save", theirs, shapes, SAVING.ranks)
    set_cache(theirs, warm=False)
    repeat["peer load"] = peer("load", theirs, shapes, LOADING.ranks)
    remove(theirs)
    times = ", ".join(f"{name} {measurement.seconds:.1f} s" for name, measurement in repeat.items())
    print(f"{gigabytes:.2f} GB: {times}", file=sys.stderr)
    return repeat


def print_table(repeats: list[dict[str, Measurement]]) -> None:
    names = {
        "first": "moiety's first snapshot",
        "later": "a later snapshot",
        "moiety": "moiety",
        "peer": "torch.distributed.checkpoint",
        "copy": "`cp` and `sync`",
    }
    print("| | seconds | relative to the copy | peak extra MB per rank |\n|---|---|---|---|")
    for action in ("save", "load"):
        for who, name in names.items():
            if f"{who} {action}" not in repeats[0]:
                continue
            measurements = [repeat[f"{who} {action}"] for repeat in repeats]
            seconds = statistics.median(m.seconds for m in measurements)
            copying = statistics.median(repeat[f"copy {action}"].seconds for repeat in repeats)
            extra = "" if who == "copy" else f"{max(m.extra_mb for m in measurements):.0f}"
            print(f"| {action}: {name} | {seconds:.1f} | {seconds / copying:.2f} | {extra} |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--mpiexec", default="mpiexec")
    parser.add_argument(
        "--folder", type=Path, help="on the disk to measurement (default: the build's)"
    )
    args = parser.parse_args()
    os.environ.update(ON_THIS_MACHINE, GLOO_SOCKET_IFNAME="lo")
    coarse = load_workloads()["coarse"]
    workload = replace(coarse, config=coarse.config | SIZES, seq_len=64, micro_batch=1)
    with tempfile.TemporaryDirectory(dir=args.folder or args.build) as name:
        run = write_run(workload, Path(name).resolve())
        # The weights take half as much as AdamW's moments. The plan's figure for the weights is
        # not used, since it includes the buffer for one unsharded layer.
        state_mb = 1.5 * plan_for(args.build / "moiety", run, LOADING)["optimizer"] / 1e6
        print_table([measure_once(args, run, state_mb) for _ in range(args.repeats)])


if __name__ == "__main__":
    main()
