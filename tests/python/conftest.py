"""Sets up the environment for all tests, and runs each test in an empty folder."""

import importlib
import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
pytest.register_assert_rewrite("compare", "gpu", "launch", "reference", "support", "torch_ranks")

# The tests, and the processes that they start, import the Python package from the build folder.
HERE = Path(__file__).resolve().parent
PACKAGE = HERE.parents[1] / os.environ.get("MOIETY_BUILD", "build") / "python"
sys.path.insert(0, str(PACKAGE))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(PACKAGE), str(HERE), os.environ.get("PYTHONPATH")])
)
os.environ["MOIETY_PYTHON"] = sys.executable
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

# Tests share the cores, so PyTorch's threads must not spin here. OpenMP reads the variable as it
# loads, and the commands that tests start are left with the default.
os.environ["OMP_WAIT_POLICY"] = "passive"
importlib.import_module("torch")
del os.environ["OMP_WAIT_POLICY"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
