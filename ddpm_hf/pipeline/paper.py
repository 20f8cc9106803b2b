"""The public object: its bases sample, restore and compress, and it adds the experiments and the likelihood."""

from collections.abc import Callable, Sized
from dataclasses import replace

import torch
from torch import Tensor

from ddpm_hf import likelihood
from ddpm_hf.conditioning import Condition, Labels, is_label_list, plain_labels
from ddpm_hf.config.choices import (
    BOUND_EVALUATIONS,
    BoundVariance,
)
from ddpm_hf.config.documenting import with_help_of
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError
from ddpm_hf.images import ImageLike, Panel, to_pixels, to_unit
from ddpm_hf.pipeline.compressing import CompressingPipeline
from ddpm_hf.pipeline.sampling import MakeGuidance, SamplingPipeline
from ddpm_hf.process import Process
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.runtime.team import Team
from ddpm_hf.sampling import experiments
from ddpm_hf.sampling.experiments import Times
from ddpm_hf.sampling.options import Sampler
from ddpm_hf.sampling.timesteps import Grid
from ddpm_hf.storage.stock import WINDOW_KEY

# Importing `datasets` takes a second that sampling should not pay.
lazy from ddpm_hf.data import ImageSet, strict_examples
lazy from ddpm_hf.data.examples import with_input_pixels
lazy from ddpm_hf.data.given import GivenImages


class DDPMPaperPipeline(CompressingPipeline):
    """A drop-in for `DDPMPipeline` that loads any stock DDPM, and saves itself as one.

    Args:
        unet: any network that `DDPMPipeline` can sample.
        scheduler: `DDPMPaperScheduler`, or a stock scheduler of a DDPM.

    Examples:
        >>> pipe = DDPMPaperPipeline.from_pretrained("google/ddpm-cifar10-32")
        >>> images = pipe(batch_size=4, num_inference_steps=20).images
    """

    # The paper's experiments. Their t is the paper's, from 0 (the image) to T.

    def forward_process(self, image: ImageLike, times: Times = None, generator: torch.Generator | None = None) -> Panel:
        """Add noise to an image, step by step (eq. 2).

        Args:
            image: a PIL image, an array or a tensor of bytes, of the model's size.
            times: the values of t to show, from 0 (the image) to T. By default a spread of them.
            generator: draws the noise.

        Returns:
            A panel of one row.

        Examples:
            >>> pipe.forward_process(images[0], times=[0, 100, 500])
        """
        return experiments.forward(self.process, self._encode(image), times, generator)

    @with_help_of(SamplingPipeline.__call__)
    def progressive(
        self,
        batch_size: int = 1,
        frames: int = 11,
        generator: Generators = None,
        *,
        num_inference_steps: int | None = None,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        guidance: MakeGuidance | None = None,
    ) -> Panel:
        """Show the reverse chain at work (section 4.3).

        Args:
            batch_size: the number of samples.
            frames: the points of the chain to show.
            sampler: a name or a `Solver` class. By default the paper's chain, or for fewer steps DDIM with η = 1.

        Returns:
            A panel with a row of x_t and a row of x̂_0 for each sample.

        Examples:
            >>> pipe.progressive(2, num_inference_steps=20)
        """
        scale = self.autoguidance_scale if sampler == "fitted" else 1.0
        chain = self.chain(
            batch_size, num_inference_steps, sampler, timesteps, eta, class_labels, guidance_scale, guidance, scale
        )
        return experiments.progressive(chain, self.noise(batch_size, generator), frames, generator)

    @with_help_of(forward_process, progressive)
    def shared_latent(
        self,
        image: ImageLike,
        times: Times = None,
        num_images: int = 4,
        generator: torch.Generator | None = None,
        *,
        num_inference_steps: int | None = None,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        guidance: MakeGuidance | None = None,
    ) -> Panel:
        """Noise an image to x_t and decode that several times, which gives variations of it (section 4.3).

        Args:
            num_images: the decodings in each row.

        Returns:
            A panel with a row for each of `times`.

        Examples:
            >>> pipe.shared_latent(images[0], times=[250], num_inference_steps=20)
        """
        chain = self.chain(
            num_images, num_inference_steps, sampler, timesteps, eta, class_labels, guidance_scale, guidance
        )
        return experiments.shared_latent(chain, self._encode(image), times, num_images, generator)

    @with_help_of(forward_process, progressive)
    def interpolate(
        self,
        first: ImageLike,
        second: ImageLike,
        times: Times = None,
        num_images: int = 7,
        generator: torch.Generator | None = None,
        *,
        num_inference_steps: int | None = None,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        guidance: MakeGuidance | None = None,
    ) -> Panel:
        """Noise two images to x_t, mix those, and decode the mixtures (section 4.4).

        Args:
            first: a PIL image, an array or a tensor of bytes, of the model's size.
            second: another.
            num_images: the mixtures in each row.

        Returns:
            A panel with a row for each of `times`.

        Examples:
            >>> pipe.interpolate(images[0], images[1], times=[250], num_inference_steps=20)
        """
        chain = self.chain(
            num_images, num_inference_steps, sampler, timesteps, eta, class_labels, guidance_scale, guidance
        )
        ends = torch.cat([self._encode(first), self._encode(second)])
        return experiments.interpolate(chain, ends, times, num_images, generator)

    # Likelihood

    def bits_per_dim(
        self,
        images: GivenImages | ImageSet,
        generator: torch.Generator | None = None,
        *,
        exact: bool = False,
        num_evaluations: int = BOUND_EVALUATIONS,
        variance: BoundVariance | None = None,
        class_labels: Labels = None,
        inputs: GivenImages | None = None,
        batch_size: int | None = None,
        team: Team | None = None,
    ) -> likelihood.Bound:
        """The variational bound (eq. 5) of each image, always without reduced precision.

        Args:
            images: of the model's size, in any form that `train` takes in Python. Deep and float values are
                scaled as the training images were. A model of 8-bit images takes floats in [0, 1] or [−1, 1].
            generator: draws the noise and the terms to evaluate.
            exact: sum all T terms, and keep each.
            num_evaluations: otherwise, the network evaluations for each image. Any number is unbiased.
            variance: "fixed_large", "fixed_small" or "fitted" (see `fit_variance`). By default, the model's own.
            class_labels: a class name or index, or one for each image.
            inputs: for a model that was given pairs, the input of each image, of the model's size.
            batch_size: evaluations made at once. By default a number to suit the image size and the device.
            team: processes that all make this call with the same arguments, and share the images between them.

        Returns:
            Each image's bound in bits/dim, and its parts.

        Examples:
            >>> pipe.bits_per_dim(images).mean
        """
        team = team or Team(self._execution_device)
        fitted = self.fits.variances if variance == "fitted" else None
        process = likelihood.with_variance(self.process, variance, fitted)
        evaluations = len(process) if exact else min(num_evaluations, len(process))
        is_counted = isinstance(images, Sized) and getattr(images, "ndim", 4) == 4
        total = evaluations * len(images) if is_counted else 0  # type: ignore[arg-type]
        with self.progress_bar(total=total // team.size) as bar:
            scorer = self._scorer(process, generator, batch_size, bar.update)
            examples = self._examples(images, class_labels, inputs)
            name = variance or process.variance_type
            share = likelihood.variational_bound(scorer, examples, evaluations, name, team.index, team.size)
        return likelihood.join_shares(team.gather(share))

    @with_help_of(bits_per_dim)
    def fit_variance(
        self,
        images: GivenImages | ImageSet,
        generator: torch.Generator | None = None,
        *,
        class_labels: Labels = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Fit σ_t² to a few hundred training images, and keep it for `bits_per_dim(variance="fitted")`.

        Returns:
            σ_1² … σ_T², of the shape (T,).

        Examples:
            >>> pipe.fit_variance(images)
            >>> pipe.bits_per_dim(images, variance="fitted")
        """
        with self.progress_bar(total=0) as bar:
            scorer = self._scorer(self.process, generator, batch_size, bar.update)
            variances = likelihood.fit_variance(scorer, self._examples(images, class_labels))
        fits = replace(self.fits, variances=variances.tolist())
        self.scheduler.register_to_config(**fits.config())
        return variances

    def _encode(self, image: ImageLike) -> Tensor:
        return to_unit(to_pixels(image, self.image_shape))[None].to(self._execution_device)

    def _examples(self, images: object, labels: Labels, inputs: object = None) -> likelihood.Examples:
        classes = self.classes
        given = plain_labels(labels)
        if is_label_list(given) and len(given) and classes.names:
            classes.encode(given, len(given))  # Some mistakes show only in the whole list.
        target_labels = self.pairing.target_labels if self.pairing else None
        pairs = strict_examples(images, self.image_shape, given, self.unet.config.get(WINDOW_KEY), target_labels)
        if self.pairing is None:
            if inputs is not None:
                raise UserError("This model was not trained on pairs. Leave inputs out.")
            return ((pixels, classes.encode(label, 1)) for pixels, label in pairs)
        given_inputs = images.inputs if inputs is None and isinstance(images, ImageSet) else inputs
        return (
            (pixels, classes.encode(label, 1) | Condition.of_input(to_unit(shown)[None]))
            for pixels, label, shown in with_input_pixels(pairs, given_inputs, self.pairing, self.image_shape)
        )

    def _scorer(
        self,
        process: Process,
        generator: torch.Generator | None,
        batch_size: int | None,
        advance: Callable[[int], object],
    ) -> likelihood.Scorer:
        if self.unet.dtype != torch.float32:
            raise UserError(f"{self.unet.dtype} weights would distort the bound. Load the model in float32.")
        device = self._execution_device
        denoiser = Denoiser(self.engine.in_float32().for_inference(self.unet, device), process)
        return likelihood.Scorer.of(denoiser, self.image_shape, device, generator, batch_size, advance)
