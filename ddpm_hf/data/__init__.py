"""From the data that people have to batches of bytes. One loader serves every command."""

from ddpm_hf.data.examples import strict_examples
from ddpm_hf.data.given import GivenData, Tables, as_tables
from ddpm_hf.data.imageset import ImageSet
from ddpm_hf.data.loading import TrainingData, load_images, load_training_data
from ddpm_hf.data.remembered import ModelData

__all__ = [
    "GivenData",
    "ImageSet",
    "ModelData",
    "Tables",
    "TrainingData",
    "as_tables",
    "load_images",
    "load_training_data",
    "strict_examples",
]
