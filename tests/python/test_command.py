"""Tests the command line: options, usage errors, help and the progress display."""

import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from support import SANITIZED, moiety, refused, train, write_run


@pytest.mark.parametrize(
    "command",
    [
        "",
        "train",
        "eval",
        "generate",
        "chat",
        "plan",
        "tokenize",
        "inspect",
        "diff",
        "convert",
        "report",
    ],
)
def test_help_has_examples(command):
    assert re.search(r"examples:\n  moiety \w+", moiety(*command.split(), "--help").stdout)


def test_version():
    assert re.match(r"moiety \d+\.\d+\.\d+\n", moiety("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "usage"),
        ("trian", "train, eval"),
        ("train", "name a run file"),
        ("train absent.yaml", "absent.yaml"),
        ("train run.yaml --steps 5", "unknown option --steps"),
        ("train run.yaml --steps 5", "key=value; did you mean train.steps?"),
        ("train run.yaml --optimizer.lr=1", "key=value; did you mean optimizer.lr?"),
        ("train --learning_rate 1e-4 run.yaml", "key=value; did you mean optimizer.lr?"),
        ("plan run.yaml --train-iters=5", "key=value; did you mean train.steps?"),
        ("train run.yaml --xylophone", "--json, --help\n"),
        ("eval model --learning_rate 1", "--json, --help\n"),
        ("train run.yaml --json --json", "--json is given twice"),
        ("plan run.yaml --ranks 2 --ranks=4", "--ranks is given twice"),
        ("generate model --prompt a --prompt b", "--prompt is given twice"),
        ("generate model --top-p 1 --seed 1 --top-p 1", "--top-p is given twice"),
        ("report run -o a.html --output b.html", "--output is given twice"),
        ("tokenize a --output a.npy -o b.npy", "-o is given twice"),
        ("eval model --dat a", "unknown option --dat; the options are --data,"),
        ("generate model --prompt a --top 3", "unknown option --top;"),
        ("train run.yaml --a", "unknown option --a;"),
        ("report run -output a.html", "unknown option -output;"),
        ("report run -o", "-o needs a value"),
        ("report run --output", "--output needs a value"),
        ("report run -oa.html", "unknown option -oa.html;"),
        ("inspect a -x", "unknown option -x; the options are --base, --json, --help\n"),
        ("inspect a -1", "unknown option -1;"),
        ("inspect a --=b", "unknown option --=b;"),
        ("inspect a --help=b", "unknown option --help=b;"),
        ("generate model --prompt a --seed=", "--seed is ''; use an integer from 0"),
        ("generate model --prompt a --temperature=-0.5", "'-0.5'; use a number from 0"),
        ("generate model --prompt a --top-p nan", "--top-p is 'nan'"),
        ("generate absent --prompt --", "there is no folder absent"),
        ("generate absent --prompt --help", "there is no folder absent"),
        ("train -- --json", "--json"),
        ("inspect -o a", "unknown option -o;"),
        ("inspect -- --json", "there is no folder --json"),
        ("inspect a -- b", "name one folder"),
        ("generate model --prompt a --seed -1", "--seed is '-1'"),
        ("generate model --prompt --json --json --seed x", "--seed is 'x'"),
        ("eval model --data a --data b --seq-len 0", "--seq-len is '0'"),
        ("eval model", "--data"),
        ("generate model --prompt a --data b", "keep one"),
        ("generate model --prompt a --batch 2", "--batch is for the records of --data"),
        ("chat model hello", "unexpected 'hello'"),
        ("eval model --data", "needs a value"),
        ("eval model --data a.txt b.txt", "quote a glob"),
        ("eval model --data a --seq-len 0", "--seq-len"),
        ("generate model", "--prompt"),
        ("generate model --prompt a --temperature hot", "hot"),
        ("generate model --prompt a --json=no", "takes no value"),
        ("inspect", "name one folder"),
        ("inspect absent", "there is no folder absent"),
        ("diff one", "name two"),
        ("convert one", "a new output folder"),
        ("convert one other --dtype int8", "use fp32, bf16 or fp16"),
        ("convert one other --shard-size big", "--shard-size is 'big'"),
    ],
)
def test_bad_usage(arguments, message):
    refused(*arguments.split(), saying=[message])


@pytest.mark.parametrize(
    "arguments",
    [
        "report out --output=~/page.html",
        "convert out $MODELS/new",
        "tokenize --tokenizer bytes run.yaml -o ${DATA}/ids.npy",
    ],
)
def test_an_output_path_with_unexpanded_shell_syntax_is_rejected(arguments):
    train()
    refused(*arguments.split(), saying=["which only a shell expands"])
    assert sorted(os.listdir()) == ["ids.npy", "out", "run.yaml"]


@pytest.mark.parametrize("output", ["-o -b.npy", "-o=-b.npy", "--output -b.npy", "--output=-b.npy"])
def test_values_and_files_may_start_with_a_hyphen(output):
    Path("-a.txt").write_text("abc")
    Path("first.txt").write_text("d")
    arguments = ["first.txt", "--tokenizer=bytes", *output.split(), "--", "-a.txt"]
    moiety("tokenize", *arguments, env={"POSIXLY_CORRECT": "1"})
    assert Path("-b.npy").read_bytes().endswith(b"dabc")


def test_options_may_come_before_between_and_after_the_overrides():
    arguments = ["--json", write_run(), "train.steps=1", "--profile", "--", "output.dir=-out"]
    result = json.loads(moiety("train", *arguments).stdout)
    assert result["checkpoint"] == "-out/step-000001"
    assert result["profile"]


@pytest.mark.parametrize("arguments", ["eval -h", "eval model --data a --help", "help eval"])
def test_every_way_to_ask_for_help(arguments):
    assert moiety(*arguments.split()).stdout.startswith("usage: moiety eval ")


def test_an_unknown_instruction_set_is_rejected():
    refused("train", write_run(), env={"MOIETY_ISA": "mmx"}, saying=["mmx", "portable"])


def test_redirected_progress_is_plain_lines():
    done = train(text=False)
    assert re.search(rb"^step 3/3  loss \d\.\d+  \d+ tokens/s  0:00 left$", done.stderr, re.M)
    assert not re.search(rb"[\r\x1b]", done.stderr)
    assert re.fullmatch(rb"step 3  loss [\d.]+  checkpoint out/step-000003\n", done.stdout)


def test_progress_on_a_terminal_is_a_bar():
    screen, terminal = pty.openpty()
    command = [SANITIZED, "train", write_run()]
    subprocess.run(command, stderr=terminal, env={"TERM": "xterm"}, check=True, timeout=60)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while piece := os.read(screen, 4096):
            shown += piece
    assert re.search(rb"\r\[#+\.+\] step 1/3  loss [\d.]+  \d+ tokens/s  \d+:\d\d left", shown)
