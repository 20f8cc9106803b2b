"""The usual codecs, to compare with."""

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddpm_hf.images import to_pil


class Classical(NamedTuple):
    format: str
    variants: list[dict[str, Any]]
    """Pillow's options that give its smallest files."""
    header_bytes: Callable[[bytes], int]
    """All of a file but the coded picture."""

    def trials(self, pixels: Tensor, qualities: range) -> Iterator[tuple[bytes, Tensor]]:
        """A file for each setting, with the bytes of the picture that it decodes to."""
        image = to_pil(pixels)
        for options in self.variants:
            for quality in qualities:
                file = io.BytesIO()
                image.save(file, self.format, quality=quality, **options)
                decoded = np.atleast_3d(np.array(Image.open(file).convert(image.mode)))
                yield file.getvalue(), torch.from_numpy(decoded).permute(2, 0, 1)


def _jpeg_header(data: bytes) -> int:
    """The tables, the header of the scan, and the mark at the end."""
    scan = data.rindex(b"\xff\xda") + 2
    return scan + int.from_bytes(data[scan : scan + 2]) + 2


_SUBSAMPLINGS = ("4:2:0", "4:4:4")
CODECS = {
    "JPEG": Classical("JPEG", [{"optimize": True, "subsampling": each} for each in _SUBSAMPLINGS], _jpeg_header),
    # After the chunk's name come its length and the ten bytes of the frame's header.
    "WebP": Classical("WEBP", [{"method": 6}], lambda data: data.index(b"VP8 ") + 18),
    "AVIF": Classical(
        "AVIF",
        [{"speed": 4, "subsampling": each, "advanced": {"tune": "psnr"}} for each in _SUBSAMPLINGS],
        lambda data: data.index(b"mdat") + 4,
    ),
}
