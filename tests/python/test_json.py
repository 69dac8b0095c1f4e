"""Tests that moiety reads the JSON that Python writes, and that Python reads what moiety writes."""

import json
import math
import resource
import shutil
from pathlib import Path

import pytest
from support import ODD_MODEL, RELEASE, ROOT, checkpoints, moiety, refused, train, write_run
from test_format import edit_trainer_json

FROM_FILE = {"model.config": "config.json"}
EXTRA_KEYS = {
    "integers": [0, -1, 2**63 - 1, -(2**63)],
    "floats": [0.1, 1.0, -0.0, 1e-5, 1 / 3, 5e-324, 1.7976931348623157e308],
    # json-c 0.16 mistakes U+1D800 and U+2DFFF for surrogates when they are escaped.
    "strings": ["", 'é😀\U0001d800\U0002dfff"\\/\n\x01\x7f', "[ a ] { b }", "NaN, // #", "\\u0000"],
    "containers": [[], {}, [[], {"": None}], {"a:b": True, "b": {"a:b": False}}],
}


def strictly_parsed(path):
    """Parses a file like a reader that follows the JSON standard, which has no NaN."""
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("escaped", [False, True])
def test_unknown_config_keys_are_saved_with_their_values(escaped):
    Path("config.json").write_text(json.dumps({**ODD_MODEL, **EXTRA_KEYS}, ensure_ascii=escaped))
    train({**FROM_FILE, "train.steps": 0})
    saved = strictly_parsed("out/latest/config.json")
    assert {key: repr(saved[key]) for key in EXTRA_KEYS} == {
        key: repr(value) for key, value in EXTRA_KEYS.items()
    }


def test_huge_and_non_finite_numbers_survive_saving_and_resuming():
    huge = [10**30, 2**63, -(2**63) - 1]
    config = {**ODD_MODEL, "huge": huge, "nan": math.nan, "limits": [-math.inf, math.inf]}
    Path("config.json").write_text(json.dumps(config))
    train(FROM_FILE, "train.stop_at=1")
    assert "resuming" in train(FROM_FILE).stderr
    saved = strictly_parsed("out/latest/config.json")
    assert saved["huge"] == [float(number) for number in huge]
    assert saved["nan"] == {"__float__": "NaN"}
    assert saved["limits"] == [{"__float__": "-Infinity"}, {"__float__": "Infinity"}]


def test_nan_is_refused_where_a_number_is_needed():
    Path("config.json").write_text(json.dumps({**ODD_MODEL, "rms_norm_eps": math.nan}))
    refused("train", write_run(FROM_FILE), saying=["rms_norm_eps", "NaN"])


@pytest.mark.parametrize(
    ("line", "column", "saying"),
    [
        ('"a": 1.}', 7, "digit after its decimal point"),
        ('"a": 1,}', 7, "trailing comma"),
        ('"a": [1, ]}', 8, "trailing comma"),
        ('"a": 1 // one\n}', 8, "comments"),
        ("'a': 1}", 1, "double quotes"),
        ("\u201ca\u201d: 1}", 1, "not curly"),
        ('"a":\xa01}', 5, "no-break space"),
        ('"a": 1} ```', 9, "Markdown"),
        ('"é": 1 "b": 2}', 8, "','"),
        ('"a": "b\n}', 8, "closing quote"),
        ('"a": 1', 7, "end of data"),
        ('"a": 1} {}', 9, "unexpected character"),
        (r'"a": "\ud83d"}', 7, "lone surrogate"),
        (r'"a": "\u0000"}', 7, r"\u0000"),
        ('"a": {"b": 1}, "first": 1}', 16, "twice"),
        (r'"a": {"b": 1, "\u0062": 2}}', 15, "twice"),
        # The text that json-c parses has other lengths here, which must not shift the column.
        (r'"a": [100000000000000000000, "\ud836\udc00", ?]}', 46, "unexpected character"),
    ],
)
def test_a_syntax_error_names_its_line_and_column(line, column, saying):
    Path("config.json").write_text('{\n"first": 0,\n' + line)
    where = f"config.json:3: not valid JSON at column {column}:"
    refused("train", write_run(FROM_FILE), saying=[where, saying])


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (128 << 20, 128 << 20))


def test_a_trainer_json_that_memory_cannot_hold_is_damaged_only_if_its_checksum_is_wrong():
    """The text takes 1 MB, and its parsed form would take 200 MB."""
    shutil.copytree(ROOT / "tests/formats/1", ".", dirs_exist_ok=True, symlinks=True)
    path, before = Path("out/step-000002/trainer.json"), checkpoints()
    edit_trainer_json(path.parent, padding=[{}] * 250_000)
    command = ["train", "run.yaml", "parallel.threads=1"]
    limited = {"program": RELEASE, "preexec_fn": limit_memory, "env": {"OMP_NUM_THREADS": "1"}}
    done = refused(*command, saying=[f"{path} is too big for memory"], **limited)
    assert "damaged" not in done.stderr
    assert checkpoints() == before
    shutil.copytree("out", "intact", symlinks=True)
    done = moiety(*command, "output.dir=intact", program=RELEASE)
    assert "resuming from intact/step-000002" in done.stderr

    path.write_text(path.read_text() + " ")
    done = moiety(*command, **limited)
    assert "does not match its own checksum" in done.stderr
    assert "resuming from out/step-000001" in done.stderr
