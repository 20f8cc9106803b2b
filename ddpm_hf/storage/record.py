"""What was run on one set of weights. It is kept beside a saved pipeline, and is all that a model card may claim."""

import json
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape
from ddpm_hf.storage import version1, version2
from ddpm_hf.storage.identity import model_id
from ddpm_hf.storage.names import RECORD
from ddpm_hf.storage.reports import Scores, TrainingSummary

FORMAT_VERSION = 3


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RunData(Stored):
    """The data that a run was trained on. It holds a path, so it is never uploaded."""

    source: SourceSettings
    """Where the data was, and how it was read, scaled and split."""
    digest: str
    """Of the training images."""
    num_images: int
    labelled: bool = False
    """Whether the digest may cover their labels."""
    augment: list[str] = Field(default_factory=list)
    """The symmetries that the run applied, in which a copy may come out."""
    tables: Any = Field(None, exclude=True, repr=False)
    """The data itself, if it was given in Python. It lasts as long as the pipeline in memory."""


class Verdict(Stored):
    """The outcome of comparing a model's samples with its training images."""

    memorised: bool
    flagged: int
    samples: int
    method: str
    full: bool = False
    """Whether it is from `evaluate`, which also compares features."""
    provisional: bool = False
    """Whether `evaluate` may overturn it, as it was found of earlier weights, on other data or by an older search."""


class Record(Stored):
    weights: str
    """The `weights_id` that all the rest is true of."""
    process: str
    """The id of the process that the scores are true of."""
    training: TrainingSummary | None = None
    data: RunData | None = None
    scores: Scores = Field(default_factory=Scores)
    """The latest report of each kind."""
    verdict: Verdict | None = None

    @property
    def model(self) -> str:
        return model_id(self.weights, self.process)

    @property
    def memorised(self) -> bool:
        return self.verdict is not None and self.verdict.memorised

    @property
    def is_cleared(self) -> bool:
        """Whether the current search found no memorization in these weights."""
        return self.verdict is not None and not self.verdict.memorised and not self.verdict.provisional

    @property
    def facts(self) -> list[str]:
        """The kinds of thing that are known."""
        known: dict[str, Any] = {
            "training": self.training,
            **dict(sorted(self.scores.items())),
            "verdict": self.verdict,
        }
        known["memorised"] = self.memorised
        return [kind for kind, fact in known.items() if fact]

    def add_verdict(self, new: Verdict) -> None:
        """Copies that were once found stay found, whatever later samples show. Otherwise the firmer check counts."""
        old = self.verdict
        if old is None or _outranks(new, old):
            self.verdict = new

    def add(self, findings: Record) -> None:
        """Take in what was found of the same weights."""
        if findings.verdict:
            self.add_verdict(findings.verdict)
        if findings.process == self.process:
            self.scores |= findings.scores

    def fill_from(self, stored: Record) -> None:
        """Take in what other jobs have recorded of the same weights since this record was read."""
        if stored.weights != self.weights:
            return
        scores = self.scores.copy()
        self.add(stored)
        self.scores |= scores
        self.training = self.training or stored.training
        self.data = self.data or stored.data

    def for_weights(self, weights: str) -> Record:
        """Rounding, an adapter or more training voids all that is known, but is no cure for memorising."""
        verdict = self.verdict.model_copy(update={"provisional": True}) if self.verdict and self.memorised else None
        return Record(weights=weights, process=self.process, verdict=verdict)

    @classmethod
    def load(cls, folder: Path, process: str) -> Record | None:
        """The record in `folder`, whose pipeline has this `process`."""
        path = folder / RECORD
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("format_version")
            if version == 1:
                stored = version1.upgrade_record(stored, folder, process)
            if version <= FORMAT_VERSION:
                return cls.model_validate(version2.upgrade_record(stored) if version == 2 else stored)
        except ValueError, LookupError, TypeError, AttributeError:
            raise DamagedRecord(
                f"{path} is damaged. `ddpm-hf train --resume` writes a run's record again. "
                "Otherwise move it away: the model works without it."
            ) from None
        raise UserError(f"{path} has format version {version}, which needs a newer ddpm_hf. Upgrade to open it.")

    def write(self, stage: Path) -> None:
        stored = {"format_version": FORMAT_VERSION} | self.model_dump()
        (stage / RECORD).write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


class RecordedModel(Protocol):
    """What the layers below the pipeline know of it."""

    unet: Any

    @property
    def record(self) -> Record: ...

    @property
    def image_shape(self) -> Shape: ...


def _outranks(new: Verdict, old: Verdict) -> bool:
    if new.provisional != old.provisional:
        firm, provisional = (old, new) if new.provisional else (new, old)
        if firm.full or firm.memorised or not provisional.memorised:
            return firm is new
    return (new.memorised, new.full, new.samples) >= (old.memorised, old.full, old.samples)


class DamagedRecord(UserError):
    pass
