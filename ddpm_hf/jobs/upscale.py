"""Enlarge pictures."""

from ddpm_hf.config.commands import Upscale
from ddpm_hf.jobs.each_picture import on_pictures
from ddpm_hf.restoration.canvas import Canvas


def run(settings: Upscale) -> None:
    with on_pictures(settings, "upscaled") as job:

        def check_image(image: Canvas) -> None:
            height, width = image.size
            job.check_channels(image)
            image.check_result(
                (height * settings.factor, width * settings.factor), image.channels, settings.num_samples
            )
            image.noise_level(settings.sigma)

        job.apply(job.pipe.upscale, settings.pipeline_arguments(), check_image)
