"""How a pair's input is made, and how it is shown to the network. Pictures here are (height, width, channels)."""

import numpy as np
from PIL import Image

from ddpm_hf.pairing import LabelSet, downscale_factor


def made_input(pixels: np.ndarray, made_by: str) -> np.ndarray:
    """For `--input-from`, at the size of `pixels`."""
    if made_by == "grey":
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    factor = downscale_factor(made_by)
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, -height % factor), (0, -width % factor), (0, 0)), "edge")
    small = resized(padded, (padded.shape[0] // factor, padded.shape[1] // factor), Image.Resampling.BICUBIC)
    return resized(small, padded.shape[:2])[:height, :width]


def get_resampling(label_set: LabelSet | None) -> int:
    """Interpolating between labels would invent others."""
    return Image.Resampling.NEAREST if label_set else Image.Resampling.LANCZOS


def stretched(pixels: np.ndarray, gain: int) -> np.ndarray:
    return pixels if gain == 1 else np.minimum(np.arange(256) * gain, 255).astype(np.uint8)[pixels]


def resized(light: np.ndarray, size: tuple[int, int], kernel: int = Image.Resampling.LANCZOS) -> np.ndarray:
    if light.shape[:2] == size:
        return light.copy()
    if kernel == Image.Resampling.NEAREST:  # By indexing, since float32 cannot hold every label.
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(light.shape, size, strict=False)
        )
        return light[rows[:, None], columns]
    bands = np.moveaxis(light if light.dtype == np.uint8 else light.astype(np.float32), 2, 0)
    result = np.stack([np.asarray(Image.fromarray(band).resize(size[::-1], kernel)) for band in bands], 2)
    if light.dtype.kind != "f" and light.dtype != np.uint8:
        result = result.round().clip(np.iinfo(light.dtype).min, np.iinfo(light.dtype).max)
    return result.astype(light.dtype, copy=False)
