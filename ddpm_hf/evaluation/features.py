"""DINOv2 features, streamed to a cache whose key is the images, the preprocessing and the extractor."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import AutoModel

from ddpm_hf.config.locations import hub_id
from ddpm_hf.data import ImageSet
from ddpm_hf.data.cache import cached_file
from ddpm_hf.data.source import fingerprint
from ddpm_hf.errors import UserError
from ddpm_hf.images import three_bands
from ddpm_hf.runtime.messages import tracked
from ddpm_hf.runtime.precision import full_float32
from ddpm_hf.runtime.retrying import patiently
from ddpm_hf.storage.identity import weights_id

# As in the published DINOv2 figures (Stein et al. 2023): the whole image, with no crop.
SIDE = 224
PREPROCESSING = f"bicubic resize to {SIDE}x{SIDE}, ImageNet normalisation, class token, float32"
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
BATCH = 16


class Extractor:
    def __init__(self, name: str, device: torch.device) -> None:
        self.model = patiently(AutoModel.from_pretrained)(name, dtype=torch.float32).to(device).eval()
        if "dinov2" not in self.model.config.model_type:
            raise UserError(f"{name} is not a DINOv2. Use one such as facebook/dinov2-large or facebook/dinov2-small.")
        self.name, self.device = hub_id(name) or "a local DINOv2", device
        self.dimensions: int = self.model.config.hidden_size
        self.weights = weights_id(self.model)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Features of a uint8 batch."""
        # Resizing bytes with antialiasing is what PIL does.
        resized = interpolate(three_bands(pixels), (SIDE, SIDE), mode="bicubic", antialias=True)
        with full_float32(self.device):
            return self.model(((resized / 255 - MEAN) / STD).to(self.device)).pooler_output.cpu()

    def features(self, images: ImageSet) -> Tensor:
        """A row for each image, memory-mapped from the cache."""
        name = f"{fingerprint(images.digest, PREPROCESSING, self.weights)}.npy"
        path = cached_file("features", name, partial(self._write, images))
        return torch.from_numpy(np.load(path, mmap_mode="c"))

    def _write(self, images: ImageSet, path: Path) -> None:
        rows = np.lib.format.open_memmap(path, "w+", np.float32, (len(images), self.dimensions))
        starts = range(0, len(images), BATCH)
        for start in tracked(starts, "Batches of features", len(starts)):
            rows[start : start + BATCH] = self(images[start : start + BATCH]).numpy()
        rows.flush()
