"""Which folders a run may start in, and which settings a resumed run may change."""

from ddpm_hf.config.locations import hub_id
from ddpm_hf.config.settings import DATA_RULES, SourceSettings, TrainSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import ImageSet, Tables, load_training_data
from ddpm_hf.errors import UserError, flag, listing, one_line
from ddpm_hf.storage.checkpoints import RunState, list_checkpoints
from ddpm_hf.storage.names import BEST, BEST_FILES, LOG, LOSS_PLOT, MODEL_FILES, MODEL_INDEX, RUN_FILES
from ddpm_hf.storage.stock import WINDOW_KEY
from ddpm_hf.storage.writer import Writer
from ddpm_hf.training.custom import Custom

logger = get_logger(__name__)
# None of these changes what is learned. The data's own settings are judged by the images that they give.
FREE = {
    *SourceSettings.model_fields,
    *("output_dir", "max_steps", "patience", "device", "threads", "precision", "compile"),
    *("gradient_accumulation_steps", "gradient_checkpointing"),
    *("checkpoint_every", "keep_checkpoints", "log_every", "eval_every", "report_to"),
}


def check_folder(writer: Writer, resume: bool) -> None:
    output = writer.folder
    if checkpoints := list_checkpoints(output):
        if not resume:
            raise UserError(
                f"{output} already holds a run. Add --resume to continue it, or choose another --output-dir."
            )
        writer.adopt(path.relative_to(output).as_posix() for path in checkpoints)  # They may be copies.
    elif (output / MODEL_INDEX).exists():
        raise UserError(
            f"{output} already holds a model, and no checkpoint. Choose another --output-dir, "
            f"with --init-from {output} to train that model further."
        )
    elif writer.ledger.owns(f"{BEST}/{MODEL_INDEX}"):
        if not resume:
            raise UserError(
                f"{output / BEST} holds the best weights of a run that left no checkpoint. Choose another "
                "--output-dir, or add --resume to start again and keep them until they are beaten."
            )
    else:
        _forget_deleted_run(writer)
    writer.check(path.relative_to(output).as_posix() for pattern in RUN_FILES for path in output.glob(pattern))


def _forget_deleted_run(writer: Writer) -> None:
    """`rm -r run/*` leaves the ledger. With no checkpoint, a run has written only previews and its log."""
    log = writer.folder / LOG
    lines = log.read_text("utf-8", errors="replace").splitlines()[:1] if log.is_file() else []
    is_our_log = all('"images_per_second"' in line or '"sample_mean"' in line for line in lines)
    writer.ledger.forget([*MODEL_FILES, *BEST_FILES, LOSS_PLOT, *([] if is_our_log else [LOG])])


def resumed_settings(settings: TrainSettings, state: RunState, custom: Custom) -> TrainSettings:
    """The run's saved settings, with the changes that do it no harm."""
    if custom.describe() != state.custom:
        raise UserError(
            f"The run had {_named(state.custom)}, and this call has {_named(custom.describe())}.\n"
            "Resume it with ddpm_hf.train and the same ones, or start a new run in another folder."
        )
    saved = state.settings | {"precision": state.asked_precision}
    given = settings.given()
    if given.get("compile") == "auto":  # What it came to at the start holds for the whole run.
        del given["compile"]
    if "max_steps" in given:  # The user asks for all of them.
        given.setdefault("patience", 0)
    changed = [
        f"{flag(name)}: {saved[name]} before, and {value} now"
        for name, value in given.items()
        if name in saved and name not in FREE and value != saved[name]
    ]
    if changed:
        raise UserError(
            f"Resuming with other settings would spoil the run: {'; '.join(changed)}.\n"
            f"Change them back, or start a new run from this one with --init-from {settings.output_dir}."
        )
    return TrainSettings.model_validate(saved | given | {"device": settings.device})


def as_first_read(settings: TrainSettings, state: RunState | None) -> TrainSettings:
    """With the window and the revision that the run began with, which held-out data or the Hub may since have left."""
    if state is None:
        return settings
    found = {}
    if not (settings.window or settings.bit_depth):
        found["window"] = state.unet.get(WINDOW_KEY)
    if hub_id(settings.dataset) and settings.dataset == state.settings["dataset"] and state.dataset_revision:
        found["dataset_revision"] = state.dataset_revision
    return settings.model_copy(update=found)


def report_misread_data(settings: TrainSettings, tables: Tables | None, images: ImageSet) -> None:
    """Warn if the current rules read the data of a run with older `data_rules` differently."""
    current_settings = settings.model_copy(update={"data_rules": DATA_RULES})
    try:
        current = load_training_data(current_settings, tables, labelled=settings.conditional).train
    except UserError as error:
        difference = f"The current rules reject it: {one_line(error)}"
    else:
        if _fingerprint_data(current) == _fingerprint_data(images):
            return
        difference = f"It has {_summarize_data(images)}. The current rules give {_summarize_data(current)}."
    logger.warning(
        "This run continues with its data as an earlier release misread it. %s "
        "For the corrected data, start a new run with --init-from %s.",
        difference,
        settings.output_dir,
    )


def _fingerprint_data(images: ImageSet) -> tuple[object, ...]:
    return images.content_digest, sorted(images.class_names), images.inputs and images.inputs.content_digest


def _summarize_data(images: ImageSet) -> str:
    classes = f" in the classes {listing(images.class_names, 5)}" if images.class_names else ""
    mean = images.evenly_spaced(64)[:].float().mean()
    return f"{len(images)} training images{classes}, with a mean level of {mean:.0f}"


def check_data(state: RunState, images: ImageSet, settings: TrainSettings) -> None:
    if state.data != images.as_formerly_read().digest:
        raise UserError(
            "The dataset's images or labels, or the flags that read them, are not the run's, so it cannot resume.\n"
            f"Restore them, or start a new run from this one with --init-from {settings.output_dir}."
        )


def _named(custom: dict[str, str]) -> str:
    return " and ".join(f"the {part} {name}" for part, name in custom.items()) or "no network or loss of your own"
