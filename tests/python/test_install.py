"""Tests this build after it is installed with DESTDIR and then moved to another prefix.

tests/install tests the Debian package and the wheel.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from launch import MPIS, launch, train_on
from support import BUILD, RELEASE, ROOT, results, train


def run(*command, **options):
    return launch(None, *command, **options)


def install(stage, prefix):
    run("cmake", "--install", BUILD, "--prefix", prefix, env={"DESTDIR": str(stage)})


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    install(folder, "/opt/first")
    return (folder / "opt/first").rename(folder / "moved here")


@pytest.fixture
def expected():
    train(None, "output.dir=built", program=RELEASE)
    return results("built")


@pytest.mark.parametrize("mpi", MPIS)
def test_the_command_finds_its_mpi_module_even_through_a_symlink(prefix, expected, mpi):
    link = Path("link").absolute()
    link.symlink_to(prefix / "bin/moiety")
    assert "2 ranks" in train_on(2, mpi=mpi, program=link).stderr
    assert results() == expected


@pytest.mark.skipif(not (BUILD / "libmoiety_cuda.so").exists(), reason="built without CUDA")
def test_the_command_finds_its_cuda_module(prefix):
    options = {"program": prefix / "bin/moiety", "env": {"CUDA_VISIBLE_DEVICES": ""}, "status": 2}
    stderr = train({"train.device": "cuda"}, **options).stderr
    assert "no NVIDIA driver" in stderr or "no GPU is in sight" in stderr


@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -std=c++11 -x c++"])
def test_pkg_config_builds_a_program_that_trains(prefix, expected, compiler):
    (pc_file,) = prefix.rglob("moiety.pc")
    search = {"PKG_CONFIG_PATH": str(pc_file.parent)}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "moiety", env=search).stdout)
    source = prefix / "share/doc/moiety/examples/train.c"
    run(*compiler.split(), "-Wall", "-Wextra", "-pedantic", "-Werror", source, *flags)
    run("./a.out", "run.yaml", env={"LD_LIBRARY_PATH": str(pc_file.parents[1])})
    assert results() == expected
    version = run("pkg-config", "--modversion", "moiety", env=search).stdout.strip()
    assert version in run(RELEASE, "--version").stdout.split()


def test_find_package_builds_a_program_that_trains_on_two_ranks(prefix, expected):
    examples = prefix / "share/doc/moiety/examples"
    run("cmake", "-S", examples, "-B", ".", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", ".", "--target", "train")
    assert "2 rank(s) saved" in launch("mpich", "-n", 2, "./train", "run.yaml").stdout
    assert results() == expected


def test_find_package_accepts_a_later_release_but_not_an_earlier_one(prefix):
    project = "cmake_minimum_required(VERSION 3.18)\nproject(other C)\n"
    search = f"-Dmoiety_DIR={next(prefix.rglob('moietyConfig.cmake')).parent}"
    Path("CMakeLists.txt").write_text(project + "find_package(moiety 0.0 REQUIRED)")
    run("cmake", ".", search)
    Path("CMakeLists.txt").write_text(project + "find_package(moiety 99 REQUIRED)")
    stderr = run("cmake", ".", search, status=1).stderr
    assert 'compatible with requested version "99"' in " ".join(stderr.split())


def test_uninstalling_removes_all_of_moiety_and_nothing_else():
    stage = Path("stage").absolute()
    install(stage, "/usr/local")
    (stage / "usr/local/bin/other").touch()
    run(ROOT / "packaging/uninstall.sh", BUILD, "/usr/local", env={"DESTDIR": str(stage)})
    assert [path.name for path in stage.rglob("*") if not path.is_dir()] == ["other"]
    assert not list(stage.rglob("*moiety*"))


def test_the_python_package_names_every_missing_library():
    shutil.copytree(BUILD / "python/moiety", "moiety", ignore=shutil.ignore_patterns("torch"))
    library = Path("moiety/libmoiety_python.so")
    code = library.read_bytes().replace(b"libyaml-0.so.2", b"libyaml-0.so.9")
    library.write_bytes(code.replace(b"libjson-c.so.5", b"libjson-c.so.9"))
    done = run(sys.executable, "-c", "import moiety", env={"PYTHONPATH": os.getcwd()}, status=1)
    named = done.stderr.partition("apt-get install ")[2]
    assert sorted(named.split()) == ["libjson-c9", "libyaml-0-9"]
