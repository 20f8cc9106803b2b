"""The estimate of the bound against its full sum."""

from argparse import Namespace
from statistics import median

from benchmarks.harness import seconds, table
from benchmarks.sampling import load
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data import load_images
from ddpm_hf.runtime.seeds import derive_generator


def estimator(options: Namespace) -> None:
    """Bits/dim of the first CIFAR-10 test image, with the same noise at each timestep."""
    pipe, scores = load(options.model, options.device), {}
    image = load_images(SourceSettings(dataset=options.dataset), shape=pipe.image_shape, limit=1)

    def timed(exact: bool) -> float:
        return seconds(lambda: scores.update({exact: pipe.bits_per_dim(image, derive_generator(0), exact=exact).mean}))

    timed(False)
    before = [timed(False) for _ in range(options.rounds)]
    full = timed(True)
    estimate = median(before + [timed(False) for _ in range(options.rounds)])
    rows = [
        ["Full sum", f"{scores[True]:.4f}", f"{full:.1f}", "1x"],
        ["Estimate", f"{scores[False]:.4f}", f"{estimate:.2f}", f"{full / estimate:.1f}x"],
    ]
    table(["", "Bits/dim", "Seconds", "Speed"], rows)
