"""Algorithm 4: the reverse chain, with noise that the bytes choose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.codec import vectors
from ddpm_hf.codec.estimator import Question, Walk
from ddpm_hf.codec.header import Header
from ddpm_hf.process import Process
from ddpm_hf.sampling.timesteps import noise_grid

BYTE_QUANTILES = vectors.normal_quantiles(256)
SHARPENING_STEPS = 10


@dataclass(frozen=True)
class Received:
    """What the receiver knows after some of the body. The sender keeps the same."""

    sent: int
    """In bytes."""
    windows: int
    pace: float
    """What the last byte added to the signal-to-noise ratio."""
    snr: float
    noisy: Tensor
    """x_t / √ᾱ_t."""
    x0: Tensor
    """x̂_0 (eq. 15)."""

    @classmethod
    def nothing(cls, header: Header) -> Received:
        grey = torch.zeros(header.shape)
        return cls(0, header.windows, header.first_pace, 0.0, grey, grey)

    def next_paces(self) -> Tensor:
        """The next step's pace for each first byte. That byte names noise too, so the pace costs next to nothing."""
        haste = 1 / (1 + self.sent / self.windows)  # The residual falls fastest, and least predictably, at first.
        usual = 0.15 + 0.8 * haste
        spread = 0.2 + 0.4 * haste
        return self.pace * torch.exp(usual + spread * BYTE_QUANTILES)

    def after(self, code: np.ndarray) -> Walk[Received]:
        """One step, or the start of one. `code` has the bytes as (rounds, lanes)."""
        lanes = code.shape[1]
        pace = float(self.next_paces()[int(code[0, 0])])
        gained = pace * code.size
        snr = self.snr + gained
        noise = torch.zeros(self.noisy.numel())
        for place, (before, chosen) in enumerate(pairwise([np.zeros_like(code[0]), *code])):
            noise += vectors.vector(len(noise), self.sent + place * lanes, before, chosen)
        # Eqs. 6 and 7, divided by √ᾱ_{t−1}.
        mean = self.noisy.lerp(self.x0, gained / snr)
        noisy = mean + math.sqrt(pace * lanes) / snr * noise.view_as(mean)
        x0 = yield Question(noisy, snr**-0.5)
        return Received(self.sent + code.size, self.windows, pace, snr, noisy, x0)


def receive(header: Header, body: np.ndarray, finishing: Process | None = None) -> Walk[Tensor]:
    """The picture: x̂_0, or the end of the chain if its process is given."""
    (state,) = yield from follow(header, body, [len(body)])
    x0 = state.x0 if finishing is None else (yield from finish(state, finishing))
    return header.as_seen(x0)


def follow(header: Header, body: np.ndarray, lengths: Sequence[int]) -> Walk[list[Received]]:
    """What is known after each of these ascending numbers of bytes."""
    state = Received.nothing(header)
    states = []
    for length in lengths:
        while True:
            rounds, lanes = header.step(state.sent)
            arrived = min(rounds, (length - state.sent) // lanes)
            code = body[state.sent : state.sent + arrived * lanes].reshape(arrived, lanes)
            if arrived < rounds:
                break
            state = yield from state.after(code)
        states.append((yield from state.after(code)) if arrived else state)
    return states


def finish(state: Received, process: Process) -> Walk[Tensor]:
    """The rest of the chain, with no fresh noise as in DDIM. That stays nearer to the picture, and needs no seed."""
    if not state.sent:
        return state.x0
    noisy, x0, level = state.noisy, state.x0, state.snr**-0.5
    levels = process.noise_to_signal
    for t in reversed(noise_grid(process, SHARPENING_STEPS + 1, float(levels[1]), level)[:-1]):
        noisy = x0.lerp(noisy, float(levels[t]) / level)
        level = float(levels[t])
        x0 = yield Question(noisy, level, is_shared=False)
    return x0
