"""The model: a network, read through the process that it was trained on."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ddpm_hf.conditioning import INPUT_IMAGE, UNCONDITIONAL, Condition
from ddpm_hf.errors import UserError
from ddpm_hf.process import Prediction, Process


class Denoiser(nn.Module):
    """Estimates x_0 from x_t (eq. 15). Sampling, the likelihood and training all call a network through this.

    Args:
        network: any module that is called as `network(x, index, **inputs)`. `x` has the shape (batch, ...), `index`
            has diffusers' index t − 1 for each sample, and `inputs` are those of the condition. It returns a tensor
            of x's shape, or an object whose `sample` is one. A learned variance doubles the second dimension.
        process: the schedule, and what the network predicts. By default the paper's, with ε and no clipping.

    Examples:
        >>> denoiser = Denoiser(network, Process(prediction_type="v_prediction"))
        >>> denoiser(torch.randn(4, 2), 500).x0
    """

    def __init__(self, network: nn.Module, process: Process | None = None) -> None:
        super().__init__()
        self.network = network
        self.process = Process() if process is None else process
        if self.process.grid is not None:
            raise UserError("A denoiser takes the whole process, and not a solver's. Use replace(process, grid=None).")

    def forward(self, xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
        """The unclipped x̂_0. Gradients and dropout are as the caller has set them.

        Args:
            xt: a batch of noisy samples.
            t: the paper's timestep, from 1 to T. It is one number, or a tensor with an integer for each sample.
            condition: the network's other inputs, on the device of `xt`.
        """
        self._check_time(t)
        condition.check_rows(len(xt))
        # A Python number would be uploaded at each step, and compiled again for each value.
        index = t - 1 if isinstance(t, Tensor) else torch.full((), t - 1, device=xt.device)
        inputs = dict(condition.inputs)
        x = torch.cat([xt, inputs.pop(INPUT_IMAGE).to(xt.dtype)], 1) if INPUT_IMAGE in inputs else xt
        output = call_network(self.network, x, index.expand(len(xt)), inputs)
        precise = output.to(torch.promote_types(xt.dtype, torch.float32))
        nearest = t if isinstance(t, Tensor) else round(t)  # Some stock solvers stop between timesteps.
        return self.process.predict(precise, xt, nearest, clip=False)

    def for_inference(self) -> Callable[..., Prediction]:
        """This denoiser with no dropout and no gradients. Each call leaves the layers in the modes that they had."""
        training = [layer for layer in self.modules() if layer.training]

        @torch.no_grad()
        def call(xt: Tensor, t: float | Tensor, condition: Condition = UNCONDITIONAL) -> Prediction:
            for layer in training:
                layer.training = False
            try:
                x0, variance_output = self(xt, t, condition)
                return Prediction(x0.detach(), variance_output)  # Guidance may have turned gradients on.
            finally:
                for layer in training:
                    layer.training = True

        return call

    def _check_time(self, t: float | Tensor) -> None:
        if isinstance(t, Tensor) and t.is_floating_point():
            raise UserError(f"A tensor of t holds integers from 1 to {len(self.process)}, and this one is {t.dtype}.")
        times = torch.as_tensor(t)
        # On a GPU the check would stall the loop.
        if times.is_cpu and not 1 <= round(float(times.min())) <= round(float(times.max())) <= len(self.process):
            raise UserError(f"t runs from 1 to {len(self.process)}, as in the paper. Add 1 to diffusers' index.")


def call_network(network: nn.Module, x: Tensor, index: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    output = network(x, index, **inputs)
    return output if isinstance(output, Tensor) else output.sample
