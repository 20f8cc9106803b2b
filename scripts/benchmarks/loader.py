"""The loader's speed and memory as the dataset grows."""

import os
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import psutil
import torch

from benchmarks.harness import seconds, table
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_training_data
from ddpm_hf.data.formats import Values
from ddpm_hf.data.formats.encoding import encode_tiff
from ddpm_hf.training.batches import batch_indices

BATCH, BATCHES = 128, 500


def scaling(options: Namespace) -> None:
    """Shuffled batches of 128 images of 32×32, on one core. Memory leaves out mapped files."""
    kinds: list[tuple[str, Callable[[int, Path], Path], int, str]] = [
        ("RGB images in a `.npy`", _write_array, 50_000, "center"),
        ("16-bit TIFFs of five channels", partial(_write_tiffs, (32, 32, 5)), 1000, "center"),
        ("16-bit RGB TIFFs of 2048×2048, as patches", partial(_write_tiffs, (2048, 2048, 3)), 10, "random"),
    ]
    rows = [
        _row(f"{count:,} {name}", partial(write, count), crop)
        for name, write, usual, crop in kinds
        for count in (usual, 10 * usual)
    ]
    table(["Data", "First start", "Later starts", "Images a second", "Peak memory"], rows)


def _write_array(count: int, folder: Path) -> Path:
    path, random = folder / "images.npy", np.random.default_rng(0)
    for part in np.array_split(np.lib.format.open_memmap(path, "w+", np.uint8, (count, 32, 32, 3)), 100):
        part[:] = random.integers(0, 256, part.shape, np.uint8)
    return path


def _write_tiffs(shape: tuple[int, int, int], count: int, folder: Path) -> Path:
    path, random = folder / "images", np.random.default_rng(0)
    path.mkdir()
    for index in range(count):
        (path / f"{index}.tif").write_bytes(encode_tiff(Values(random.integers(0, 4096, shape, np.uint16))))
    return path


def _row(name: str, write: Callable[[Path], Path], crop: str) -> list[str]:
    with TemporaryDirectory() as folder, patch.dict(os.environ, HF_DATASETS_CACHE=folder):
        settings = DataSettings.of({"dataset": write(Path(folder)), "crop": crop, "resolution": 32})
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            worker, peak = psutil.Process(pool.submit(os.getpid).result()), 0
            result = pool.submit(_measure, settings)
            while not result.done():
                memory = worker.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
                time.sleep(0.02)
        return [name, *result.result(), f"{peak / 2**20:.0f} MB"]


def _measure(settings: DataSettings) -> list[str]:
    torch.set_num_threads(1)
    starts = [f"{seconds(lambda: load_training_data(settings)):.1f} s" for _ in range(2)]
    images, random = load_training_data(settings).train, np.random.default_rng(0)

    def draw() -> None:
        for step in range(BATCHES):
            images.for_training(batch_indices(0, step, BATCH, len(images)).numpy(), random.random((BATCH, 2)))

    return [*starts, f"{BATCH * BATCHES / seconds(draw):,.0f}"]
