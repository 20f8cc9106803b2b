"""The paper's Adam, and Muon (Jordan et al. 2024) for our own presets."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# The first and last layers, and embeddings, are not maps between hidden features.
_NOT_HIDDEN = {"conv_in", "conv_out", "class_embedding", "time_proj"}


def make_optimizers(
    network: nn.Module, name: str, weight_decay: float = 0.0, group_by_name_only: bool = False
) -> list[Optimizer]:
    """Optimisers that cover every weight to be trained between them. The trainer sets their rate at each step."""
    hidden: list[Tensor] = []
    rest: list[Tensor] = []
    boundary_weights = set() if group_by_name_only else _find_boundary_weights(network)
    for key, weight in network.named_parameters():
        if not weight.requires_grad:
            continue
        if weight.ndim > 1 and _NOT_HIDDEN.isdisjoint(key.split(".")) and weight not in boundary_weights:
            hidden.append(weight)
        else:
            rest.append(weight)
    optimizers: list[Optimizer] = []
    if rest:
        optimizers.append(torch.optim.Adam(rest, fused=True))
    if hidden:
        kind = Muon if name == "muon" else partial(torch.optim.AdamW, fused=True)
        optimizers.append(kind(hidden, weight_decay=weight_decay))
    return optimizers


def _find_boundary_weights(network: nn.Module) -> set[Tensor]:
    """Return the embedding tables, and the first and last matrices, whatever the architecture calls them."""
    matrices = [weight for weight in network.parameters() if weight.ndim > 1]
    embeddings = [layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)]
    return {*matrices[:1], *matrices[-1:], *embeddings}


class Muon(Optimizer):
    """Nesterov momentum, with each matrix of the update replaced by the nearest orthogonal one.

    `torch.optim.Muon` takes no convolutions, and always computes in bf16, which many processors only emulate.
    """

    def __init__(
        self, weights: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        stacks = [self._lookahead(weights, group["momentum"]) for weights in by_shape.values()]
        for (shape, weights), updates in zip(by_shape.items(), orthogonalize(stacks), strict=True):
            # At this scale an update's RMS is near Adam's, so one learning rate serves both.
            rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, updates.view(-1, *shape).unbind(), alpha=rate)

    def _lookahead(self, weights: list[Any], momentum: float) -> Tensor:
        """A matrix for each of these weights of one shape."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - momentum)
        return torch.stack(torch._foreach_lerp(gradients, velocities, momentum)).flatten(2).contiguous()


def orthogonalize(stacks: list[Tensor]) -> list[Tensor]:
    """Push every singular value of each matrix in each stack to about 1, by five Newton-Schulz steps."""
    is_tall = [stack.shape[1] > stack.shape[2] for stack in stacks]
    wide = [stack.mT if tall else stack for stack, tall in zip(stacks, is_tall, strict=True)]
    wide = [x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20) for x in wide]
    by_height = defaultdict(list)
    for place, x in enumerate(wide):
        by_height[x.shape[1]].append(place)
    # Each step multiplies x by a polynomial in x xᵀ, which is far smaller, and as large for all matrices of one height.
    # So a few steps are composed for them together before x is touched. All five at once would amplify rounding.
    for places, steps in product(by_height.values(), (2, 3)):
        grams = [wide[place] @ wide[place].mT for place in places]
        factors = _composed(torch.cat(grams), steps).split([len(gram) for gram in grams])
        for place, factor in zip(places, factors, strict=True):
            wide[place] = factor @ wide[place]
    return [x.mT.contiguous() if tall else x for x, tall in zip(wide, is_tall, strict=True)]


def _composed(gram: Tensor, steps: int) -> Tensor:
    result = factor = _polynomial(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        result = factor @ result
    return result


def _polynomial(gram: Tensor) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    result.diagonal(dim1=1, dim2=2).add_(3.4445)
    return result
