"""3×3 convolutions by Winograd's F(4×4, 3×3), for float32 on a CPU (Lavin and Gray 2016).

A 4×4 tile of output costs 36 multiplications for each pair of channels, where the direct method needs 144:
y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A. If x is a doubled image, it costs 25, and the doubled image is never made.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from ddpm_hf.fast.layers.conditions import has_tangent, is_3x3
from ddpm_hf.fast.layers.tiles import SCHEMES, count_tiles, groups

# With fewer channels or tiles, the transforms cost more than they save. torch's own way is slower backwards.
MIN_CHANNELS = 32
MIN_FORWARD_CHANNELS = 64
MIN_TILES = 64


class WinogradConv2d(nn.Conv2d):
    """Takes Winograd's route where it is faster, and `nn.Conv2d`'s everywhere else."""

    def forward(self, input: Tensor) -> Tensor:
        return self.by_winograd(input) if self.suits_winograd(input) else super().forward(input)

    def by_winograd(self, x: Tensor, zoom: int = 1) -> Tensor:
        """With a `zoom` of 2, each pixel of `x` is first repeated 2×2 times."""
        return _convolve(x, self.weight, self.bias, zoom)

    def suits_winograd(self, x: Tensor, zoom: int = 1) -> bool:
        is_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_wide = min(self.weight.shape[:2]) >= MIN_CHANNELS
        is_large = len(x) * count_tiles(zoom * x.shape[2], zoom * x.shape[3]) >= MIN_TILES
        return is_float32 and is_wide and is_large and is_3x3(self) and not (has_tangent(x) or has_tangent(self.weight))


def empty_images(count: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(count, *shape, dtype=dtype, memory_format=torch.channels_last)


def _empty_like(x: Tensor) -> Tensor:
    return empty_images(len(x), x.shape[1:], x.dtype)


def _empty_output(x: Tensor, weight: Tensor, zoom: int) -> Tensor:
    return empty_images(len(x), (len(weight), zoom * x.shape[2], zoom * x.shape[3]), x.dtype)


def _filters(weight: Tensor, zoom: int) -> Tensor:
    """(frequencies, out, in). They are made for each call: keeping them would take four times the model's memory."""
    return (SCHEMES[zoom].filter @ weight.permute(0, 2, 3, 1).flatten(1, 2)).transpose(0, 1)


@torch.library.custom_op("ddpm_hf::winograd", mutates_args=())
def _convolve(x: Tensor, weight: Tensor, bias: Tensor, zoom: int) -> Tensor:
    if zoom == 1 and min(weight.shape[:2]) < MIN_FORWARD_CHANNELS:
        return conv2d(x, weight, bias, padding=1).contiguous(memory_format=torch.channels_last)
    filters = _filters(weight, zoom)
    y = _empty_output(x, weight, zoom)
    for group in groups(y.shape, zoom):
        products = group.spectrum(x) @ filters.mT
        out = group.of_output(y)
        torch.add((group.back @ products).view(out.shape), bias, out=out)
    return y


@torch.library.custom_op("ddpm_hf::winograd_gradients", mutates_args=())
def _gradients(dy: Tensor, x: Tensor, weight: Tensor, zoom: int) -> tuple[Tensor, Tensor]:
    filters = _filters(weight, zoom)
    dx = _empty_like(x).zero_()
    d_filters = filters.new_empty(filters.shape)
    for index, group in enumerate(groups(dy.shape, zoom)):
        d_products = (group.back.transposed @ group.of_output(dy)).view(len(filters), -1, len(weight))
        d_filters.baddbmm_(d_products.mT, group.spectrum(x), beta=min(index, 1))
        out = group.of_input(dx)
        out.add_((group.into.transposed @ (d_products @ filters)).view(out.shape))
    d_weight = SCHEMES[zoom].filter.T @ d_filters.transpose(0, 1)
    return dx, d_weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
    x, weight, _, ctx.zoom = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(dy, *ctx.saved_tensors, ctx.zoom), dy.sum((0, 2, 3)), None


# As operators they stay whole under torch.compile, which fuses what lies between them.
_convolve.register_fake(lambda x, weight, bias, zoom: _empty_output(x, weight, zoom))
_gradients.register_fake(lambda dy, x, weight, zoom: (_empty_like(x), _empty_like(weight)))
_convolve.register_autograd(_backward, setup_context=_remember)
