"""Which layers of a twin get packed filters, and keeping those from one twin to the next."""

from typing import Any

import torch
from torch import nn

from ddpm_hf.config.choices import Precision
from ddpm_hf.fast.layers.int8 import Int8Filters
from ddpm_hf.fast.layers.packed import Filters, PackedConv2d
from ddpm_hf.fast.layers.upsampling import FusedUpsample2D, folded
from ddpm_hf.fast.layers.winograd import WinogradConv2d
from ddpm_hf.fast.twin import Unrounded
from ddpm_hf.runtime.hardware import CPU
from ddpm_hf.runtime.precision import half_type, without_autocast

# Narrower convolutions take little of the time.
MIN_INT8_CHANNELS = 64


class Packer:
    def __init__(self) -> None:
        self.known: dict[str, Filters] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Packer, ()  # A copy has other weights to pack.

    def pack(self, twin: nn.Module, precision: Precision) -> None:
        """Change the layers of `twin`, which is on an x86 processor."""
        known, self.known = self.known, {}
        fused = {layer.conv for layer in twin.modules() if isinstance(layer, FusedUpsample2D)}
        unrounded = {layer.layer for layer in twin.modules() if isinstance(layer, Unrounded)}
        for name, layer in twin.named_modules():
            if layer in fused or not isinstance(layer, FusedUpsample2D | WinogradConv2d):
                continue
            with without_autocast(CPU):
                source = folded(layer.conv) if isinstance(layer, FusedUpsample2D) else layer
            own_type = getattr(layer, "conv", layer).weight.dtype
            keeps_type = layer in unrounded or own_type == torch.float64  # As under autocast.
            dtype = own_type if keeps_type else half_type(CPU, precision) or own_type
            kind = Int8Filters if precision == "int8" and _suits_int8(source) else Filters
            if kind is Filters and dtype not in (torch.float32, torch.bfloat16):
                continue
            layer.filters = self.known[name] = kind.of(source, dtype, known.get(name))
            if isinstance(layer, WinogradConv2d):
                layer.__class__ = PackedConv2d


def _suits_int8(layer: nn.Conv2d) -> bool:
    return (layer.stride, layer.padding) == ((1, 1), (1, 1)) and min(layer.weight.shape[:2]) >= MIN_INT8_CHANNELS
