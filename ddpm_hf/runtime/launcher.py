"""The options of `accelerate launch`. Each becomes a setting of the job, or is refused."""

import os
from pathlib import Path
from typing import Any

import psutil
from accelerate.utils import parse_flag_from_env
lazy from accelerate.commands.launch import launch_command_parser

from ddpm_hf.config.settings import DeviceSettings
from ddpm_hf.errors import UserError, flag
from ddpm_hf.runtime.team import processes_started

# For each option: the setting that it stands for, and that setting's value for each of its own.
TRANSLATIONS: dict[str, tuple[str, dict[Any, Any] | None]] = {
    "cpu": ("device", {True: "cpu"}),
    "mixed_precision": ("precision", {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}),
    "dynamo_backend": ("compile", {"no": "never", "inductor": "always"}),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", None),
    "gradient_clipping": ("max_grad_norm", None),
    "num_cpu_threads_per_process": ("threads", None),
}
# The launcher carries these out itself.
LAUNCHING = {
    *("training_script", "training_script_args", "module", "no_python", "config_file", "quiet", "debug"),
    *("multi_gpu", "gpu_ids", "num_processes", "num_machines", "machine_rank", "enable_cpu_affinity"),
    *("main_process_ip", "main_process_port", "same_network", "rdzv_backend", "rdzv_conf", "mpirun_hostfile"),
    *("tee", "log_dir", "role", "max_restarts", "monitor_interval"),
}
SHARDING = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}


def with_launch_options[S: DeviceSettings](settings: S) -> S:
    """`settings` with what the launcher asks for. Its flags must be met; its config file only fills in."""
    for key, name in SHARDING.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{key}"):
            raise UserError(f"{name} is not supported. Launch without it: `accelerate launch --multi_gpu` is enough.")
    flags = _launch_flags()
    _check_process_count(flags.get("num_processes"))
    fields, given, changes = type(settings).model_fields, settings.given(), {}
    for option, value in (_configured() | flags).items():
        if option in LAUNCHING:
            continue
        name, values = TRANSLATIONS.get(option, ("", None))
        chosen = given.get(name, "auto")
        if option not in flags and (name not in fields or chosen != "auto"):
            continue
        asked = f"`accelerate launch --{option}{'' if value is True else f' {value}'}`"
        if name not in fields:
            if value == "no":  # A job with no such choice runs uncompiled, in float32.
                continue
            raise UserError(f"This job has no use for {asked}. Leave it out.")
        if values is not None and value not in values:
            raise UserError(f"{asked} is not supported. Use --{option} {' or '.join(values)}.")
        changes[name] = value if values is None else values[value]
        if chosen not in ("auto", changes[name]):
            raise UserError(f"{asked} and {flag(name)} {chosen} disagree. Leave one out.")
    return type(settings).model_validate(given | changes, by_name=True) if changes else settings


def _configured() -> dict[str, Any]:
    """What reaches the job through its environment. There "no" is also what the launcher writes for no choice."""
    options = ("mixed_precision", "dynamo_backend", "gradient_accumulation_steps")
    found = {option: os.environ.get(f"ACCELERATE_{option.upper()}", "no").lower() for option in options}
    chosen: dict[str, Any] = {option: value for option, value in found.items() if value != "no"}
    return chosen | ({"cpu": True} if parse_flag_from_env("ACCELERATE_USE_CPU") else {})


def _launch_flags() -> dict[str, Any]:
    """What was typed. The launcher passes several flags on only to DeepSpeed, so they are read from its own command."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return {}
    for parent in psutil.Process().parents():
        try:
            arguments = _launch_arguments(parent.cmdline())
        except psutil.Error:  # Another user's process is not our launcher.
            return {}
        if arguments is not None:
            parsed = launch_command_parser().parse_known_args(arguments)[0]
            return {option: getattr(parsed, option) for option in sorted(parsed.nondefault)}
    return {}


def _launch_arguments(command: list[str]) -> list[str] | None:
    for i, word in enumerate(command):
        program = Path(word).name.removesuffix(".exe")
        if program in ("accelerate-launch", "accelerate.commands.launch"):
            return command[i + 1 :]
        if program in ("accelerate", "accelerate.commands.accelerate_cli") and command[i + 1 : i + 2] == ["launch"]:
            return command[i + 2 :]
    return None


def _check_process_count(asked: int | None) -> None:
    if asked not in (None, processes_started()):
        raise UserError(
            f"`accelerate launch` started {processes_started()} process(es), not the {asked} of --num_processes. "
            f"Add --multi_gpu, or on a CPU use `torchrun --nproc-per-node {asked}`."
        )
