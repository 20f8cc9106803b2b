"""Guidance: a denoiser that changes what another predicts. Every solver takes it as it would the plain one."""

import torch
from torch import Tensor, nn

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.process import Prediction


class Guidance(Denoiser):
    """The base of a guidance method. Write `forward`, and call `self.denoiser` in it.

    Args:
        denoiser: the one to guide.

    Examples:
        >>> from ddpm_hf.sampling import Guidance
        >>> class Darker(Guidance):
        ...     def forward(self, xt, t, condition):
        ...         prediction = self.denoiser(xt, t, condition)
        ...         return prediction._replace(x0=prediction.x0 - 0.01)
        >>> pipe(num_inference_steps=20, guidance=Darker)
    """

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__(denoiser, denoiser.process)

    @property
    def denoiser(self) -> nn.Module:
        """The one that is guided."""
        return self.network

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        return self.denoiser(xt, t, condition)


class ClassGuidance(Guidance):
    """Classifier-free guidance (Ho and Salimans 2022): x̂_0 = x̂_free + scale · (x̂_class − x̂_free).

    Args:
        denoiser: a model that takes `class_labels`.
        scale: 0 ignores the class, 1 follows the model, and more pushes towards the class.
        no_class: the label that the model has learned for no class.
    """

    def __init__(self, denoiser: Denoiser, scale: float, no_class: int) -> None:
        super().__init__(denoiser)
        self.scale = scale
        self.no_class = no_class

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        count = len(xt)
        free = condition | Condition(class_labels=torch.full((count,), self.no_class, device=xt.device))
        times = t.expand(count).repeat(2) if isinstance(t, Tensor) else t
        x0, variance_output = self.denoiser(torch.cat([xt, xt]), times, Condition.cat([condition, free]))
        guided = x0[count:].lerp(x0[:count], self.scale)
        # A learned variance is not guided.
        return Prediction(guided, None if variance_output is None else variance_output[:count])
