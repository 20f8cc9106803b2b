"""Draw colours for pictures."""

from ddpm_hf.config.commands import Colorize
from ddpm_hf.jobs.each_picture import on_pictures
from ddpm_hf.restoration.canvas import Canvas


def run(settings: Colorize) -> None:
    with on_pictures(settings, "colorized") as job:

        def check_image(image: Canvas) -> None:
            job.check_channels(image)
            image.check_result(image.size, 3, settings.num_samples)
            image.noise_level(settings.sigma)

        job.apply(job.pipe.colorize, settings.pipeline_arguments(), check_image)
