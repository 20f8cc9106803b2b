"""What a run will do, worked out once from what was asked. Nothing here reads a file or changes its arguments."""

from dataclasses import dataclass
from typing import Any

from ddpm_hf import fast
from ddpm_hf.conditioning import Classes
from ddpm_hf.config.choices import BETA_END, BETA_START, TIMESTEPS
from ddpm_hf.config.settings import PUBLISHING_SETTINGS, TrainSettings
from ddpm_hf.data import ImageSet, TrainingData
from ddpm_hf.errors import UserError, flag
from ddpm_hf.process import LEARNED_VARIANCES
from ddpm_hf.runtime.precision import choose_precision
from ddpm_hf.runtime.team import Team
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.checkpoints import RunState
from ddpm_hf.storage.stock import ALPHA_KEY, PATCHES_KEY, SATURATED_KEY, WINDOW_KEY
from ddpm_hf.training import defaults, finetuning, resuming
from ddpm_hf.training.bases import Base
from ddpm_hf.training.custom import NOTHING_CUSTOM, Custom
from ddpm_hf.unet import check_size, image_shape, preset_config, shape_config, size_multiple

# The most of x_0's amplitude that x_T may keep. Sampling starts from pure noise.
MAX_FINAL_SIGNAL = 0.05


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    """With nothing left open."""
    asked_precision: str
    """The settings hold what it comes to on this machine."""
    network: dict[str, Any]
    """The network's config."""
    scheduler: DDPMPaperScheduler
    group_by_name_only: bool = False
    """See `RunState`."""


def resolve(
    requested: TrainSettings,
    checkpoint: RunState | None,
    base: Base | None,
    data: TrainingData,
    team: Team,
    custom: Custom = NOTHING_CUSTOM,
) -> Plan:
    """The user's choices come first, then the checkpoint's or the base model's, the data's, and the machine's."""
    images = data.train
    channels, height, width = images.shape
    of_data = {
        "preset": defaults.suitable_preset(images),
        "resolution": (height, width),
        "channels": channels,
    }
    settings = before_data(requested, checkpoint, base, custom).over(of_data)
    if checkpoint:
        resuming.check_data(checkpoint, images, settings)
        scheduler = DDPMPaperScheduler.from_config(checkpoint.scheduler)
        network = checkpoint.unet
    else:
        settings = _with_defaults(settings, data, custom)
        scheduler = finetuning.scheduler_of(base, settings) if base else _new_scheduler(settings)
        network = _network_config(settings, images, scheduler, base, custom)
    if requested.config is None:  # A file may hold them from a run on other data.
        _check_watching(requested, settings, data)
    of_machine: dict[str, str] = {"precision": choose_precision(team.device, settings.precision)}
    if settings.compile == "auto":
        of_machine["compile"] = "always" if _repays_compiling(settings, network, team, custom) else "never"
    group_by_name_only = checkpoint is not None and checkpoint.group_by_name_only
    return Plan(settings.model_copy(update=of_machine), settings.precision, network, scheduler, group_by_name_only)


def before_data(
    requested: TrainSettings, checkpoint: RunState | None, base: Base | None, custom: Custom
) -> TrainSettings:
    """The part of `resolve` that says how to read the data. What is meaningless or would have no effect is refused."""
    settings = custom.settings(requested)
    if checkpoint:
        settings = resuming.resumed_settings(requested, checkpoint, custom)
    elif base:
        settings = finetuning.inherit(settings, base)
    _check(settings, custom)
    return settings


def _with_defaults(settings: TrainSettings, data: TrainingData, custom: Custom) -> TrainSettings:
    _, height, width = data.train.shape
    if "turns" in settings.augment and height != width:
        raise UserError(f"Quarter turns need square images, and these are {height}x{width}. Use --augment hflip,vflip.")
    suited = defaults.suited_to(settings, data)
    if custom.network:
        suited.pop("dropout", None)
    settings = settings.over(suited)
    if settings.noise_levels == "uniform":
        settings.refuse(["log_snr_mean", "log_snr_std"], "with --noise-levels uniform")
    return settings


def _check_watching(requested: TrainSettings, settings: TrainSettings, data: TrainingData) -> None:
    given = requested.given()
    for name in ("patience", "keep_best"):
        if given.get(name) and not (data.held_out and settings.eval_every):
            raise UserError(f"{flag(name)} needs held-out images, and --eval-every above 0. Leave it out.")
    if given.get("patience") and not settings.keep_best:
        raise UserError("This run does not keep its best weights, so --patience has none to go back to. Leave it out.")


def _check(settings: TrainSettings, custom: Custom) -> None:
    learned = settings.variance_type in LEARNED_VARIANCES
    if learned and settings.loss not in ("bound", "hybrid") and not custom.loss:
        raise UserError(f"--loss {settings.loss} would never train a learned variance. Use --loss bound or hybrid.")
    if settings.loss == "hybrid" and not learned:
        raise UserError("--loss hybrid trains a variance. Add --variance-type learned_range or learned_log.")
    if settings.preset == "finetune" and settings.init_from is None and not custom.network:
        raise UserError("--preset finetune needs a model to start from. Add --init-from.")
    if settings.loss != "min_snr":
        settings.refuse(["snr_gamma"], "without --loss min_snr")
    if not settings.conditional:
        settings.refuse(["label_dropout", "label_column"], "without --conditional")
    if settings.push_to_hub is None:
        settings.refuse(PUBLISHING_SETTINGS, "without --push-to-hub")
    if settings.compile == "graphs" and settings.gradient_accumulation_steps > 1:
        raise UserError("A CUDA graph would write each pass's gradients over those of the last. Use --compile always.")


def _new_scheduler(settings: TrainSettings) -> DDPMPaperScheduler:
    if settings.beta_schedule == "cosine" and (settings.beta_start or settings.beta_end):
        raise UserError("The cosine schedule has no ends to set. Leave out --beta-start and --beta-end.")
    scale = TIMESTEPS / settings.num_train_timesteps
    arguments = settings.model_dump(include=set(finetuning.SCHEDULE))
    arguments["beta_start"] = settings.beta_start or BETA_START * scale
    arguments["beta_end"] = settings.beta_end or BETA_END * scale
    if settings.beta_schedule != "cosine" and arguments["beta_end"] >= 1:
        raise UserError("β_T must lie between 0 and 1. Use more timesteps, a lower --beta-end or the cosine schedule.")
    scheduler = DDPMPaperScheduler(**arguments)
    signal = float(scheduler.process.signal[-1])
    if signal > MAX_FINAL_SIGNAL:
        raise UserError(
            f"This schedule leaves {signal:.0%} of the image in x_T, which must be noise. Raise --beta-end."
        )
    return scheduler


def _network_config(
    settings: TrainSettings,
    images: ImageSet,
    scheduler: DDPMPaperScheduler,
    base: Base | None,
    custom: Custom,
) -> dict[str, Any]:
    channels, height, width = images.shape
    if custom.network:
        config = custom.network.config_for(images)
    elif base:
        config = finetuning.network_config(base, images.pairing)
    else:
        config = preset_config(str(settings.preset), (height, width))
        config["out_channels"] = 2 * channels if scheduler.process.learns_variance else channels
    if images.pairing:
        check_size(height, width, size_multiple(config))
        config |= images.pairing.network_config()
    config |= shape_config(images.shape, images.pairing.channels if images.pairing else 0)
    config |= Classes(images.class_names).network_config()
    if settings.dropout is not None:
        config["dropout"] = settings.dropout
    if images.window:
        config[WINDOW_KEY] = str(images.window)
    if images.has_alpha:
        config[ALPHA_KEY] = True
    if settings.crop == "random":
        config[PATCHES_KEY] = True
    if defaults.is_saturated(images):
        config[SATURATED_KEY] = True
    return config


def _repays_compiling(settings: TrainSettings, network: dict[str, Any], team: Team, custom: Custom) -> bool:
    evaluations = 3 * settings.max_steps * settings.batch_size / team.size  # Backwards counts twice.
    _, height, width = image_shape(network)
    if custom.network:
        feature_count = fast.count_features_per_pixel(custom.network.module)
    else:
        feature_count = network["block_out_channels"][0]
    activation_count = evaluations * height * width * feature_count
    return team.device.type != "cpu" and bool(fast.should_compile("auto", team.device, activation_count))
