"""What the headers of a split's pictures say, and the shape and the window that follow from that."""

from functools import cached_property

import numpy as np

from ddpm_hf.config.settings import DataSettings, SourceSettings
from ddpm_hf.data import cache
from ddpm_hf.data.decoding import Decoding, Header
from ddpm_hf.data.source import Source
from ddpm_hf.data.window import Ranges
from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape

MAX_NATIVE_SIDE = 256
DEFAULT_SIDE = 64


class Survey:
    """Of the pictures that can be read."""

    def __init__(self, source: Source) -> None:
        table = cache.survey(source).data
        is_readable = table.column("height").to_numpy() > 0
        self.rows = np.flatnonzero(is_readable)
        self.columns = {name: table.column(name).to_numpy()[is_readable] for name in Header._fields}
        self.sizes = np.stack([self.columns["height"], self.columns["width"]], 1).astype(np.int64)
        self.is_deep = bool(self.columns["deep"].any())

    @cached_property
    def size(self) -> tuple[int, int] | None:
        """The height and width, if all have the same."""
        is_one = len(self.sizes) and (self.sizes == self.sizes[0]).all()
        return tuple(self.sizes[0].tolist()) if is_one else None

    @cached_property
    def ranges(self) -> Ranges:
        """Of shape (images, bands). They are NaN for 8-bit images, and for bands that an image lacks."""
        statistics = np.full((len(self.rows), self.columns["channels"].max(initial=1) * 3), np.nan)
        for index in np.flatnonzero(self.columns["deep"]):
            values = self.columns["ranges"][index]
            statistics[index, : len(values)] = values
        return Ranges(*np.moveaxis(statistics.reshape(len(self.rows), -1, 3), 2, 0))

    def has_alpha_channel(self, channel_count: int) -> bool:
        """Return whether the last of `channel_count` channels can only be these images' alpha."""
        color_channels = self.columns["channels"].max(initial=1)
        return bool(self.columns["alpha"].any()) and (
            channel_count == color_channels + 1 or color_channels < channel_count == 4
        )

    @property
    def channels(self) -> int:
        counts = np.unique(self.columns["channels"]).tolist() or [1]
        if len(counts) > 1 and counts != [1, 3]:
            raise UserError(
                f"Some images have {counts[0]} channel(s) and others {counts[-1]}. "
                f"Give --channels {counts[0]} to take the first of each, or keep the kinds apart."
            )
        return counts[-1]

    def shape(self, settings: SourceSettings, notes: list[str]) -> Shape:
        wanted = settings if isinstance(settings, DataSettings) else DataSettings()
        channels = wanted.channels or self.channels
        short_sides = self.sizes.min(1) if len(self.sizes) else np.array([DEFAULT_SIDE])
        if wanted.resolution:
            height, width = map(int, wanted.resolution.split("x"))
        elif settings.crop == "random":
            height = width = wanted.preset_side() or _default_side(int(short_sides.min()))
        elif self.size and max(self.size) <= MAX_NATIVE_SIDE:
            height, width = self.size
        else:
            height = width = wanted.preset_side() or _default_side(np.median(short_sides))
            notes.append(
                f"The sizes are mixed or over {MAX_NATIVE_SIDE}, so {height} is used. --resolution changes that."
            )
        return channels, height, width

    def count_resized(self, decoding: Decoding) -> int:
        return 0 if decoding.whole else int((self.sizes != decoding.shape[1:]).any(1).sum())

    def notes(self, decoding: Decoding) -> list[str]:
        """What `decoding` does to these pictures."""
        channels, height, width = decoding.shape
        notes = []
        if resized := self.count_resized(decoding):
            notes.append(f"{resized} image(s) are resized and cropped about the centre to {height}x{width}.")
            kept = height * width * len(self.sizes) / self.sizes.prod(1).sum()
            if kept < 0.5:
                notes.append(
                    f"That drops {min(1 - kept, 0.99):.0%} of the pixels, which is usual for photographs. "
                    "For scans, slides and textures, --crop random takes patches at their own scale."
                )
        most = self.columns["channels"].max(initial=0)
        if most > channels:
            is_greyed = (most, channels) == (3, 1)
            first = f"Only the first {channels} of up to {most} channels are used."
            notes.append("Colour images are converted to grey." if is_greyed else first)
        if (composited := self.columns["alpha"].sum()) and not decoding.keeps_alpha:
            as_data = f" If their alpha is data, give --channels {most + 1}." if most == channels else ""
            notes.append(f"{composited} image(s) have transparency, and are shown on {decoding.background}.{as_data}")
        if animation_count := self.columns["is_animation"].sum():
            notes.append(f"{animation_count} file(s) are animations, and count as one image: their first frame.")
        return notes


def _default_side(short_side: float) -> int:
    return min(max(int(short_side) // 8 * 8, 8), DEFAULT_SIDE)
