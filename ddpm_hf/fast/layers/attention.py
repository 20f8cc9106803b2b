"""Attention with one head, as the paper's networks and ours have."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from torch import Tensor, nn

from ddpm_hf.fast.layers.conditions import has_hooks
from ddpm_hf.runtime.precision import full_float32

# With more, the whole table of scores would outgrow the cache.
MOST_TOKENS = 1024


def has_one_plain_head(layer: Any) -> bool:
    if type(layer) is not Attention or type(layer.processor) is not AttnProcessor2_0:
        return False
    return layer.heads == 1 and layer.scale_qk and layer.norm_q is None and layer.norm_k is None


class OneHeadProcessor(AttnProcessor2_0):
    """In bf16 on a CPU, two matrix products are faster than torch's fused attention."""

    def __call__(self, attn: Attention, hidden_states: Tensor, temb: Tensor | None = None, **others: Any) -> Tensor:
        is_bf16 = hidden_states.is_cpu and hidden_states.dtype == torch.bfloat16
        is_short = hidden_states.ndim == 4 and hidden_states.shape[2] * hidden_states.shape[3] <= MOST_TOKENS
        kind = AttnProcessor if is_bf16 and is_short else AttnProcessor2_0
        return kind.__call__(self, attn, hidden_states, temb=temb, **others)


def can_merge(layer: Any) -> bool:
    if not isinstance(getattr(layer, "processor", None), OneHeadProcessor):
        return False
    return all(_is_plain(part) for part in (layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]))


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.bias is not None and not has_hooks(layer)


def merge_projections(layer: Attention) -> None:
    """Leave two of the four in a twin's layer.

    The scores are x (Qᵀ K) xᵀ and the result is softmax(scores) x (O V)ᵀ, so each pair of weights multiplies out. The
    key's bias adds the same to each of a query's scores, which the softmax ignores.
    """
    query, key, value, output = layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]
    with full_float32(query.weight.device):
        _replace(query, key.weight.T @ query.weight, key.weight.T @ query.bias)
        _replace(output, output.weight @ value.weight, output.weight @ value.bias + output.bias)
    layer.to_k = layer.to_v = nn.Identity().train(layer.training)


def _replace(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight = nn.Parameter(weight, False)
    layer.bias = nn.Parameter(bias, False)
