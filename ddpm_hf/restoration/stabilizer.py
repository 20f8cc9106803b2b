"""The generalized Anscombe transform, which gives Poisson-Gaussian noise the same variance at every intensity."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpm_hf.restoration.noise_spectrum import build_dct_matrix

PATCH_SIDE = 4
BIN_COUNT, MIN_PATCHES_PER_BIN = 6, 100
# A patch with more of its values at black or white has lost part of its noise.
MAX_CLIPPED_FRACTION = 0.2
# The variance must grow by this factor over the image's intensities, and fit a line with this correlation.
MIN_VARIANCE_RATIO, MIN_CORRELATION = 1.8, 0.85
ANSCOMBE_OFFSET = 3 / 8


class Stabilizer(NamedTuple):
    """For noise whose variance is proportional to intensity + `offset`, with black at 0 and white at 1."""

    offset: float

    @property
    def _root_span(self) -> float:
        return math.sqrt(1 + self.offset) - math.sqrt(self.offset)

    def apply(self, x: Any) -> Any:
        """Transform an array or a tensor in model units. Black and white stay at −1 and 1."""
        roots = ((x + 1) / 2 + self.offset).clip(min=0) ** 0.5
        return 2 * (roots - math.sqrt(self.offset)) / self._root_span - 1

    def invert_mean(self, mean: Tensor, level: float) -> Tensor:
        """Return the x whose transformed noisy values have this `mean` and the standard deviation `level`."""
        roots = (mean + 1) / 2 * self._root_span + math.sqrt(self.offset)
        # E[r²] = E[r]² + Var[r], and the variance vanishes at black, where there are no counts.
        variance = (level * self._root_span / 2) ** 2 * ((mean + 1) / max(level, 1e-9)).clamp(0, 1)
        return 2 * (roots.clamp(min=0).square() + variance - self.offset) - 1


def fit_stabilizer(blocks: np.ndarray) -> Stabilizer | None:
    """Fit variance = gain · (intensity + offset) to `blocks` in model units. Return None if it is about constant."""
    patches = (blocks[..., :PATCH_SIDE, :PATCH_SIDE].reshape(-1, PATCH_SIDE, PATCH_SIDE) + 1) / 2
    patches = patches[((patches == 0) | (patches == 1)).mean((1, 2)) <= MAX_CLIPPED_FRACTION]
    if len(patches) < BIN_COUNT * MIN_PATCHES_PER_BIN:
        return None
    dct = build_dct_matrix(PATCH_SIDE)
    is_high_frequency = np.indices((PATCH_SIDE, PATCH_SIDE)).sum(0) >= PATCH_SIDE
    energies = np.square((dct @ patches @ dct.T)[:, is_high_frequency]).mean(1)
    intensities = patches.mean((1, 2))
    bins = np.array_split(intensities.argsort(), BIN_COUNT)
    means, variances = np.array([(intensities[rows].mean(), np.median(energies[rows])) for rows in bins]).T
    if variances.min() <= 0 or np.ptp(means) <= 0 or np.ptp(variances) <= 0:
        return None
    gain, intercept = np.polyfit(means, variances, 1, w=1 / variances)
    lowest, highest = gain * means[[0, -1]] + intercept
    if highest < MIN_VARIANCE_RATIO * lowest or np.corrcoef(means, variances)[0, 1] < MIN_CORRELATION:
        return None
    return Stabilizer(float(max(intercept / gain, 0) + ANSCOMBE_OFFSET * gain))
