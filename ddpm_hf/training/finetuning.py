"""What a run takes from the model that it starts from."""

import math
from typing import Any

import torch
from torch.nn.functional import pad

from ddpm_hf.conditioning import Classes
from ddpm_hf.config.presets import NETWORKS
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.errors import UserError, flag
from ddpm_hf.pairing import Pairing
from ddpm_hf.process import LEARNED_VARIANCES
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.schedules import STOCK_NAMES
from ddpm_hf.storage.fits import without_fits
from ddpm_hf.storage.stock import ALPHA_KEY, AUTOGUIDANCE_KEY, MEMORISED_KEY, PATCHES_KEY, SATURATED_KEY, WINDOW_KEY
from ddpm_hf.training.bases import Base
from ddpm_hf.unet import PaperUNet, image_shape, shape_config, size_multiple

SCHEDULE = ("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "prediction_type", "variance_type")
# Config keys that are not true of a model that is fine-tuned from it.
OF_THE_BASE = ("_name_or_path", ALPHA_KEY, AUTOGUIDANCE_KEY, MEMORISED_KEY, PATCHES_KEY, SATURATED_KEY, WINDOW_KEY)
# In pixels. The cost of attention grows with the square of this.
MOST_GROWTH = 4
OUR_NAMES = {"linear": "linear"} | {stock: ours for ours, stock in STOCK_NAMES.items()}


def at_size(base: Base, size: tuple[int, int] | None) -> Base:
    """`base` for images of the data's (height, width), if its network can take them."""
    channels, *sides = image_shape(base.config)
    if size is None or base.network is None or any(side % size_multiple(base.config) for side in size):
        return base
    if math.prod(size) > MOST_GROWTH * math.prod(sides):
        return base
    return base._replace(config=base.config | shape_config((channels, *size), base.config["in_channels"] - channels))


def inherit(settings: TrainSettings, base: Base) -> TrainSettings:
    """The settings of a fine-tuning run, which keeps its model's schedule, channels and objective."""
    if base.scheduler.process.variance_type == "learned":
        raise UserError("Stock's `learned` variance can go negative, so this model cannot be fine-tuned.")
    fixed = _fixed_settings(settings, base)
    # A stock model may have a schedule that no flag can name. Its scheduler is used whatever is recorded here.
    if name := OUR_NAMES.get(fixed.pop("beta_schedule")):
        fixed["beta_schedule"] = name
    channels, *sides = image_shape(base.config)
    defaults = {"init_from": base.name, "preset": "finetune", "channels": channels, "resolution": sides}
    defaults["dropout"] = _dropout(base.config) if base.network else None
    if base.scheduler.process.learns_variance:
        defaults["loss"] = "hybrid"
    return settings.over(defaults | fixed)


def _fixed_settings(settings: TrainSettings, base: Base) -> dict[str, Any]:
    given = settings.given()
    fixed = {name: base.scheduler.config[name] for name in SCHEDULE}
    if not base.scheduler.process.learns_variance and given.get("variance_type") not in (None, *LEARNED_VARIANCES):
        fixed["variance_type"] = given["variance_type"]  # The weights are the same for either fixed one.
    if base.network:
        fixed["channels"] = image_shape(base.config)[0]
    if base.network and Classes.of(base.config).names:
        fixed["conditional"] = True
    for name, value in fixed.items():
        if name in given and STOCK_NAMES.get(given[name], given[name]) != value:
            raise UserError(f"Going on from {base.name} fixes {name} at {value}. Leave {flag(name)} out.")
    return fixed


def _dropout(config: dict[str, Any]) -> float:
    """The paper's checkpoints were converted without their dropout."""
    widths = tuple(config.get("block_out_channels", ()))
    papers = (network.dropout for network in NETWORKS.values() if network.paper and network.widths == widths)
    return config.get("dropout") or next(papers, 0.0)


def scheduler_of(base: Base, settings: TrainSettings) -> DDPMPaperScheduler:
    config = without_fits(base.scheduler.config)
    return DDPMPaperScheduler.from_config(config, variance_type=settings.variance_type)


def network_config(base: Base, pairing: Pairing | None) -> dict[str, Any]:
    if not isinstance(base.network, PaperUNet):
        kind = type(base.network).__name__
        raise UserError(f"Only a UNet2DModel can be fine-tuned so. Pass this {kind} as `network` in Python.")
    if (known := Pairing.of(base.config)) and known.channels != (pairing and pairing.channels):
        raise UserError(f"{base.name} takes an input of {known.channels} channel(s). Give it pairs with such inputs.")
    classes = Classes.of(base.config)
    if base.config["class_embed_type"] or (classes.names and not classes.can_go_without):
        raise UserError("This model's classes have no names to match the data's labels to, so it cannot be fine-tuned.")
    return {key: value for key, value in base.config.items() if key not in OF_THE_BASE}


def copy_weights(base: PaperUNet, unet: PaperUNet) -> None:
    """A new class starts out as no class, and a new input as ignored, so the samples are at first unchanged."""
    weights = base.state_dict()
    new_channels = unet.config.in_channels - base.config.in_channels
    weights["conv_in.weight"] = pad(weights["conv_in.weight"], (0, 0, 0, 0, 0, new_channels))
    if names := Classes.of(unet.config).names:
        known = Classes(Classes.of(base.config).names)
        old = weights.get("class_embedding.weight", torch.zeros_like(unet.class_embedding.weight[:1]))
        rows = [known.names.index(name) if name in known.names else known.no_class for name in [*names, None]]
        weights["class_embedding.weight"] = old[rows]
    unet.load_state_dict(weights)
