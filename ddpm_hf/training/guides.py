"""Keeping an earlier state of the model as its guide. None of it depends on when the run will end."""

import copy

from torch import Tensor

from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.storage.checkpoints import prefixed, under

# The average is copied at this step and at each doubling of it. Earlier copies guide to too much contrast.
FIRST_COPY = 64
# A copy becomes the guide when the run is this many times as old. The first waits less, so that short runs have one.
LAG, FIRST_LAG = 6, 3


class Guides:
    def __init__(self, pipe: DDPMPaperPipeline, scale: float) -> None:
        self.pipe = pipe
        self.scale = scale
        self.waiting: dict[int, dict[str, Tensor]] = {}
        """The copies that are still too recent, by their step."""

    def update(self, step: int) -> None:
        if self.scale != 1 and step >= FIRST_COPY and step.bit_count() == 1:
            self.waiting[step] = {name: weight.clone() for name, weight in self.pipe.unet.state_dict().items()}
        lag = LAG if self.pipe.guide else FIRST_LAG
        for due in [copied for copied in self.waiting if step >= lag * copied]:
            self._appoint(self.waiting.pop(due))

    def _appoint(self, weights: dict[str, Tensor]) -> None:
        guide = copy.deepcopy(self.pipe.unet)
        guide.load_state_dict(weights)
        self.pipe.set_guide(guide, self.scale)

    def state(self) -> dict[str, Tensor]:
        state = prefixed("guide", self.pipe.guide.state_dict()) if self.pipe.guide else {}
        for step, weights in self.waiting.items():
            state |= prefixed(f"waiting/{step}", weights)
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        if weights := under("guide", state):
            self._appoint(weights)
        steps = sorted({int(name.partition("/")[0]) for name in under("waiting", state)})
        for step in steps:  # The tensors that were read are mapped from a file that will be deleted.
            self.waiting[step] = {name: weight.clone() for name, weight in under(f"waiting/{step}", state).items()}
