"""Show where pictures are unlikely."""

from ddpm_hf.config.commands import AnomalyMap
from ddpm_hf.jobs.each_picture import on_pictures, pictures, write_map
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Output, Task


def run(settings: AnomalyMap) -> None:
    with on_pictures(settings, "anomalies") as job:

        def name_outputs(task: Task, page: Canvas) -> list[Output]:
            job.check_channels(page)
            return [job.name_page_output(task, page, ".png", side_suffixes=(".npy",))]

        for batch in job.batches(name_outputs):
            generators = job.generators(batch)
            maps = job.pipe.anomaly_map(pictures(batch), class_labels=settings.class_label, generator=generators)
            for item, heat, scores in zip(batch, maps.images, maps.scores or [], strict=True):
                write_map(item.files[0], heat, scores)
