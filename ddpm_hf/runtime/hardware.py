"""What this machine has, and the device and batch size that suit it."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import psutil
import torch

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.errors import UserError

logger = get_logger(__name__)
CPU = torch.device("cpu")
# They report the same capability as the T4.
WITHOUT_TENSOR_CORES = r"GTX 16|\bMX ?\d|\bT\d{3,4}\b"


def choose_device(name: str = "auto", place: int | None = None) -> torch.device:
    """The named device, once it is seen to work. `place` counts a launcher's processes on this machine."""
    if name == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = _named_device(name, accelerator, place) if accelerator else CPU
    problem = _kernel_problem(device) if accelerator else _driver_problem()
    if problem and name != "auto":
        raise UserError(f"There is no device {name!r} that works here. {problem}")
    if problem:
        logger.warning("The GPU cannot be used, so this runs on the CPU, far more slowly. %s", problem)
        return CPU
    if not accelerator and name != "auto":
        raise UserError(f"There is no device {name!r} here. Use cpu.")
    return device


def _named_device(name: str, accelerator: torch.device, place: int | None) -> torch.device:
    kind, count = accelerator.type, torch.accelerator.device_count()
    if name in ("auto", kind):
        if place is None and count > 1:
            return torch.device(kind, torch.accelerator.current_device_index())
        return torch.device(kind, (place or 0) % count)
    known = [f"{kind}:{index}" for index in range(count)]
    if name not in known:
        raise UserError(f"There is no device {name!r} here. Use {' or '.join(['cpu', kind, *known])}.")
    if place is not None:
        raise UserError(f"Each process takes its own GPU, so all cannot use {name}. Choose with CUDA_VISIBLE_DEVICES.")
    return torch.device(name)


def _kernel_problem(device: torch.device) -> str | None:
    """torch calls a GPU available even if it was built without code for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        advice = "Free some of its memory." if is_out_of_memory(error) else "Install a build of torch that supports it."
        return f"torch {torch.__version__} fails on it ({cause}). {advice}"
    return None


def _driver_problem() -> str | None:
    """NVIDIA's driver may see a GPU that torch does not."""
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    listed = subprocess.run([program, "-L"], capture_output=True, text=True, errors="replace", check=False).stdout
    if not listed.startswith("GPU"):
        return None
    card = listed.partition(": ")[2].partition(" (")[0].strip()
    if torch.version.cuda is None:
        return f"This machine has a {card}, but torch {torch.__version__} is built without CUDA. Install a CUDA build."
    return (
        f"This machine has a {card}, but torch cannot start CUDA {torch.version.cuda} on it. "
        "Update the driver, or install a build of torch for an older CUDA."
    )


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.accelerator.device_index(device.index):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def has_fp16(device: torch.device) -> bool:
    """Whether it is a GPU with tensor cores. On others fp16 gains little, and some give NaN in it."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    return not re.search(WITHOUT_TENSOR_CORES, torch.cuda.get_device_name(device))


def is_x86(device: torch.device) -> bool:
    """Whether it is a processor that torch has oneDNN's kernels for."""
    is_cpu = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return is_cpu and torch.cpu.get_capabilities()["architecture"] == "x86_64"


def has_int8() -> bool:
    """Whether the processor sums products of bytes in 32 bits."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def batch_size_for(shape: Sequence[int], device: torch.device) -> int:
    """A batch of images of this shape that keeps the device busy, and fits in modest memory."""
    pixels = 2**14 if device.type == "cpu" else 2**18
    return max(1, pixels // math.prod(shape[1:]))


def is_out_of_memory(error: BaseException) -> bool:
    """Only accelerators have an exception of their own for it."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)
