"""From pictures to their noise, and back."""

import numpy as np
import torch

from ddpm_hf.config.commands import Invert
from ddpm_hf.data.formats import Values
from ddpm_hf.data.window import BYTES
from ddpm_hf.errors import UserError
from ddpm_hf.images import to_bytes
from ddpm_hf.jobs.each_picture import Item, Job, on_pictures, pictures
from ddpm_hf.restoration import RestorationOutput
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Output, Task


def run(settings: Invert) -> None:
    if settings.back:  # Noise is read as it is, so no window may be chosen or refused for it.
        settings = settings.model_copy(update={"window": "-1,1", "bit_depth": None})
    with on_pictures(settings, "sampled" if settings.back else "noise") as job:

        def check_shape(image: Canvas) -> None:
            job.check_channels(image)
            try:
                job.pipe.larger_shape(*image.size)
            except UserError:
                size = "x".join(map(str, job.pipe.image_shape[1:]))
                raise UserError(f"{image.name} is smaller than the model's {size}. Enlarge it.") from None

        def check_noise(_: Task, noise: Canvas) -> Canvas:
            result = _as_bytes(noise)
            check_shape(noise)
            return result

        def name_outputs(task: Task, page: Canvas) -> list[Output]:
            check_shape(page)
            return [job.name_page_output(task, page, ".npy")]

        if settings.back:
            job.redraw(lambda batch, _: _sampled(job, batch, settings), 0, check_noise)
            return
        for batch in job.batches(name_outputs):
            noise = job.pipe.invert(pictures(batch), settings.steps, class_labels=settings.class_label).images
            for item, x in zip(batch, noise, strict=True):
                with item.files[0].stage() as path, path.open("wb") as file:
                    np.save(file, x.permute(1, 2, 0).cpu().numpy())


def _as_bytes(noise: Canvas) -> Canvas:
    if noise.values.light.dtype.kind != "f":
        raise UserError(f"{noise.name} is not noise. With --back, give the .npy that `ddpm-hf invert` wrote.")
    return Canvas(Values(np.zeros_like(noise.values.light, np.uint8)), BYTES)


def _sampled(job: Job, batch: list[Item], settings: Invert) -> RestorationOutput:
    noise = torch.stack([torch.tensor(item.picture.values.light).permute(2, 0, 1) for item in batch])
    steps = job.pipe.inversion_steps(settings.steps)
    drawn = job.pipe(None, None, steps, "pt", sampler="fast", class_labels=settings.class_label, latents=noise)[0]
    pixels = to_bytes(drawn * 2 - 1).permute(0, 2, 3, 1).cpu().numpy()
    return RestorationOutput(images=[Canvas(Values(light), BYTES) for light in pixels])
