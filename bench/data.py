"""Times preparing conversations against TRL, ten times as many of them, and a start over 10 GB.

moiety is timed as a whole command: it reads the JSON Lines file, finds the assistant's tokens, and
trains and saves one step of a tiny model. TRL is timed only in the constructor of SFTTrainer, on a
dataset that is already loaded.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from arguments import parser_for
from contenders import Timing, best_of_repeats, run_measured
from tokenize_speed import END, gather_documents, train

MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32_064,
}
LENGTH = 1024
# A child's peak memory starts at its parent's, so a small process stands between them.
PRINT_PEAK = (
    "import os, sys; child = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]); "
    "_, status, usage = os.wait4(child, 0); print(usage.ru_maxrss / 1024); sys.exit(bool(status))"
)


def write_tokenizer(folder: Path, documents: list[str]) -> None:
    """Trains a tokenizer, and gives it Qwen3's chat template from TRL's package."""
    from transformers import PreTrainedTokenizerFast

    trl = find_spec("trl")
    assert trl is not None
    template = Path(str(trl.origin)).parent / "chat_templates" / "qwen3.jinja"
    inner = train(True, documents)
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<|im_end|>",
        pad_token=END,
        chat_template=template.read_text(),
    ).save_pretrained(folder)


def write_conversations(path: Path, text: str, count: int) -> None:
    """Each has one to three exchanges, and about 2 kB of text."""
    draw = random.Random(0)

    def message(role: str, longest: int) -> dict[str, str]:
        start = draw.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + draw.randint(20, longest)]}

    with path.open("w") as file:
        for _ in range(count):
            messages = [message("system", 200)] if draw.random() < 0.3 else []
            for _ in range(draw.randint(1, 3)):
                messages += [message("user", 500), message("assistant", 1400)]
            file.write(json.dumps({"messages": messages}) + "\n")


def run_moiety(
    args: argparse.Namespace, folder: Path, data: Path, steps: int
) -> tuple[float, float]:
    """Returns the seconds and the peak MiB. One step starts a new run, and more steps resume it."""
    if steps == 1:
        shutil.rmtree(folder / "out", ignore_errors=True)
    run = {
        "model": {"config": MODEL},
        "data": {"train": str(data), "tokenizer": str(folder / "words"), "seq_len": LENGTH},
        "train": {"steps": steps, "global_batch": 1},
        "optimizer": {"lr": 1e-4},
        "parallel": {"threads": args.threads},
        "output": {"dir": str(folder / "out")},
    }
    (folder / "run.yaml").write_text(json.dumps(run))
    began = time.perf_counter()
    command = [str(args.build / "moiety"), "train", str(folder / "run.yaml")]
    output, _ = run_measured([sys.executable, "-S", "-c", PRINT_PEAK, *command])
    return time.perf_counter() - began, float(output.split()[-1])


def prepare_in_trl(folder: Path, data: Path, processes: int) -> float:
    """Returns the seconds. With its default settings, TRL does not locate the assistant's turns."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory(dir=folder) as cache:
        dataset = datasets.load_dataset("json", data_files=str(data), cache_dir=cache)["train"]
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL))
        tokenizer = AutoTokenizer.from_pretrained(folder / "words")
        config = SFTConfig(
            cache,
            use_cpu=True,
            max_length=LENGTH,
            dataset_num_proc=processes if processes > 1 else None,
        )
        began = time.perf_counter()
        SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        return time.perf_counter() - began


def compare_with_trl(args: argparse.Namespace, folder: Path, text: str) -> None:
    data = folder / "chats.jsonl"
    write_conversations(data, text, args.conversations)

    def ours() -> Timing:
        seconds, peak_mb = run_moiety(args, folder, data, 1)
        return Timing(args.conversations / seconds, peak_mb)

    def theirs(processes: int) -> Timing:
        output, peak_mb = run_measured(
            [sys.executable, __file__, "--trl", str(folder), str(data), str(processes)]
        )
        return Timing(args.conversations / float(output.split()[-1]), peak_mb)

    contenders: dict[str, Callable[[], Timing]] = {"moiety": ours}
    contenders |= {f"TRL, {n} process(es)": partial(theirs, n) for n in sorted({1, args.threads})}
    best = best_of_repeats("conversations", contenders, args.repeats)
    print(f"| {args.conversations:,} conversations | per second | moiety's speedup | peak MiB |")
    print("|---|---|---|---|")
    for name, timing in best.items():
        speedup = best["moiety"].tokens_per_s / timing.tokens_per_s
        print(f"| {name} | {timing.tokens_per_s:,.0f} | {speedup:.1f} | {timing.peak_mb:,.0f} |")


def evict(*paths: Path) -> None:
    """Removes files from the page cache, as after a move to another machine."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_start_and_resume(args: argparse.Namespace, folder: Path, name: str, data: Path) -> None:
    start, start_peak = min(run_moiety(args, folder, data, 1) for _ in range(args.repeats))
    evict(data, *(folder / "out/tokens").iterdir())
    resume, resume_peak = run_moiety(args, folder, data, 2)
    cells = f"{start:.1f} | {start_peak:.0f} | {resume:.2f} | {resume_peak:.0f}"
    print(f"| {name} | {data.stat().st_size / 1e9:.1f} | {cells} |", flush=True)
    data.unlink()


def measure_growth(args: argparse.Namespace, folder: Path, text: str) -> None:
    print("\n| corpus | GB | first start, s | peak MiB | resume, s | peak MiB |")
    print("|---|---|---|---|---|---|")
    for count in (args.conversations, 10 * args.conversations):
        write_conversations(folder / "chats.jsonl", text, count)
        print_start_and_resume(args, folder, f"{count:,} conversations", folder / "chats.jsonl")
    block = np.random.default_rng(0).integers(32_000, size=50_000_000, dtype=np.uint16)
    for blocks in (args.gigabytes, 10 * args.gigabytes):
        with (folder / "ids.npy").open("wb") as file:
            header = {"descr": "<u2", "fortran_order": False, "shape": (blocks * len(block),)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(blocks):
                block.tofile(file)
        print_start_and_resume(args, folder, "token ids", folder / "ids.npy")


def main() -> None:
    if sys.argv[1:2] == ["--trl"]:
        print(prepare_in_trl(Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])))
        return
    parts = {"trl": compare_with_trl, "growth": measure_growth}
    parser = parser_for(__doc__, parts, threads=2, repeats=1)
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=int, default=10)
    args = parser.parse_args()
    documents = gather_documents(20)
    with tempfile.TemporaryDirectory() as name:
        write_tokenizer(Path(name, "words"), documents)
        for part in args.names or parts:
            parts[part](args, Path(name), "".join(documents))


if __name__ == "__main__":
    main()
