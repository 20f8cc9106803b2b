"""The input of each image. It goes along in the `ImageSet`, so that splits, crops and flips keep a pair together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ddpm_hf.config.choices import MAX_FACTOR
from ddpm_hf.config.settings import SIDE_BY_SIDE, DataSettings, SourceSettings
from ddpm_hf.data import cache, version2
from ddpm_hf.data.decoding import Decoding, load_values
from ddpm_hf.data.formats import Stored, Unreadable, Values
from ddpm_hf.data.given import Tables
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.inputs import get_resampling, made_input, resized
from ddpm_hf.data.label_maps import encode_source, find_label_set
from ddpm_hf.data.levels import asked_window, choose_shared_window, find_unscalable_images
from ddpm_hf.data.locating import open_splits
from ddpm_hf.data.matching import partners
from ddpm_hf.data.reading import read_split
from ddpm_hf.data.source import Source, Splits, fingerprint, map_splits
from ddpm_hf.data.survey import Survey
from ddpm_hf.errors import UserError, listing
from ddpm_hf.images import Shape
from ddpm_hf.pairing import Pairing, downscale_factor

# A pair's proportions may differ by this share, from rounding.
PROPORTION_SLACK = 0.03


def read_examples(
    settings: SourceSettings,
    splits: Splits,
    name: str,
    companions: Sequence[str],
    shape: Shape | None = None,
    labelled: bool = False,
    limit: int | None = None,
    *,
    tables: Tables | None,
    known: Pairing | None,
) -> ImageSet:
    """`read_split`, with any inputs. Without a `known` pairing, the data decides how both sides are read."""
    read_targets = partial(
        read_split, settings, name=name, companions=companions, shape=shape, labelled=labelled, limit=limit
    )
    is_side_by_side = settings.input_from in SIDE_BY_SIDE
    if not (settings.input_dataset or settings.input_column or is_side_by_side):
        settings.refuse(["input_window"], "without --input-dataset or --input-column")
    if settings.input_from:
        settings.refuse(["input_dataset", "input_column"], "with --input-from")
    if settings.input_from and not is_side_by_side:
        return _with_made(read_targets(splits), settings.input_from)
    if not settings.has_inputs:
        if known:
            raise UserError(
                "This model draws an image given another. Give those with --input-dataset or --input-column."
            )
        return read_targets(splits)

    input_settings = _settings_of_inputs(settings)
    if is_side_by_side:
        input_half = SIDE_BY_SIDE.index(str(settings.input_from))
        input_splits = map_splits(splits, partial(_crop_half, input_half))
        splits = map_splits(splits, partial(_crop_half, 1 - input_half))
    else:
        input_splits = _open_inputs(input_settings, None if settings.input_dataset else tables)
    input_source = input_splits[_split_for(name, splits, input_splits)]
    input_rows = _match_rows(splits[name], input_source)
    pairing = known or _infer_labels(settings, splits, input_splits, [name, *companions], shape)
    factor = _find_trim_factor(splits[name], input_source, input_rows) if settings.data_rules > 2 else 1
    splits = map_splits(splits, lambda source: encode_source(_trim(source, factor), pairing.target_labels))
    images = read_targets(splits, resampling=get_resampling(pairing.target_labels))
    if known is None:
        pairing = _infer_input_window(pairing, settings, input_source, splits[name], images)

    is_whole = settings.crop == "random"
    # A whole picture may be smaller than a patch until it is enlarged.
    input_shape = (pairing.channels, 1, 1) if is_whole else (pairing.channels, *images.shape[1:])
    resampling = get_resampling(pairing.input_labels)
    input_settings = input_settings.model_copy(update={"window": pairing.window})
    encoded_inputs = version2.apply_gain(encode_source(input_source, pairing.input_labels), pairing.gain)
    inputs = read_split(input_settings, {name: encoded_inputs}, name, [], input_shape, resampling=resampling)
    is_alike = len(splits) == len(input_splits) and len(images) + len(images.unreadable) == splits[name].size
    images, inputs = _matched(images, inputs, input_rows, settings.skip_unreadable, is_alike)
    sizes, targets = _stored_sizes(input_source)[inputs.rows], _stored_sizes(splits[name])[images.rows]
    pairing = known or replace(pairing, zoom=_zoom(sizes, targets, images, settings))
    _check_sizes(images, targets, sizes, pairing.zoom if is_whole else None)
    inputs = replace(inputs, shape=(pairing.channels, *images.shape[1:]))
    if is_whole and pairing.zoom != 1:
        inputs = _mapped(
            inputs, lambda pixels: resized(pixels, pairing.size_for(pixels.shape[:2], input_shape), resampling), pairing
        )
    for side, label_set in (("inputs", pairing.input_labels), ("images", pairing.target_labels)):
        if label_set:
            images.notes.append(f"The {side} are label maps with {len(label_set.values)} labels.")
    return replace(images, inputs=inputs, pairing=pairing)


def _with_made(images: ImageSet, made_by: str) -> ImageSet:
    channels = images.shape[0]
    if made_by == "grey" and channels != 3:
        raise UserError("--input-from grey needs colour images. Give some, or choose other inputs.")
    window = images.window and str(images.window)
    pairing = Pairing(1 if made_by == "grey" else channels, made_by, window, zoom=downscale_factor(made_by))
    inputs = _mapped(images, lambda pixels: made_input(pixels, made_by), pairing)
    return replace(images, inputs=inputs, pairing=pairing)


def _infer_labels(
    settings: SourceSettings, splits: Splits, input_splits: Splits, names: Sequence[str], shape: Shape | None
) -> Pairing:
    """Find the label sets of both sides over the splits `names`. A window that is given marks intensities."""
    targets = [splits[name] for name in names]
    inputs = [input_splits[_split_for(name, splits, input_splits)] for name in names]
    input_channels = Survey(inputs[0]).channels
    target_channels = shape[0] if shape else getattr(settings, "channels", None) or Survey(targets[0]).channels
    if settings.data_rules <= 2:
        return Pairing(input_channels)
    return Pairing(
        input_channels,
        input_labels=None if settings.input_window else find_label_set(inputs, input_channels),
        target_labels=None if asked_window(settings) else find_label_set(targets, target_channels),
    )


def _crop_half(index: int, source: Source) -> Source:
    def crop(stored: Stored) -> Stored:
        if stored.width % 2:
            raise Unreadable(f"its width {stored.width} is odd, so it does not hold two images side by side")
        return _crop(stored, np.s_[:, index * stored.width // 2 : (index + 1) * stored.width // 2])

    return source.transform(crop, "half", index)


def _find_trim_factor(targets: Source, inputs: Source, input_rows: np.ndarray) -> int:
    """Return the factor by which the inputs were shrunk if that rounded some of their sides down, or else 1."""
    target_sizes, input_sizes = (
        _stored_sizes(targets)[input_rows >= 0],
        _stored_sizes(inputs)[input_rows[input_rows >= 0]],
    )
    is_readable = (target_sizes * input_sizes).all(1)
    target_sizes, input_sizes = target_sizes[is_readable], input_sizes[is_readable]
    factor = max(1, int(np.min(target_sizes // input_sizes, initial=MAX_FACTOR + 1)))
    return factor if (target_sizes // factor == input_sizes).all() and (target_sizes % factor).any() else 1


def _trim(source: Source, factor: int) -> Source:
    def crop(stored: Stored) -> Stored:
        return _crop(stored, np.s_[: stored.height // factor * factor, : stored.width // factor * factor])

    return source if factor == 1 else source.transform(crop, "trim", factor)


def _crop(stored: Stored, region: tuple[slice, slice]) -> Stored:
    pixels, alpha, profile = load_values(stored, in_srgb=True)
    return Stored.of(Values(pixels[region], None if alpha is None else alpha[region], profile))


def _open_inputs(reading: SourceSettings, tables: Tables | None) -> Splits:
    try:
        return open_splits(reading, tables)
    except UserError as error:
        raise UserError(str(error).replace("--image-column", "--input-column")) from None


def _settings_of_inputs(settings: SourceSettings) -> SourceSettings:
    shared = settings.model_dump(include={"crop", "background", "skip_unreadable"})
    shared["data_rules"] = max(settings.data_rules, 2)  # Version 1 had no pairs.
    if not settings.input_dataset:
        where = settings.model_dump(include={"dataset", "dataset_config", "dataset_revision", "split"})
        return DataSettings.of(shared | where | {"image_column": settings.input_column})
    images, inputs = (Path(place or "").resolve() for place in (settings.dataset, settings.input_dataset))
    if settings.dataset and (inputs.is_relative_to(images) or images.is_relative_to(inputs)):
        raise UserError("One of --dataset and --input-dataset holds the other. Give two folders side by side.")
    return DataSettings.of(shared | {"dataset": settings.input_dataset, "image_column": settings.input_column})


def _split_for(split: str, splits: Splits, input_splits: Splits) -> str:
    """One folder of inputs may serve all the splits, if no name is in two of them."""
    if len(input_splits) > 1:
        if split not in input_splits:
            raise UserError(f"The inputs have no split {split!r}. Lay them out as the images are.")
        return split
    if len(splits) > 1:
        stems = [{Path(name).stem.casefold() for name in source.list_keys()} for source in splits.values()]
        if repeated := [stem for stem, count in Counter(chain(*stems)).items() if count > 1]:
            raise UserError(f"Two splits have an image called {min(repeated)}. Split the inputs as the images are.")
    return next(iter(input_splits))


def _infer_input_window(
    pairing: Pairing, settings: SourceSettings, input_source: Source, target_source: Source, images: ImageSet
) -> Pairing:
    """Inputs in the images' own units, such as a scan at a lower dose, share their window."""
    inputs = Survey(input_source)
    if settings.input_window or pairing.input_labels or not inputs.is_deep:
        return replace(pairing, window=settings.input_window)
    if images.window and images.window.fits_band_count(pairing.channels):
        low, high = Survey(target_source).ranges.pool()
        if np.abs(np.subtract(inputs.ranges.pool(), (low, high))).max() <= (high - low) / 2:
            return replace(pairing, window=str(images.window))
    window = choose_shared_window(SourceSettings(), [inputs], pairing.channels)
    if unscalable := find_unscalable_images(inputs, window, pairing.channels, input_source.list_keys(), False):
        row, cause = min(unscalable.items())
        raise UserError(
            f"Cannot use the input {input_source.list_keys()[row]}: {cause}. Convert it, or give --input-window."
        )
    return replace(pairing, window=str(window))


def _match_rows(targets: Source, inputs: Source) -> np.ndarray:
    """Return the row of each target's input, or −1."""
    if inputs.keys is None and targets.size != inputs.size:
        raise UserError(f"There are {inputs.size} inputs for {targets.size} images. Give one for each, in order.")
    return np.array([-1 if row is None else row for row in partners(targets.list_keys(), inputs.list_keys())])


def _matched(
    images: ImageSet, inputs: ImageSet, input_rows: np.ndarray, may_skip: bool, is_alike: bool
) -> tuple[ImageSet, ImageSet]:
    """Where the two are split alike, each input should have an image too."""
    names, others = images.names, inputs.names
    rows = input_rows[images.rows]
    has_input = np.isin(rows, inputs.rows)
    if lone := [name for name, is_matched in zip(names, has_input, strict=True) if not is_matched]:
        report = f"{len(lone)} image(s) have no input of the same name: {listing(lone, 5)}."
        if not may_skip or len(lone) == len(names):
            raise UserError(f"{report}\nThe inputs have names such as {listing(others, 2)}. Add or rename files.")
        images.notes.append(f"Skipped: {report}")
    if is_alike and (spare := [others[index] for index in np.flatnonzero(~np.isin(inputs.rows, rows))]):
        images.notes.append(f"{len(spare)} input(s) have no {images.split} image of their name: {listing(spare, 5)}.")
    images.notes.extend(
        f"Inputs: {note.replace('--window', '--input-window')}" for note in inputs.notes if note not in images.notes
    )
    return images.select(has_input), inputs.select(inputs.rows.searchsorted(rows[has_input]))


def _stored_sizes(source: Source) -> np.ndarray:
    table = cache.survey(source).data
    return np.stack([table.column(side).to_numpy() for side in ("height", "width")], 1).astype(np.int64)


def _zoom(sizes: np.ndarray, targets: np.ndarray, images: ImageSet, settings: SourceSettings) -> float | None:
    if settings.crop == "random":
        return float(np.median(targets[:, 0] / sizes[:, 0]))
    zooms = (np.array(images.shape[1:]) / sizes).max(1)
    return float(zooms[0]) if (zooms == zooms[0]).all() else None


def _check_sizes(images: ImageSet, targets: np.ndarray, sizes: np.ndarray, zoom: float | None) -> None:
    """Patches need every input to be enlarged by the same `zoom`. Otherwise the proportions must agree."""
    ratios = targets / sizes
    is_odd = np.abs(ratios[:, 0] / ratios[:, 1] - 1) > PROPORTION_SLACK
    if zoom:
        is_odd = ((sizes * zoom).round() != targets).any(1)
    if is_odd.any():
        first = int(is_odd.argmax())
        image, given = ("x".join(map(str, each[first])) for each in (targets, sizes))
        raise UserError(
            f"{images.names[first]} is {image} and its input is {given}, so they would not line up. Crop them alike."
        )


def _mapped(images: ImageSet, change: Callable[[np.ndarray], np.ndarray], pairing: Pairing) -> ImageSet:
    """With `change` made to each whole picture, once, in the cache."""
    channels, *sides = images.shape
    sizes = images.sizes[images.rows]

    def items() -> Iterator[tuple[str, np.ndarray]]:
        for pixels, size in zip(images.stored(images.rows), sizes, strict=True):
            yield "", pixels.reshape(channels, *size).transpose(1, 2, 0)

    def read_input(pixels: Any, _: Decoding) -> np.ndarray:
        return change(pixels).transpose(2, 0, 1)

    source = Source(
        len(images), fingerprint(images.hashes.tobytes(), sizes.tobytes(), pairing), items, lambda: ([], [])
    )
    shape = (pairing.channels, sides[0], sides[1])
    largest = int(sizes.prod(1).max() * (1 if pairing.made_by else max(1, pairing.zoom or 1)) ** 2)
    return ImageSet.of_table(cache.decode(source, read_input, Decoding(shape), largest), shape)
