"""Filling a folder with samples. Only the main process writes."""

import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
lazy import tifffile

from ddpm_hf.config.choices import SampleFormat
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.errors import UserError
from ddpm_hf.generation.drawing import Drawing
from ddpm_hf.generation.manifest import Manifest
from ddpm_hf.images import Shape, image_grid, to_pil, to_preview
from ddpm_hf.storage.names import ARCHIVE, MANIFEST, PARTS, SAMPLE_GRID, sample_index, sample_name
from ddpm_hf.storage.writer import Writer, writing

# They import `datasets`, which PNG output does not need.
lazy from ddpm_hf.data.arrays import count_rows, read_rows
lazy from ddpm_hf.data.formats import Values
lazy from ddpm_hf.data.formats.encoding import encode_tiff

logger = get_logger(__name__)
GRID_IMAGES = 64
GRID_PIXELS = 2**24
MOST_PNG_CHANNELS = 4
ARRAY = "arr_0"


def generate(
    drawing: Drawing, count: int, folder: Path, format: SampleFormat | None = None, overwrite: bool = False
) -> None:
    """Write images 0 … count − 1 to `folder`, with a grid. Those already there are kept."""
    team = drawing.team
    channels = drawing.shape[0]
    if format == "png" and channels > MOST_PNG_CHANNELS:
        raise UserError(f"A PNG cannot hold {channels} channels. Use --format tiff or npz.")
    has_alpha = drawing.pipe.has_alpha
    # A PNG's second or fourth channel would be taken for alpha.
    manifest = Manifest.of(drawing, format or ("png" if channels in (1, 3) or has_alpha else "tiff"))
    with ExitStack() as stack:
        samples = team.main_only(
            lambda: SampleFolder(stack.enter_context(writing(folder)), manifest, count, drawing.shape, has_alpha)
        )
        team.using(samples, lambda samples: samples.prepare(overwrite))
        logger.info("Sampling: %s.", manifest.sampling)
        missing, total = (samples.missing(), count - samples.count_kept()) if samples else ((), 0)
        for indices, pixels in drawing.batches(missing, total):
            if samples:
                samples.add(indices, pixels, has_renoised=drawing.renoised > 0)
        team.using(samples, SampleFolder.finish)


class SampleFolder:
    def __init__(self, writer: Writer, manifest: Manifest, count: int, shape: Shape, has_alpha: bool) -> None:
        self.writer, self.manifest, self.count, self.shape = writer, manifest, count, shape
        self.has_alpha = has_alpha
        self.suffix = ".tif" if manifest.tiff or shape[0] > MOST_PNG_CHANNELS else ".png"
        self.folder = writer.folder
        self.prefix = PARTS if manifest.npz else ""
        self.packed = 0
        """The images in an archive that an earlier job finished."""
        self.present: set[int] = set()

    def prepare(self, overwrite: bool) -> None:
        """Refuse to mix these samples with others, or to replace a file that is not one of them."""
        earlier = [name for name in self.writer.ledger.entries if _is_result(name)]
        has_samples = any((self.folder / name).exists() for name in earlier)
        if not has_samples:  # `rm samples/*` leaves the ledger.
            self.writer.ledger.forget([*earlier, *([] if _is_manifest(self.folder) else [MANIFEST])])
        in_the_way = [self._name(index) for index in self._on_disk()]
        self.writer.check([MANIFEST, SAMPLE_GRID, *([ARCHIVE] if self.manifest.npz else []), *in_the_way])
        if overwrite:
            self.writer.remove(earlier)
        elif has_samples:
            self._require_same_settings()
        self._write_manifest()
        self.present = {index for index in self._on_disk() if (self.folder / self._name(index)).stat().st_size}
        if self.manifest.npz and self.writer.ledger.owns(ARCHIVE):
            self.packed = count_rows(self.folder / ARCHIVE, ARRAY)
        if self.count_kept():
            logger.info("Keeping the images that are already in %s.", self.folder)

    def count_kept(self) -> int:
        return min(self.count, self.packed + sum(index >= self.packed for index in self.present))

    def missing(self) -> Iterator[int]:
        return (index for index in range(self.packed, self.count) if index not in self.present)

    def add(self, indices: list[int], pixels: np.ndarray, has_renoised: bool) -> None:
        if has_renoised and not self.manifest.renoised:
            self.manifest.renoised = True
            self._write_manifest()
        with self.writer.stage(checksums=True, sync=False) as stage:
            (stage / self.prefix).mkdir(exist_ok=True)
            for index, image in zip(indices, pixels, strict=True):
                _write_image(image, stage / self._name(index), self.has_alpha)

    def finish(self) -> None:
        shown = max(1, min(GRID_IMAGES, GRID_PIXELS // (self.shape[1] * self.shape[2])))
        with self.writer.stage(checksums=True) as stage:
            with closing(self._images()) as images:  # Windows cannot replace the archive while it is open.
                previews = [
                    to_preview(torch.tensor(pixels).permute(2, 0, 1), self.has_alpha)
                    for pixels in islice(images, shown)
                ]
            image_grid(previews).save(stage / SAMPLE_GRID)
            if self.manifest.npz and self.packed < self.count:
                self._pack(stage / ARCHIVE)
        if self.manifest.npz:
            self.writer.remove([name for name in self.writer.ledger.entries if name.startswith(PARTS)])
            with suppress(OSError):
                (self.folder / PARTS).rmdir()

    def _write_manifest(self) -> None:
        with self.writer.stage() as stage:
            self.manifest.write(stage)

    def _name(self, index: int) -> str:
        return self.prefix + sample_name(index, self.suffix)

    def _on_disk(self) -> list[int]:
        """The wanted indices whose names are taken."""
        indices = (sample_index(path.name) for path in (self.folder / self.prefix).glob(f"*{self.suffix}"))
        return sorted(index for index in indices if index is not None and index < self.count)

    def _require_same_settings(self) -> None:
        before = Manifest.read(self.folder)
        changed = self.manifest.differences(before) if before else []
        if changed or not before:
            what = f"samples that differ in {', '.join(changed)}" if before else f"samples, and no {MANIFEST}"
            same = (
                f" To add to them, give --sampler {before.sampling.sampler}." if before and "sampler" in changed else ""
            )
            advice = f"Choose another --output-dir, or add --overwrite.{same}"
            raise UserError(f"{self.folder} already holds {what}. {advice}")
        self.manifest.renoised = before.renoised

    def _images(self) -> Generator[np.ndarray]:
        """Each is (height, width, channels)."""
        if self.packed:
            yield from read_rows(self.folder / ARCHIVE, ARRAY)
        for index in range(self.packed, self.count):
            yield np.atleast_3d(_read_image(self.folder / self._name(index)))

    def _pack(self, path: Path) -> None:
        """The layout that other evaluation tools read: one (N, H, W, C) array called arr_0."""
        header = {"descr": "|u1", "fortran_order": False, "shape": (self.count, *self.shape[1:], self.shape[0])}
        with zipfile.ZipFile(path, "w") as archive, archive.open(f"{ARRAY}.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for pixels in self._images():
                file.write(pixels.tobytes())


def _is_result(name: str) -> bool:
    return name in (SAMPLE_GRID, ARCHIVE) or sample_index(name.removeprefix(PARTS)) is not None


def _is_manifest(folder: Path) -> bool:
    try:
        return Manifest.read(folder) is not None
    except ValueError:
        return False


def _write_image(pixels: np.ndarray, path: Path, has_alpha: bool) -> None:
    if path.suffix == ".tif":
        image = pixels.transpose(1, 2, 0)
        path.write_bytes(encode_tiff(Values(image[..., :-1], image[..., -1]) if has_alpha else Values(image)))
    else:
        to_pil(torch.from_numpy(pixels)).save(path)


def _read_image(path: Path) -> np.ndarray:
    if path.suffix == ".tif":
        return tifffile.imread(path)
    with Image.open(path) as image:
        return np.asarray(image)
