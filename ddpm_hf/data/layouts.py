"""Splits and classes, from the names that people give their folders and files."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ddpm_hf.errors import UserError, listing

HELD_OUT_SPLITS = ("validation", "valid", "val", "test")
SPLITS = ("train", *HELD_OUT_SPLITS)
# The split that has every image of a folder.
ALL = "all"
_OTHER_WORDS = {
    "train": ("training", "trainval"),
    "validation": ("validate", "dev", "eval", "evaluation", "holdout", "heldout"),
    "test": ("testing",),
}
_ENDINGS = ("", "s", "set", "data", "images", "imgs")
_SPLIT_OF_WORD = {
    word + ending: split for split in SPLITS for word in (split, *_OTHER_WORDS.get(split, ())) for ending in _ENDINGS
}
_OF_NNUNET = {"imagesTr": "train", "imagesTs": "test"}
# Where this share of the files' names give splits, the others are strays.
MOST = 0.8
# The words of cifar_train, trainA, TrainImages and val2017.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
type SplitOf = Callable[[str], str | None]


class Layout(NamedTuple):
    """Both are by the image's path."""

    splits: dict[str, str]
    classes: dict[str, str]
    """An image that lies in no class's folder has no entry."""


def split_of(name: str) -> str | None:
    found = {_SPLIT_OF_WORD.get(word.lower()) for word in _WORD.findall(name)} - {None}
    return found.pop() if len(found) == 1 else _OF_NNUNET.get(name)


def named_for(kinds: Sequence[str], names: Collection[str]) -> list[str]:
    """Those of `names` that stand for these kinds of split, with the usual spellings first."""
    others = [name for kind in kinds for name in names if name not in SPLITS and split_of(name) == kind]
    return [kind for kind in kinds if kind in names] + others


def group_by_split(names: Sequence[str], split_of: SplitOf = split_of) -> dict[str, list[str]]:
    """Parquet files or arrays, grouped by the split that their names hold, as in `test-00000` or `x_train`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name) or "", []).append(name)
    if set(groups) == {""}:
        return {"train": groups[""]}
    if "" in groups:
        raise UserError(f"Some names give a split and {listing(groups[''])} do not. Put train or test in each name.")
    return groups


def one_split(images: Sequence[str], name: str) -> Layout:
    folders = _folders(images)
    level = _first_difference(list(folders.values())) or 0
    classes = {folder: parts[level] for folder, parts in folders.items() if level < len(parts)}
    return Layout(dict.fromkeys(images, name), _of_each_image(images, classes))


def find_layout(images: Sequence[str], requested_split: str | None = None) -> Layout:
    """Refuses a layout in which only some of the images have a split, unless one of those splits is requested."""
    folders = _folders(images)
    wrappers = _shared_levels(list(folders.values()))
    places = {folder: _split_level(parts, wrappers) for folder, parts in folders.items()}
    levels = {folder: level for folder, level in places.items() if level is not None}
    names = {folders[folder][level] for folder, level in levels.items()}
    # Beside other classes, a bullet_train is one of them.
    if all(split_of(name) == "train" and name.lower() not in ("train", "training") for name in names):
        return _without_split_folders(images, next(iter(folders.values()))[:wrappers])
    others = [image for image in images if image.rpartition("/")[0] not in levels]
    if others and requested_split not in set(map(split_of, names)):
        raise _ambiguous(f"{listing(sorted(names), 3)} may name a split", others)
    splits = {folder: str(split_of(folders[folder][level])) for folder, level in levels.items()}
    classes = _classes({folder: folders[folder] for folder in levels}, splits, levels)
    return Layout(_of_each_image(images, splits), _of_each_image(images, classes))


def _without_split_folders(images: Sequence[str], wrappers: Sequence[str]) -> Layout:
    """The files' own names may give the splits, or a folder that holds them all may give one."""
    layout = one_split(images, next(filter(None, map(split_of, reversed(wrappers))), "train"))
    named = {image: split for image in images if (split := split_of(image.rpartition("/")[2]))}
    kinds = set(named.values())
    if len(kinds) < 2 or len(named) < MOST * len(images):
        return layout
    if others := [image for image in images if image not in named]:
        raise _ambiguous("most files' names give a split", others)
    return layout._replace(splits=named)


def _ambiguous(sign: str, others: Sequence[str]) -> UserError:
    return UserError(
        f"The layout is ambiguous: {sign}, but {listing(others, 3)} lie(s) in none.\n"
        f"Move those away, give --split train to use only that split, or --split {ALL} to use every image."
    )


def _classes(folders: dict[str, list[str]], splits: dict[str, str], levels: dict[str, int]) -> dict[str, str]:
    """The class is the first folder in which the training images' paths differ, as A and B do in trainA and trainB."""
    training = [folder for folder in folders if splits[folder] == "train"] or list(folders)
    level = _first_difference([folders[folder] for folder in training])
    level = levels[training[0]] + 1 if level is None else level
    return {
        folder: remove_split_words(parts[level]) if level <= levels[folder] and split_of(parts[level]) else parts[level]
        for folder, parts in folders.items()
        if level < len(parts)
    }


def remove_split_words(name: str) -> str:
    return "_".join(word for word in _WORD.findall(name) if word.lower() not in _SPLIT_OF_WORD) or name


def _folders(images: Sequence[str]) -> dict[str, list[str]]:
    return {folder: folder.split("/") if folder else [] for folder in {image.rpartition("/")[0]: 0 for image in images}}


def _of_each_image(images: Sequence[str], of_folder: Mapping[str, str]) -> dict[str, str]:
    return {image: of_folder[folder] for image in images if (folder := image.rpartition("/")[0]) in of_folder}


def _split_level(parts: Sequence[str], start: int) -> int | None:
    """The outermost folder that names a split, but a plain test wins over train. Those before `start` hold all."""
    levels = [level for level in range(start, len(parts)) if split_of(parts[level])]
    if levels and split_of(parts[levels[0]]) == "train":
        levels = [level for level in levels if parts[level].lower() in (*HELD_OUT_SPLITS, "testing")] or levels
    return levels[0] if levels else None


def _first_difference(paths: Sequence[Sequence[str]]) -> int | None:
    return next((level for level, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), None)


def _shared_levels(paths: Sequence[Sequence[str]]) -> int:
    difference = _first_difference(paths)
    return min(map(len, paths)) if difference is None else difference
