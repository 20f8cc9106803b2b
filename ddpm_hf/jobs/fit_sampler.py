"""Fit a few-step solver to a saved model."""

from ddpm_hf.config.commands import FitSampler
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.jobs.fitting import fitting, output_folder
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team

logger = get_logger(__name__)


def run(settings: FitSampler) -> dict[int, float]:
    """Returns each fit's RMSE (0..255), by its number of steps."""
    with session(settings) as (settings, team):
        return team.on_main(lambda: _fit(settings, team))


def _fit(settings: FitSampler, team: Team) -> dict[int, float]:
    with fitting(settings, team) as pipe:
        errors = pipe.fit_sampler(settings.steps, derive_generator(settings.seed, "fit"))
    for steps, error in errors.items():
        logger.info("%d steps: RMSE %.2f (0..255) from the converged images of the fit's own noise.", steps, error)
    logger.info("Use it with: ddpm-hf sample %s --steps %d", output_folder(settings), max(errors))
    return errors
