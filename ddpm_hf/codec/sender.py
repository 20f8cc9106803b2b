"""Algorithm 3: the bytes that make each step of the receiver's chain most like a draw from q(x_{t−1} | x_t, x_0)."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ddpm_hf.codec.estimator import Walk
from ddpm_hf.codec.header import LEVEL, Header, Model
from ddpm_hf.codec.receiver import Received
from ddpm_hf.codec.search import likeliest_code
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data.formats.stored import opacity
from ddpm_hf.errors import UserError
from ddpm_hf.images import to_bytes, to_unit
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.fidelity import EQUAL_PSNR, psnr

logger = get_logger(__name__)


class Sent(NamedTuple):
    data: bytes
    psnr: float


class Step(NamedTuple):
    code: np.ndarray
    state: Received
    psnr: float
    """Of the receiver's picture after it."""


@dataclass(frozen=True)
class Sender:
    header: Header
    pixels: Tensor
    """The picture's bytes."""
    max_bytes: int | None
    name: str

    @classmethod
    def of(cls, picture: Canvas, model: Model, class_index: int | None, max_bytes: int | None) -> Sender:
        header = checked_header(picture, model, class_index, max_bytes)
        _warn_of_losses(picture)
        light = picture.as_trained_on(min(model.shape[0], picture.channels)).values.light
        pixels = torch.tensor(light).permute(2, 0, 1)
        # The fainter the picture, the more noise a byte can take from it.
        level = round(-2 * math.log2(to_unit(pixels).square().mean()))
        return cls(replace(header, level=min(level, LEVEL)), pixels, max_bytes, picture.name)

    def send(self, wanted_psnr: float | None) -> Walk[Sent]:
        """Until the file would be too large, or the picture is good enough."""
        header = self.header
        data = header.to_bytes()
        room = header.longest_body if self.max_bytes is None else min(self.max_bytes - len(data), header.longest_body)
        wanted = min(wanted_psnr or EQUAL_PSNR, EQUAL_PSNR)
        state = Received.nothing(header)
        last = Step(np.empty(0), state, self._psnr(state))
        while last.psnr < wanted:
            rounds, lanes = header.step(last.state.sent)
            if not (rounds := min(rounds, (room - last.state.sent) // lanes)):
                break
            step = yield from self._step(last.state, rounds, lanes)
            if step.psnr >= wanted:
                step = yield from self._shortened(last, step, wanted)
            data += step.code.tobytes()
            last = step
        if wanted_psnr and last.psnr < wanted:
            logger.warning("%s reaches only %.1f dB, in the most bytes that it may have.", self.name, last.psnr)
        return Sent(data, last.psnr)

    def _step(self, state: Received, rounds: int, lanes: int) -> Walk[Step]:
        _, height, width = self.pixels.shape
        residual = to_unit(self.pixels) - state.x0[:, :height, :width]
        residual = pad(residual, (0, state.x0.shape[2] - width, 0, state.x0.shape[1] - height))
        code = likeliest_code(residual, state, rounds, lanes)
        following = yield from state.after(code)
        return Step(code, following, self._psnr(following))

    def _shortened(self, last: Step, enough: Step, wanted: float) -> Walk[Step]:
        """Narrows the gap between a step that is too short and one that is long enough. Each try is an evaluation."""
        short, short_psnr = 0, last.psnr
        while (gap := len(enough.code) - short) > 1:
            guess = math.ceil(gap * (wanted - short_psnr) / (enough.psnr - short_psnr))
            step = yield from self._step(last.state, short + min(guess, gap - 1), enough.code.shape[1])
            if step.psnr >= wanted:
                enough = step
            else:
                short, short_psnr = len(step.code), step.psnr
        return enough

    def _psnr(self, state: Received) -> float:
        seen = to_bytes(self.header.as_seen(state.x0))
        return float(psnr(seen[None].double() / 255, self.pixels[None].double() / 255))


def checked_header(picture: Canvas, model: Model, class_index: int | None, max_bytes: int | None) -> Header:
    """Refuses a picture that cannot be sent."""
    picture.check_channels(model.shape[0])
    header = Header(model, picture.size, class_index, is_grey=picture.channels < model.shape[0])
    header.check_size(picture.name)
    least = len(header.to_bytes()) + header.windows
    if max_bytes is not None and max_bytes < least:
        raise UserError(f"{max_bytes} bytes can hold nothing of {picture.name}. Allow {least} at the very least.")
    return header


def _warn_of_losses(picture: Canvas) -> None:
    light, alpha, _ = picture.values
    if alpha is not None and opacity(alpha).min() < 1:
        logger.warning("The file keeps no transparency, so %s gets a %s background.", picture.name, picture.background)
    if light.dtype != np.uint8:
        logger.warning("The file keeps 256 levels of %s, in which %s.", picture.name, picture.window.describe())
