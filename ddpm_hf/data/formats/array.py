"""An array as a picture. It has no alpha: each of its channels is data."""

from typing import IO

import numpy as np
from numpy.lib import format as npy

from ddpm_hf.config.choices import MAX_CHANNELS
from ddpm_hf.data.formats.stored import Stored, Unreadable, Values, check_size


def from_array(array: np.ndarray) -> Stored:
    check_array(array.shape, array.dtype)
    light = array[..., None] if array.ndim == 2 else np.moveaxis(array, channel_axis(array.shape), 2)
    return Stored.of(Values(light * np.uint8(255) if light.dtype == bool else light))


def from_npy(file: IO[bytes]) -> Stored:
    shape, _, dtype = read_npy_header(file)
    check_array(shape, dtype)
    file.seek(0)
    return from_array(npy.read_array(file, allow_pickle=False))


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran's order, and the type."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def is_picture(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) in (2, 3) and dtype.kind in "buif"


def is_one_picture(shape: tuple[int, ...]) -> bool:
    """As opposed to a stack of grey ones."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if not is_picture(shape, dtype):
        raise Unreadable(f"it is {dtype} of shape {shape}, and a picture is numbers in two or three dimensions")
    sides = list(shape)
    channels = sides.pop(channel_axis(shape)) if len(shape) == 3 else 1
    check_size(sides[0], sides[1], channels)


def channel_axis(shape: tuple[int, ...]) -> int:
    if (axis := evident_channel_axis(shape)) is None:
        raise Unreadable(f"its shape {shape} does not show whether the channels come first or last; save it as a TIFF")
    return axis


def evident_channel_axis(shape: tuple[int, ...]) -> int | None:
    """0 for (channels, height, width), and 2 for (height, width, channels)."""
    first, middle, last = shape
    if last in (1, 3):
        return 2
    if first in (1, 3):
        return 0
    if first != last and middle in (first, last):  # The picture is square.
        return 2 if middle == first else 0
    if min(first, last) <= MAX_CHANNELS and 2 * min(first, last) <= max(first, last):
        return 0 if first < last else 2
    return None
