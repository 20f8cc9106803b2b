"""The first bytes of a file, and the layout that they give to the rest."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import nn

from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape
from ddpm_hf.process import Process
from ddpm_hf.storage.adapters import is_adapter

MAGIC = 0xD0
VERSION = 1
# The bits of the second byte.
HAS_SIZE, HAS_CLASS, IS_GREY, LEVEL = 0x80, 0x40, 0x20, 0x1F
CHECK_BYTES = 2
MAX_PIXELS = 2**22
MAX_NUMBER_BYTES = 4
# The search does better in longer lanes, but hardly beyond this.
ROUNDS_TO_KEEP = 16


class OtherModelError(UserError):
    """A file's checksum does not match the model."""


@dataclass(frozen=True)
class Model:
    """What a file must agree with."""

    shape: Shape
    fingerprint: str

    @classmethod
    def of(cls, network: nn.Module, process: Process, shape: Shape) -> Model:
        if any(map(is_adapter, network.modules())):  # Another machine could round their sums to other signs.
            raise UserError("The model has adapters. Merge them with save_pretrained, and load that folder.")
        # No precision changes a sign, and no new name or order of the layers changes the sorted counts.
        negatives = [weight.detach().signbit().count_nonzero().cpu() for weight in network.parameters()]
        schedule = [f"{process.noise_to_signal[t]:.2e}" for t in (1, math.ceil(len(process) / 2))]
        facts = [*shape, process.prediction_type, len(process), *schedule, *sorted(map(int, negatives))]
        return cls(shape, " ".join(map(str, facts)))

    def check(self, fields: bytes) -> bytes:
        return hashlib.shake_128(fields + self.fingerprint.encode()).digest(CHECK_BYTES)


@dataclass(frozen=True)
class Header:
    model: Model
    size: tuple[int, int]
    """The picture's height and width."""
    class_index: int | None = None
    is_grey: bool = False
    """Whether the picture has one channel where the model has three."""
    level: int = 0
    """Sets the pace of the first step."""

    @cached_property
    def shape(self) -> Shape:
        """That of x_t. The model fills in what a small picture leaves."""
        channels, height, width = self.model.shape
        return channels, max(height, self.size[0]), max(width, self.size[1])

    @cached_property
    def windows(self) -> int:
        """How many of the model's pictures would fit. The bytes of a step grow with it, so that the steps do not."""
        return math.prod(self.shape) // math.prod(self.model.shape)

    @property
    def longest_body(self) -> int:
        """About a byte for each value."""
        return self.windows * math.prod(self.model.shape)

    def step(self, sent: int) -> tuple[int, int]:
        """The rounds and the lanes of the step that follows so many bytes. A round has a byte for each lane."""
        # Shorter steps would save few bytes, and each costs an evaluation.
        length = max(2, min(sent // self.windows // 8, math.prod(self.model.shape) // 64))
        # A round's work grows with the picture, however many lanes it has.
        split = max(1, length // ROUNDS_TO_KEEP)
        return length // split, self.windows * split

    @property
    def first_pace(self) -> float:
        return 8 * 2 ** (self.level / 2) / math.prod((self.shape[0], *self.size))

    def as_seen(self, x0: torch.Tensor) -> torch.Tensor:
        """The picture in an estimate."""
        picture = x0[:, : self.size[0], : self.size[1]]
        return picture.mean(0, keepdim=True) if self.is_grey else picture

    def to_bytes(self) -> bytes:
        flags = self.level | (IS_GREY if self.is_grey else 0)
        numbers: list[int] = []
        if self.size != self.model.shape[1:]:
            flags |= HAS_SIZE
            numbers += self.size
        if self.class_index is not None:
            flags |= HAS_CLASS
            numbers.append(self.class_index)
        fields = bytes([MAGIC + VERSION, flags]) + b"".join(map(_number_bytes, numbers))
        return fields + self.model.check(fields)

    @classmethod
    def read(cls, data: bytes, model: Model, name: str) -> Header:
        """Refuses a file that cannot be decoded. `data` may be its start alone."""
        if data and not MAGIC + VERSION <= data[0] <= MAGIC + 0xF:
            raise UserError(f"Cannot decode {name}: it is not a .ddpm file. Give one that `compress` made.")
        if data and data[0] != MAGIC + VERSION:
            raise UserError(f"Cannot decode {name}: it is from a later release, or not a .ddpm file. Try upgrading.")
        stream = iter(data)
        try:
            _, flags = next(stream), next(stream)
            size = (_read_number(stream), _read_number(stream)) if flags & HAS_SIZE else model.shape[1:]
            class_index = _read_number(stream) if flags & HAS_CLASS else None
            next(islice(stream, CHECK_BYTES - 1, None))
        except StopIteration:
            raise UserError(f"Cannot decode {name}: it ends within its header. Get more of the file.") from None
        header = cls(model, size, class_index, bool(flags & IS_GREY), flags & LEVEL)
        if not data.startswith(header.to_bytes()):
            raise OtherModelError(
                f"Cannot decode {name}: another model made it, or it is damaged. Use the sender's model."
            )
        header.check_size(name)
        return header

    def check_size(self, name: str) -> None:
        # A thin picture is widened to the model's size, so its own pixels would not bound the memory.
        if min(self.size) < 1 or math.prod(self.shape[1:]) > MAX_PIXELS:
            raise UserError(
                f"The codec takes up to {MAX_PIXELS:,} pixels, as in 2048x2048, and {name} is "
                f"{self.size[0]}x{self.size[1]}. Shrink it, or cut it into parts."
            )


def _number_bytes(number: int) -> bytes:
    """LEB128."""
    rest, low = divmod(number, 0x80)
    return bytes([0x80 | low]) + _number_bytes(rest) if rest else bytes([low])


def _read_number(stream: Iterator[int]) -> int:
    number = 0
    for place in range(MAX_NUMBER_BYTES):
        byte = next(stream)
        number |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            break
    return number
