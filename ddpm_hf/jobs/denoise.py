"""Remove noise from pictures."""

from ddpm_hf.config.commands import Denoise
from ddpm_hf.jobs.each_picture import on_pictures
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.noise_level import choose_patch_side


def run(settings: Denoise) -> None:
    with on_pictures(settings, "denoised") as job:

        def check_image(image: Canvas) -> None:
            job.check_channels(image)
            image.check_result(image.size, image.channels, settings.num_samples)
            if settings.sigma is None:
                choose_patch_side(image)
            else:
                image.noise_level(settings.sigma)

        job.apply(job.pipe.denoise, settings.pipeline_arguments(), check_image)
