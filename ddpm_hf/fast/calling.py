"""Networks as an engine hands them out: called as `Denoiser` calls any, and giving float32."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from ddpm_hf.config.choices import Precision
from ddpm_hf.denoiser import call_network
from ddpm_hf.fast.compiling import Compiled, compile_options
from ddpm_hf.fast.twin import is_tunable
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.precision import autocast
lazy from ddpm_hf.fast.engine import Engine


class InPrecision(nn.Module):
    def __init__(self, network: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.network = network
        self.precision = precision

    def forward(self, x: Tensor, index: Tensor, **inputs: Tensor) -> Tensor:
        with autocast(x.device, self.precision):
            return call_network(self.network, x, index, inputs).float()


class ForInference(nn.Module):
    """Calls a network as stock pipelines do, on as many images at a time as suit it."""

    def __init__(self, network: nn.Module, dtype: torch.dtype, engine: Engine) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype
        self.engine = engine
        self.first_size = 0
        self.takes_many_timesteps = True if is_tunable(network) else None
        """None until it is known."""

    def forward(self, x: Tensor, index: Tensor, **inputs: Tensor) -> Tensor:
        self.first_size = self.first_size or len(x)
        # A job's last, short batch would not repay a compilation of its own.
        may_compile = len(x) >= self.first_size
        x = x.to(self.dtype)
        is_one_timestep = index.stride(0) == 0
        # A CPU is fastest on as many images as its cache holds.
        size = batch_size_for(x.shape[1:], x.device) if x.is_cpu else len(x)
        if not (is_one_timestep or self._takes_many_timesteps(x, index, inputs)):
            size = 1
            is_one_timestep = True
        outputs = []
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            part_index = index[start] if is_one_timestep else index[rows]
            part_inputs = {name: tensor[rows] for name, tensor in inputs.items()}
            outputs.append(self._call(x[rows].contiguous(), part_index, part_inputs, may_compile))
        return torch.cat(outputs).float()  # A copy, since a CUDA graph writes each output over the last.

    def _takes_many_timesteps(self, x: Tensor, index: Tensor, inputs: Mapping[str, Tensor]) -> bool:
        """A network that was written for stock pipelines may never have met more than one."""
        if self.takes_many_timesteps is None:
            # A count that is none of the image's sides, so that a vector of timesteps cannot broadcast by chance.
            count = next(count for count in range(2, x.ndim + 2) if count not in x.shape[1:])
            rows = torch.zeros(count, dtype=torch.long, device=x.device)
            try:
                self._call(x[rows], index[rows], {name: tensor[rows] for name, tensor in inputs.items()}, False)
                self.takes_many_timesteps = True
            except RuntimeError, TypeError, ValueError:
                self.takes_many_timesteps = False
        return self.takes_many_timesteps

    def _call(self, x: Tensor, index: Tensor, inputs: Mapping[str, Tensor], may_compile: bool) -> Tensor:
        with autocast(x.device, self.engine.precision):
            if self.engine.compiled and may_compile:
                torch.compiler.cudagraph_mark_step_begin()
                with self.engine.trying_to_compile():
                    return _compiled_call(self.engine.compiled)(self.network, x, index.clone(), inputs)
            return call_network(self.network, x, index, inputs)


@cache
def _compiled_call(compiled: Compiled) -> Callable[..., Tensor]:
    return torch.compile(call_network, **compile_options(compiled))
