"""What a run says of its own prospects and results, with what would do better."""

from ddpm_hf.config.presets import is_papers
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import ImageSet
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.record import Verdict
from ddpm_hf.training.defaults import FEW_IMAGES, SIDE
from ddpm_hf.training.export import Exporter
from ddpm_hf.training.stopping import TimeLimit

logger = get_logger(__name__)
DAY_SECONDS = 24 * 3600
PHOTO_MODEL = "google/ddpm-cifar10-32"
AGAINST_OVERFITTING = "More images would help, and so may --augment or --init-from."


def on_few_images(settings: TrainSettings, images: ImageSet) -> None:
    channels, height, width = images.shape
    is_like_its_data = channels == 3 and max(height, width) <= 2 * SIDE and settings.crop != "random"
    if settings.init_from is None and len(images) < FEW_IMAGES and is_like_its_data and not images.pairing:
        logger.info("For so few photographs, fine-tuning draws far better ones: add --init-from %s.", PHOTO_MODEL)


def on_slow_run(settings: TrainSettings, step: int, limit: TimeLimit, team: Team) -> None:
    days = min((settings.max_steps - step) * limit.pace, limit.left) / DAY_SECONDS
    if days < 1:
        return
    side = max(map(int, str(settings.resolution).split("x")))
    is_quicker = {
        "--preset tiny": settings.preset != "tiny" and settings.init_from is None,
        "--preset small": is_papers(settings.preset) and settings.init_from is None,
        f"a lower --resolution than {side}": side > SIDE,
        "a GPU": team.device.type == "cpu",
        "fewer --max-steps": True,
    }
    ways = ", or ".join(way for way, holds in is_quicker.items() if holds)
    logger.warning("At this pace the run will take %.1f more days. It would be quicker with %s.", days, ways)


def on_overfitting(exporter: Exporter, has_left_best: bool) -> None:
    best = exporter.best
    if best is None or not exporter.is_past_best:
        return
    if exporter.has_peaked:
        logger.warning(
            "The run stopped early: it is learning its training images by heart, and fits new ones less well."
        )
    latest = exporter.monitor.scores[exporter.trainer.step]
    outcome = "Those weights are left as the model." if has_left_best else f"Those weights are in {best.folder}."
    logger.warning(
        "Held-out bits/dim was %.2f at step %d, and has risen to %.2f. %s", best.score, best.step, latest, outcome
    )
    logger.warning(AGAINST_OVERFITTING)


def on_copies(verdict: Verdict | None, why_unchecked: str) -> None:
    if verdict is None:
        logger.warning("The model may copy its training images: %s.", why_unchecked)
    elif verdict.memorised and verdict.provisional:
        logger.warning("Earlier weights of this model copied their training images. `ddpm-hf evaluate` judges these.")
    elif verdict.memorised:
        logger.warning(
            "The model copies its training images: %d of %d samples are near-copies. Train for fewer --max-steps. %s",
            verdict.flagged,
            verdict.samples,
            AGAINST_OVERFITTING,
        )
