"""The benchmark's workloads: a Mixtral's sizes and a batch."""

import json
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, int]
    seq_len: int
    micro_batch: int
    global_batch: int

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len

    @property
    def active_weights(self) -> int:
        """The number of weights in the matrices that one token is multiplied by."""
        c = self.config
        width = c["hidden_size"]
        key_width = width // c["num_attention_heads"] * c["num_key_value_heads"]
        projections = 2 * width * (width + key_width)
        router = width * c["num_local_experts"]
        experts = 3 * width * c["intermediate_size"] * c["num_experts_per_tok"]
        return c["num_hidden_layers"] * (projections + router + experts) + width * c["vocab_size"]

    @property
    def flops_per_token(self) -> int:
        """Counts only the forward and backward matmuls, and only the causal half of attention."""
        attention = self.config["num_hidden_layers"] * self.config["hidden_size"] * self.seq_len
        return 3 * 2 * (self.active_weights + attention)

    @property
    def timed_steps(self) -> int:
        """At least three steps, and more if steps are short, since short steps are noisier."""
        return max(3, round(3e11 / (self.flops_per_token * self.step_tokens)))

    def with_sizes(self, **sizes: int) -> "Workload":
        return replace(self, config=self.config | sizes)


def load_workloads(file: str = "workloads.json") -> dict[str, Workload]:
    table = json.loads(Path(__file__).with_name(file).read_text())
    workloads = {}
    for name, config in table.items():
        batch = {key: config.pop(key) for key in ("seq_len", "micro_batch", "global_batch")}
        workloads[name] = Workload(name, config, **batch)
    return workloads
