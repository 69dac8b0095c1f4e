"""Runs the tests and the benchmark that need a real GPU, from the archive of `make gpu-kit`.

It needs no network and no compiler: only a Python with torch, transformers and pytest.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT = 240

Command = Sequence[str | Path]


def use_kit(kit: Path) -> None:
    """Puts the kit on the search paths. NVIDIA's libraries come from PyTorch, or the system."""
    wheels = importlib.util.find_spec("nvidia")
    places = wheels.submodule_search_locations if wheels else None
    nvidia = [lib for place in places or () for lib in sorted(Path(place).glob("*/lib"))]
    for name, folders in {
        "PATH": [kit / "bin"],
        "LD_LIBRARY_PATH": [kit / "lib", *nvidia],
        "PYTHONPATH": [kit / "python"],
    }.items():
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
    os.environ.update(MOIETY_BUILD=str(kit), MOIETY_GPU_CHECK="1", PYTHONUNBUFFERED="1")


def passes(command: Command) -> bool:
    """Runs a command. The time-out sends SIGINT, so that pytest still reports its results."""
    limited = ["timeout", "--signal=INT", "--kill-after=10", str(TIMEOUT), *command]
    with subprocess.Popen(
        limited,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if not line.startswith("ok "):
                print(line, end="", flush=True)
    if process.returncode:
        print(f"status {process.returncode} from {' '.join(map(str, command))}", flush=True)
    return process.returncode == 0


def all_pass(commands: Sequence[Command]) -> bool:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(passes, commands)))


def operations(kit: Path) -> bool:
    return all_pass([[kit / "test_gpu_operations", kind] for kind in ("fp32", "bf16", "nccl")])


def tests(_: Path) -> bool:
    """Ranks that wait in NCCL keep the GPU busy, so few of those tests run at once."""
    files = [f"tests/python/test_gpu_{name}.py" for name in ("training", "torch")]
    pytest = ["env", "OMP_NUM_THREADS=2", sys.executable, "-m", "pytest", *files]
    pytest += ["-q", "--tb=short", "-p", "no:cacheprovider"]
    cores = len(os.sched_getaffinity(0)) if importlib.util.find_spec("xdist") else 1
    verdicts = [
        passes([*pytest, "-k", chosen, *(["-n", str(min(most, cores))] if cores > 1 else [])])
        for chosen, most in (("not NCCL", 8), ("NCCL", 3))
    ]
    return all(verdicts)


def sanitizer(kit: Path) -> bool:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"
    )
    if not program:
        print("compute-sanitizer was not found; put CUDA's bin folder on PATH")
        return False
    ours = ["--kernel-name", "kns=on_gpu"]
    tools = {"memcheck": [], "racecheck": ours, "synccheck": ours}
    return all_pass(
        [
            [
                program,
                "--tool",
                tool,
                *more,
                "--error-exitcode=1",
                kit / "test_gpu_operations",
                kind,
            ]
            for tool, more in tools.items()
            for kind in ("fp32", "bf16")
        ]
    )


def benchmark(_: Path) -> bool:
    return passes([sys.executable, "bench/gpu.py"])


PARTS: dict[str, Callable[[Path], bool]] = {
    part.__name__: part for part in (operations, tests, sanitizer, benchmark)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()}; there are {', '.join(PARTS)}")
    for package in ("torch", "transformers", "pytest"):
        if not importlib.util.find_spec(package):
            parser.error(f"{sys.executable} has no {package}; install it, or name another PYTHON")

    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch)
        subprocess.run(["tar", "-C", kit, "-xzf", args.archive], check=True)
        use_kit(kit)
        if not passes([kit / "test_gpu_operations", "fp32", "shift_indices"]):
            sys.exit("the check needs a GPU that works")
        for name in args.parts or PARTS:
            print(f"\n==== {name}", flush=True)
            started = time.monotonic()
            verdicts[name] = PARTS[name](kit), time.monotonic() - started
    print()
    for name, (passed, seconds) in verdicts.items():
        print(f"{name:12}{'passed' if passed else 'FAILED':8}{seconds:4.0f} s")
    sys.exit(not all(passed for passed, _ in verdicts.values()))


if __name__ == "__main__":
    main()
