"""Draw images to a folder."""

from ddpm_hf.config.commands import Sample
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.generation import Drawing, generate
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.session import session
from ddpm_hf.storage.names import SAMPLE_GRID

logger = get_logger(__name__)


def run(settings: Sample) -> None:
    with session(settings) as (settings, team):
        count, folder = settings.num_images, settings.output_dir
        pipe = open_pipeline(settings.model, team)
        drawing = Drawing(pipe, settings, team, settings.resolution)
        speed_up(pipe, settings, drawing.count_evaluations(count) / team.size)
        generate(drawing, count, folder, settings.format, settings.overwrite)
        logger.info("%d images are in %s, with the grid %s.", count, folder, folder / SAMPLE_GRID)
