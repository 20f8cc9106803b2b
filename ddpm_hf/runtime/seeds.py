"""Randomness derived from what it is for, so that batch size, process count and restarts cannot change it."""

from collections.abc import Iterable

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ddpm_hf.errors import UserError
from ddpm_hf.runtime.transfer import to_device

Generators = torch.Generator | list[torch.Generator] | None


def derive_seed(seed: int, *purpose: int | str) -> int:
    return xxh3_64_intdigest(repr((seed, *purpose)).encode())


def derive_generator(seed: int, *purpose: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """An independent generator for each purpose, such as ("epoch", 7)."""
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def seed_defaults(seed: int, device: torch.device) -> None:
    """Seed what dropout and new layers draw from. `torch.manual_seed` would also reseed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


def image_generators(seed: int, indices: Iterable[int]) -> list[torch.Generator]:
    """The generators with which `ddpm-hf sample --seed` draws the images at `indices`."""
    # A CPU generator keeps only 32 bits of its seed, so hashing each index would repeat images within 50,000.
    first = derive_seed(seed, "images") >> 1
    return [torch.Generator().manual_seed(first + index) for index in indices]


def draw_seed(generator: torch.Generator | None) -> int:
    """A seed that follows `generator`, or torch's global state if there is none."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))


def noise_like(x: Tensor, generator: Generators) -> Tensor:
    """Standard normal noise, drawn as stock pipelines draw it."""
    if isinstance(generator, list) and len(generator) != len(x):
        raise UserError(f"There are {len(generator)} generators for {len(x)} images. Pass one, or one for each.")
    first = generator[0] if isinstance(generator, list) else generator
    if isinstance(first, int):
        raise UserError(f"A seed goes in a generator: pass torch.Generator().manual_seed({first}).")
    device = first.device if first is not None and first.device.type == "cpu" else x.device
    return to_device(randn_tensor(x.shape, generator, device, x.dtype), x.device)
