"""Times torch.distributed.checkpoint on one rank. checkpoints.py starts it on every rank.

checkpoint_peer.py save|load FOLDER SHAPES.json RANK RANKS

It prints the seconds, and in MB the resident memory before, its peak, and this rank's shards."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    action, folder, shapes = sys.argv[1:4]
    rank, ranks = map(int, sys.argv[4:])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}.{action}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    state = {
        name: empty(shape, device_mesh=mesh, placements=[Shard(0)])
        for name, shape in json.loads(Path(shapes).read_text()).items()
    }
    shards = [tensor.to_local() for tensor in state.values()]
    for shard in shards if action == "save" else []:
        shard.uniform_()

    Path("/proc/self/clear_refs").write_text("5")
    dist.barrier()
    before, started = megabytes("VmRSS:"), time.perf_counter()
    if action == "save":
        save(state, checkpoint_id=folder)
    else:
        load(state, checkpoint_id=folder)
    dist.barrier()
    seconds = time.perf_counter() - started
    print(seconds, before, megabytes("VmHWM:"), sum(shard.nbytes for shard in shards) / 1e6)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
