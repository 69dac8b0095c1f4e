"""A transformer encoder from the config of xFormers' factory."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from moiety.torch._block import Block
from moiety.torch._description import Config, Images, describe
from moiety.torch._mesh import Mesh, checked_mesh
from moiety.torch._tensors import require_tensor


def _checked_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    require_tensor("the mask", mask)
    if mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"the mask has the shape {tuple(mask.shape)}, or values other than 0 and 1; pass "
            "[batch, sequence], with True for a token and False for padding"
        )
    return mask.bool()


def _through_front(layer: Block, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if layer.patches is not None:
        x = layer.patches(x)
    if layer.positions is not None:
        x = layer.positions(x)
        if mask is not None and layer.positions.class_token is not None:
            mask = nn.functional.pad(mask, (1, 0), value=True)
    return x, mask


class Stack(nn.Module):
    """The layers of one or more encoder stacks, in `layers`. Make one with `from_config`."""

    def __init__(self, layers: Iterable[Block]) -> None:
        super().__init__()
        blocks = list(layers) if isinstance(layers, Iterable) else []
        if not blocks or not all(isinstance(block, Block) for block in blocks):
            raise TypeError("a Stack is made of blocks; for a config, call Stack.from_config")
        self.layers = nn.ModuleList(blocks)

    @staticmethod
    def from_config(config: Config, mesh: Mesh | None = None) -> "Stack":
        """`config` is a YAML file's path, or what it would hold: one stack's keys, or a list.

        With a `mesh`, this rank holds a share of any experts. The config.json of a classifier that
        the command saved gives that whole model, with its head.
        """
        mesh = checked_mesh(mesh)
        encoders, images = describe(config)
        layers = [Block(e, i == 0, mesh) for e in encoders for i in range(e.num_layers)]
        return Classifier(layers, images) if images else Stack(layers)

    def reset_parameters(self) -> None:
        for layer in self.layers:
            cast(Block, layer).reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Gives [batch, sequence, dim_model].

        `x` is like that too, or token ids for vocab positions, or images for a patch embedding.
        `mask` is [batch, sequence], and False for padding, which no token attends to.
        """
        require_tensor("the input", x)
        mask = _checked_mask(mask)
        layers = cast(list[Block], list(self.layers))
        reversible = bool(layers) and layers[0]._encoder.reversible
        for number, layer in enumerate(layers):
            if number and mask is not None and layer.patches is not None:
                raise ValueError(f"layer {number} makes new patches, so pass no mask")
            x, mask = _through_front(layer, x, mask)
            if number == 0 and mask is not None and x.shape[:-1] == mask.shape:
                x = x.where(mask[..., None] | x.isfinite(), 0)  # a weight of 0 does not hide NaN
            if reversible and number == 0:
                if x.shape[2:] != (dim := layer._encoder.dim_model,):
                    raise ValueError(
                        f"the input has the shape {tuple(x.shape)}; pass [batch, sequence, {dim}]"
                    )
                x = torch.cat([x, x], 2)
            x = layer(x, mask)
        return torch.add(*x.chunk(2, 2)) / 2 if reversible else x


class Classifier(Stack):
    """What the command trains. It gives the logits of [batch, channels, height, width]."""

    def __init__(self, layers: list[Block], images: Images) -> None:
        super().__init__(layers)
        first = layers[0]._encoder
        self._images, self._by_token = images, first.add_class_token
        self.norm = nn.LayerNorm(first.dim_model)
        self.head = nn.Linear(first.dim_model, images.classes)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.norm.reset_parameters()
        self.head.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        require_tensor("the input", x)
        images = x[:, None] if x.ndim == 3 else x
        is_bytes = x.dtype == torch.uint8
        if list(images.shape[1:]) != self._images.shape or not (is_bytes or x.is_floating_point()):
            raise ValueError(
                f"the images are {x.dtype} in the shape {tuple(x.shape)}; pass uint8 or floats, as "
                f"[batch, {', '.join(map(str, self._images.shape))}]"
            )
        if mask is not None:
            raise ValueError("a classifier sees whole images; pass no mask")
        images = (images / 255 if is_bytes else images).to(self.head.weight.dtype)
        mean, std = (
            images.new_tensor(v)[:, None, None] for v in (self._images.mean, self._images.std)
        )
        y = super().forward((images - mean) / std)
        logits: Tensor = self.head(self.norm(y[:, 0]) if self._by_token else self.norm(y).mean(1))
        return logits
