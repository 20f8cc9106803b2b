"""The codec's figures: a picture is sent, and looked at while its bytes arrive."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.codec.curves import OURS, Curves, Point, classical_curves
from ddpm_hf.codec.estimator import Walk
from ddpm_hf.codec.reading import read
from ddpm_hf.codec.receiver import finish, follow
from ddpm_hf.codec.sender import Sender
from ddpm_hf.images import Panel, Shape, to_bytes, to_preview
from ddpm_hf.process import Process


class Arrival(NamedTuple):
    size: int
    """The bytes that have come."""
    faithful: Tensor
    sharp: Tensor


def shown_sizes(shape: Shape) -> list[int]:
    """Up to about a bit for each value."""
    return [round(size) for size in np.geomspace(8, max(32, math.prod(shape) // 8), 9)]


def arrivals(sender: Sender, finishing: Process | None = None) -> Walk[list[Arrival]]:
    """For a picture of the model's shape. With no process, the sharp picture is the faithful one."""
    sent = yield from sender.send(None)
    header, body = read(sent.data, sender.header.model)
    sizes = [min(size, len(sent.data)) for size in shown_sizes(header.shape)]
    states = yield from follow(header, body, [size - len(header.to_bytes()) for size in sizes])
    seen = []
    for size, state in zip(sizes, states, strict=True):
        sharp = state.x0 if finishing is None else (yield from finish(state, finishing))
        seen.append(Arrival(size, to_bytes(state.x0), to_bytes(sharp)))
    return seen


def panel(senders: Sequence[Sender], seen: Sequence[Sequence[Arrival]]) -> Panel:
    rows = []
    for sender, of_picture in zip(senders, seen, strict=True):
        original = to_preview(sender.pixels)
        rows.append([*(to_preview(arrival.faithful) for arrival in of_picture), original])
        rows.append([*(to_preview(arrival.sharp) for arrival in of_picture), original])
    sizes = [f"{size} B" for size in shown_sizes(senders[0].header.shape)]
    return Panel(rows, ["faithful", "sharp"] * len(senders), [*sizes, "original"])


def curves(senders: Sequence[Sender], seen: Sequence[Sequence[Arrival]]) -> Curves:
    pictures = torch.stack([sender.pixels for sender in senders])
    headers = [len(sender.header.to_bytes()) for sender in senders]
    ours = [
        Point.of([each.size for each in at_once], headers, [each.faithful for each in at_once], pictures)
        for at_once in zip(*seen, strict=True)
    ]
    return Curves(pictures[0].numel(), {OURS: ours} | classical_curves(pictures))
