"""Setting the process up for a job, and leaving it as it was found."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ddpm_hf.config.settings import DeviceSettings
from ddpm_hf.runtime.allocator import release_freed_memory
from ddpm_hf.runtime.hardware import choose_device, usable_cores
from ddpm_hf.runtime.launcher import with_launch_options
from ddpm_hf.runtime.messages import showing_messages
from ddpm_hf.runtime.precision import without_autocast
from ddpm_hf.runtime.team import Team, join, processes_started


@contextmanager
def session[S: DeviceSettings](settings: S, device: torch.device | None = None) -> Iterator[tuple[S, Team]]:
    """The settings with the launcher's options, and this process's place among the others.

    A caller that brings its own `device` has set itself up, so the launcher's options are then its own affair.
    """
    with ExitStack() as stack:
        stack.enter_context(showing_messages(os.environ.get("RANK", "0") == "0"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(release_freed_memory)
        if device is None:
            settings = with_launch_options(settings)
            place = int(os.environ.get("LOCAL_RANK", "0")) if processes_started() > 1 else None
            device = choose_device(settings.device, place)
        accelerators = [] if device.type == "cpu" else [device]
        if accelerators and torch.accelerator.device_count() > 1:
            # Otherwise whatever names no device, such as pinning memory, starts up GPU 0 as well.
            stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.enter_context(without_autocast(device))
        team = join(device)
        use_threads(settings.threads)
        yield settings, team


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)
    elif torch.get_num_threads() == 1 and {"ACCELERATE_MIXED_PRECISION", "LOCAL_RANK"} & os.environ.keys():
        # Launchers leave each process one thread, however many cores there are.
        torch.set_num_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
