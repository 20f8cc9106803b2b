"""A sampling step on each fast path: its time, and what it does to the images."""

from argparse import Namespace
from functools import partial
from tempfile import TemporaryDirectory

import torch
from diffusers import DDPMScheduler

from benchmarks.harness import Contenders, Work, racing, ratios, table
from benchmarks.stock import StockSampler, Tuning, tunings
from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, PaperUNet, evaluate, fast
from ddpm_hf.config.choices import Precision
from ddpm_hf.runtime.hardware import is_x86
from ddpm_hf.runtime.precision import choose_precision, full_float32
from ddpm_hf.unet import image_shape


def load(
    model: str, device: torch.device, precision: Precision | None = "auto", compile: fast.Compiled = False
) -> DDPMPaperPipeline:
    """With no precision, off the fast path."""
    pipe = DDPMPaperPipeline.from_pretrained(model).to(device)
    pipe.set_progress_bar_config(disable=True)
    if precision:
        pipe.enable_fast_inference(precision, compile)
    return pipe


def paths(options: Namespace) -> dict[str, tuple[Precision, fast.Compiled]]:
    """The arguments of `enable_fast_inference`, by name."""
    paths: dict[str, tuple[Precision, fast.Compiled]] = {"ddpm_hf": ("auto", False)}
    if options.compile:
        paths["ddpm_hf, compiled"] = ("auto", True)
    if options.compile and options.device.type == "cuda":
        paths["ddpm_hf, CUDA graphs"] = ("auto", "graphs")
    if options.int8 and is_x86(options.device):
        paths["ddpm_hf, int8, compiled" if options.compile else "ddpm_hf, int8"] = ("int8", options.compile)
    return paths


def step(options: Namespace) -> None:
    """One step of ancestral sampling."""
    if not options.presets:
        return _race(options)
    for preset in options.presets:
        print(f"`{preset}`\n")
        with TemporaryDirectory() as folder:
            DDPMPaperPipeline(PaperUNet.from_preset(preset), DDPMPaperScheduler()).save_pretrained(folder)
            _race(Namespace(**vars(options) | {"model": folder}))


def _race(options: Namespace) -> None:
    contenders: Contenders = {name: partial(_stock, options, tuning) for name, tuning in tunings(options).items()}
    contenders |= {name: partial(_ours, options, *path) for name, path in paths(options).items()}
    with racing(contenders, options.rounds) as race:
        ratios(race(), "ms an image", 1000 / options.batch_size / options.steps)


def _stock(options: Namespace, tuning: Tuning) -> Work:
    sampler = StockSampler(options.model, options.device, tuning)
    noise = torch.randn(options.batch_size, *image_shape(sampler.unet.config))
    return partial(sampler, noise, DDPMScheduler, {}, num_inference_steps=options.steps)


def _ours(options: Namespace, precision: Precision, compile: fast.Compiled) -> Work:
    pipe = load(options.model, options.device, precision, compile)
    return partial(pipe, options.batch_size, None, options.steps, "pt", sampler="ancestral")


def fidelity(options: Namespace) -> None:
    """PSNR from float32 for 16 images of 20 DDIM steps, and in brackets the worst image's. KID for 128 of 10 steps."""

    def draw(pipe: DDPMPaperPipeline) -> torch.Tensor:
        return pipe(16, torch.Generator().manual_seed(2020), 20, "pt", sampler="ddim")[0]

    def row(precision: Precision) -> list[str]:
        pipe = load(options.model, options.device, precision)
        squared = (draw(pipe) - exact).square().mean((1, 2, 3))
        extractor = "facebook/dinov2-small"
        report, _ = evaluate(pipe, options.dataset, num_images=128, steps=10, max_reference=256, extractor=extractor)
        psnr = f"{-10 * squared.mean().log10():.1f} dB ({-10 * squared.max().log10():.1f})"
        return [precision, psnr, f"{report['kid']:.2f} ± {report['spreads']['kid']:.2f}"]

    with full_float32(options.device):
        exact = draw(load(options.model, options.device, None))
    precisions: list[Precision] = ["fp32", "bf16", choose_precision(options.device)]
    if options.int8 and is_x86(options.device):
        precisions.append("int8")
    table(["Fast path", "PSNR", "KID"], map(row, dict.fromkeys(precisions)))
