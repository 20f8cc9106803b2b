"""Labelled grids and animations of images."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
lazy from matplotlib.figure import Figure

from ddpm_hf.figures.plots import new_figure
from ddpm_hf.images import Panel, image_grid

CELL_INCHES = 0.8
FRAME_SIDE = 96


def draw_panel(panel: Panel) -> Figure:
    """Draw a panel with its labels.

    Args:
        panel: from one of the pipeline's experiments.

    Returns:
        A matplotlib figure.

    Examples:
        >>> figures.draw_panel(pipe.forward_process(images[0])).savefig("forward.png")
    """
    rows, columns, first = len(panel.rows), len(panel.rows[0]), panel.rows[0][0]
    figure = new_figure(columns * CELL_INCHES + 1.1, rows * CELL_INCHES * first.height / first.width + 0.4)
    axes = figure.subplots()
    axes.imshow(image_grid(panel.images, columns).convert("RGB"), extent=(0, columns, rows, 0), interpolation="nearest")
    axes.set_aspect(first.height / first.width)
    axes.set_xticks([i + 0.5 for i in range(columns)], panel.column_labels)
    axes.set_yticks([i + 0.5 for i in range(rows)], panel.row_labels)
    axes.tick_params(length=0, labelsize=9, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return figure


def save_animation(panel: Panel, path: str | Path) -> None:
    """A GIF with a frame for each column of a `progressive` panel: x_t above, and x̂_0 below.

    Args:
        panel: from `pipe.progressive`.
        path: of the GIF.

    Examples:
        >>> figures.save_animation(pipe.progressive(num_inference_steps=20), "chain.gif")
    """
    frames = []
    for label, column in zip(panel.column_labels, zip(*panel.rows, strict=True), strict=True):
        grid = image_grid([*column[::2], *column[1::2]], len(column) // 2, gap=1).convert("RGB")
        grid = ImageOps.scale(grid, max(1, FRAME_SIDE // column[0].width), Image.Resampling.NEAREST)
        frames.append(ImageOps.expand(grid, (0, 18, 0, 0), "white"))
        ImageDraw.Draw(frames[-1]).text((4, 2), label, "black", font_size=13)
    durations = [4000 // len(frames)] * (len(frames) - 1) + [2000]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)
