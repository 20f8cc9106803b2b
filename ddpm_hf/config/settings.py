"""Every setting, with its type, default and help. Flags, config files and Python arguments all come from here."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from ddpm_hf.config.choices import (
    MAX_CHANNELS,
    MAX_FACTOR,
    SNR_GAMMA,
    TIMESTEPS,
    Background,
    CompileChoice,
    Crop,
    LossName,
    NoiseLevels,
    OptimizerName,
    Precision,
    PredictionType,
    PresetName,
    SamplerName,
    ScheduleName,
    Symmetry,
    TrainingPrecision,
    VarianceType,
)
from ddpm_hf.config.locations import LocalPath, Location
from ddpm_hf.config.presets import NETWORKS, RECIPES, is_papers
from ddpm_hf.config.yaml_file import read_settings
from ddpm_hf.errors import UserError, flag

MAX_SIDE = 1024
DATA_RULES = 3
# The values of `input_from` for files that hold the input beside the image.
SIDE_BY_SIDE = ("left", "right")
# In a run's settings file, it lists the parts that were passed in Python.
CUSTOM_PARTS_KEY = "custom_parts"
PUBLISHING_SETTINGS = ("public", "allow_memorised", "allow_unchecked")
INPUT_SETTINGS = ("input_dataset", "input_column", "input_from", "input_window")


def _height_by_width(value: Any) -> str:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    sides = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", text.lower())
    if not sides or not all(1 <= int(side) <= MAX_SIDE for side in sides.groups() if side):
        raise UserError(f"give a side such as 64, or HEIGHTxWIDTH such as 48x80, from 1 to {MAX_SIDE}")
    return f"{int(sides[1])}x{int(sides[2] or sides[1])}"


def _black_and_white(value: Any) -> str:
    if isinstance(value, str) and ";" in value:
        value = value.split(";")
    if (
        isinstance(value, list | tuple)
        and value
        and all(isinstance(band, list | tuple) or "," in str(band) for band in value)
    ):
        return ";".join(map(_black_and_white, value))  # One window for each band.
    try:
        black, white = map(float, value.strip("[]() ").split(",") if isinstance(value, str) else value)
    except TypeError, ValueError:
        black = white = math.nan
    if not 0 < white - black < math.inf:
        raise UserError("give the values for black and for white, the lower first, such as 0,4095 or -160,240")
    return ",".join(str(end).removesuffix(".0") for end in (black, white))


def _input_recipe(value: Any) -> str:
    text = str(value).lower().replace("gray", "grey")
    if text not in ("grey", *SIDE_BY_SIDE, *(f"downscale:{factor}" for factor in range(2, MAX_FACTOR + 1))):
        raise UserError(
            f"give grey, left, right, or downscale with a factor from 2 to {MAX_FACTOR}, such as downscale:4"
        )
    return text


def _sorted_names(value: Any) -> Any:
    names = value.split(",") if isinstance(value, str) else value
    return sorted({str(name).strip() for name in names}) if isinstance(names, list | tuple | set) else value


Symmetries = Annotated[list[Symmetry], BeforeValidator(_sorted_names)]
Resolution = Annotated[str, BeforeValidator(_height_by_width)]
WindowText = Annotated[str, BeforeValidator(_black_and_white)]
InputFrom = Annotated[str, BeforeValidator(_input_recipe)]
BitDepth = Annotated[int, Field(ge=1, le=16)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _recipe(name: str) -> Any:
    def preset(given: dict[str, Any]) -> Any:
        return RECIPES[given.get("preset") or "tiny"][name]

    preset.__qualname__ = "from the preset"  # As --help shows it.
    return Field(default_factory=preset)


def describe_mistake(error: ValidationError) -> str:
    problem = next(e for e in error.errors() if e["type"] != "default_factory_not_called")
    name = next((part for part in reversed(problem["loc"]) if isinstance(part, str)), "")
    reason = {"missing": "it is required", "extra_forbidden": "there is no such setting"}.get(problem["type"])
    return f"{flag(name)}: {reason or problem['msg'].removeprefix('Value error, ')}."


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From a Python call's arguments, of which None is no choice."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise UserError(describe_mistake(error)) from None

    def given(self) -> dict[str, Any]:
        """The settings that the user chose. None is no choice."""
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuse any of these settings that the user has changed from its default, as it would have no effect."""
        fields = type(self).model_fields
        for name in names:
            if name in self.model_fields_set and getattr(self, name) != fields[name].default:
                raise UserError(f"{flag(name)} has no effect {reason}. Leave it out.")


class WithOverwrite(Settings):
    overwrite: bool = False
    """Replace the output file if it exists."""


class SourceSettings(Settings):
    dataset: Location | None = None
    """A Hub id, a folder or zip of images, Parquet files, a save_to_disk folder, or a .npy or .npz.
    Without it: the data that the model was trained on, or for train and inspect 2,000 Fashion-MNIST images."""
    dataset_config: str | None = None
    """The configuration of a Hub dataset."""
    dataset_revision: str | None = None
    """The branch, tag or commit of a Hub dataset. Without it: the latest, or the one that the run was trained on."""
    split: str | None = None
    """The split to read, where the data has several. all takes every image of a folder."""
    image_column: str | None = None
    """Needed only where several columns hold images."""
    label_column: str | None = None
    """Needed only where several columns could hold labels."""
    input_dataset: Location | None = None
    """For pairs: a folder with the input of each image, such as its mask, under the same name."""
    input_column: str | None = None
    """For pairs: the column that holds each image's input. In a folder, also the masks' directory or suffix."""
    input_from: InputFrom | None = None
    """For pairs: make each input from its image. downscale:4 learns to upscale by 4, and grey to colourise.
    left and right name the half of each file that is the input."""
    input_window: WindowText | None = None
    """--window for deep and float inputs. Without it: the images' if the two are in the same units, or their own."""
    crop: Crop = "center"
    """center shrinks each picture to one image. random cuts patches from it, at its own scale."""
    window: WindowText | None = None
    """The values of deep and float images that are black and white, such as -160,240, or "0,1;0,500" band by band.
    Without it: a range that holds all but the data's outliers, or for a trained model that of its training images."""
    bit_depth: BitDepth | None = None
    """The window of so many bits: 12 is 0,4095."""
    background: Background = "white"
    """What shows through transparent pixels."""
    skip_unreadable: bool = False
    """Go on without the images that cannot be read."""
    data_rules: Annotated[int, Field(ge=1, le=DATA_RULES)] = DATA_RULES
    """The version of the rules for reading data. A run keeps the one that it began with."""

    @property
    def column_of_inputs(self) -> str | None:
        """That of the dataset itself which holds no images to draw."""
        return None if self.input_dataset else self.input_column

    @property
    def has_inputs(self) -> bool:
        return bool(self.input_dataset or self.input_column or self.input_from)


class DataSettings(SourceSettings):
    resolution: Resolution | None = None
    """A side, or HEIGHTxWIDTH. The size of the images or the patches. Without it: the data's size, or 64."""
    channels: Annotated[int, Field(ge=1, le=MAX_CHANNELS)] | None = None
    """1 for grey and 3 for colour. Of other images it takes the first so many bands. Without it: the data's."""

    def preset_side(self) -> int | None:
        """The side for images whose own size cannot be kept, if the settings imply one."""
        return None


class DeviceSettings(Settings):
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on. auto takes an accelerator if there is one."""
    threads: PositiveInt | None = None
    """CPU threads for each process. Without it: the machine's cores, shared between its processes."""


class CompileSettings(DeviceSettings):
    compile: CompileChoice = "auto"
    """Whether to use torch.compile. auto does where the job is long enough to repay it. graphs adds CUDA graphs."""


class RuntimeSettings(DeviceSettings):
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, fp16 on a GPU such as the T4, and otherwise fp32. int8 is coarser, and
    needs an x86 processor."""


class TrainSettings(CompileSettings, DataSettings):
    """Train a DDPM (Algorithm 1). The output folder becomes the pipeline, with the EMA weights."""

    output_dir: Location = "runs/ddpm"
    """Where the pipeline, checkpoints, previews and log go."""
    config: Location | None = None
    """A YAML file of settings, such as the settings.yaml of an earlier run. Flags override it."""
    resume: bool = False
    """Continue the run in the output folder exactly, or start it if it has no checkpoint."""
    init_from: Location | None = None
    """Fine-tune this saved or stock DDPM, with its network and schedule."""
    preset: PresetName | None = None
    """The network and recipe. Without it: tiny or small to suit the data, or finetune with --init-from."""
    max_steps: PositiveInt = _recipe("max_steps")
    """Optimiser steps in all. Without it: fewer for few images, and the run stops if it keeps getting worse."""
    patience: NonNegativeInt | None = None
    """Stop after so many held-out scores in a row that are worse than the best, and leave the best weights as the
    model. 0 never does. Without it: 4, or 0 with --max-steps or a preset of the paper's."""
    max_minutes: PositiveFloat | None = None
    """End within this long, with a preview, held-out scores and a checkpoint."""
    batch_size: PositiveInt = _recipe("batch_size")
    """Images in each step, over all processes and accumulation."""
    seed: int = 0
    """Fixes the first weights, the data order and all noise."""
    precision: TrainingPrecision = "auto"
    """auto is bf16 where the hardware has it, fp16 with loss scaling on a GPU such as the T4, and otherwise fp32."""

    optimizer: OptimizerName = _recipe("optimizer")
    """muon orthogonalises the updates of hidden weights, and leaves the rest to Adam."""
    learning_rate: PositiveFloat = _recipe("learning_rate")
    """The rate after the warm-up."""
    warmup_steps: NonNegativeInt = _recipe("warmup_steps")
    """Steps over which the rate rises linearly."""
    decay_after: NonNegativeInt = _recipe("decay_after")
    """After this step the rate falls as 1 / √step. 0 keeps it constant."""
    weight_decay: Fraction = _recipe("weight_decay")
    """Each step shrinks the hidden weights by this share of the rate."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    ema_decay: Fraction = 0.9999
    """The decay that the weights' moving average warms up to."""
    dropout: Fraction | None = None
    """Without it: the network's own, or 0.1 for tiny and small on few images."""
    flip: bool = _recipe("flip")
    """Mirror half of the images left to right."""
    augment: Symmetries = Field(default=[])
    """Changes that leave a picture as likely as it was, with commas between: hflip (as --flip), vflip, and turns for
    quarter turns."""
    stratify: bool = _recipe("stratify")
    """Spread each batch's timesteps evenly, which lowers the gradient's variance."""
    autoguidance_scale: Annotated[float, Field(ge=1)] = _recipe("autoguidance_scale")
    """The model's default for few-step sampling. At 1, no guide is kept."""
    conditional: bool = False
    """Learn the dataset's labels, from a column, its metadata or its folder names, as classes."""
    label_dropout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of labels hidden, so that the model also runs without a class."""

    num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] = TIMESTEPS
    """T."""
    beta_schedule: ScheduleName = "linear"
    """The shape of β."""
    beta_start: PositiveFloat | None = None
    """β_1. Without it: 0.0001 × 1000 / T."""
    beta_end: PositiveFloat | None = None
    """β_T. Without it: 0.02 × 1000 / T."""
    prediction_type: PredictionType = _recipe("prediction_type")
    """What the network predicts: ε, x_0, v or μ."""
    variance_type: VarianceType = _recipe("variance_type")
    """σ² is β, β̃, a learned diagonal, or a learned blend of β and β̃."""
    loss: LossName = "simple"
    """The objective. A learned variance needs bound or hybrid."""
    snr_gamma: PositiveFloat = SNR_GAMMA
    """Where min_snr caps the signal-to-noise ratio."""
    noise_levels: NoiseLevels = _recipe("noise_levels")
    """uniform draws t evenly, as the paper does. normal draws the log of the signal-to-noise ratio from a normal
    distribution; our presets do unless another objective is chosen."""
    log_snr_mean: Annotated[float, Field(ge=-20, le=20)] | None = None
    """The mean of that distribution. Without it: the preset's, lowered for larger images."""
    log_snr_std: PositiveFloat | None = None
    """Its standard deviation. Without it: the preset's."""

    gradient_accumulation_steps: PositiveInt = 1
    """Split each process's share of the batch into this many passes, to save memory."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. Without it: every five minutes."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints stay."""
    keep_best: bool = _recipe("keep_best")
    """Keep the best weights in the folder best: the latest whose held-out bits/dim is within 0.05 of the lowest."""
    log_every: PositiveInt = 25
    """Steps between entries in the log."""
    eval_every: NonNegativeInt = _recipe("eval_every")
    """Steps between previews and held-out scores, which also come at the end. 0 turns them off. Without it: fewer
    for few images."""
    report_to: str | None = None
    """Accelerate trackers, such as tensorboard or wandb, with commas between."""
    push_to_hub: str | None = None
    """The Hub repository to publish the finished model to."""
    public: bool = False
    """Make a new Hub repository public. Otherwise it is private."""
    allow_memorised: bool = False
    """Publish to a public repository even if the model reproduces its training images."""
    allow_unchecked: bool = False
    """Publish to a public repository even if the check for copies gives no verdict."""

    def preset_side(self) -> int | None:
        return NETWORKS[str(self.preset)].side if is_papers(self.preset) else None

    def over(self, base: dict[str, Any]) -> TrainSettings:
        """These settings, with `base` filling in whatever the user did not choose."""
        return TrainSettings.of(base | self.given())

    def with_config_file(self, custom_parts: Collection[str] = ()) -> TrainSettings:
        """`custom_parts` names what the caller passes in Python: "network", "loss", or both."""
        if self.config is None:
            return self
        loaded = read_settings(self.config)
        if missing_parts := [part for part in loaded.pop(CUSTOM_PARTS_KEY, None) or () if part not in custom_parts]:
            raise UserError(
                f"{self.config} is from a run with a custom {' and '.join(missing_parts)}, which a file cannot store.\n"
                f"Pass the same to ddpm_hf.train, or remove {CUSTOM_PARTS_KEY} from a copy of the file."
            )
        if self.preset and loaded.get("preset") not in (None, self.preset):  # The flag brings its own recipe.
            of_preset = {*RECIPES[self.preset], "patience", "log_snr_mean", "log_snr_std"}
            loaded = {name: value for name, value in loaded.items() if name not in of_preset}
        if "max_steps" in self.given() and "max_steps" in loaded:  # The flag asks for all of them.
            loaded.pop("patience", None)
        if self.given().get("noise_levels") == "uniform":
            loaded |= {"log_snr_mean": None, "log_snr_std": None}
        return self.over(loaded)

    def saved(self) -> dict[str, Any]:
        """What describes the run, as opposed to one start of it."""
        return self.model_dump(exclude={"config", "resume", "max_minutes", "push_to_hub", *PUBLISHING_SETTINGS})


class SampleSettings(Settings):
    sampler: SamplerName | None = None
    """fast is a deterministic solver; fitted is the one that fit-sampler made; ancestral is the paper's chain.
    Without it: fitted if the model has a fit for these steps and settings, and otherwise fast."""
    steps: PositiveInt | None = None
    """Network evaluations for each image. Without it: 20 for fast, 50 for ddim and T for ancestral; fitted
    takes the most that it was fitted for."""
    grid: str | None = None
    """uniform, quadratic, logsnr, tuned, or a descending list such as 999,500,0. Without it: the sampler's own."""
    eta: Annotated[float, Field(ge=0, le=1)] | None = None
    """The noise of ddim, from 0 (the default) to 1."""
    class_label: str | None = None
    """A class name or index, for a conditional model."""
    guidance_scale: float = 1.0
    """Above 1, pushes samples towards the class."""
    autoguidance_scale: float | None = None
    """Above 1, pushes samples away from a weaker model's, and 1 turns that off. Without it: the model's own for
    fewer than T steps and no class guidance, or 2 with --guide."""
    guide: Location | None = None
    """That weaker model, in the place of the one that the run kept: a folder, a checkpoint or a Hub id."""
    seed: int = 0
    """Image i depends on the seed and i alone."""
    batch_size: PositiveInt | None = None
    """Images drawn at once in each process. Without it: a number to suit the image size and the device."""

    def pipeline_arguments(self) -> dict[str, Any]:
        listed = self.grid is not None and re.fullmatch(r"\d+(\s*,\s*\d+)*", self.grid)
        return {
            "sampler": self.sampler,
            "num_inference_steps": self.steps,
            "timesteps": [int(index) for index in listed[0].split(",")] if listed else self.grid,
            "eta": self.eta,
            "class_labels": self.class_label,
            "guidance_scale": self.guidance_scale,
            "autoguidance_scale": self.autoguidance_scale,
        }


class EvaluateSettings(WithOverwrite, CompileSettings, RuntimeSettings, SampleSettings, DataSettings):
    DEFAULT_SAMPLES: ClassVar[int] = 2000

    num_images: PositiveInt | None = None
    """Samples to compare. Without it: 2,000 from a model, or all the images that were given."""
    max_reference: PositiveInt = 50_000
    """The most training images whose features are used."""
    extractor: Location = "facebook/dinov2-large"
    """The DINOv2 to take features from. facebook/dinov2-small is over ten times faster."""
    inception: bool = False
    """Also give the paper's FID and Inception score. Needs the fid extra."""
    inception_weights: Location | None = None
    """A file with the standard Inception weights, which torch-fidelity otherwise downloads."""
    neighbors: LocalPath | None = None
    """Write the most suspect samples beside their nearest training images to this file. Keep it private."""
