"""Masks and other files that accompany a directory's images. They are columns of the dataset, and not its images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from ddpm_hf.data.formats import Raw, Unreadable, opened
from ddpm_hf.data.label_maps import flatten_alpha, is_label_map, load_label_values
from ddpm_hf.data.layouts import split_of
from ddpm_hf.data.matching import MASK_SUFFIX, MASK_WORDS, partners

_MASK_DIRECTORY = re.compile(rf"(?:^|[_\-. ])(?:{MASK_WORDS})(?:tr|ts)?(?:$|[_\-. \d])", re.IGNORECASE)
_CONDITION_DIRECTORY = re.compile(r"conditioning_images?", re.IGNORECASE)
PROBE_COUNT = 4
# A mask that was saved as a JPEG has this fraction of its pixels within this many levels of black or white.
MIN_BINARY_FRACTION, BINARY_MARGIN = 0.97, 24


class Column(NamedTuple):
    files: list[str]
    match: Callable[[Sequence[str]], dict[str, str]]
    """Maps those of some images that have a file in this column to that file."""


def find_mask_columns(files: Mapping[str, Raw], images: Sequence[str], needs_name: bool = False) -> dict[str, Column]:
    """Return the masks among `images` by the name of their directory or suffix, unless all images are masks.

    Their content decides, since "mask" may also be a class of photographs. Unless `needs_name`, label maps whose
    names are those of images in another directory count too.
    """
    groups = defaultdict(list)
    for image in images:
        groups[_find_group(image)].append(image)
    group_count_by_stem: dict[str, int] = defaultdict(int)
    for group in groups.values():
        for stem in {PurePosixPath(image).stem for image in group}:
            group_count_by_stem[stem] += 1

    def holds_masks(name: str, is_named: bool, group: list[str]) -> bool:
        is_paired = all(group_count_by_stem[PurePosixPath(image).stem] > 1 for image in group)
        is_candidate = is_named or (is_paired and not needs_name and not split_of(name))
        probes = [batch[0] for batch in batched(group, -(-len(group) // PROBE_COUNT), strict=False)]
        if is_candidate and _CONDITION_DIRECTORY.fullmatch(name):
            return True
        return is_candidate and all(_is_mask(files[image], is_named) for image in probes)

    masks = {
        name: group
        for (name, is_named), group in groups.items()
        if len(groups) > 1 and holds_masks(name, is_named, group)
    }
    if sum(map(len, masks.values())) == len(images):
        masks = {name: group for name, group in masks.items() if (name, True) in groups}
    if sum(map(len, masks.values())) == len(images):
        return {}
    return {name: Column(group, partial(_match_by_name, masks=group)) for name, group in masks.items()}


def _find_group(image: str) -> tuple[str, bool]:
    """Return the name of the directory or suffix that `image` is grouped by, and whether that names masks."""
    path = PurePosixPath(image)
    for directory in path.parts[:-1]:
        if _MASK_DIRECTORY.search(directory) or _CONDITION_DIRECTORY.fullmatch(directory):
            return directory, True
    suffix = MASK_SUFFIX.search(path.stem)
    return (suffix[1], True) if suffix else (path.parent.name, False)


def _is_mask(raw: Raw, may_be_lossy: bool) -> bool:
    with suppress(Unreadable), opened(raw) as stored:
        pixels = flatten_alpha(load_label_values(stored))
        if may_be_lossy and pixels.dtype == np.uint8:
            is_binary = np.minimum(pixels, 255 - pixels) <= BINARY_MARGIN
            return bool(is_binary.mean() >= MIN_BINARY_FRACTION) or is_label_map(pixels)
        return is_label_map(pixels)
    return False


def _match_by_name(images: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    """Match paths without the directories that only one side has, such as images and masks."""
    image_directories, mask_directories = (
        {part for path in paths for part in path.split("/")[:-1]} for paths in (images, masks)
    )
    shared_directories = image_directories & mask_directories

    def shorten(path: str) -> str:
        *directories, name = path.split("/")
        return posixpath.join(*(part for part in directories if part in shared_directories), name)

    indices = partners(list(map(shorten, images)), list(map(shorten, masks)))
    return {image: masks[index] for image, index in zip(images, indices, strict=True) if index is not None}
