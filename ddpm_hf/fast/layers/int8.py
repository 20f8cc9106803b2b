"""Convolutions in 8-bit integers, through PyTorch's oneDNN kernels.

Filters are scaled once for each output channel. Activations are scaled afresh for each image, so nothing needs
calibrating, and no image depends on the others in its batch.
"""

from typing import cast

import torch
from torch import Tensor, nn

from ddpm_hf.fast.layers.conditions import is_transformed
from ddpm_hf.fast.layers.packed import Filters, Packing
from ddpm_hf.runtime.hardware import has_int8
from ddpm_hf.storage.identity import memory_digest

_PLAIN = ([1, 1], [0, 0], [1, 1], 1)  # Stride, padding, dilation and groups.
_AS_FLOAT32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")  # The output's scale and form.


class Int8Filters(Filters):
    """For a layer with a stride and a padding of 1."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        self.rounded_from = self._current_digest()
        self.bias = self.bias.clone()
        weight = self.weight.float()
        # Without VNNI, pairs of products are summed in 16 bits, where larger filters would overflow.
        self.scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-30) / (127 if has_int8() else 64)
        self.weight = (weight / self.scales.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        self.sums = self.weight.sum((1, 2, 3)) * self.scales

    @classmethod
    def of(cls, layer: nn.Conv2d, dtype: torch.dtype, earlier: Filters | None) -> Filters:
        """Rounded filters are a copy, so the `earlier` ones serve whole."""
        digest = memory_digest([layer.weight, cast(Tensor, layer.bias)])
        is_current = isinstance(earlier, cls) and (earlier.dtype, earlier.rounded_from) == (dtype, digest)
        return earlier if earlier and is_current else cls(layer, dtype)

    def suit(self, layer: nn.Conv2d, x: Tensor, zoom: int = 1) -> bool:
        return not is_transformed(x)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        low = x.amin((1, 2, 3), True).float().clamp(max=0)
        high = x.amax((1, 2, 3), True).float().clamp(min=0)
        step = (high - low).clamp(min=1e-30) / 254
        zero = (-low / step).ceil()
        levels = (x * step.reciprocal()).add_(zero + 0.5).byte()
        y = self._opaque(levels.permute(0, 3, 1, 2), [zero.byte()], torch.float32).permute(0, 2, 3, 1)
        offset = self.bias - zero * step * self.sums
        return y.mul_(step).add_(offset).to(self.dtype).permute(0, 3, 1, 2)

    def convolve(self, x: Tensor, *more: Tensor) -> Tensor:
        # oneDNN takes one zero point for a batch, and is slower for it. So pad here, and take it off afterwards.
        count, channels, height, width = x.shape
        padded = x.new_empty(count, height + 2, width + 2, channels)
        padded[:, :: height + 1] = padded[:, :, :: width + 1] = more[0]
        padded[:, 1:-1, 1:-1] = x.permute(0, 2, 3, 1)
        padded = padded.permute(0, 3, 1, 2)
        weight, zeros = self._packed_for(padded)
        return torch.ops.onednn.qconv_pointwise(padded, 1.0, 0, weight, self.scales, zeros, None, *_PLAIN, *_AS_FLOAT32)

    def _pack(self, shape: list[int]) -> Packing:
        """The filters and their zero points."""
        weight = torch.ops.onednn.qconv_prepack(self.weight, self.scales, 1.0, 0, *_PLAIN, shape)
        return weight, torch.zeros_like(self.scales, dtype=torch.long)
