"""The pipeline's methods for drawing new images."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from diffusers import ImagePipelineOutput
from torch import Tensor

from ddpm_hf.conditioning import Condition, Labels, is_label_list
from ddpm_hf.config.choices import (
    AUTOGUIDANCE_SCALE,
    FITTED_STEPS,
)
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError, positive_count
from ddpm_hf.images import OutputType, Shape, check_output_type, to_output
from ddpm_hf.pipeline.guide import guide_denoiser
from ddpm_hf.pipeline.saving import PortablePipeline
from ddpm_hf.runtime.seeds import Generators, noise_like
from ddpm_hf.sampling import Autoguidance, Chain, ClassGuidance, SolverOptions, fitting
from ddpm_hf.sampling.chain import counting
from ddpm_hf.sampling.options import Sampler
from ddpm_hf.sampling.tiling import tiled
from ddpm_hf.sampling.timesteps import Grid
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.stock import SATURATED_KEY

StepCallback = Callable[[Any, int, float, dict[str, Any]], dict[str, Any] | None]
MakeGuidance = Callable[[Denoiser], Denoiser]
CALLBACK_TENSORS = ("latents", "pred_original_sample")


class SamplingPipeline(PortablePipeline):
    """Draws images from noise."""

    _callback_tensor_inputs = CALLBACK_TENSORS
    _interrupt = False
    _num_timesteps = 0

    @property
    def interrupt(self) -> bool:
        """Whether a callback has set `_interrupt`, which ends the call with the current state."""
        return self._interrupt

    @property
    def num_timesteps(self) -> int:
        """The number of steps of the latest call."""
        return self._num_timesteps

    def denoiser(self) -> Denoiser:
        """The model as it is now. After `enable_fast_inference`, gradients reach its input but not its weights.

        Returns:
            A `Denoiser`, for a loop of your own.

        Examples:
            >>> pipe.denoiser()(torch.randn(1, *pipe.image_shape), 500).x0
        """
        return Denoiser(self.engine.for_inference(self.unet, self._execution_device), self.process)

    def __call__(
        self,
        batch_size: int | None = None,
        generator: Generators = None,
        num_inference_steps: int | None = None,
        output_type: OutputType = "pil",
        return_dict: bool = True,
        *,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        autoguidance_scale: float | None = None,
        guide: PortablePipeline | None = None,
        guidance: MakeGuidance | None = None,
        height: int | None = None,
        width: int | None = None,
        latents: Tensor | None = None,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = CALLBACK_TENSORS,
    ) -> ImagePipelineOutput | tuple[Any]:
        """Draw images. With no arguments, this is the paper's Algorithm 2.

        Args:
            batch_size: by default 1, or as many as there are latents, generators or classes.
            generator: one, or a list with one for each image.
            num_inference_steps: network evaluations, from 1 to T.
            output_type: "pil", or "np" or "pt" for values in [0, 1].
            return_dict: if false, the result is the tuple `(images,)`.
            sampler: "ancestral", "ddim", "fast", "fitted" or a `Solver` class. By default a stock scheduler that was
                swapped in; failing that, the paper's chain for T steps and "fast" for fewer.
            timesteps: "uniform", "quadratic", "logsnr", "tuned", or a descending list of diffusers' indices.
            eta: the noise of "ddim", from 0 to 1.
            class_labels: a class name or index, or one for each image.
            guidance_scale: above 1, pushes samples towards their class.
            autoguidance_scale: above 1, pushes samples away from those of a weaker model, and 1 turns that off. By
                default it is the model's own for fewer than T steps, and 1 for the whole chain or with class guidance.
            guide: that weaker model, in the place of the one that the run kept. The default scale is then 2.
            guidance: makes a guided denoiser of the model's, as a `Guidance` class does.
            height: of the images, if they are to be larger than the model's own. It then sees overlapping windows of
                them, which suits a model that was trained on patches.
            width: the same.
            latents: the starting noise, standard normal. Larger ones give larger images.
            callback_on_step_end: called as f(pipe, step, timestep, {"latents": x, "pred_original_sample": x̂_0}).
                It may return {"latents": ...} to change the state, or set `pipe._interrupt = True` to stop.
            callback_on_step_end_tensor_inputs: which of those two tensors the callback receives.

        Returns:
            The pictures in `images`, as a list for "pil", (N, H, W, C) for "np", and (N, C, H, W) for "pt".

        Examples:
            >>> pipe(batch_size=4, num_inference_steps=20).images[0].save("sample.png")
        """
        check_output_type(output_type)
        if unknown_names := sorted(set(callback_on_step_end_tensor_inputs) - set(CALLBACK_TENSORS)):
            raise UserError(f"callback_on_step_end_tensor_inputs accepts {CALLBACK_TENSORS}; got {unknown_names}.")
        count = _batch_size(latents, generator, class_labels) if batch_size is None else batch_size
        solving = (num_inference_steps, sampler, timesteps, eta)
        chain = self.chain(count, *solving, class_labels, guidance_scale, guidance, autoguidance_scale, guide)
        if latents is not None and latents.ndim == 4 and height is None and width is None:
            height = max(latents.shape[2], self.image_shape[1])
            width = max(latents.shape[3], self.image_shape[2])
        shape = self.larger_shape(height, width)
        chain = tiled(chain, self.image_shape, shape)
        solver = chain.options.solver(generator)
        x = self.noise(count, generator, latents, shape) * solver.noise_scale
        self._num_timesteps = len(solver.times)
        self._interrupt = False
        for step, state in enumerate(chain.states(x, solver)):
            if callback_on_step_end is not None:
                tensors = {"latents": state.x, "pred_original_sample": state.x0}
                requested_tensors = {name: tensors[name] for name in callback_on_step_end_tensor_inputs}
                changes = callback_on_step_end(self, step, state.t - 1, requested_tensors) or {}
                state.x = changes.get("latents", state.x)
            x = state.x
            if self._interrupt:
                break
        self.maybe_free_model_hooks()
        images = to_output(x, output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def chain(
        self,
        batch_size: int,
        num_inference_steps: int | None = None,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        guidance: MakeGuidance | None = None,
        autoguidance_scale: float | None = 1.0,
        guide: PortablePipeline | None = None,
        input_image: Tensor | None = None,
    ) -> Chain:
        """The model with a choice of how to sample it.

        The arguments are those of `__call__`, but autoguidance is off unless `autoguidance_scale` is given or is None.
        A model of pairs needs `input_image`, a batch on [−1, 1] of the size to draw.
        """
        condition = self.classes.encode(class_labels, positive_count(batch_size))
        if input_image is None:
            self.refuse_pairs()
        else:
            condition |= Condition.of_input(input_image)
        stock = None if isinstance(self.scheduler, DDPMPaperScheduler) else self.scheduler
        options = SolverOptions(
            self.process,
            sampler,
            num_inference_steps,
            timesteps,
            eta,
            fits=self.fits.solvers if sampler == "fitted" else {},
            scheduler=stock,
            device=None if stock is None else self._execution_device,
        )
        scale = autoguidance_scale
        if scale is None:
            scale = self._default_scale(options, guide, guidance_scale)
        if sampler == "fitted" and (guidance_scale != 1 or guidance or guide or scale != self.autoguidance_scale):
            raise UserError("The fitted sampler takes no guidance but the model's own autoguidance. Use fast.")
        denoiser = self._autoguided(scale, guide)
        if guidance_scale != 1:
            if class_labels is None:
                raise UserError("guidance_scale needs a class to guide towards. Give one, or leave the scale at 1.")
            denoiser = ClassGuidance(denoiser, guidance_scale, self.classes.no_class)
        if guidance:
            denoiser = guidance(denoiser)
        return Chain(denoiser, options, condition, self.progress_bar, scale)

    def _default_scale(self, options: SolverOptions, guide: PortablePipeline | None, class_scale: float) -> float:
        if guide is not None:
            return AUTOGUIDANCE_SCALE
        if class_scale > 1:  # The two would multiply, which speckles the pictures.
            return 1.0
        if self.guide is None or len(options.solver().times) >= len(self.process):
            return 1.0
        return self.autoguidance_scale

    def _autoguided(self, scale: float, guide: PortablePipeline | None) -> Denoiser:
        if scale != 1:
            rescale = bool(self.unet.config.get(SATURATED_KEY))
            return Autoguidance(self.denoiser(), guide_denoiser(self, guide), scale, rescale)
        if guide is not None:
            raise UserError("A guide has no effect at an autoguidance scale of 1. Leave one of them out.")
        return self.denoiser()

    def larger_shape(self, height: int | None, width: int | None) -> Shape:
        """That of images with this height and width. A side that is None is the model's own."""
        channels, own_height, own_width = self.image_shape
        shape = (channels, own_height if height is None else height, own_width if width is None else width)
        if shape[1] < own_height or shape[2] < own_width:
            raise UserError(f"The model draws nothing smaller than {own_height}x{own_width}. Ask for a larger size.")
        return shape

    def noise(
        self, count: int, generator: Generators, latents: Tensor | None = None, shape: Shape | None = None
    ) -> Tensor:
        """x_T for `count` images: fresh noise, or `latents` once they are checked."""
        like = torch.empty(positive_count(count), *shape or self.image_shape, device=self._execution_device)
        if latents is None:
            return noise_like(like, generator)
        if latents.shape != like.shape:
            raise UserError(f"latents must have shape {tuple(like.shape)}, not {tuple(latents.shape)}.")
        return latents.to(like)

    def fit_sampler(
        self, steps: int | Sequence[int] = FITTED_STEPS, generator: torch.Generator | None = None
    ) -> dict[int, float]:
        """Fit `sampler="fitted"` to these weights and their guide. It needs no data, and is saved with them.

        The fit suits the precision that the pipeline runs in now, and any finer one.

        Args:
            steps: the numbers of steps to fit for, from 2 to 25.
            generator: draws the noise to fit to.

        Returns:
            Each fit's RMSE (0..255) from the converged images of that noise, by its number of steps.

        Examples:
            >>> pipe.fit_sampler(6)
            >>> pipe(sampler="fitted").images[0]
        """
        steps = sorted(set(torch.as_tensor(steps).flatten().tolist()))
        count = fitting.count_images(self.image_shape)
        labels = self.classes.in_turn(count)  # One fit serves every class.
        in_float32 = copy.copy(self)
        in_float32.engine = self.engine.in_float32()
        chains = [
            pipe.chain(count, class_labels=labels, autoguidance_scale=self.autoguidance_scale)
            for pipe in (in_float32, self)
        ]
        with self.progress_bar(total=fitting.count_evaluations(steps)) as bar:
            exact, chain = (replace(chain, progress=counting(bar.update)) for chain in chains)
            solvers = fitting.fit_solvers(exact, chain, self.noise(count, generator), steps)
        fits = self.fits
        fits.solvers |= solvers
        self.scheduler.register_to_config(**fits.config())
        return {count: fit.error for count, fit in solvers.items()}


def _batch_size(*arguments: Any) -> int:
    """The length of the first argument that has an entry for each image, or 1."""
    for argument in arguments:
        if is_label_list(argument) or getattr(argument, "ndim", 0) > 0:
            return len(argument)
    return 1
