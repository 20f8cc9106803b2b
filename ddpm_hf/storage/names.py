"""The names of the files that jobs write, from the top of their folder."""

import re

# The lock, the ledger, and files on their way in.
PRIVATE = ".ddpm_hf"
RECEIPTS = f"{PRIVATE}/receipts"

MODEL_INDEX = "model_index.json"
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
PIPELINE = (MODEL_INDEX, SCHEDULER_CONFIG, "unet/config.json", "unet/diffusion_pytorch_model.safetensors")
GUIDE = "guide"
GUIDE_FILES = (f"{GUIDE}/config.json", f"{GUIDE}/diffusion_pytorch_model.safetensors")
RECORD = "record.json"
MODEL_FILES = (*PIPELINE, *GUIDE_FILES, RECORD)

BEST = "best"
# Holds a copy of each model of a run that has compressed an image.
CODEC_MODELS = "codec"
RUN_SETTINGS = "settings.yaml"
LOG = "log.jsonl"
LOSS_PLOT = "loss.png"
CHECKPOINTS = f"checkpoints/step-{'[0-9]' * 9}.safetensors"
PREVIEWS = f"previews/step-{'[0-9]' * 9}.png"
BEST_FILES = tuple(f"{BEST}/{name}" for name in MODEL_FILES)
# As glob patterns.
RUN_FILES = (*PIPELINE, RECORD, LOG, LOSS_PLOT, CHECKPOINTS, PREVIEWS)

MANIFEST = "samples.json"
COMPRESSED_SUFFIX = ".ddpm"
SAMPLE_GRID = "grid.png"
ARCHIVE = "samples.npz"
# Holds the images of an archive until it is packed.
PARTS = ".parts/"


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:09d}.safetensors"


def preview_name(step: int) -> str:
    return f"previews/step-{step:09d}.png"


def sample_name(index: int, suffix: str = ".png") -> str:
    return f"{index:06d}{suffix}"


def sample_index(name: str) -> int | None:
    """The index that `sample_name` gives this name to, if any."""
    found = re.fullmatch(r"([0-9]{6}|[1-9][0-9]{6,})\.(png|tif)", name)
    return int(found[1]) if found else None
