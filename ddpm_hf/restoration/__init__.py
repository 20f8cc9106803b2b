"""A model at work on the user's own pictures, of any size. Each method has a file."""

from ddpm_hf.restoration.measurement import Measured, Measurement
from ddpm_hf.restoration.results import AnomalyOutput, RestorationOutput

__all__ = ["AnomalyOutput", "Measured", "Measurement", "RestorationOutput"]
