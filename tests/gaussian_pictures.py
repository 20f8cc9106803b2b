"""Pictures from a known Gaussian, with the exact denoiser for them and their closed-form posteriors."""

import numpy as np
import torch
from diffusers import UNet2DModel
from diffusers.models.unets.unet_2d import UNet2DOutput
from helpers import SMALL, quiet

from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler

SHAPE = (8, 8, 3)
MEAN = 0.5
_places = np.indices(SHAPE[:2]).reshape(2, -1).T
_near = np.exp(-np.linalg.norm(_places[:, None] - _places, axis=2) / 4)
# Of the flat (height, width, channels) values on [0, 1]. Neighbours and channels go together, as in a photograph.
COVARIANCE = 0.1**2 * np.kron(_near, 0.8 + 0.2 * np.eye(3))


class GaussianNetwork(UNet2DModel):
    def forward(self, sample, timestep):
        self.evaluations += len(sample)
        alpha_bar = self.alpha_bar[timestep].reshape(-1, 1)
        along_axes = sample.permute(0, 2, 3, 1).flatten(1).double() @ self.axes
        noise = (1 - alpha_bar).sqrt() * along_axes / (alpha_bar * self.variances + 1 - alpha_bar) @ self.axes.T
        return UNet2DOutput(noise.view(-1, *SHAPE).permute(0, 3, 1, 2).float())


def gaussian_pipeline(covariance=COVARIANCE):
    scheduler = DDPMPaperScheduler(clip_sample=False)
    network = GaussianNetwork(**SMALL).eval()
    network.variances, network.axes = torch.linalg.eigh(torch.tensor(4 * covariance))
    network.alpha_bar, network.evaluations = torch.cumprod(1 - scheduler.process.betas, 0), 0
    return quiet(DDPMPaperPipeline(network, scheduler))


def draw(count, number=0):
    flat = np.random.default_rng(number).multivariate_normal(np.full(len(COVARIANCE), MEAN), COVARIANCE, count)
    return flat.reshape(count, *SHAPE)


def matrix_of(function):
    """Of a linear function of one picture."""
    return np.stack([np.ravel(function(unit.reshape(SHAPE))) for unit in np.eye(len(COVARIANCE))], 1)


def posterior(matrix, measured, sigma):
    """The mean and each value's standard deviation."""
    gain = COVARIANCE @ matrix.T @ np.linalg.inv(matrix @ COVARIANCE @ matrix.T + sigma**2 * np.eye(len(matrix)))
    mean = MEAN + gain @ (np.ravel(measured) - matrix.sum(1) * MEAN)
    return mean.reshape(SHAPE), np.sqrt(np.diag(COVARIANCE - gain @ matrix @ COVARIANCE).clip(0)).reshape(SHAPE)


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values, float))))
