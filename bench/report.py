"""Times `moiety report` on long logs, against a Python loop that only parses their lines."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from arguments import parser_for
from contenders import run_measured

LOGS = [(100_000, 4, 8), (1_000_000, 4, 8), (100_000, 16, 64)]  # steps, layers, experts
PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def write_log(path: Path, steps: int, layers: int, experts: int) -> None:
    draw = np.random.default_rng(0)
    names = ("loss", "balance_loss", "grad_norm", "lr", "tokens_per_s")
    rests = [
        json.dumps(
            {
                **dict(zip(names, draw.random(len(names)).round(10).tolist(), strict=True)),
                **{"tokens": 16384, "targets": 16384, "dropped": 0},
                "expert_load": draw.poisson(32768 / experts, (layers, experts)).tolist(),
            }
        )[1:]
        for _ in range(997)
    ]
    with path.open("w") as log:
        log.writelines(f'{{"step": {s}, {rests[s % len(rests)]}\n' for s in range(1, steps + 1))


def best_seconds(command: list[str], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        run_measured(command)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def main() -> None:
    args = parser_for(__doc__).parse_args()
    print("| steps | layers x experts | log, MB | page, MB | seconds | Python's parsing | ratio |")
    print("|---|---|---|---|---|---|---|")
    for steps, layers, experts in LOGS:
        with tempfile.TemporaryDirectory() as folder:
            log, page = Path(folder, "metrics.jsonl"), Path(folder, "report.html")
            write_log(log, steps, layers, experts)
            report = [str(args.build / "moiety"), "report", folder, "-o", str(page)]
            ours = best_seconds(report, args.repeats)
            theirs = best_seconds([sys.executable, "-c", PARSE, str(log)], args.repeats)
            sizes = f"{log.stat().st_size / 1e6:.0f} | {page.stat().st_size / 1e6:.1f}"
        times = f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}"
        print(f"| {steps:,} | {layers} x {experts} | {sizes} | {times} |", flush=True)


if __name__ == "__main__":
    main()
