"""`ddpm_hf.train`."""

import inspect
import os
from collections.abc import Sequence
from typing import get_args

from torch import nn

from ddpm_hf import losses
from ddpm_hf.config import choices
from ddpm_hf.config.documenting import with_help_of
from ddpm_hf.config.locations import IN_MEMORY, Place
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.config.spelling import naming_arguments
from ddpm_hf.data import GivenData, as_tables
from ddpm_hf.errors import UserError
from ddpm_hf.losses import Loss
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.training.custom import Callback, Custom
from ddpm_hf.training.job import run_training
from ddpm_hf.training.own_network import OwnNetwork


@naming_arguments
@with_help_of(TrainSettings)
def train(
    dataset: Place | GivenData | None = None,
    *,
    network: nn.Module | None = None,
    loss: choices.LossName | Loss | None = None,
    callback: Callback | None = None,
    # The run
    output_dir: Place | None = None,
    config: Place | None = None,
    resume: bool | None = None,
    init_from: Place | None = None,
    preset: choices.PresetName | None = None,
    max_steps: int | None = None,
    patience: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    # The data
    resolution: int | str | tuple[int, int] | None = None,
    channels: int | None = None,
    dataset_config: str | None = None,
    dataset_revision: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    input_dataset: Place | None = None,
    input_column: str | None = None,
    input_from: str | None = None,
    input_window: str | tuple[float, float] | None = None,
    crop: choices.Crop | None = None,
    window: str | tuple[float, float] | None = None,
    bit_depth: int | None = None,
    background: choices.Background | None = None,
    skip_unreadable: bool | None = None,
    data_rules: int | None = None,
    # The recipe
    optimizer: choices.OptimizerName | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    decay_after: int | None = None,
    weight_decay: float | None = None,
    max_grad_norm: float | None = None,
    ema_decay: float | None = None,
    dropout: float | None = None,
    flip: bool | None = None,
    augment: choices.Symmetry | Sequence[choices.Symmetry] | None = None,
    stratify: bool | None = None,
    autoguidance_scale: float | None = None,
    conditional: bool | None = None,
    label_dropout: float | None = None,
    # The diffusion
    num_train_timesteps: int | None = None,
    beta_schedule: choices.ScheduleName | None = None,
    beta_start: float | None = None,
    beta_end: float | None = None,
    prediction_type: choices.PredictionType | None = None,
    variance_type: choices.VarianceType | None = None,
    snr_gamma: float | None = None,
    noise_levels: choices.NoiseLevels | None = None,
    log_snr_mean: float | None = None,
    log_snr_std: float | None = None,
    # The machine
    device: str | None = None,
    threads: int | None = None,
    precision: choices.TrainingPrecision | None = None,
    compile: choices.CompileChoice | None = None,
    gradient_accumulation_steps: int | None = None,
    gradient_checkpointing: bool | None = None,
    # Saving and reporting
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = None,
    keep_best: bool | None = None,
    log_every: int | None = None,
    eval_every: int | None = None,
    report_to: str | None = None,
    push_to_hub: str | None = None,
    public: bool | None = None,
    allow_memorised: bool | None = None,
    allow_unchecked: bool | None = None,
) -> DDPMPaperPipeline:
    """Train a DDPM (Algorithm 1), and save it in `output_dir`.

    An argument that is left at None comes from the checkpoint, the `config` file, the preset or the data.

    Args:
        dataset: whatever `--dataset` takes; an array or tensor of images; a list or stream of images, or of (image,
            label) pairs; a torch dataset or one from `datasets`; or a dict of these by split.
        network: any module that `Denoiser` takes, in the place of the preset's. A copy of it is trained, in the weights
            that require gradients. PEFT adapters are merged in the saved pipeline. One that came from a saved pipeline
            keeps that pipeline's schedule, unless `init_from` names another.
        loss: a name, or a function `loss(denoiser, batch)` that returns a number for each image. See `ddpm_hf.losses`.
        callback: called as `callback(pipe, step, loss)` after each step, in the main process. If it returns True, the
            run saves and stops.

    Returns:
        The pipeline, with the EMA weights. They are the last, or the best if the run stopped for getting worse.

    Raises:
        UserError: for settings or data that cannot be used.

    Examples:
        >>> pipe = train("my-images", output_dir="runs/new", max_steps=2000, resume=True)
    """
    settings = {name: value for name, value in locals().items() if name in TrainSettings.model_fields}
    given = None if isinstance(dataset, str | os.PathLike) else dataset
    if not isinstance(input_dataset, str | os.PathLike | None):
        raise UserError('input_dataset is a path. Pass pairs in memory as dicts, and name a key with input_column="…".')
    if given is not None:
        settings["dataset"] = IN_MEMORY
    if inspect.getmodule(loss) is losses and (name := getattr(loss, "__name__", None)) in get_args(choices.LossName):
        settings["loss"] = name
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise UserError("The loss has weights, which would not be trained. Freeze them, or move them to the network.")
    own_loss = settings.pop("loss") if callable(settings["loss"]) else None
    own_network = None if network is None else OwnNetwork(network)
    requested = TrainSettings.of(settings)
    tables = None if given is None else as_tables(given)
    return run_training(requested, tables, Custom(own_network, own_loss, callback))
