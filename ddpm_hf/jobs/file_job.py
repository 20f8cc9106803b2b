"""A job on a file or a directory: it checks all inputs and outputs first, and skips what an earlier run finished."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ddpm_hf import __version__
from ddpm_hf.config.commands import OnFiles
from ddpm_hf.config.settings import DeviceSettings, SourceSettings
from ddpm_hf.config.spelling import get_logger
from ddpm_hf.data import ModelData
from ddpm_hf.data.formats import Values
from ddpm_hf.data.formats.encoding import NO_METADATA, find_png_obstacle
from ddpm_hf.data.formats.file_metadata import FileMetadata
from ddpm_hf.data.outputs import check_outside_datasets
from ddpm_hf.errors import UserError, listing
from ddpm_hf.pipeline import DDPMPaperPipeline
from ddpm_hf.pipeline.opening import open_pipeline, speed_up
from ddpm_hf.restoration.files import PICTURE_SUFFIXES, Output, Task, check_outputs, tasks_for
from ddpm_hf.runtime.messages import tracked
from ddpm_hf.runtime.session import session
from ddpm_hf.runtime.team import Team
from ddpm_hf.storage.ledger import checksum
from ddpm_hf.storage.receipts import Receipts, ResumableFile
from ddpm_hf.storage.writer import OutputFile

logger = get_logger(__name__)
# The settings that do not change a result, or name files whose content stands for them.
_INCIDENTAL_SETTINGS = {*DeviceSettings.model_fields, "overwrite", "skip_unreadable", "output", "model"}
_INPUT_SETTINGS = {"image", "input", "mask"}


@dataclass(frozen=True)
class FileJob:
    pipe: DDPMPaperPipeline
    settings: OnFiles
    team: Team
    source: Path
    output: Path
    """Both are files, or both are directories."""
    tasks: list[Task]
    """Of all processes."""
    mask_paths: dict[Task, Path] = field(default_factory=dict)
    written_paths: list[Path] = field(default_factory=list)

    def name_output(
        self,
        task: Task,
        suffix: str,
        allowed_suffixes: Sequence[str],
        tail: str = "",
        side_suffixes: Sequence[str] = (),
    ) -> Output:
        """The name gets `suffix` unless the user gave it one of `allowed_suffixes`. `tail` ends its stem."""
        path = task.output
        if self.source.is_dir() or self.settings.output is None:
            path = path.with_name(path.name + suffix)
        if tail:
            path = path.with_name(
                path.stem + tail + (path.suffix if path.suffix.lower() in allowed_suffixes else suffix)
            )
        return Output(path, allowed_suffixes, side_suffixes)

    def name_image_output(
        self, task: Task, like: Values, tail: str = "", page_count: int = 1, metadata: FileMetadata = NO_METADATA
    ) -> Output:
        """Choose a format that holds `page_count` pages of such values."""
        obstacle = find_png_obstacle(like, page_count, metadata)
        is_tiff = bool(metadata.series) or task.source.suffix.lower() in (".tif", ".tiff")
        output = self.name_output(task, ".tif" if obstacle or is_tiff else ".png", PICTURE_SUFFIXES, tail)
        if output.path.suffix.lower() == ".png":
            if obstacle:
                raise UserError(f"{obstacle} Give an --output that ends in .tif.")
            if metadata.geo_tags:
                logger.warning("A PNG cannot hold the georeference of %s. An --output in .tif keeps it.", task.source)
        return output

    def plan_outputs(self, name_outputs: Callable[[Task], Sequence[Output]]) -> dict[Task, dict[Path, OutputFile]]:
        """Return the files of this process's unfinished tasks. `name_outputs` raises `UserError` for a bad input."""
        outputs_by_task = self._check_inputs(name_outputs)
        all_outputs = [output for outputs in outputs_by_task.values() for output in outputs]
        inputs = [path for task in outputs_by_task for path in self._list_inputs(task)]
        is_in_place = not self.source.is_dir() and self.output not in self.mask_paths.values()
        check_outputs(all_outputs, inputs, self.output if is_in_place else None)
        datasets = ModelData.of(self.pipe, SourceSettings()).places
        for output in all_outputs:
            check_outside_datasets(output.path, datasets)
        files = self._open_outputs({task: outputs_by_task[task] for task in self._own_tasks if task in outputs_by_task})
        self.written_paths.extend(path for files_by_path in files.values() for path in files_by_path)
        return files

    @property
    def _own_tasks(self) -> list[Task]:
        return self.tasks[self.team.index :: self.team.size]

    def _check_inputs(self, name_outputs: Callable[[Task], Sequence[Output]]) -> dict[Task, Sequence[Output]]:
        """Return the outputs of all processes' usable inputs."""
        outcomes: dict[Task, Sequence[Output] | str] = {}
        for task in tracked(self._own_tasks, "Checking", len(self._own_tasks)):
            try:
                outcomes[task] = list(dict.fromkeys(name_outputs(task)))
            except UserError as error:
                outcomes[task] = str(error)
        outcomes = {task: outcome for shard in self.team.gather(outcomes) for task, outcome in shard.items()}
        usable = {task: outcome for task, outcome in outcomes.items() if not isinstance(outcome, str)}
        if errors := {task.name: str(outcomes[task]) for task in self.tasks if task not in usable}:
            self._report_errors(errors, can_go_on=bool(usable))
        return usable

    def _report_errors(self, error_by_name: Mapping[str, str], can_go_on: bool) -> None:
        errors = list(dict.fromkeys(error_by_name.values()))
        is_skipping = can_go_on and self.settings.skip_unreadable
        for error in errors if is_skipping or len(errors) > 1 else ():
            logger.warning("%s", error)
        summary = f"{len(error_by_name)} of {len(self.tasks)} files cannot be used: {listing(list(error_by_name))}."
        if is_skipping:
            logger.warning("%s Going on without them.", summary)
            return
        advice = "\nAdd --skip-unreadable to go on without such files." if can_go_on else ""
        raise UserError((errors[0] if len(errors) == 1 else summary) + advice)

    def _open_outputs(self, outputs_by_task: Mapping[Task, Sequence[Output]]) -> dict[Task, dict[Path, OutputFile]]:
        overwrite = self.settings.overwrite
        if not self.source.is_dir():
            return {
                task: {path: OutputFile(path, suffixes, overwrite, sides) for path, suffixes, sides in outputs}
                for task, outputs in outputs_by_task.items()
            }
        receipts = Receipts(self.output)
        unfinished: dict[Task, dict[Path, OutputFile]] = {}
        for task, outputs in outputs_by_task.items():
            key = " ".join([self._job_id, task.name, *map(checksum, self._list_inputs(task))])
            files = [
                ResumableFile(path, suffixes, overwrite, sides, receipts, key) for path, suffixes, sides in outputs
            ]
            if not all(file.is_finished for file in files):
                unfinished[task] = {file.path: file for file in files}
        if finished_count := sum(self.team.gather(len(outputs_by_task) - len(unfinished))):
            logger.info("Keeping the finished results of %d file(s) in %s.", finished_count, self.output)
        return unfinished

    @cached_property
    def _job_id(self) -> str:
        settings = self.settings.model_dump_json(exclude=_INCIDENTAL_SETTINGS | _INPUT_SETTINGS)
        return f"{__version__} {type(self.settings).__name__} {self.pipe.record.model} {settings}"

    def _list_inputs(self, task: Task) -> list[Path]:
        return [task.source, *filter(None, [self.mask_paths.get(task)])]


@contextmanager
def open_job[J: FileJob](
    job_class: type[J], settings: OnFiles, source: Path, find: Callable[[Path], dict[str, Path]], default_name: str
) -> Iterator[J]:
    """`find` lists the files in `source` by name."""
    with session(settings) as (settings, team):
        output = settings.output or Path(default_name)
        tasks = tasks_for(source, find(source), output)
        pipe = open_pipeline(settings.model, team)
        speed_up(pipe, settings)
        job = job_class(pipe, settings, team, source, output, tasks)
        yield job
        if written := [str(path) for shard in team.gather(job.written_paths) for path in shard]:
            logger.info("Wrote %s.", listing(written, 3))
