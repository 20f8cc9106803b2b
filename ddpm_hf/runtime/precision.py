"""Choosing a precision, and computing in it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, get_args

import torch

from ddpm_hf.config.choices import Precision
from ddpm_hf.errors import UserError
from ddpm_hf.runtime.hardware import has_bf16, has_fp16, is_x86

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(device: torch.device, name: Precision = "auto") -> Precision:
    if name not in get_args(Precision):
        raise UserError(f"Unknown precision {name!r}. Use auto, fp32, bf16, fp16 or int8.")
    if name == "int8" and not is_x86(device):
        raise UserError("int8 runs on x86 processors only. Use the precision auto.")
    if name != "auto":
        return name
    if has_bf16(device):
        return "bf16"
    return "fp16" if has_fp16(device) else "fp32"


def half_type(device: torch.device, precision: Precision) -> torch.dtype | None:
    """The layers that int8 leaves alone take the hardware's own best precision."""
    return HALF_TYPES.get(choose_precision(device) if precision == "int8" else precision)


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    dtype = half_type(device, precision)
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """Step out of any autocast that the caller is in."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, {"cpu", device.type}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """CUDA convolutions round float32 to TF32's ten bits by default, and a program can ask the rest to round too."""
    backends: Any = torch.backends
    if device.type == "cuda":
        operations = [backends.cudnn.conv, backends.cuda.matmul]
    else:
        operations = [backends.mkldnn.conv, backends.mkldnn.matmul]
    rounding = {op: op.fp32_precision for op in operations if op.fp32_precision not in ("ieee", "none")}
    try:
        for operation in rounding:
            operation.fp32_precision = "ieee"
        with without_autocast(device):
            yield
    finally:
        for operation, before in rounding.items():
            operation.fp32_precision = before
