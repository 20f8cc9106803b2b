"""Datasets on the Hub, of which only the splits that are asked for are downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from datasets import Dataset, concatenate_datasets, load_dataset, load_dataset_builder
from datasets.exceptions import DatasetsError
from huggingface_hub import dataset_info, hf_hub_download
from huggingface_hub.utils import httpx
from tqdm.contrib.concurrent import thread_map

from ddpm_hf.config.settings import SourceSettings
from ddpm_hf.data.cache import cache_folder
from ddpm_hf.data.folders import is_named_as, open_pictures, unzipped
from ddpm_hf.data.layouts import ALL
from ddpm_hf.data.source import LazySplits, Source, Splits, fingerprint
from ddpm_hf.data.tables import table_source
from ddpm_hf.errors import UserError, one_line
from ddpm_hf.runtime.retrying import patiently
from ddpm_hf.storage.writer import OutputFile

TABLE_BUILDERS = ("parquet", "arrow", "webdataset")
EXTRA_SUFFIXES = (".dcm", ".avif")
REPOSITORY_FILES = (".gitattributes", "README.md", "LICENSE")


class Contents(TypedDict):
    revision: str
    files: dict[str, list[str]]
    """Those of each split, by their paths in the repository."""
    is_zipped: bool
    is_directory: NotRequired[bool]
    """Whether the files are images, which are then read as a local directory is."""


class HubDataset:
    """Without a connection `datasets` finds only what it fetched whole, so this keeps notes of what it fetched."""

    def __init__(self, name: str, settings: SourceSettings) -> None:
        self.name = name
        self.settings = settings

    def splits(self) -> Splits:
        asked = self.settings.dataset_revision
        contents = self._recall(asked)
        if contents is None or contents["revision"] != asked:  # Only a commit cannot have moved.
            try:
                builder = self._builder(asked)
            except UserError:
                contents = self._list_unsupported_images() or contents
                if contents is None:
                    raise
            else:
                if builder.config.data_files:
                    is_table = builder.name in TABLE_BUILDERS
                    contents = (None if is_table else self._list_unsupported_images()) or self._list(builder)
                elif contents is None:  # There is no connection, but there is a copy that was fetched whole.
                    return LazySplits(builder.info.splits, lambda split: self._of_table(builder.as_dataset(split)))
        if self._reads_files(contents) and list(contents["files"]) == ["train"]:  # The splits may be inside.
            return self._read_files(contents, "train", self.settings)
        return LazySplits(contents["files"], lambda split: self._source(contents, split))

    def _builder(self, revision: str | None) -> Any:
        with self._fetching():
            return patiently(load_dataset_builder)(self.name, self.settings.dataset_config, revision=revision)

    def _list(self, builder: Any) -> Contents:
        root = f"@{builder.hash}/"
        files = {
            str(split): [url.partition(root)[2] for url in urls] for split, urls in builder.config.data_files.items()
        }
        has_zips = any(file.endswith(".zip") for group in files.values() for file in group)
        is_directory = builder.name == "imagefolder"
        return self._store(
            Contents(revision=builder.hash, files=files, is_zipped=has_zips and is_directory, is_directory=is_directory)
        )

    def _list_unsupported_images(self) -> Contents | None:
        """Return the repository's files if most are images of a format that `datasets` does not recognize."""
        try:
            with self._fetching():
                info = patiently(dataset_info)(self.name, revision=self.settings.dataset_revision)
        except UserError, httpx.HTTPError:
            return None
        files = [file.rfilename for file in info.siblings or () if file.rfilename not in REPOSITORY_FILES]
        if self.settings.data_rules <= 2 or 2 * sum(is_named_as(file, EXTRA_SUFFIXES) for file in files) <= len(files):
            return None
        return self._store(Contents(revision=str(info.sha), files={"train": files}, is_zipped=False, is_directory=True))

    def _store(self, contents: Contents) -> Contents:
        for revision in (self.settings.dataset_revision, contents["revision"]):
            self._note(contents, revision)
        return contents

    def _reads_files(self, contents: Contents) -> bool:
        return contents["is_zipped"] or (contents.get("is_directory", False) and self.settings.data_rules > 2)

    def _source(self, contents: Contents, split: str) -> Source:
        if self._reads_files(contents):
            return self._read_files(contents, split, self.settings.model_copy(update={"split": ALL}))[ALL]
        revision = contents["revision"]
        files = self._recall(revision, split)
        if not files or not all(Path(file).exists() for file in files):
            files = [file["filename"] for file in self._download(revision, split).cache_files]
            self._note(files, revision, split)
        return self._of_table(concatenate_datasets([Dataset.from_file(file) for file in files]), revision)

    def _download(self, revision: str, split: str) -> Dataset:
        builder = self._builder(revision)
        with self._fetching():
            if not builder.config.data_files:
                return builder.as_dataset(split)
            return patiently(load_dataset)(
                self.name,
                self.settings.dataset_config,
                revision=revision,
                data_files={split: list(builder.config.data_files[split])},
                features=builder.info.features,
                split=split,
                verification_mode="no_checks",
            )

    def _of_table(self, table: Dataset, revision: str | None = None) -> Source:
        return self._named(table_source(table, self.settings), revision)

    def _read_files(self, contents: Contents, split: str, settings: SourceSettings) -> Splits:
        """`datasets` fails on a zip that has a folder for each class, and takes masks for images."""
        revision = contents["revision"]
        with self._fetching():
            download = partial(patiently(hf_hub_download), self.name, repo_type="dataset", revision=revision)
            names = contents["files"][split]
            paths = thread_map(download, names, desc="Downloading", max_workers=8, leave=False, disable=None)
        splits = open_pictures(self.name, unzipped(dict(zip(names, paths, strict=True)), settings), settings)
        return {name: self._named(source, revision) for name, source in splits.items()}

    def _named(self, source: Source, revision: str | None) -> Source:
        return replace(source, name=self.name, hub_id=self.name, revision=revision)

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError, DatasetsError) as error:
            cause = one_line(error, None)
            raise UserError(f"{self.name} is not a path here, and the Hub did not give it: {cause}") from None

    def _path(self, *key: str | None) -> Path:
        return cache_folder("hub") / f"{fingerprint(self.name, self.settings.dataset_config, *key)}.json"

    def _recall(self, *key: str | None) -> Any:
        path = self._path(*key)
        return json.loads(path.read_bytes()) if path.exists() else None

    def _note(self, value: Any, *key: str | None) -> None:
        with OutputFile(self._path(*key), [".json"], overwrite=True).stage() as draft:
            draft.write_text(json.dumps(value), "utf-8")
