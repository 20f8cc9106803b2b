"""Images as bytes, as the network's [−1, 1] floats, and as PIL images. Tensors are (…, channels, height, width)."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched, groupby
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddpm_hf import display
from ddpm_hf.errors import UserError

Shape = tuple[int, int, int]
# One picture of 8-bit values.
ImageLike = Image.Image | np.ndarray | Tensor
# Stock also takes "numpy", "np.array" and None for "np".
OutputType = Literal["pil", "np", "pt", "numpy", "np.array"] | None


class Panel(NamedTuple):
    """Rows of images with their labels. A notebook shows it, and `ddpm_hf.figures.draw_panel` makes a figure of it.

    Examples:
        >>> panel = pipe.forward_process(images[0])
        >>> panel.images[-1].save("noise.png")
    """

    rows: list[list[Image.Image]]
    """The images."""
    row_labels: list[str]
    """One for each row."""
    column_labels: list[str]
    """One for each column."""

    def __repr__(self) -> str:
        return f"Panel({len(self.rows)} row(s) of {len(self.column_labels)} image(s))"

    def _repr_html_(self) -> str:
        labelled: list[list[str | Image.Image]] = [["", *self.column_labels]]
        labelled += [[label, *row] for label, row in zip(self.row_labels, self.rows, strict=True)]
        return display.table(labelled)

    @property
    def images(self) -> list[Image.Image]:
        """Row by row."""
        return [image for row in self.rows for image in row]

    def columns(self, count: int) -> Panel:
        """At most `count` columns, evenly spread from the first to the last."""
        kept = even_indices(len(self.column_labels), count)
        rows = [[row[i] for i in kept] for row in self.rows]
        return Panel(rows, self.row_labels, [self.column_labels[i] for i in kept])


def even_indices(length: int, count: int) -> np.ndarray:
    """At most `count` places, from the first to the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int)


def batches_of_one_shape[T](shapes: Mapping[T, Shape], batch_size: Callable[[Shape], int]) -> Iterator[tuple[T, ...]]:
    for shape, alike in groupby(sorted(shapes, key=shapes.__getitem__), shapes.__getitem__):
        yield from batched(alike, batch_size(shape), strict=False)


def to_unit(pixels: Tensor) -> Tensor:
    """A byte k becomes k / 127.5 − 1.

    Args:
        pixels: uint8, of any shape.

    Returns:
        Floats on [−1, 1], of the same shape.

    Examples:
        >>> from ddpm_hf.images import to_unit
        >>> to_unit(torch.tensor([0, 255], dtype=torch.uint8))
    """
    return pixels.float() / 127.5 - 1


def to_bytes(x: Tensor) -> Tensor:
    return ((x / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)


def to_pil(pixels: Tensor) -> Image.Image:
    if len(pixels) > 4:
        raise UserError(f"A PIL image cannot hold {len(pixels)} channels. Use output_type='np' or 'pt'.")
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def three_bands(pixels: Tensor) -> Tensor:
    """The first three channels. Where there are fewer, the last is repeated."""
    return pixels[..., torch.arange(3).clamp(max=pixels.shape[-3] - 1), :, :]


def to_preview(pixels: Tensor, has_alpha: bool = False) -> Image.Image:
    """For people to look at, whatever the number of channels."""
    return to_pil(pixels if len(pixels) == 1 or has_alpha else three_bands(pixels.cpu()))


def to_previews(x: Tensor) -> list[Image.Image]:
    return [to_preview(pixels) for pixels in to_bytes(x)]


def describe_channels(count: int) -> str:
    return {1: "grey", 3: "RGB"}.get(count, f"{count} channels")


def check_output_type(output_type: OutputType) -> None:
    if output_type not in ("pil", "np", "pt", "numpy", "np.array", None):
        raise UserError(f"Unknown output_type {output_type!r}. Use pil, np or pt.")


def to_output(x: Tensor, output_type: OutputType) -> list[Image.Image] | np.ndarray | Tensor:
    """A batch in one of diffusers' output types: "pil", or "np" or "pt" in [0, 1]."""
    if output_type == "pil":
        return [to_pil(pixels) for pixels in to_bytes(x)]
    scaled = (x / 2 + 0.5).clamp(0, 1).contiguous()
    return scaled if output_type == "pt" else scaled.permute(0, 2, 3, 1).cpu().numpy()


def to_pixels(image: ImageLike, shape: Shape) -> Tensor:
    """One PIL image or integer array as uint8, refused unless it is exactly what a model of `shape` describes."""
    array = channels_first(image, shape)
    if array.dtype.kind not in "iu" or array.min(initial=0) < 0 or array.max(initial=0) > 255:
        raise UserError(f"Images must lie on the 8-bit grid, and these are {array.dtype}. Pass uint8 values, 0..255.")
    return torch.from_numpy(array.astype(np.uint8))


def channels_first(image: ImageLike, shape: Shape) -> np.ndarray:
    """The image's values as an array of `shape`."""
    channels, height, width = shape
    if isinstance(image, Image.Image) and image.mode not in ("L", "LA", "RGB", "RGBA"):
        if image.mode not in ("1", "P") or image.has_transparency_data:
            raise UserError(f"An image has mode {image.mode}. Convert it to 8-bit 'L' or 'RGB' first.")
        image = image.convert("RGB")  # Lossless, as is keeping one channel of a grey palette.
        if channels == 1 and not np.ptp(np.asarray(image), axis=2).any():
            image = image.getchannel(0)
    array = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    is_first = array.shape == shape and isinstance(image, Tensor)
    if array.shape == (height, width, channels) and not is_first:
        array = array.transpose(2, 0, 1)
    if array.shape != shape:
        raise UserError(
            f"The model takes images of height {height}, width {width} and {channels} channel(s), "
            f"and one has shape {array.shape}. Resize or convert it first."
        )
    return array


def side_by_side(batches: Sequence[Tensor], columns: int) -> Image.Image:
    """A grid in which each image stands beside its partners from the other batches of bytes."""
    groups = zip(*batches, strict=True)
    return image_grid([to_preview(pixels).convert("RGB") for group in groups for pixels in group], columns)


def image_grid(images: Sequence[Image.Image], columns: int | None = None, gap: int = 2) -> Image.Image:
    """Images of one size in rows, between white lines."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    width, height = images[0].width + gap, images[0].height + gap
    grid = Image.new(images[0].mode, (columns * width + gap, math.ceil(len(images) / columns) * height + gap), "white")
    for i, image in enumerate(images):
        grid.paste(image, (gap + i % columns * width, gap + i // columns * height))
    return grid
