"""The model in a training checkpoint."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ddpm_hf.errors import UserError
from ddpm_hf.storage.checkpoints import Checkpoint, RunState, is_checkpoint, read_checkpoint
from ddpm_hf.storage.names import BEST
from ddpm_hf.storage.record import DamagedRecord, Record
from ddpm_hf.unet import PaperUNet


def require_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path) if path.is_file() else None
    if checkpoint is None:
        raise UserError(f"{path} is not a whole checkpoint. Give a file in a run's checkpoints folder, or a pipeline.")
    if "network" in checkpoint.state.custom:
        raise UserError("This checkpoint's network was given in Python. Use the run's folder, or its best folder.")
    return checkpoint


def stored_network(state: RunState, weights: dict[str, Tensor]) -> PaperUNet:
    network = PaperUNet.from_config(state.unet)
    network.load_state_dict(weights)
    return network.eval()


def checkpoint_record(path: Path, state: RunState, blank: Record) -> Record:
    """Its own, with what has been found since of the run around it. Version 1 has only the run's."""
    record = Record.model_validate(state.record) if state.record else blank
    with suppress(DamagedRecord):
        run = Record.load(run_folder(path), record.process)
        if run and run.training and run.training["data"]["digest"] == state.data:
            record.fill_from(run if run.weights == record.weights else run.for_weights(record.weights))
            record.data = record.data or run.data
    return record


def run_folder(model: Path) -> Path:
    """That of a checkpoint or of a run's best weights. Any other model is its own."""
    if is_checkpoint(str(model)):
        return model.absolute().parent.parent
    return model.absolute().parent if model.absolute().name == BEST else model
