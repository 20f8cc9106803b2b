"""What publishing needs of a pipeline, which lies in a layer above and calls this one."""

import os
from pathlib import Path
from typing import Any, Protocol

import torch

from ddpm_hf.conditioning import Classes
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.pairing import Pairing
from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling import Chain
from ddpm_hf.storage.record import RecordedModel
lazy from ddpm_hf.data import GivenData

type TrainingSource = str | os.PathLike[str] | GivenData | SourceSettings | None


class Model(RecordedModel, Protocol):
    @property
    def process(self) -> Process: ...

    @property
    def classes(self) -> Classes: ...

    @property
    def pairing(self) -> Pairing | None: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def autoguidance_scale(self) -> float: ...

    def write_guide(self, stage: Path) -> None: ...

    def chain(self, *arguments: Any, **options: Any) -> Chain: ...

    def noise(self, count: int, generator: Generators) -> torch.Tensor: ...

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """As `DDPMPaperPipeline.__call__`."""
