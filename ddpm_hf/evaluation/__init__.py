"""Sample quality and memorisation, with scores that carry how they were made."""

from ddpm_hf.evaluation.api import evaluate
from ddpm_hf.evaluation.job import run_evaluation
from ddpm_hf.evaluation.quality import Quality

__all__ = ["Quality", "evaluate", "run_evaluation"]
