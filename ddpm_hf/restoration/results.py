"""What the methods return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from diffusers import ImagePipelineOutput
from PIL import Image
from torch import Tensor
lazy from matplotlib import colormaps

from ddpm_hf.data.formats.encoding import apply_png_palette
from ddpm_hf.images import OutputType, to_output, to_pil
from ddpm_hf.restoration.canvas import Canvas, Picture

type ResultType = OutputType | Literal["auto"]
# A heat map is at its hottest no lower than this many times its median, so an even one stays dark.
LEAST_CONTRAST = 3


@dataclass
class RestorationOutput(ImagePipelineOutput):
    """The results of a method that redraws pictures.

    Attributes:
        images: the results, picture by picture.
        uncertainty: with two or more samples, an array (height, width) for each picture. It is the samples' standard
            deviation, in the picture's units.

    Examples:
        >>> result = pipe.upscale("photo.png", num_samples=2)
        >>> result.images, result.uncertainty
    """

    uncertainty: list[np.ndarray] | None = None


@dataclass
class AnomalyOutput(ImagePipelineOutput):
    """The results of `anomaly_map`.

    Attributes:
        images: a heat map of each picture, as a PIL image.
        scores: an array (height, width) for each picture. Higher is less likely.

    Examples:
        >>> pipe.anomaly_map("photo.png").scores[0].max()
    """

    scores: list[np.ndarray] | None = None


def to_images(results: Sequence[Canvas], given: Sequence[Picture], output_type: ResultType) -> Any:
    """`given` has the picture that each result came from."""
    if output_type in ("auto", "pil"):
        return [_like(result, picture, output_type == "pil") for result, picture in zip(results, given, strict=True)]
    batch = [result.read(result.channels) for result in results]
    if len({x.shape for x in batch}) == 1:
        return to_output(torch.stack(batch), output_type)
    return [to_output(x[None], output_type)[0] for x in batch]


def _like(result: Canvas, given: Picture, as_bytes: bool) -> Any:
    if isinstance(given, Canvas):
        return result
    array = result.values.stacked()
    if array.dtype == np.uint8 and (as_bytes or array.shape[2] <= 4):
        image = to_pil(torch.from_numpy(array).permute(2, 0, 1))
        if result.values.profile:
            image.info["icc_profile"] = result.values.profile
        image.info.update(result.metadata.get_pillow_options().items())
        return apply_png_palette(image, result.palette) if result.palette else image
    if as_bytes:
        return to_output(result.read(result.channels)[None], "pil")[0]
    if isinstance(given, Tensor):
        tensor = torch.from_numpy(array).permute(2, 0, 1).contiguous()
        return tensor[0] if given.ndim == 2 and len(tensor) == 1 else tensor
    if isinstance(given, np.ndarray) and given.ndim == 3:
        return array
    array = array[..., 0] if array.shape[2] == 1 else array
    return Image.fromarray(array) if isinstance(given, Image.Image) and array.ndim == 2 else array


def uncertainty(samples: Sequence[Canvas]) -> np.ndarray:
    """The sums run over one sample at a time, so that no copy of them all is made."""
    mean = sum(sample.values.light.astype(np.float32) for sample in samples) / len(samples)
    squares = sum(np.square(sample.values.light - mean, dtype=np.float32) for sample in samples)
    return np.sqrt(np.mean(squares, 2) / (len(samples) - 1))


def heat_map(scores: np.ndarray, picture: Canvas | None = None) -> Image.Image:
    """From black through red to yellow, over a faint copy of the picture."""
    hottest = max(np.nanmax(scores), LEAST_CONTRAST * np.nanmedian(scores)) or 1
    heat = Image.fromarray(colormaps["inferno"](scores / hottest, bytes=True)[..., :3])
    if picture is None:
        return heat
    grey = Image.fromarray(picture.as_trained_on(1).values.light[..., 0])
    return Image.blend(heat, grey.convert("RGB"), 0.25)
