"""A decoder that follows docs/codec-format.md line by line, and shares no code with the package's."""

import hashlib
import math
import struct
from statistics import NormalDist

import numpy as np
import torch


def quantile(index, count):
    return NormalDist().inv_cdf((index + 0.5) / count)


def check(fields, unet, alpha_bar, shape):
    counts = sorted(int(np.signbit(weight.detach().numpy()).sum()) for weight in unet.parameters())
    sigmas = [f"{math.sqrt(1 / alpha_bar[t - 1] - 1):.2e}" for t in (1, (len(alpha_bar) + 1) // 2)]
    facts = [*shape, "epsilon", len(alpha_bar), *sigmas, *counts]
    return hashlib.shake_128(fields + " ".join(map(str, facts)).encode()).digest(2)


def draws(count, offset):
    stream = hashlib.shake_128(b"ddpm" + struct.pack("<I", offset)).digest(4 * count)
    return [(column, quantile(level, 65536)) for column, level in struct.iter_unpack("<HH", stream)]


def noise(count, offset, before, now):
    values = []
    for place, (column, normal) in enumerate(draws(count, offset)):
        lane = place % len(now)
        row = 256 * before[lane] + now[lane]
        values.append((-1) ** (row & column).bit_count() * normal)
    return np.array(values)


def starts(length, side):
    return np.linspace(0, length - side, math.ceil(2 * (length - side) / side) + 1).round().astype(int)


def estimate(y, snr, unet, alpha_bar, side):
    sigmas = np.sqrt(1 / alpha_bar - 1)
    index = int(np.abs(sigmas - snr**-0.5).argmin())
    xt = y / math.sqrt(1 + 1 / snr)
    taper = np.sin((np.arange(side) + 0.5) * math.pi / side) ** 2
    total, trust = np.zeros_like(y), np.zeros_like(y)
    for top in starts(y.shape[1], side):
        for left in starts(y.shape[2], side):
            window = np.s_[:, top : top + side, left : left + side]
            epsilon = unet(torch.tensor(xt[window]).float()[None], torch.tensor([index])).sample[0].detach().numpy()
            x0 = (xt[window] - math.sqrt(1 - alpha_bar[index]) * epsilon) / math.sqrt(alpha_bar[index])
            total[window] += np.outer(taper, taper) * x0
            trust[window] += np.outer(taper, taper)
    share = min(1, 1 / (snr * sigmas[0] ** 2))
    return np.clip(y + share * (total / trust - y), -1, 1)


def decode(data, unet, alpha_bar, side=8):
    """For an unconditional RGB model that predicts ε, and sides under 128."""
    length = 4 if data[1] & 0x80 else 2
    height, width = data[2:4] if data[1] & 0x80 else (side, side)
    assert data[0] == 0xD1 and data[length : length + 2] == check(data[:length], unet, alpha_bar, (3, side, side))
    shape = (3, max(height, side), max(width, side))
    d = 3 * side * side
    windows = math.prod(shape) // d
    body = data[length + 2 :]
    pace = 8 * 2 ** ((data[1] & 0x1F) / 2) / (3 * height * width)
    y, x0, snr, k = np.zeros(shape), np.zeros(shape), 0, 0
    while True:
        size = max(2, min(k // (8 * windows), d // 64))
        split = max(1, size // 16)
        lanes = windows * split
        offsets = range(k, len(body) - lanes + 1, lanes)[: size // split]
        if not offsets:
            break
        rounds = [bytes(lanes)] + [body[offset : offset + lanes] for offset in offsets]
        haste = 1 / (1 + k / windows)
        pace *= math.exp(0.15 + 0.8 * haste + (0.2 + 0.4 * haste) * quantile(body[k], 256))
        z = sum(noise(y.size, offset, *rounds[place : place + 2]) for place, offset in enumerate(offsets))
        n = len(offsets) * lanes
        y = (snr * y + n * pace * x0 + math.sqrt(lanes * pace) * z.reshape(shape)) / (snr + n * pace)
        snr += n * pace
        k += n
        x0 = estimate(y, snr, unet, alpha_bar, side)
    return (x0[:, :height, :width].transpose(1, 2, 0) + 1) * 127.5
