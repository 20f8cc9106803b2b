"""Checkpoints: one safetensors file each, with the rest of the run as JSON in its header."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.errors import UserError
from ddpm_hf.storage import version1, version2
from ddpm_hf.storage.identity import tensor_digest
from ddpm_hf.storage.names import CHECKPOINTS, checkpoint_name
from ddpm_hf.storage.writer import Writer

logger = get_logger(__name__)
FORMAT_VERSION = 3


@dataclass
class RunState:
    """All of a run that is not a tensor."""

    step: int
    minutes: float
    settings: dict[str, Any]
    data: str
    """The training images' digest."""
    unet: dict[str, Any]
    scheduler: dict[str, Any]
    base_model: str | None
    """The Hub id of the model that was fine-tuned, if it had one."""
    asked_precision: str
    """The settings hold what it came to on the latest machine."""
    run_id: str
    """Lets a tracker join the parts of a resumed run."""
    custom: dict[str, str] = field(default_factory=dict)
    """The names of a network and a loss that were given in Python."""
    dataset_revision: str | None = None
    """The commit of a dataset on the Hub."""
    record: dict[str, Any] | None = None
    """What was known of the model, for a checkpoint that is used as one."""
    group_by_name_only: bool = False
    """Whether the optimizers identify hidden weights by U-Net layer names alone, as before format version 3."""


class Checkpoint(NamedTuple):
    state: RunState
    tensors: dict[str, Tensor]


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of one part of a run, by their names within it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def is_checkpoint(name: str) -> bool:
    """Whether a model's name is that of a checkpoint's file, and not a folder or a Hub id."""
    return name.endswith(".safetensors") and not Path(name).is_dir()


def list_checkpoints(output: Path) -> list[Path]:
    """Oldest first."""
    return sorted(output.glob(CHECKPOINTS))


def write_checkpoint(output: Path, state: RunState, tensors: dict[str, Tensor]) -> None:
    path = output / checkpoint_name(state.step)
    path.parent.mkdir()
    text = json.dumps(asdict(state))
    header = {"format_version": str(FORMAT_VERSION), "progress": text, "checksum": _checksum(text, tensors)}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, header)


def read_latest(output: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    paths = list_checkpoints(output)
    for path in reversed(paths):
        if checkpoint := read_checkpoint(path):
            return checkpoint
        logger.warning("%s is damaged, so it is passed over.", path)
    if paths:
        raise UserError(
            f"Every checkpoint in {paths[0].parent} is damaged. Restore one from a backup, "
            f"or train on from the saved weights with --init-from {output} and a new --output-dir."
        )
    return None


def prune(writer: Writer, step: int, keep: int) -> None:
    """Keep the `keep` checkpoints up to `step`. Any that are later are damaged ones that the run went back from."""
    reached = [path for path in list_checkpoints(writer.folder) if int(path.stem.removeprefix("step-")) <= step]
    writer.remove([path.relative_to(writer.folder).as_posix() for path in reached[:-keep]])


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    return xxh3_64_hexdigest((text + tensor_digest(tensors)).encode())


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if the file is damaged, or is no checkpoint."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError:
        return None
    if (version := header.get("format_version")) not in (None, "1", "2", str(FORMAT_VERSION)):
        raise UserError(f"{path} has format version {version}, which needs a newer ddpm_hf. Upgrade to open it.")
    if header.get("checksum") != _checksum(header.get("progress", ""), tensors):
        return None
    stored = json.loads(header["progress"])
    if version == "1":
        stored = version1.upgrade_progress(stored, path.parents[1])
    if version in ("1", "2"):
        stored = version2.upgrade_progress(stored)
    return Checkpoint(RunState(**stored), tensors)
