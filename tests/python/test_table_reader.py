"""The Python child process reads CSV, TSV, Parquet and Arrow files as JSON Lines."""

import csv
import datetime
import decimal
import io
import json
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from child_program import Child, ChildError
from sweeps import sweep

KNOWN = ["text", "prompt", "completion", "messages", "tools", "input_ids", "labels"]
CHAT = [
    {"role": "user", "content": 'It\'s "é",\n[1 2] ...'},
    {"role": "assistant", "content": "\\"},
]


def job(kind, part=0, parts=1, columns=None):
    options = {"part": part, "parts": parts, "columns": columns or {}, "known": KNOWN}
    return {"job": "table", "format": kind, **options}


def read(kind, text="", file="/dev/null", chunk=7, prelude="", **options):
    """The lines as JSON values with None for a blank line, and the other frames' numbers."""
    lines, info, at = [], {"progress": [], "before": None}, 0
    with Child(job(kind, **options), file, prelude) as child:
        assert child.receive() == ("K", b"")
        while (frame := child.receive())[0] != "D":
            if frame[0] == "N":
                child.send("T", text[at : at + chunk].encode())
                at += chunk
            elif frame[0] == "F":
                assert not lines
                (info["before"],) = struct.unpack("<Q", frame[1])
            else:
                assert frame[1].endswith(b"\n")
                info["progress"] += struct.unpack("<I", frame[1][:4])
                lines += frame[1][4:].split(b"\n")[:-1]
    return [json.loads(line) if line else None for line in lines], info


def rows(*arguments, **options):
    return [row for row in read(*arguments, **options)[0] if row is not None]


def pairs(*cells):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in cells]


def test_rows_stand_on_the_lines_where_they_start():
    text = '\n, Prompt ,id,answer\n0,"a\n""b""\r\0",7,c,,\n\n,,,\n1,d\u2028,8,'
    assert read("csv", text, columns={"completion": "Answer"})[0] == [
        None,
        None,
        {"Prompt": 'a\n"b"\r\0', "id": None, "answer": "c"},
        *[None] * 3,
        {"Prompt": "d\u2028", "answer": ""},
    ]


TSV = "prompt\tcompletion\n"
READABLE = {
    "semicolons": (
        "csv",
        "prompt;completion;a,b,c,d\n1,2;3;\n",
        [{**pairs(("1,2", "3"))[0], "a,b,c,d": None}],
    ),
    "declared": ("csv", "sep=:\nprompt:completion\n1,2:3\n", pairs(("1,2", "3"))),
    "tabs in a csv": ("csv", TSV + "1,2\t3\n", pairs(("1,2", "3"))),
    "one column": ("csv", 'text\na, b\n"c\n""d"""\n', [{"text": "a, b"}, {"text": 'c\n"d"'}]),
    "unused labels": ("csv", "text,labels\na,[x y]\n", [{"text": "a", "labels": "[x y]"}]),
    "old mac": ("csv", 'prompt,completion\ra,"b\rc"\r', pairs(("a", "b\nc"))),
    "converted": ("csv", 'prompt,completion\r\na,"b\r\nc\rd"\r\n', pairs(("a", "b\nc\rd"))),
    "carriage returns": (
        "csv",
        'prompt,completion\r\n"a\n","b\r\n"\r\nc\rd,e\r\n',
        pairs(("a\n", "b\r\n"), ("c\rd", "e")),
    ),
    "no rows": ("csv", "text\n", []),
    "empty": ("csv", "", []),
    "quoted tsv": (
        "tsv",
        TSV + '"a, b"\tc\n"d\te\nf"\t"g ""h"""\n',
        pairs(("a, b", "c"), ("d\te\nf", 'g "h"')),
    ),
    "quoted header": ("tsv", '"prompt"\t"completion"\n"a"\t"b"\n', pairs(("a", "b"))),
    "quotation": ("tsv", TSV + '"a, b"\tc\n"d" e\tf\n', pairs(('"a, b"', "c"), ('"d" e', "f"))),
    "whole cell": ("tsv", TSV + '"a"\tb\n', pairs(('"a"', "b"))),
    "lone quote": ("tsv", TSV + '"a\tb\nc\td\n', pairs(('"a', "b"), ("c", "d"))),
    "inches": (
        "tsv",
        TSV + '5" x\ty\n"a\tb\nc"\td\n',
        pairs(('5" x', "y"), ('"a', "b"), ('c"', "d")),
    ),
}


@sweep("name", READABLE, quick=["semicolons", "carriage returns", "quoted tsv", "quotation"])
def test_dialects(name):
    kind, text, expected = READABLE[name]
    assert rows(kind, text) == expected


UNREADABLE = {
    "more": (
        "csv",
        'text,x\n"a\nb",\nc,d,e\n',
        "line 4: the row has 3 cells, but the header has 2",
    ),
    "fewer": ("csv", "prompt,completion\na\n", "line 2: the row has 1 cell, but"),
    "unclosed": ("csv", 'text\na\n"b\nc\n', "line 3: a quote is not closed"),
    "merged": ("csv", 'text\n"a\n"b" c\n', "line 2: a quote is not closed"),
    "duplicate": ("csv", "text,x,x, text\n", 'line 1: two columns are named "text"'),
    "ambiguous": ("tsv", TSV + '"a\tb\nc"\td\n', "line 2: cannot tell whether the quotes"),
    "elided": ("csv", "input_ids\n[1 2 ... 9]\n", 'line 2: the cell of "input_ids" has lost'),
    "code": ("csv", "messages\n[open('x')]\n", 'line 2: the cell of "messages" is neither JSON'),
}


@sweep("name", UNREADABLE, quick=["more", "unclosed", "ambiguous", "elided"])
def test_errors_name_the_line(name):
    kind, text, message = UNREADABLE[name]
    with pytest.raises(ChildError, match="^" + message):
        rows(kind, text)


def test_structured_cells_are_decoded_and_others_stay_text():
    file = io.StringIO()
    huge = "x" * 300_000
    csv.writer(file, lineterminator="\n").writerows(
        [
            ["messages", "prompt", "text", "input_ids"],
            [json.dumps(CHAT), repr(CHAT), "[1]", "[  1 -100\n 3]"],
            [repr(CHAT), '[{"a": 1}]', huge, ""],
        ]
    )
    assert rows("csv", file.getvalue(), chunk=1 << 16) == [
        {"messages": CHAT, "prompt": CHAT, "text": "[1]", "input_ids": [1, -100, 3]},
        {"messages": CHAT, "prompt": '[{"a": 1}]', "text": huge, "input_ids": None},
    ]


CALLS = [
    {
        "role": "assistant",
        "tool_calls": [{"name": "f", "arguments": {"a": [1.5, 2.0], "s": ["x", "y"]}}],
    },
    {"role": "assistant", "tool_calls": [{"name": "g", "arguments": {"b": True}}]},
]
RECORDS = [{"messages": CHAT, "input_ids": [1, 2]}, {"messages": CALLS, "input_ids": [3]}]


@pytest.mark.slow
def test_files_that_datasets_and_pandas_write():
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_csv("datasets.csv")
    dataset.to_parquet("datasets.parquet")
    dataset.save_to_disk("saved")
    pa.Table.from_pylist(RECORDS).to_pandas().to_csv("pandas.csv")
    assert rows("csv", Path("datasets.csv").read_text()) == RECORDS
    assert rows("csv", Path("pandas.csv").read_text()) == RECORDS
    assert rows("parquet", file="datasets.parquet") == RECORDS
    assert rows("arrow", file=next(Path("saved").glob("*.arrow"))) == RECORDS


def write(table, form, rows_per_batch=None):
    """Returns the job's format. The file is named "table"."""
    if form == "parquet":
        pq.write_table(table, "table", row_group_size=rows_per_batch)
        return form
    new = pa.ipc.new_stream if form == "stream" else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression="lz4" if form == "feather" else None)
    with new("table", table.schema, options=options) as writer:
        writer.write_table(table, rows_per_batch)
    return "arrow"


FORMS = ["parquet", "stream", "file", "feather"]


@sweep("form", FORMS, quick=["parquet", "stream"])
def test_parts_are_contiguous_shares(form):
    texts = [f"{number:0300}" for number in range(5000)]
    kind = write(pa.table({"image": [b"\xff"] * 5000, "text": texts}), form, 1500)
    for part, (first, end) in enumerate([(0, 2500), (2500, 5000)]):
        lines, info = read(kind, file="table", part=part, parts=2)
        assert lines[0] == {"image": None, "text": texts[first]}
        assert lines[1:] == [{"text": text} for text in texts[first + 1 : end]]
        assert info["before"] == (first or None)
        assert 0 < info["progress"][0] < info["progress"][1] < info["progress"][-1] == 1_000_000


@sweep("form", FORMS, quick=[])
def test_empty_parts_and_unknown_columns(form):
    kind = write(pa.table({"a": [1], "b": [2]}), form)
    assert rows(kind, file="table", part=0, parts=2) == []
    assert rows(kind, file="table", part=1, parts=2) == [{"a": None, "b": None}]


@sweep("form", FORMS, quick=["parquet"])
def test_types(form):
    columns = {
        "binary": (pa.array(["é".encode(), None]), ["é", None]),
        "dictionary": (pa.array(["a", "a"]).dictionary_encode(), ["a", "a"]),
        "large": (pa.array(["a", "b"], pa.large_string()), ["a", "b"]),
        "map": (pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())), [{"k": 1}, {}]),
        "json": (pa.array(['{"a": null}', "[1]"], pa.json_()), [{"a": None}, [1]]),
        "floats": (pa.array([[1.5, float("nan")], None]), [[1.5, None], None]),
        "date": (pa.array([datetime.date(2024, 5, 17), None]), ["2024-05-17", None]),
        "time": (
            pa.array([10**9 + 1, 0], pa.timestamp("ns")),
            ["1970-01-01T00:00:01", "1970-01-01"],
        ),
        "decimal": (pa.array([decimal.Decimal("1.5"), decimal.Decimal(2)]), [1.5, 2]),
        "structs": (pa.array([CHAT, CALLS]), [CHAT, CALLS]),
    }
    kind = write(pa.table({name: array for name, (array, _) in columns.items()}), form)
    got = rows(kind, file="table", columns={name: name for name in columns})
    assert {name: [row[name] for row in got] for name in columns} == {
        name: expected for name, (_, expected) in columns.items()
    }


@sweep("form", FORMS, quick=[])
def test_damage_is_an_error(form):
    kind = write(pa.table({"text": [b"a", b"\xff"]}), form)
    with pytest.raises(ChildError, match=r'^row 2: "text" holds bytes that are not UTF-8'):
        rows(kind, file="table")
    Path("table").write_bytes(Path("table").read_bytes()[:-20])
    with pytest.raises(ChildError, match=r"^pyarrow cannot read the file as"):
        rows(kind, file="table")


@sweep("form", ["parquet", "stream", "file"], quick=[])
def test_memory_does_not_grow_with_a_row_group(form):
    def peak(count):
        kind = write(pa.table({"text": [f"{n:01000}" for n in range(count)]}), form, count)
        with Child(job(kind), "table") as child:
            while (frame := child.receive())[0] != "R" or struct.unpack("<I", frame[1][:4])[
                0
            ] < 800_000:
                pass
            return child.peak_memory()

    assert peak(200_000) < peak(20_000) + (30 << 20)


def test_a_missing_pyarrow_is_named_and_csv_needs_none():
    prelude = "import sys; sys.modules['pyarrow'] = None"
    with Child(job("parquet"), prelude=prelude) as child:
        assert child.receive() == ("M", b"pyarrow")
    assert rows("csv", "text\na\n", prelude=prelude) == [{"text": "a"}]


@pytest.mark.slow
def test_a_pyarrow_that_unpickles_is_refused():
    prelude = "import pyarrow; pyarrow.__version__ = '14.0.0'"
    with (
        Child(job("parquet"), prelude=prelude) as child,
        pytest.raises(ChildError, match="too old"),
    ):
        child.receive()
