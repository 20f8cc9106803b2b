"""Inpainting: the measurement is the pixels that are kept. Only the hole's surroundings go through the model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.data.formats.colour import from_srgb
from ddpm_hf.restoration.blocks import Block, around
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.linear import walk_for
from ddpm_hf.restoration.measurement import Measured, Measurement
from ddpm_hf.restoration.painter import Painter
from ddpm_hf.sampling import Chain, Solver

# Each takes two evaluations.
STEPS = 28


def own_solver(painter: Painter, steps: int | None) -> Solver:
    return walk_for(painter, steps or STEPS).solver(painter)


def inpaint(painter: Painter, pictures: Sequence[Canvas], hole: np.ndarray, solver: Solver) -> list[Canvas]:
    """Each picture with the true pixels of `hole` drawn afresh."""
    for picture in pictures:
        check_channels(picture, painter.channels)
    is_kept = ~hole[..., None]
    drafts = painter.sheets(pictures, lambda picture: _draft(picture, painter.channels, is_kept))
    unpainted = hole.copy()

    def draw(chain: Chain, block: Block) -> Tensor:
        is_known = torch.from_numpy(~unpainted[block.outer]).float().to(painter.device)
        measurement = Measurement.of_pixels(painter.read(drafts, block.outer), is_known)
        unpainted[block.core] = False
        guided = chain.guided_by(lambda denoiser: Measured(denoiser, measurement, probes=True))
        start = solver.process.marginal(measurement.values, solver.path[0])
        return guided.walk(start.sample(painter.noise(start.mean)), solver)

    painter.paint(drafts, around(hole, painter.shape), draw)
    originals = painter.sheets(pictures, lambda picture: picture)
    return [_pasted(draft, original, hole) for draft, original in zip(drafts, originals, strict=True)]


def check_channels(picture: Canvas, channels: int) -> None:
    """A grey model may paint in a colour picture, as the rest of that is kept."""
    if {picture.channels, channels} != {1, 3}:
        picture.check_channels(channels)


def _draft(picture: Canvas, channels: int, is_kept: np.ndarray) -> Canvas:
    return replace(picture.as_trained_on(channels).enlarged(), fixed=is_kept)


def _pasted(draft: Canvas, original: Canvas, hole: np.ndarray) -> Canvas:
    """`original` with the draft's bytes in the hole: opaque, and in its own units and colours."""
    result = original.enlarged()
    light, alpha, profile = result.values
    painted = from_srgb(draft.values.light[hole][None], profile)[0]
    if original.channels == 1:
        painted = painted.mean(1, keepdims=True)
    light[hole] = original.window.from_bytes(painted, light.dtype)
    if alpha is not None:
        alpha[hole] = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return result
