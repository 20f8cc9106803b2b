"""How close each sampler comes to the converged solution, and how soon ours match the best stock one."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import Tensor

from benchmarks.harness import Contenders, Work, kept, racing, ratios, table
from benchmarks.sampling import load, paths
from benchmarks.stock import StockSampler, Tuning, tunings
from ddpm_hf import DDPMPaperPipeline, fast
from ddpm_hf.config.choices import SamplerName
from ddpm_hf.fast.twin import inference_twin
from ddpm_hf.runtime.precision import full_float32
from ddpm_hf.sampling.timesteps import timestep_grid

SEEDS = 32
# For each number of stock's evaluations, the numbers of ours that are fitted and tried against it.
TRIED = {10: (5, 6), 20: (12, 13)}
# The best of a wider trial: a scheduler, its settings, and a grid if it is given one.
STOCK: dict[str, tuple[Any, dict[str, Any], str | None]] = {
    "UniPC": (UniPCMultistepScheduler, {}, None),
    "UniPC, Karras grid": (UniPCMultistepScheduler, {"use_karras_sigmas": True}, None),
    "DPM-Solver++ 3, Karras grid": (DPMSolverMultistepScheduler, {"solver_order": 3, "use_karras_sigmas": True}, None),
}
CONVERGED = (DPMSolverMultistepScheduler, {"solver_order": 3}, "quadratic")


def matching(options: Namespace) -> None:
    """RMSE (0..255) from the converged float32 images of 32 unseen seeds, and the time to match stock's least."""
    pipe = load(options.model, options.device, "fp32")
    noise = torch.randn(SEEDS, *pipe.image_shape, generator=torch.Generator().manual_seed(2020))
    sampler = StockSampler(options.model, options.device, Tuning())
    # These runs are not timed, so they may as well be quick.
    sampler.unet = inference_twin(sampler.unet)

    def solve(draw: Callable[[Tensor], Tensor]) -> Tensor:
        with full_float32(options.device):
            return 255 * torch.cat([draw(part).cpu() for part in noise.split(options.batch_size)])

    def stock_images(name: str, solver: Any, steps: int) -> Tensor:
        return kept(
            options.keep,
            f"{pipe.record.weights}-{name}",
            lambda: solve(partial(sampler, **_arguments(pipe, solver, steps))),
        )

    def error(images: Tensor) -> float:
        return float((images - converged).square().mean().sqrt())

    converged = stock_images(f"converged-{SEEDS}", CONVERGED, 100)
    errors = {
        name: {steps: error(stock_images(f"{name}-{steps}-{SEEDS}", solver, steps)) for steps in TRIED}
        for name, solver in STOCK.items()
    }
    rows = [[f"Stock {name}", *(f"{value:.2f}" for value in row.values())] for name, row in errors.items()]
    rows += [["`fast`", *(f"{error(solve(partial(_draw, pipe, 'fast', steps))):.2f}" for steps in TRIED)]]
    table(["Sampler", *(f"{steps} evaluations" for steps in TRIED)], rows)

    best = {steps: min(errors, key=lambda name: errors[name][steps]) for steps in TRIED}
    pipe.enable_fast_inference()
    pipe.fit_sampler([steps for counts in TRIED.values() for steps in counts], torch.Generator().manual_seed(0))
    fitted = {steps: error(solve(partial(_draw, pipe, "fitted", steps))) for each in TRIED.values() for steps in each}
    table(["Evaluations", *map(str, fitted)], [["`fitted`", *(f"{value:.2f}" for value in fitted.values())]])

    with TemporaryDirectory() as folder:
        pipe.save_pretrained(folder)
        contenders: Contenders = {name: partial(_stock, options, tuning) for name, tuning in tunings(options).items()}
        contenders |= {
            name: partial(_ours, options, folder, compiled)
            for name, (precision, compiled) in paths(options).items()
            if precision == "auto"  # The errors above are those of this precision.
        }
        with racing(contenders, options.rounds) as race:
            for theirs, name in best.items():
                steps = min((steps for steps in fitted if fitted[steps] <= errors[name][theirs]), default=None)
                print(f"Stock {name} at {theirs} evaluations is matched by `fitted` at {steps or 'none of these'}.\n")
                if steps:
                    results = race(noise[: options.batch_size], _arguments(pipe, STOCK[name], theirs), steps)
                    ratios(results, "ms an image", 1000 / options.batch_size)


def _arguments(pipe: DDPMPaperPipeline, solver: Any, steps: int) -> dict[str, Any]:
    kind, settings, grid = solver
    if grid is None:
        return {"kind": kind, "settings": settings, "num_inference_steps": steps}
    return {
        "kind": kind,
        "settings": settings,
        "timesteps": [t - 1 for t in timestep_grid(pipe.process, steps, grid)[::-1]],
    }


def _draw(pipe: DDPMPaperPipeline, sampler: SamplerName, steps: int, noise: Tensor) -> Tensor:
    return pipe(latents=noise, num_inference_steps=steps, sampler=sampler, output_type="pt")[0]


def _stock(options: Namespace, tuning: Tuning) -> Work:
    sampler = StockSampler(options.model, options.device, tuning)
    return lambda noise, arguments, _: sampler(noise, **arguments)


def _ours(options: Namespace, folder: str, compile: fast.Compiled) -> Work:
    pipe = load(folder, options.device, compile=compile)
    return lambda noise, _, steps: _draw(pipe, "fitted", steps, noise)
