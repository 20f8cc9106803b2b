"""`ddpm_hf.evaluate`."""

import os

from ddpm_hf.config import choices
from ddpm_hf.config.documenting import with_help_of
from ddpm_hf.config.locations import Place
from ddpm_hf.config.settings import EvaluateSettings
from ddpm_hf.config.spelling import naming_arguments
from ddpm_hf.data import GivenData, as_tables
from ddpm_hf.evaluation.job import Subject, run_evaluation
from ddpm_hf.evaluation.quality import Quality
from ddpm_hf.pipeline import DDPMPaperPipeline


@naming_arguments
@with_help_of(EvaluateSettings)
def evaluate(
    subject: Subject,
    dataset: Place | GivenData | None = None,
    *,
    # The comparison
    num_images: int | None = None,
    max_reference: int | None = None,
    extractor: Place | None = None,
    inception: bool | None = None,
    inception_weights: Place | None = None,
    neighbors: Place | None = None,
    overwrite: bool | None = None,
    # The samples
    sampler: choices.SamplerName | None = None,
    steps: int | None = None,
    grid: str | None = None,
    eta: float | None = None,
    class_label: str | int | None = None,
    guidance_scale: float | None = None,
    autoguidance_scale: float | None = None,
    guide: Place | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    # The data
    resolution: int | str | tuple[int, int] | None = None,
    channels: int | None = None,
    dataset_config: str | None = None,
    dataset_revision: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    crop: choices.Crop | None = None,
    window: str | tuple[float, float] | None = None,
    bit_depth: int | None = None,
    background: choices.Background | None = None,
    skip_unreadable: bool | None = None,
    data_rules: int | None = None,
    # The machine
    device: str | None = None,
    threads: int | None = None,
    precision: choices.Precision | None = None,
    compile: choices.CompileChoice | None = None,
) -> Quality:
    """Compare a model's samples, or given images, with training images.

    Args:
        subject: a pipeline, a saved one's folder or Hub id, or images in any form that `dataset` takes. The report is
            entered in a pipeline's record, and is recorded beside a model in a folder. A pipeline keeps its own device
            and precision unless they are given.
        dataset: in any form that `train` takes. By default the data that the model was trained on.

    Returns:
        The report, and a panel of the most suspect samples beside their nearest training images.

    Examples:
        >>> report, neighbours = evaluate("runs/mine", "my-images", num_images=64, extractor="facebook/dinov2-small")
        >>> report["kid"], report["memorised"]
    """
    settings = {name: value for name, value in locals().items() if name in EvaluateSettings.model_fields}
    given = None if isinstance(dataset, str | os.PathLike) else settings.pop("dataset")
    requested = EvaluateSettings.of(settings)
    if not isinstance(subject, DDPMPaperPipeline | str | os.PathLike):
        subject = as_tables(subject)
    return run_evaluation(subject, requested, None if given is None else as_tables(given))
