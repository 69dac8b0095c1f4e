"""The wheel, built from the source as pip does, in an environment that has nothing else."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from launch import launch
from support import RELEASE, ROOT, results, train


def run(*command, status=0, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    return wheel, python


def test_it_is_typed_and_tied_to_no_python_torch_or_mpi(installed):
    wheel, _ = installed
    assert "-py3-none-linux" in wheel.name
    zipfile.ZipFile(wheel).extractall()
    assert Path("moiety/py.typed").exists()
    assert {path.name.partition("-")[0] for path in Path().iterdir()} == {"moiety"}
    libraries = list(Path().rglob("*.so"))
    assert libraries
    for library in libraries:
        needed = [line for line in run("objdump", "-p", library).splitlines() if "NEEDED" in line]
        assert needed
        assert not any(word in str(needed) for word in ("mpi", "torch", "c10", "python"))


def test_its_command_needs_no_torch_and_says_what_does(installed):
    _, python = installed
    train(None, "output.dir=built", program=RELEASE)
    run(python.with_name("moiety"), "train", "run.yaml")
    assert results() == results("built")
    assert "pip install torch" in run(python, "-c", "import moiety.torch", status=1)
    assert "pip install torch" in run(python, "-m", "moiety", "import", "a", "b", status=2)


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_its_command_finds_the_machines_mpi(installed, mpi):
    train(None, "output.dir=built", program=RELEASE)
    command = installed[1].with_name("moiety")
    done = launch(mpi, "-n", 2, command, "train", "run.yaml", env={"PYTHONPATH": ""})
    assert "2 ranks" in done.stderr
    assert results() == results("built")
