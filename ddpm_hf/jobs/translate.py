"""Draw the picture that goes with each input."""

from ddpm_hf.config.commands import Translate
from ddpm_hf.jobs.each_picture import on_pictures
from ddpm_hf.restoration import translation
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.storage.stock import WINDOW_KEY


def run(settings: Translate) -> None:
    with on_pictures(settings, "translated") as job:
        pipe = job.pipe
        pairing = translation.required(pipe.pairing)
        window = pipe.unet.config.get(WINDOW_KEY)

        def check_image(image: Canvas) -> Canvas:
            size = pairing.size_for(image.size, pipe.image_shape)
            image.check_result(size, pipe.image_shape[0], settings.num_samples or 0)
            blank = translation.blank_result(image, pairing, window, pipe.image_shape[0], (1, 1))
            return translation.decode_result(blank, pairing)

        job.apply(pipe.translate, settings.pipeline_arguments(), check_image)
