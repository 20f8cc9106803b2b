"""The processes that a launcher started, and how they agree."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
from accelerate import PartialState
from accelerate.utils import get_int_from_env
from torch import distributed

from ddpm_hf.errors import UserError

# One process may decode a dataset for hours while the others wait, and NCCL gives up after ten minutes.
PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Team:
    device: torch.device
    """This process's."""
    index: int = 0
    size: int = 1
    group: Any = None
    """Talks over the CPU, so that agreeing never waits for a GPU."""

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather[T](self, value: T) -> list[T]:
        """Every process's `value`, in order."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def on_main[T](self, work: Callable[[], T]) -> T:
        """Do `work` once, and give every process its result. If it fails, all do."""
        if not self.is_main:
            result, failure = self.gather((None, None))[0]
            if failure:
                raise UserError(failure)
            return cast(T, result)
        try:
            done = work()
        except Exception as error:
            self.gather((None, str(error) or repr(error)))
            raise
        self.gather((done, None))
        return done

    def using[R, T](self, held: R | None, work: Callable[[R], T]) -> T:
        """`on_main`, for work on something that only the main process has."""
        return self.on_main(lambda: work(cast(R, held)))

    def main_only[T](self, work: Callable[[], T]) -> T | None:
        """`on_main` for a result that the others do not need: they get None."""
        results: list[T] = []
        self.on_main(lambda: results.append(work()))
        return results[0] if results else None

    def main_first[T](self, work: Callable[[], T]) -> T:
        """Do `work` in each process, once the main one has filled the caches."""
        result = self.main_only(work)
        return cast(T, result) if self.is_main else work()


def processes_started() -> int:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"], 1)


def join(device: torch.device) -> Team:
    """This process's place among the others."""
    started = processes_started()
    if started == 1:
        return Team(device)
    advice = "Start them with torchrun or accelerate launch, or unset WORLD_SIZE."
    if not distributed.is_initialized():
        if not {"RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK"} & os.environ.keys():
            raise UserError(f"{started} processes were started, but this one has no rank among them. {advice}")
        # Unless it is told that this is a CPU job, Accelerate leaves each process believing that it is alone.
        with accelerate_state(cpu=device.type == "cpu"):
            if not distributed.is_initialized():
                raise UserError(f"{started} processes were started, but this one sees only itself. {advice}")
        atexit.register(_disband)
    return Team(device, distributed.get_rank(), started, _cpu_group(distributed.group.WORLD))


@contextmanager
def accelerate_state(cpu: bool) -> Iterator[None]:
    """Accelerate's state is one for the whole process. If the caller has none, it is left free to make its own."""
    callers = bool(PartialState._shared_state)
    try:
        PartialState(cpu=cpu)
        yield
    finally:
        if not callers:
            PartialState._reset_state()


@cache
def _cpu_group(world: Any) -> Any:
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


def _disband() -> None:
    _cpu_group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
