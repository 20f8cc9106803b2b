"""The network's part. Each picture's walk asks for x̂_0 when it needs one, and many are answered in one batch."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_hf.codec.header import Header
from ddpm_hf.conditioning import Classes, Condition
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.images import batches_of_one_shape
from ddpm_hf.process import per_sample
from ddpm_hf.runtime.hardware import batch_size_for

# Nothing corrects the difference between two sides' rounding. With less noise than this, it could pass 0.1 dB.
FINEST_LEVELS = {"int8": math.inf, "bf16": 0.08, "fp16": 0.01, "fp32": 0.0}


class Question(NamedTuple):
    noisy: Tensor
    """x_t / √ᾱ_t."""
    level: float
    """The standard deviation of its noise."""
    is_shared: bool = True
    """Whether the other side asks the same, and must get about the same answer."""


type Walk[Result] = Generator[Question, Tensor, Result]


@dataclass(frozen=True)
class Estimator:
    denoiser: Denoiser
    """For pictures of any size."""
    classes: Classes
    device: torch.device
    advance: Callable[[int], object]
    """Is told of each picture's steps."""
    finest_level: float
    """A walk is given up if it needs less noise than this."""

    def run[Result](self, headers: Sequence[Header], walks: Mapping[int, Walk[Result]]) -> dict[int, Result]:
        """What each walk returns, by the index of its header. Those of one shape go together."""
        conditions = {index: self._condition(headers[index]) for index in walks}
        results: dict[int, Result] = {}
        shapes = {index: headers[index].shape for index in walks}
        for batch in batches_of_one_shape(shapes, lambda shape: batch_size_for(shape, self.device)):
            answers: dict[int, Tensor | None] = dict.fromkeys(batch)
            while questions := self._resume(walks, answers, results):
                condition = Condition.cat([conditions[index] for index in questions])
                answers = dict(zip(questions, self._estimate(list(questions.values()), condition), strict=True))
        return results

    def _resume[Result](
        self, walks: Mapping[int, Walk[Result]], answers: dict[int, Tensor | None], results: dict[int, Result]
    ) -> dict[int, Question]:
        """The next question of each walk that goes on. Those that end add to `results`."""
        questions = {}
        for index, answer in answers.items():
            try:
                question = next(walks[index]) if answer is None else walks[index].send(answer)
            except StopIteration as end:
                results[index] = end.value
            else:
                if question.level >= self.finest_level or not question.is_shared:
                    questions[index] = question
        return questions

    def _condition(self, header: Header) -> Condition:
        return self.classes.encode(None if header.class_index is None else torch.tensor(header.class_index), 1)

    def _estimate(self, questions: Sequence[Question], condition: Condition) -> Tensor:
        process = self.denoiser.process
        noisy = torch.stack([question.noisy for question in questions])
        levels = torch.tensor([question.level for question in questions], dtype=torch.float64)
        xt = noisy * per_sample((1 + levels.square()).rsqrt().float(), noisy)
        t = process.nearest_time(levels)
        denoise = self.denoiser.for_inference()
        x0 = denoise(xt.to(self.device), t.to(self.device), condition.to(self.device)).x0.cpu()
        if not x0.isfinite().all():
            raise UserError("The model gave NaN or infinite values. Try float32; if that fails, it is damaged.")
        self.advance(len(questions))
        # Under the noise of t = 1, the change that the model makes shrinks with the variance (Tweedie's formula).
        shares = (levels / process.noise_to_signal[1]).square().clamp(max=1).float()
        return noisy.lerp(x0, per_sample(shares, noisy)).clamp(-1, 1)
