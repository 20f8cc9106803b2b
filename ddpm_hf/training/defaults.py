"""The settings of a new run that follow its data and its objective, where the user has left them open."""

import math
from typing import Any

from ddpm_hf.config.presets import NETWORKS, is_papers
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.data import ImageSet, TrainingData

# Under this many images, `small` overfits before it draws better than `tiny`.
MANY_IMAGES = 5000
FEW_IMAGES = 1000
DROPOUT_FOR_FEW = 0.1
# Passes over the data. With no held-out score to stop a run, it must end before it starts to copy.
MOST_EPOCHS, UNWATCHED_EPOCHS = 256, 64
FEWEST_STEPS = 100
EPOCHS_BETWEEN_SCORES = 12
STEP_MULTIPLE = 25
PATIENCE = 4
# The mean and standard deviation of the log-SNR at 32×32. A model that is fine-tuned already knows fine detail.
FROM_SCRATCH = (2.0, 3.0)
FINE_TUNING = (-1.0, 2.5)
SIDE = 32
# Data is saturated if this fraction of its values lies within this many levels of black or white.
MIN_SATURATED_FRACTION, SATURATION_MARGIN = 0.25, 25


def suitable_preset(images: ImageSet) -> str:
    """The paper's presets take days."""
    channels, height, width = images.shape
    is_simple = channels == 1 and height * width <= SIDE * SIDE
    return "tiny" if is_simple or len(images) < MANY_IMAGES else "small"


def is_saturated(images: ImageSet) -> bool:
    """Return whether much of the data is near black or white, as a plain background is."""
    pixels = images.evenly_spaced(64)[:]
    is_extreme = (pixels <= SATURATION_MARGIN) | (pixels >= 255 - SATURATION_MARGIN)
    return float(is_extreme.float().mean()) >= MIN_SATURATED_FRACTION


def suited_to(settings: TrainSettings, data: TrainingData) -> dict[str, Any]:
    """For `settings` whose preset is known."""
    suited = {"patience": 0} | _noise_levels(settings, data.train)
    if data.train.pairing:
        suited["autoguidance_scale"] = 1.0
    if is_papers(settings.preset):
        return suited | ({"keep_best": True} if settings.patience else {})
    epoch = len(data.train) / settings.batch_size
    is_watched = data.held_out is not None and settings.eval_every > 0
    epochs = MOST_EPOCHS if is_watched else UNWATCHED_EPOCHS
    suited["max_steps"] = min(settings.max_steps, max(FEWEST_STEPS, _rounded(epochs * epoch)))
    suited["eval_every"] = min(settings.eval_every, _rounded(EPOCHS_BETWEEN_SCORES * epoch))
    if is_watched and settings.keep_best and "max_steps" not in settings.given():
        suited["patience"] = PATIENCE
    if settings.preset in NETWORKS and settings.init_from is None and len(data.train) < FEW_IMAGES:
        suited["dropout"] = DROPOUT_FOR_FEW
    return suited


def _noise_levels(settings: TrainSettings, images: ImageSet) -> dict[str, Any]:
    given = settings.given()
    is_fine_tuning = settings.preset == "finetune"
    # Other losses weigh the timesteps themselves, and the bound is a sum over all of them.
    is_our_objective = settings.loss in ("simple", "hybrid") and (
        is_fine_tuning or settings.prediction_type == "v_prediction"
    )
    kind = settings.noise_levels if is_our_objective else "uniform"
    if "log_snr_mean" in given or "log_snr_std" in given:
        kind = "normal"
    if given.get("noise_levels", kind) == "uniform":
        return {"noise_levels": "uniform"}
    mean, std = FINE_TUNING if is_fine_tuning else FROM_SCRATCH
    # More pixels average more noise away, so the same shapes are decided at a lower ratio (Hoogeboom et al. 2023).
    _, height, width = images.shape
    shift = math.log(height * width / SIDE**2)
    return {"noise_levels": "normal", "log_snr_mean": round(mean - shift, 2), "log_snr_std": std}


def _rounded(steps: float) -> int:
    return STEP_MULTIPLE * max(1, round(steps / STEP_MULTIPLE))
