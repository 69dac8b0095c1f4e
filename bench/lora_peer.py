"""Times LoRA steps of transformers with PEFT, and prints the seconds of each step.

usage: lora_peer.py TEXT THREADS DTYPE [checkpointing]
"""

import json
import sys
import time
from pathlib import Path

import torch
from lora import MICRO_BATCHES, MODEL, RANK, SEQ_LEN, STEPS
from peer import keep_freed_memory
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    text, threads, dtype, *checkpointing = sys.argv[1:]
    torch.set_num_threads(int(threads))
    if not checkpointing:
        keep_freed_memory()
    base = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=getattr(torch, dtype), experts_implementation="grouped_mm", use_cache=False
    )
    if checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=[f"{name}_proj" for name in "qkvo"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(base, config).train()
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(factors, lr=1e-4, fused=True)
    ids = AutoTokenizer.from_pretrained(MODEL)(Path(text).read_text()).input_ids
    steps = torch.tensor(ids[: STEPS * MICRO_BATCHES * SEQ_LEN]).view(STEPS, -1, 1, SEQ_LEN)

    seconds = []
    for micro_batches in steps:
        start = time.perf_counter()
        for batch in micro_batches:
            (model(input_ids=batch, labels=batch).loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
