"""Measures how much of their traffic two ranks hide behind their arithmetic, on a slow link."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from arguments import parser_for
from contenders import run_measured, write_run
from slow_link import ADDRESSES, DEVICE, Link, enter_own_namespace, open_link
from workload import Workload

CONTENDERS = {
    "zero1": "moiety, `zero=1`",
    "zero3": "moiety, `zero=3`",
    "ddp": "PyTorch DDP",
    "fsdp2": "PyTorch FSDP2",
}
MODEL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
}
TRAFFIC_SHARE = 0.5  # of the arithmetic's time
WARM_UP_STEPS = 2
TIMEOUT = ["timeout", "300"]

Trainer = Callable[[int], list[float]]  # takes that many steps, and returns the seconds of each


def open_mpi_on(link: Link, folder: Path) -> list[str]:
    """Returns an mpiexec line for one rank on each host, which may use only TCP."""
    agent = folder / "enter"  # It replaces ssh, and gets the other host's address and a command.
    enter = shlex.join([*link.prefix(1), "unshare", "--uts", "sh", "-c"])
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} "hostname other; $*"\n')
    agent.chmod(0o755)
    settings = {"plm_rsh_agent": str(agent), "pml": "ob1", "btl": "self,tcp"}
    settings |= {"btl_tcp_if_include": DEVICE, "oob_tcp_if_include": DEVICE}
    return [
        *("mpiexec.openmpi", "--allow-run-as-root", "--bind-to", "none"),
        *("--host", ",".join(ADDRESSES), "-n", "2"),
        *(word for setting in settings.items() for word in ("--mca", *setting)),
    ]


def train_moiety(link: Link, work: Workload, moiety: Path, zero: int, steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [str(moiety.resolve()), "train", str(write_run(work, folder))]
        overrides = [f"train.steps={steps}", f"parallel={{ep: 1, zero: {zero}, threads: 1}}"]
        run_measured([*TIMEOUT, *open_mpi_on(link, folder), *command, *overrides])
        lines = (folder / "out" / "metrics.jsonl").read_text().splitlines()
    return [work.step_tokens / json.loads(line)["tokens_per_s"] for line in lines]


def train_peer(link: Link, work: Workload, wrapper: str, steps: int) -> list[float]:
    script = str(Path(__file__).with_name("network_peer.py"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = [json.dumps(asdict(work)), wrapper, str(steps), f"{folder}/store"]
        command = [
            *TIMEOUT,
            "env",
            f"GLOO_SOCKET_IFNAME={DEVICE}",
            sys.executable,
            script,
            *arguments,
        ]
        with subprocess.Popen([*link.prefix(1), *command, "1"], stdout=subprocess.DEVNULL) as other:
            try:
                seconds: list[float] = json.loads(run_measured([*command, "0"])[0])
            except BaseException:
                other.terminate()
                raise
    return seconds


@dataclass(frozen=True)
class Run:
    seconds: list[float]
    carried: list[int]  # the bytes in each direction, from the start to the end of the job

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])

    def step_bytes(self, shorter: "Run") -> float:
        """Returns a step's bytes in the busier direction. Starting and saving cancel out."""
        more = max(a - b for a, b in zip(self.carried, shorter.carried, strict=True))
        return more / (len(self.seconds) - len(shorter.seconds))


def run_counted(link: Link, train: Trainer, steps: int) -> Run:
    before = link.counters()
    seconds = train(steps)
    return Run(seconds, [b - a for a, b in zip(before, link.counters(), strict=True)])


@dataclass(frozen=True)
class Round:
    step_bytes: float
    rate: float
    arithmetic: float
    slowed: float

    @property
    def traffic(self) -> float:
        return self.step_bytes / self.rate

    @property
    def hidden(self) -> float:
        return 1 - (self.slowed - self.arithmetic) / self.traffic


def measure(link: Link, name: str, train: Trainer, args: argparse.Namespace) -> list[Round]:
    single, rounds = run_counted(link, train, 1), []
    for _ in range(args.repeats):
        fast = run_counted(link, train, WARM_UP_STEPS + args.steps)
        with link.limited_to(fast.step_bytes(single) / (TRAFFIC_SHARE * fast.step_seconds)):
            slow = run_counted(link, train, WARM_UP_STEPS + args.steps)
            rate = link.measure_rate()
        rounds.append(Round(slow.step_bytes(single), rate, fast.step_seconds, slow.step_seconds))
        print(f"{name}: {rounds[-1].hidden:.0%} hidden in {rounds[-1]}", file=sys.stderr)
    return rounds


def table_row(name: str, rounds: list[Round]) -> str:
    middle = Round(*map(statistics.median, zip(*(asdict(r).values() for r in rounds), strict=True)))
    each = ", ".join(f"{r.hidden:.0%}" for r in rounds)
    return (
        f"| {CONTENDERS[name]} | {middle.step_bytes / 1e6:.0f} | {middle.rate / 1e6:.0f} "
        f"| {middle.arithmetic:.3f} | {middle.traffic:.3f} | {middle.slowed:.3f} "
        f"| {middle.hidden:.0%} | {each} |"
    )


def main() -> None:
    parser = parser_for(__doc__, CONTENDERS, repeats=5)
    parser.add_argument("--steps", type=int, default=6, help="the timed steps of each run")
    parser.add_argument("--micro-batch", type=int, default=4, help="sequences of 256 tokens")
    parser.add_argument("--accumulate", type=int, default=1, help="a rank's micro-batches a step")
    args = parser.parse_args()
    if min(args.repeats, args.steps, args.micro_batch, args.accumulate) < 1:
        parser.error("every count must be at least 1")
    enter_own_namespace()
    work = Workload("network", MODEL, 256, args.micro_batch, 2 * args.accumulate * args.micro_batch)
    rows = []
    with open_link() as link:
        trainers: dict[str, Trainer] = {
            "zero1": partial(train_moiety, link, work, args.build / "moiety", 1),
            "zero3": partial(train_moiety, link, work, args.build / "moiety", 3),
            "ddp": partial(train_peer, link, work, "ddp"),
            "fsdp2": partial(train_peer, link, work, "fsdp2"),
        }
        for name in args.names or CONTENDERS:
            rows.append(table_row(name, measure(link, name, trainers[name], args)))
    print("| | MB a step | link, MB/s | arithmetic, s | traffic, s | step, s | hidden | by round |")
    print("|---|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
