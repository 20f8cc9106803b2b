"""Plots of the schedule and of the bound, each with its numbers."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from ddpm_hf.errors import UserError
from ddpm_hf.figures.plots import Plot, line_plots
from ddpm_hf.likelihood import Bound
from ddpm_hf.process import Process
lazy from ddpm_hf.codec.curves import OURS, Curves, Point
lazy from ddpm_hf.restoration.fidelity import as_decibels

CODECS_SUFFIX = ".codecs.csv"


class Chart(NamedTuple):
    """A plot with its numbers. A notebook shows the plot.

    Examples:
        >>> chart = figures.schedule(pipe.process)
        >>> chart.table["alpha_bar"]
    """

    figure: "Figure"  # noqa: UP037 (A named tuple reads its annotations, which would import matplotlib.)
    """It is matplotlib's, so it can be changed before it is saved."""
    table: dict[str, Tensor]
    """Columns by name, with a row for each t from 1 to T."""
    codecs: Mapping[str, Sequence[Any]] = {}
    """The points of real files, by codec."""

    def __repr__(self) -> str:
        return f"Chart(columns: {', '.join(self.table)})"

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format="png", dpi=80)
        return file.getvalue()

    def save(self, path: str | Path) -> None:
        """Write the picture, and the numbers beside it as CSV."""
        self.figure.savefig(path, dpi=120)
        rows = zip(*(column.tolist() for column in self.table.values()), strict=True)
        _write_csv(Path(path).with_suffix(".csv"), [self.table, *rows])
        if self.codecs:
            points = [(name, *point) for name, curve in self.codecs.items() for point in curve]
            _write_csv(Path(path).with_suffix(CODECS_SUFFIX), [("codec", *Point._fields), *points])


def schedule(process: Process) -> Chart:
    """β_t, ᾱ_t and both choices of σ_t².

    Args:
        process: such as `pipe.process`.

    Returns:
        The chart, with a row of numbers for each t.

    Examples:
        >>> figures.schedule(pipe.process).save("schedule.png")
    """
    t = torch.arange(1, len(process) + 1)
    beta, alpha_bar, tilde = process.beta[1:], process.alpha_bar[1:], process.posterior_variance[1:]
    variances = {r"$\beta_t$ (fixed_large)": (t, beta), r"$\tilde\beta_t$ (fixed_small)": (t[1:], tilde[1:])}
    figure = line_plots(
        ({"β": (t, beta)}, {"xlabel": "t", "ylabel": r"$\beta_t$"}),
        ({"ᾱ": (t, alpha_bar)}, {"xlabel": "t", "ylabel": r"$\bar\alpha_t$"}),
        (variances, {"xlabel": "t", "ylabel": r"$\sigma_t^2$", "xscale": "log", "yscale": "log"}),
    )
    return Chart(figure, {"t": t, "beta": beta, "alpha_bar": alpha_bar, "fixed_large": beta, "fixed_small": tilde})


def loss_weights(process: Process) -> Chart:
    """w_t of eq. 12 for both choices of σ_t², against the 1 of L_simple.

    Args:
        process: such as `pipe.process`.

    Returns:
        The chart, with a row of numbers for each t.

    Examples:
        >>> figures.loss_weights(pipe.process).save("weights.png")
    """
    t = torch.arange(1, len(process) + 1)
    # The usual plot has σ_1² = β_1, where training and the decoder have β̃_2.
    large = replace(process, given_variance=process.beta[1:]).loss_weight[1:]
    small = replace(process, variance_type="fixed_small").loss_weight[1:]
    curves = {
        r"bound, $\sigma_t^2 = \beta_t$": (t, large),
        r"bound, $\sigma_t^2 = \tilde\beta_t$": (t, small),
        r"$L_\mathrm{simple}$": (t, torch.ones(len(t))),
    }
    figure = line_plots(
        (curves, {"xlabel": "t", "ylabel": r"weight of $\|\epsilon - \hat\epsilon\|^2$", "yscale": "log"})
    )
    return Chart(figure, {"t": t, "fixed_large": large, "fixed_small": small})


def bound(result: Bound) -> Chart:
    """Each term of the bound against t, as a mean over the images. t = 1 is the decoder.

    Args:
        result: of `bits_per_dim(images, exact=True)`.

    Returns:
        The chart, with a row of numbers for each t.

    Examples:
        >>> figures.bound(pipe.bits_per_dim(images, exact=True)).save("bound.png")
    """
    t, terms, _ = _means(result)
    title = f"{result.mean:.3f} bits/dim; {len(result.total)} image(s), variance {result.variance}"
    options = {"xlabel": "t", "ylabel": r"$L_{t-1}$ (bits/dim)", "xscale": "log", "yscale": "log", "title": title}
    figure = line_plots(({"KL terms": (t[1:], terms[1:]), "decoder, $L_0$": (t[:1], terms[:1])}, options))
    return Chart(figure, {"t": t, "bits_per_dim": terms})


def rate_distortion(result: Bound, curves: Curves | None = None) -> Chart:
    """The bits spent to reach x_t, against the RMSE of x̂_0 there on the 0..255 scale (section 4.3).

    Args:
        result: of `bits_per_dim(images, exact=True)`.
        curves: of `codec_curves(images)`, which sets real files beside that ideal.

    Returns:
        The chart, with a row of numbers for each t.

    Examples:
        >>> figures.rate_distortion(pipe.bits_per_dim(images, exact=True)).save("curve.png")
    """
    t, terms, errors = _means(result)
    steps = len(t) - t + 1
    rate, rmse = result.prior.mean() + terms.flip(0).cumsum(0).flip(0) - terms, 127.5 * errors.sqrt()
    axis = {"steps": "reverse steps (T − t + 1)", "rate": "rate (bits/dim)", "rmse": "distortion (RMSE)"}
    table = {"t": t, "steps": steps, "rate": rate, "rmse": rmse}
    pairs = (("steps", "rmse"), ("steps", "rate"), ("rate", "rmse"))
    plots = (({y: (table[x], table[y])}, {"xlabel": axis[x], "ylabel": axis[y]}) for x, y in pairs)
    if curves is None:
        return Chart(line_plots(*plots), table)
    ideal = (rate * curves.values / 8, _decibels(rmse))
    below = [_files_plot(curves, ideal, with_headers) for with_headers in (True, False)]
    return Chart(line_plots(*plots, below=below), table, curves.points)


def _files_plot(curves: Curves, ideal: tuple[Tensor, Tensor], with_headers: bool) -> Plot:
    lines = {"ideal, from the bound": ideal}
    for name, points in curves.points.items():
        sizes, headers, rmse = torch.tensor(points).T
        lines[name] = (sizes if with_headers else sizes - headers, _decibels(rmse))
    # Far enough to show each codec's start, and not so far as to crowd ours.
    widest = 1.5 * max(curves.points[OURS][-1].file_bytes, *(each[0].file_bytes for each in curves.points.values()))
    decibels = lines[OURS][1]
    limits = {"xlim": (0, widest), "ylim": (float(decibels.min()) - 1, float(decibels.max()) + 3)}
    title = "whole files" if with_headers else "without their headers"
    return lines, {"title": title, "xlabel": "bytes", "ylabel": "PSNR (dB)"} | limits


def _decibels(rmse: Tensor) -> Tensor:
    return as_decibels((rmse / 255).square())


def _write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def _means(result: Bound) -> tuple[Tensor, Tensor, Tensor]:
    if result.terms is None or result.squared_errors is None:
        raise UserError("This figure needs every term. Pass the result of bits_per_dim(images, exact=True).")
    return torch.arange(1, result.terms.shape[1] + 1), result.terms.mean(0), result.squared_errors.mean(0)
