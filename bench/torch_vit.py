"""ViT-B/16 with RoPE and dropout after attention, as a moiety config and as a PyTorch module."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYERS, WIDTH, HEADS, DROPOUT = 12, 768, 12, 0.1
SIDE, PATCH, CLASSES = 224, 16, 1000

CONFIG = {
    "model_type": "moiety_stack",
    "image_size": SIDE,
    "num_channels": 3,
    "patch_size": PATCH,
    "num_labels": CLASSES,
    "stack": {
        "num_layers": LAYERS,
        "dim_model": WIDTH,
        "residual_norm_style": "pre",
        "position_encoding_config": {
            "name": "learnable",
            "seq_len": (SIDE // PATCH) ** 2,
            "add_class_token": True,
        },
        "multi_head_config": {
            "num_heads": HEADS,
            "residual_dropout": DROPOUT,
            "use_rotary_embeddings": True,
            "attention": {"name": "scaled_dot_product"},
        },
        "feedforward_config": {"name": "MLP", "activation": "gelu", "hidden_layer_multiplier": 4},
    },
}


class TorchBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rope(t: Tensor) -> Tensor:
            a, b = t.chunk(2, -1)
            return t * cos + torch.cat([-b, a], -1) * sin

        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(rope(q), rope(k), v)
        x = x + functional.dropout(
            self.out(attended.transpose(1, 2).flatten(2)), DROPOUT, self.training
        )
        return cast(Tensor, x + self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class TorchViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tokens, half = 1 + (SIDE // PATCH) ** 2, WIDTH // HEADS // 2
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.zeros(WIDTH))
        self.positions = nn.Parameter(torch.zeros(tokens, WIDTH))
        self.layers = nn.ModuleList(TorchBlock() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
        angles = (torch.arange(tokens)[:, None] * 1e4 ** (-torch.arange(half) / half)).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1) + self.positions
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return cast(Tensor, self.head(self.norm(x[:, 0])))


def torch_copy(stack: nn.Module) -> nn.Module:
    """Returns a TorchViT with the weights of `stack`, and checks that it gives the same logits."""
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
    copy, image = TorchViT(), torch.rand(1, 3, SIDE, SIDE)
    copy.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(copy.eval()(image), stack.eval()(image), atol=1e-4, rtol=1e-4)
    return copy
