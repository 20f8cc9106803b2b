"""Replacing the arbitrary colors of transparent pixels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate


def spread_colors(pixels: np.ndarray, is_visible: np.ndarray) -> np.ndarray:
    """Return (height, width, channels) `pixels` with each invisible one set to the mean of the nearest visible ones."""
    weights = torch.from_numpy(is_visible.astype(np.float32))[None, None]
    colors = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None].nan_to_num()
    filled = _fill_from_pyramid(colors * weights, weights)[0].permute(1, 2, 0).numpy()
    filled = filled if pixels.dtype.kind == "f" else filled.round()
    return np.where(is_visible[..., None], pixels, filled.astype(pixels.dtype))


def _fill_from_pyramid(weighted_colors: Tensor, weights: Tensor) -> Tensor:
    """Pixels with no weight take their color from the next coarser level."""
    if weights.all():
        return weighted_colors / weights
    coarse = _fill_from_pyramid(*(avg_pool2d(x, 2, ceil_mode=True) for x in (weighted_colors, weights)))
    return (weighted_colors / weights).where(weights > 0, interpolate(coarse, weights.shape[2:], mode="bilinear"))
