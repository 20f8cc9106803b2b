"""Drawing many images: in bounded memory, shared between processes, and able to carry on."""

from ddpm_hf.generation.drawing import Drawing
from ddpm_hf.generation.folder import generate
from ddpm_hf.generation.manifest import Manifest

__all__ = ["Drawing", "Manifest", "generate"]
