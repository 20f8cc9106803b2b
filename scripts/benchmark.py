"""Time ddpm_hf beside stock and tuned stock diffusers in one run, and print the tables as Markdown."""

import argparse
from pathlib import Path

import diffusers
import torch
from benchmarks import (
    codec,
    denoising,
    learning,
    likelihood,
    loader,
    memorisation,
    restoration,
    sampling,
    solvers,
    training,
)

from ddpm_hf import fast
from ddpm_hf.config.presets import NETWORKS
from ddpm_hf.runtime.hardware import choose_device

SECTIONS = {
    "sampling": sampling.step,
    "fidelity": sampling.fidelity,
    "solvers": solvers.matching,
    "training": training.step,
    "pictures": learning.pictures,
    "learning": learning.learning,
    "likelihood": likelihood.estimator,
    "denoising": denoising.compare_noise_kinds,
    "restoration": restoration.methods,
    "codec": codec.sizes,
    "codec-time": codec.times,
    "memorisation": memorisation.calibration,
    "loader": loader.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--device", type=choose_device, default="auto", help="cpu, cuda and so on")
    parser.add_argument("--batch-size", type=int, default=16, help="images in a step")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds, of which the median counts")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="try torch.compile")
    parser.add_argument("--int8", action=argparse.BooleanOptionalAction, default=True, help="try int8")
    parser.add_argument("--steps", type=int, default=4, help="sampling or training steps in a round")
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="the pipeline to sample")
    parser.add_argument("--presets", nargs="+", choices=NETWORKS, help="networks in the place of a section's own")
    parser.add_argument("--dataset", default="uoft-cs/cifar10", help="CIFAR-10")
    parser.add_argument("--keep", type=Path, help="a folder that keeps our models, and stock's results between runs")
    options = parser.parse_args()
    diffusers.utils.logging.disable_progress_bar()
    processor = f"{torch.cpu.get_capabilities().get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()})"
    runtime = fast.Engine.fastest(options.device)
    print(
        f"{processor}, {torch.get_num_threads()} threads; torch {torch.__version__}, diffusers {diffusers.__version__}"
    )
    print(f"ddpm_hf runs on {runtime}.")
    for name in options.only:
        print(f"\n{SECTIONS[name].__doc__}\n", flush=True)
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
