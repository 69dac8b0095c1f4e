"""Each package, installed where nothing else is, trains with the bits of the build."""

import json
import re
import shutil
import subprocess
import tarfile
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.timeout(3600)

RUN = "demo.yaml data.train=README.md train.steps=3 train.micro_batch=2 output.dir=out"
CHAT_RUN = (
    "demo.yaml data.train=a.jsonl data.chat_template=a.jinja model.config.eos_token_id=0 "
    "train.steps=30 train.global_batch=1 optimizer.warmup=0"
)
WEIGHTS = "out/latest/model.safetensors"
TWO_RANKS = {
    "openmpi-bin": "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca pml ob1 "
    "--mca btl self,vader --mca oob_tcp_if_include lo -n 2",
    "mpich": "UCX_TLS=self,sm mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 2",
}


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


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


def write_conversation(root):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    (root.home / "a.jinja").write_text(template + "{{ 'assistant:' * add_generation_prompt }}")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (root.home / "a.jsonl").write_text(json.dumps({"messages": messages}))


@contextmanager
def only_python(root):
    """Takes away the libraries that Debian has for apt and grep, and Python does not need."""
    pattern = re.compile(r"lib(gomp|json-c|yaml|pcre2|utf8proc|zstd|xxhash|mpi)")
    found = [path for path in root.folder.glob("usr/lib/*/*.so*") if pattern.match(path.name)]
    hidden = {path: path.rename(path.with_name(f"hidden-{path.name}")) for path in found}
    yield
    for path, renamed in hidden.items():
        renamed.rename(path)


def test_the_deb(root, trains):
    root.install("./*.deb")
    assert not re.search("mpi|cublas|nccl", root("dpkg-query --show"))
    trains("moiety train")
    root("cmp demo.yaml /usr/share/doc/moiety/examples/demo.yaml")
    root("test -s /usr/share/doc/moiety/docs/install.md")

    recommended = root("dpkg-query --show --showformat='${Recommends}' moiety")
    assert recommended == f"python3-jinja2, {' | '.join(TWO_RANKS)}"
    root.install(" ".join(["python3-jinja2", *TWO_RANKS, "gcc libc6-dev pkg-config"]))
    write_conversation(root)
    assert "assistant:⟦Hello" in root(f"moiety preview {CHAT_RUN}")
    root("cc /usr/share/doc/moiety/examples/train.c $(pkg-config --cflags --libs moiety)")
    for launcher in TWO_RANKS.values():
        assert "2 ranks" in trains(f"{launcher} moiety train")
        assert "2 rank(s)" in trains(f"{launcher} ./a.out")

    root("apt-get remove --yes moiety")
    assert not root("find /usr -name '*moiety*'")


def test_the_wheel(root, trains, build):
    root.install("python3-venv")
    root("python3 -m venv env; env/bin/pip install ./*.whl")
    with only_python(root):
        trains("env/bin/python -m moiety train")
        write_conversation(root)
        output(build / "moiety", "train", *CHAT_RUN.split(), "output.dir=expected", cwd=root.home)
        root(f"env/bin/moiety train {CHAT_RUN} output.dir=chat")
        root("cmp chat/latest/model.safetensors expected/latest/model.safetensors")
        assert "Hello" in root("env/bin/moiety generate chat --prompt 'user:Hi;assistant:'")

        assert "pip install torch" in root("env/bin/python -c 'import moiety.torch'", fails=True)
        assert "pip install torch" in root("env/bin/moiety import a b", fails=True)
        for variable, library in (("OMPI_COMM_WORLD_SIZE", "libmpi"), ("PMI_SIZE", "libmpich")):
            printed = root(f"{variable}=2 env/bin/moiety train {RUN}", fails=True)
            assert re.search(rf"{library}\.so\.\d+ cannot be loaded; install", printed)
        if (build / "libmoiety_cuda.so").exists():
            printed = root(f"env/bin/moiety train {CHAT_RUN} train.device=cuda", fails=True)
            assert "libcublasLt" in printed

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
