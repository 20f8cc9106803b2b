"""One step of Algorithm 1, and the state that carries from each step to the next."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpm_hf.config.settings import TrainSettings
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.fast import Engine
from ddpm_hf.losses import Batch, Loss
from ddpm_hf.runtime.seeds import derive_seed, seed_defaults
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.checkpoints import prefixed, under
from ddpm_hf.training.averaging import MovingAverage
from ddpm_hf.training.batches import Batches
from ddpm_hf.training.guides import Guides
from ddpm_hf.training.optimizers import make_optimizers
from ddpm_hf.training.scaling import LossScale


def learning_rate(settings: TrainSettings, step: int) -> float:
    """The rate of the `step`-th update, counted from 1. It ignores the last step, so that a run can be extended."""
    warmth = min(1, step / max(settings.warmup_steps, 1))
    decay = min(1, math.sqrt(settings.decay_after / step)) if settings.decay_after else 1
    return settings.learning_rate * warmth * decay


class Trainer:
    """Trains those weights of `network` that require gradients."""

    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        average: MovingAverage,
        guides: Guides,
        batches: Batches,
        engine: Engine,
        settings: TrainSettings,
        team: Team,
        may_leave_weights_unused: bool = False,
        group_by_name_only: bool = False,
    ) -> None:
        self.network = network
        self.loss = loss
        self.average = average
        self.guides = guides
        self.batches = batches
        self.engine = engine
        self.settings = settings
        self.team = team
        self.step = 0
        self.scale = LossScale() if engine.precision == "fp16" else None
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.optimizers = make_optimizers(network, settings.optimizer, settings.weight_decay, group_by_name_only)
        runnable = engine.for_training(network, self._try_each_batch_size)
        if team.size > 1:
            group = team.group if team.device.type == "cpu" else None
            team.gather(None)  # Compiling may have taken one process longer than NCCL would wait.
            runnable = DistributedDataParallel(
                runnable, process_group=group, find_unused_parameters=may_leave_weights_unused
            )
        self.denoiser = Denoiser(runnable, batches.process)

    def advance(self) -> Tensor:
        """Make one update, and return this process's share of the batch's mean loss, or NaN if the update is spoiled.

        Nothing here waits for the device, except in fp16. There a step that overflows changes no weight, and is taken
        again. The processes agree on that, as they have the same gradients.
        """
        loss, norm = self._clipped_gradients()
        while self.scale and self.scale.should_retry(norm):
            self.network.zero_grad()
            loss, norm = self._clipped_gradients()
        self.step += 1
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(self.settings, self.step)
            optimizer.step()
            optimizer.zero_grad()
        self.average.update(self.step)
        self.guides.update(self.step)
        return loss.where(norm.isfinite(), torch.nan)

    def _clipped_gradients(self) -> tuple[Tensor, Tensor]:
        """The loss, and the gradients' norm before clipping."""
        loss = self._compute_gradients(self.scale.value if self.scale else 1)
        if self.scale:
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            torch._foreach_div_(gradients, self.scale.value)
        has_foreach = self.team.device.type != "mps"
        return loss, nn.utils.clip_grad_norm_(self.weights, self.settings.max_grad_norm, foreach=has_foreach)

    def _compute_gradients(self, scale: float) -> Tensor:
        team = self.team
        seed_defaults(derive_seed(self.settings.seed, "dropout", self.step, team.index), team.device)
        if self.engine.compiled:
            torch.compiler.cudagraph_mark_step_begin()
        total = torch.zeros((), device=team.device)
        batches = self.batches.draw(self.step)
        for batch in batches:
            more_follow = team.size > 1 and batch is not batches[-1]
            with self.denoiser.network.no_sync() if more_follow else nullcontext():  # type: ignore[operator]
                loss = self._summed_loss(self.denoiser, batch) / self.settings.batch_size
                (loss * (scale * team.size)).backward()  # Gradients are averaged between the processes.
            total += loss.detach()
        return total

    def _summed_loss(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        losses = self.loss(denoiser, batch)
        # A mean would weigh the parts of a batch wrongly.
        if not isinstance(losses, Tensor) or losses.shape != batch.t.shape:
            raise UserError("The loss must return a tensor with one number for each image, as .mean((1, 2, 3)) does.")
        return losses.sum()

    def _try_each_batch_size(self, runnable: nn.Module) -> None:
        """A failure to compile in the middle of a step could not be undone."""
        by_size = {len(batch.t): batch for batch in self.batches.draw(0)}
        for batch in by_size.values():
            self._summed_loss(Denoiser(runnable, self.batches.process), batch).backward()

    def state(self) -> dict[str, Tensor]:
        """Every tensor that the next step depends on, by name."""
        state = prefixed("network", self.network.state_dict())
        state |= prefixed("ema", self.average.state_dict())
        state |= self.guides.state()
        state |= prefixed("scale", self.scale.state()) if self.scale else {}
        for name, weight in self.network.named_parameters():
            for optimizer in self.optimizers:
                state |= prefixed(f"optimizer/{name}", optimizer.state.get(weight, {}))
        return state

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        self.step = step
        self.network.load_state_dict(under("network", state))
        self.average.load_state_dict(under("ema", state))
        self.guides.restore(state)
        if self.scale:
            self.scale.restore(under("scale", state))
        names = {weight: name for name, weight in self.network.named_parameters()}
        for optimizer in self.optimizers:
            for weight in optimizer.param_groups[0]["params"]:
                # Fused Adam walks raw memory, so its moments must be laid out as their weight is.
                optimizer.state[weight] = {
                    key: torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device, copy=True)
                    for key, value in under(f"optimizer/{names[weight]}", state).items()
                }
