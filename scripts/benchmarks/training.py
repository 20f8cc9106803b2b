"""The time of a training step."""

from argparse import Namespace
from functools import partial

from benchmarks.harness import Contenders, Result, Work, racing, ratios
from benchmarks.stock import StockTrainer, Tuning, tunings
from ddpm_hf.config.settings import DataSettings, TrainSettings
from ddpm_hf.data import TrainingData, load_training_data
from ddpm_hf.runtime.team import Team
from ddpm_hf.training.building import new_pipeline, new_trainer
from ddpm_hf.training.plan import resolve
from ddpm_hf.training.trainer import Trainer


def step(options: Namespace) -> None:
    """One training step, with the preset's optimiser, clipping and EMA."""
    for preset in options.presets or ["cifar10"]:
        print(f"`{preset}`\n")
        ratios(step_times(preset, options, options.batch_size), "ms an image", 1000 / options.batch_size)


def _data(options: Namespace) -> TrainingData:
    return load_training_data(DataSettings(dataset=options.dataset))


def _trainer(preset: str, options: Namespace, batch_size: int, compile: str) -> Trainer:
    data = _data(options)
    settings = TrainSettings.model_validate({"preset": preset, "batch_size": batch_size, "compile": compile})
    team = Team(options.device)
    plan = resolve(settings, None, None, data, team)
    return new_trainer(plan, new_pipeline(plan, team), data.train, team)


def step_times(preset: str, options: Namespace, our_batch_size: int) -> dict[str, Result]:
    contenders: Contenders = {
        name: partial(_stock, preset, options, tuning) for name, tuning in tunings(options).items()
    }
    ours = partial(_ours, preset, options, our_batch_size)
    contenders["ddpm_hf"] = partial(ours, "never")
    if options.compile:
        contenders["ddpm_hf, compiled"] = partial(ours, "always")
    if options.compile and options.device.type == "cuda":
        contenders["ddpm_hf, CUDA graphs"] = partial(ours, "graphs")
    with racing(contenders, options.rounds) as race:
        results = race(options.steps)
    return {name: result._replace(seconds=result.seconds / options.steps) for name, result in results.items()}


def _stock(preset: str, options: Namespace, tuning: Tuning) -> Work:
    return partial(_repeat, StockTrainer(preset, _data(options).train, options, tuning))


def _ours(preset: str, options: Namespace, batch_size: int, compile: str) -> Work:
    return partial(_repeat, _trainer(preset, options, batch_size, compile))


def _repeat(trainer: Trainer | StockTrainer, steps: int) -> None:
    for _ in range(steps):
        trainer.advance()
