"""A model's weaker guide. Its own is saved in a folder that stock diffusers ignores."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from diffusers.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor, nn

from ddpm_hf.conditioning import Classes
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.runtime.retrying import patiently
from ddpm_hf.storage.names import GUIDE
from ddpm_hf.storage.stock import AUTOGUIDANCE_KEY
from ddpm_hf.unet import PaperUNet, size_multiple
lazy from ddpm_hf.pipeline.saving import PortablePipeline

logger = get_logger(__name__)
# The arguments of `from_pretrained` that say where the files are.
WHERE = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
# The guide is not a diffusers component, so a pipeline that is built from another's network looks it up here.
GUIDE_BY_NETWORK: WeakKeyDictionary[nn.Module, PaperUNet | None] = WeakKeyDictionary()


def own_scale(unet: nn.Module) -> float | None:
    """The autoguidance scale of a network that was trained with a guide. Any other has no use for one that is there."""
    return getattr(unet, "config", {}).get(AUTOGUIDANCE_KEY)


def load_guide(name: str, arguments: Mapping[str, Any]) -> PaperUNet | None:
    """From the pipeline's folder or Hub id. Stock diffusers leaves the guide behind when it saves a copy."""
    where = {key: value for key, value in arguments.items() if key in WHERE}
    try:
        guide = patiently(PaperUNet.from_pretrained)(name, subfolder=GUIDE, use_safetensors=True, **where)
    except OSError, ValueError:
        logger.warning("The %s folder of %s is missing or damaged, so its samples are not autoguided.", GUIDE, name)
        return None
    unmap(guide)
    return guide


def load_sibling_guide(unet: nn.Module) -> PaperUNet | None:
    """Load the guide from the directory or Hub snapshot that `unet` came from, so that both have one revision."""
    config = getattr(unet, "config", {})
    unet_directory = Path(config.get("_name_or_path") or "")
    if unet_directory.name != "unet" or not unet_directory.is_dir():
        return None
    model_directory = unet_directory.parent
    repository_directory = model_directory.parent.parent
    if not repository_directory.name.startswith("models--"):
        return load_guide(str(model_directory), {})
    # diffusers downloads the guide's weights without its config, and does not pass its token on.
    with suppress(OSError, RuntimeError):  # A guide that was set by hand may have another architecture.
        guide = PaperUNet.from_config(config)
        guide.load_state_dict(load_file(model_directory / GUIDE / SAFETENSORS_WEIGHTS_NAME))
        return guide.eval()
    repo_id = repository_directory.name.removeprefix("models--").replace("--", "/")
    return load_guide(repo_id, {"revision": model_directory.name, "cache_dir": repository_directory.parent})


def unmap(network: nn.Module) -> None:
    """Loaded weights are mapped from their file, which Windows would then not let a run replace."""
    for weight in (*network.parameters(), *network.buffers()):
        weight.data = weight.data.clone()


def guide_denoiser(pipe: PortablePipeline, other: PortablePipeline | None) -> Denoiser:
    """That of `other`, or of the pipeline's own guide. It runs where and as the pipeline does."""
    device = pipe._execution_device
    engine = replace(pipe.engine)  # An engine keeps the rounded weights of one network.
    if other is None:
        if pipe.guide is None or not own_scale(pipe.unet):
            raise UserError("This model has no guide for autoguidance. Give one, or leave the scale at 1.")
        # It is no component, so diffusers does not move it with the pipeline.
        return Denoiser(engine.for_inference(pipe.guide.to(device), device), pipe.process)
    _check_other(pipe, other)
    network = engine.suited_to(other.unet).for_inference(other.unet, device)
    if other.class_names != pipe.class_names:
        network = _WithoutClass(network, other.classes)
    return Denoiser(network, other.process)


def _check_other(pipe: PortablePipeline, other: PortablePipeline) -> None:
    if not hasattr(other, "image_shape"):
        raise UserError(f"The guide is a {type(other).__name__}. Load it with DDPMPaperPipeline.from_pretrained.")
    if other._execution_device != pipe._execution_device:
        raise UserError(f"The guide is on {other._execution_device}. Move it to {pipe._execution_device} with .to.")
    channels, *sides = pipe.image_shape
    multiple = size_multiple(other.unet.config)
    if other.image_shape[0] != channels or any(side % multiple for side in sides):
        raise UserError(
            f"The guide needs {other.image_shape[0]} channel(s) and sides that are multiples of {multiple}, and the "
            f"model's images are {pipe.image_shape}. Choose another guide."
        )


class _WithoutClass(nn.Module):
    """A network whose classes are not the model's."""

    def __init__(self, network: nn.Module, classes: Classes) -> None:
        super().__init__()
        self.network = network
        self.classes = classes

    def forward(self, x: Tensor, index: Tensor, **_: Tensor) -> Tensor:
        return self.network(x, index, **self.classes.encode(None, len(x)).to(x.device).inputs)
