"""Doubling an image and convolving it, without making the doubled image."""

from typing import Any

import torch
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ddpm_hf.fast.layers.conditions import has_hooks, is_3x3
from ddpm_hf.fast.layers.packed import Filters
from ddpm_hf.fast.layers.winograd import WinogradConv2d

# For the first and the second copy of a pixel: which of the three taps fall on each of its two neighbours.
_TAPS = torch.tensor([[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])


class FusedUpsample2D(Upsample2D):
    conv: WinogradConv2d
    filters: Filters | None = None
    """Those of `folded(self.conv)`."""

    def forward(self, hidden_states: Tensor, output_size: int | None = None) -> Tensor:
        if output_size is None and self.filters and self.filters.suit(self.conv, hidden_states, zoom=2):
            return _interleaved(self.filters(hidden_states))
        if output_size is None and self.conv.suits_winograd(hidden_states, zoom=2):
            return self.conv.by_winograd(hidden_states, zoom=2)
        return super().forward(hidden_states, output_size)


def can_fuse(layer: Any) -> bool:
    conv = getattr(layer, "conv", None)
    is_plain = type(conv) is WinogradConv2d and is_3x3(conv) and not has_hooks(conv)
    return is_plain and type(layer) is Upsample2D and layer.interpolate and layer.norm is None


def folded(layer: nn.Conv2d) -> nn.Conv2d:
    """A 3×3 filter sees only 2×2 different pixels of a doubled image, so it folds into one of four 2×2 filters."""
    assert layer.bias is not None
    weight = torch.einsum("pai,qbj,ocij->pqocab", _TAPS, _TAPS, layer.weight.float()).flatten(0, 2)
    result = nn.Conv2d(layer.in_channels, len(weight), 2, padding=1, device="meta")
    result.load_state_dict({"weight": weight, "bias": layer.bias.repeat(4)}, assign=True)
    return result


def _interleaved(outputs: Tensor) -> Tensor:
    """The doubled image, from the four filters' `outputs`. A second copy's filter lies one pixel further on."""
    count, _, height, width = outputs.shape
    y = outputs.permute(0, 2, 3, 1).unflatten(3, (2, 2, -1))
    shifted = y.unfold(1, height - 1, 1).unfold(2, width - 1, 1)
    # Where the shift equals the copy, down and then across: (count, channels, height, width, 2, 2).
    chosen = shifted.diagonal(dim1=1, dim2=3).diagonal(dim1=1, dim2=2)
    doubled = chosen.permute(0, 2, 4, 3, 5, 1).reshape(count, 2 * (height - 1), 2 * (width - 1), -1)
    return doubled.permute(0, 3, 1, 2)
