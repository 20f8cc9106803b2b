"""A plain module in the form that a pipeline can hold. Saved folders name this file, so it keeps its path."""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
lazy from diffusers import DiTTransformer2DModel

from ddpm_hf.denoiser import call_network
from ddpm_hf.errors import UserError, one_line
from ddpm_hf.storage.adapters import merged, unwrapped

HOW_TO_LOAD = "DDPMPaperPipeline.from_pretrained(folder, network=YourNetwork())"


class WrappedModule(ModelMixin, ConfigMixin):
    """Its weights and its images' shape are saved. Its code is not, so loading takes another such module."""

    config_name = "config.json"
    _supports_gradient_checkpointing = True  # As far as the module does.

    def __init__(self, module: nn.Module, **config: Any) -> None:
        super().__init__()
        self.module = module
        self.register_to_config(**config)

    def forward(self, x: Tensor, index: Tensor, **inputs: Tensor) -> Tensor:
        # A DiT requires labels. The index after its last class is its null class.
        model = unwrapped(self.module)
        if isinstance(model, DiTTransformer2DModel):
            inputs.setdefault("class_labels", torch.full((len(x),), model.config.num_embeds_ada_norm, device=x.device))
        return call_network(self.module, x, index.expand(len(x)), inputs)

    @classmethod
    def load(cls, module: nn.Module, folder: Path) -> Self:
        if not (folder / cls.config_name).is_file() or cls.load_config(folder)["_class_name"] != cls.__name__:
            raise UserError(f"{folder.parent} is not the folder of a run that needs one. Leave network out.")
        wrapped = cls(copy.deepcopy(merged(module)), **cls.load_config(folder))
        try:
            wrapped.load_state_dict(load_file(folder / SAFETENSORS_WEIGHTS_NAME))
        except (RuntimeError, SafetensorError) as error:
            cause = one_line(error)
            raise UserError(
                f"This {type(module).__name__} is not like the saved network, or that is damaged. {cause}"
            ) from None
        return wrapped.eval()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self:
        raise UserError(f"This model's network is defined in your own code. Load it in Python: {HOW_TO_LOAD}.")
