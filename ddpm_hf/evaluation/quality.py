"""The scores of a set of samples, each with its method."""

from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ddpm_hf import display
from ddpm_hf.config.metrics import METRICS
from ddpm_hf.config.settings import EvaluateSettings
from ddpm_hf.data import ImageSet, copies
from ddpm_hf.data.remembered import OTHER_DATA, Reference
from ddpm_hf.errors import UserError
from ddpm_hf.evaluation import inception, metrics
from ddpm_hf.evaluation.features import PREPROCESSING, Extractor
from ddpm_hf.generation import Manifest
from ddpm_hf.images import Panel, to_preview
from ddpm_hf.runtime.hardware import CPU
from ddpm_hf.runtime.precision import full_float32
from ddpm_hf.storage.reports import QualityReport

MIN_IMAGES = copies.CONTEXT + 1
SHOWN_SAMPLES = 8
SHOWN_NEIGHBOURS = 3
VERDICTS = {True: "YES", False: "no", None: "not known; see below"}
QUALITY = TypeAdapter(QualityReport)


class Quality(NamedTuple):
    """What `evaluate` returns. A notebook shows it as a table.

    Examples:
        >>> quality = evaluate("runs/mine", "my-images", num_images=64, extractor="facebook/dinov2-small")
        >>> quality.summary()
    """

    report: QualityReport
    """A dict with `kid`, `frechet_distance`, `precision`, `recall`, `memorised` and each score's method."""
    neighbours: Panel
    """It shows training images, so it is never published."""

    def summary(self) -> dict[str, str]:
        """The main findings in words, by name."""
        report: Any = self.report
        rows = {}
        for key, label in METRICS.items():
            if report.get(key) is not None:
                spread = f" ± {report['spreads'][key]:.2g}" if key in report["spreads"] else ""
                rows[label] = f"{report[key]:.4g}{spread}"
        flagged = f"{len(report['near_copies'])} of {report['num_images']} flagged"
        rows["Memorised"] = f"{VERDICTS[report['memorised']]} ({flagged})"
        return rows | {"Method": report["methods"]["kid"], "Weights": report["weights"] or "unknown"}

    def _repr_html_(self) -> str:
        # A notebook is often shared, so the training images stay out.
        return display.table([*self.summary().items(), *(("Note", note) for note in self.report["notes"])])


def require_enough(distinct: int, samples: int | None) -> None:
    if min(distinct, samples or MIN_IMAGES) < MIN_IMAGES:
        raise UserError(f"It takes at least {MIN_IMAGES} samples and {MIN_IMAGES} distinct training images to compare.")


def measure(
    samples: ImageSet,
    manifest: Manifest | None,
    against: Reference,
    extractor: Extractor,
    settings: EvaluateSettings,
    is_whole: bool,
) -> Quality:
    """`is_whole` is false for samples that someone has picked from those that were drawn."""
    train = against.data.train
    distinct = train.distinct()  # Among its own repeats, an image's copy would not stand out.
    reference = train.evenly_spaced(max(MIN_IMAGES, settings.max_reference))
    require_enough(len(reference.distinct()), len(samples))
    drawn, real = extractor.features(samples), extractor.features(reference)
    report: dict[str, Any] = {
        "weights": manifest and manifest.weights,
        "network_precision": manifest and manifest.network_precision,
        "sampling": manifest and manifest.sampling.model_dump(),
        "num_images": len(samples),
        "reference": reference.describe(),
        "preprocessing": PREPROCESSING,
        "notes": [*dict.fromkeys(train.notes + samples.notes)],
    }
    if samples.shape[0] > 3:
        report["notes"].append("Features are taken from the first three channels. Pixels are compared in all.")
    with full_float32(CPU):
        _add_feature_scores(report, drawn, real, extractor)
    if settings.inception or settings.inception_weights:
        _add_inception_scores(report, samples, reference, settings.inception_weights, extractor.device)

    firsts = reference.first_occurrences()
    pixel = copies.pixel_neighbours(samples.batches(), distinct, against.augment)
    feature = copies.feature_neighbours(drawn, real if len(firsts) == len(real) else real[firsts])
    report["near_copies"] = copies.flagged(pixel, feature)
    report["memorised"] = _verdict(
        copies.is_memorised(len(distinct), pixel, feature), against, is_whole, report["notes"]
    )
    report["near_copy_share"] = None if against.is_other else len(report["near_copies"]) / len(samples)
    report["extractors"]["near_copy_share"] = f"pixels and {extractor.name}"

    _, height, width = samples.shape
    subject = f"{len(samples)} samples ({manifest.method if manifest else 'given images'})"
    split = f"{train.split}: not the model's training data" if against.is_other else train.split
    report["methods"] = {}
    for key, name in report["extractors"].items():
        count = len(train if key == "near_copy_share" else reference)
        data = f"{count} images of {train.origin['name']} ({split})"
        report["methods"][key] = f"{subject} against {data}, at {height}x{width}; {name}"
    neighbours = _panel(samples, (distinct, pixel), (reference.select(firsts), feature))
    return Quality(QUALITY.validate_python(report), neighbours)


def _add_feature_scores(report: dict[str, Any], drawn: Tensor, real: Tensor, extractor: Extractor) -> None:
    enough = min(len(drawn), len(real)) > extractor.dimensions
    if not enough:
        report["notes"].append(
            f"There is no Fréchet distance: a covariance in {extractor.dimensions} dimensions needs more images than "
            "that on each side. Use KID, which is unbiased at any count."
        )
    kid, spread = metrics.kid(drawn, real)
    scores = {
        "frechet_distance": metrics.frechet_distance(drawn, real) if enough else None,
        "kid": kid,
        "precision": metrics.coverage(drawn, real),
        "recall": metrics.coverage(real, drawn),
    }
    report.update(scores, spreads={"kid": spread}, extractors=dict.fromkeys(scores, extractor.name))


def _add_inception_scores(
    report: dict[str, Any], samples: ImageSet, reference: ImageSet, weights: str | None, device: torch.device
) -> None:
    found = inception.inception_scores(samples, reference, weights, device)
    report["spreads"]["inception_score"] = found.pop("spread") or 0.0
    report.update(found)
    name = f"{inception.EXTRACTOR} (weights from a file)" if weights else inception.EXTRACTOR
    report["extractors"] |= dict.fromkeys(found, name)
    if found["fid"] is None:
        report["notes"].append(f"There is no FID: it needs more than {inception.DIMENSIONS} images on each side.")


def _verdict(found: bool | None, against: Reference, is_whole: bool, notes: list[str]) -> bool | None:
    if against.is_other:
        notes.append(f"{OTHER_DATA} So they can show that it copies, but not that it does not.")
        return found or None
    if found is None:
        notes.append(f"Under {copies.MIN_TO_CLEAR} training images are too few to tell that a sample is no copy.")
    return found if found or is_whole else None


def _panel(samples: ImageSet, *spaces: tuple[ImageSet, copies.Neighbours]) -> Panel:
    """The most suspect samples, each beside its nearest training images in pixels and in features."""
    closeness = torch.stack([neighbours.closeness for _, neighbours in spaces]).amin(0)
    rows, labels = [], []
    for i in closeness.argsort()[:SHOWN_SAMPLES].tolist():
        row = list(samples[[i]])
        for images, neighbours in spaces:
            row.extend(images[neighbours.indices[i, :SHOWN_NEIGHBOURS].numpy()])
        rows.append([to_preview(image) for image in row])
        labels.append(f"{i} (copy)" if closeness[i] < 1 else str(i))
    columns = [f"{space} {k + 1}" for space in ("pixel", "feature") for k in range(SHOWN_NEIGHBOURS)]
    return Panel(rows, labels, ["sample", *columns])
