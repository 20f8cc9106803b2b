"""Autoguidance (Karras et al. 2024): a weaker model makes the same errors more strongly, so step away from it."""

import torch
from torch import Tensor

from ddpm_hf.conditioning import UNCONDITIONAL, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.process import Prediction
from ddpm_hf.sampling.guidance import Guidance

# Guided in full, each image's mean colour moves half as far again from grey as the data's do.
COLOUR_SHARE = 0.5


class Autoguidance(Guidance):
    """x̂_0 = x̂ + (scale − 1) · (x̂ − x̂_guide), in which each channel's mean counts for half.

    Args:
        denoiser: the model.
        guide: a weaker model of the same data, which gets the same condition. If its schedule is another, it is
            called at the timestep whose signal-to-noise ratio is nearest.
        scale: 1 follows the model, and more steps away from the guide.
        rescale: restore the unguided x̂_0's channel means and contrast (Lin et al. 2024). Against a black or white
            background, added contrast is clipped on one side only, and so shifts the brightness.
    """

    def __init__(self, denoiser: Denoiser, guide: Denoiser, scale: float, rescale: bool = False) -> None:
        super().__init__(denoiser)
        self.guide = guide
        self.scale = scale
        self.rescale = rescale
        self.has_same_schedule = torch.equal(guide.process.betas.float(), denoiser.process.betas.float())

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        prediction = self.denoiser(xt, t, condition)
        lead = prediction.x0 - self.guide(xt, self._time_of_guide(t), condition).x0
        if positions := tuple(range(2, xt.ndim)):
            lead = lead - (1 - COLOUR_SHARE) * lead.mean(positions, keepdim=True)
        guided = prediction.x0 + (self.scale - 1) * lead
        return prediction._replace(x0=_match_moments(guided, prediction.x0) if self.rescale else guided)

    def _time_of_guide(self, t: float | Tensor) -> float | Tensor:
        if self.has_same_schedule:
            return t
        ours = self.process.snr[t.cpu() if isinstance(t, Tensor) else round(t)].log().clamp(min=-100)
        nearest = (self.guide.process.snr[1:].log() - ours[..., None]).abs().argmin(-1) + 1
        return nearest.to(t.device) if isinstance(t, Tensor) else int(nearest)


def _match_moments(images: Tensor, reference: Tensor) -> Tensor:
    """Give each of `images` the channel means and the overall contrast of its `reference`."""
    reference_mean = reference.mean((2, 3), keepdim=True)
    centered = images - images.mean((2, 3), keepdim=True)
    contrast, reference_contrast = (
        x.norm(dim=(1, 2, 3), keepdim=True, p=2) for x in (centered, reference - reference_mean)
    )
    return reference_mean + centered * reference_contrast / contrast.clamp(min=1e-12)
