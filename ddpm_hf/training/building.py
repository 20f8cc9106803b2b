"""From a plan to the model and its trainer."""

import copy
from contextlib import suppress
from pathlib import Path

from diffusers import ModelMixin
from safetensors import SafetensorError

from ddpm_hf import fast
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import ImageSet
from ddpm_hf.losses import named_loss
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.wrapped import WrappedModule
from ddpm_hf.runtime.hardware import CPU
from ddpm_hf.runtime.messages import without_loading_bar
from ddpm_hf.runtime.seeds import derive_seed, seed_defaults
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.record import DamagedRecord, Record
from ddpm_hf.training.averaging import MovingAverage
from ddpm_hf.training.bases import Base
from ddpm_hf.training.batches import Batches
from ddpm_hf.training.custom import NOTHING_CUSTOM, Custom
from ddpm_hf.training.finetuning import copy_weights
from ddpm_hf.training.guides import Guides
from ddpm_hf.training.plan import Plan
from ddpm_hf.training.trainer import Trainer
from ddpm_hf.unet import PaperUNet


def new_pipeline(
    plan: Plan, team: Team, base: Base | None = None, custom: Custom = NOTHING_CUSTOM
) -> DDPMPaperPipeline:
    """The model that the run starts from, on the fast path. It goes on to hold the moving average."""
    if custom.network:
        network = custom.network.copy(plan.network)
    else:
        seed_defaults(derive_seed(plan.settings.seed, "weights"), CPU)
        network = PaperUNet.from_config(plan.network)
        if base and base.network:
            copy_weights(base.network, network)
    pipe = DDPMPaperPipeline(network.eval(), plan.scheduler)
    if base and base.record:
        pipe.record = base.record.for_weights(pipe.record.weights)
    return on_fast_path(pipe, plan.settings, team)


def on_fast_path(pipe: DDPMPaperPipeline, settings: TrainSettings, team: Team) -> DDPMPaperPipeline:
    pipe.to(team.device)
    pipe.set_progress_bar_config(disable=True)
    pipe.enable_fast_inference(settings.precision).lay_out(pipe.unet)
    return pipe


def new_trainer(
    plan: Plan, pipe: DDPMPaperPipeline, images: ImageSet, team: Team, custom: Custom = NOTHING_CUSTOM
) -> Trainer:
    """It trains a copy of the pipeline's network."""
    settings = plan.settings
    compiled = fast.should_compile(settings.compile, team.device, 0)
    engine = fast.Engine.fastest(team.device, settings.precision, compiled).suited_to(pipe.unet)
    engine.lay_out(pipe.unet)
    network = _for_training(copy.deepcopy(pipe.unet))
    if settings.gradient_checkpointing:
        network.enable_gradient_checkpointing()
    return Trainer(
        network,
        custom.loss or named_loss(settings.loss, settings.snr_gamma),
        MovingAverage(pipe.unet, network, settings.ema_decay),
        Guides(pipe, settings.autoguidance_scale),
        Batches(images, pipe.process, settings, team),
        engine,
        settings,
        team,
        may_leave_weights_unused=custom.network is not None,
        group_by_name_only=plan.group_by_name_only,
    )


def _for_training(network: ModelMixin) -> ModelMixin:
    for layer in network.train().modules():
        weights = list(layer.parameters(recurse=False))
        is_frozen = weights and not any(weight.requires_grad for weight in weights)
        if is_frozen and getattr(layer, "track_running_stats", False):
            layer.eval()  # Its statistics are frozen with it.
    return network


def saved_like(pipe: DDPMPaperPipeline, folder: Path) -> DDPMPaperPipeline | None:
    """The pipeline in `folder`, whose network is of the same kind as that of `pipe`. None if it cannot be read."""
    own = pipe.unet.module if isinstance(pipe.unet, WrappedModule) else None
    try:
        with without_loading_bar():
            saved = DDPMPaperPipeline.without_record(str(folder.absolute()), own)
    except OSError, ValueError, SafetensorError:
        return None
    with suppress(DamagedRecord):
        saved.record = Record.load(folder, saved.process.id)
    saved.set_progress_bar_config(disable=True)
    return saved
