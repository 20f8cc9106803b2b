"""Draw one of the paper's figures."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ddpm_hf import figures
from ddpm_hf.config.commands import Figure
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import ModelData
from ddpm_hf.data.outputs import picture_file
from ddpm_hf.data.remembered import SCALING
from ddpm_hf.errors import UserError
from ddpm_hf.figures.charts import CODECS_SUFFIX
from ddpm_hf.images import Panel
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team
from ddpm_hf.scheduler import DDPMPaperScheduler

logger = get_logger(__name__)
DEFAULT_STEPS = 100
DEFAULT_SCORED = 4
DEFAULT_ROWS = 3
ANIMATION_FRAMES, STRIP_FRAMES = 41, 11
_DATASET = set(SourceSettings.model_fields) - {*SCALING, "label_column"}
_PICTURE = {"image", "seed", *SCALING, *_DATASET}
_CHAIN = {"num_images", "steps", "class_label", "seed", "precision"}
_SCORED = _PICTURE | {"num_images", "variance", "class_label"}
# The flags that only some figures have a use for.
USES = {
    "schedule": set(),
    "loss-weights": set(),
    "bound": _SCORED,
    "rate-distortion": _SCORED,
    "transmission": (_PICTURE - {"seed"}) | {"num_images", "class_label", "precision"},
    "forward": _PICTURE | {"times"},
    "progressive": _CHAIN,
    "shared-latent": _CHAIN | _PICTURE | {"times"},
    "interpolate": _CHAIN | _PICTURE | {"other_image", "times"},
}
OF_SCHEDULE = {"schedule": figures.schedule, "loss-weights": figures.loss_weights}
OF_BOUND = ("bound", "rate-distortion")
BESIDE = {
    "schedule": [".csv"],
    "loss-weights": [".csv"],
    "bound": [".csv"],
    "rate-distortion": [".csv", CODECS_SUFFIX],
    "progressive": [".gif"],
}


def run(settings: Figure) -> dict[str, Tensor] | None:
    """Returns a plot's numbers, and None for a panel of images."""
    _refuse_idle(settings)
    with session(settings) as (settings, team):
        return team.on_main(lambda: _draw(settings, team))


def _refuse_idle(settings: Figure) -> None:
    idle = {"label_column"}.union(*USES.values()) - USES[settings.name]
    settings.refuse(sorted(idle), f"on the {settings.name} figure")
    if settings.image:
        scored = ["num_images"] if settings.name in (*OF_BOUND, "transmission") else []
        settings.refuse([*sorted(_DATASET), *scored], "with --image")
    if settings.name == "interpolate" and bool(settings.image) != bool(settings.other_image):
        raise UserError("The interpolate figure takes two images. Give --image and --other-image.")
    if settings.model is None and settings.name not in OF_SCHEDULE:
        raise UserError(f"The {settings.name} figure needs a model. Add --model.")


def _draw(settings: Figure, team: Team) -> dict[str, Tensor] | None:
    name, target = settings.name, settings.output or Path(f"{settings.name}.png")
    pipe = open_pipeline(settings.model, team) if settings.model else None
    places = ModelData.of(pipe, settings).places if pipe else []
    output = picture_file(target, [".png", ".pdf", ".svg"], settings.overwrite, places, BESIDE.get(name, ()))
    chart = panel = None
    if pipe is None or name in OF_SCHEDULE:
        chart = OF_SCHEDULE[name]((pipe or DDPMPaperScheduler()).process)
    elif name in OF_BOUND:
        chart = _chart_bound(pipe, settings)
    else:
        panel = _panel(pipe, settings)
    with output.stage() as path:
        if chart:
            chart.save(path)
        elif panel:
            _save_panel(panel, path, animated=name == "progressive")
    logger.info("Wrote %s.", target)
    return chart.table if chart else None


def _images(pipe: DDPMPaperPipeline, settings: Figure, count: int) -> list[Tensor]:
    data = ModelData.of(pipe, settings)
    if paths := [path for path in (settings.image, settings.other_image) if path]:
        return [data.read_picture(path) for path in paths]
    found = data.scored(limit=count).images
    for line in [f"Using the first {len(found)} image(s) of {found.origin['name']} ({found.split}).", *found.notes]:
        logger.info("%s", line)
    if settings.name == "interpolate" and len(found) < count:
        raise UserError(
            "The interpolate figure takes two images, and the data has one. Give --image and --other-image."
        )
    return list(found[:])


def _chart_bound(pipe: DDPMPaperPipeline, settings: Figure) -> figures.Chart:
    images = _images(pipe, settings, settings.num_images or DEFAULT_SCORED)
    speed_up(pipe, settings.model_copy(update={"precision": "fp32"}))
    bound = pipe.bits_per_dim(
        images,
        derive_generator(settings.seed),
        exact=True,
        variance=settings.variance,
        class_labels=settings.class_label,
    )
    if settings.name == "bound":
        return figures.bound(bound)
    return figures.rate_distortion(bound, pipe.codec_curves(images, class_labels=settings.class_label))


def _panel(pipe: DDPMPaperPipeline, settings: Figure) -> Panel:
    generator = derive_generator(settings.seed)
    if settings.name == "forward":
        return pipe.forward_process(_images(pipe, settings, 1)[0], settings.times, generator)
    speed_up(pipe, settings)
    if settings.name == "transmission":
        images = _images(pipe, settings, settings.num_images or DEFAULT_ROWS)
        return pipe.transmission(images, class_labels=settings.class_label)
    steps = settings.steps or min(DEFAULT_STEPS, len(pipe.process))
    chain: dict[str, Any] = {"num_inference_steps": steps, "class_labels": settings.class_label, "generator": generator}
    if settings.name == "progressive":
        return pipe.progressive(settings.num_images or DEFAULT_ROWS, ANIMATION_FRAMES, **chain)
    chain |= {"times": settings.times} | ({"num_images": settings.num_images} if settings.num_images else {})
    if settings.name == "interpolate":
        first, second = _images(pipe, settings, 2)
        return pipe.interpolate(first, second, **chain)
    return pipe.shared_latent(_images(pipe, settings, 1)[0], **chain)


def _save_panel(panel: Panel, path: Path, animated: bool) -> None:
    if animated:
        figures.save_animation(panel, path.with_suffix(".gif"))
    figures.draw_panel(panel.columns(STRIP_FRAMES) if animated else panel).savefig(path, dpi=100)
