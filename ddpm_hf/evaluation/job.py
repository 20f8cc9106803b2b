"""From a model or images to a report, and to the model's record."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from ddpm_hf.config.settings import EvaluateSettings
from ddpm_hf.data import GivenData, ImageSet, ModelData, Tables
from ddpm_hf.data.outputs import picture_file
from ddpm_hf.data.remembered import Reference
from ddpm_hf.evaluation import inception
from ddpm_hf.evaluation.features import Extractor
from ddpm_hf.evaluation.quality import Quality, measure, require_enough
from ddpm_hf.evaluation.subjects import Images, Model, is_model
from ddpm_hf.figures import draw_panel
from ddpm_hf.generation import Manifest
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.runtime.hardware import choose_device
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.record import Record, Verdict
from ddpm_hf.storage.reports import QualityReport

type Subject = DDPMPaperPipeline | str | os.PathLike[str] | GivenData


def run_evaluation(subject: Subject, settings: EvaluateSettings, tables: Tables | None = None) -> Quality:
    settings.refuse(["label_column"], "on these scores")
    if not settings.neighbors:
        settings.refuse(["overwrite"], "without --neighbors")
    if settings.inception or settings.inception_weights:
        inception.require_inception(settings.inception_weights)
    device = None
    if isinstance(subject, DDPMPaperPipeline):
        device = subject._execution_device if settings.device == "auto" else choose_device(settings.device)
    elif isinstance(subject, str | os.PathLike):
        subject = os.path.expanduser(subject)  # noqa: PTH111 (a Hub id is no path)
    with ExitStack() as stack:
        settings, team = stack.enter_context(session(settings, device))
        if not is_model(subject):
            return team.on_main(lambda: _of_images(subject, settings, tables, team))
        # Windows cannot delete the samples while they are mapped.
        scratch = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        return _of_model(subject, settings, tables, team, scratch)


class Comparison:
    """All that can be refused before a sample is drawn. It belongs to the main process."""

    def __init__(self, data: ModelData, settings: EvaluateSettings, team: Team) -> None:
        self.settings = settings
        suffixes = (".png", ".pdf", ".svg")
        self.output = settings.neighbors and picture_file(settings.neighbors, suffixes, settings.overwrite, data.places)
        self.reference: Reference = data.reference()
        require_enough(len(self.reference.data.train.distinct()), settings.num_images)
        self.extractor = Extractor(settings.extractor, team.device)

    def make(self, samples: ImageSet, manifest: Manifest | None, is_whole: bool = True) -> Quality:
        quality = measure(samples, manifest, self.reference, self.extractor, self.settings, is_whole)
        if self.output:
            with self.output.stage() as path:
                draw_panel(quality.neighbours).savefig(path, dpi=100)
        return quality


def _of_model(subject: Any, settings: EvaluateSettings, tables: Tables | None, team: Team, scratch: Path) -> Quality:
    model = Model(subject, settings, team)
    comparison = team.main_only(lambda: Comparison(ModelData.of(model.pipe, settings, tables), settings, team))
    samples = model.draw(scratch)
    quality = team.using(comparison, lambda comparison: comparison.make(cast(ImageSet, samples), model.manifest))
    findings = _findings(quality.report, model.manifest, is_whole=True)
    if isinstance(subject, DDPMPaperPipeline):
        subject.record.add(findings)
    elif team.is_main:
        DDPMPaperPipeline.keep_findings(Path(subject), findings)
    _note_earlier_verdict(quality.report, model.pipe.record)
    return quality


def _of_images(subject: Any, settings: EvaluateSettings, tables: Tables | None, team: Team) -> Quality:
    images = Images.open(subject, settings)
    record, manifest = images.record(), images.manifest
    run = next((source.data for source in (record, manifest) if source and source.data), None)
    data = ModelData(run, images.shape(settings), settings, tables)
    comparison = Comparison(data, settings, team)
    samples = images.load(comparison.reference.data.train, settings.num_images)
    samples.notes.extend(images.notes)
    quality = comparison.make(samples, manifest, images.is_whole)
    if manifest and manifest.model:
        DDPMPaperPipeline.keep_findings(Path(manifest.model), _findings(quality.report, manifest, images.is_whole))
    _note_earlier_verdict(quality.report, record)
    return quality


def _findings(report: QualityReport, manifest: Manifest, is_whole: bool) -> Record:
    """A chosen part of the samples can show that the model copies, but nothing else about it."""
    findings = Record(weights=manifest.weights, process=manifest.process)
    if is_whole:
        findings.scores["quality"] = report
    if report["memorised"] is not None:
        findings.verdict = Verdict(
            memorised=report["memorised"],
            flagged=len(report["near_copies"]),
            samples=report["num_images"],
            method=report["methods"]["near_copy_share"],
            full=True,
            provisional=report["near_copy_share"] is None,
        )
    return findings


def _note_earlier_verdict(report: QualityReport, record: Record | None) -> None:
    if record and record.verdict and record.memorised and not record.verdict.provisional and not report["memorised"]:
        report["notes"].append(f"An earlier check found copies, and that verdict stands: {record.verdict.method}.")
