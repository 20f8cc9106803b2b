"""Moving a step's inputs to the device without stopping it."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would first wait for a GPU to finish all that it has been given."""
    if tensor.is_cpu and device.type == "cuda":
        with torch.accelerator.device_index(device.index):  # Pinning starts up whichever GPU is current.
            return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
