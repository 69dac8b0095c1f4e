"""What the wheel holds, and that it works in one process with PyTorch."""

import json
import os
import re
import subprocess
import sys

import pytest

COPIED = {"libgomp", "libjson-c", "libpcre2-8", "libutf8proc", "libyaml-0", "libzstd"}
HEADER_ONLY = {"librandom123", "libxxhash"}


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def site(packages, tmp_path_factory):
    """A folder into which only the wheel is installed."""
    folder = tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--no-compile", "--target", folder]
    output(sys.executable, "-m", "pip", "install", *options, packages["wheel"])
    return folder


def test_it_has_the_package_and_is_tied_to_no_python_torch_or_mpi(source, build, packages, site):
    assert "-py3-none-manylinux_2_" in packages["wheel"].name
    packed = {str(path.relative_to(site)) for path in site.glob("moiety/**/*.*")}
    libraries = {f"moiety/{path.name}" for path in build.glob("libmoiety_*.so")}
    assert {name for name in packed if "__pycache__" not in name} == {
        *libraries,
        *output("git", "ls-files", "moiety", cwd=source / "python").split(),
    }
    for library in libraries:
        needed = re.findall(r"NEEDED +(\S+)", output("objdump", "-p", site / library))
        assert needed
        assert not re.search("mpi|torch|c10|python", " ".join(needed))


def test_it_has_a_licence_for_each_copy_and_no_copy_of_mpi_or_cuda(site):
    copies = [re.sub(r"(-\w{8})?\.so.*", "", path.name) for path in site.glob("moiety.libs/*")]
    assert sorted(copies) == sorted(COPIED)
    (licences,) = site.glob("*.dist-info/licenses")
    for library in COPIED | HEADER_ONLY:
        (notice,) = licences.glob(f"{library}*/copyright")
        assert "Copyright" in notice.read_text()
    assert "GNU GENERAL PUBLIC LICENSE" in (licences / "libgomp1/GPL-3").read_text()


@pytest.fixture(scope="module")
def beside_torch(source, tmp_path_factory):
    def run(package, first):
        folder = tmp_path_factory.mktemp("run")
        script = source / "tests/install/beside_torch.py"
        variables = {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "3"}
        variables |= {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(folder / "bindings")}
        printed = output(sys.executable, script, first, cwd=folder, env=os.environ | variables)
        bindings = "".join(path.read_text() for path in folder.glob("bindings.*"))
        return json.loads(printed), set(re.findall(r"file (\S+) \S+ to (\S+) ", bindings))

    return run


@pytest.fixture(scope="module")
def expected(beside_torch, build):
    return beside_torch(build / "python", "torch")[0]


@pytest.mark.parametrize("first", ["torch", "moiety"])
def test_it_shares_a_process_with_torch(beside_torch, site, expected, first):
    got, bindings = beside_torch(site, first)
    assert got["package"].startswith(str(site))
    assert got["results"] == expected["results"]
    assert got["threads_started_by_the_layer"] == 0
    (runtime,) = got["openmp_runtimes"]
    assert "/torch" in runtime

    def is_ours(path):
        return path.startswith(str(site))

    assert not [user for user, provider in bindings if is_ours(provider) and not is_ours(user)]
    providers = {provider for user, provider in bindings if is_ours(user) and not is_ours(provider)}
    assert any("libgomp" in path for path in providers)
    allowed = re.compile(r"/(lib(c|m|z|dl|pthread|gomp[-\w]*)\.so|ld-linux|python)[^/]*$")
    assert [path for path in providers if not allowed.search(path)] == []
