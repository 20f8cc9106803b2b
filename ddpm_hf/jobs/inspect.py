"""Report what training will see."""

import math
from typing import Any

from PIL import Image

from ddpm_hf.config.commands import Inspect
from ddpm_hf.config.settings import DeviceSettings
from ddpm_hf.data import ImageSet, load_training_data
from ddpm_hf.data.outputs import picture_file
from ddpm_hf.images import image_grid, side_by_side, to_preview
from ddpm_hf.runtime.session import session

PREVIEW_IMAGES = 64
PAIR_COLUMNS = 12


def run(settings: Inspect) -> dict[str, Any]:
    if not settings.conditional:
        settings.refuse(["label_column"], "without --conditional")
    if not settings.preview:
        settings.refuse(["overwrite"], "without --preview")
    with session(DeviceSettings(device="cpu")) as (_, team):
        return team.on_main(lambda: _inspect(settings))


def _inspect(settings: Inspect) -> dict[str, Any]:
    suffixes = (".png", ".jpg", ".jpeg")
    preview = settings.preview and picture_file(
        settings.preview, suffixes, settings.overwrite, [settings.dataset, settings.input_dataset]
    )
    data = load_training_data(settings, labelled=settings.conditional)
    channels, height, width = data.train.shape
    total = sum(int(batch.numpy().sum(dtype="uint64")) for part in data.whole_split for batch in part.batches())
    count = sum(map(len, data.whole_split))
    if preview:
        with preview.stage() as path:
            _grid(data.train).save(path)
    return {
        "num_images": count,
        "height": height,
        "width": width,
        "channels": channels,
        "mean": total / (count * math.prod(data.train.shape)),
        "num_held_out": len(data.held_out or ()),
        "classes": data.train.class_names,
        "unreadable": data.train.unreadable,
        "notes": data.describe(),
    }


def _grid(images: ImageSet) -> Image.Image:
    """In pairs, each input stands before its image."""
    shown = images.evenly_spaced(PREVIEW_IMAGES)
    if shown.inputs is None:
        return image_grid([to_preview(image, images.has_alpha) for image in shown[:]])
    return side_by_side([shown.inputs[:], shown[:]], PAIR_COLUMNS)
