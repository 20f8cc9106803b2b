"""After the last step: which weights are left as the model, and whether they copy the data."""

from pathlib import Path

from ddpm_hf.config.choices import FAST_STEPS
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import TrainingData
from ddpm_hf.hub.samples import compared_samples, count_compared
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.storage.names import BEST
from ddpm_hf.training import advice
from ddpm_hf.training.building import on_fast_path, saved_like
from ddpm_hf.training.defaults import FEW_IMAGES
from ddpm_hf.training.export import Exporter
from ddpm_hf.training.stopping import TimeLimit
from ddpm_hf.training.trainer import Trainer


def count_checked(settings: TrainSettings, data: TrainingData) -> int:
    """The steps of all the samples that are searched for copies. A model of many images is slow to copy any."""
    is_few = data.held_out is None or len(data.train) < FEW_IMAGES
    passes = 2 if data.train.pairing else 1  # Each training pair is compared with an unseen one.
    return passes * FAST_STEPS * count_compared(data.train.shape) if settings.eval_every and is_few else 0


def final_model(
    pipe: DDPMPaperPipeline, trainer: Trainer, exporter: Exporter | None, limit: TimeLimit
) -> DDPMPaperPipeline:
    """`pipe`, or the best weights if they take its place. Every process calls this."""
    team = trainer.team
    has_left_best = team.using(exporter, Exporter.leave_best)
    model = _reloaded(pipe, trainer) if has_left_best else pipe
    team.using(exporter, lambda exporter: advice.on_overfitting(exporter, has_left_best))
    team.using(exporter, lambda exporter: _check_for_copies(model, exporter, limit))
    return model


def _reloaded(pipe: DDPMPaperPipeline, trainer: Trainer) -> DDPMPaperPipeline:
    output = Path(trainer.settings.output_dir)
    saved = saved_like(pipe, output)
    if saved is None:
        raise OSError(f"The pipeline in {output} cannot be read back. Add --resume to write it again.")
    saved.record.data = pipe.record.data or saved.record.data  # It may hold data that was given in Python.
    return on_fast_path(saved, trainer.settings, trainer.team)


def _check_for_copies(model: DDPMPaperPipeline, exporter: Exporter, limit: TimeLimit) -> None:
    if not count_checked(exporter.trainer.settings, exporter.monitor.data):
        return
    record = model.record
    if not limit.allows_check:
        advice.on_copies(record.verdict, "--max-minutes left no time to look. `ddpm-hf evaluate` and `push` do that")
        return
    samples = compared_samples(model, record)
    advice.on_copies(record.verdict, samples.why_none)
    with exporter.writer.stage() as stage:
        record.write(stage)
    if exporter.best and record.training and exporter.best.step == record.training["steps"]:
        with exporter.writer.stage() as stage:
            (stage / BEST).mkdir()
            record.write(stage / BEST)
