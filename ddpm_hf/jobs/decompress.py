"""From .ddpm files to pictures."""

import math

import numpy as np

from ddpm_hf.codec.reading import files_in
from ddpm_hf.config.commands import Decompress
from ddpm_hf.data.formats import Values
from ddpm_hf.data.window import BYTES
from ddpm_hf.images import Shape, batches_of_one_shape, to_bytes
from ddpm_hf.jobs.each_picture import BATCH_PIXELS, write_pages
from ddpm_hf.jobs.file_job import FileJob, open_job
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Output, Task


def run(settings: Decompress) -> None:
    with open_job(FileJob, settings, settings.input, files_in, "decompressed") as job:
        model = job.pipe.codec_model()
        shapes: dict[Task, Shape] = {}

        def build_canvas(pixels: np.ndarray) -> Canvas:
            return Canvas(Values(pixels), BYTES, has_alpha_channel=job.pipe.has_alpha)

        def name_outputs(task: Task) -> list[Output]:
            _, header, _ = job.pipe.read_compressed(task.source, model)
            shapes[task] = header.shape
            like = build_canvas(np.zeros((1, 1, header.shape[0]), np.uint8))
            return [job.name_image_output(task, like.separate_alpha())]

        files = job.plan_outputs(name_outputs)
        unfinished = {task: shapes[task] for task in files}
        for batch in batches_of_one_shape(unfinished, lambda shape: max(1, BATCH_PIXELS // math.prod(shape[1:]))):
            decoded = job.pipe.decompress([task.source for task in batch], sharp=settings.sharp, output_type="pt")
            for task, picture in zip(batch, decoded, strict=True):
                (file,) = files[task].values()
                write_pages(file, [build_canvas(to_bytes(2 * picture - 1).permute(1, 2, 0).numpy())])
