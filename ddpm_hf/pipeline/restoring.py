"""The pipeline's methods for the user's own pictures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched, pairwise
from typing import Any, get_args

import numpy as np
import torch
from diffusers import ImagePipelineOutput

from ddpm_hf.conditioning import Labels
from ddpm_hf.config.choices import FAST_STEPS, MAX_FACTOR, REPAINT_JUMP, Kernel
from ddpm_hf.config.documenting import with_help_of
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.images import check_output_type
from ddpm_hf.pipeline.sampling import MakeGuidance, SamplingPipeline
from ddpm_hf.runtime.seeds import Generators
from ddpm_hf.sampling import Chain
from ddpm_hf.sampling.options import Sampler
from ddpm_hf.sampling.solvers import DDIM, Ancestral, Inverse, Resampling
from ddpm_hf.sampling.tiling import tiled
from ddpm_hf.sampling.timesteps import Grid
from ddpm_hf.storage.stock import WINDOW_KEY

# These import `datasets`, which takes a second that sampling should not pay.
lazy from ddpm_hf.restoration import anomalies, denoising, inpainting, linear, translation
lazy from ddpm_hf.restoration.batching import Meter, Pictures, Seeds, as_list, groups, split_results
lazy from ddpm_hf.restoration.canvas import Canvas, Picture
lazy from ddpm_hf.restoration.masks import Mask, read_holes
lazy from ddpm_hf.restoration.measurement import Operator
lazy from ddpm_hf.restoration.opening import ImageReader
lazy from ddpm_hf.restoration.painter import Painter
lazy from ddpm_hf.restoration.results import (
    AnomalyOutput,
    RestorationOutput,
    ResultType,
    heat_map,
    to_images,
    uncertainty,
)

type WindowEnds = tuple[float, float] | None


class RestoringPipeline(SamplingPipeline):
    """Each method takes a picture of any size, or a list of them, and needs no training."""

    def denoise(
        self,
        image: Pictures,
        sigma: float | None = None,
        *,
        num_samples: int = 0,
        num_inference_steps: int | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
        generator: Generators = None,
        output_type: ResultType = "auto",
    ) -> RestorationOutput:
        """Remove noise.

        Args:
            image: a PIL image, an array, a tensor or a path, of any size and depth; or a list of them. Each page of a
                stack gives a result.
            sigma: the standard deviation of white noise in the picture's own units, such as 25 for bytes. By default
                the noise's strength, spectrum and dependence on the signal are estimated from the picture.
            num_samples: 0 gives the most faithful estimate, which is the mean of all likely pictures. Any other number
                gives so many sharp samples, and from two on their `uncertainty`.
            num_inference_steps: steps for a sample. The faithful estimate takes one.
            class_labels: a class name or index, or one for each result.
            window: the values of a deep or float picture that are black and white. By default those of the model's
                training images, or else those that the picture's range suggests.
            generator: one, or a list with one for each result.
            output_type: "auto" gives PIL images for 8-bit pictures, and any other in its own type and units. "pil" is
                always 8-bit, and "np" and "pt" are in [0, 1].

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> pipe.denoise("photo.png").images[0].save("clean.png")
        """
        _check_noise(sigma or 0)
        if num_inference_steps is not None and not num_samples:
            raise UserError("The faithful estimate takes one step. Leave the steps out, or ask for samples.")
        return self._redraw(
            image,
            lambda painter, pictures: denoising.denoise(painter, pictures, sigma, num_inference_steps),
            self._chains(num_inference_steps, class_labels),
            Seeds(num_samples, generator),
            window,
            output_type,
            alone=num_samples > 0,
        )

    @with_help_of(denoise)
    def upscale(
        self,
        image: Pictures,
        factor: int = 2,
        *,
        kernel: Kernel = "bicubic",
        sigma: float = 0.0,
        num_samples: int = 0,
        num_inference_steps: int | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
        generator: Generators = None,
        output_type: ResultType = "auto",
    ) -> RestorationOutput:
        """Enlarge a picture, so that the result shrinks back to it.

        Args:
            factor: a whole number, from 2 to 16.
            kernel: the filter that shrinks it: "bicubic", or "box" for the mean of each square of pixels.
            sigma: the standard deviation of the picture's noise, which is then removed.
            num_inference_steps: steps of the chain. By default the method's own number.

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> pipe.upscale("photo.png", 2).images[0].save("large.png")
        """
        _check_noise(sigma)
        if not 2 <= (factor := whole_number(factor, "The factor")) <= MAX_FACTOR:
            raise UserError(f"The factor must be from 2 to {MAX_FACTOR}, not {factor}.")
        if kernel not in get_args(Kernel):
            raise UserError(f"Unknown kernel {kernel!r}. Use {' or '.join(get_args(Kernel))}.")
        return self._redraw(
            image,
            lambda painter, pictures: linear.upscale(painter, pictures, factor, kernel, sigma, num_inference_steps),
            self._chains(num_inference_steps, class_labels),
            Seeds(num_samples, generator),
            window,
            output_type,
        )

    @with_help_of(upscale)
    def colorize(
        self,
        image: Pictures,
        *,
        sigma: float = 0.0,
        num_samples: int = 1,
        num_inference_steps: int | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
        generator: Generators = None,
        output_type: ResultType = "auto",
    ) -> RestorationOutput:
        """Draw colours for a picture, and keep its brightness.

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> choices = pipe.colorize("photo.png", num_samples=4).images
        """
        _check_noise(sigma)
        return self._redraw(
            image,
            lambda painter, pictures: linear.colorize(painter, pictures, sigma, num_inference_steps),
            self._chains(num_inference_steps, class_labels),
            Seeds(num_samples, generator),
            window,
            output_type,
        )

    @with_help_of(upscale)
    def restore(
        self,
        image: Pictures,
        operator: Operator,
        sigma: float = 0.0,
        *,
        size: tuple[int, int] | None = None,
        num_samples: int = 0,
        num_inference_steps: int | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
        generator: Generators = None,
        output_type: ResultType = "auto",
    ) -> RestorationOutput:
        """Find the x for which `image` is `operator(x)` plus noise.

        Args:
            operator: a linear torch function of a batch (N, C, H, W) on the model's device, in which black is 0.
            sigma: the noise's standard deviation, in the picture's units.
            size: the height and width of x. By default the picture's.

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> def blur(x):
            ...     return torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
            >>> sharp = pipe.restore("photo.png", blur, sigma=2).images[0]
        """
        _check_noise(sigma)
        if size is not None and not (isinstance(size, Sequence) and len(size) == 2 and min(size) >= 1):
            raise UserError(f"size is a height and a width, such as (64, 48), and not {size!r}.")
        return self._redraw(
            image,
            lambda painter, pictures: linear.restore(painter, pictures, operator, sigma, size, num_inference_steps),
            self._chains(num_inference_steps, class_labels),
            Seeds(num_samples, generator),
            window,
            output_type,
        )

    @with_help_of(denoise, SamplingPipeline.__call__)
    def inpaint(
        self,
        image: Pictures,
        mask_image: Mask | Sequence[Mask],
        batch_size: int = 1,
        generator: Generators = None,
        num_inference_steps: int | None = None,
        output_type: ResultType = "auto",
        *,
        invert_mask: bool = False,
        jump_length: int = REPAINT_JUMP,
        resamples: int = 1,
        sampler: Sampler | None = None,
        timesteps: Grid | None = None,
        eta: float | None = None,
        class_labels: Labels = None,
        guidance_scale: float = 1.0,
        guidance: MakeGuidance | None = None,
        window: WindowEnds = None,
    ) -> RestorationOutput:
        """Repaint `image` where the mask is white.

        Args:
            mask_image: of the same size, or one for each picture. Every label but 0 is repainted, or what was erased
                to transparency. The other pixels are kept, bit for bit.
            invert_mask: repaint what the mask would keep.
            batch_size: the samples for each picture, or 0 for the faithful estimate.
            num_inference_steps: 28 by default, of two evaluations each.
            jump_length: steps in each stretch of the chain.
            resamples: how often each stretch is walked, as in RePaint.
            sampler: "ancestral" or "ddim", in the place of the method's own.

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> pipe.inpaint("photo.png", "mask.png").images[0].save("mended.png")
        """
        _check_output_type(output_type)
        if min(jump_length, resamples) < 1:
            raise UserError("jump_length and resamples must be at least 1.")
        has_own_solver = sampler is None and timesteps is None and eta is None
        if batch_size == 0 and not (has_own_solver and resamples == 1):
            raise UserError("The faithful estimate has a sampler of its own, and no resampling. Leave those out.")
        steps = num_inference_steps
        if steps is None and isinstance(timesteps, str | None):
            steps = min(inpainting.STEPS, len(self.process))

        given = as_list(image)
        pages, image_indices = self._read_pages(given, window)
        masked = zip(pages, read_holes(mask_image, pages, image_indices, invert_mask), strict=True)
        holes = {picture.ignoring(hole): hole for picture, hole in masked}

        def repaint(painter: Painter, pictures: Sequence[Canvas]) -> list[Canvas]:
            solver = inpainting.own_solver(painter, steps)
            if not has_own_solver:
                solver = painter.chain.options.stochastic().solver(painter.generators)
                if type(solver) not in (Ancestral, DDIM):
                    raise UserError("This sampler cannot go back up the chain to inpaint. Use ancestral or ddim.")
            resampling = Resampling(solver, jump_length, resamples, painter.generators)
            return inpainting.inpaint(painter, pictures, holes[pictures[0]], resampling)

        def chain(count: int) -> Chain:
            return self.chain(count, steps, sampler, timesteps, eta, class_labels, guidance_scale, guidance)

        seeds = Seeds(batch_size, generator)
        alone = not all(np.array_equal(*pair) for pair in pairwise(holes.values()))
        results = self._paint(list(holes), repaint, chain, seeds, alone)
        return _output(results, [given[index] for index in image_indices], seeds, output_type)

    @with_help_of(upscale)
    def translate(
        self,
        image: Pictures,
        *,
        num_samples: int | None = None,
        num_inference_steps: int | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
        generator: Generators = None,
        output_type: ResultType = "auto",
    ) -> RestorationOutput:
        """Draw the picture that goes with `image`, for a model that was trained on pairs.

        Args:
            image: like the inputs of training. For `input_from="downscale:4"` that is the small picture.
            num_samples: by default the faithful estimate for a model that upscales, and otherwise one sample.

        Returns:
            `images`, picture by picture, and `uncertainty`.

        Examples:
            >>> upscaler = train("my-images", input_from="downscale:4", output_dir="runs/upscaler", max_steps=2000)
            >>> upscaler.translate("photo.png").images[0].save("larger.png")
        """
        pairing = translation.required(self.pairing)
        if num_samples is None:
            num_samples = 0 if pairing.factor > 1 else 1
        steps = num_inference_steps
        if steps is None:
            steps = min(translation.SAMPLE_STEPS if num_samples else translation.FAITHFUL_STEPS, len(self.process))
        scale = self.autoguidance_scale if num_samples else 1.0

        def chain(count: int) -> Chain:
            no_input_yet = torch.empty(count, 0)  # Each block brings its own part.
            options: dict[str, Any] = {"class_labels": class_labels, "autoguidance_scale": scale}
            return self.chain(count, steps, "fast", input_image=no_input_yet, **options)

        def draw(painter: Painter, pictures: Sequence[Canvas]) -> list[Canvas]:
            return translation.translate(painter, pictures, pairing, self.unet.config.get(WINDOW_KEY))

        return self._redraw(image, draw, chain, Seeds(num_samples, generator), window, output_type)

    @with_help_of(denoise)
    def anomaly_map(
        self, image: Pictures, *, class_labels: Labels = None, window: WindowEnds = None, generator: Generators = None
    ) -> AnomalyOutput:
        """Show where a picture is unlikely under the model.

        Returns:
            A heat map of each picture in `images`, and an array (height, width) for each in `scores`.

        Examples:
            >>> scores = pipe.anomaly_map("photo.png").scores[0]
        """
        pictures = self._open(as_list(image), window)
        scores = self._paint(pictures, anomalies.score, self._chains(None, class_labels), Seeds(0, generator))
        return AnomalyOutput(images=list(map(heat_map, scores, pictures, strict=True)), scores=scores)

    @with_help_of(denoise)
    def invert(
        self,
        image: Pictures,
        num_inference_steps: int | None = None,
        *,
        class_labels: Labels = None,
        window: WindowEnds = None,
    ) -> ImagePipelineOutput:
        """Find the noise that the deterministic sampler turns into `image`.

        Args:
            image: a picture, or a list of them of one size. It is no smaller than the model's own.
            num_inference_steps: 20 by default. Sample with the same number.

        Returns:
            The noise in `images`, as a tensor (N, C, H, W).

        Examples:
            >>> noise = pipe.invert("photo.png").images
            >>> again = pipe(latents=noise, num_inference_steps=20).images
        """
        pictures = self._open(as_list(image), window)
        if len({picture.size for picture in pictures}) > 1:
            raise UserError("These pictures differ in size, so their noise is not one tensor. Invert them one by one.")
        shape = self.larger_shape(*pictures[0].size)
        for picture in pictures:
            picture.check_channels(shape[0])
        x0 = torch.stack([picture.as_trained_on(shape[0]).read(shape[0]) for picture in pictures])
        steps = self.inversion_steps(num_inference_steps)
        chain = self.chain(len(x0), steps, "fast", class_labels=class_labels, autoguidance_scale=None)
        solver = Inverse(chain.options.solver().process)
        noise = tiled(chain, self.image_shape, shape).walk(x0.to(self._execution_device), solver)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=noise)

    def inversion_steps(self, steps: int | None) -> int:
        """`steps`, or the number that `invert` takes by default."""
        return min(FAST_STEPS, len(self.process)) if steps is None else steps

    def _chains(self, steps: int | None, class_labels: Labels) -> Callable[[int], Chain]:
        return lambda count: self.chain(count, steps, class_labels=class_labels)

    def _open(self, given: Sequence[Any], window: WindowEnds) -> list[Canvas]:
        return self._read_pages(given, window)[0]

    def _read_pages(self, images: Sequence[Any], window: WindowEnds) -> tuple[list[Canvas], list[int]]:
        """Return every page of `images`, and the index of the image that each is from."""
        reader = ImageReader.from_model(self, SourceSettings.of({"window": window}))
        pages = [(page, index) for index, image in enumerate(images) for page in reader.read_pages(image)]
        return [page for page, _ in pages], [index for _, index in pages]

    def _redraw(
        self,
        image: Pictures,
        method: Callable[[Painter, Sequence[Canvas]], list[Canvas]],
        chain: Callable[[int], Chain],
        seeds: Seeds,
        window: WindowEnds,
        output_type: ResultType,
        alone: bool = False,
    ) -> RestorationOutput:
        _check_output_type(output_type)
        given = as_list(image)
        pages, image_indices = self._read_pages(given, window)
        results = self._paint(pages, method, chain, seeds, alone)
        return _output(results, [given[index] for index in image_indices], seeds, output_type)

    def _paint[R](
        self,
        pictures: Sequence[Canvas],
        method: Callable[[Painter, Sequence[Canvas]], list[R]],
        chain: Callable[[int], Chain],
        seeds: Seeds,
        alone: bool = False,
    ) -> list[R]:
        """`method`'s results for all the pictures, of which those that are alike go together unless `alone`."""
        device = self._execution_device
        each = seeds.results_for_each
        of_all = chain(len(pictures) * each)
        generators = seeds.generators(len(pictures))
        results: list[R] = []
        with self.progress_bar(total=100) as bar:
            meter = Meter(bar.update)
            for group in groups(pictures, self.image_shape, device, math.inf if alone else each):
                for rows in split_results(group, each, pictures[group.start].size):
                    row_count = rows.stop - rows.start
                    painter = Painter(
                        replace(of_all, condition=of_all.condition[rows]),
                        self.image_shape,
                        device,
                        generators[rows],
                        min(seeds.num_samples, row_count),
                        meter.part(row_count / len(generators)),
                        seeds.num_samples,
                    )
                    results += method(painter, pictures[group])
        self.maybe_free_model_hooks()
        return results


def _output(
    results: Sequence[Canvas], given: Sequence[Picture], seeds: Seeds, output_type: ResultType
) -> RestorationOutput:
    each = seeds.results_for_each
    sources = [picture for picture in given for _ in range(each)]
    spreads = list(map(uncertainty, batched(results, each, strict=True))) if each > 1 else None
    return RestorationOutput(images=to_images(results, sources, output_type), uncertainty=spreads)


def _check_output_type(output_type: ResultType) -> None:
    if output_type != "auto":
        check_output_type(output_type)


def _check_noise(sigma: float) -> None:
    if not 0 <= sigma < math.inf:
        raise UserError(f"sigma is a standard deviation in the picture's units, so it cannot be {sigma}.")
