"""Line plots, drawn without pyplot so that no window or global state is involved."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

lazy from matplotlib.figure import Figure  # A third of a second that sampling should not pay.

# Named (x, y) curves, and the arguments of `Axes.set`.
type Plot = tuple[Mapping[str, tuple[Any, Any]], Mapping[str, Any]]


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def line_plots(*panels: Plot, below: Sequence[Plot] = ()) -> Figure:
    """Panels side by side, and a taller row `below` them."""
    figure = new_figure(4.4 * len(panels) + 0.6, 7.8 if below else 3.4)
    parts: Any = figure.subfigures(2, height_ratios=(3.4, 4.4)) if below else [figure]
    rows = [part.subplots(1, len(row), squeeze=False)[0] for part, row in zip(parts, (panels, below), strict=False)]
    for axes, (curves, options) in zip(chain(*rows), (*panels, *below), strict=True):
        for label, (x, y) in curves.items():
            axes.plot(x, y, label=label, marker="o" if len(x) < 20 else None, markersize=3)
        axes.set(**options)
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    return figure


def loss_plot(log: Sequence[Mapping[str, Any]]) -> Figure:
    """From the entries of a training log."""
    curves = {}
    for key, label in (("loss", "training loss"), ("held_out_loss", "held-out L_simple (EMA)")):
        if entries := [entry for entry in log if key in entry]:
            curves[label] = [entry["step"] for entry in entries], [entry[key] for entry in entries]
    return line_plots((curves, {"xlabel": "step", "ylabel": "loss", "yscale": "log"}))
