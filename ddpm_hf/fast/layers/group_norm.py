"""GroupNorm that keeps its input channels-last, and is fast in that layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# A group of this many channels fills a vector register.
WIDE_GROUP = 16


class ChannelsLastGroupNorm(nn.GroupNorm):
    """For a layer with a weight and a bias."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 3 and input.stride(1) == 1:  # Attention's tokens, which torch would transpose twice.
            return self.forward(input.mT[:, None].permute(0, 3, 1, 2))[:, :, 0]
        if input.ndim == 4 and torch.compiler.is_compiling():
            return self._for_compiler(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        is_slow = input.is_cpu and input.dtype == torch.bfloat16 and self.num_channels < WIDE_GROUP * self.num_groups
        is_training = self.weight.requires_grad and input.requires_grad
        if is_slow and is_training and input.ndim == 4 and input.is_contiguous(memory_format=torch.channels_last):
            return _GroupNorm.apply(input, self.weight, self.bias, self.num_groups, self.eps)
        return super().forward(input)

    def _for_compiler(self, images: Tensor) -> Tensor:
        """Two sums for each channel and one multiply-add, which read memory in order and fuse with their neighbours."""
        x = images.float()
        origin = x[:, :1, :1].detach()  # Sums about zero would lose the variance of a channel with a large mean.
        # A stack is stored, so here each line is summed while it is in the cache.
        lines = torch.stack([(x - origin).mean(2, True), (x - origin).square().mean(2, True)])
        shift, square = lines.mean(2, True)
        variance = square - shift.square()
        grouped = (len(x), self.num_groups, -1)
        means = (origin + shift).view(grouped)
        mean = means.mean(2, True)
        spread = (variance.view(grouped) + (means - mean).square()).mean(2, True)
        gain = self.weight.view(grouped[1:]) * (spread + self.eps).rsqrt()
        offset = self.bias.view(grouped[1:]) - mean * gain
        gain, offset = torch.stack([gain, offset]).view(2, len(x), 1, 1, -1)  # And these are not made for each pixel.
        return (x * gain + offset).to(images.dtype)


class _GroupNorm(torch.autograd.Function):
    """In bf16 on a CPU, torch's own backward pass is slow on narrow groups of channels."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        count, channels, height, width = x.shape
        y, mean, inverse_std = torch.native_group_norm(x, weight, bias, count, channels, height * width, groups, eps)
        context.save_for_backward(x, weight, mean, inverse_std)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Two sums for each channel give dx = a · dy + b · (x − mean) + c."""
        x, weight, mean, inverse_std = context.saved_tensors
        count, channels, height, width = x.shape
        grouped = (count, mean.shape[1], -1)
        inverse_std = inverse_std.view(grouped)
        gain = weight.view(grouped[1:]) * inverse_std

        def each_channel(values: Tensor) -> Tensor:
            return values.expand_as(gain).reshape(count, channels, 1, 1).to(x.dtype)

        centred = x - each_channel(mean.view(grouped))
        d_bias = dy.sum((2, 3)).view(grouped).to(weight.dtype)
        d_weight = (dy * centred).sum((2, 3)).view(grouped) * inverse_std
        slope = -(d_weight * gain).mean(2, keepdim=True) * inverse_std / (height * width)
        offset = -(d_bias * gain).mean(2, keepdim=True) / (height * width)
        dx = centred.mul_(each_channel(slope)).addcmul_(dy, each_channel(gain)).add_(each_channel(offset))
        return dx, d_weight.sum(0).flatten(), d_bias.sum(0).flatten(), None, None
