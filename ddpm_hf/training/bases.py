"""The model that a run goes on from: that of `init_from`, or the one that a given network came from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import ModelMixin
from torch import nn

from ddpm_hf.config.locations import hub_id
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.errors import UserError
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.origin import Origin
from ddpm_hf.runtime.messages import without_loading_bar
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.identity import tensor_digest
from ddpm_hf.storage.record import DamagedRecord, Record
from ddpm_hf.training.own_network import OwnNetwork


class Base(NamedTuple):
    name: str
    scheduler: DDPMPaperScheduler
    config: dict[str, Any]
    """Its network's."""
    network: ModelMixin | None
    """None where the run has a network of the user's."""
    record: Record | None = None


def find_base(requested: TrainSettings, own: OwnNetwork | None) -> Base | None:
    if requested.init_from:
        base = _load(requested.init_from)
        return base._replace(network=None) if own else base
    if own is None:
        return None
    if origin := Origin.of(own.module):
        return Base(origin.name, DDPMPaperScheduler.from_config(origin.scheduler), origin.network, None)
    places = (getattr(layer, "_internal_dict", {}).get("_name_or_path") for layer in own.module.modules())
    place = next(filter(None, places), None)
    if place is None:
        return None
    if source := _source_of(own.module, Path(place)):
        return source._replace(network=None)
    if "prediction_type" in requested.given():
        return None
    raise UserError(
        f"The network names {place}, but its weights are not those of a pipeline there, so its schedule is not known.\n"
        'Give init_from for that pipeline, or choose the objective with prediction_type="epsilon" or another.'
    )


def _load(name: str) -> Base:
    with without_loading_bar():
        pipe = DDPMPaperPipeline.without_record(name)
    with suppress(DamagedRecord):
        pipe.record = Record.load(Path(name), pipe.process.id) or pipe.record
    return Base(name, pipe.paper_scheduler, dict(pipe.unet.config), pipe.unet, pipe.record)


def _source_of(network: nn.Module, place: Path) -> Base | None:
    """The pipeline that diffusers loaded `network` from. One that was only built from its config names it too."""
    name = (place.parent if place.name == "unet" else place).as_posix()
    try:
        base = _load(name)
    except OSError, UserError:
        return None
    if base.network is None or _digests(network).isdisjoint(_digests(base.network)):
        return None
    cached = None if hub_id(name) else re.search(r"/models--([^/]+)/snapshots/", name)
    return base._replace(name=cached[1].replace("--", "/")) if cached else base


def _digests(network: nn.Module) -> set[str]:
    matrices = (weight for weight in network.parameters() if weight.ndim > 1 and weight.half().any())
    return {tensor_digest({"": weight}, torch.float16) for weight in matrices}
