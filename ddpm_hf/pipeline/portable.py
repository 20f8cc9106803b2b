"""The parts of a pipeline as they are saved, so that what loads is the model that was in memory."""

import inspect
from typing import Any

import torch
from diffusers import ModelMixin, SchedulerMixin, UNet2DModel
from torch import nn

from ddpm_hf.errors import UserError
from ddpm_hf.sampling.solvers.stock import has_parameter
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.adapters import merged
from ddpm_hf.unet import PaperUNet


def portable_network(unet: nn.Module) -> nn.Module:
    """`unet`, or a copy with its adapters merged. It is refused if its config would build another network."""
    unet = merged(unet)
    if not isinstance(unet, ModelMixin):
        raise UserError(f"diffusers cannot save a {type(unet).__name__}. Make the network a ModelMixin.")
    # Any other class is saved under its own name, as diffusers would.
    if _is_saved_as_stock(unet) and (change := _change_from_stock(unet)):
        raise UserError(
            f"This network would load again as a plain UNet2DModel, but {change}. "
            "Save its state_dict yourself, or make it a ModelMixin of its own that does not extend PaperUNet."
        )
    return unet


def loads_as_stock(network: nn.Module) -> bool:
    plain = merged(network)
    return _is_saved_as_stock(plain) and _change_from_stock(plain) is None


def runs_in_stock_pipeline(scheduler: SchedulerMixin) -> bool:
    """`DDPMPipeline` always passes a generator, and never scales the noise or the network's input."""
    return has_parameter(scheduler.step, "generator") and scheduler.init_noise_sigma == 1


def check_network_inputs(network: nn.Module) -> None:
    """Reject a network that requires an input other than the sample, the timestep and class indices."""
    if not isinstance(network, ModelMixin):
        return
    parameters = list(inspect.signature(network.forward).parameters.values())[2:]
    required_names = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if getattr(network, "config", {}).get("class_embed_type") == "identity":
        required_names.append('class embedding vectors (class_embed_type="identity")')
    if unsupported_names := [name for name in required_names if name != "class_labels"]:
        raise UserError(
            f"{type(network).__name__} requires {unsupported_names[0]}, which a DDPM pipeline does not provide. "
            "Use the diffusers pipeline that it was trained for."
        )


def check_scheduler(scheduler: SchedulerMixin) -> None:
    if isinstance(scheduler, DDPMPaperScheduler) and type(scheduler) is not DDPMPaperScheduler:
        raise UserError(
            f"{type(scheduler).__name__} would load again as a plain DDPMScheduler. "
            "Put DDPMPaperScheduler.from_config(pipe.scheduler.config) in its place to save that."
        )


def _is_saved_as_stock(unet: nn.Module) -> bool:
    return isinstance(unet, PaperUNet) or type(unet) is UNet2DModel


def _change_from_stock(unet: UNet2DModel) -> str | None:
    if type(unet).forward is not UNet2DModel.forward or type(unet).__call__ is not UNet2DModel.__call__:
        return f"{type(unet).__name__} has a forward of its own"
    with torch.device("meta"):
        stock = _describe(UNet2DModel.from_config(dict(unet.config) | {"_use_default_values": []}))
    ours = _describe(unet)
    changed = [name for name in ours | stock if ours.get(name) != stock.get(name)]
    return f"its {changed[0]} is not what its config describes" if changed else None


def _describe(unet: nn.Module) -> dict[str, Any]:
    layers = {name: type(layer) for name, layer in unet.named_modules(remove_duplicate=False) if name}
    return layers | {name: weight.shape for name, weight in unet.state_dict().items()}
