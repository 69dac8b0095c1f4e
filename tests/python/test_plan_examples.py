"""Tests `plan`'s answers for the large models in examples/, which docs/parallel.md quotes."""

import json
import re
import shlex
from functools import cache

from support import RELEASE, ROOT, moiety

SECTION = (ROOT / "docs/parallel.md").read_text().split("### Two large jobs")[1].split("\n#")[0]
DEEPSEEK, QWEN = re.findall(r"^moiety (plan .*)", SECTION, re.M)


@cache
def answer(command, *overrides):
    done = moiety(*shlex.split(command), *overrides, "--json", program=RELEASE, cwd=ROOT)
    return json.loads(done.stdout)


def same_layout(layouts, wanted):
    keys = ("ep", "pp", "zero", "recompute")
    (found,) = (row for row in layouts if all(row[key] == wanted[key] for key in keys))
    return found


ROWS = {
    "Memory under the worst routing, GB": lambda r: (
        f"{(r['memory'] + r['worst_routing']) / 1e9:.0f}"
    ),
    "Sent by a rank in a step, GB": lambda r: f"{r['sent'] / 1e9:,.0f}",
    "Sent over the network by a node in a step, GB": lambda r: f"{r['network'] / 1e9:,.0f}",
    "Waiting for communication": lambda r: f"{r['waiting']:.0%}",
    "Pipeline bubble": lambda r: f"{r['bubble']:.0%}",
    "A step, s": lambda r: f"{r['step_seconds']:.1f}",
}


def test_the_docs_give_the_answers_of_their_commands():
    columns = []
    for command in (DEEPSEEK, QWEN):
        best = answer(command)["recommended"]
        columns += [best, same_layout(answer(command, "train.exact=false")["layouts"], best)]
        layout = f"dp={best['dp']} ep={best['ep']} pp={best['pp']} zero={best['zero']}"
        assert f"`{layout}{' recompute' * best['recompute']}`" in SECTION
    table = "\n".join(
        f"| {name} | {' | '.join(map(cell, columns))} |" for name, cell in ROWS.items()
    )
    assert table in SECTION, f"docs/parallel.md should have:\n{table}"


def test_the_worst_routing_of_qwen3_on_8192_tokens_needs_under_12_gb():
    extra = [row["worst_routing"] for row in answer(QWEN)["layouts"] if row["ep"] == 8]
    assert 0 < min(extra) <= max(extra) < 12e9
