"""The pipeline's methods for the paper's progressive code."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from statistics import mean
from typing import Any, Self

import numpy as np
import torch

from ddpm_hf.conditioning import Labels
from ddpm_hf.config.choices import CODEC_PSNR
from ddpm_hf.config.documenting import with_help_of
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.denoiser import Denoiser
from ddpm_hf.errors import UserError, whole_number
from ddpm_hf.images import ImageLike, OutputType, Panel, check_output_type, to_output, to_pixels
from ddpm_hf.pipeline.restoring import RestoringPipeline, WindowEnds
from ddpm_hf.process import Process
from ddpm_hf.runtime.precision import full_float32
from ddpm_hf.sampling.tiling import Tiling
lazy from ddpm_hf.codec import experiments
lazy from ddpm_hf.codec.curves import Curves
lazy from ddpm_hf.codec.estimator import FINEST_LEVELS, Estimator, Walk
lazy from ddpm_hf.codec.header import Header, Model, OtherModelError
lazy from ddpm_hf.codec.reading import Compressed, read
lazy from ddpm_hf.codec.receiver import receive
lazy from ddpm_hf.codec.sender import Sender
lazy from ddpm_hf.pipeline.codec_archive import archive_model, iterate_archived_models
lazy from ddpm_hf.restoration.batching import Pictures, as_list, is_several
lazy from ddpm_hf.restoration.canvas import Canvas

logger = get_logger(__name__)


class CompressingPipeline(RestoringPipeline):
    """A lossy codec that needs no training. The receiver must have the same model."""

    def compress(
        self,
        image: Pictures,
        max_bytes: int | None = None,
        *,
        psnr: float | None = None,
        class_labels: Labels = None,
        window: WindowEnds = None,
    ) -> Any:
        """Encode a picture (Algorithm 3). Any start of the result decodes to a coarser picture.

        Args:
            image: a PIL image, an array, a tensor or a path, of up to 2048 × 2048 pixels; or a list of them.
                It is read as training reads it: in 8-bit sRGB, and opaque.
            max_bytes: the largest that each file may be, with its header.
            psnr: stop once the decoded picture is this near, in dB. With no `max_bytes` the default is 30.
            class_labels: a class name or index, or one for each picture. The file keeps it.
            window: the values of a deep or float picture that are black and white, as in `denoise`.

        Returns:
            `bytes`, or for several pictures or pages a list of them.

        Examples:
            >>> data = pipe.compress("photo.png", max_bytes=80)
            >>> coarse = pipe.decompress(data[:30])
        """
        if max_bytes is not None:
            max_bytes = whole_number(max_bytes, "max_bytes")
        elif psnr is None:
            psnr = CODEC_PSNR
        if psnr is not None and not psnr > 0:
            raise UserError(f"psnr is in dB, such as 30, and cannot be {psnr}.")
        senders = self._senders(self._open(as_list(image), window), class_labels, max_bytes)
        archive_model(self, self.codec_model())
        sent = self._walk([sender.header for sender in senders], lambda index: senders[index].send(psnr))
        sizes = [len(file.data) for file in sent]
        what = senders[0].name if len(sent) == 1 else f"the mean of {len(sent)} pictures"
        logger.info("%.0f bytes at %.1f dB for %s.", mean(sizes), mean(file.psnr for file in sent), what)
        return [file.data for file in sent] if is_several(image) or len(sent) > 1 else sent[0].data

    def decompress(
        self, data: Compressed | Sequence[Compressed], *, sharp: bool = False, output_type: OutputType = "pil"
    ) -> Any:
        """Decode what `compress` made with this model, or any start of it that holds the header (Algorithm 4).

        Args:
            data: the bytes, or the path of a file; or a list of them.
            sharp: finish the reverse chain. The picture is then sharp and plausible, but further from the original,
                and its fine detail is invented. Otherwise it is the faithful estimate x̂_0.
            output_type: "pil"; or on [0, 1], "np" for (height, width, channels) and "pt" for (channels, height, width).

        Returns:
            The picture, or for a list a list of them.

        Examples:
            >>> pipe.decompress(pipe.compress("photo.png", psnr=28), sharp=True).save("decoded.png")
        """
        check_output_type(output_type)
        sources: Any = data if isinstance(data, list | tuple) else [data]
        model = self.codec_model()
        files = [self.read_compressed(source, model) for source in sources]
        pictures = []
        for pipe, group in groupby(files, itemgetter(0)):
            decoded = pipe._receive([(header, body) for _, header, body in group], sharp)
            pictures += [to_output(x[None], output_type)[0] for x in decoded]
        return pictures if sources is data else pictures[0]

    def read_compressed(self, source: Compressed, model: Model) -> tuple[Self, Header, np.ndarray]:
        """Return the pipeline that decodes a file, with its header and body. `model` is this one's `codec_model()`."""
        try:
            return self, *read(source, model)
        except OtherModelError:
            for pipe, archived_model in iterate_archived_models(self):
                with suppress(OtherModelError):
                    return pipe, *read(source, archived_model)
            raise

    def _receive(self, files: Sequence[tuple[Header, np.ndarray]], sharp: bool) -> list[torch.Tensor]:
        finishing = self.process if sharp else None
        return self._walk([header for header, _ in files], lambda index: receive(*files[index], finishing))

    def transmission(self, images: Sequence[ImageLike], *, class_labels: Labels = None) -> Panel:
        """What the receiver sees as the bytes arrive. Each image has a row of x̂_0, and a row of sharp pictures.

        Args:
            images: of the model's size, in bytes.
            class_labels: a class name or index, or one for each image.

        Returns:
            A panel with a column for each size of file.

        Examples:
            >>> figures.draw_panel(pipe.transmission(images)).savefig("transmission.png")
        """
        return experiments.panel(*self._arrivals(images, class_labels, self.process))

    @with_help_of(transmission)
    def codec_curves(self, images: Sequence[ImageLike], *, class_labels: Labels = None) -> Curves:
        """The size and distortion of real files: ours, and for grey or RGB those of JPEG, WebP and AVIF.

        Returns:
            Each codec's `points`, of mean file bytes, header bytes and RMSE.

        Examples:
            >>> bound = pipe.bits_per_dim(images, exact=True)
            >>> figures.rate_distortion(bound, pipe.codec_curves(images)).save("rate-distortion.png")
        """
        return experiments.curves(*self._arrivals(images, class_labels))

    def codec_model(self) -> Model:
        """What a file's header is checked against."""
        self.refuse_pairs()
        return Model.of(self.unet, self.process, self.image_shape)

    def _arrivals(
        self, images: Sequence[ImageLike], labels: Labels, finishing: Process | None = None
    ) -> tuple[list[Sender], list[list[experiments.Arrival]]]:
        given: list[Any] = as_list(images)
        pictures = self._open([to_pixels(image, self.image_shape) for image in given], None)
        senders = self._senders(pictures, labels, experiments.shown_sizes(self.image_shape)[-1])
        headers = [sender.header for sender in senders]
        return senders, self._walk(headers, lambda index: experiments.arrivals(senders[index], finishing))

    def _senders(self, pictures: Sequence[Canvas], labels: Labels, max_bytes: int | None) -> list[Sender]:
        model = self.codec_model()
        labelled = zip(pictures, self.classes.indices(labels, len(pictures)), strict=True)
        return [Sender.of(picture, model, index, max_bytes) for picture, index in labelled]

    def _walk[Result](self, headers: Sequence[Header], start: Callable[[int], Walk[Result]]) -> list[Result]:
        """`start` begins the walk of a header's index. One that is too fine for the precision is redone in float32."""
        device = self._execution_device
        of_weights = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(self.unet.dtype, "fp32")
        results: dict[int, Result] = {}
        with self.progress_bar(total=0) as bar, full_float32(device):
            for engine in (self.engine, self.engine.in_float32()):
                if walks := {index: start(index) for index in range(len(headers)) if index not in results}:
                    denoiser = Tiling(Denoiser(engine.for_inference(self.unet, device), self.process), self.image_shape)
                    finest = max(FINEST_LEVELS[engine.precision], FINEST_LEVELS[of_weights])
                    results |= Estimator(denoiser, self.classes, device, bar.update, finest).run(headers, walks)
        self.maybe_free_model_hooks()
        if len(results) < len(headers):
            raise UserError(f"Weights in {of_weights} are too coarse for so fine a picture. Load the model in float32.")
        return [results[index] for index in range(len(headers))]
