"""How networks are to run, and the one conversion that makes them run so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn

from ddpm_hf.config.choices import Precision
from ddpm_hf.errors import UserError
from ddpm_hf.fast.calling import ForInference, InPrecision
from ddpm_hf.fast.compiling import Compiled, can_compile, compile_options, is_compile_failure, report_failure
from ddpm_hf.fast.packing import Packer
from ddpm_hf.fast.twin import inference_twin, is_tunable, lay_out, training_twin
from ddpm_hf.runtime.allocator import keep_freed_memory
from ddpm_hf.runtime.hardware import CPU, is_x86
from ddpm_hf.runtime.precision import choose_precision, half_type


@dataclass
class Engine:
    """With no arguments, it runs a network as it is."""

    device: torch.device = CPU
    """The one that it was chosen for."""
    precision: Precision = "fp32"
    compiled: Compiled = False
    tuned: bool = False
    """Whether a U-Net gets the device's fastest layout and kernels."""
    _packer: Packer = field(default_factory=Packer, init=False, repr=False, compare=False)

    @classmethod
    def fastest(cls, device: torch.device, precision: Precision = "auto", compile: Compiled = False) -> Engine:
        if compile == "graphs" and device.type != "cuda":
            raise UserError("CUDA graphs need a CUDA device. Compile without them.")
        if device.type == "cpu":
            keep_freed_memory()
        compiles = compile and can_compile(device)
        return cls(device, choose_precision(device, precision), compile if compiles else False, tuned=True)

    def __str__(self) -> str:
        parts = [torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type]
        parts.append(self.precision)
        if self.tuned and self.layout(self.device) == torch.channels_last:
            parts.append("channels-last")
        if self.tuned and (self.device.type, self.precision) == ("cpu", "fp32"):
            parts.append("Winograd convolutions")
        if self.compiled:
            parts.append("compiled with CUDA graphs" if self.compiled == "graphs" else "compiled")
        return ", ".join(parts)

    def layout(self, device: torch.device) -> torch.memory_format:
        """Apple's GPUs are best tested in torch's default, and CUDA's uncompiled GroupNorm takes no other."""
        is_default = device.type == "mps" or (device.type == "cuda" and not self.compiled)
        return torch.contiguous_format if is_default else torch.channels_last

    def lay_out(self, network: nn.Module) -> None:
        """Put the filters in this engine's layout, which spares a twin a copy. They must not be the caller's."""
        if is_tunable(network):
            lay_out(network, self.layout(self.device))

    def suited_to(self, network: nn.Module) -> Engine:
        if is_tunable(network):
            return self
        if self.precision == "int8":
            raise UserError(
                f"int8 is for a UNet2DModel, and this is a {type(network).__name__}. Use the precision auto."
            )
        return Engine(self.device, self.precision, self.compiled)

    def in_float32(self) -> Engine:
        return self if self.precision == "fp32" else Engine(self.device, tuned=self.tuned)

    def for_inference(self, network: ModelMixin, device: torch.device) -> nn.Module:
        """What to call for `network` as it is now, on the `device` where it is now."""
        dtype = network.dtype
        is_offloaded = hasattr(network, "_hf_hook")  # Its hooks move the original's weights, and not a twin's.
        if self.tuned and is_tunable(network) and not is_offloaded:
            network = inference_twin(network, half_type(device, self.precision))
            if is_x86(device):
                self._packer.pack(network, self.precision)
            lay_out(network, self.layout(device))
        return ForInference(network, dtype, self)

    def for_training(self, network: nn.Module, trial: Callable[[nn.Module], None]) -> nn.Module:
        """What to call to train the weights of `network`. If `trial` fails to compile, this engine stops compiling."""
        if self.compiled:
            twin = training_twin(network) if self.tuned else network
            view: Any = torch.compile(twin, **compile_options(self.compiled))
            compiled = InPrecision(view, self.precision)
            with self.trying_to_compile():
                trial(compiled)
            network.zero_grad()
            if self.compiled:
                return compiled
        return InPrecision(training_twin(network) if self.tuned else network, self.precision)

    @contextmanager
    def trying_to_compile(self) -> Iterator[None]:
        """If compiling fails in the block, say so, go on after it, and compile no more."""
        try:
            yield
        except RuntimeError as error:
            if not is_compile_failure(error):
                raise
            report_failure(error)
            self.compiled = False
