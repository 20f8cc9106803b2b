"""What the sections share: the clock, the race and the table."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors.torch import load_file, save_file

Work = Callable[..., Any]
Contenders = dict[str, Callable[[], Work]]
"""By name, what sets up each contender in its process. The first is stock, and the other stock ones are named so."""


class Result(NamedTuple):
    seconds: float
    set_up: float
    memory: int


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - began


@contextmanager
def racing(contenders: Contenders, rounds: int) -> Iterator[Callable[..., dict[str, Result]]]:
    """A function that times each contender's work on its arguments.

    Each has a process, so that its memory is its own. They take turns, so that a noisy machine is fair to all.
    """
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _receive, (contender,)))
            for name, contender in contenders.items()
        }

        def in_turn(work: Work, *arguments: Any) -> dict[str, Any]:
            return {name: pool.submit(work, *arguments).result() for name, pool in pools.items()}

        def at_once(work: Work, *arguments: Any) -> dict[str, Any]:
            started = {name: pool.submit(work, *arguments) for name, pool in pools.items()}
            return {name: future.result() for name, future in started.items()}

        # For a GPU, compiling takes far longer than the race, and leaves most cores idle.
        warm_up = at_once if torch.accelerator.is_available() else in_turn
        set_ups = warm_up(_set_up)

        def race(*arguments: Any) -> dict[str, Result]:
            first = warm_up(_lap, *arguments)
            laps = [in_turn(_lap, *arguments) for _ in range(rounds)]
            results = {}
            for name in contenders:
                median = statistics.median(lap[name][0] for lap in laps)
                set_ups[name] += max(first[name][0] - median, 0)
                results[name] = Result(median, set_ups[name], max(lap[name][1] for lap in laps))
            return results

        yield race


_works: list[Work] = []
"""In a contender's process: what sets it up, and then its work."""


def _receive(contender: Callable[[], Work]) -> None:
    diffusers.utils.logging.disable_progress_bar()
    _works.append(contender)


def _set_up() -> float:
    return seconds(lambda: _works.append(_works[0]()))


def _lap(*arguments: Any) -> tuple[float, int]:
    """The time, and the peak of the GPU's memory or else the process's, which Linux can reset."""
    Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    taken = seconds(partial(_works[1], *arguments))
    if torch.cuda.is_initialized():
        return taken, torch.cuda.max_memory_reserved()
    return taken, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def ratios(results: dict[str, Result], unit: str, scale: float = 1) -> None:
    stock = {name: result.seconds for name, result in results.items() if name.startswith("Stock")}
    tuned = min(stock.values())
    uncompiled = min(taken for name, taken in stock.items() if "compiled" not in name)
    rows = (
        [
            name,
            f"{scale * result.seconds:.4g}",
            f"{results['Stock'].seconds / result.seconds:.2f}x",
            f"{uncompiled / result.seconds:.2f}x",
            f"{tuned / result.seconds:.2f}x",
            f"{result.set_up:.0f} s",
            f"{result.memory / 2**20:,.0f} MB",
        ]
        for name, result in results.items()
    )
    against = ["Against stock", "Against uncompiled tuned stock", "Against tuned stock"]
    table(["", unit, *against, "Set-up", "Peak memory"], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def kept(folder: Path | None, name: str, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    """A result of stock diffusers that is slow to make and is not a time, from `folder` if it is there."""
    if folder is None:
        return compute()
    if not (path := folder / f"{name}.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        save_file({"result": compute().contiguous().cpu()}, path)
    return load_file(path)["result"]
