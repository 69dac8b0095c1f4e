"""Tests scripts/include_order.py on trees that break the include order."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("source", "header", "complaint"),
    [
        ("src/train/a.c", '"base/b.h"', None),
        ("src/base/a.c", '"train/b.h"', "src/train comes after src/base"),
        ("src/base/a.h", "<train/b.h>", "src/train comes after src/base"),
        ("src/compute/cuda/a.cu", '"../../train/b.h"', "src/train comes after src/compute"),
        ("src/layers/a.c", '"compute/cpu/b.h"', "private to src/compute"),
        ("cli/a.c", '"base/b.h"', "only the public interface"),
        ("src/new/a.c", '"base/b.h"', "add its folder"),
    ],
)
def test_includes(source, header, complaint):
    copied = ["docs/architecture.md", "scripts/include_order.py"]
    for name in [*copied, source, "src/base/b.h", "src/train/b.h", "src/compute/cpu/b.h"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for name in copied:
        shutil.copy(ROOT / name, name)
    Path(source).write_text(f"#include <stdio.h>\n#include {header}\n")
    done = subprocess.run([sys.executable, copied[1]], capture_output=True, text=True)
    assert done.returncode == bool(complaint)
    assert not complaint or (done.stderr.startswith(f"{source}:2:") and complaint in done.stderr)
