"""`torch.compile`: whether it works here, whether a job repays it, and where its results are kept."""

import math
import os
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
from huggingface_hub import cached_assets_path
from torch import nn
lazy from torch._dynamo.exc import TorchDynamoException  # It takes a second that an uncompiled job should not pay.
lazy from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from ddpm_hf.config.spelling import get_logger

logger = get_logger(__name__)
# With "graphs", a GPU replays each pass as one CUDA graph.
Compiled = bool | Literal["graphs"]
# The first layer's outputs that a job must compute before fusing them saves more than a first compilation costs.
BREAK_EVEN = {"cpu": 7e9, "cuda": 2e11}


def should_compile(choice: str, device: torch.device, activation_count: float) -> Compiled:
    """Return whether to compile for a job whose first layer computes `activation_count` outputs in total.

    The choice "auto" goes by the job's size and not by a clock, so that a command always rounds the same way. It never
    adds CUDA graphs, which have not been run on a GPU.
    """
    if choice == "graphs":
        return "graphs"
    if choice != "auto":
        return choice == "always"
    return activation_count > BREAK_EVEN.get(device.type, float("inf"))


def count_features_per_pixel(network: nn.Module) -> float:
    """Return the outputs per input pixel of the first convolution: a U-Net's stem, or a patch embedding."""
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    return next((layer.out_channels / math.prod(layer.stride) for layer in convolutions), 0)


def compile_options(compiled: Compiled) -> dict[str, Any]:
    """The arguments of `torch.compile`."""
    return {"dynamic": False, "mode": "reduce-overhead" if compiled == "graphs" else None}


def is_compile_failure(error: RuntimeError) -> bool:
    return isinstance(error, TorchDynamoException)


def report_failure(error: RuntimeError) -> None:
    logger.warning("Going on without torch.compile, which does not work here: %s", str(error).partition("\n")[0])


@cache
def can_compile(device: torch.device) -> bool:
    """Only a trial finds every missing part: a C++ compiler, Python's headers, Triton."""
    if cache_dir() == default_cache_dir():  # That one is emptied when the machine restarts.
        with suppress(OSError, ValueError):
            if os.access(lasting := cached_assets_path("ddpm_hf", subfolder="compiled"), os.W_OK):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(lasting)
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))
    except RuntimeError as error:
        report_failure(error)
        return False
    return True
