"""What a faster layer checks before it stands in for another."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_3x3(layer: nn.Conv2d) -> bool:
    """Whether this is one of the convolutions that take most of a network's time."""
    return (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))


def has_hooks(layer: nn.Module) -> bool:
    """They would be lost if the layer were merged into another. diffusers and Accelerate hook by setting `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks) or "forward" in vars(layer)


def has_tangent(x: Tensor) -> bool:
    """An operator has no forward-mode derivative, and `jvp` would take that for zero."""
    return forward_ad.unpack_dual(x).tangent is not None


def is_transformed(x: Tensor) -> bool:
    """Whether a derivative or `vmap` needs more of a layer than its output."""
    return x.requires_grad or has_tangent(x) or torch._C._are_functorch_transforms_active()
