"""Whether samples are near-copies of training images (the paper's appendix D).

A sample's score is low if it is close to a training image: in pixels its distance after registration, and in features
its distance to the nearest image over that to the next few. The training images, each scored against the others, show
what scores a new image has.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.data.alignment import NEAREST_RANKS, search_aligned
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.neighbours import BLOCK, nearest
from ddpm_hf.data.patches import Patches
from ddpm_hf.images import even_indices
from ddpm_hf.runtime.hardware import CPU
from ddpm_hf.runtime.precision import full_float32

CONTEXT, SEARCHED = 10, 64
# The share of new pictures that each of the two spaces may flag.
FALSE_ALARMS = 0.005
# A score under these is always flagged.
PIXEL_FLOOR, FEATURE_FLOOR = 0.1, 0.1
# With too few training images to calibrate on.
UNCALIBRATED_PIXEL_THRESHOLD = 1 / 3
# Under this fraction of the pixel threshold, one sample is enough for a verdict.
PLAIN_COPY_CLOSENESS = 1 / 3
# With fewer training images, a copy can still be found, but nothing can be called new.
MIN_TO_CLEAR = 20
MAX_PIXEL_CALIBRATION, MAX_FEATURE_CALIBRATION = 500, 1000
# A jump by this factor in an image's sorted distances separates its near-duplicates from independent images.
DUPLICATE_GAP = 3.0
_BLOCK_BYTES = 2**26


class Neighbours(NamedTuple):
    """In one space, for each sample."""

    indices: Tensor
    """Of the nearest training images, nearest first."""
    scores: Tensor
    threshold: float

    @property
    def closeness(self) -> Tensor:
        """Under 1 for a near-copy."""
        return self.scores / self.threshold


def pixel_neighbours(samples: Iterable[Tensor], train: ImageSet, augment: Collection[str] = ()) -> Neighbours:
    """For batches of bytes, among distinct images. Mirror images count, as do the views that `augment` trained on."""
    symmetries = {"hflip", *augment}
    with full_float32(CPU):
        matches = [search_aligned(block, train, symmetries) for block in _in_large_blocks(samples)]
        threshold = _calibrate_pixel_threshold(train, symmetries)
    distances, indices = map(torch.cat, zip(*matches, strict=True))
    return Neighbours(indices, distances[:, 0], threshold)


def feature_neighbours(samples: Tensor, train: Tensor) -> Neighbours:
    """For rows of features, among those of distinct images."""
    calibration_indices = torch.from_numpy(even_indices(len(train), MAX_FEATURE_CALIBRATION))
    calibration = train[calibration_indices]
    centre = calibration.mean(0)
    threshold = FEATURE_FLOOR
    with full_float32(CPU):
        if len(calibration) >= MIN_TO_CLEAR:
            distances, indices = nearest(calibration, train.split(BLOCK), SEARCHED)
            distances = distances.masked_fill(indices == calibration_indices[:, None], math.inf).sort().values[:, :-1]
            centre = _centre(calibration, distances, FEATURE_FLOOR)
            threshold = _threshold(_ratios(distances, (calibration - centre).norm(dim=1)), FEATURE_FLOOR)
        distances, indices = nearest(samples, train.split(BLOCK), SEARCHED)
    return Neighbours(indices[:, :CONTEXT], _ratios(distances, (samples - centre).norm(dim=1)), threshold)


def flagged(*spaces: Neighbours) -> list[int]:
    return torch.stack([space.closeness < 1 for space in spaces]).any(0).nonzero().flatten().tolist()


def is_memorised(num_train: int, pixel: Neighbours, *others: Neighbours) -> bool | None:
    """Whether a sample is a plain copy, or more are flagged than false alarms explain. None if too few to tell."""
    # A threshold that rests on few images can be well off, and then flags more than it should.
    allowed = len(pixel.scores) * (0.03 + 3 / max(num_train, MIN_TO_CLEAR))
    if (pixel.closeness < PLAIN_COPY_CLOSENESS).any() or len(flagged(pixel, *others)) > allowed + 2 * math.sqrt(
        allowed
    ):
        return True
    return False if num_train >= MIN_TO_CLEAR else None


def _calibrate_pixel_threshold(train: ImageSet, symmetries: Collection[str]) -> float:
    """Fit the threshold to the distance from each training image to its nearest independent one."""
    if len(train) < MIN_TO_CLEAR:
        return UNCALIBRATED_PIXEL_THRESHOLD
    count = min(MAX_PIXEL_CALIBRATION, max(MIN_TO_CLEAR, _BLOCK_BYTES // math.prod(train.shape)))
    query_indices = torch.from_numpy(even_indices(len(train), count))

    def is_same_content(indices: Tensor) -> Tensor:
        if isinstance(train, Patches):
            return torch.from_numpy(train.find_overlaps(query_indices.numpy(), indices.numpy()))
        return query_indices[:, None] == indices

    # Geometrically spaced ranks reach past a cluster of near-duplicates of any size.
    far_ranks = [round(len(NEAREST_RANKS) * 1.6**power) for power in range(1, 16)]
    ranks = [*NEAREST_RANKS, *(rank for rank in far_ranks if rank < 0.75 * len(train))]
    distances = search_aligned(train[query_indices.numpy()], train, symmetries, ranks, is_same_content).distances
    is_gap = (distances[:, 1:] > DUPLICATE_GAP * distances[:, :-1]) & distances[:, 1:].isfinite()
    duplicate_counts = (is_gap * torch.arange(1, distances.shape[1])).amax(1, keepdim=True)
    independent_distances = distances.gather(1, duplicate_counts)[:, 0]
    return _threshold(independent_distances[independent_distances < 1], PIXEL_FLOOR)  # Blank images are at 1.


def _in_large_blocks(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each block costs a pass over the training images."""
    held: list[Tensor] = []
    for batch in batches:
        held.append(batch)
        if sum(part.nbytes for part in held) > _BLOCK_BYTES:
            yield torch.cat(held)
            held = []
    if held:
        yield torch.cat(held)


def _centre(images: Tensor, distances: Tensor, floor: float) -> Tensor:
    """Without the crowds of near-duplicates, which would pull it towards the very picture that they repeat."""
    radius = (images - images.mean(0)).norm(dim=1).max()
    is_alone = distances[:, CONTEXT] >= floor * radius
    return images[is_alone].mean(0) if is_alone.any() else images.mean(0)


def _ratios(distances: Tensor, from_centre: Tensor) -> Tensor:
    """Among near-duplicates, the next few are as near as the nearest. So two longer distances bound the context."""
    contexts = [distances[:, 1 : CONTEXT + 1].mean(1), 0.75 * distances[:, -1], 0.5 * from_centre]
    return distances[:, 0] / torch.stack(contexts).amax(0).clamp(min=1e-9)


def _threshold(scores: Tensor, floor: float) -> float:
    """The score that a share `FALSE_ALARMS` of new pictures fall under, given those of the training images.

    Twenty values have no such percentile. So the lowest are taken to have an exponential tail in −log score, and the
    threshold is where that tail's predictive distribution, which allows for its own error, reaches the share.
    """
    values = -np.log(np.sort(scores[scores > floor].numpy()))  # The others are the data's own near-duplicates.
    tail = min(max(len(values) // 4, 8), 50)
    if len(values) <= tail:
        return floor
    excess = (values[:tail] - values[tail]).mean()
    odds = (tail + 1) / (len(values) + 1) / FALSE_ALARMS
    independent = tail / 2  # The closest images are each other's neighbours, so their values come in pairs.
    return max(floor, math.exp(-values[tail] - excess * independent * (odds ** (1 / independent) - 1)))
