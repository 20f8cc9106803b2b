"""The GeoTIFF tags that tie an image's pixels to the ground."""

from collections.abc import Mapping
from typing import Any

import numpy as np

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, KEY_DIRECTORY, RPC_COEFFICIENTS = 33550, 33922, 34264, 34735, 50844
DOUBLE_PARAMETERS, ASCII_PARAMETERS = 34736, 34737
# Each tag's type, as `struct` names it.
TAG_TYPES = {
    PIXEL_SCALE: "d",
    TIEPOINTS: "d",
    TRANSFORMATION: "d",
    KEY_DIRECTORY: "H",
    DOUBLE_PARAMETERS: "d",
    ASCII_PARAMETERS: "s",
    RPC_COEFFICIENTS: "d",
}
# GTRasterTypeGeoKey, with the value that puts raster coordinates at pixel centers.
_PIXEL_IS_POINT = [1025, 0, 1, 2]


def scale_tags(tags: Mapping[int, Any], factors: tuple[float, float]) -> dict[int, Any]:
    """Return `tags` for an image of the same area with `factors` times the pixels along x and y."""
    scale = np.array(factors)
    center_shift = (scale - 1) / 2
    is_point = _PIXEL_IS_POINT in np.reshape(tags.get(KEY_DIRECTORY, ()), (-1, 4)).tolist()
    shift = center_shift if is_point else np.zeros(2)
    arrays = {code: np.array(value, float).ravel() for code, value in tags.items() if TAG_TYPES.get(code) == "d"}
    if PIXEL_SCALE in arrays:
        arrays[PIXEL_SCALE][:2] /= scale
    if TIEPOINTS in arrays:
        raster_points = arrays[TIEPOINTS].reshape(-1, 6)[:, :2]
        raster_points[:] = raster_points * scale + shift
    if TRANSFORMATION in arrays:
        matrix = arrays[TRANSFORMATION].reshape(4, 4)
        matrix[:, :2] /= scale
        matrix[:, 3] -= matrix[:, :2] @ shift
    if RPC_COEFFICIENTS in arrays:  # The offsets and scales of the line and the sample, which count pixel centers.
        coefficients = arrays[RPC_COEFFICIENTS]
        coefficients[[3, 2]] = coefficients[[3, 2]] * scale + center_shift
        coefficients[[8, 7]] *= scale
    return dict(tags) | {code: array.tolist() for code, array in arrays.items()}
