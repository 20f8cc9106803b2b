"""Nearest training images under translation, cropping and symmetry, in time linear in the number of training pixels.

The coarse stage compares a descriptor of each query's center, at several scales, with that of every window of every
training image. The fine stage registers the best candidates to the query (Lucas and Kanade 1981), and correlates them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, grid_sample, normalize

from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.patches import Patches
from ddpm_hf.data.symmetries import views

# The coarse ranks that the fine stage measures, from 0.
NEAREST_RANKS = tuple(range(8))
SYMMETRIES_PER_CANDIDATE = 2
MAX_WORKING_SIDE = 64
# As fractions of the image's side. A tile has many more windows than a whole image, so its stride is coarser.
WINDOW_FRACTION = 11 / 16
IMAGE_STRIDE_FRACTION, TILE_STRIDE_FRACTION = 1 / 32, 1 / 16
FREQUENCY_COUNT = 6
# Magnifications of a cropped copy. Registration covers those in between.
ZOOM_FACTORS = (1.0, 1.09, 1.19, 1.3, 1.41)
REGISTRATION_ITERATIONS = 3
# Each query's best poses are registered, and any other whose distance is under this fraction of its worst.
REGISTERED_POSE_COUNT, REGISTERED_DISTANCE_FRACTION = 3, 0.6
# The largest update per iteration, in units of half the image's side.
MAX_REGISTRATION_STEP = 0.08
# Gaussian widths of the band-pass filter: in pixels against noise, and as a fraction of the side against shading.
NOISE_SIGMA, SHADING_SIGMA_FRACTION = 0.7, 0.1
# In 8-bit levels. An image with less detail than this is blank, and so is a copy of nothing.
MIN_DETAIL_RMS = 0.3
_VALUES_PER_BATCH = 2**18
_QUERIES_PER_BLOCK, _WINDOWS_PER_BLOCK, _IMAGES_PER_MERGE = 64, 2048, 1024

type ExclusionRule = Callable[[Tensor], Tensor]
"""Maps training indices (n,) to a boolean mask (queries, n) of the pairs to skip."""


class Matches(NamedTuple):
    """Each query's nearest training images, nearest first. Both tensors are (queries, candidates)."""

    distances: Tensor
    """√(1 − correlation) of the band-passed images after registration."""
    indices: Tensor


class _Poses(NamedTuple):
    """Hypotheses that a query shows part of a region, one per row."""

    queries: Tensor
    regions: Tensor
    validity: Tensor
    scale: Tensor
    shift: Tensor
    """With `scale`, the (x, y) transform from a query's coordinates to its region's, both on [−1, 1]."""

    def warp_regions(self, mode: str) -> tuple[Tensor, Tensor]:
        """Return the regions in their queries' coordinates, and a mask of the overlap."""
        transform = torch.cat([torch.diag_embed(self.scale), self.shift[..., None]], 2)
        grid = affine_grid(transform, list(self.queries.shape), align_corners=False)
        mask = grid_sample(self.validity, grid, "nearest", align_corners=False) > 0.5
        return grid_sample(self.regions, grid, mode, "border", align_corners=False), mask.float()

    def compute_distances(self, mode: str) -> Tensor:
        return _compute_masked_distance(self.queries, *self.warp_regions(mode))


def search_aligned(
    queries: Tensor,
    train: ImageSet,
    symmetries: Collection[str],
    ranks: Sequence[int] = NEAREST_RANKS,
    is_excluded: ExclusionRule | None = None,
) -> Matches:
    """Register the images of `train` at these coarse `ranks` to each of the uint8 `queries`, (N, *train.shape)."""
    search = _Search(train, symmetries)
    queries = torch.cat([_resize(batch, search.size) for batch in queries.split(search.batch_size)])
    descriptors = torch.cat([search.describe_queries(batch) for batch in queries.split(search.batch_size)])
    ranks = [rank for rank in ranks if rank < len(train)]
    scores, indices = (tensor[:, ranks] for tensor in search.rank_images(descriptors, ranks[-1] + 1, is_excluded))
    batches = torch.arange(len(queries)).split(max(1, search.batch_size // len(ranks)))
    distances = torch.cat(
        [search.measure_distances(queries[rows], descriptors[rows], indices[rows]) for rows in batches]
    )
    distances, order = distances.masked_fill(scores.isneginf(), math.inf).sort(1)
    return Matches(distances, indices.gather(1, order))


def compute_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the distance of `Matches` for two uint8 batches that are already aligned."""
    size = _get_working_size(first.shape[2:])
    mask = torch.ones(1, 1, *size)
    return _compute_masked_distance(_resize(first, size), _resize(second, size), mask)


class _Search:
    """Coordinates are in working pixels. A region is a training image, or a tile with its surroundings."""

    def __init__(self, train: ImageSet, symmetries: Collection[str]) -> None:
        self.train = train
        self.symmetries = symmetries
        self.size = _get_working_size(train.shape[1:])
        is_tiled = isinstance(train, Patches)
        self.zoom_factors = ZOOM_FACTORS[:1] if is_tiled else ZOOM_FACTORS  # Patches keep their image's scale.
        self.region_size = (2 * self.size[0], 2 * self.size[1]) if is_tiled else self.size
        self.batch_size = max(1, _VALUES_PER_BATCH // (math.prod(train.shape) * (4 if is_tiled else 1)))
        self.offsets = [_list_offsets(side, is_tiled) for side in self.size]
        self.window_bases = [
            torch.cat([_build_basis(region_side, side, float(offset), 1) for offset in offsets])
            for side, region_side, offsets in zip(self.size, self.region_size, self.offsets, strict=True)
        ]

    def describe_queries(self, queries: Tensor) -> Tensor:
        """Return descriptors of shape (queries, symmetries, zoom factors, dimensions)."""
        bases = [[_build_basis(side, side, 0, zoom) for side in self.size] for zoom in self.zoom_factors]
        luma = torch.cat(views(queries.mean(1, keepdim=True), self.symmetries), 1)
        descriptors = torch.cat([_describe_windows(luma.flatten(0, 1), *basis) for basis in bases], 1)
        return descriptors.unflatten(0, luma.shape[:2])

    def rank_images(self, descriptors: Tensor, count: int, is_excluded: ExclusionRule | None) -> tuple[Tensor, Tensor]:
        """Return the scores and indices of each query's `count` best training images, best first."""
        best_scores = torch.empty(len(descriptors), 0)
        best_indices = best_scores.long()
        images_per_block = max(1, _WINDOWS_PER_BLOCK // math.prod(map(len, self.offsets)))
        for indices in torch.arange(len(self.train)).split(_IMAGES_PER_MERGE):
            scores = torch.cat([self._score_images(descriptors, block) for block in indices.split(images_per_block)], 1)
            if is_excluded:
                scores = scores.masked_fill(is_excluded(indices), -math.inf)
            merged_scores = torch.cat([best_scores, scores], 1)
            best_scores, order = merged_scores.topk(min(count, merged_scores.shape[1]))
            best_indices = torch.cat([best_indices, indices.expand_as(scores)], 1).gather(1, order)
        return best_scores, best_indices

    def _score_images(self, descriptors: Tensor, indices: Tensor) -> Tensor:
        """Return the best correlation over all windows, symmetries and zoom factors, as (queries, images)."""
        windows = self._describe_regions(self._read_regions(indices)[0]).transpose(0, 1).flatten(0, 1).T
        blocks = descriptors.split(_QUERIES_PER_BLOCK)
        return torch.cat([(block @ windows).view(len(block), -1, len(indices)).amax(1) for block in blocks])

    def measure_distances(self, queries: Tensor, descriptors: Tensor, indices: Tensor) -> Tensor:
        """Return the distance of each query to the training images at its row of `indices`."""
        poses = self._find_poses(queries, descriptors, indices)
        distances = poses.compute_distances("bilinear").view(len(queries), -1)
        is_promising = distances < REGISTERED_DISTANCE_FRACTION * distances.amax(1, keepdim=True)
        is_promising.scatter_(1, distances.argsort(1)[:, :REGISTERED_POSE_COUNT], True)
        registered = _register(_Poses(*(tensor[is_promising.flatten()] for tensor in poses)))
        distances[is_promising] = distances[is_promising].minimum(registered.compute_distances("bicubic"))
        return distances.view(*indices.shape, -1).amin(2)

    def _find_poses(self, queries: Tensor, descriptors: Tensor, indices: Tensor) -> _Poses:
        """Return the best coarse pose in each of two orientations, between which a symmetric object is ambiguous."""
        regions, validity = self._read_regions(indices.flatten())
        windows = self._describe_regions(regions).unflatten(0, indices.shape)
        scores = torch.einsum("qszd,qcwd->qcszw", descriptors, windows)
        scores_per_symmetry, pose_indices = scores.flatten(3).max(3)
        symmetries = scores_per_symmetry.topk(SYMMETRIES_PER_CANDIDATE).indices
        zoom_indices, window_indices = torch.unravel_index(
            pose_indices.gather(2, symmetries).flatten(), scores.shape[3:]
        )
        region_size = torch.tensor(self.region_size)
        scale = torch.tensor(self.size) / region_size / torch.tensor(self.zoom_factors)[zoom_indices, None]
        shift = 2 * torch.cartesian_prod(*self.offsets)[window_indices] / region_size
        query_views = torch.stack(views(queries, self.symmetries))
        return _Poses(
            query_views[symmetries.flatten(1), torch.arange(len(queries))[:, None]].flatten(0, 1),
            regions.repeat_interleave(SYMMETRIES_PER_CANDIDATE, 0),
            validity.repeat_interleave(SYMMETRIES_PER_CANDIDATE, 0),
            scale.flip(1),
            shift.flip(1),
        )

    def _read_regions(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the regions at the working size, and a mask of their pixels that lie inside the training image."""
        if isinstance(self.train, Patches):
            pixels, validity = self.train.read_with_surroundings(indices.numpy())
        else:
            pixels = self.train[indices.numpy()]
            validity = torch.ones_like(pixels[:, :1])
        return _resize(pixels, self.region_size), _resize(validity, self.region_size)

    def _describe_regions(self, regions: Tensor) -> Tensor:
        return _describe_windows(regions.mean(1), *self.window_bases)


def _get_working_size(size: Collection[int]) -> tuple[int, int]:
    height, width = (min(side, MAX_WORKING_SIDE) for side in size)
    return height, width


def _resize(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    return pixels.float() if pixels.shape[2:] == size else adaptive_avg_pool2d(pixels.float(), size)


def _list_offsets(side: int, is_tiled: bool) -> Tensor:
    """Return the offsets of the windows from a region's center. They cover a tile, or stay inside an image."""
    stride = max(1, round(side * (TILE_STRIDE_FRACTION if is_tiled else IMAGE_STRIDE_FRACTION)))
    max_offset = side / 2 if is_tiled else side * (1 - WINDOW_FRACTION) / 2
    count = math.ceil(max_offset / stride)
    return torch.arange(-count, count + 1.0) * stride


def _build_basis(length: int, side: int, offset: float, zoom: float) -> Tensor:
    """Return the lowest DCT basis functions of one window along an axis, as a matrix (frequencies, length)."""
    window_length = side * WINDOW_FRACTION * zoom
    position = torch.arange(length) + 0.5 - length / 2 - offset
    coverage = (window_length / 2 + 0.5 - position.abs()).clamp(0, 1)
    frequencies = torch.arange(FREQUENCY_COUNT)[:, None]
    basis = torch.cos(math.pi * frequencies * (position / window_length + 0.5)) * coverage
    basis[1:] -= coverage * basis[1:].sum(1, keepdim=True) / coverage.sum().clamp(min=1e-6)
    return basis * (frequencies < side * WINDOW_FRACTION)


def _describe_windows(luma: Tensor, row_basis: Tensor, column_basis: Tensor) -> Tensor:
    """Return unit vectors of shape (images, windows, dimensions), which ignore brightness and contrast."""
    coefficients = ((luma @ column_basis.T).mT.contiguous() @ row_basis.T).mT.unflatten(1, (-1, FREQUENCY_COUNT))
    coefficients = coefficients.unflatten(3, (-1, FREQUENCY_COUNT)).transpose(2, 3)
    frequencies = torch.arange(float(FREQUENCY_COUNT))
    # Amplitudes fall with frequency, so that unweighted descriptors would differ in only a few dimensions.
    weights = torch.hypot(frequencies[:, None], frequencies).sqrt()
    return normalize((coefficients * weights).flatten(3).flatten(1, 2), dim=2, eps=1)


def _register(poses: _Poses) -> _Poses:
    """Refine each pose's scale and shift by Gauss-Newton steps on the luma."""
    height, width = poses.queries.shape[2:]
    luma = poses._replace(queries=poses.queries.mean(1, keepdim=True), regions=poses.regions.mean(1, keepdim=True))
    x = (torch.arange(width) + 0.5) * 2 / width - 1
    y = (torch.arange(height)[:, None] + 0.5) * 2 / height - 1
    for _ in range(REGISTRATION_ITERATIONS if min(height, width) > 1 else 0):
        warped, mask = luma.warp_regions("bilinear")
        details = _band_pass(torch.cat([luma.queries, warped], 1), mask)
        target, current = normalize(details, dim=(2, 3)).split(1, 1)
        gradient_y, gradient_x = torch.gradient((target + current) / 2, spacing=(2 / height, 2 / width), dim=(2, 3))
        jacobian = (torch.cat([gradient_x, gradient_y, gradient_x * x, gradient_y * y], 1) * mask).flatten(2)
        damped_hessian = jacobian @ jacobian.mT + 0.1 * torch.eye(4)
        update = torch.linalg.solve(damped_hessian, (jacobian * (target - current).flatten(2)).sum(2))
        update = update.clamp(-MAX_REGISTRATION_STEP, MAX_REGISTRATION_STEP)
        luma = luma._replace(shift=luma.shift + luma.scale * update[:, :2], scale=luma.scale * (1 + update[:, 2:]))
    return poses._replace(scale=luma.scale, shift=luma.shift)


def _compute_masked_distance(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    first, second = (detail.flatten(1) for detail in _band_pass(torch.cat([first, second], 1), mask).chunk(2, 1))
    correlation = (normalize(first) * normalize(second)).sum(1)
    is_blank = first.square().mean(1) < MIN_DETAIL_RMS**2
    return (1 - correlation).clamp(0, 1).sqrt().masked_fill(is_blank, 1)


def _band_pass(images: Tensor, mask: Tensor) -> Tensor:
    """Remove noise and shading, using only the pixels where `mask` is 1."""
    height, width = images.shape[2:]
    weighted = torch.cat([images * mask, mask.expand(len(images), -1, -1, -1)], 1)

    def blur(sigma: float) -> Tensor:
        blurred = ((weighted @ _build_gaussian(width, sigma)).mT.contiguous() @ _build_gaussian(height, sigma)).mT
        return blurred[:, :-1] / blurred[:, -1:].clamp(min=1e-6)

    shading_sigma = max(SHADING_SIGMA_FRACTION * math.sqrt(height * width), 3 * NOISE_SIGMA)
    return (blur(NOISE_SIGMA) - blur(shading_sigma)) * mask


def _build_gaussian(length: int, sigma: float) -> Tensor:
    distance = (torch.arange(length)[:, None] - torch.arange(length)) / sigma
    return torch.exp(-distance.square() / 2) * (distance.abs() < 5)  # The cutoff avoids slow denormal numbers.
