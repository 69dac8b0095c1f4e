"""Turns a wheel that links to this machine's libraries into a manylinux wheel that has copies.

usage: repair_wheel.py WHEEL OUTPUT_FOLDER

auditwheel copies the libraries and chooses the oldest tag that their symbols allow. auditwheel,
patchelf and wheel must be on the path."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The GPU modules load these from PyTorch's dependencies or from the system. The MPI modules are
# not linked to any MPI.
NOT_COPIED = ("libcublasLt.so.*", "libnccl.so.*")
HEADER_ONLY_PACKAGES = ("libxxhash-dev", "librandom123-dev")
OPENMP = "libgomp.so.1"


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"{command[0]} failed, so there is no manylinux wheel")


def restore_openmp_name(tree: Path) -> None:
    """Undoes auditwheel's renaming of libgomp. The loader shares a library only by its name, and
    the threads of a second OpenMP runtime would spin on the cores that PyTorch's threads need."""
    for copy in tree.glob("moiety.libs/libgomp-*"):
        run("patchelf", "--replace-needed", copy.name, OPENMP, tree / "moiety/libmoiety_python.so")
        run("patchelf", "--set-soname", OPENMP, copy.rename(copy.with_name(OPENMP)))


def copied_packages(tree: Path) -> list[str]:
    """The system's packages that the copies come from, which auditwheel lists after the wheel."""
    packages = [
        component["name"].partition(":")[0]
        for listing in tree.glob("*.dist-info/sboms/auditwheel.cdx.json")
        for component in json.loads(listing.read_text())["components"][1:]
    ]
    copies = sorted(path.name for path in tree.glob("moiety.libs/*"))
    if len(packages) != len(copies):
        sys.exit(
            f"Some of {', '.join(copies)} come from no package of the system, so their licences "
            "are unknown. Build with the system's libraries, or run `pip wheel .` for a wheel "
            "without copies."
        )
    return packages


def add_licences(folder: Path, package: str) -> None:
    """Copies a Debian package's copyright file, and the full licence texts that it refers to."""
    notice = Path("/usr/share/doc", package, "copyright")
    if not notice.exists():
        sys.exit(
            f"The wheel must include the licence of {package}, but there is no {notice}. Build on "
            "Debian or Ubuntu, or run `pip wheel .` for a wheel without copies."
        )
    folder.mkdir(parents=True)
    shutil.copy(notice, folder)
    for text in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text("utf-8")):
        shutil.copy(text, folder)


def main(wheel: str, output: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        exclusions = (f"--exclude={pattern}" for pattern in NOT_COPIED)
        run("auditwheel", "repair", *exclusions, "--wheel-dir", scratch, wheel)
        run("wheel", "unpack", "--dest", scratch / "unpacked", *scratch.glob("*.whl"))
        (tree,) = (scratch / "unpacked").iterdir()
        (metadata,) = tree.glob("*.dist-info")
        restore_openmp_name(tree)
        for package in {*copied_packages(tree), *HEADER_ONLY_PACKAGES}:
            add_licences(metadata / "licenses" / package, package)
        run("wheel", "pack", "--dest-dir", output, tree)


if __name__ == "__main__":
    main(*sys.argv[1:])
