"""Files of several pages or slices, of which each is an image."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ddpm_hf.data import cache
from ddpm_hf.data.formats import Raw, read_pages
from ddpm_hf.data.source import Labelling, Source, fingerprint

PAGE_SEPARATOR = "#"


def format_page_name(name: str, index: int, page_count: int) -> str:
    return name if page_count == 1 else f"{name}{PAGE_SEPARATOR}{index + 1}"


def expand_stacks(source: Source) -> Source:
    """Return `source` with an image for each page. An animation stays one image, as its frames are near-duplicates."""
    if not source.size:
        return source
    headers = cache.survey(source).data
    page_counts = np.where(
        headers.column("is_animation").to_numpy(), 1, headers.column("page_count").to_numpy()
    ).tolist()
    if max(page_counts) == 1:
        return source
    stack_ids = np.repeat(np.arange(source.size), page_counts).tolist()

    def iterate_items() -> Iterator[tuple[str, Raw]]:
        for (name, raw), count in zip(source.items(), page_counts, strict=True):
            for index, page in enumerate(read_pages(raw, count)):
                yield format_page_name(name, index, count), page

    def get_labels() -> Labelling:
        class_names, labels = source.labels()
        return class_names, [labels[stack_id] for stack_id in stack_ids]

    files = zip(source.list_keys(), page_counts, strict=True)
    return replace(
        source,
        size=len(stack_ids),
        fingerprint=fingerprint(source.fingerprint, "pages"),
        items=iterate_items,
        labels=get_labels,
        keys=[format_page_name(key, index, count) for key, count in files for index in range(count)],
        stack_ids=stack_ids,
    )
