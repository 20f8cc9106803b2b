"""Measure bits/dim, and record it for the model's card."""

import csv
import math
import time
from pathlib import Path
from typing import Any

from ddpm_hf.config.commands import Likelihood
from ddpm_hf.data import ImageSet, ModelData
from ddpm_hf.data.remembered import Scored
from ddpm_hf.likelihood import Bound
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.session import session
from ddpm_hf.storage.record import Record
from ddpm_hf.storage.reports import LikelihoodReport
from ddpm_hf.storage.writer import OutputFile

PARTS = ("prior", "diffusion", "decoder")


def run(settings: Likelihood) -> dict[str, Any]:
    _refuse_idle(settings)
    with session(settings) as (settings, team):
        table = team.main_only(lambda: settings.csv and OutputFile(settings.csv, [".csv"], settings.overwrite))
        pipe = open_pipeline(settings.model, team)
        data = ModelData.of(pipe, settings)
        scored = team.main_first(lambda: data.scored(settings.conditional, settings.max_images))
        each = len(pipe.process) if settings.exact else settings.evaluations
        speed_up(pipe, settings, len(scored.images) * each / team.size)
        began = time.monotonic()
        bound = pipe.bits_per_dim(
            scored.images,
            derive_generator(settings.seed),
            exact=settings.exact,
            num_evaluations=settings.evaluations,
            variance=settings.variance,
            batch_size=settings.batch_size,
            team=team,
        )
        seconds, record = time.monotonic() - began, pipe.record
        report = _report(scored, bound, record.weights)
        if team.is_main:
            findings = Record(weights=record.weights, process=record.process, scores={"likelihood": report})
            pipe.keep_findings(Path(settings.model), findings)
        if table:
            with table.stage() as path:
                _write_scores(scored.images, bound, path)
        return {**report, "seconds": seconds, "notes": scored.images.notes}


def _refuse_idle(settings: Likelihood) -> None:
    if settings.exact:
        settings.refuse(["evaluations"], "with --exact")
    if not settings.conditional:
        settings.refuse(["label_column"], "without --conditional")
    if not settings.csv:
        settings.refuse(["overwrite"], "without --csv")


def _report(scored: Scored, bound: Bound, weights: str) -> LikelihoodReport:
    images = scored.images
    error = None if math.isnan(bound.standard_error) else bound.standard_error
    kind = "resized images" if images.resized else "images"
    split = f"{images.split}: {scored.caveat}" if scored.caveat else images.split
    method = [
        f"Variational bound on {len(images)} {kind} of {images.origin['name']} ({split})",
        "all terms" if bound.terms is not None else f"{bound.evaluations} sampled terms for each image",
        f"variance {bound.variance}",
        *(["given the class"] if images.class_names else []),
        *(["given the input"] if images.pairing else []),
    ]
    return {
        "bits_per_dim": bound.mean,
        "standard_error": error,
        "num_images": len(images),
        "prior": float(bound.prior.mean()),
        "diffusion": float(bound.diffusion.mean()),
        "decoder": float(bound.decoder.mean()),
        "variance": bound.variance,
        "evaluations": bound.evaluations,
        "exact": bound.terms is not None,
        "resized": images.resized,
        "weights": weights,
        "reference": images.describe(),
        "methods": {"bits_per_dim": "; ".join(method)},
        "spreads": {"bits_per_dim": error},
    }


def _write_scores(images: ImageSet, bound: Bound, path: Path) -> None:
    # A spreadsheet would run a file name such as =1+1.png as a formula.
    names = [f"./{name}" if name[0] in "=+-@\t\r" else name for name in images.names]
    columns = (getattr(bound, part).tolist() for part in ("total", *PARTS))
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(images.rows.tolist(), names, *columns, strict=True)
        csv.writer(file).writerows([("index", "image", "bits_per_dim", *PARTS), *rows])
