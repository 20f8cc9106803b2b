"""Copies of the weights that compressed files need. Training replaces a run's model and deletes old checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_hexdigest

from ddpm_hf.codec.header import Model
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.pipeline.checkpoint import run_folder
from ddpm_hf.pipeline.saving import PortablePipeline
from ddpm_hf.runtime.messages import without_loading_bar
from ddpm_hf.storage.names import CODEC_MODELS, MODEL_INDEX, RUN_SETTINGS

logger = get_logger(__name__)
_loaded_archives: WeakKeyDictionary[PortablePipeline, dict[Path, tuple[PortablePipeline, Model]]] = WeakKeyDictionary()


def archive_model(pipe: PortablePipeline, model: Model) -> None:
    """Save `pipe` in the archive of its run, if it is from one."""
    if (archive := _find_archive(pipe)) is None:
        return
    directory = archive / xxh3_64_hexdigest(model.fingerprint.encode())
    if not (directory / MODEL_INDEX).is_file():
        try:
            pipe.save_pretrained(directory)
        except OSError as error:
            logger.warning("Keep a copy of this model, as the files need its weights. %s", error)
        else:
            logger.info("The files need these weights, so they are kept in %s.", directory)


def iterate_archived_models[P: PortablePipeline](pipe: P) -> Iterator[tuple[P, Model]]:
    """Yield each pipeline in the archive of `pipe`'s run, set up as `pipe` is."""
    archive = _find_archive(pipe)
    loaded = _loaded_archives.setdefault(pipe, {})
    for index_path in sorted(archive.glob(f"*/{MODEL_INDEX}")) if archive else ():
        if index_path not in loaded:
            with without_loading_bar():
                archived = type(pipe).from_pretrained(index_path.parent).to(pipe.device)
            archived.engine = pipe.engine
            archived.set_progress_bar_config(**getattr(pipe, "_progress_bar_config", {}))
            loaded[index_path] = archived, Model.of(archived.unet, archived.process, archived.image_shape)
        yield loaded[index_path]


def _find_archive(pipe: PortablePipeline) -> Path | None:
    run = pipe.folder and run_folder(pipe.folder)
    return run / CODEC_MODELS if run and (run / RUN_SETTINGS).is_file() else None
