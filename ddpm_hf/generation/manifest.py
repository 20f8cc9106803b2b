"""`samples.json`: how the samples in a folder were drawn."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ddpm_hf.config.choices import SampleFormat
from ddpm_hf.config.locations import anchored
from ddpm_hf.errors import UserError
from ddpm_hf.generation.drawing import Drawing
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.ledger import Ledger
from ddpm_hf.storage.names import MANIFEST
from ddpm_hf.storage.record import RunData


class Sampling(BaseModel):
    seed: int
    sampler: str
    num_inference_steps: int
    timesteps: str | list[int] | None
    eta: float | None
    class_labels: str | None
    guidance_scale: float
    autoguidance_scale: float = 1.0
    guide: str | None = None
    """The id of its weights."""
    resolution: str | None = None
    """If it is larger than the model's."""

    def __str__(self) -> str:
        parts = [self.sampler, f"{self.num_inference_steps} steps", f"seed {self.seed}"]
        extras = self.model_dump(include={"timesteps", "eta", "class_labels", "resolution"}, exclude_none=True)
        parts += [f"{name} {value}" for name, value in extras.items()]
        if self.guidance_scale != 1:
            parts.append(f"guidance {self.guidance_scale}")
        if self.guide:
            parts.append(f"autoguidance {self.autoguidance_scale:g} with the guide {self.guide[:8]}")
        return ", ".join(parts)


class Manifest(BaseModel):
    format_version: Literal[1, 2, 3] = 1
    weights: str
    scheduler: dict[str, Any]
    network_precision: str = "fp32"
    fit: float | None = None
    """The error of the fitted sampler, which tells one fit from another."""
    npz: bool
    tiff: bool = False
    renoised: bool = False
    """Whether `fast` drew any of them by its other algorithm."""
    sampling: Sampling
    model: str | None
    """With the model's folder at hand, scores of these samples can be recorded for its card."""
    data: RunData | None = None
    """The model's training data, which still holds once the model has moved or been trained further."""

    @classmethod
    def of(cls, drawing: Drawing, format: SampleFormat = "png") -> Manifest:
        pipe = drawing.pipe
        sampling = Sampling(**drawing.describe())
        schedule = {key: value for key, value in pipe.paper_scheduler.config.items() if not key.startswith("_")}
        fit = pipe.fits.solvers[sampling.num_inference_steps] if sampling.sampler == "fitted" else None
        record = pipe.record
        return cls(
            format_version=3,
            weights=record.weights,
            scheduler=json.loads(json.dumps(schedule)),
            network_precision=pipe.engine.precision,
            fit=fit.error if fit else None,
            npz=format == "npz",
            tiff=format == "tiff",
            sampling=sampling,
            model=anchored(pipe.config.get("_name_or_path")),
            data=record.data,
        )

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        """None if `generate` did not write to `folder`."""
        if not Ledger(folder).owns(MANIFEST):
            return None
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except ValidationError:
            advice = "Draw the samples again with `ddpm-hf sample --overwrite`."
            raise UserError(f"{folder / MANIFEST} is damaged. {advice}") from None

    def write(self, stage: Path) -> None:
        (stage / MANIFEST).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    @property
    def method(self) -> str:
        return f"{self.sampling}; some by DDIM with η = 1" if self.renoised else str(self.sampling)

    @property
    def process(self) -> str:
        return DDPMPaperScheduler.from_config(self.scheduler).process.id

    def differences(self, other: Manifest) -> list[str]:
        ours, theirs = (
            m.model_dump(exclude={"format_version", "model", "data", "sampling", "renoised"}) | m.sampling.model_dump()
            for m in (self, other)
        )
        return [name for name in ours if ours[name] != theirs[name]]
