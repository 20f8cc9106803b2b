"""From settings to a trained pipeline: plan, build, loop, publish."""

import json
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch

from ddpm_hf import hub
from ddpm_hf.config.locations import anchored, hub_id
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import Tables, TrainingData, load_training_data
from ddpm_hf.data.loading import native_size
from ddpm_hf.data.remembered import remember
from ddpm_hf.errors import UserError
from ddpm_hf.pairing import Pairing
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.wrapped import HOW_TO_LOAD
from ddpm_hf.runtime.hardware import has_bf16
from ddpm_hf.runtime.session import session, use_threads
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage import checkpoints
from ddpm_hf.storage.checkpoints import RunState
from ddpm_hf.storage.writer import writing
from ddpm_hf.training import advice, ending, finetuning, resuming
from ddpm_hf.training.bases import find_base
from ddpm_hf.training.building import new_pipeline, new_trainer
from ddpm_hf.training.custom import NOTHING_CUSTOM, Custom
from ddpm_hf.training.export import Exporter
from ddpm_hf.training.loop import Loop
from ddpm_hf.training.monitor import Monitor, count_passes, image_seconds
from ddpm_hf.training.plan import Plan, before_data, resolve
from ddpm_hf.training.stopping import TimeLimit
from ddpm_hf.training.trackers import check_trackers, tracking
from ddpm_hf.training.trainer import Trainer

logger = get_logger(__name__)
# A checkpoint, its pipeline and the best one hold up to ten float32 numbers for each weight.
SAVED_BYTES_PER_WEIGHT = 40


class Run(NamedTuple):
    pipe: DDPMPaperPipeline
    trainer: Trainer
    data: TrainingData
    state: RunState
    """As of the checkpoint that it starts from."""
    is_complete: bool = False


def run_training(
    requested: TrainSettings, tables: Tables | None = None, custom: Custom = NOTHING_CUSTOM
) -> DDPMPaperPipeline:
    began = time.monotonic()
    requested = requested.with_config_file(custom.describe())
    requested.dataset = anchored(requested.dataset)
    if requested.input_dataset:
        requested.input_dataset = anchored(requested.input_dataset)
    output = Path(requested.output_dir)
    if any(
        place and Path(place).resolve() == output.resolve() for place in (requested.dataset, requested.input_dataset)
    ):
        raise UserError("The run's plots would mix with the images. Choose another --output-dir than --dataset.")
    with session(requested) as (requested, team), torch.inference_mode(False), torch.enable_grad():
        run = _train(requested, tables, custom, team, began)
        training = run.pipe.record.training
        logger.info("%s holds the pipeline of step %d.", output, training["steps"] if training else run.trainer.step)
        run.pipe.folder = output.absolute()
        run.pipe.mark_origin(str(run.pipe.folder))
        if requested.push_to_hub:
            team.on_main(lambda: _publish(run))
    run.pipe.set_progress_bar_config()
    return run.pipe


def _train(requested: TrainSettings, tables: Tables | None, custom: Custom, team: Team, began: float) -> Run:
    with ExitStack() as stack:
        writer = team.main_only(lambda: stack.enter_context(writing(Path(requested.output_dir))))
        team.using(writer, lambda writer: resuming.check_folder(writer, requested.resume))
        run = _prepare(requested, tables, custom, team)
        settings = run.trainer.settings
        _announce(run, custom)
        if run.state.step == 0 and (changes := custom.format_changed_defaults(requested)):
            logger.info("The custom %s changes these defaults: %s.", " and ".join(custom.describe()), changes)
        if settings.push_to_hub:
            team.on_main(lambda: _check_hub(settings))
        exporter = None
        if writer:
            trackers = stack.enter_context(tracking(settings, run.state.run_id, run.state.step))
            monitor = Monitor(settings, run.data, writer, trackers, run.state.step)
            exporter = Exporter(writer, run.pipe, run.trainer, monitor, remember(settings, run.data.train, tables))
        limit = _time_limit(began, run)
        is_complete = Loop(run.trainer, run.state, limit, exporter, custom.callback).run()
        model = ending.final_model(run.pipe, run.trainer, exporter, limit)
    return run._replace(pipe=model, is_complete=is_complete)


def _prepare(requested: TrainSettings, tables: Tables | None, custom: Custom, team: Team) -> Run:
    checkpoint = checkpoints.read_latest(Path(requested.output_dir))
    state = checkpoint.state if checkpoint else None
    base = None if checkpoint else team.main_first(lambda: find_base(requested, custom.network))
    if base and base.network and requested.resolution is None:
        base = finetuning.at_size(base, team.main_first(lambda: native_size(requested, tables)))
    settings = before_data(requested, state, base, custom)
    reading = resuming.as_first_read(settings, state)
    check_trackers(reading)
    use_threads(reading.threads)  # Rounding depends on their number, which the run may have set.
    pairing = Pairing.of(state.unet) if state and reading.has_inputs else None
    data = team.main_first(lambda: load_training_data(reading, tables, labelled=reading.conditional, pairing=pairing))
    if len(set(team.gather((state.step if state else 0, data.train.digest)))) > 1:
        raise UserError("The processes see different checkpoints or images. Give all one --output-dir and --dataset.")
    if settings.data_rules == 2:
        current_settings = reading.model_copy(update={"window": settings.window})
        team.on_main(lambda: resuming.report_misread_data(current_settings, tables, data.train))
    plan = resolve(requested, state, base, data, team, custom)
    pipe = new_pipeline(plan, team, base, custom)
    trainer = new_trainer(plan, pipe, data.train, team, custom)
    if checkpoint is None:
        return Run(pipe, trainer, data, _first_state(plan, pipe, data, custom))
    trainer.restore(checkpoint.tensors, checkpoint.state.step)
    return Run(pipe, trainer, data, replace(checkpoint.state, asked_precision=plan.asked_precision))


def _first_state(plan: Plan, pipe: DDPMPaperPipeline, data: TrainingData, custom: Custom) -> RunState:
    return RunState(
        step=0,
        minutes=0.0,
        settings={},
        data=data.train.as_formerly_read().digest,
        dataset_revision=data.train.origin["revision"],
        unet=json.loads(pipe.unet.to_json_string()) if custom.network is None else plan.network,
        scheduler=json.loads(pipe.scheduler.to_json_string()),
        base_model=hub_id(plan.settings.init_from),
        asked_precision=plan.asked_precision,
        run_id=uuid4().hex,
        custom=custom.describe(),
    )


def _time_limit(began: float, run: Run) -> TimeLimit:
    settings = run.trainer.settings
    is_needed = settings.max_minutes and settings.eval_every
    seconds = image_seconds(run.pipe, run.data.train) if is_needed else 0.0
    networks = 1 if settings.autoguidance_scale == 1 else 2
    evaluation = seconds * count_passes(run.data, networks)
    check = seconds * networks * ending.count_checked(settings, run.data)
    saved_bytes = SAVED_BYTES_PER_WEIGHT * run.pipe.unet.num_parameters()
    return TimeLimit(began, settings.max_minutes, evaluation, check, saved_bytes)


def _check_hub(settings: TrainSettings) -> None:
    hub.open_repo(hub.Target(str(settings.push_to_hub), False if settings.public else None))


def _publish(run: Run) -> None:
    settings = run.trainer.settings
    if not run.is_complete:
        logger.info("Nothing is published until the last step. Resume with --push-to-hub, or use `ddpm-hf push`.")
        return
    repo_id = str(settings.push_to_hub)
    overrides = settings.model_dump(include={"allow_memorised", "allow_unchecked"})
    with hub.retry_advice(settings.output_dir, repo_id, public=settings.public, **overrides):
        run.pipe.push_to_hub(repo_id, private=False if settings.public else None, **overrides)


def _announce(run: Run, custom: Custom) -> None:
    trainer = run.trainer
    settings = trainer.settings
    for line in run.data.describe():
        logger.info("%s", line)
    size = f"{run.pipe.unet.num_parameters() / 1e6:.1f}M parameters"
    if custom.network:
        size = f"your network, with {sum(map(torch.numel, trainer.weights)):,} weights to train"
    steps = f"up to {settings.max_steps}" if settings.patience else settings.max_steps
    logger.info("Preset %s: %s, %s steps of batch %d.", settings.preset, size, steps, settings.batch_size)
    if custom.network:
        schedule = f"that of {settings.init_from}" if settings.init_from else settings.beta_schedule
        logger.info("It predicts %s, and its schedule is %s.", settings.prediction_type, schedule)
    if custom.network and not custom.network.is_stock:
        logger.info("Plain diffusers will not load it. Use %s.", HOW_TO_LOAD)
    threads = torch.get_num_threads()
    logger.info("Running on %s; %d process(es) of %d thread(s).", trainer.engine, trainer.team.size, threads)
    if settings.precision == "bf16" and not has_bf16(trainer.team.device):
        logger.warning("This device only emulates bf16, which is slow. --precision auto would be faster.")
    if settings.precision == "fp16" and trainer.team.device.type == "cpu":
        logger.warning("Most processors only emulate fp16, which is slow. --precision auto would be faster.")
    if trainer.step >= settings.max_steps:
        logger.info("The run is already at step %d. To train on, give a higher --max-steps.", trainer.step)
    elif trainer.step:
        logger.info("Resuming from step %d.", trainer.step)
    elif custom.network is None:
        advice.on_few_images(settings, run.data.train)
