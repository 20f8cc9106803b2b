"""The settings of each job but training, which are also its command's flags.

The types give the parsing and the docstrings give the help.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_settings import CliPositionalArg

from ddpm_hf.config.choices import (
    BOUND_EVALUATIONS,
    FITTED_STEPS,
    MAX_FACTOR,
    MAX_SAMPLES,
    REPAINT_JUMP,
    BoundVariance,
    Kernel,
    PresetName,
    SampleFormat,
)
from ddpm_hf.config.locations import LocalPath, Location
from ddpm_hf.config.settings import (
    BitDepth,
    CompileSettings,
    DataSettings,
    DeviceSettings,
    EvaluateSettings,
    Resolution,
    RuntimeSettings,
    SampleSettings,
    Settings,
    SourceSettings,
    WindowText,
    WithOverwrite,
)

SampleCount = Annotated[int, Field(ge=0, le=MAX_SAMPLES)]
FIGURES = {
    "schedule": "β, ᾱ and σ² against t",
    "loss-weights": "the weights of the bound against those of L_simple",
    "bound": "each term of the bound",
    "rate-distortion": "the progressive code's curve, beside real codecs",
    "transmission": "pictures as their bytes arrive",
    "forward": "a picture as noise is added",
    "progressive": "x_t and the estimate of x_0 along the reverse chain",
    "shared-latent": "several decodings of one x_t",
    "interpolate": "mixtures of two pictures",
}


class WithModel(Settings):
    model: CliPositionalArg[Location]
    """A saved pipeline's folder, a checkpoint's file, or a Hub id such as google/ddpm-cifar10-32."""


class WithJson(Settings):
    as_json: Annotated[bool, Field(alias="json")] = False
    """Print one JSON object in the place of the table."""


class Sample(CompileSettings, RuntimeSettings, SampleSettings, WithModel):
    """Draw images. Run it again to carry on after an interruption."""

    num_images: PositiveInt = 16
    """How many to draw."""
    output_dir: LocalPath = Path("samples")
    """Where the images and their grid go."""
    resolution: Resolution | None = None
    """A side, or HEIGHTxWIDTH, that is larger than the model's. It suits a model that was trained on patches."""
    format: SampleFormat | None = None
    """A PNG or a TIFF for each image, or one samples.npz. Without it: png for grey, RGB or RGBA, and otherwise tiff."""
    overwrite: bool = False
    """Delete the samples that an earlier command drew in the folder. No other file is touched."""


class OnFiles(WithOverwrite, RuntimeSettings, WithModel):
    output: LocalPath | None = None
    """A file for a file, or a folder for a folder. Without it: a name like the command's, such as denoised.png."""
    skip_unreadable: bool = False
    """In a folder, go on without the files that cannot be used."""


class OnPictures(OnFiles):
    image: LocalPath
    """A picture of any size, or a folder of them."""
    window: WindowText | None = None
    """The values of a deep or float picture that are black and white. Without it: those of the training images."""
    bit_depth: BitDepth | None = None
    """The window of so many bits: 12 is 0,4095."""
    class_label: str | None = None
    """A class name or index, for a conditional model."""


class Redrawing(OnPictures):
    steps: PositiveInt | None = None
    """Steps of the chain. Without it: the method's own number."""
    seed: int = 0

    def pipeline_arguments(self) -> dict[str, Any]:
        named_alike = self.model_dump(include={"num_samples", "sigma", "factor", "kernel"})
        return named_alike | {"num_inference_steps": self.steps, "class_labels": self.class_label}


class Denoise(Redrawing):
    """Remove noise from pictures."""

    sigma: NonNegativeFloat | None = None
    """The noise's standard deviation in the picture's units, such as 25 for bytes. Without it: it is estimated."""
    num_samples: SampleCount = 0
    """0 gives the most faithful estimate. More give so many sharp samples, and two or more their uncertainty."""


class Upscale(Redrawing):
    """Enlarge pictures."""

    factor: Annotated[int, Field(ge=2, le=MAX_FACTOR)] = 2
    """How many times as wide and as high."""
    kernel: Kernel = "bicubic"
    """What shrinks the result back to the picture. box averages squares of pixels, as a camera's binning does."""
    sigma: NonNegativeFloat = 0
    """The standard deviation of the picture's noise, which is then removed."""
    num_samples: SampleCount = 0
    """0 gives the most faithful estimate. More give so many sharp samples, and two or more their uncertainty."""


class Colorize(Redrawing):
    """Draw colours for grey pictures."""

    sigma: NonNegativeFloat = 0
    """The standard deviation of the picture's noise, which is then removed."""
    num_samples: SampleCount = 1
    """How many colourings to draw. 0 gives their mean, which is duller."""


class Inpaint(Redrawing):
    """Repaint the part of a picture where a mask is white."""

    mask: LocalPath
    """Every label but 0 is repainted, or what was erased to transparency. A folder has a mask for each picture."""
    invert_mask: bool = False
    """Repaint what the mask would keep."""
    num_samples: SampleCount = 1
    """How many to draw. Two or more also give their uncertainty, and 0 gives their mean, which is smoother."""
    resamples: PositiveInt = 1
    """How often each stretch of the chain is walked, as in RePaint."""
    jump_length: PositiveInt = REPAINT_JUMP
    """Steps in a stretch."""


class Translate(Redrawing):
    """Draw the picture that goes with each input, with a model that was trained on pairs."""

    num_samples: SampleCount | None = None
    """0 gives the most faithful estimate, and more give samples. Without it: 0 for a model that upscales, or else 1."""


class AnomalyMap(OnPictures):
    """Show where pictures are unlikely under the model, as a heat map with its numbers in a .npy beside it."""

    seed: int = 0


class Invert(OnPictures):
    """Find the noise that the deterministic sampler turns into each picture, as a .npy."""

    steps: PositiveInt | None = None
    """Use the same number each way. Without it: 20."""
    back: bool = False
    """Turn such noise back into a picture."""


class Compress(OnPictures):
    """Encode pictures in very few bytes. The receiver needs the same model."""

    max_bytes: Annotated[PositiveInt | None, Field(alias="bytes")] = None
    """The largest that each file may be."""
    psnr: PositiveFloat | None = None
    """Stop once the decoded picture is this near, in dB. Without it and --bytes: 30."""


class Decompress(OnFiles):
    """Decode what compress wrote, or any start of it."""

    input: LocalPath
    """A .ddpm file, or a folder of them."""
    sharp: bool = False
    """Finish the chain, for a sharp picture whose fine detail is invented. Without it: the most faithful estimate."""


class Likelihood(WithOverwrite, CompileSettings, WithJson, SourceSettings, WithModel):
    """Measure bits/dim. By default on the test or validation split, or else on what the run held out."""

    max_images: PositiveInt | None = None
    """Score only the first so many."""
    evaluations: PositiveInt = BOUND_EVALUATIONS
    """Network evaluations for each image. Any number is unbiased, and 2 is enough for the mean of a large set."""
    exact: bool = False
    """Sum all T terms."""
    variance: BoundVariance | None = None
    """Without it: the model's own."""
    conditional: bool = False
    """Score each image given its label."""
    csv: LocalPath | None = None
    """Write each image's score to this file."""
    batch_size: PositiveInt | None = None
    """Evaluations made at once. Without it: a number to suit the image size."""
    seed: int = 0


class Fitting(DeviceSettings, WithModel):
    output_dir: LocalPath | None = None
    """Save the pipeline with the fit here. Without it: the fit is added to the model's own folder."""
    seed: int = 0


class FitVariance(SourceSettings, Fitting):
    """Fit the reverse variances to a trained model, for `likelihood --variance fitted`."""


class FitSampler(RuntimeSettings, Fitting):
    """Fit a few-step solver to a trained model, which `sample` then uses for those steps. It needs no data."""

    steps: list[PositiveInt] = [FITTED_STEPS]  # noqa: RUF012
    """The numbers of steps to fit for, from 2 to 25, with commas between: 6,10."""


class Ablation(WithJson, DeviceSettings, DataSettings):
    """Train and score the rows of the paper's Table 2 with a small network. Run it again to carry on."""

    output_dir: LocalPath = Path("runs/ablation")
    """Each row gets a run in this folder."""
    preset: PresetName = "tiny"
    """The network and the optimiser."""
    max_steps: PositiveInt = 500
    """For each row."""
    num_train_timesteps: PositiveInt = 100
    """T. The paper has 1000, which makes sampling ten times as slow."""
    num_images: Annotated[int, Field(ge=16)] = 128
    """Samples for each row's KID."""
    extractor: Location = "facebook/dinov2-small"
    """The DINOv2 to take features from."""
    seed: int = 0
    """Every row has the same."""


class FigureName(Settings):
    name: CliPositionalArg[Literal[*FIGURES]] = Field(  # type: ignore[valid-type]
        description=" ".join(f"{name}: {shown}." for name, shown in FIGURES.items())
    )


class Figure(WithOverwrite, RuntimeSettings, SourceSettings, FigureName):
    """Draw one of the paper's figures. Plots come with their numbers as CSV."""

    model: Location | None = None
    """A folder, a checkpoint or a Hub id. schedule and loss-weights need none."""
    output: LocalPath | None = None
    """A .png, .pdf or .svg. Without it: NAME.png."""
    image: LocalPath | None = None
    """The picture to start from. Without it: the first of the data that `likelihood` would score."""
    other_image: LocalPath | None = None
    """The second picture of interpolate."""
    num_images: PositiveInt | None = None
    """Images to score, or to draw across or down the figure."""
    times: list[NonNegativeInt] | None = None
    """The values of t to show, with commas between."""
    steps: PositiveInt | None = None
    """Steps of each chain. Without it: 100 at most. The model's T gives the paper's chain."""
    variance: BoundVariance | None = None
    """For bound and rate-distortion. Without it: the model's own."""
    class_label: str | None = None
    """A class name or index, for a conditional model."""
    seed: int = 0


class Inspect(WithOverwrite, WithJson, DataSettings):
    """Report what training will see."""

    conditional: bool = False
    """Also report the classes."""
    preview: LocalPath | None = None
    """Write a grid of the images to this file."""


class Evaluate(WithJson, EvaluateSettings):
    """Measure sample quality and memorisation against the training images."""

    model_or_images: CliPositionalArg[Location]
    """A pipeline's folder, a checkpoint or a Hub id, or images in any local form that --dataset takes."""


class Push(RuntimeSettings, SourceSettings, WithModel):
    """Publish a pipeline and its model card to the Hub, once its samples are compared with its training images."""

    repo_id: CliPositionalArg[str]
    """Such as org/ddpm-cifar."""
    public: bool = False
    """Make a new repository public. Otherwise it is private."""
    allow_memorised: bool = False
    """Publish to a public repository even if the model reproduces its training images."""
    allow_unchecked: bool = False
    """Publish to a public repository even if the check for copies gives no verdict."""
    variant: Literal["fp16"] | None = None
    """Also upload half-precision weights."""
    revision: str | None = None
    """The branch to commit to."""
