"""Named networks, and the recipes that train them."""

from typing import Any, NamedTuple

from ddpm_hf.config.choices import AUTOGUIDANCE_SCALE


class Architecture(NamedTuple):
    side: int
    widths: tuple[int, ...]
    blocks: int = 2
    groups: int = 32
    dropout: float = 0.0
    paper: bool = True


_LARGE = Architecture(256, (128, 128, 256, 256, 512, 512))
NETWORKS = {
    "cifar10": Architecture(32, (128, 256, 256, 256), dropout=0.1),
    "celebahq": _LARGE,
    "lsun": _LARGE,
    # With one channel in a group, GroupNorm would erase the time embedding and the image's mean colour.
    "tiny": Architecture(32, (32, 64, 64), blocks=1, groups=8, paper=False),
    "small": Architecture(32, (64, 128, 128), groups=16, paper=False),
}

_PAPER: dict[str, Any] = {
    "prediction_type": "epsilon",
    "optimizer": "adam",
    "warmup_steps": 5000,
    "decay_after": 0,
    "weight_decay": 0.0,
    "flip": True,
    "stratify": False,
    "noise_levels": "uniform",
    "autoguidance_scale": 1.0,
    "keep_best": False,
    "eval_every": 1000,
}
_PAPER_LARGE = _PAPER | {"learning_rate": 2e-5, "batch_size": 64, "variance_type": "fixed_small"}
_OURS: dict[str, Any] = {
    "prediction_type": "v_prediction",
    "optimizer": "muon",
    "warmup_steps": 20,
    "decay_after": 1000,
    "weight_decay": 0.05,
    "flip": False,
    "stratify": True,
    "noise_levels": "normal",
    "autoguidance_scale": AUTOGUIDANCE_SCALE,
    "keep_best": True,
    "eval_every": 500,
    "variance_type": "fixed_small",
}
_GENTLE = {"optimizer": "adam", "decay_after": 0, "weight_decay": 0.0}
RECIPES: dict[str, dict[str, Any]] = {
    "cifar10": _PAPER
    | {"learning_rate": 2e-4, "batch_size": 128, "variance_type": "fixed_large", "max_steps": 800_000},
    "celebahq": _PAPER_LARGE | {"max_steps": 500_000},
    "lsun": _PAPER_LARGE | {"max_steps": 1_200_000},
    "tiny": _OURS | {"learning_rate": 4e-3, "batch_size": 16, "max_steps": 4000},
    "small": _OURS | {"learning_rate": 2e-3, "batch_size": 32, "max_steps": 20_000},
    "finetune": _OURS | _GENTLE | {"learning_rate": 1e-4, "batch_size": 16, "max_steps": 1000},
}


def is_papers(preset: str | None) -> bool:
    return preset in NETWORKS and NETWORKS[preset].paper
