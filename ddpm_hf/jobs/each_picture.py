"""What the commands for the user's own images share: pages are read in batches, and their results are written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ddpm_hf.config.commands import OnPictures
from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data.formats.encoding import encode_image
from ddpm_hf.jobs.file_job import FileJob, open_job
from ddpm_hf.restoration import RestorationOutput
from ddpm_hf.restoration.canvas import Canvas
from ddpm_hf.restoration.files import Output, Task, pictures_in
from ddpm_hf.restoration.opening import ImageReader
from ddpm_hf.restoration.results import heat_map
from ddpm_hf.runtime.messages import tracked
from ddpm_hf.runtime.seeds import derive_generator
from ddpm_hf.storage.writer import OutputFile

# The pixels that are read at once, unless one picture has more.
BATCH_PIXELS = 2**18


class Item(NamedTuple):
    """One page of an input."""

    task: Task
    picture: Canvas
    files: list[OutputFile]


class Job(FileJob):
    @cached_property
    def reader(self) -> ImageReader:
        window_settings = self.settings.model_dump(include={"window", "bit_depth"})
        return ImageReader.from_model(self.pipe, SourceSettings.of(window_settings))

    def batches(self, name_outputs: Callable[[Task, Canvas], list[Output]]) -> Iterator[list[Item]]:
        """Each page is read twice, so that one that cannot be used stops the job before any work is done."""
        page_outputs: dict[Task, list[list[Output]]] = {}

        def name_file_outputs(task: Task) -> list[Output]:
            page_outputs[task] = [name_outputs(task, page) for page in self.reader.read_pages(task.source)]
            return [output for outputs in page_outputs[task] for output in outputs]

        files = self.plan_outputs(name_file_outputs)
        items = (
            Item(task, page, [files[task][output.path] for output in outputs])
            for task in files
            for page, outputs in zip(self.reader.read_pages(task.source), page_outputs[task], strict=True)
        )
        batch: list[Item] = []
        for item in tracked(items, "Pictures", sum(len(page_outputs[task]) for task in files)):
            height, width = item.picture.size
            is_full = (len(batch) + 1) * height * width > BATCH_PIXELS
            if batch and (is_full or batch[0].picture.size != item.picture.size):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch

    def check_channels(self, image: Canvas) -> None:
        self.pipe.refuse_pairs()
        image.check_channels(self.pipe.image_shape[0])

    def name_page_output(
        self, task: Task, page: Canvas, suffix: str, tail: str = "", side_suffixes: tuple[str, ...] = ()
    ) -> Output:
        """For a format that holds one page, so that each page of a stack gets a file."""
        page_tail = f"-page{page.page_index + 1:0{len(str(page.page_count))}}" if page.page_count > 1 else ""
        return self.name_output(task, suffix, (suffix,), page_tail + tail, side_suffixes)

    def generators(self, batch: Sequence[Item], each: int = 1) -> list[torch.Generator]:
        """In a folder, each picture has noise of its own, whichever others are there."""
        seed = getattr(self.settings, "seed", 0)
        return [
            derive_generator(seed, task.name if self.source.is_dir() else "", each * page.page_index + index)
            for task, page, _ in batch
            for index in range(each)
        ]

    def apply(
        self,
        method: Callable[..., RestorationOutput],
        options: dict[str, Any],
        check: Callable[[Canvas], Canvas | None],
    ) -> None:
        """`redraw`, with a method of the pipeline that takes nothing for each picture but its generators."""
        self.redraw(
            lambda batch, generators: method(pictures(batch), generator=generators, **options),
            options["num_samples"] or 0,
            lambda _, image: check(image),
        )

    def redraw(
        self,
        method: Callable[[list[Item], list[torch.Generator]], RestorationOutput],
        num_samples: int,
        check: Callable[[Task, Canvas], Canvas | None],
    ) -> None:
        """Write each result, and for several samples their uncertainty.

        `check` refuses a page that cannot be used. It returns a canvas of the result's type if that is not the page's.
        """
        each = num_samples or 1
        tails = [f"-{number + 1}" for number in range(each)] if each > 1 else [""]

        def name_outputs(task: Task, page: Canvas) -> list[Output]:
            like = (check(task, page) or page).separate_alpha()
            outputs = [self.name_image_output(task, like, tail, page.page_count, page.metadata) for tail in tails]
            return outputs + (
                [self.name_page_output(task, page, ".png", "-uncertainty", (".npy",))] if each > 1 else []
            )

        finished_pages: list[list[Canvas]] = []
        for batch in self.batches(name_outputs):
            output = method(batch, self.generators(batch, each))
            for index, item in enumerate(batch):
                if output.uncertainty:
                    write_map(item.files[-1], heat_map(output.uncertainty[index]), output.uncertainty[index])
                finished_pages.append(output.images[index * each : (index + 1) * each])
                if len(finished_pages) == item.picture.page_count:
                    for file, pages in zip(item.files, zip(*finished_pages, strict=True), strict=False):
                        write_pages(file, pages)
                    finished_pages = []


def on_pictures(
    settings: OnPictures, default_name: str, find: Callable[[Path], dict[str, Path]] = pictures_in
) -> AbstractContextManager[Job]:
    return open_job(Job, settings, settings.image, find, default_name)


def pictures(batch: Sequence[Item]) -> list[Canvas]:
    return [item.picture for item in batch]


def write_pages(file: OutputFile, pages: Sequence[Canvas]) -> None:
    values = [page.get_stored_values() for page in pages]
    with file.stage() as path:
        path.write_bytes(encode_image(values, path.suffix, pages[0].metadata, pages[0].palette))


def write_map(file: OutputFile, heat: Image.Image, numbers: np.ndarray) -> None:
    with file.stage() as path:
        heat.save(path)
        np.save(path.with_suffix(".npy"), numbers)
