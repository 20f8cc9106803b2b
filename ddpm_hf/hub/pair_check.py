"""The memorization check of an image-conditioned model.

An upscaler's output is close to its target by design. So an output counts as a copy only if it is also much closer to
a training image than the model gets on a pair that it has not seen.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from ddpm_hf.data import ImageSet, TrainingData, copies
from ddpm_hf.data.alignment import compute_distance
from ddpm_hf.hub.model import Model
from ddpm_hf.images import to_bytes, to_unit
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.seeds import image_generators

# A copy's distance is under this fraction of that of an unseen pair.
UNSEEN_DISTANCE_FRACTION = 0.6
# Held-out pairs differ in difficulty, so the easiest stand for them.
HELD_OUT_QUANTILE = 0.1


def find_pair_neighbors(
    pipe: Model, data: TrainingData, augment: Collection[str], sample_count: int, step_count: int
) -> copies.Neighbours | None:
    """Translate training inputs and search for copies. Return None if no unseen pair is available as a control."""
    train = data.train.distinct()
    pairs = train.evenly_spaced(sample_count)
    if (flip_axes := _find_untrained_flip(augment)) is not None:
        unseen_distances = compute_distance(_translate(pipe, pairs, step_count, flip_axes), pairs[:])
    elif data.held_out:
        held_out = data.held_out.evenly_spaced(sample_count)
        unseen_distances = compute_distance(_translate(pipe, held_out, step_count), held_out[:]).quantile(
            HELD_OUT_QUANTILE
        )
    else:
        return None
    neighbors = copies.pixel_neighbours([_translate(pipe, pairs, step_count)], train, augment)
    relative_distances = neighbors.scores / (UNSEEN_DISTANCE_FRACTION * unseen_distances).clamp(min=1e-6)
    return neighbors._replace(scores=torch.maximum(neighbors.closeness, relative_distances), threshold=1.0)


def _find_untrained_flip(augment: Collection[str]) -> tuple[int, ...] | None:
    """Return the axes of a flip that `augment` never produces."""
    if "turns" in augment and len(augment) > 1:
        return None
    if "hflip" not in augment:
        return (3,)
    return None if "vflip" in augment else (2,)


def _translate(pipe: Model, pairs: ImageSet, step_count: int, flip_axes: tuple[int, ...] = ()) -> Tensor:
    """Return one uint8 sample per pair. Inputs are flipped along `flip_axes`, and samples are flipped back."""
    samples = []
    for indices in torch.arange(len(pairs)).split(batch_size_for(pairs.shape, pipe.device)):
        batch = pairs.select(indices.numpy())
        assert batch.inputs is not None
        labels = [label for _, label in batch.examples()] if batch.class_names else None
        input_image = to_unit(batch.inputs[:].flip(flip_axes))
        chain = pipe.chain(len(batch), step_count, "fast", class_labels=labels, input_image=input_image)
        noise = pipe.noise(len(batch), image_generators(0, indices.tolist()))
        samples.append(to_bytes(chain.walk(noise, chain.options.solver())).cpu().flip(flip_axes))
    return torch.cat(samples)
