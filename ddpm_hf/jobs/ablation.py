"""The paper's Table 2, at a size that a laptop can run."""

from pathlib import Path
from typing import Any, NamedTuple

from ddpm_hf.config.commands import Ablation, Likelihood
from ddpm_hf.config.settings import DataSettings, EvaluateSettings, TrainSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.evaluation import run_evaluation
from ddpm_hf.jobs import likelihood
from ddpm_hf.runtime.messages import showing_messages
from ddpm_hf.training import run_training

logger = get_logger(__name__)
# What stays as in the paper. The network and the optimiser are those of the preset.
PAPER = {"noise_levels": "uniform", "autoguidance_scale": 1, "keep_best": False, "eval_every": 0}
SCORED_IMAGES = 128
EVALUATIONS = 16


class Row(NamedTuple):
    prediction_type: str
    loss: str
    variance_type: str
    paper_fid: float | None = None
    """None where the paper's run was unstable."""
    paper_bits_per_dim: float | None = None


ROWS = (
    Row("mean", "bound", "learned_log", 23.69),
    Row("mean", "bound", "fixed_large", 13.22),
    Row("mean", "simple", "fixed_large"),
    Row("epsilon", "bound", "learned_log"),
    Row("epsilon", "bound", "fixed_large", 13.51, 3.70),
    Row("epsilon", "simple", "fixed_large", 3.17, 3.75),
)


def run(settings: Ablation) -> list[dict[str, Any]]:
    """Each row's choices and scores. A row whose training diverges has no scores."""
    with showing_messages():
        return [row._asdict() | _scores(row, settings) for row in ROWS]


def _scores(row: Row, settings: Ablation) -> dict[str, Any]:
    objective = {"prediction_type": row.prediction_type, "loss": row.loss, "variance_type": row.variance_type}
    folder = str(Path(settings.output_dir) / "-".join(objective.values()))
    logger.info("Row %d of %d, in %s.", ROWS.index(row) + 1, len(ROWS), folder)
    shared = settings.model_dump(include={"device", "threads", "seed"})
    recipe = settings.model_dump(include={"preset", "max_steps", "num_train_timesteps"})
    data = {name: value for name, value in settings.given().items() if name in DataSettings.model_fields}
    try:
        run_training(
            TrainSettings.of(data | shared | recipe | PAPER | objective | {"output_dir": folder, "resume": True})
        )
    except FloatingPointError as error:
        logger.warning("%s", error)
        return {"bits_per_dim": None, "kid": None, "kid_spread": None}
    scoring = {"model": folder, "max_images": SCORED_IMAGES, "evaluations": EVALUATIONS}
    bound = likelihood.run(Likelihood.of(shared | scoring))
    sampling = {"sampler": "ancestral", "num_images": settings.num_images, "max_reference": 4 * settings.num_images}
    report, _ = run_evaluation(folder, EvaluateSettings.of(shared | sampling | {"extractor": settings.extractor}))
    return {"bits_per_dim": bound["bits_per_dim"], "kid": report["kid"], "kid_spread": report["spreads"]["kid"]}
