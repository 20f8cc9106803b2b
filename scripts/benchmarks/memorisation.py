"""False alarms and detection rates of the memorization check, by kind of copy and size of the training set."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from benchmarks.degradations import recompress
from benchmarks.harness import seconds, table
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import ImageSet, copies, load_images
from ddpm_hf.data.cache import spool
from ddpm_hf.evaluation.features import Extractor

# The number of disjoint training sets of each size.
SET_COUNTS = {20: 25, 300: 5, 5000: 1}
NEW_IMAGE_COUNT, MAX_COPY_COUNT = 1000, 200
DUPLICATES_PER_IMAGE = 10


def calibration(options: Namespace) -> None:
    """1,000 test images as new samples, and altered copies of up to 200 images of each training set."""
    torch.manual_seed(0)
    extractor = Extractor("facebook/dinov2-small", options.device)
    pool = load_images(SourceSettings(dataset=options.dataset, split="train"), limit=max(SET_COUNTS))
    new_images = load_images(SourceSettings(dataset=options.dataset, split="test"), limit=NEW_IMAGE_COUNT)
    pool_features, new_features = extractor.features(pool), extractor.features(new_images)
    columns = {}
    for size, set_count in SET_COUNTS.items():
        subsets = [slice(index * size, (index + 1) * size) for index in range(set_count)]
        trials = [
            _run_trial(pool.select(rows), new_images, copies.feature_neighbours(new_features, pool_features[rows]))
            for rows in subsets
        ]
        column = {name: f"{np.mean([trial[name] for trial in trials]):.1%}" for name in trials[0]}
        duration = seconds(partial(copies.pixel_neighbours, [new_images[:64]], pool.select(subsets[0])))
        columns[f"{size:,} images ({set_count} sets)"] = column | {
            "Seconds to search for 64 samples": f"{duration:.1f}"
        }
    names = next(iter(columns.values()))
    table(["", *columns], ([name, *(column[name] for column in columns.values())] for name in names))


def _run_trial(train: ImageSet, new_images: ImageSet, feature_neighbors: copies.Neighbours) -> dict[str, float]:
    """Copies are searched for in pixels alone, as `push` does."""
    pixel_neighbors = copies.pixel_neighbours(new_images.batches(), train)
    rates = {
        "New images flagged": len(copies.flagged(pixel_neighbors, feature_neighbors)) / len(new_images),
        "  by pixels alone": len(copies.flagged(pixel_neighbors)) / len(new_images),
        "Sets judged memorized": float(bool(copies.is_memorised(len(train), pixel_neighbors, feature_neighbors))),
    }
    originals = train[:MAX_COPY_COUNT]
    altered = torch.cat([alter(originals) for alter in ALTERATIONS.values()])
    is_found = (copies.pixel_neighbours([altered], train).closeness < 1).view(len(ALTERATIONS), -1)
    rates |= {f"Found: {name}": float(row.float().mean()) for name, row in zip(ALTERATIONS, is_found, strict=True)}
    subjects = train[: len(train) // DUPLICATES_PER_IMAGE]
    with TemporaryDirectory() as directory:
        batches = [_add_noise(_shift(subjects, 2), 2).numpy() for _ in range(DUPLICATES_PER_IMAGE)]
        duplicated = ImageSet.of_table(spool(batches, Path(directory) / "images.arrow"), train.shape)
        samples = [_add_noise(subjects[:MAX_COPY_COUNT], 8), new_images[:]]
        is_flagged = (copies.pixel_neighbours(samples, duplicated).closeness < 1).float()
    rates["Ten near-duplicates of each image: noisy copies found"] = float(is_flagged[: len(samples[0])].mean())
    rates["  new images flagged"] = float(is_flagged[len(samples[0]) :].mean())
    return rates


def _shift(images: Tensor, max_offset: int) -> Tensor:
    height, width = images.shape[2:]
    padded = pad(images.float(), (max_offset,) * 4, "replicate").byte()
    corners = torch.randint(2 * max_offset + 1, (len(images), 2)).tolist()
    return torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])


def _crop(images: Tensor) -> Tensor:
    side = images.shape[2]
    crops = []
    for image in images:
        crop_side = int(torch.randint(round(0.7 * side), side, ()))
        y, x = torch.randint(side - crop_side + 1, (2,)).tolist()
        crop = image[None, :, y : y + crop_side, x : x + crop_side]
        crops.append(interpolate(crop, images.shape[2:], mode="bicubic", antialias=True))
    return torch.cat(crops)


def _add_noise(images: Tensor, sigma: float) -> Tensor:
    return (images + sigma * torch.randn(images.shape)).round().clamp(0, 255).byte()


def _recompress(images: Tensor, quality: int) -> Tensor:
    return torch.from_numpy(recompress(images.permute(0, 2, 3, 1).numpy(), "JPEG", quality)).permute(0, 3, 1, 2)


ALTERATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "shifted by up to 6 pixels": partial(_shift, max_offset=6),
    "cropped to 70% or more, and enlarged": _crop,
    "mirrored and tinted": lambda images: (0.7 * images.flip(3) + torch.tensor([60, 20, 0]).view(3, 1, 1)).byte(),
    "with noise of σ = 16": partial(_add_noise, sigma=16),
    "as a JPEG of quality 50": partial(_recompress, quality=50),
    "cropped, mirrored, noisy and recompressed": lambda images: _recompress(_add_noise(_crop(images).flip(3), 8), 75),
}
