"""Describes the machine, and measures its peak FLOP/s or memory bandwidth."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path


def measure_limit(program: Path, threads: int) -> float:
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    return float(subprocess.check_output([program], env=environment))


def describe_machine(moiety: Path, threads: int) -> str:
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    processor = names[0].split(":")[1].strip() if names else platform.machine()
    fastest = subprocess.check_output([moiety, "--version"], text=True).split(":")[1].split()[0]
    return (
        f"{processor}, {threads} threads, {os.environ.get('MOIETY_ISA') or fastest}; "
        f"torch {version('torch')}, transformers {version('transformers')}"
    )
