"""What comes before a stack's first layer: patches, and positions. PyTorch computes them."""

import math

import torch
from torch import Tensor, nn

from moiety.torch._description import Encoder
from moiety.torch._engine import dropout_factors


class Patches(nn.Conv2d):
    """Gives [batch, patches, dim], of images or of a sequence whose tokens form a square."""

    def forward(self, x: Tensor) -> Tensor:
        given = tuple(x.shape)
        side = math.isqrt(x.shape[1]) if x.ndim == 3 else 0
        if x.ndim == 3 and side * side == x.shape[1]:
            x = x.mT.unflatten(2, (side, side))
        if x.ndim != 4 or x.shape[1] != self.in_channels or not x.is_floating_point():
            raise ValueError(
                f"the patch embedding got {x.dtype} in the shape {given}; it takes floats, as "
                f"[batch, {self.in_channels}, height, width] or [batch, a square number, "
                f"{self.in_channels}]"
            )
        if min(x.shape[2:]) + 2 * int(self.padding[0]) < self.kernel_size[0]:
            raise ValueError(f"the shape {given} is smaller than a patch; lower kernel_size")
        return super().forward(x).flatten(2).mT


def _sines(length: int, dim: int) -> Tensor:
    """Rounded to float32 at the same points as the engine's."""
    column = torch.arange(dim, device="cpu")
    frequency = (10000.0 ** (-(column - column % 2).double() / dim)).float()
    angles = (torch.arange(length, device="cpu")[:, None] * frequency).double()
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())


class Positions(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.kind, self.dim = encoder.positions, encoder.dim_model
        self.dropout = encoder.position_dropout

        def table(*shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape)) if all(shape) else None

        self.weight = table(encoder.seq_len + encoder.add_class_token, self.dim)
        self.class_token = table(self.dim * encoder.add_class_token)
        self.words = table(encoder.vocab_size, self.dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in (self.weight, self.words):
            if table is not None:
                nn.init.normal_(table, std=0.02)
        if self.class_token is not None:
            nn.init.zeros_(self.class_token)

    def _look_up(self, ids: Tensor, words: Tensor) -> Tensor:
        if ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(
                f"the input is {ids.dtype} in the shape {tuple(ids.shape)}; vocab positions take "
                "token ids, as [batch, sequence]"
            )
        ids = ids.long()
        if len(strays := ids[(ids < 0) | (ids >= len(words))]):
            raise ValueError(
                f"the id {int(strays[0])} is outside 0 to {len(words) - 1}; raise vocab_size"
            )
        return nn.functional.embedding(ids, words)

    def forward(self, x: Tensor) -> Tensor:
        if self.words is not None:
            x = self._look_up(x, self.words)
        if x.ndim != 3 or x.shape[2] != self.dim or not x.is_floating_point():
            raise ValueError(
                f"the input is {x.dtype} in the shape {tuple(x.shape)}; pass floats, as [batch, "
                f"sequence, {self.dim}], or use vocab positions for token ids"
            )
        if self.weight is None:
            return x + _sines(x.shape[1], self.dim).to(x)
        most = len(self.weight) - (self.class_token is not None)
        if x.shape[1] > most:
            raise ValueError(
                f"a sequence has {x.shape[1]} tokens, and there are positions for {most}; raise "
                "position_encoding_config.seq_len"
            )
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1)
        x = x + self.weight[: x.shape[1]]
        if not self.training or not self.dropout:
            return x
        return x * dropout_factors(x, self.dropout)

    def extra_repr(self) -> str:
        return self.kind
