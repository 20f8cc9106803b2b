"""Fit the reverse variances to a saved model."""

from ddpm_hf.config.commands import FitVariance
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data.remembered import OTHER_DATA, ModelData
from ddpm_hf.jobs.fitting import fitting, output_folder
from ddpm_hf.likelihood.variance import MAX_IMAGES
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team

logger = get_logger(__name__)


def run(settings: FitVariance) -> None:
    settings.refuse(["label_column"], "on this fit")
    with session(settings) as (settings, team):
        team.on_main(lambda: _fit(settings, team))


def _fit(settings: FitVariance, team: Team) -> None:
    with fitting(settings, team) as pipe:
        data, is_other, _ = ModelData.of(pipe, settings).reference()
        if is_other:
            logger.warning(OTHER_DATA)
        images = data.train.evenly_spaced(MAX_IMAGES)
        pipe.fit_variance(images, derive_generator(settings.seed))
    logger.info("Fitted to %d images of %s.", len(images), images.origin["name"])
    logger.info("Use it with: ddpm-hf likelihood %s --variance fitted", output_folder(settings))
