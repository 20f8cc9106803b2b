"""The loop: stepping, saving and stopping, in agreement between processes."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.config.spelling import get_logger
from ddpm_hf.runtime.hardware import is_out_of_memory
from ddpm_hf.storage.checkpoints import RunState
from ddpm_hf.training import advice
from ddpm_hf.training.custom import Callback
from ddpm_hf.training.export import Exporter
from ddpm_hf.training.stopping import TimeLimit, deferred_signals
from ddpm_hf.training.trainer import Trainer

logger = get_logger(__name__)
CHECKPOINT_SECONDS = 300
# Reading a loss waits for the device, so a GPU is left to run ahead for up to this many steps.
UNREAD_STEPS = {"cuda": 10}


class Events(NamedTuple):
    """What any process has seen."""

    signal: int = 0
    is_late: bool = False
    is_save_due: bool = False
    is_called_off: bool = False
    """By the user's callback."""
    has_peaked: bool = False
    """Whether the held-out score keeps getting worse."""

    @property
    def ends_the_run(self) -> bool:
        return bool(self.signal) or self.is_late or self.is_called_off or self.has_peaked


class Loop:
    def __init__(
        self, trainer: Trainer, saved: RunState, limit: TimeLimit, exporter: Exporter | None, callback: Callback | None
    ) -> None:
        """`saved` is the run as of its latest checkpoint. Only the main process has an `exporter`."""
        self.trainer = trainer
        self.saved = saved
        self.limit = limit
        self.exporter = exporter
        self.callback = callback
        self.settings = trainer.settings
        self.team = trainer.team
        self.saved_at = time.monotonic()
        self.stretches = 0

    def run(self) -> bool:
        """Train until the run is complete or is stopped, and save. A signal then takes its usual course.

        Returns whether the run is complete: it took its last step, or kept getting worse.
        """
        trainer = self.trainer
        first_step = trainer.step + 1
        with deferred_signals() as caught, self._explained():
            self.team.using(self.exporter, lambda exporter: exporter.start(self.saved))
            events = Events(has_peaked=self._has_peaked())
            while trainer.step < self.settings.max_steps and not events.ends_the_run:
                losses, events = self._take_steps(caught)
                events = events._replace(is_called_off=self._call_back(losses))
                events = self._show_and_save(losses, events)
            # A launcher kills the other processes soon after the first one exits.
            number = max(self.team.gather(max([events.signal, *caught])))
            if self.exporter and self.exporter.blocked and not number:
                raise self.exporter.blocked
        is_complete = trainer.step >= self.settings.max_steps or events.has_peaked
        if not is_complete:
            why = " for --max-minutes" if events.is_late and not number else ""
            logger.info("Stopped%s and saved at step %d. Add --resume to continue.", why, trainer.step)
            if events.is_late and trainer.step == first_step:
                logger.warning("Starting, scoring and saving left time for just one step. Give a higher --max-minutes.")
        if number:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        return is_complete

    def _has_peaked(self) -> bool:
        return self.team.using(self.exporter, lambda exporter: exporter.has_peaked)

    def _take_steps(self, caught: list[int]) -> tuple[dict[int, float], Events]:
        """Take steps until there is a reason to look at them. Returns the loss of each, by step."""
        trainer = self.trainer
        began = time.monotonic()
        first = trainer.step + 1
        shares: list[Tensor] = []
        while True:
            shares.append(self._advance(shares))
            events = self._events(caught)
            if any(events) or self.callback or self._is_pause(trainer.step):
                break
        by_process = self.team.gather(torch.stack(shares).tolist())
        totals = map(sum, zip(*by_process, strict=True))
        losses: dict[int, float] = dict(enumerate(totals, first))
        self.limit.pace = (time.monotonic() - began) / len(losses)
        self.stretches += 1
        if self.stretches == 2:  # The first also sets up the kernels.
            advice.on_slow_run(self.settings, trainer.step, self.limit, self.team)
        if spoiled := [step for step, loss in losses.items() if not math.isfinite(loss)]:
            raise FloatingPointError(f"The loss or its gradient is not finite at step {spoiled[0]}.")
        return losses, events

    def _advance(self, unread_losses: list[Tensor]) -> Tensor:
        step = self.trainer.step
        try:
            return self.trainer.advance()
        except Exception as error:
            # A user's loss or network fails before any weight has changed. Other processes could not be told.
            can_save = self.team.size == 1 and self.saved.step < step == self.trainer.step
            if can_save and not is_out_of_memory(error) and all(loss.isfinite() for loss in unread_losses):
                self._save()
            raise

    def _events(self, caught: list[int]) -> Events:
        # Going on means the evaluation that is due now, if any, and another at the end.
        evaluations = 1 if self.settings.eval_every else 0
        if _is_multiple(self.trainer.step, self.settings.eval_every):
            evaluations += 1
        is_overdue = time.monotonic() > self.saved_at + CHECKPOINT_SECONDS
        every = self.settings.checkpoint_every
        mine = Events(
            max(caught, default=0),
            self.team.is_main and self.limit.is_near(evaluations),
            _is_multiple(self.trainer.step, every) if every else is_overdue,
        )
        by_kind = zip(*self.team.gather(mine), strict=True)
        return Events(*map(max, by_kind))

    def _is_pause(self, step: int) -> bool:
        intervals = (UNREAD_STEPS.get(self.team.device.type, 1), self.settings.eval_every, self.settings.max_steps)
        return any(_is_multiple(step, every) for every in intervals)

    def _call_back(self, losses: dict[int, float]) -> bool:
        """Whether the callback asks to stop. With one, steps are taken singly."""
        callback = self.callback
        if callback is None:
            return False
        step = self.trainer.step
        with self._saving_on_failure():
            return self.team.using(
                self.exporter, lambda exporter: _is_true(callback(exporter.pipe, step, losses[step]))
            )

    def _show_and_save(self, losses: dict[int, float], events: Events) -> Events:
        step = self.trainer.step
        is_end = events.is_late or events.is_called_off or step == self.settings.max_steps
        every = self.settings.eval_every
        with self._saving_on_failure():
            if self.exporter:
                monitor = self.exporter.monitor
                time_left = self.limit.left_to_train()
                for taken, loss in losses.items():
                    monitor.after_step(taken, loss, self.limit.pace, time_left, is_end and taken == step)
            if every and not events.signal and (is_end or _is_multiple(step, every)):
                with self.limit.timing("evaluation"):
                    self.team.using(self.exporter, lambda exporter: exporter.evaluate(self._state()))
                events = events._replace(has_peaked=self._has_peaked())
        if is_end or events.ends_the_run or events.is_save_due:
            self._save()
        return events

    def _state(self) -> RunState:
        minutes = self.saved.minutes + (time.monotonic() - self.saved_at) / 60
        return replace(self.saved, step=self.trainer.step, minutes=minutes, settings=self.settings.saved())

    def _save(self) -> None:
        state = self._state()
        self.saved_at = time.monotonic()
        if self.exporter:
            with self.limit.timing("save"):
                self.exporter.save(state)
        self.saved = state

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Between steps the weights are sound, so a failed preview or callback need cost no training."""
        try:
            yield
        except Exception:
            self._save()
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Say of each expected failure what is safe, and what to do."""
        try:
            yield
        except KeyboardInterrupt:
            logger.info("Stopped without saving. %s", self._kept())
            raise
        except FloatingPointError as error:
            advice = "Start a new run with a lower --learning-rate, or with --precision fp32."
            raise FloatingPointError(f"{error} {self._kept()}\n{advice}") from None
        except OSError as error:
            cause = str(error).rstrip(".")
            raise OSError(f"{cause}. {self._kept()}\nMend that, then add --resume.") from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            advice = "Add --resume with --gradient-checkpointing or more --gradient-accumulation-steps."
            raise MemoryError(f"Out of memory at step {self.trainer.step + 1}. {self._kept()}\n{advice}") from None
        finally:
            if self.exporter:
                self.exporter.monitor.bar.close()

    def _kept(self) -> str:
        return f"The checkpoint of step {self.saved.step} is kept." if self.saved.step else "Nothing was saved yet."


def _is_true(answer: object) -> bool:
    """Only a truth value counts, and not whatever a callback's last expression gave."""
    if isinstance(answer, Tensor):
        return answer.dtype == torch.bool and bool(answer)
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
