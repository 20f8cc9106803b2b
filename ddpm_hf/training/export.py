"""What a run leaves in its folder: its settings, checkpoints, and the pipeline with its record."""

from contextlib import suppress
from dataclasses import replace

import yaml

from ddpm_hf.config.settings import CUSTOM_PARTS_KEY
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.storage import checkpoints
from ddpm_hf.storage.checkpoints import RunState
from ddpm_hf.storage.identity import weights_id
from ddpm_hf.storage.names import GUIDE_FILES, RUN_SETTINGS, checkpoint_name
from ddpm_hf.storage.record import DamagedRecord, Record, RunData
from ddpm_hf.storage.reports import TrainingSummary
from ddpm_hf.storage.writer import FileInUse, Writer
from ddpm_hf.training.best import Best
from ddpm_hf.training.building import saved_like
from ddpm_hf.training.monitor import Monitor, held_out_bound
from ddpm_hf.training.trainer import Trainer

logger = get_logger(__name__)
# The settings that a model card may show. Others can hold paths.
PUBLISHED = (
    *("preset", "batch_size", "optimizer", "learning_rate", "warmup_steps", "max_grad_norm", "ema_decay"),
    *("decay_after", "weight_decay", "dropout", "flip", "augment", "stratify", "loss"),
    *("noise_levels", "log_snr_mean", "log_snr_std", "precision", "seed"),
)


class Exporter:
    """Belongs to the main process."""

    def __init__(
        self, writer: Writer, pipe: DDPMPaperPipeline, trainer: Trainer, monitor: Monitor, data: RunData
    ) -> None:
        self.writer = writer
        self.pipe = pipe
        self.trainer = trainer
        self.monitor = monitor
        self.data = data
        self.best: Best | None = None
        self.blocked: FileInUse | None = None
        """Why the folder's pipeline is behind its checkpoint, if it is."""

    @property
    def is_past_best(self) -> bool:
        """Whether the weights as they are now have scored worse than the best."""
        latest = {step: score for step, score in self.monitor.scores.items() if step == self.trainer.step}
        return self.best is not None and self.best.count_worse(latest) > 0

    @property
    def has_peaked(self) -> bool:
        """The extra scores of a run that was interrupted do not count, so it stops where a whole one would."""
        patience = self.trainer.settings.patience
        regular = {step: score for step, score in self.monitor.scores.items() if self._is_regular(step)}
        return bool(patience and self.is_past_best and self.best and self.best.count_worse(regular) >= patience)

    def _is_regular(self, step: int) -> bool:
        settings = self.trainer.settings
        return step == settings.max_steps or bool(settings.eval_every and step % settings.eval_every == 0)

    def _may_be_best(self, step: int) -> bool:
        return self._is_regular(step) or not self.trainer.settings.patience

    def start(self, state: RunState) -> None:
        if self.trainer.settings.autoguidance_scale != 1:
            self.writer.check(GUIDE_FILES)
        held_out = self.monitor.data.held_out
        if held_out and self.trainer.settings.keep_best:
            scores = {step: score for step, score in self.monitor.scores.items() if self._may_be_best(step)}
            device = self.pipe.device
            self.best = Best(self.writer, self.pipe, lambda saved: held_out_bound(saved.to(device), held_out), scores)
        self._write_settings(state)
        if state.step:
            self._restore_pipeline(state)
        is_due = state.step and self.trainer.settings.eval_every and self._is_regular(state.step)
        if self.best and is_due and state.step not in self.monitor.scores:
            self.evaluate(state)  # A signal came before this score.

    def _restore_pipeline(self, state: RunState) -> None:
        with suppress(DamagedRecord):
            self.pipe.record = Record.load(self.writer.folder, self.pipe.process.id)
        self._describe(state, self.pipe.record.training)
        # A kill can fall between a checkpoint and its pipeline, and a file can be damaged later.
        saved = saved_like(self.pipe, self.writer.folder)
        if saved and (better := self._better_model()) and _is_same_model(saved, better):
            return
        if saved and not _is_same_model(saved, self.pipe):
            saved = None
        if saved and state.step >= self.trainer.settings.max_steps:  # The fits in it still hold.
            self.pipe.scheduler = saved.scheduler
        with self.writer.stage() as stage:
            if saved:
                self.pipe.record.write(stage)
            else:
                self.pipe.write_files(stage)

    def evaluate(self, state: RunState) -> None:
        self._describe(state)
        self.monitor.evaluate(state.step, self.pipe)
        if self.best and self._may_be_best(state.step):
            self.best.consider(self.pipe, state.step, self.monitor.scores[state.step])

    def save(self, state: RunState) -> None:
        self._describe(state)
        record = self.pipe.record.model_dump()
        self.blocked = None
        try:
            with self.writer.stage() as stage:
                checkpoints.write_checkpoint(stage, replace(state, record=record), self.trainer.state())
                self.pipe.write_files(stage)
        except FileInUse as error:
            if not (self.writer.folder / checkpoint_name(state.step)).exists():
                raise
            self.blocked = error
            logger.warning("The checkpoint of step %d is saved, but not its pipeline. %s", state.step, error)
        checkpoints.prune(self.writer, state.step, self.trainer.settings.keep_checkpoints)
        self.monitor.plot()

    def _write_settings(self, state: RunState) -> None:
        if self.writer.ledger.is_foreign(RUN_SETTINGS):
            logger.info("%s is yours, so it stays as it is.", self.writer.folder / RUN_SETTINGS)
            return
        values = self.trainer.settings.saved() | ({CUSTOM_PARTS_KEY: sorted(state.custom)} if state.custom else {})
        with self.writer.stage(checksums=True) as stage:
            (stage / RUN_SETTINGS).write_text(yaml.safe_dump(values, sort_keys=False), "utf-8")

    def leave_best(self) -> bool:
        """Make the best weights the folder's model, if the run may choose and has got worse since. Says whether."""
        better = self._better_model()
        if better is None:
            return False
        saved = saved_like(self.pipe, self.writer.folder)
        if saved is None or not _is_same_model(saved, better):
            better.save_with(self.writer)
        return True

    def _better_model(self) -> DDPMPaperPipeline | None:
        if self.best and self.trainer.settings.patience and self.is_past_best:
            return saved_like(self.pipe, self.best.folder)
        return None

    def _describe(self, state: RunState, known: TrainingSummary | None = None) -> None:
        record = self.pipe.record
        settings = state.settings | {"dropout": self.pipe.unet.config.get("dropout")}
        if "loss" in state.custom:
            settings["loss"] = f"{state.custom['loss']} (a function given in Python)"
        record.data = self.data
        record.training = known or {
            "steps": state.step,
            "minutes": state.minutes,
            "runtime": f"{self.trainer.engine}; {self.trainer.team.size} process(es)",
            "data": self.trainer.batches.images.describe(),
            "fine_tuned": settings["init_from"] is not None,
            "base_model": state.base_model,
            "settings": {name: settings[name] for name in PUBLISHED if settings.get(name) not in (None, [])},
            "log": self.monitor.curve(),
        }


def _is_same_model(first: DDPMPaperPipeline, second: DDPMPaperPipeline) -> bool:
    guides = [weights_id(pipe.guide) if pipe.guide else None for pipe in (first, second)]
    return first.record.model == second.record.model and guides[0] == guides[1]
