"""Times LoRA steps of a real MoE beside PEFT, and of models of two larger MoEs' shapes."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from arguments import parser_for
from contenders import Timing, best_of_repeats, run_measured
from huggingface_hub import snapshot_download
from machine import describe_machine
from random_gpt_oss import LAYERS, write_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQ_LEN, MICRO_BATCHES, RANK, STEPS = 512, 2, 16, 3
GPT_OSS_BAR_MB = 16 * 1024
OURS = {
    "moiety": [],
    "moiety, bf16": ["train.precision=bf16", "parallel.pack_weights=never"],
    "moiety, bf16, packed once": ["train.precision=bf16", "parallel.pack_weights=always"],
    "moiety, nf4 and recomputation": ["model.quantize=nf4", "parallel.recompute=true"],
}
PEERS = [["float32"], ["bfloat16"], ["bfloat16", "checkpointing"]]
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def write_run(folder: Path, text: Path, threads: int) -> Path:
    run = {
        "model": {"from": MODEL},
        "lora": {"rank": RANK},
        "data": {"train": str(text), "seq_len": SEQ_LEN, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": MICRO_BATCHES, "micro_batch": 1},
        "optimizer": {"lr": 1e-4, "schedule": "constant"},
        "parallel": {"threads": threads},
        "output": {"dir": str(folder / "out")},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    return folder / "run.yaml"


def plan_and_train(
    moiety: Path, text: Path, threads: int, overrides: list[str]
) -> tuple[Timing, dict[str, Any]]:
    """Returns the run's timing, and what `plan` estimated for its layout."""
    with tempfile.TemporaryDirectory() as name:
        run = [str(write_run(Path(name), text, threads)), *overrides]
        plan = subprocess.run([moiety, "plan", *run, "--json"], capture_output=True, check=True)
        _, peak_mb = run_measured([str(moiety), "train", *run])
        lines = Path(name, "out", "metrics.jsonl").read_text().splitlines()
    rate = statistics.median(json.loads(line)["tokens_per_s"] for line in lines[1:])
    own = {"zero": 1, "recompute": "parallel.recompute=true" in overrides}
    layouts = json.loads(plan.stdout)["layouts"]
    return Timing(rate, peak_mb), next(each for each in layouts if own.items() <= each.items())


def time_peer(text: Path, threads: int, options: list[str]) -> Timing:
    script = str(Path(__file__).with_name("lora_peer.py"))
    output, peak_mb = run_measured([sys.executable, script, str(text), str(threads), *options])
    return Timing(SEQ_LEN * MICRO_BATCHES / statistics.median(json.loads(output)[1:]), peak_mb)


def compare_with_peft(moiety: Path, text: Path, threads: int, repeats: int) -> None:
    def time_ours(overrides: list[str]) -> Timing:
        return plan_and_train(moiety, text, threads, overrides)[0]

    peers = {f"PEFT, {', '.join(each)}": partial(time_peer, text, threads, each) for each in PEERS}
    ours = {name: partial(time_ours, overrides) for name, overrides in OURS.items()}
    contenders: dict[str, Callable[[], Timing]] = {**ours, **peers}
    best = best_of_repeats("granite", contenders, repeats)
    peers_best = max(best[name].tokens_per_s for name in peers)
    print("| trainer | tokens/s | over PEFT's best | peak MiB |\n|---|---|---|---|")
    for name, timing in best.items():
        rate = timing.tokens_per_s
        print(f"| {name} | {rate:.0f} | {rate / peers_best:.2f} | {timing.peak_mb:,.0f} |")


def train_30b(moiety: Path, text: Path, threads: int) -> None:
    overrides = ["model.from=null", f"model.config={json.dumps(QWEN3_30B_A3B)}"]
    overrides += ["model.quantize=nf4", "lora={rank: 8, expert_rank: 1}", "train.global_batch=1"]
    overrides += ["parallel.recompute=true", f"data.tokenizer={MODEL}"]
    timing, planned = plan_and_train(moiety, text, threads, overrides)
    print_against_plan("30B model", timing, planned)


def train_gpt_oss(moiety: Path, text: Path, threads: int, layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), layers)
        overrides = [f"model.from={folder}", "data.tokenizer=bytes", "lora.rank=8"]
        overrides += ["train.global_batch=1", "parallel.recompute=true"]
        timing, planned = plan_and_train(moiety, text, threads, overrides)
    print_against_plan(f"gpt-oss-20b's shape, {layers} layers", timing, planned)
    verdict = "under" if timing.peak_mb < GPT_OSS_BAR_MB else "NOT under"
    print(f"\nThe peak is {verdict} the bar of {GPT_OSS_BAR_MB:,} MiB.")


def print_against_plan(title: str, timing: Timing, planned: dict[str, Any]) -> None:
    print(f"\n| {title} | measured | planned |\n|---|---|---|")
    print(f"| tokens/s | {timing.tokens_per_s:.1f} | {SEQ_LEN / planned['step_seconds']:.1f} |")
    print(f"| peak MiB | {timing.peak_mb:,.0f} | {planned['memory'] / 2**20:,.0f} |")


def main() -> None:
    parser = parser_for(__doc__, ["granite", "30b", "gpt-oss"], threads=2, repeats=1)
    real_text = Path("/usr/share/common-licenses/GPL-3")
    parser.add_argument("--text", type=Path, default=real_text, help="routing follows the text")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the gpt-oss model")
    args = parser.parse_args()
    if args.names != ["gpt-oss"]:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    moiety = args.build / "moiety"
    print(f"{describe_machine(moiety, args.threads)}\n")
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        text = Path(file.name)
        text.write_text(args.text.read_text()[:100_000])
        if "granite" in args.names or not args.names:
            compare_with_peft(moiety, text, args.threads, args.repeats)
        if "30b" in args.names:
            train_30b(moiety, text, args.threads)
        if "gpt-oss" in args.names:
            train_gpt_oss(moiety, text, args.threads, args.layers)


if __name__ == "__main__":
    main()
