"""One of two ranks that train a transformers model over gloo. Prints the seconds of each step.

usage: network_peer.py WORKLOAD_JSON ddp|fsdp2 STEPS STORE_FILE RANK
"""

import json
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from peer import keep_freed_memory
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM
from workload import Workload


def distributed_model(workload: Workload, wrapper: str) -> torch.nn.Module:
    """Both wrappers communicate layer by layer. DDP's default bucket would hold most of the model,
    and so leave little to overlap."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        workload.model_type, **workload.config, experts_implementation="eager", use_cache=False
    )
    model = AutoModelForCausalLM.from_config(config).train()
    layers = model.model.layers
    if wrapper == "ddp":
        layer_mb = sum(p.nbytes for p in layers[0].parameters()) >> 20
        return DistributedDataParallel(model, bucket_cap_mb=layer_mb, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    sharded: torch.nn.Module = model
    return sharded


def time_steps(workload: Workload, wrapper: str, steps: int) -> list[float]:
    model = distributed_model(workload, wrapper)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    torch.manual_seed(dist.get_rank())
    shape = workload.global_batch // 2, workload.seq_len
    accumulating = model.no_sync if isinstance(model, DistributedDataParallel) else nullcontext
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        batches = torch.split(
            torch.randint(workload.config["vocab_size"], shape), workload.micro_batch
        )
        for ids in batches:
            with nullcontext() if ids is batches[-1] else accumulating():
                (model(input_ids=ids, labels=ids).loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds


if __name__ == "__main__":
    fields, wrapper, steps, store, rank = sys.argv[1:]
    keep_freed_memory()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    print(json.dumps(time_steps(Workload(**json.loads(fields)), wrapper, int(steps))))
    dist.destroy_process_group()
