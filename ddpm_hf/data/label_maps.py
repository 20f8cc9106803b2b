"""The one reader of masks and label maps, whose values name classes and are not intensities."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product

import numpy as np
from PIL import Image, ImageOps

from ddpm_hf.data import cache
from ddpm_hf.data.decoding import load_values
from ddpm_hf.data.formats import Raw, Stored, Unreadable, Values, opened
from ddpm_hf.data.formats.stored import opacity
from ddpm_hf.data.source import Source
from ddpm_hf.errors import listing
from ddpm_hf.pairing import LabelSet

# With more distinct values than this, a dataset's images are intensities.
MAX_LABEL_COUNT = 200
# Gray values up to this are class indices however they are arranged. 255 often marks the pixels of no class.
MAX_SMALL_INDEX, IGNORE_INDEX = 32, 255
# More values than this that fill no 2 × 2 block show anti-aliasing, lossy compression or a photograph.
MAX_THIN_LABELS = 4
# Label colors that are nearer than this would look alike to a network.
MIN_COLOR_DISTANCE = 24
PROBE_COUNT = 8
_COLOR_FLAG = 1 << 40


def load_label_values(stored: Stored) -> Values:
    """Return the values as stored. A palette gives its colors, or its indices if those share a color."""
    image = stored.load()
    values = load_values(stored, in_srgb=False)
    if isinstance(image, Image.Image) and image.mode == "P":
        indices = np.asarray(ImageOps.exif_transpose(image))
        if values.alpha is None and len(np.unique(indices)) > len(np.unique(pack_labels(values.light))):
            return Values(indices[..., None])
    return values


def pack_labels(pixels: np.ndarray) -> np.ndarray:
    """Return one integer for each pixel of (..., 1 or 3) `pixels`. A gray color gets its gray value."""
    pixels = np.nan_to_num(pixels).astype(np.int64)
    if pixels.shape[-1] == 1:
        return pixels[..., 0]
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOR_FLAG | red << 16 | green << 8 | blue)


def is_label_map(pixels: np.ndarray) -> bool:
    """Return whether (height, width, channels) `pixels` consist of constant regions with hard edges."""
    is_integral = pixels.dtype.kind != "f" or bool((pixels == pixels.round()).all())
    if not is_integral or pixels.shape[2] not in (1, 3) or (pixels.shape[2] == 3 and pixels.max() > 255):
        return False
    labels = pack_labels(pixels)
    distinct_labels = np.unique(labels)
    if ((distinct_labels >= 0) & (distinct_labels <= MAX_SMALL_INDEX) | (distinct_labels == IGNORE_INDEX)).all():
        return True
    corners = labels[:-1, :-1]
    is_constant = (corners == labels[1:, :-1]) & (corners == labels[:-1, 1:]) & (corners == labels[1:, 1:])
    thin_label_count = len(distinct_labels) - len(np.unique(corners[is_constant]))
    return thin_label_count <= max(MAX_THIN_LABELS, len(distinct_labels) // 4)


def read_mask(raw: Raw, image: Values | None = None) -> np.ndarray:
    """Return a boolean (height, width) array of the pixels that the mask selects in `image`."""
    with opened(raw) as stored:
        loaded = stored.load()
        pixels, alpha, _ = load_label_values(stored)
    is_opaque = np.ones(pixels.shape[:2], bool) if alpha is None else opacity(alpha) >= 0.5
    visible = np.where(is_opaque[..., None], np.nan_to_num(pixels), 0)
    if not is_opaque.all() and _is_erased_copy(pixels, is_opaque, image):
        was_opaque = (
            image is None or image.alpha is None or image.alpha.shape != is_opaque.shape or opacity(image.alpha) >= 0.5
        )
        erased = ~is_opaque & was_opaque
        return erased if erased.any() else ~is_opaque
    if getattr(loaded, "format", None) == "JPEG" or not is_label_map(visible):
        brightness = visible.max(2)
        return brightness > (0.5 if visible.dtype.kind == "f" and 0.5 < brightness.max() <= 1 else brightness.max() / 2)
    is_selected = visible.any(2)
    if is_selected.all() and isinstance(loaded, Image.Image) and loaded.mode == "P" and not _is_white(visible):
        return np.asarray(ImageOps.exif_transpose(loaded)) > 0  # The background's color is not black.
    return is_selected


def _is_white(pixels: np.ndarray) -> bool:
    return bool((pixels == 255).all())


def _is_erased_copy(pixels: np.ndarray, is_opaque: np.ndarray, image: Values | None) -> bool:
    """Distinguish an image or a black layer with a region erased from strokes on a transparent layer."""
    opaque_pixels = pixels[is_opaque]
    if (
        image is not None
        and image.light.shape == pixels.shape
        and np.array_equal(image.light[is_opaque], opaque_pixels)
    ):
        return True
    if not opaque_pixels.any():
        return bool(is_opaque.any())
    # Soft brushes vary the alpha of one color, and a photograph has no dominant colors.
    counts = np.sort(np.unique(opaque_pixels, axis=0, return_counts=True)[1])
    return bool(counts[-MAX_THIN_LABELS * 2 :].sum() < 0.8 * len(opaque_pixels))


def find_label_set(sources: Sequence[Source], channel_count: int) -> LabelSet | None:
    """Return the labels of `sources`, or None unless every image is a label map."""
    probes = [raw for source in sources[:1] for _, raw in islice(source.items(), PROBE_COUNT)]
    if any(len(_list_labels(raw)) > MAX_LABEL_COUNT for raw in probes):
        return None
    labels = np.unique(np.concatenate([cache.collect_distinct(source, _list_labels) for source in sources]))
    if not 1 < len(labels) <= MAX_LABEL_COUNT or channel_count not in (1, 3):
        return None
    is_color = labels >= _COLOR_FLAG
    if is_color.any() and channel_count == 1:
        return None
    colors = np.where(is_color[:, None], labels[:, None] >> np.array([16, 8, 0]) & 255, labels[:, None])
    return LabelSet(colors[:, :channel_count].tolist(), _find_palette(probes, colors))


def _list_labels(raw: Raw) -> list[int]:
    """Return the packed labels, or more than `MAX_LABEL_COUNT` integers if the image is not a label map."""
    try:
        with opened(raw) as stored:
            pixels = flatten_alpha(load_label_values(stored))
    except Unreadable:  # Decoding reports it.
        return []
    return np.unique(pack_labels(pixels)).tolist() if is_label_map(pixels) else list(range(MAX_LABEL_COUNT + 1))


def _find_palette(files: Iterable[Raw], colors: np.ndarray) -> list[int] | None:
    """Return the first file's palette if it has all of `colors`."""
    for raw in islice(files, 1):
        with suppress(Unreadable), opened(raw) as stored:
            image = stored.load()
            palette = image.getpalette() if isinstance(image, Image.Image) and image.mode == "P" else None
            if palette and np.isin(pack_labels(colors), pack_labels(np.reshape(palette, (-1, 3)))).all():
                return palette
    return None


def flatten_alpha(values: Values) -> np.ndarray:
    """Return the pixels with the label 0 where they are transparent."""
    return values.light if values.alpha is None else np.where(opacity(values.alpha)[..., None] < 0.5, 0, values.light)


def build_codes(label_set: LabelSet) -> np.ndarray:
    """Return the uint8 color that stands for each label in the network, as (labels, channels)."""
    values = np.array(label_set.values)
    if (values == values[:, :1]).all():
        levels = np.linspace(0, 255, len(values)).round()
        return np.broadcast_to(levels[:, None], values.shape).astype(np.uint8)
    distances = np.linalg.norm(values[:, None] - values, axis=2) + MIN_COLOR_DISTANCE * np.eye(len(values))
    if distances.min() >= MIN_COLOR_DISTANCE:
        return values.astype(np.uint8)
    levels = np.linspace(0, 255, int(np.ceil(np.cbrt(len(values))))).round()
    return np.array(list(product(levels, repeat=3))[: len(values)], np.uint8)


def encode_labels(pixels: np.ndarray, label_set: LabelSet) -> np.ndarray:
    """Map (height, width, channels) `pixels` to their codes. Values on soft edges take the nearest label's."""
    values = np.array(label_set.values)
    if pixels.shape[2] not in (1, 3):
        raise Unreadable(f"it has {pixels.shape[2]} channels, and a label map has 1 or 3")
    if (
        pixels.dtype.kind == "f"
        and pixels.max() <= 1
        and not np.isin(pack_labels(np.ceil(pixels)), pack_labels(values)).all()
    ):
        pixels = (pixels * 255).round()  # As from `ToTensor`.
    is_binary = len(values) == 2 and not values[0].any()
    if is_binary and not np.isin(pack_labels(pixels), pack_labels(values)).all():  # 0 and 1 stand for 0 and 255.
        return build_codes(label_set)[read_mask(Values(pixels)).astype(np.uint8)]
    if is_label_map(pixels) and len(unknown := np.setdiff1d(pack_labels(pixels), pack_labels(values))):
        names = [f"#{label - _COLOR_FLAG:06x}" if label >= _COLOR_FLAG else str(label) for label in unknown]
        raise Unreadable(f"it has the label(s) {listing(names, 5)}, which the model's training data does not")
    return build_codes(label_set)[_find_nearest(pixels, values)]


def decode_labels(codes: np.ndarray, label_set: LabelSet) -> np.ndarray:
    """Map a network's uint8 output to the values of the nearest labels, in the smallest type that holds them."""
    values = np.array(label_set.values)
    dtype = np.result_type(np.min_scalar_type(values.min()), np.min_scalar_type(values.max()))
    return values.astype(dtype)[_find_nearest(codes, build_codes(label_set))]


def encode_source(source: Source, label_set: LabelSet | None) -> Source:
    """Return `source` with each label replaced by its code."""
    return source.transform(partial(encode_stored, label_set), label_set) if label_set else source


def encode_stored(label_set: LabelSet, stored: Stored) -> Stored:
    return Stored.of(Values(encode_labels(flatten_alpha(load_label_values(stored)), label_set)))


def _find_nearest(pixels: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the index of each pixel's nearest row of `colors`."""
    _, first_indices, inverse = np.unique(pack_labels(pixels.round()), return_index=True, return_inverse=True)
    distinct_pixels = pixels.reshape(-1, pixels.shape[2])[first_indices].astype(np.float32)
    batches = np.array_split(distinct_pixels, len(distinct_pixels) // 4096 + 1)
    nearest = np.concatenate([np.square(batch[:, None] - colors).sum(2).argmin(1) for batch in batches])
    return nearest[inverse].reshape(pixels.shape[:2])
