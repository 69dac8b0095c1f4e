"""Measures `moiety tokenize` against the tokenizers library, on the sources of Python's packages.

moiety is timed as a whole command, from loading the tokenizer to syncing its output. The library is
timed only in encode_batch_fast, with the texts already in memory.
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from arguments import parser_for
from contenders import Timing, best_of_repeats, run_measured
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

END = "</s>"


def gather_documents(megabytes: float) -> list[str]:
    """Returns distinct files of code and prose, drawn from the installed Python packages."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    kinds = {".py", ".md", ".rst", ".txt"}
    paths = sorted({path for root in roots for path in root.rglob("*") if path.suffix in kinds})
    random.Random(0).shuffle(paths)
    documents: set[str] = set()
    size = 0
    for path in filter(Path.is_file, paths):
        text = path.read_text(errors="replace")
        size += 0 if text in documents else len(text)
        documents.add(text)
        if size >= megabytes * 1e6:
            break
    return sorted(documents, key=lambda text: len(text) % 1009)


def train(bytewise: bool, documents: list[str]) -> Tokenizer:
    """Trains a tokenizer with GPT-2's pipeline, or Mistral's, which splits words only to train."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=not bytewise))
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(add_prefix_space=False) if bytewise else pre_tokenizers.Metaspace()
    )
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=[END, *([] if bytewise else (f"<0x{byte:02X}>" for byte in range(256)))],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if bytewise else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents[::5], trainer)
    if not bytewise:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    saved = json.loads(tokenizer.to_str())
    return Tokenizer.from_str(json.dumps({**saved, "added_tokens": saved["added_tokens"][:1]}))


def time_library(tokenizer: Tokenizer, texts: list[str]) -> Timing:
    batch, tokens, seconds = 4096, 0, 0.0
    for start in range(0, len(texts), batch):
        began = time.perf_counter()
        encodings = tokenizer.encode_batch_fast(texts[start : start + batch])
        seconds += time.perf_counter() - began
        tokens += sum(map(len, encodings))
    return Timing(tokens / seconds, 0)


def time_command(command: list[str]) -> Timing:
    began = time.perf_counter()
    output, peak_mb = run_measured(command)
    return Timing(json.loads(output)["tokens"] / (time.perf_counter() - began), peak_mb)


def compare(args: argparse.Namespace, folder: Path, kind: str, documents: list[str]) -> None:
    tokenizer = train(kind == "byte-level", documents)
    tokenizer.save(str(folder / "tokenizer.json"))
    # The library uses one thread per text, so it gets the file in pieces; ids at the seams differ.
    whole = "".join(documents)
    pieces = [whole[start : start + 1000] for start in range(0, len(whole), 1000)]
    for name, texts in {"corpus.txt": pieces, "corpus.jsonl": documents}.items():
        command = [str(args.build / "moiety"), "tokenize", f"--tokenizer={folder}", "--json"]
        command += [str(folder / name), f"--output={folder}/ids.npy", f"--threads={args.threads}"]
        contenders: dict[str, Callable[[], Timing]] = {
            "moiety": partial(time_command, command),
            "tokenizers": partial(time_library, tokenizer, texts),
        }
        best = best_of_repeats(f"{kind} {name}", contenders, args.repeats)
        ours, theirs = best["moiety"].tokens_per_s, best["tokenizers"].tokens_per_s
        print(f"| {kind} | {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |")
    end = tokenizer.token_to_id(END)
    want = np.concatenate([[*e.ids, end] for e in tokenizer.encode_batch_fast(documents)])
    if not np.array_equal(np.load(folder / "ids.npy"), want):
        raise SystemExit(f"{kind}: the ids differ from the library's")


def main() -> None:
    parser = parser_for(__doc__, threads=len(os.sched_getaffinity(0)))
    parser.add_argument("--megabytes", type=float, default=20)
    args = parser.parse_args()
    os.environ.update(RAYON_NUM_THREADS=str(args.threads), TOKENIZERS_PARALLELISM="true")
    documents = gather_documents(args.megabytes)
    print("| tokenizer | file | moiety, tokens/s | tokenizers, tokens/s | ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "corpus.txt").write_text("".join(documents))
        lines = (json.dumps({"text": text}) + "\n" for text in documents)
        (folder / "corpus.jsonl").write_text("".join(lines))
        for kind in ("byte-level", "SentencePiece-style"):
            compare(args, folder, kind, documents)


if __name__ == "__main__":
    main()
