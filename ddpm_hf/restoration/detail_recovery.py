"""Adapting a white-noise denoiser to noise of another spectrum, by a Wiener filter on what it removed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ddpm_hf.restoration.noise_spectrum import BAND_FREQUENCIES, build_dct_matrix

ENERGY_WINDOW = 11
# The residual is kept only where its local energy exceeds the noise's by this factor.
ENERGY_MARGIN = 2.5


def recover_detail(residual: Tensor, spectrum: np.ndarray) -> Tensor:
    """Return the part of `residual` (N, C, H, W) that noise of this luma and chroma `spectrum` cannot explain."""
    _, channel_count, height, width = residual.shape
    color_dct, row_dct, column_dct = (
        torch.tensor(build_dct_matrix(size)).float().to(residual.device) for size in residual.shape[1:]
    )
    coefficients = torch.einsum("kc,nchw->nkhw", color_dct, row_dct @ residual @ column_dct.T)
    frequencies = np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width) / 2
    variances = torch.tensor(spectrum[np.arange(channel_count).clip(max=1)] ** 2).float().to(residual.device)
    detail = torch.zeros_like(residual)
    for band, indicator in enumerate(np.eye(len(BAND_FREQUENCIES))):
        weights = torch.tensor(np.interp(frequencies, BAND_FREQUENCIES, indicator)).float().to(residual.device)
        component = row_dct.T @ (coefficients * weights) @ column_dct
        energy = avg_pool2d(component.square(), ENERGY_WINDOW, 1, ENERGY_WINDOW // 2, count_include_pad=False)
        noise_energy = variances[:, band, None, None] * weights.square().mean()
        detail += component * (1 - ENERGY_MARGIN * noise_energy / energy.clamp(min=1e-12)).clamp(min=0)
    return torch.einsum("kc,nkhw->nchw", color_dct, detail)
