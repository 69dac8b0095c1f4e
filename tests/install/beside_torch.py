"""Runs PyTorch, a layer and a trainer in one process, and prints their results as JSON.

usage: beside_torch.py MODULE_TO_IMPORT_FIRST"""

import hashlib
import importlib
import json
import os
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]


def main():
    importlib.import_module(sys.argv[1])
    import moiety
    import moiety.torch as mt
    import torch

    torch.manual_seed(0)
    layer = mt.MoE(dim=64, hidden=128, experts=8, top_k=2)
    x = torch.randn(8, 256, 64).tanh()  # large enough for PyTorch to start its threads
    x.sum().item()
    torch.ones(1, requires_grad=True).sum().backward()
    threads = len(os.listdir("/proc/self/task"))
    y = layer(x)
    y.backward(x)
    started = len(os.listdir("/proc/self/task")) - threads
    tensors = [y.detach(), *(parameter.grad for parameter in layer.parameters())]
    results = [hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors]

    overrides = [f"data.train={SOURCE / 'README.md'}", "train.steps=2", "output.dir=out"]
    with moiety.Trainer(SOURCE / "examples/demo.yaml", *overrides) as trainer:
        results += [trainer.step()["loss"] for _ in range(2)]

    runtimes = re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text())
    facts = {"package": moiety.__file__, "results": results}
    facts |= {"threads_started_by_the_layer": started, "openmp_runtimes": sorted(set(runtimes))}
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
