"""The model card. It states only what the record of these very weights holds."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from jinja2 import Environment, StrictUndefined

from ddpm_hf.config.metrics import METRICS
from ddpm_hf.errors import UserError
from ddpm_hf.figures.plots import loss_plot
from ddpm_hf.hub.model import Model, TrainingSource
from ddpm_hf.hub.samples import CardSamples, checked_samples
from ddpm_hf.images import image_grid
from ddpm_hf.storage.record import Record

FIGURES = SAMPLES, LOSS = "samples.png", "loss.png"
BLOCK = re.compile(r"<!-- ddpm_hf:start .*?<!-- ddpm_hf:end -->", re.DOTALL)
TAGS = ["ddpm", "ddpm_hf"]
PROVENANCE_KEYS = ("datasets", "base_model", "base_model_relation")


def describes_weights(card: str, record: Record) -> bool:
    return f"<!-- ddpm_hf:start weights={record.weights} " in card


def says_more(card: str, record: Record) -> bool:
    """Whether `card` is of this model, and states kinds of fact that `record` lacks."""
    found = re.search(rf"<!-- ddpm_hf:start weights={record.weights} facts=(\S*) (?:process=(\S+) )?", card)
    if not found or found[2] not in (None, record.process):
        return False
    stated = set(filter(None, found[1].split(",")))
    hides_copies = record.memorised and "memorised" not in stated
    return not stated <= set(record.facts) and not hides_copies


def shown_figures(card: str) -> set[str]:
    """Those that the generated block of `card` shows, and so are ours."""
    block = BLOCK.search(card)
    return {name for name in FIGURES if block and f"({name})" in block[0]}


def as_text(value: Any) -> str:
    """`value` on one line, with nothing left in it that Markdown or HTML would act on."""
    return re.sub(
        r"[\\`*\[\]<>|&#$~!@{}]|(?<!\w)_|_(?!\w)|:(?=/)|(?<=www)\.",
        lambda m: f"&#{ord(m[0])};",
        " ".join(str(value).split()),
    )


def write_card(
    pipe: Model,
    record: Record,
    folder: Path,
    repo_id: str,
    previous: str = "",
    samples: CardSamples | None = None,
    *,
    dataset: TrainingSource = None,
) -> None:
    """Write README.md and its figures to `folder`. Of a `previous` card, all but the generated block is kept.

    Without `samples`, they are drawn here, and compared with the run's training images or with `dataset`.
    """
    samples = samples or checked_samples(pipe, record, dataset)
    card = _parse(previous, repo_id)
    process = pipe.process
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "README.md").is_file():  # An earlier card's grid may hold near-copies.
        for name in shown_figures((folder / "README.md").read_text("utf-8")):
            (folder / name).unlink(missing_ok=True)
    if samples.images:
        image_grid(samples.images, 8).save(folder / SAMPLES)
    if record.training and record.training["log"]:
        loss_plot(record.training["log"]).savefig(folder / LOSS, dpi=100)
    template = Environment(
        undefined=StrictUndefined, finalize=as_text, trim_blocks=True, lstrip_blocks=True
    ).from_string(Path(__file__).with_name("card.md.jinja").read_text("utf-8"))
    # Loss-free for a Hub id, and inert inside a code block.
    name = re.sub(r"[^\w./-]", "-", repo_id)
    block = template.render(
        pipe=pipe,
        record=record,
        samples=samples,
        metrics=METRICS,
        pair_scores=_pair_scores(record),
        steps=len(process),
        stock=not pipe.classes.names and process.prediction_type != "mean" and process.variance_type != "learned_log",
    ).replace("@REPO@", name)
    task = "image-to-image" if pipe.pairing else "unconditional-image-generation"
    text, replaced = BLOCK.subn(lambda _: block, card.text, count=1)
    if not replaced:
        text = f"{text.rstrip() or '# ' + as_text(repo_id)}\n\n{block}\n"
    card.text = text
    metadata = card.data.to_dict()
    if not describes_weights(previous, record) and BLOCK.search(previous):  # These keys describe the replaced weights.
        metadata = {key: value for key, value in metadata.items() if key not in PROVENANCE_KEYS}
    card.data = _metadata(metadata, record, name, task)
    card.save(folder / "README.md")


def _pair_scores(record: Record) -> dict[str, float]:
    """Those that the run logged for the very step of these weights."""
    training = record.training
    entries = [entry for entry in training["log"] if entry["step"] == training["steps"]] if training else []
    return {key: entry[key] for entry in entries for key in ("held_out_psnr", "held_out_ssim") if key in entry}


def _parse(card: str, repo_id: str) -> ModelCard:
    try:
        return ModelCard(card or "---\ntags: []\n---\n", ignore_metadata_errors=True)
    except yaml.YAMLError, ValueError, TypeError:
        raise UserError(f"The metadata at the top of {repo_id}'s README.md cannot be read. Mend it there.") from None


def _metadata(kept: dict[str, Any], record: Record, name: str, task: str) -> ModelCardData:
    reports: Iterable[Any] = record.scores.values()  # The metrics are looked up by name.
    results = [
        EvalResult(
            task_type=task,
            dataset_type=report["reference"]["hub_id"] or "local",
            dataset_name=report["reference"]["name"],
            dataset_split=report["reference"]["split"],
            metric_type=key,
            metric_name=f"{label} ({report['variance'] if key == 'bits_per_dim' else report['extractors'][key]})",
            metric_value=round(report[key], 4),
        )
        for report in reports
        for key, label in METRICS.items()
        if report.get(key) is not None
    ]
    kept.pop("model-index", None)
    tags = kept.get("tags") or []
    ours: dict[str, Any] = {"library_name": "diffusers", "pipeline_tag": task}
    ours |= {"tags": list(dict.fromkeys([*([tags] if isinstance(tags, str) else tags), *TAGS]))}
    if record.training and record.training["data"]["hub_id"]:
        kept["datasets"] = [record.training["data"]["hub_id"]]
    if record.training and record.training["base_model"]:
        kept["base_model"] = record.training["base_model"]
    if results:
        ours |= {"model_name": kept.get("model_name") or name, "eval_results": results}
    return ModelCardData(**kept | ours)
