"""Opening what format version 1 stored. It kept no ledger, and its record did not say where a run's data was."""

import os
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from uuid import uuid4

from ddpm_hf.config.locations import IN_MEMORY, UNKNOWN
from ddpm_hf.config.settings import SourceSettings, TrainSettings
from ddpm_hf.config.yaml_file import read_settings
from ddpm_hf.storage import names

LOCK = ".lock"
# What its runs did, for the settings that they did not store.
RECIPE = {
    "data_rules": 1,
    "crop": "center",
    "compile": "never",
    "decay_after": 0,
    "weight_decay": 0.0,
    "noise_levels": "uniform",
    "log_snr_mean": None,
    "log_snr_std": None,
    "augment": [],
    "autoguidance_scale": 1.0,
    "keep_best": False,
    "patience": 0,
}


def written_files(folder: Path) -> Iterator[str]:
    """Our files in a folder that has no ledger, known by their names and by what lies beside them."""
    has_record = _says(folder / names.RECORD, '"format_version"', '"weights"', '"scores"')
    has_settings = _says(folder / names.RUN_SETTINGS, "keep_checkpoints:", "snr_gamma:")
    has_checkpoint = any(folder.glob(names.CHECKPOINTS))
    has_lock = (folder / LOCK).exists()
    if has_record:
        yield names.RECORD
    if (has_checkpoint and (has_record or has_settings)) or (has_lock and has_settings):
        patterns = (*names.RUN_FILES, LOCK, *([names.RUN_SETTINGS] if has_settings else []))
        if _says(folder / names.RUN_SETTINGS, "keep_best: true"):  # A later run, copied without its hidden folder.
            patterns += (*names.BEST_FILES, *names.GUIDE_FILES)
        yield from (path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern))
    has_samples = any((folder / name).exists() for name in (names.sample_name(0), names.ARCHIVE))
    if _says(folder / names.MANIFEST, '"weights"', '"network_precision"', '"sampling"') or (has_lock and has_samples):
        yield from (
            name for name in (names.MANIFEST, names.SAMPLE_GRID, names.ARCHIVE, LOCK) if (folder / name).exists()
        )
        yield from _numbered(folder)
        yield from (names.PARTS + path.name for path in (folder / names.PARTS).glob("*.png"))


def _says(path: Path, *phrases: str) -> bool:
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    return all(phrase in text for phrase in phrases)


def _numbered(folder: Path) -> Iterator[str]:
    """A file past a gap in the numbers may be the user's."""
    return takewhile(lambda name: (folder / name).exists(), map(names.sample_name, count()))


def upgrade_record(stored: dict[str, Any], folder: Path, process: str) -> dict[str, Any]:
    upgraded = stored | {"process": process}
    trained_on = stored["training"] and stored["training"]["data"]
    if trained_on:
        known = {"digest": trained_on["digest"], "num_images": trained_on["num_images"], "labelled": True}
        upgraded["data"] = known | {"source": _source(trained_on["hub_id"], folder)}
    quality = stored["scores"].get("quality")
    # Its "no" may have come from other data than the run's, so only its "yes" is kept.
    if quality and quality["memorised"]:
        counts = {"flagged": len(quality["near_copies"]), "samples": quality["num_images"]}
        method = quality["methods"]["near_copy_share"]
        upgraded["verdict"] = counts | {"memorised": True, "method": method, "provisional": True}
    if quality and trained_on and quality["reference"]["name"] != trained_on["name"]:
        quality["near_copy_share"] = None
    return upgraded


def upgrade_progress(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = RECIPE | stored["settings"]
    located = _locate(settings["dataset"], settings["output_dir"], folder)
    if located and Path(located).exists():  # Otherwise it may be a Hub id.
        settings["dataset"] = located
    # It did not say whether bf16 was the user's choice. It mostly was not.
    asked = "auto" if settings["precision"] == "bf16" else settings["precision"]
    return stored | {"settings": settings, "asked_precision": asked, "run_id": uuid4().hex}


def _source(hub_id: str | None, folder: Path) -> dict[str, Any]:
    try:
        settings = TrainSettings(**read_settings(str(folder / names.RUN_SETTINGS)))
    except OSError, ValueError:  # A pipeline that was saved elsewhere has no settings beside it.
        return {"dataset": hub_id or UNKNOWN, "data_rules": 1}
    source = settings.model_dump(include=set(SourceSettings.model_fields))
    return source | {"dataset": hub_id or _locate(settings.dataset, settings.output_dir, folder), "data_rules": 1}


def _locate(dataset: str | None, output_dir: str, folder: Path) -> str | None:
    """A path that was stored as it was typed. The run's folder, typed as `output_dir`, may show where that was."""
    if dataset is None or dataset == IN_MEMORY or Path(dataset).is_absolute():
        return dataset
    typed, actual = Path(output_dir).parts, folder.resolve().parts
    depth = len(actual) - len(typed)
    if depth and actual[depth:] == typed:
        return os.path.normpath(Path(*actual[:depth], dataset))
    return f".{os.sep}{dataset}"  # From the working directory, as before, but never taken for a Hub id.
