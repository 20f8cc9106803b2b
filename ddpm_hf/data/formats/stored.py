"""What every reader makes of a picture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ddpm_hf.config.choices import MAX_CHANNELS
from ddpm_hf.errors import UserError

MAX_PIXELS = 80_000_000
MAX_VALUES = 4 * MAX_PIXELS
TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels; cut it into parts"
# EXIF's and TIFF's orientations: whether to swap the axes, and then the steps down and across.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Unreadable(UserError):
    """Why an image cannot be used."""


class Unsupported(Unreadable):
    """The same, for a file that is known to be a picture."""


class Values(NamedTuple):
    """A picture's numbers, upright. A larger one is brighter, and NaN is no value."""

    light: np.ndarray
    """(height, width, channels)."""
    alpha: np.ndarray | None = None
    """(height, width), unsigned or from 0 to 1."""
    profile: bytes | None = None
    """The ICC profile of three channels."""

    def stacked(self) -> np.ndarray:
        """With any alpha as the last channel."""
        return self.light if self.alpha is None else np.dstack([self.light, self.alpha])

    def upright(self, orientation: int | None) -> Values:
        swaps, down, across = _ORIENTATIONS.get(orientation or 1, (False, 1, 1))

        def turned(array: np.ndarray) -> np.ndarray:
            return (array.swapaxes(0, 1) if swaps else array)[::down, ::across]

        return Values(turned(self.light), None if self.alpha is None else turned(self.alpha), self.profile)


@dataclass(frozen=True)
class Stored:
    """A picture that is open, and need not have been decoded."""

    height: int
    width: int
    channels: int
    load: Callable[[], Image.Image | Values]
    is_deep: bool = False
    """Whether its values are other than bytes. They then load as `Values`."""
    has_alpha: bool = False
    page_count: int = 1
    """The pages, slices or frames in the file. The other fields describe the first."""
    open_page: Callable[[int], Stored] | None = None
    """Opens the page at an index, while the file is open."""
    is_animation: bool = False
    """Whether the pages are the frames of an animation, and not a stack of images."""

    def __post_init__(self) -> None:
        check_size(self.height, self.width, self.channels)

    @classmethod
    def of(cls, values: Values) -> Stored:
        height, width, channels = values.light.shape
        return cls(
            height,
            width,
            channels,
            lambda: values,
            values.light.dtype != np.uint8,
            values.alpha is not None,
        )


def open_stack(open_page: Callable[[int], Stored], page_count: int) -> Stored:
    """Return the first page, with access to the others."""
    return replace(open_page(0), page_count=page_count, open_page=open_page)


def check_size(height: int, width: int, channels: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise Unsupported(TOO_LARGE)
    if channels > MAX_CHANNELS:
        raise Unsupported(
            f"it has {channels} channels, and the limit is {MAX_CHANNELS}; save fewer, "
            "or if it is a stack of pictures, give it alone as a .npy"
        )
    if height * width * channels > MAX_VALUES:
        raise Unsupported(f"it has more than {MAX_VALUES // 10**6} million values; cut it into parts")
    if not height * width * channels:
        raise Unreadable("it is empty")


def upright_size(height: int, width: int, orientation: int | None) -> tuple[int, int]:
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """For a file whose lowest value is white."""
    if values.dtype.kind == "f":
        return 1 - values
    return ~values if values.dtype.kind == "i" else 2**bits - 1 - values


def opacity(alpha: np.ndarray) -> np.ndarray:
    """From 0 to 1."""
    return (alpha / np.float32(1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)).clip(0, 1)
