"""PEFT's adapters, which are saved merged. PEFT need not be installed."""

import copy
from typing import Any

from torch import nn


def is_adapter(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer") and hasattr(type(layer), "merge")


def uncompiled(network: nn.Module) -> Any:
    return getattr(network, "_orig_mod", network)


def unwrapped(network: nn.Module) -> Any:
    """The model inside the wrappers of `torch.compile` and PEFT."""
    model = uncompiled(network)
    return model.get_base_model() if _is_peft_model(model) else model


def merged(network: nn.Module) -> nn.Module:
    """`network`, or if it has adapters a copy with them merged."""
    network = uncompiled(network)
    return _merge(copy.deepcopy(network)) if any(map(is_adapter, network.modules())) else network


def _merge(layer: Any) -> nn.Module:
    if _is_peft_model(layer):
        is_off = any(inner.disable_adapters for inner in layer.modules() if is_adapter(inner))
        return layer.unload() if is_off else layer.merge_and_unload()
    if is_adapter(layer):  # One that was injected has no wrapper to merge it.
        if not layer.disable_adapters and not layer.merged:
            layer.merge()
        return layer.get_base_layer()
    for name, child in list(layer.named_children()):
        layer.add_module(name, _merge(child))
    return layer


def _is_peft_model(network: nn.Module) -> bool:
    return hasattr(type(network), "get_base_model")
