"""A saved pipeline in a job: on its device, and on the fast path."""

from ddpm_hf import fast
from ddpm_hf.config.choices import Precision
from ddpm_hf.config.settings import DeviceSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.pipeline.paper import DDPMPaperPipeline
from ddpm_hf.runtime.messages import without_loading_bar
from ddpm_hf.runtime.team import Team

logger = get_logger(__name__)


def open_pipeline(model: str, team: Team) -> DDPMPaperPipeline:
    with without_loading_bar():
        pipe = DDPMPaperPipeline.from_pretrained(model).to(team.device)
    pipe.set_progress_bar_config(disable=None if team.is_main else True, leave=False)
    fast.Engine(team.device).lay_out(pipe.unet)
    return pipe


def speed_up(pipe: DDPMPaperPipeline, settings: DeviceSettings, evaluations: float = 0) -> None:
    """Take the fast path for a job of this size. A job with no --precision runs in float32."""
    precision: Precision = getattr(settings, "precision", "fp32")
    choice = getattr(settings, "compile", "never")
    _, height, width = pipe.image_shape
    activation_count = evaluations * height * width * fast.count_features_per_pixel(pipe.unet)
    compiled = fast.should_compile(choice, pipe.device, activation_count)
    logger.info("Running on %s.", pipe.enable_fast_inference(precision, compiled))
