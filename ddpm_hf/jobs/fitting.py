"""What the two fits share: a pipeline to fit to, and the folder where it is then saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddpm_hf.config.commands import Fitting
from ddpm_hf.errors import UserError
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.names import MODEL_FILES, MODEL_INDEX, SCHEDULER_CONFIG
from ddpm_hf.storage.writer import writing


def output_folder(settings: Fitting) -> Path:
    return settings.output_dir or Path(settings.model)


@contextmanager
def fitting(settings: Fitting, team: Team) -> Iterator[DDPMPaperPipeline]:
    """The folder is held from before the model is read, so that no other job's change to it is lost."""
    output = output_folder(settings)
    in_place = output.resolve() == Path(settings.model).resolve()
    if in_place and not (output / SCHEDULER_CONFIG).is_file():
        raise UserError(f"{settings.model} is not a folder that the fit can be added to. Give an --output-dir.")
    with writing(output) as writer:
        if not in_place:
            if (output / MODEL_INDEX).exists():
                raise UserError(f"{output} already holds a model. Choose another --output-dir.")
            writer.check(MODEL_FILES)
        pipe = open_pipeline(settings.model, team)
        speed_up(pipe, settings)
        yield pipe
        if in_place:
            writer.adopt([SCHEDULER_CONFIG])
            with writer.stage() as stage:
                pipe.scheduler.save_pretrained(stage / "scheduler")
        else:
            pipe.save_with(writer)
