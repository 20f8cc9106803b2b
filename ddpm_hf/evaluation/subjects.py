"""What can be evaluated: a model, the samples that `ddpm-hf sample` drew, or any other images."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddpm_hf.config.locations import hub_id
from ddpm_hf.config.settings import DataSettings, EvaluateSettings, SampleSettings
from ddpm_hf.data import ImageSet, Tables, load_images
from ddpm_hf.data.cache import spool
from ddpm_hf.data.folders import folder_splits, on_disk
from ddpm_hf.data.loading import common_shape, deep_range
from ddpm_hf.data.outputs import drawn_samples
from ddpm_hf.data.patches import Patches
from ddpm_hf.data.window import choose_input_window
from ddpm_hf.errors import UserError
from ddpm_hf.generation import Drawing, Manifest
from ddpm_hf.images import Shape
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.checkpoints import is_checkpoint
from ddpm_hf.storage.ledger import Ledger
from ddpm_hf.storage.names import ARCHIVE, MODEL_INDEX, sample_index
from ddpm_hf.storage.record import Record


class Model:
    """Draws its own samples."""

    def __init__(self, subject: DDPMPaperPipeline | str, settings: EvaluateSettings, team: Team) -> None:
        self.settings, self.team = settings, team
        self.count = settings.num_images or settings.DEFAULT_SAMPLES
        # A copy can take another device or precision, and leave the caller's pipeline as it is.
        self.pipe = open_pipeline(subject, team) if isinstance(subject, str) else copy.copy(subject)
        self.drawing = Drawing(self.pipe, settings, team)
        if isinstance(subject, str):
            self._speed_up(settings)
        else:
            self._borrow(subject)
        _refuse_other_shape(settings, self.pipe.image_shape)
        self.manifest = Manifest.of(self.drawing)

    def draw(self, scratch: Path) -> ImageSet | None:
        """Every process takes part, and the main one gets the images."""
        batches = (pixels for _, pixels in self.drawing.batches(range(self.count), self.count))
        if self.team.is_main:
            table = spool(batches, scratch / "samples.arrow")
            self.manifest.renoised = self.drawing.renoised > 0
            return ImageSet.of_table(table, self.pipe.image_shape)
        for _ in batches:
            pass
        return None

    def _borrow(self, pipe: DDPMPaperPipeline) -> None:
        chosen = self.settings.model_fields_set
        if pipe._execution_device != self.team.device:
            self.pipe.unet = copy.deepcopy(pipe.unet).to(self.team.device)
            self.pipe.guide = copy.deepcopy(pipe.guide)
            self._speed_up(self.settings)
        elif "precision" in chosen:
            self._speed_up(self.settings)
        elif "compile" in chosen:
            self._speed_up(self.settings.model_copy(update={"precision": pipe.engine.precision}))

    def _speed_up(self, settings: EvaluateSettings) -> None:
        speed_up(self.pipe, settings, self.drawing.count_evaluations(self.count) / self.team.size)


@dataclass
class Images:
    """Were drawn earlier, or came from elsewhere."""

    source: DataSettings
    tables: Any = None
    manifest: Manifest | None = None
    is_whole: bool = True
    """Whether they are all the samples that were drawn, unchanged."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, subject: str | Tables, settings: EvaluateSettings) -> Images:
        settings.refuse([*SampleSettings.model_fields, "precision", "compile"], "on images that are already drawn")
        reading = settings.model_dump(include={"background", "skip_unreadable"})
        if not isinstance(subject, str):
            return cls(DataSettings(**reading), subject)
        path = Path(subject)
        folder = path.parent if path.name == ARCHIVE else path
        manifest = Manifest.read(folder)
        if manifest is None or (path != folder and not manifest.npz):
            return cls(DataSettings(dataset=subject, **reading))
        ledger = Ledger(folder)
        if manifest.npz:
            return cls(DataSettings(dataset=str(folder / ARCHIVE)), None, manifest if ledger.owns(ARCHIVE) else None)
        drawn = drawn_samples(folder)
        kept = list(filter(ledger.owns, drawn))
        if manifest.format_version == 1:  # Its ledger ends at the first gap in the numbers.
            kept = sorted(file.name for file in folder.glob("*.png") if sample_index(file.name) is not None)
        if not kept:
            raise UserError(f"{folder} holds none of the samples that were drawn there. Draw them again.")
        is_whole = list(map(sample_index, kept)) == list(range(len(drawn)))
        notes = [] if is_whole else ["Some samples were removed or changed, so the scores are not the model's."]
        return cls(
            DataSettings(), folder_splits(on_disk(folder, kept), kept, DataSettings(), []), manifest, is_whole, notes
        )

    def shape(self, settings: EvaluateSettings) -> Shape | None:
        """That of the model that drew them, so that they score as it does. None leaves it to the data."""
        shape = common_shape(self.source, self.tables, any_size=self.manifest is not None)
        if self.manifest and shape:
            _refuse_other_shape(settings, shape)
        return shape if self.manifest or not (settings.resolution or settings.channels) else None

    def load(self, like: ImageSet, limit: int | None) -> ImageSet:
        """Read as the images `like`, to which they are to be compared."""
        reading = {"crop": "random" if isinstance(like, Patches) else "center"}
        if values := deep_range(self.source, self.tables):
            reading["window"] = str(choose_input_window(values, like.window))
        return load_images(self.source.model_copy(update=reading), self.tables, shape=like.shape, limit=limit)

    def record(self) -> Record | None:
        """That of the model that drew them, if it is still where it was."""
        if self.manifest is None or self.manifest.model is None:
            return None
        record = Record.load(Path(self.manifest.model), self.manifest.process)
        return record if record and record.weights == self.manifest.weights else None


def is_model(subject: Any) -> bool:
    if isinstance(subject, str):
        return is_checkpoint(subject) or bool(hub_id(subject)) or (Path(subject) / MODEL_INDEX).exists()
    return isinstance(subject, DDPMPaperPipeline)


def _refuse_other_shape(settings: EvaluateSettings, shape: Shape) -> None:
    channels, height, width = shape
    if settings.resolution not in (None, f"{height}x{width}") or settings.channels not in (None, channels):
        raise UserError(
            f"The model's images are compared at their own size, {height}x{width} with {channels} channel(s). "
            "Leave --resolution and --channels out."
        )
