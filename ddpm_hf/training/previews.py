"""What a run draws to show how it is doing, from the same noise each time."""

from typing import NamedTuple

from PIL import Image
from torch import Tensor

from ddpm_hf.data import ImageSet
from ddpm_hf.images import image_grid, side_by_side, to_bytes, to_preview, to_unit
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.restoration import fidelity
from ddpm_hf.restoration.translation import FAITHFUL_STEPS
from ddpm_hf.runtime.seeds import image_generators

PREVIEW_STEPS = 15
TRIPLES_ACROSS = 4


class Preview(NamedTuple):
    samples: Tensor
    grid: Image.Image


def draw_preview(pipe: DDPMPaperPipeline, images: ImageSet, count: int, seed: int) -> Preview:
    """Samples. For pairs, each stands between an input from `images` and its target."""
    steps = min(PREVIEW_STEPS, len(pipe.process))
    if images.inputs is None:
        generators = image_generators(seed, range(count))
        drawn = pipe(count, generators, steps, "pt", sampler="fast", class_labels=pipe.classes.in_turn(count))[0]
        samples = to_bytes(drawn * 2 - 1).cpu()
        return Preview(samples, image_grid([to_preview(sample, pipe.has_alpha) for sample in samples]))
    pairs = images.evenly_spaced(count)
    samples = to_bytes(_translated(pipe, pairs, steps, seed))
    return Preview(samples, side_by_side([_inputs(pairs), samples, pairs[:]], 3 * min(TRIPLES_ACROSS, len(pairs))))


def pair_scores(pipe: DDPMPaperPipeline, pairs: ImageSet) -> dict[str, float]:
    """Of the faithful estimate."""
    steps = min(FAITHFUL_STEPS, len(pipe.process))
    mean = (_translated(pipe, pairs, steps, 0) + _translated(pipe, pairs, steps, 0, sign=-1)) / 2
    estimates, truth = to_bytes(mean) / 255, pairs[:] / 255
    return {
        "held_out_psnr": float(fidelity.psnr(estimates, truth).mean()),
        "held_out_ssim": float(fidelity.ssim(estimates, truth).mean()),
    }


def _translated(pipe: DDPMPaperPipeline, pairs: ImageSet, steps: int, seed: int, sign: int = 1) -> Tensor:
    """These inputs are already as the network sees them."""
    labels = [label for _, label in pairs.examples()] if pairs.class_names else None
    chain = pipe.chain(len(pairs), steps, "fast", class_labels=labels, input_image=to_unit(_inputs(pairs)))
    noise = pipe.noise(len(pairs), image_generators(seed, range(len(pairs))))
    return chain.walk(sign * noise, chain.options.solver()).cpu()


def _inputs(pairs: ImageSet) -> Tensor:
    assert pairs.inputs is not None
    return pairs.inputs[:]
