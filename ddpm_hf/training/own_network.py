"""A network that the user gives to `train`."""

import copy
from typing import Any

from diffusers import ModelMixin
from torch import nn
from xxhash import xxh3_64_hexdigest

from ddpm_hf.conditioning import Classes
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import ImageSet
from ddpm_hf.errors import UserError
from ddpm_hf.pipeline.portable import loads_as_stock
from ddpm_hf.pipeline.wrapped import WrappedModule
from ddpm_hf.storage.adapters import is_adapter, uncompiled, unwrapped
from ddpm_hf.storage.stock import AUTOGUIDANCE_KEY, PATCHES_KEY, SATURATED_KEY, WINDOW_KEY
from ddpm_hf.unet import image_shape

# At the rate that suits the whole network, LoRA's samples barely change in hundreds of steps.
ADAPTER_RATE = 1e-3


class OwnNetwork:
    def __init__(self, network: nn.Module) -> None:
        if not isinstance(network, nn.Module):
            raise UserError(f"The network is a {type(network).__name__}. Pass a module, such as pipe.unet.")
        self.module = uncompiled(network.module if isinstance(network, WrappedModule) else network)
        if not any(weight.requires_grad for weight in self.module.parameters()):
            raise UserError("No weight of the network requires gradients, so nothing would be trained.")
        places = [tensor.data_ptr() for tensor in self.module.state_dict().values() if tensor.numel()]
        if len(set(places)) < len(places):
            raise UserError("The network holds a tensor under two names, which safetensors cannot save. Keep one.")
        model = unwrapped(self.module)
        self.config = dict(model.config) if isinstance(model, ModelMixin) and hasattr(model, "config") else {}
        self.is_stock = loads_as_stock(self.module)

    def describe(self) -> str:
        """Changes with whatever shows of how the weights are used, but not with their values."""
        weights = [(name, *weight.shape, weight.requires_grad) for name, weight in self.module.named_parameters()]
        scales = [getattr(layer, "scaling", None) for layer in self.module.modules() if is_adapter(layer)]
        return f"{type(self.module).__name__} {xxh3_64_hexdigest(repr((weights, scales)).encode())[:8]}"

    def settings(self, requested: TrainSettings) -> TrainSettings:
        """With what the network decides filled in."""
        kind = type(self.module).__name__
        requested.refuse(["dropout"], "on a network of your own")
        if requested.given().get("autoguidance_scale", 1) != 1:
            raise UserError("No guide is kept for a network of your own. Leave autoguidance_scale out.")
        if requested.gradient_checkpointing and not getattr(self.module, "_supports_gradient_checkpointing", False):
            raise UserError(f"A {kind} has no gradient checkpointing. Leave it out.")
        if requested.push_to_hub and not self.is_stock:
            raise UserError(f"diffusers could not load a {kind} from the Hub. Save it instead.")
        implied: dict[str, Any] = {"autoguidance_scale": 1.0}
        if "in_channels" in self.config:
            if not requested.has_inputs:
                implied["channels"] = self.config["in_channels"]
            if self.config.get("sample_size"):
                implied["resolution"] = image_shape(self.config)[1:]
        if self.config.get("num_class_embeds"):
            implied["conditional"] = True
        if self._trains_only_adapters() and requested.preset in (None, "finetune"):
            implied["learning_rate"] = ADAPTER_RATE
        return requested.over(implied)

    def _trains_only_adapters(self) -> bool:
        adapters = [layer for layer in self.module.modules() if is_adapter(layer)]
        adapted = {weight for adapter in adapters for weight in adapter.parameters()}
        return all(weight in adapted for weight in self.module.parameters() if weight.requires_grad)

    def config_for(self, images: ImageSet) -> dict[str, Any]:
        """Refuses a network that was built for other data."""
        wanted = images.shape[0] + (images.pairing.channels if images.pairing else 0)
        channels = self.config.get("in_channels", wanted)
        if channels != wanted:
            advice = f"An image and its input have {wanted}." if images.pairing else "Leave channels out."
            raise UserError(f"The network takes {channels} channel(s). {advice}")
        if "num_class_embeds" in self.config:
            embeddings = Classes(images.class_names).network_config().get("num_class_embeds")
            known = Classes.of(self.config)
            is_renamed = known.can_go_without and known.names != images.class_names
            if (self.config["num_class_embeds"] or None) != embeddings or is_renamed:
                raise UserError(
                    f"The network's classes are not the data's {len(images.class_names)}. "
                    f"Build it with num_class_embeds={embeddings}, which counts one for no class."
                )
        class_capacity = self.config.get("num_embeds_ada_norm")
        if class_capacity is not None and class_capacity < len(images.class_names):
            raise UserError(
                f"The network has num_embeds_ada_norm={class_capacity}, and the data has "
                f"{len(images.class_names)} classes. Build it with at least that many."
            )
        of_its_earlier_run = (AUTOGUIDANCE_KEY, PATCHES_KEY, SATURATED_KEY, WINDOW_KEY)
        return {key: None for key in of_its_earlier_run if key in self.config}

    def copy(self, config: dict[str, Any]) -> nn.Module:
        """In float32, and in the form that a pipeline can hold."""
        network = copy.deepcopy(self.module).float()
        if not self.is_stock:
            return WrappedModule(network, **config)
        network.register_to_config(**config)
        return network
