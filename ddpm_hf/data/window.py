"""Which values of deep and float data are black and white."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ddpm_hf.data.formats import Unreadable

# So many of a picture's darkest and brightest pixels may be faults of the sensor.
OUTLIER_SHARE, FEWEST_OUTLIERS = 0.001, 3
# Data that spans less of its format's range than this is stretched, so as to use the 256 levels.
LEAST_FILL = 0.75
# Bytes lose no levels in their own range, so only very faint ones are stretched.
LEAST_FILL_OF_BYTES = 0.25
# Arithmetic leaves floats a little past the ends of their range.
SLACK = 0.01
# The means of squares of this side keep a quarter of the noise, which may still take them this far.
SQUARE, NOISE_SLACK = 4, 0.15
# Maps mark a missing value with the largest float, whether or not a tag says so.
NO_DATA = 1e38
# A range that fills less of a unit range than this is stretched, and so is a band that fills less of a shared one.
MIN_UNIT_FILL, MIN_BAND_FILL = 1 / 8, 1 / 16
# An image with fewer of the 256 levels than this has collapsed.
MIN_LEVELS = 4
# An extreme value marks missing data if its distance from the other values is this many times their span.
SENTINEL_GAP, MIN_VALUES_BESIDE_SENTINEL = 8, 16


class Window(NamedTuple):
    """Each end is one number, or a tuple with one for each band. Bands are the last axis of an array."""

    black: Any
    white: Any

    def __str__(self) -> str:
        """As the flag takes it, with every digit."""
        return ";".join(",".join(str(end).removesuffix(".0") for end in band) for band in self.bands)

    def describe(self) -> str:
        text = "; ".join(f"{band.black:g} is black and {band.white:g} is white" for band in self.bands)
        return text if len(self.bands) == 1 else f"band by band, {text}"

    @classmethod
    def parse(cls, text: str) -> Window:
        return cls.from_bands([cls(*map(float, band.split(","))) for band in text.split(";")])

    @classmethod
    def from_bands(cls, bands: Sequence[Window]) -> Window:
        return bands[0] if len(bands) == 1 else cls(*zip(*bands, strict=True))

    @classmethod
    def of_bits(cls, bits: int) -> Window:
        return cls(0.0, 2.0**bits - 1)

    @property
    def bands(self) -> list[Window]:
        return list(map(Window, self.black, self.white, strict=True)) if isinstance(self.black, tuple) else [self]

    @property
    def span(self) -> Any:
        return np.subtract(self.white, self.black) if isinstance(self.black, tuple) else self.white - self.black

    def fits_band_count(self, band_count: int) -> bool:
        return len(self.bands) in (1, band_count)

    def contains(self, low: Any, high: Any) -> np.ndarray:
        """Return, elementwise, whether the ranges from `low` to `high` lie in this window."""
        slack = SLACK * self.span
        return (np.subtract(self.black, slack) <= low) & (high <= np.add(self.white, slack))

    def holds(self, low: Any, high: Any) -> bool:
        return bool(self.contains(low, high).all())

    def count_levels(self, ranges: Ranges) -> np.ndarray:
        """Return how many of the 256 levels each band of `ranges` spans."""
        overlap = np.minimum(ranges.high, self.white) - np.maximum(ranges.low, self.black)
        return 255 * overlap.clip(min=0) / self.span

    def is_saturated_by(self, ranges: Ranges) -> np.ndarray:
        """Return whether most pixels of a band are far above white. Far below black is normal: air in a CT scan is."""
        return (ranges.median > self.white + self.span / 2).any(-1)

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Map black to −1 and white to 1, without clipping."""
        return (values - self.black) * (2 / self.span) - 1

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """NaN becomes black."""
        scaled = np.subtract(values, self.black, dtype=np.result_type(values.dtype, np.float32))
        with np.errstate(over="ignore"):
            scaled *= 255 / self.span
        return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)

    def from_bytes(self, pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = pixels * (self.span / 255) + self.black
        if dtype.kind != "f":
            values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype)


class Ranges(NamedTuple):
    """Statistics without outliers, as arrays whose last axis is the band. They are NaN for a band with no values."""

    low: np.ndarray
    median: np.ndarray
    high: np.ndarray

    def pool(self) -> tuple[float, float]:
        """Return the lowest and the highest value of all."""
        return float(np.fmin.reduce(self.low, None)), float(np.fmax.reduce(self.high, None))

    def select(self, index: Any) -> Ranges:
        return Ranges(self.low[index], self.median[index], self.high[index])

    def merge_images(self) -> Ranges:
        """Reduce (images, bands) to (bands,)."""
        with warnings.catch_warnings(action="ignore"):  # A band may be NaN in every image.
            return Ranges(np.nanmin(self.low, 0), np.nanmedian(self.median, 0), np.nanmax(self.high, 0))


BYTES = Window.of_bits(8)
UNIT_RANGES = (Window(0.0, 1.0), Window(-1.0, 1.0))


def measure_ranges(pixels: np.ndarray) -> Ranges:
    """Measure each band of (height, width, channels) `pixels`."""
    return Ranges(*np.transpose([_measure_band(band) for band in np.moveaxis(pixels, 2, 0)]))


def _measure_band(band: np.ndarray) -> tuple[float, float, float]:
    values = band[np.abs(band) < np.float32(NO_DATA)] if band.dtype.kind == "f" else band.flatten()
    if not values.size:
        return math.nan, math.nan, math.nan
    outlier_count = max(FEWEST_OUTLIERS, int(OUTLIER_SHARE * band.size))
    low, median, high = _find_order_statistics(values, outlier_count)
    for is_other in (values > low, values < high):
        if (other_values := values[is_other]).size:
            other_low, other_median, other_high = _find_order_statistics(other_values, outlier_count)
            is_far = high - low > (SENTINEL_GAP + 1) * (other_high - other_low)
            if is_far and len(np.unique(other_values)) >= MIN_VALUES_BESIDE_SENTINEL:
                return other_low, other_median, other_high
    return low, median, high


def _find_order_statistics(values: np.ndarray, outlier_count: int) -> tuple[float, float, float]:
    margin = outlier_count if values.size > 8 * outlier_count else 0
    indices = [margin, values.size // 2, values.size - 1 - margin]
    values.partition(indices)
    low, median, high = values[indices].astype(float).tolist()
    return low, median, high


def evident_window(low: float, high: float) -> Window | None:
    """For pictures that stand for bytes: floats in [0, 1] or [−1, 1], or any numbers in [0, 255]."""
    return next((window for window in (*UNIT_RANGES, BYTES) if window.holds(low, high)), None)


def choose_input_window(ranges: Ranges, training_window: Window | None) -> Window:
    """Choose the window of a model's input, or of samples that are compared with data of `training_window`."""
    low, high = ranges.pool()
    evident = evident_window(low, high)
    is_faint = evident is not None and 0 < 255 * (high - low) / evident.span < 2 * MIN_LEVELS
    own_window = choose_window(low, high) if evident is None or is_faint else evident
    if training_window is None or not training_window.fits_band_count(len(ranges.low)):
        return own_window
    if training_window in UNIT_RANGES:
        is_in_other_units = low < training_window.black - 0.5 or high > training_window.white + 0.5
        return own_window if is_in_other_units or is_faint else training_window
    unit = UNIT_RANGES[0]
    # A pipeline gives floats in [0, 1], whatever the units of its training data.
    if unit.holds(low, high) and not (unit.holds(*map(np.array, training_window)) and training_window.holds(low, high)):
        return own_window
    if training_window.is_saturated_by(ranges):
        raise Unreadable(
            f"its values run from {low:g} to {high:g}, and for this model {training_window.describe()}; "
            f"give its own range as --window {own_window}"
        )
    is_collapsed = high > low and training_window.count_levels(ranges).max() < MIN_LEVELS
    return evident if evident and is_collapsed else training_window


def window_of_picture(light: np.ndarray, choose: Callable[[Ranges], Window]) -> Window:
    """`choose` is given the picture's ranges, without any noise that takes floats past the ends of a unit range."""
    height, width, _ = light.shape
    ranges = measure_ranges(light)
    if light.dtype.kind == "f" and min(height, width) >= SQUARE:
        squares = sliding_window_view(light, (SQUARE, SQUARE), (0, 1))[::SQUARE, ::SQUARE]
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = measure_ranges(squares.mean((3, 4), dtype=np.float32)).pool()
        for black, white in UNIT_RANGES:
            if black - NOISE_SLACK <= low and high <= white + NOISE_SLACK:
                return choose(Ranges(*(values.clip(black, white) for values in ranges)))
    return choose(ranges)


def choose_window(low: float, high: float) -> Window:
    """For a dataset whose pictures' robust ranges reach from `low` to `high`."""
    if math.isnan(low):
        return UNIT_RANGES[0]
    if unit := next((window for window in UNIT_RANGES if window.holds(low, high)), None):
        return Window(low, high) if 0 < high - low < MIN_UNIT_FILL * unit.span else unit
    of_format = Window.of_bits(max(8, int(max(high, 0)).bit_length()))
    least_fill = LEAST_FILL_OF_BYTES if of_format == BYTES else LEAST_FILL
    if low >= 0 and not 0 < high - low < least_fill * of_format.white:
        return of_format
    return Window(low, high if high > low else low + 1)
