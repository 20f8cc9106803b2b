"""Convolutions for inference on an x86 processor, whose filters oneDNN packs once, and not at each call."""

from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ddpm_hf.fast.layers.conditions import is_transformed
from ddpm_hf.fast.layers.winograd import MIN_FORWARD_CHANNELS, WinogradConv2d, empty_images
from ddpm_hf.runtime.hardware import CPU, has_bf16
from ddpm_hf.storage.identity import memory_digest

type Packing = tuple[Tensor, Tensor]
_ALIVE: WeakValueDictionary[int, Filters] = WeakValueDictionary()


class Filters:
    """Those of `layer` in `dtype`. They are packed when they are first used, so that idle ones take no memory."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype) -> None:
        self.weight = layer.weight.detach()
        self.bias = cast(Tensor, layer.bias).detach()
        self.stride = list(layer.stride)
        self.padding = [int(side) for side in layer.padding]
        self.form = (self.padding, self.stride, [1, 1], 1)  # The last two are the dilation and the groups.
        self.dtype = dtype
        # A processor without bf16 gets the same numbers from rounded operands in float32.
        self.working_type = dtype if has_bf16(CPU) else torch.float32
        self._start()

    def _start(self) -> None:
        self.packed: dict[torch.Size, Packing] = {}
        self.digest: str | None = None
        """Of the weights that `packed` was made from."""
        # A compiled graph takes a tensor as an input, so one graph serves every network of its shape.
        self.key = torch.tensor(id(self))
        _ALIVE[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": {}}  # oneDNN's tensors cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @classmethod
    def of(cls, layer: nn.Conv2d, dtype: torch.dtype, earlier: Filters | None) -> Filters:
        """Keeps what `earlier` packed, if from the same values. A change through `.data` leaves no other trace."""
        filters = cls(layer, dtype)
        if earlier and earlier.packed and (earlier.dtype, earlier.digest) == (dtype, filters._current_digest()):
            filters.packed, filters.digest = earlier.packed, earlier.digest
        return filters

    def _current_digest(self) -> str:
        return memory_digest([self.weight, self.bias])

    def suit(self, layer: WinogradConv2d, x: Tensor, zoom: int = 1) -> bool:
        """Whether to use them in the place of the layer's own way."""
        is_wide = min(layer.weight.shape[:2]) >= MIN_FORWARD_CHANNELS
        return not (is_transformed(x) or (is_wide and layer.suits_winograd(x, zoom)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._opaque(x.to(self.dtype), [], self.dtype)

    def _opaque(self, x: Tensor, more: list[Tensor], dtype: torch.dtype) -> Tensor:
        """`convolve`, as an operator that the compiler leaves whole."""
        if not torch.compiler.is_compiling():
            return self.convolve(x, *more)
        forms = zip(x.shape[2:], self.padding, self.weight.shape[2:], self.stride, strict=True)
        sides = [(side + 2 * padding - size) // stride + 1 for side, padding, size, stride in forms]
        return _convolve(x, more, self.key, [len(self.weight), *sides], dtype)

    def convolve(self, x: Tensor, *more: Tensor) -> Tensor:
        x = x.to(self.working_type).contiguous(memory_format=torch.channels_last)
        weight, bias = self._packed_for(x)
        y = torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *self.form, "none", [], "")
        return y.to(self.dtype)

    def _packed_for(self, x: Tensor) -> Packing:
        """The best packing depends on the input's shape. Two are kept, as a batch may end in a shorter part."""
        packing = self.packed.get(x.shape)
        if packing is None:
            packing, digest = self._pack(list(x.shape)), self._current_digest()
            latest = list(self.packed.items())[-1:] if digest == self.digest else []
            self.packed, self.digest = dict(latest) | {x.shape: packing}, digest
        return packing

    def _pack(self, shape: list[int]) -> Packing:
        weight, bias = (tensor.to(self.dtype).to(self.working_type) for tensor in (self.weight, self.bias))
        weight = weight.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self.form, shape), bias.clone()


@torch.library.custom_op("ddpm_hf::packed_convolution", mutates_args=())
def _convolve(x: Tensor, more: list[Tensor], key: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return _ALIVE[int(key)].convolve(x, *more)


_convolve.register_fake(lambda x, more, key, shape, dtype: empty_images(len(x), shape, dtype))


class PackedConv2d(WinogradConv2d):
    filters: Filters

    def forward(self, input: Tensor) -> Tensor:
        return self.filters(input) if self.filters.suit(self, input) else super().forward(input)
