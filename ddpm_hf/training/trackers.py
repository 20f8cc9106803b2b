"""Accelerate's trackers, without an `Accelerator`, which would fix its settings for the whole process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from ddpm_hf.config.locations import is_path_field
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.errors import UserError
from ddpm_hf.runtime.team import accelerate_state

PROJECT = "ddpm_hf"


def check_trackers(settings: TrainSettings) -> None:
    installed = list(map(str, get_available_trackers()))
    if missing := [name for name in _names(settings) if name not in installed]:
        raise UserError(f"The tracker {missing[0]!r} is unknown or not installed. Installed: {installed or 'none'}.")


def _names(settings: TrainSettings) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in settings.report_to.split(","))) if settings.report_to else []


@contextmanager
def tracking(settings: TrainSettings, run_id: str, start_step: int) -> Iterator[list[GeneralTracker]]:
    """For the main process."""
    trackers = [_tracker(name, Path(settings.output_dir), run_id, start_step) for name in _names(settings)]
    # Most trackers upload their configuration, so paths are excluded.
    fields = TrainSettings.model_fields
    config = {name: str(value) for name, value in settings.saved().items() if not is_path_field(fields[name])}
    with ExitStack() as stack:
        if trackers:
            stack.enter_context(accelerate_state(cpu=True))
        for tracker in trackers:
            tracker.start()
            stack.callback(tracker.finish)
            tracker.store_init_configuration(config)
        yield trackers


def _tracker(name: str, output: Path, run_id: str, start_step: int) -> GeneralTracker:
    kind = LOGGER_TYPE_TO_CLASS[name]
    if name == "tensorboard":  # Discard the events that a crashed run logged after its last checkpoint.
        return kind("logs", str(output), purge_step=start_step + 1)
    if kind.requires_logging_directory:
        return kind("logs", str(output))
    if name == "wandb":
        run_name = os.environ.get("WANDB_NAME", output.resolve().name)
        project, run_id = os.environ.get("WANDB_PROJECT", PROJECT), os.environ.get("WANDB_RUN_ID", run_id)
        return kind(project, name=run_name, id=run_id, resume="allow")
    return kind(PROJECT)
