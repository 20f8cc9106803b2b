"""Dropout for a CPU, where torch spends two random words on each element, and here one word serves four."""

import math

import torch
from torch import Tensor, nn

LEVELS = 2**16


class ThriftyDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * LEVELS)
        if not (self.training and input.is_cpu and input.ndim == 4 and 0 < dropped < LEVELS):
            return super().forward(input)
        count, channels, height, width = input.shape
        kept = _kept([count, height, width, channels], dropped, device=input.device).permute(0, 3, 1, 2)
        return (input * kept).mul_(LEVELS / (LEVELS - dropped))


@torch.library.custom_op("ddpm_hf::dropout_mask", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _kept(shape: list[int], dropped: int, *, device: torch.device) -> Tensor:
    size = math.prod(shape)
    words = torch.empty(math.ceil(size / 4), dtype=torch.int64, device=device).random_(-(2**63), None)
    return words.view(torch.int16)[:size].view(shape) >= dropped - LEVELS // 2


_kept.register_fake(lambda shape, dropped, *, device: torch.empty(shape, dtype=torch.bool, device=device))
