"""Copies of a network that have faster layers and the same weights."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ddpm_hf.fast.layers.attention import OneHeadProcessor, can_merge, has_one_plain_head, merge_projections
from ddpm_hf.fast.layers.dropout import ThriftyDropout
from ddpm_hf.fast.layers.group_norm import ChannelsLastGroupNorm
from ddpm_hf.fast.layers.upsampling import FusedUpsample2D, can_fuse
from ddpm_hf.fast.layers.winograd import WinogradConv2d
from ddpm_hf.storage.adapters import is_adapter, unwrapped


def is_tunable(network: nn.Module) -> bool:
    """Other networks may assume torch's default layout, as `x.view(len(x), -1)` does."""
    return type(unwrapped(network)).forward is UNet2DModel.forward


def lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    """Change a U-Net's filters in place. Those that are in the layout already are not copied."""
    for layer in _laid_out_layers(network):
        layer.weight.data = layer.weight.data.to(memory_format=layout)


def _laid_out_layers(layer: nn.Module) -> Iterator[nn.Conv2d]:
    """Adapters may assume the default layout of their weights, and packed filters have their own."""
    if isinstance(layer, nn.Conv2d) and "weight" in layer._parameters and not hasattr(layer, "filters"):
        yield layer
    if not is_adapter(layer):
        for child in layer.children():
            yield from _laid_out_layers(child)


def inference_twin(network: nn.Module, half_type: torch.dtype | None = None) -> nn.Module:
    """It passes no gradient to any weight."""
    twin = _twin(network, detach=True)
    for layer in list(filter(can_merge, twin.modules())):
        merge_projections(layer)
    if half_type and isinstance(twin, UNet2DModel) and twin.conv_in.weight.dtype == torch.float32:
        twin.conv_in = Unrounded(twin.conv_in, half_type)
        twin.conv_out = Unrounded(twin.conv_out, torch.float32)
    return twin


def training_twin(network: nn.Module) -> nn.Module:
    """It trains the very weights of `network`, which is in training mode."""
    twin = _twin(network, detach=False)
    for layer in twin.modules():
        # In training mode such a block copies its input out of channels-last. Its dropout has a flag of its own.
        if isinstance(layer, ResnetBlock2D):
            layer.training = False
    return twin


def _twin(layer: nn.Module, detach: bool) -> nn.Module:
    children = {name: None if child is None else _twin(child, detach) for name, child in layer._modules.items()}
    weights = dict(layer._parameters)
    if detach:
        weights |= {name: nn.Parameter(weight, False) for name, weight in weights.items() if weight is not None}
    twin: Any = object.__new__(_faster_kind(layer))
    twin.__dict__.update(layer.__dict__, _modules=children, _parameters=weights)
    if has_one_plain_head(twin):
        twin.processor = OneHeadProcessor()
    if can_fuse(twin):
        twin.__class__ = FusedUpsample2D
    return twin


def _faster_kind(layer: Any) -> type[nn.Module]:
    kind = type(layer)
    # Pruning and weight normalisation compute the weight in a hook.
    has_weights = all(layer._parameters.get(name) is not None for name in ("weight", "bias"))
    if kind is nn.Conv2d and has_weights:
        is_plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
        return WinogradConv2d if is_plain and not isinstance(layer.padding, str) else kind
    if kind is nn.GroupNorm and has_weights:
        return ChannelsLastGroupNorm
    return {nn.Dropout: ThriftyDropout, nn.Embedding: _OneHotEmbedding}.get(kind, kind)


class Unrounded(nn.Module):
    """Rounding x_t or the output is over half of bf16's error, which x̂_0 amplifies. Inside, such errors average out."""

    def __init__(self, layer: nn.Module, output_type: torch.dtype) -> None:
        super().__init__()
        self.layer = layer
        self.output_type = output_type
        self.training = layer.training

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float()).to(self.output_type)


class _OneHotEmbedding(nn.Embedding):
    """Compiled, a lookup's gradient is summed in the order that threads finish, so a run would not resume exactly."""

    def forward(self, input: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() and self.weight.requires_grad):
            return super().forward(input)
        chosen = input[..., None] == torch.arange(self.num_embeddings, device=input.device)
        return chosen.to(self.weight.dtype) @ self.weight
