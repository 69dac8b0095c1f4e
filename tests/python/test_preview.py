"""Tests what `moiety preview` prints, and that it leaves a run's folder and weights alone."""

import os
import pty
import subprocess
from pathlib import Path

import reference
from support import SANITIZED, SANITIZERS, moiety, preview, write_records, write_run

RECORDS = [
    {"prompt": "Grüß \x1b[31m\x9b", "completion": "dich\nnow"},
    {"prompt": "a", "completion": "b"},
]
SETTINGS = {"data.train": "qa.jsonl", "data.seq_len": 64, "data.shuffle": False}


def test_trained_text_is_bracketed_and_control_characters_are_escaped():
    write_records("qa.jsonl", RECORDS)
    done = moiety("preview", write_run(SETTINGS), "--count", 2)
    assert done.stdout == (
        "--- sequence 1: 22 tokens, 8 trained ---\nGrüß \\x1b[31m\\u009b⟦dich\nnow⟧\n\n"
        "--- sequence 2: 2 tokens, 1 trained ---\na⟦b⟧\n"
    )
    assert "the run comes to" in done.stderr
    assert not Path("out").exists()


def test_trained_text_is_green_on_a_terminal():
    write_records("qa.jsonl", RECORDS)
    terminal, other_end = pty.openpty()
    command = [SANITIZED, "preview", write_run(SETTINGS), "--count", "1"]
    environment = {**os.environ, **SANITIZERS, "NO_COLOR": ""}
    subprocess.run(command, stdout=other_end, env=environment, check=True, timeout=60)
    shown = os.read(terminal, 4096).decode()
    os.close(terminal)
    os.close(other_end)
    assert "\x1b[32mdich↵\r\nnow\x1b[0m" in shown
    assert shown.count("\x1b") == 2


def test_it_needs_no_weights_and_shows_ids_that_have_no_tokenizer():
    reference.save_model()
    Path("start/model.safetensors").write_text("not weights")
    write_records("ids.jsonl", [{"input_ids": [7, 258, 9], "labels": [-100, -100, 9]}])
    (shown,) = preview({"model.config": None, "model.from": "start", "data.train": "ids.jsonl"})
    assert shown["spans"] == [{"text": "7 258 ", "trained": False}, {"text": "9", "trained": True}]
