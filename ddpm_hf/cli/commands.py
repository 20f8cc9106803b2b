"""The commands, by name."""

from typing import Any, get_args

from pydantic import Field
from pydantic_settings import BaseSettings, CliSubCommand, SettingsConfigDict

from ddpm_hf.cli.help import NO_VALUE
from ddpm_hf.config.commands import (
    Ablation,
    AnomalyMap,
    Colorize,
    Compress,
    Decompress,
    Denoise,
    Evaluate,
    Figure,
    FitSampler,
    FitVariance,
    Inpaint,
    Inspect,
    Invert,
    Likelihood,
    Push,
    Sample,
    Translate,
    Upscale,
)
from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.errors import flag


class Commands(BaseSettings):
    """Train, sample, measure and publish denoising diffusion probabilistic models."""

    model_config = SettingsConfigDict(
        cli_prog_name="ddpm-hf",
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_avoid_json=True,
        cli_hide_none_type=True,
        cli_parse_none_str=NO_VALUE,
        cli_exit_on_error=False,
    )

    train: CliSubCommand[TrainSettings] = Field(description=TrainSettings.__doc__)
    sample: CliSubCommand[Sample] = Field(description=Sample.__doc__)
    denoise: CliSubCommand[Denoise] = Field(description=Denoise.__doc__)
    upscale: CliSubCommand[Upscale] = Field(description=Upscale.__doc__)
    colorize: CliSubCommand[Colorize] = Field(description=Colorize.__doc__)
    inpaint: CliSubCommand[Inpaint] = Field(description=Inpaint.__doc__)
    translate: CliSubCommand[Translate] = Field(description=Translate.__doc__)
    anomaly_map: CliSubCommand[AnomalyMap] = Field(description=AnomalyMap.__doc__)
    invert: CliSubCommand[Invert] = Field(description=Invert.__doc__)
    compress: CliSubCommand[Compress] = Field(description=Compress.__doc__)
    decompress: CliSubCommand[Decompress] = Field(description=Decompress.__doc__)
    inspect: CliSubCommand[Inspect] = Field(description=Inspect.__doc__)
    likelihood: CliSubCommand[Likelihood] = Field(description=Likelihood.__doc__)
    fit_variance: CliSubCommand[FitVariance] = Field(description=FitVariance.__doc__)
    fit_sampler: CliSubCommand[FitSampler] = Field(description=FitSampler.__doc__)
    figure: CliSubCommand[Figure] = Field(description=Figure.__doc__)
    ablation: CliSubCommand[Ablation] = Field(description=Ablation.__doc__)
    evaluate: CliSubCommand[Evaluate] = Field(description=Evaluate.__doc__)
    push: CliSubCommand[Push] = Field(description=Push.__doc__)

    @classmethod
    def flags_of(cls, command: str) -> list[str]:
        field = cls.model_fields.get(command.replace("-", "_"))
        settings = get_args(field.annotation)[0].model_fields if field else {}
        return [flag(setting.alias or name) for name, setting in settings.items() if not setting.is_required()]

    @classmethod
    def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[()]:
        """Flags alone: an environment variable called TRAIN or SAMPLE is not meant for us."""
        return ()
