"""Reads a model's files in which MXFP4 or block-scaled FP8 weights appear as their float values."""

import math
from pathlib import Path

import torch
from torch import Tensor

from moiety.torch._placement import elements
from moiety.torch._tensor_files import TensorFiles, read_json

_FP8_SCALES = "_scale_inv"
_MXFP4_BLOCKS, _MXFP4_SCALES = "_blocks", "_scales"
_MXFP4_BLOCK = 32  # values that share a scale; two are in each byte
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FLOATS = ("F64", "F32", "F16", "BF16")
_E8M0 = ("F8_E8M0", "U8")  # a biased exponent alone


def _quantization_config(path: Path) -> object:
    config = read_json(path) if path.exists() else {}
    for keys in (config, config.get("text_config")):
        if isinstance(keys, dict) and keys.get("quantization_config"):
            return keys["quantization_config"]
    return None


class ModelFiles(TensorFiles):
    """`names` has a quantized weight under the name that it has in floats, and lacks its scales."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "model")
        stored = set(self.names)
        blocks = (name for name in stored if name.endswith(_MXFP4_BLOCKS))
        stems = {name.removesuffix(_MXFP4_BLOCKS) for name in blocks} - stored
        self._mxfp4 = {stem for stem in stems if stem + _MXFP4_SCALES in stored}
        config = _quantization_config(folder / "config.json")
        # Without it the size of a block is unknown, and FP8 scales are tensors like any other.
        self._fp8 = {name for name in stored if config and name + _FP8_SCALES in stored}
        parts = {stem + end for stem in self._mxfp4 for end in (_MXFP4_BLOCKS, _MXFP4_SCALES)}
        parts |= {name + _FP8_SCALES for name in self._fp8}
        # A static scale of the activations has no use once the weights are floats.
        parts |= {name.removesuffix("weight") + "activation_scale" for name in self._fp8}
        parts |= {name + "_activation_scale" for name in self._fp8}
        self.names = (stored - parts) | self._mxfp4
        self._fp8_block = self._fp8_block_of(config) if self._fp8 else None
        for name in sorted(self._mxfp4):
            self._check_mxfp4(name)
        for name in sorted(self._fp8):
            self._check_fp8(name)

    def _fp8_block_of(self, config: object) -> tuple[int, int] | None:
        """None stands for one scale a matrix."""
        size = config.get("weight_block_size", [128, 128]) if isinstance(config, dict) else config
        if size is None:
            return None
        if not isinstance(size, list) or [type(n) is int and n > 0 for n in size] != [True] * 2:
            raise ValueError(
                f"{min(self._fp8)} in {self.folder} has FP8 scales, but the "
                f"quantization_config.weight_block_size in its config.json is {size!r}; set it to "
                "the rows and columns that share a scale, such as [128, 128]"
            )
        return size[0], size[1]

    def _require(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        if self.dtype(name) not in dtypes or super().shape(name) != shape:
            raise ValueError(
                f"{name} in {self.folder} is {self.dtype(name)} {super().shape(name)}, where "
                f"{' or '.join(dtypes)} {shape} is needed; restore the folder from a copy"
            )

    def _check_mxfp4(self, name: str) -> None:
        scales = (*super().shape(name + _MXFP4_SCALES), 1, 1, 1)[:3]
        self._require(name + _MXFP4_SCALES, ("U8",), scales)
        self._require(name + _MXFP4_BLOCKS, ("U8",), (*scales, _MXFP4_BLOCK // 2))

    def _fp8_grid(self, name: str) -> tuple[int, int, int]:
        """A matrix's parts, and the blocks down and across each part.

        There are two parts if stacked gate and up projections were quantized apart.
        """
        *experts, rows, columns = self.shape(name)
        block_rows, block_columns = self._fp8_block or (rows or 1, columns or 1)
        down, across = -(-rows // block_rows), -(-columns // block_columns)
        down_half = -(-(rows // 2) // block_rows)
        stored = math.prod(super().shape(name + _FP8_SCALES))
        can_split = experts and rows % 2 == 0 and 2 * down_half != down
        if can_split and stored == math.prod(experts) * 2 * down_half * across:
            return 2, down_half, across
        return 1, down, across

    def _check_fp8(self, name: str) -> None:
        *experts, rows, columns = self.shape(name) if self.shape(name)[1:] else (1, 1)
        self._require(name, ("F8_E4M3",), (*experts, rows, columns))
        parts, down, across = self._fp8_grid(name)
        wanted, stored = (*experts, parts * down, across), super().shape(name + _FP8_SCALES)
        # Without a block size, the axes of length 1 may be left out.
        may_differ = not self._fp8_block and math.prod(stored) == math.prod(wanted)
        self._require(name + _FP8_SCALES, _FLOATS + _E8M0, stored if may_differ else wanted)

    def is_quantized(self, name: str) -> bool:
        return name in self._mxfp4 or name in self._fp8

    def require_floats(self, name: str) -> None:
        """Refuses a weight whose stored numbers are not its values."""
        if not self.is_quantized(name) and self.dtype(name) not in _FLOATS:
            raise ValueError(
                f"{name} in {self.folder} is {self.dtype(name)}, so it is quantized in a form that "
                "moiety cannot read; use floating-point, MXFP4 or block-scaled FP8 weights, the "
                "last with their scales and quantization_config"
            )

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._mxfp4:
            return super().shape(name)
        experts, outputs, blocks = super().shape(name + _MXFP4_SCALES)
        return experts, blocks * _MXFP4_BLOCK, outputs

    def _stored_matrix(self, name: str, index: int, axes: int = 2) -> Tensor:
        """One of a stored tensor's matrices, each of which takes its last `axes` axes."""
        shape = super().shape(name)[-axes:]
        size = math.prod(shape)
        return super().read(name, range(index * size, (index + 1) * size)).view(shape)

    def _mxfp4_matrix(self, name: str, index: int) -> Tensor:
        """The blocks lie along the inputs, and the float weight is [in, out]."""
        pairs = self._stored_matrix(name + _MXFP4_BLOCKS, index, axes=3).int()
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)
        exponents = self._stored_matrix(name + _MXFP4_SCALES, index).int() - 127
        return torch.cat([magnitudes, -magnitudes])[codes].ldexp(exponents[..., None]).flatten(1).T

    def _fp8_matrix(self, name: str, index: int) -> Tensor:
        values = self._stored_matrix(name, index).float()
        parts, down, across = self._fp8_grid(name)
        size = parts * down * across
        scales = super().read(name + _FP8_SCALES, range(index * size, (index + 1) * size))
        if scales.dtype == torch.uint8:
            scales = (scales.double() - 127).exp2()
        scales = scales.float().view(parts, down, across)
        by_part = values.view(parts, -1, values.shape[1])
        rows, columns = (
            torch.arange(size, device="cpu") // min(block, size)
            for size, block in zip(by_part.shape[1:], self._fp8_block or values.shape, strict=True)
        )
        by_part.mul_(scales[:, rows][:, :, columns])
        return values

    def read(self, name: str, span: range) -> Tensor:
        """Dequantizes only the matrices that `span` touches."""
        if not self.is_quantized(name):
            return super().read(name, span)
        matrix = self._mxfp4_matrix if name in self._mxfp4 else self._fp8_matrix
        size = math.prod(self.shape(name)[-2:])
        touched = range(span.start // size, -(-span.stop // size)) if span else range(0)
        values = torch.empty(
            len(touched), *self.shape(name)[-2:], dtype=torch.float32, device="cpu"
        )
        for index, out in zip(touched, values, strict=True):
            out.copy_(matrix(name, index))
        return elements(values, span, touched.start * size)
