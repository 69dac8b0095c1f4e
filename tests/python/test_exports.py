"""Tests that each shared library exports its interface and no other symbol."""

import re
import subprocess

import pytest
from support import BUILD, ROOT

PUBLIC = "include/moiety/moiety.h"


def exported(name):
    if not (BUILD / name).exists():
        pytest.skip(f"{name} was not built")
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", BUILD / name], text=True
    )
    return {line.split()[-1] for line in listing.splitlines()}


def declared(header):
    """Returns the functions that a header declares, even if they are not marked for export."""
    code = re.sub(r"/\*.*?\*/", "", (ROOT / header).read_text(), flags=re.S)
    return set(re.findall(r"\b(moiety_\w+)\(", code))


def test_the_library_exports_the_headers_functions():
    assert exported("libmoiety.so") == declared(PUBLIC)


def test_the_python_library_also_exports_its_private_interface():
    assert exported("libmoiety_python.so") == declared(PUBLIC) | declared("python/native/native.h")


@pytest.mark.parametrize(
    ("module", "header", "macro"),
    [
        ("openmpi", "comm/transport.h", "TRANSPORT_OPENER"),
        ("mpich", "comm/transport.h", "TRANSPORT_OPENER"),
        ("cuda", "compute/gpu.h", "GPU_OPENER"),
        ("nccl", "comm/nccl_loader.h", "NCCL_LIBRARY"),
    ],
)
def test_a_module_exports_only_its_entry_point(module, header, macro):
    (entry,) = re.findall(rf'#define {macro} "(\w+)"', (ROOT / "src" / header).read_text())
    assert exported(f"libmoiety_{module}.so") == {entry}
