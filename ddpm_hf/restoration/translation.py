"""Drawing a picture given another, with a model that was trained on pairs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from ddpm_hf.conditioning import Condition
from ddpm_hf.data.formats import Values
from ddpm_hf.data.inputs import get_resampling, resized, stretched
from ddpm_hf.data.label_maps import decode_labels
from ddpm_hf.data.window import BYTES, Window
from ddpm_hf.errors import UserError
from ddpm_hf.images import describe_channels
from ddpm_hf.pairing import Pairing
from ddpm_hf.restoration.blocks import Block, covering
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.painter import Painter
from ddpm_hf.sampling import Chain

SAMPLE_STEPS = 20
FAITHFUL_STEPS = 4
# An input may have this much, in the model's units. Values that lie further outside the window are kept.
INPUT_NOISE = 0.1


def required(pairing: Pairing | None) -> Pairing:
    if pairing is None:
        raise UserError(
            "This model was not trained on pairs. Train one that is, as `ddpm-hf train --input-dataset` does."
        )
    return pairing


def translate(painter: Painter, pictures: Sequence[Canvas], pairing: Pairing, window: str | None) -> list[Canvas]:
    """`window` is that of the images that the model draws."""
    size = pairing.size_for(pictures[0].size, painter.shape)
    pictures[0].check_result(size, painter.channels, painter.total_samples)
    sheets = painter.sheets(pictures, lambda picture: blank_result(picture, pairing, window, painter.channels, size))
    inputs = [_as_input(picture, pairing, size) for picture in pictures]

    def draw(chain: Chain, block: Block) -> Tensor:
        given = painter.read(inputs, block.outer, pairing.channels)
        chain = replace(chain, condition=chain.condition | Condition.of_input(given))
        solver = chain.options.solver(painter.generators if painter.num_samples else None)
        noise = painter.noise(given.new_empty(len(given), painter.channels, *block.size))
        return painter.continuing(chain, sheets, block).walk(noise, solver)

    painter.paint(sheets, covering(size, painter.shape, pairing.factor), draw, pairing.factor)
    if size[0] < pictures[0].size[0]:
        sheets = [sheet.resize(pictures[0].size, get_resampling(pairing.target_labels)) for sheet in sheets]
    return [decode_result(sheet, pairing) for sheet in sheets]


def decode_result(result: Canvas, pairing: Pairing) -> Canvas:
    """Return `result` with the training data's own values if it is a label map."""
    if (label_set := pairing.target_labels) is None:
        return result
    labels = decode_labels(result.values.light, label_set)
    window = (
        BYTES if labels.dtype == np.uint8 else Window(float(np.min(label_set.values)), float(np.max(label_set.values)))
    )
    return replace(result, values=Values(labels), window=window, palette=label_set.palette)


def blank_result(picture: Canvas, pairing: Pairing, window: str | None, channels: int, size: tuple[int, int]) -> Canvas:
    """Of the input's depth and scale if the pairs shared theirs, and otherwise in the units of the training images."""
    _check_channels(picture, pairing)
    if not pairing.target_labels and (pairing.made_by or (window and window == pairing.window)):
        picture = replace(picture, values=picture.values._replace(profile=None))  # The model draws in sRGB.
        factor = size[0] // picture.size[0]
        if picture.channels == channels and size == (factor * picture.size[0], factor * picture.size[1]):
            return picture.enlarged(factor, INPUT_NOISE)
        return picture.blank(channels, size)
    light = np.zeros((*size, channels), np.float32 if window else np.uint8)
    metadata = picture.scale_metadata(size).drop_value_units()
    return Canvas(Values(light), Window.parse(window) if window else BYTES, picture.name, metadata=metadata)


def _check_channels(picture: Canvas, pairing: Pairing) -> None:
    if picture.channels != pairing.channels and {picture.channels, pairing.channels} != {1, 3}:
        raise UserError(
            f"The model's inputs are in {describe_channels(pairing.channels)}, and {picture.name} is in "
            f"{describe_channels(picture.channels)}. Give a picture like those that it was trained on."
        )


def _as_input(picture: Canvas, pairing: Pairing, size: tuple[int, int]) -> Canvas:
    if pairing.made_by:  # The result keeps the alpha, so no background may show at its edges.
        picture = replace(picture, values=picture.fill_transparent_pixels().values._replace(alpha=None))
    pixels = stretched(picture.as_trained_on(pairing.channels).values.light, pairing.gain)
    return Canvas(Values(resized(pixels, size, get_resampling(pairing.input_labels))), BYTES)
