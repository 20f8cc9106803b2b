"""One commit with the pipeline, its card and the card's figures, and nothing else."""

import copy
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from diffusers import DiffusionPipeline, ModelMixin
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.utils import httpx

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.errors import UserError, flag, one_line
from ddpm_hf.hub.card import describes_weights, says_more, shown_figures, write_card
from ddpm_hf.hub.model import Model, TrainingSource
from ddpm_hf.hub.repository import Repo, Target, open_repo
from ddpm_hf.hub.samples import CardSamples, checked_samples
from ddpm_hf.runtime.retrying import patiently
from ddpm_hf.storage.names import GUIDE_FILES, MODEL_INDEX
from ddpm_hf.storage.record import Record
from ddpm_hf.storage.stock import MEMORISED_KEY
from ddpm_hf.storage.writer import staged_names

logger = get_logger(__name__)
PIPELINE_PY = "from ddpm_hf import DDPMPaperPipeline  # noqa: F401\n"
# Early pipelines, such as the paper's, kept their parts at the top of the repository.
FLAT_WEIGHTS = {"diffusion_pytorch_model.bin", "diffusion_pytorch_model.safetensors"}
FLAT_CONFIGS = {"config.json", "scheduler_config.json"}


def publish(
    pipe: Model,
    portable: Model,
    target: Target,
    dataset: TrainingSource,
    allow_memorised: bool,
    allow_unchecked: bool,
    variant: str | None,
    message: str | None,
) -> str:
    """Upload `portable`, the saved form of `pipe`, from a fresh folder: nothing beside a saved pipeline can go too."""
    record = pipe.record
    samples = checked_samples(pipe, record, dataset)
    if target.private is False:  # Before a public repository is made.
        _check_fit_for_public(record, samples, allow_memorised, allow_unchecked)
    repo = open_repo(target)
    if not repo.private:
        _check_fit_for_public(record, samples, allow_memorised, allow_unchecked)
    previous = _read_card(repo, target.revision)
    same_weights = describes_weights(previous, record)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_pipeline(portable, record, folder, variant, same_weights)
        if says_more(previous, record):  # As when the model came from the Hub, without its record.
            logger.info("The card already says more of these weights than is known here, so it stays as it is.")
        else:
            write_card(portable, record, folder, repo.id, previous, samples)
        files = {name: folder / name for name in staged_names(folder)}
        url = _commit(repo, target, files, _stale(repo, files, previous, same_weights), message)
    logger.info("Published %s, which is %s: %s", repo.id, "private" if repo.private else "public", url)
    if record.memorised:
        logger.warning("The model reproduces its training images, which anyone who has its weights can draw.")
    elif not record.is_cleared:
        logger.warning("The model was not checked for copies of its training images.")
    return url


def published_record(unet: ModelMixin, process: str) -> Record | None:
    """The finding that the network was published with, if it had memorised."""
    entry = unet.config.get(MEMORISED_KEY)
    return Record(**entry, process=process) if entry else None


def _check_fit_for_public(record: Record, samples: CardSamples, allow_memorised: bool, allow_unchecked: bool) -> None:
    verdict = record.verdict
    if record.is_cleared or allow_memorised or (allow_unchecked and not record.memorised):
        return
    if verdict is None or not verdict.memorised:
        raise UserError(
            f"This model could not be checked for copies of its training images, because {samples.why_none}. "
            "Nothing was uploaded.\nGive its training images as --dataset, use a private repository, "
            "or add --allow-unchecked."
        )
    again = " If that no longer holds, `ddpm-hf evaluate` will show it." if verdict.provisional else ""
    raise UserError(
        f"This model has memorised its training images ({verdict.flagged} of {verdict.samples} samples were "
        f"near-copies), so anyone with its weights can draw them. Nothing was uploaded.{again}\n"
        "Use a private repository, train on more images or for fewer steps, or add --allow-memorised."
    )


@patiently
def _read_card(repo: Repo, revision: str | None) -> str:
    if "README.md" not in repo.files:
        return ""
    return Path(repo.api.hf_hub_download(repo.id, "README.md", revision=revision)).read_text("utf-8-sig")


def _write_pipeline(pipe: Model, record: Record, folder: Path, variant: str | None, is_there: bool) -> None:
    """`is_there` says that the repository already has these weights."""
    unet = copy.copy(pipe.unet)
    if record.memorised or MEMORISED_KEY in unet.config:
        entry = record.model_dump(include={"weights", "verdict"}) if record.memorised else None
        unet.register_to_config(**{MEMORISED_KEY: entry})
    pipe.unet = unet
    DiffusionPipeline.save_pretrained(pipe, str(folder))
    pipe.write_guide(folder)
    if variant:
        if is_there:  # The weights that are there may be more precise than these.
            for weights in folder.glob("unet/*.safetensors*"):
                weights.unlink()
        (copy.deepcopy(unet).half() if variant == "fp16" else unet).save_pretrained(folder / "unet", variant=variant)
    (folder / "pipeline.py").write_text(PIPELINE_PY, "utf-8")


def _stale(repo: Repo, files: Iterable[str], previous: str, same_weights: bool) -> set[str]:
    """Earlier weights would be served as variants of these, and an earlier grid may hold near-copies."""
    left = repo.files.difference(files)
    stale = set() if same_weights else {name for name in left if name.startswith("unet/diffusion_")}
    if not same_weights:
        stale |= left.intersection(GUIDE_FILES)
    if MODEL_INDEX in repo.files and left & FLAT_WEIGHTS:
        stale |= left & (FLAT_WEIGHTS | FLAT_CONFIGS)
    if "README.md" in files:
        stale |= left & shown_figures(previous)
    return stale


@patiently
def _commit(repo: Repo, target: Target, files: dict[str, Path], stale: set[str], message: str | None) -> str:
    additions = [CommitOperationAdd(name, path) for name, path in sorted(files.items())]
    deletions = [CommitOperationDelete(name) for name in sorted(stale)]
    return repo.api.create_commit(
        repo.id,
        [*additions, *deletions],
        commit_message=message or "Upload DDPM",
        revision=target.revision,
        create_pr=target.create_pr,
    ).commit_url


@contextmanager
def retry_advice(model: str | Path, repo_id: str, **flags: Any) -> Iterator[None]:
    """Add to a failed upload's error the command, with these flags, that tries it again."""
    try:
        yield
    except (OSError, RuntimeError, httpx.HTTPError) as error:
        typed = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in flags.items() if value]
        command = shlex.join(["ddpm-hf", "push", str(model), repo_id, *typed])
        cause = one_line(error)
        raise OSError(f"The upload failed, and nothing was lost: {cause}\nTry it again with: {command}") from None
