"""What ties a measurement or a fit to the model that it was made on."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from ddpm_hf.storage.adapters import merged


def tensor_digest(tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> str:
    """A checksum of names and values, whatever their device or memory layout, after rounding to `dtype`."""
    digest = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def memory_digest(tensors: Iterable[Tensor]) -> str:
    """A quicker checksum for tensors on the CPU, which reads each in the order that it lies in memory."""
    digest = xxh3_128()
    for tensor in tensors:
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        digest.update(tensor.detach().permute(order).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_id(unet: nn.Module) -> str:
    """That of the weights as they are saved, with any adapters merged. A model's fp16 variant has the same."""
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in merged(unet).state_dict().items()}
    return tensor_digest(weights, torch.float16)[:16]


def model_id(weights: str, process: str) -> str:
    """All that a score or a fit depends on: the ids of the weights and of the `Process` that reads their output."""
    return f"{weights}-{process}"
