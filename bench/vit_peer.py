"""Times training steps of ViT-B under PyTorch, and prints each one's seconds.

usage: vit_peer.py plain|stack THREADS
"""

import json
import sys
import time
from typing import cast

import moiety.torch as mt
import torch
from peer import keep_freed_memory
from torch import Tensor, nn
from torch.nn import functional
from vit_model import BATCH, CLASSES, CONFIG, DROPOUT, HEADS, LAYERS, PATCH, SIDE, STEPS, WIDTH


class PlainBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def turned(t: Tensor) -> Tensor:
            a, b = t.chunk(2, -1)
            return t * cos + torch.cat([-b, a], -1) * sin

        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        seen = functional.scaled_dot_product_attention(turned(q), turned(k), v)
        x = x + functional.dropout(
            self.out(seen.transpose(1, 2).flatten(2)), DROPOUT, self.training
        )
        return cast(Tensor, x + self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class PlainViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tokens, half = 1 + (SIDE // PATCH) ** 2, WIDTH // HEADS // 2
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.zeros(WIDTH))
        self.positions = nn.Parameter(torch.zeros(tokens, WIDTH))
        self.layers = nn.ModuleList(PlainBlock() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
        angles = (torch.arange(tokens)[:, None] * 1e4 ** (-torch.arange(half) / half)).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1) + self.positions
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return cast(Tensor, self.head(self.norm(x[:, 0])))


def plain_copy(stack: nn.Module) -> nn.Module:
    """It has to give the same logits."""
    renamed = {
        "attention.": "",
        "mlp.": "",
        "positions.class": "class",
        "positions.weight": "positions",
    }
    state = {}
    for name, value in stack.state_dict().items():
        name = name.removeprefix("layers.0.") if "patches" in name or "positions" in name else name
        for ours, theirs in renamed.items():
            name = name.replace(ours, theirs)
        state[name] = value
    plain, image = PlainViT(), torch.rand(1, 3, SIDE, SIDE)
    plain.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(plain.eval()(image), stack.eval()(image), atol=1e-4, rtol=1e-4)
    return plain


def time_steps(kind: str) -> list[float]:
    torch.manual_seed(0)
    model: nn.Module = mt.Stack.from_config(CONFIG)
    model = (plain_copy(model) if kind == "plain" else model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    seconds = []
    for _ in range(STEPS):
        images, labels = torch.rand(BATCH, 3, SIDE, SIDE), torch.randint(CLASSES, (BATCH,))
        started = time.perf_counter()
        functional.cross_entropy(model(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(int(sys.argv[2]))
    print(json.dumps(time_steps(sys.argv[1])))
