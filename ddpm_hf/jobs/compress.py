"""From pictures to .ddpm files."""

from ddpm_hf.codec.sender import checked_header
from ddpm_hf.config.commands import Compress
from ddpm_hf.jobs.each_picture import on_pictures, pictures
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Output, Task
from ddpm_hf.storage.names import COMPRESSED_SUFFIX


def run(settings: Compress) -> None:
    with on_pictures(settings, "compressed") as job:
        pipe, label = job.pipe, settings.class_label
        model = pipe.codec_model()
        (class_index,) = pipe.classes.indices(label, 1)

        def name_outputs(task: Task, picture: Canvas) -> list[Output]:
            checked_header(picture, model, class_index, settings.max_bytes)
            return [job.name_page_output(task, picture, COMPRESSED_SUFFIX)]

        for batch in job.batches(name_outputs):
            encoded = pipe.compress(pictures(batch), settings.max_bytes, psnr=settings.psnr, class_labels=label)
            for item, data in zip(batch, encoded, strict=True):
                with item.files[0].stage() as path:
                    path.write_bytes(data)
