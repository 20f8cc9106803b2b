"""The best weights by held-out score, which are kept as a pipeline of their own."""

import math
from collections.abc import Callable, Mapping

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.storage.names import BEST, BEST_FILES, MODEL_INDEX
from ddpm_hf.storage.writer import FileInUse, Writer
from ddpm_hf.training.building import saved_like

logger = get_logger(__name__)
# In bits/dim. Pictures go on sharpening after the score's lowest point, so the latest weights this near to it are best.
MARGIN = 0.05


class Best:
    def __init__(
        self,
        writer: Writer,
        like: DDPMPaperPipeline,
        judge: Callable[[DDPMPaperPipeline], float],
        scores: Mapping[int, float],
    ) -> None:
        """`scores` are those that were considered before the run was resumed, by step."""
        writer.check(BEST_FILES)
        self.writer = writer
        self.folder = writer.folder / BEST
        self.step = 0
        self.score = math.inf
        self.lowest = math.inf
        saved = saved_like(like, self.folder)
        if saved and saved.image_shape == like.image_shape:
            training = saved.record.training
            self.step = training["steps"] if training else 0
            self.score = judge(saved)  # Anew, since the held-out images may have changed.
            shift = self.score - scores.get(self.step, self.score)
            self.lowest = min([self.score, *(score + shift for step, score in scores.items() if step < self.step)])
        elif (self.folder / MODEL_INDEX).exists():
            logger.warning("%s is damaged or is of other images, so the next weights will replace it.", self.folder)

    def consider(self, pipe: DDPMPaperPipeline, step: int, score: float) -> None:
        if not score < self.lowest + MARGIN:
            return
        try:
            with self.writer.stage() as stage:
                pipe.write_files(stage / BEST)
        except FileInUse as error:
            logger.warning("The weights of step %d are the best so far, but are not kept. %s", step, error)
        else:
            self.step = step
            self.score = score
            self.lowest = min(self.lowest, score)

    def count_worse(self, scores: Mapping[int, float]) -> int:
        """Of scores by step, how many of the latest in a row came after the best and are clearly worse."""
        count = 0
        for step, score in scores.items():
            count = count + 1 if step > self.step and score > self.lowest + MARGIN else 0
        return count
