"""Each package, installed where nothing else is, trains with the bits of the build."""

import os
import re
import shutil
import subprocess
import tarfile
import zipfile

import pytest

pytestmark = pytest.mark.timeout(3600)

RUN = "demo.yaml data.train=README.md train.steps=3 train.micro_batch=2 output.dir=out"
WEIGHTS = "out/latest/model.safetensors"
TWO_RANKS = {
    "openmpi-bin": "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca pml ob1 "
    "--mca btl self,vader --mca oob_tcp_if_include lo -n 2",
    "mpich": "UCX_TLS=self,sm mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 2",
}


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def build(source):
    return source / os.environ.get("MOIETY_BUILD", "build")


@pytest.fixture
def trains(root, build, tmp_path):
    for name in ("demo.yaml", "README.md"):
        shutil.copy(root.home / name, tmp_path)
    output(build / "moiety", "train", *RUN.split(), cwd=tmp_path)

    def check(command):
        printed = root(f"rm -rf out; {command} {RUN}")
        assert (root.home / WEIGHTS).read_bytes() == (tmp_path / WEIGHTS).read_bytes()
        return printed

    return check


def suggested_packages(printed):
    return re.search(r"apt-get install (.+)", printed)[1]


def assert_reads_a_conversation(root, command):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    (root.home / "a.jinja").write_text(template + "{{ 'assistant:' * add_generation_prompt }}")
    (root.home / "a.jsonl").write_text('{"instruction": "Hi", "output": "Hello"}')
    overrides = "data.train=a.jsonl data.chat_template=a.jinja"
    assert "assistant:⟦Hello" in root(f"{command} preview demo.yaml {overrides}")


def test_the_deb(root, trains):
    root.install("./*.deb")
    assert not re.search("mpi|cublas|nccl", root("dpkg-query --show"))
    trains("moiety train")
    root("cmp demo.yaml /usr/share/doc/moiety/examples/demo.yaml")
    root("test -s /usr/share/doc/moiety/docs/install.md")

    recommended = root("dpkg-query --show --showformat='${Recommends}' moiety")
    assert recommended == f"python3-jinja2, {' | '.join(TWO_RANKS)}"
    root.install(" ".join(["python3-jinja2", *TWO_RANKS, "gcc libc6-dev pkg-config"]))
    assert_reads_a_conversation(root, "moiety")
    root("cc /usr/share/doc/moiety/examples/train.c $(pkg-config --cflags --libs moiety)")
    for launcher in TWO_RANKS.values():
        assert "2 ranks" in trains(f"{launcher} moiety train")
        assert "2 rank(s)" in trains(f"{launcher} ./a.out")

    root("apt-get remove --yes moiety")
    assert not root("find /usr -name '*moiety*'")


def test_the_wheel(root, trains):
    root.install("python3-venv")
    root("python3 -m venv env; env/bin/pip install ./*.whl")
    root.install(suggested_packages(root("env/bin/moiety --version", fails=True)))
    trains("env/bin/moiety train")
    assert_reads_a_conversation(root, "env/bin/moiety")
    assert "pip install torch" in root("env/bin/python -c 'import moiety.torch'", fails=True)
    assert "pip install torch" in root("env/bin/moiety import a b", fails=True)

    root.install(" ".join(TWO_RANKS))
    for launcher in TWO_RANKS.values():
        assert "2 ranks" in trains(f"{launcher} env/bin/moiety train")


def test_the_sdist_and_the_repository(root, trains, source, packages):
    output("git", "clone", "--quiet", "--bare", "--no-hardlinks", source, root.home / "moiety.git")
    root.install("python3-venv git")
    root("python3 -m venv env")
    origins = [packages["sdist"].name, "git+file:///root/moiety.git"]

    without_compiler = root(f"env/bin/pip install {origins[0]}", fails=True)
    assert "without a C compiler" in without_compiler
    root.install("gcc libc6-dev pkg-config")
    without_headers = root(f"env/bin/pip install {origins[1]}", fails=True)
    assert "without the headers" in without_headers
    assert suggested_packages(without_headers) == suggested_packages(without_compiler)

    root.install(suggested_packages(without_headers))
    for origin in origins:
        root(f"env/bin/pip install {origin}")
        trains("env/bin/moiety train")
        root("env/bin/pip uninstall --yes moiety")
        assert not root("find env -name '*moiety*'")


def test_the_sdist_has_the_repositorys_files_and_no_others(source, packages):
    with tarfile.open(packages["sdist"]) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed == {"PKG-INFO", *output("git", "ls-files", cwd=source).splitlines()}


def test_the_wheel_has_the_package_and_is_tied_to_no_python_torch_or_mpi(
    source, build, packages, tmp_path
):
    assert "-py3-none-linux" in packages["wheel"].name
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        wheel.extractall(tmp_path)
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    libraries = {f"moiety/{path.name}" for path in build.glob("libmoiety_*.so")}
    assert packed == {
        *libraries,
        *output("git", "ls-files", "moiety", cwd=source / "python").split(),
    }
    for library in libraries:
        needed = re.findall(r"NEEDED +(\S+)", output("objdump", "-p", tmp_path / library))
        assert needed
        assert not re.search("mpi|torch|c10|python", " ".join(needed))
