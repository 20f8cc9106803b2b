"""The diffusers pipeline."""

from ddpm_hf.pipeline.paper import DDPMPaperPipeline

__all__ = ["DDPMPaperPipeline"]
