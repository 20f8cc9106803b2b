"""Choosing a dataset's intensity window, and checking that its images keep their levels in it."""

import warnings
from collections.abc import Sequence

import numpy as np

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data.survey import Survey
from ddpm_hf.data.window import MIN_BAND_FILL, MIN_LEVELS, UNIT_RANGES, Ranges, Window, choose_window
from ddpm_hf.errors import UserError, listing

# An image is an outlier if it exceeds the typical range by this many typical spans.
OUTLIER_DISTANCE = 4
# Outliers are excluded from the window if the typical image would otherwise keep fewer levels, and they are this rare.
MIN_TYPICAL_LEVELS, MAX_OUTLIER_FRACTION = 16, 0.1
# The fractions of the images that may collapse. A window that was given may be meant to blank out many slices.
MAX_COLLAPSED_FRACTION, MAX_COLLAPSED_FRACTION_IF_GIVEN = 0.5, 0.9


def asked_window(settings: SourceSettings) -> Window | None:
    if settings.window and settings.bit_depth:
        raise UserError("--bit-depth stands for a --window. Give one of them.")
    if settings.window:
        return Window.parse(settings.window)
    return Window.of_bits(settings.bit_depth) if settings.bit_depth else None


def choose_shared_window(settings: SourceSettings, surveys: Sequence[Survey], channel_count: int) -> Window:
    """Choose one window for all the splits, so that equal values stay equal. Bands in other units get their own."""
    band_count = max(survey.ranges.low.shape[1] for survey in surveys)
    statistics = [
        np.pad(survey.ranges, ((0, 0), (0, 0), (0, band_count - survey.ranges.low.shape[1])), constant_values=np.nan)
        for survey in surveys
    ]
    ranges = _select_used_bands(Ranges(*np.concatenate(statistics, 1)), channel_count)
    if asked := asked_window(settings):
        if (high := ranges.pool()[1]) > asked.white:
            raise UserError(
                f"A depth of {settings.bit_depth} bits would clip images that reach {high:g}. "
                "Give a higher --bit-depth, or a --window to clip them."
            )
        return asked
    lows, highs = np.transpose([_find_band_limits(*band) for band in zip(ranges.low.T, ranges.high.T, strict=True)])
    shared = choose_window(float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs)))
    spans = highs - lows
    if len(spans) == channel_count and ((spans > 0) & (spans < MIN_BAND_FILL * shared.span)).any():
        return Window.from_bands(list(map(choose_window, lows.tolist(), highs.tolist(), strict=True)))
    return shared


def find_unscalable_images(
    survey: Survey, window: Window, channel_count: int, names: Sequence[str], is_window_given: bool
) -> dict[int, str]:
    """Return why an image is in other units than the rest, by its row. Raise `UserError` if most images collapse."""
    ranges = _select_used_bands(survey.ranges, channel_count)
    if not window.fits_band_count(ranges.low.shape[1]):
        return {}  # Decoding reports it.
    lows, highs = np.fmin.reduce(ranges.low, 1), np.fmax.reduce(ranges.high, 1)
    rows: list[int] = survey.rows.tolist()
    has_contrast = (ranges.high > ranges.low).any(1)
    is_collapsed = has_contrast & (np.fmax.reduce(window.count_levels(ranges), 1) < MIN_LEVELS)
    is_saturated = window.is_saturated_by(ranges)
    allowed_fraction = MAX_COLLAPSED_FRACTION_IF_GIVEN if is_window_given else MAX_COLLAPSED_FRACTION
    if (lost_count := (is_collapsed | is_saturated).sum()) > allowed_fraction * (has_contrast | is_saturated).sum():
        extremes = dict.fromkeys(int(index) for index in (np.nanargmax(highs), np.nanargmin(lows)))
        culprits = [f"{names[rows[index]]} runs from {lows[index]:g} to {highs[index]:g}" for index in extremes]
        raise UserError(
            f"{lost_count} image(s) would keep under {MIN_LEVELS} levels, because {window.describe()}: "
            f"{listing(culprits)}.\nConvert the images to the same units, or give the range that matters as --window."
        )
    if is_window_given:
        return {}
    is_float = survey.columns["is_float"]
    is_other_type = is_float != (is_float[survey.columns["deep"]].mean() > 0.5)
    is_in_unit_range = (lows >= UNIT_RANGES[1].black) & (highs <= 1) & ~np.all(np.abs(window) <= 1)
    is_below = (ranges.median < np.subtract(window.black, window.span)).any(1)
    is_unscalable = is_saturated | is_below | (is_collapsed & (is_other_type | is_in_unit_range))
    return {
        rows[index]: f"it runs from {lows[index]:g} to {highs[index]:g}, and in the others {window.describe()}"
        for index in np.flatnonzero(is_unscalable)
    }


def describe_window(survey: Survey, window: Window, channel_count: int) -> list[str]:
    """Return the notes on what `window` does to these images."""
    notes = [f"In deep and float images, {window.describe()}. --window changes that."]
    ranges = _select_used_bands(survey.ranges, channel_count)
    if window.fits_band_count(ranges.low.shape[1]):
        is_clipped = ~window.contains(ranges.low, ranges.high) & (ranges.low <= ranges.high)
        if clipped_count := is_clipped.any(1).sum():
            notes.append(f"{clipped_count} image(s) reach past that window, and are clipped to it.")
    return notes


def _select_used_bands(ranges: Ranges, channel_count: int) -> Ranges:
    """All three bands of a color image count, even if it is converted to gray."""
    return ranges if ranges.low.shape[1] == 3 else ranges.select(np.s_[:, :channel_count])


def _find_band_limits(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    """Return one band's range over the images, without a few images that would take the levels of the others."""
    with warnings.catch_warnings(action="ignore"):  # Every image may be constant, or NaN.
        has_contrast = highs > lows
        typical_low, typical_high = np.median(lows[has_contrast]), np.median(highs[has_contrast])
        typical_span = np.median((highs - lows)[has_contrast])
        margin = OUTLIER_DISTANCE * typical_span
        is_outlier = (lows < typical_low - margin) | (highs > typical_high + margin)
        is_spoiled = 255 * typical_span < MIN_TYPICAL_LEVELS * (np.nanmax(highs) - np.nanmin(lows))
        if (
            is_spoiled
            and is_outlier.sum() <= max(1, MAX_OUTLIER_FRACTION * has_contrast.sum()) < has_contrast.sum() / 2
        ):
            lows, highs = lows[~is_outlier], highs[~is_outlier]
        return float(np.nanmin(lows)), float(np.nanmax(highs))
