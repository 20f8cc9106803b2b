"""Stock diffusers, as its docs and its example script use it, and as an expert would tune it."""

from argparse import Namespace
from typing import Any, NamedTuple

import torch
from diffusers import DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch import Tensor
from torch._inductor import config as inductor
from torch.nn.functional import mse_loss

from ddpm_hf import PaperUNet, fast
from ddpm_hf.config.choices import Precision
from ddpm_hf.data import ImageSet
from ddpm_hf.images import to_unit
from ddpm_hf.runtime.precision import HALF_TYPES, autocast, choose_precision

RUN_STEPS, WARMUP_STEPS, EXAMPLE_RATE = 1000, 50, 1e-4


class Tuning(NamedTuple):
    precision: Precision = "fp32"
    tuned: bool = False
    compiled: bool = False

    def apply(self, unet: UNet2DModel, frozen: bool) -> None:
        if self.tuned:
            unet.to(memory_format=torch.channels_last)
            torch.backends.cudnn.benchmark = True
        if self.compiled:
            inductor.freezing = frozen  # As an option of compile, it would come too late to have an effect.
            unet.compile(**fast.compile_options("graphs" if unet.device.type == "cuda" else True))


def tunings(options: Namespace) -> dict[str, Tuning]:
    """Stock, then what an expert would try."""
    precision = choose_precision(options.device)
    name = "Stock, channels-last" if precision == "fp32" else f"Stock, {precision}, channels-last"
    compiled = {f"{name}, compiled": Tuning(precision, True, True)} if options.compile else {}
    return {"Stock": Tuning(), name: Tuning(precision, True)} | compiled


class StockSampler:
    """`DDPMPipeline`'s loop, which the pipeline itself cannot run with every scheduler."""

    def __init__(self, model: str, device: torch.device, tuning: Tuning) -> None:
        self.dtype = HALF_TYPES.get(tuning.precision, torch.float32)
        pipe = DDPMPipeline.from_pretrained(model, dtype=self.dtype).to(device)
        self.unet, self.config, self.device = pipe.unet, pipe.scheduler.config, device
        tuning.apply(self.unet, frozen=True)

    @torch.no_grad()
    def __call__(self, x: Tensor, kind: Any, settings: dict[str, Any], **grid: Any) -> Tensor:
        scheduler, x = kind.from_config(self.config, **settings), x.to(self.device)
        scheduler.set_timesteps(**grid)
        for t, on_device in zip(scheduler.timesteps, scheduler.timesteps.to(self.device), strict=True):
            output = self.unet(x.to(self.dtype).contiguous(), on_device.clone()).sample
            x = scheduler.step(output.float(), t, x).prev_sample
        return (x / 2 + 0.5).clamp(0, 1)


class StockTrainer:
    """The example script's step: AdamW on a cosine schedule, clipping and a moving average."""

    def __init__(
        self, preset: str, images: ImageSet, options: Namespace, tuning: Tuning, rate: float = EXAMPLE_RATE
    ) -> None:
        torch.manual_seed(0)
        self.unet = UNet2DModel.from_config(PaperUNet.from_preset(preset).config).to(options.device)
        tuning.apply(self.unet, frozen=False)
        self.images, self.options, self.tuning, self.scheduler = images, options, tuning, DDPMScheduler()
        self.weights = weights = list(self.unet.parameters())
        self.optimizer = torch.optim.AdamW(weights, rate, (0.95, 0.999), weight_decay=1e-6, fused=tuning.tuned or None)
        self.schedule = get_cosine_schedule_with_warmup(self.optimizer, WARMUP_STEPS, RUN_STEPS)
        self.scaler = torch.amp.GradScaler(options.device.type, enabled=tuning.precision == "fp16")
        self.average = EMAModel(weights, use_ema_warmup=True, power=0.75, foreach=tuning.tuned)

    def advance(self) -> None:
        chosen = torch.randint(len(self.images), (self.options.batch_size,))
        x0 = to_unit(self.images[chosen.numpy()]).to(self.options.device, non_blocking=True)
        noise, t = torch.randn_like(x0), torch.randint(1000, (len(x0),), device=x0.device)
        with autocast(x0.device, self.tuning.precision):
            output = self.unet(self.scheduler.add_noise(x0, noise, t), t).sample
        self.scaler.scale(mse_loss(output.float(), noise)).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.average.step(self.weights)
