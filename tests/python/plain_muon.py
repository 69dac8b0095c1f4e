"""The reference for `optimizer.name: muon`: Muon and AdamW in float64, on transformers' tensors."""

import re

import torch

PROJECTION = re.compile(r"\.layers\..*(_proj|_proj_[a-z_]+)(\.weight)?$")


def newton_schulz(matrix):
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


def update_of(direction):
    """`direction` is one projection, whose rows may be spread over several dimensions."""
    matrix = direction.flatten(0, -2)
    return (0.2 * max(matrix.shape) ** 0.5 * newton_schulz(matrix)).view(direction.shape)


def projections(name, tensor, config):
    """Returns a view of each projection in one of a model's tensors."""
    if name.endswith("experts.down_proj"):
        return list(tensor)
    if name.endswith("experts.gate_up_proj") and config.model_type == "gpt_oss":
        return [expert[:, first::2] for expert in tensor for first in (0, 1)]
    if name.endswith("experts.gate_up_proj"):
        return [half for expert in tensor for half in expert.chunk(2)]
    if not re.search("in_proj_(qkv|ba)", name):
        return [tensor]
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    group = config.linear_num_value_heads // heads
    value = group * config.linear_value_head_dim
    if "in_proj_qkv." in name:
        return tensor.split([heads * key, heads * key, heads * value])
    sizes = [key, key, value, value] if "qkvz" in name else [group, group]
    return tensor.unflatten(0, (heads, -1)).split(sizes, 1)


class PlainMuon(torch.optim.AdamW):
    """Muon for the projections of a model's layers, and AdamW for its other parameters."""

    def __init__(self, model, lr, momentum=0.95, weight_decay=0.1):
        named = dict(model.named_parameters())
        self.config, self.momentum, self.weight_decay = model.config, momentum, weight_decay
        self.matrices = {n: p for n, p in named.items() if PROJECTION.search(n) and "bias" not in n}
        self.buffers = {name: torch.zeros_like(p) for name, p in self.matrices.items()}
        groups = [
            {"params": [p], "weight_decay": weight_decay * (p.ndim > 1 and "bias" not in name)}
            for name, p in named.items()
            if name not in self.matrices
        ]
        super().__init__(groups, lr, betas=(0.9, 0.95))

    @torch.no_grad()
    def step(self):
        super().step()
        lr = self.param_groups[0]["lr"]
        for name, p in self.matrices.items():
            direction = p.grad.lerp(
                self.buffers[name].lerp_(p.grad, 1 - self.momentum), self.momentum
            )
            for each in projections(name, direction, self.config):
                each.copy_(update_of(each))
            p.mul_(1 - lr * self.weight_decay).sub_(lr * direction)
