"""Repaint part of each picture."""

from functools import lru_cache, partial
from pathlib import Path

import torch

from ddpm_hf.config.commands import Inpaint
from ddpm_hf.data.matching import MASK_SUFFIX, partners
from ddpm_hf.errors import UserError
from ddpm_hf.jobs.each_picture import Item, on_pictures, pictures
from ddpm_hf.restoration import RestorationOutput, inpainting
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Task, pictures_in
from ddpm_hf.restoration.masks import MaskPages


def run(settings: Inpaint) -> None:
    with on_pictures(settings, "inpainted", partial(_find_images, mask_source=settings.mask)) as job:
        job.mask_paths.update(_match_masks(settings.mask, job.tasks))
        load_mask = lru_cache(maxsize=1)(MaskPages)

        def repaint(batch: list[Item], generators: list[torch.Generator]) -> RestorationOutput:
            return job.pipe.inpaint(
                pictures(batch),
                [load_mask(job.mask_paths[item.task]) for item in batch],
                settings.num_samples,
                generators,
                settings.steps,
                invert_mask=settings.invert_mask,
                jump_length=settings.jump_length,
                resamples=settings.resamples,
                class_labels=settings.class_label,
            )

        def check_image(task: Task, image: Canvas) -> None:
            if task not in job.mask_paths:
                raise UserError(f"{settings.mask} has no mask of the same name for {task.name}. Add or rename files.")
            inpainting.check_channels(image, job.pipe.image_shape[0])
            image.check_result(image.size, image.channels, settings.num_samples)
            load_mask(job.mask_paths[task]).select_pixels(image, settings.invert_mask)

        job.redraw(repaint, settings.num_samples, check_image)


def _find_images(source: Path, mask_source: Path) -> dict[str, Path]:
    """Return the images in `source` without the masks that lie among them."""
    files = pictures_in(source)
    root, mask_root = source.resolve(), mask_source.resolve()
    if not (source.is_dir() and mask_root.is_relative_to(root)):
        return files

    def is_mask(name: str) -> bool:
        if mask_root == root:
            return bool(MASK_SUFFIX.search(Path(name).stem))
        return (root / name).is_relative_to(mask_root)

    return {name: path for name, path in files.items() if not is_mask(name)} or files


def _match_masks(mask_source: Path, tasks: list[Task]) -> dict[Task, Path]:
    """An image is its own mask only if there are no other files, which suits images with transparent holes."""
    files = pictures_in(mask_source)
    if not mask_source.is_dir():
        return dict.fromkeys(tasks, mask_source)
    image_paths = {task.source.resolve() for task in tasks}
    names = [name for name, path in files.items() if path.resolve() not in image_paths] or list(files)
    indices = partners([task.name for task in tasks], names)
    return {task: files[names[index]] for task, index in zip(tasks, indices, strict=True) if index is not None}
