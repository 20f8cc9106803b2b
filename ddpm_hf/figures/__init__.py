"""The paper's plots and image panels, labelled and fit for a report."""

from ddpm_hf.figures.charts import Chart, bound, loss_weights, rate_distortion, schedule
from ddpm_hf.figures.panels import draw_panel, save_animation

__all__ = ["Chart", "bound", "draw_panel", "loss_weights", "rate_distortion", "save_animation", "schedule"]
