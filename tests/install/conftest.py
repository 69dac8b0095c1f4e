"""Minimal Debian roots, each with the packages of `make deb dist` in its /root."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
ENTER = SOURCE / "tests/install/root.sh"


@pytest.fixture(scope="session")
def source():
    return SOURCE


@pytest.fixture(scope="session")
def build():
    return SOURCE / os.environ.get("MOIETY_BUILD", "build")


@pytest.fixture(scope="session")
def packages():
    """The newest of each kind."""
    folder = SOURCE / os.environ.get("MOIETY_DIST", "dist")
    patterns = {"deb": "*.deb", "wheel": "*.whl", "sdist": "*.tar.gz"}
    return {kind: max(folder.glob(p), key=os.path.getmtime) for kind, p in patterns.items()}


class Root:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "root"

    def __call__(self, script, fails=False):
        """What a line of shell prints there."""
        command = [ENTER, self.folder, "DEBIAN_FRONTEND=noninteractive", "sh", "-ec", script]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, names):
        self(f"apt-get install --yes --no-install-recommends {names}")


@pytest.fixture(scope="session")
def pristine(tmp_path_factory, packages):
    root = Root(tmp_path_factory.mktemp("pristine") / "debian")
    root("apt-get update")
    for path in (*packages.values(), SOURCE / "examples/demo.yaml", SOURCE / "README.md"):
        shutil.copy(path, root.home)
    yield root
    shutil.rmtree(root.folder)


@pytest.fixture
def root(pristine, tmp_path):
    subprocess.run(["cp", "--archive", pristine.folder, tmp_path / "debian"], check=True)
    yield Root(tmp_path / "debian")
    shutil.rmtree(tmp_path / "debian")
