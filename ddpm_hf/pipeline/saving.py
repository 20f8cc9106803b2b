"""A network and its schedule: what they are, and loading, saving and publishing them."""

import os
from pathlib import Path
from typing import Any, Self

from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline, SchedulerMixin, UNet2DModel
from torch import nn

from ddpm_hf import fast, hub
from ddpm_hf.conditioning import Classes
from ddpm_hf.config.choices import Precision
from ddpm_hf.config.locations import anchored, hub_id
from ddpm_hf.config.spelling import get_logger, naming_arguments
from ddpm_hf.errors import UserError, one_line
from ddpm_hf.hub.model import TrainingSource
from ddpm_hf.images import Shape
from ddpm_hf.pairing import Pairing
from ddpm_hf.pipeline.checkpoint import checkpoint_record, require_checkpoint, run_folder, stored_network
from ddpm_hf.pipeline.guide import GUIDE_BY_NETWORK, load_guide, load_sibling_guide, own_scale, unmap
from ddpm_hf.pipeline.migration import upgraded_fits
from ddpm_hf.pipeline.origin import Origin
from ddpm_hf.pipeline.portable import check_network_inputs, check_scheduler, portable_network, runs_in_stock_pipeline
from ddpm_hf.pipeline.wrapped import WrappedModule
from ddpm_hf.process import Process
from ddpm_hf.runtime.messages import without_loading_bar
from ddpm_hf.runtime.retrying import patiently
from ddpm_hf.runtime.team import processes_started
from ddpm_hf.scheduler import DDPMPaperScheduler
from ddpm_hf.storage.checkpoints import is_checkpoint, under
from ddpm_hf.storage.fits import Fits
from ddpm_hf.storage.identity import model_id, weights_id
from ddpm_hf.storage.names import BEST, GUIDE, GUIDE_FILES, RECORD
from ddpm_hf.storage.record import Record
from ddpm_hf.storage.stock import ALPHA_KEY, AUTOGUIDANCE_KEY, StockTwin
from ddpm_hf.storage.writer import Writer, staged_names, writing
from ddpm_hf.unet import PaperUNet, image_shape, require_weights

logger = get_logger(__name__)
# Long enough for another job to finish recording its own score.
RECORD_WAIT_SECONDS = 5
# Weight files of one variant, in either serialization. A stale one could be loaded instead of the new weights.
WEIGHT_FILE_PATTERNS = (
    "{stem}.safetensors",
    "{stem}.bin",
    "{stem}-?????-of-?????.*",
    "diffusion_pytorch_model.*.index{variant}.json",
)


class PortablePipeline(StockTwin, DiffusionPipeline):
    """Loads any stock DDPM, and saves itself as one."""

    stock_class = DDPMPipeline
    model_cpu_offload_seq = "unet"

    def __init__(self, unet: UNet2DModel | PaperUNet | WrappedModule, scheduler: SchedulerMixin) -> None:
        super().__init__()
        check_network_inputs(unet)
        self._guide = GUIDE_BY_NETWORK.get(unet)
        self._has_sought_guide = unet in GUIDE_BY_NETWORK
        if type(unet) is UNet2DModel:
            unet = PaperUNet.from_stock(unet)
        if type(scheduler) is DDPMScheduler:
            scheduler = DDPMPaperScheduler.from_config(scheduler.config)
        self.register_modules(unet=unet, scheduler=scheduler)
        self.engine = fast.Engine()
        self._record: Record | None = None
        self.folder: Path | None = None
        """Where it was loaded from or trained in, whose record other jobs may add to."""
        if upgraded := upgraded_fits(scheduler.config, lambda: self.process):
            scheduler.register_to_config(**upgraded)

    @property
    def components(self) -> dict[str, Any]:
        """The network and the scheduler, as constructor arguments for this class or for a diffusers pipeline."""
        components = super().components
        if type(self.unet) is PaperUNet:  # `from_pipe` accepts only the exact class in a pipeline's signature.
            components["unet"] = self.unet.view_as_diffusers_model()
        if self._has_sought_guide:
            GUIDE_BY_NETWORK[components["unet"]] = self._guide
        return components

    @property
    def paper_scheduler(self) -> DDPMPaperScheduler:
        """The diffusion that the network was trained on, whichever scheduler is in place."""
        if isinstance(self.scheduler, DDPMPaperScheduler):
            return self.scheduler
        if not hasattr(self.scheduler, "alphas_cumprod"):
            raise UserError(f"{type(self.scheduler).__name__} does not describe a DDPM, so this model is not one.")
        config = {"_class_name": type(self.scheduler).__name__, **self.scheduler.config}
        return DDPMPaperScheduler.from_config(config)

    @property
    def process(self) -> Process:
        """The schedule, and how the network's output is read."""
        return self.paper_scheduler.process

    @property
    def image_shape(self) -> Shape:
        """(channels, height, width)."""
        return image_shape(self.unet.config)

    @property
    def has_alpha(self) -> bool:
        """Whether the last channel is opacity."""
        return bool(self.unet.config.get(ALPHA_KEY))

    @property
    def classes(self) -> Classes:
        """Turns class names into a `Condition`."""
        return Classes.of(self.unet.config)

    @property
    def class_names(self) -> list[str]:
        """In index order. An unconditional model has none."""
        return self.classes.names

    @property
    def pairing(self) -> Pairing | None:
        """What its input images are like, if the model was trained on pairs."""
        return Pairing.of(self.unet.config)

    def refuse_pairs(self) -> None:
        """For what needs a model that draws from noise alone."""
        if self.pairing:
            raise UserError("This model draws an image given another. Use `ddpm-hf translate`, or pipe.translate.")

    @property
    def guide(self) -> PaperUNet | None:
        """The weaker network that the run kept for autoguidance."""
        if not self._has_sought_guide and own_scale(self.unet):  # diffusers itself loaded the pipeline.
            self.guide = load_sibling_guide(self.unet)
        return self._guide

    @guide.setter
    def guide(self, guide: PaperUNet | None) -> None:
        self._guide = GUIDE_BY_NETWORK[self.unet] = guide
        self._has_sought_guide = True

    @property
    def autoguidance_scale(self) -> float:
        """The default for few-step sampling. It is 1 for a model that has no guide."""
        return 1.0 if self.guide is None else own_scale(self.unet) or 1.0

    def set_guide(self, guide: PaperUNet, scale: float) -> None:
        """Make `guide` the model's own, to be saved with it and used by default.

        Args:
            guide: a weaker network with the same schedule, prediction type and classes.
            scale: the default `autoguidance_scale`.

        Examples:
            >>> weaker = DDPMPaperPipeline.from_pretrained("runs/mine")
            >>> pipe.set_guide(weaker.unet, 1.5)
        """
        self.guide = guide
        self.unet.register_to_config(**{AUTOGUIDANCE_KEY: scale})

    @property
    def fits(self) -> Fits:
        """What has been fitted to this very model."""
        model = model_id(weights_id(self.unet), self.process.id)
        return Fits.read(self.scheduler.config, model, self.autoguidance_scale)

    @property
    def record(self) -> Record:
        """How these weights were trained and what they scored.

        It loses its scores when the schedule or the prediction type changes. When the weights do, it loses all but a
        finding of memorisation.
        """
        weights = weights_id(self.unet)
        process = self.process.id
        if self._record is None:
            self._record = hub.published_record(self.unet, process) or Record(weights=weights, process=process)
        if self._record.weights != weights:
            self._record = self._record.for_weights(weights)
        if self._record.process != process:
            self._record = self._record.model_copy(update={"process": process, "scores": {}})
        return self._record

    @record.setter
    def record(self, record: Record | None) -> None:
        self._record = record

    def enable_fast_inference(self, precision: Precision = "auto", compile: fast.Compiled = False) -> fast.Engine:
        """Use the layout and kernels that are fastest on the current device. The network itself stays as it is.

        Args:
            precision: "fp32", "bf16", "fp16", "int8", or "auto" for bf16 or fp16 where the hardware is fast in it.
            compile: spend a minute or two at the first call, which only a long job repays. "graphs" adds CUDA graphs.

        Returns:
            What was chosen. It prints as one line.

        Examples:
            >>> print(pipe.enable_fast_inference())
        """
        self.engine = fast.Engine.fastest(self._execution_device, precision, compile).suited_to(self.unet)
        return self.engine

    # Loading, saving and publishing

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *, network: nn.Module | None = None, **kwargs: Any
    ) -> Self:
        """Load a saved or stock DDPM.

        Args:
            pretrained_model_name_or_path: a folder, a Hub id, or a file in a run's `checkpoints` folder.
            network: for a run that trained a network of your own, another of its kind. A copy of it gets the weights.
            kwargs: those of `DiffusionPipeline.from_pretrained`.

        Returns:
            The pipeline, on the CPU.

        Examples:
            >>> pipe = DDPMPaperPipeline.from_pretrained("google/ddpm-cifar10-32")
        """
        name = os.path.expanduser(pretrained_model_name_or_path)  # noqa: PTH111 (a Hub id is no path)
        pipe = cls.without_record(name, network, **kwargs)
        if is_checkpoint(name):
            pipe.folder = Path(name).absolute()
            return pipe
        # A scheduler that is passed in is not the one that anything in the folder was measured with.
        pipe.record = Record.load(Path(name), "unknown" if "scheduler" in kwargs else pipe.process.id)
        pipe.folder = None if hub_id(name) else Path(name).absolute()
        return pipe

    @classmethod
    def without_record(cls, name: str, network: nn.Module | None = None, **kwargs: Any) -> Self:
        """`from_pretrained`, without what was recorded beside the model."""
        if is_checkpoint(name):
            return cls._from_checkpoint(name, kwargs)
        is_callers_network = network is None and "unet" in kwargs
        if network is not None:
            kwargs["unet"] = WrappedModule.load(network, Path(name) / "unet")
        if not (hub_id(name) or (Path(name) / cls.config_name).is_file()):
            raise OSError(f"{name} holds no saved pipeline. Give a folder that has a {cls.config_name}, or a Hub id.")
        try:
            # Loading this way leaves a missing weight on the meta device, where it can be seen.
            pipe = patiently(super().from_pretrained)(name, **kwargs | {"low_cpu_mem_usage": True})
        except UserError:
            raise
        except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
            cause = one_line(repr(error))
            raise UserError(f"{name} is not a DDPM pipeline, or its configs are damaged ({cause}).") from error
        except OSError as error:
            if not hub_id(name):
                raise
            cause = one_line(error.__cause__ or error)
            raise OSError(f"{name} is not a folder here, and the Hub did not give it: {cause}") from error
        if kwargs.get("device_map") is None:
            require_weights([key for key, weight in pipe.unet.named_parameters() if weight.is_meta])
            unmap(pipe.unet)
        pipe.guide = load_guide(name, kwargs) if own_scale(pipe.unet) else None
        if not is_callers_network:
            pipe.mark_origin(name)
        return pipe

    @classmethod
    def _from_checkpoint(cls, name: str, arguments: dict[str, Any]) -> Self:
        if arguments:
            raise UserError(f"A checkpoint is loaded as it is. Leave {min(arguments)} out.")
        state, tensors = require_checkpoint(Path(name))
        pipe = cls(stored_network(state, under("ema", tensors)), DDPMPaperScheduler.from_config(state.scheduler))
        if guide := under("guide", tensors):
            pipe.set_guide(stored_network(state, guide), state.settings["autoguidance_scale"])
        pipe.record = checkpoint_record(Path(name), state, pipe.record)
        pipe.mark_origin(name)
        return pipe

    def mark_origin(self, name: str) -> None:
        """Let the network remember that it is that of the pipeline saved as `name`."""
        if hasattr(self.scheduler, "alphas_cumprod"):
            Origin(str(anchored(name)), dict(self.paper_scheduler.config), dict(self.unet.config)).mark(self.unet)

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        _refuse_other_parts(config_dict)
        return super().extract_init_dict(config_dict, **kwargs)

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        _refuse_other_parts(pipeline.config)
        pipe = super().from_pipe(pipeline, **kwargs)
        if isinstance(pipeline, PortablePipeline):
            pipe.guide = pipeline.guide
            pipe.record = pipeline._record
            pipe.folder = pipeline.folder
        return pipe

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
        push_to_hub: bool = False,
        **hub_arguments: Any,
    ) -> None:
        """Save as a stock `DDPMPipeline`, with any adapters merged.

        Args:
            save_directory: the folder. A model that is there is replaced.
            safe_serialization: write safetensors.
            variant: a name for these weights beside others, such as "fp16".
            max_shard_size: split the weights into files of at most this size.
            push_to_hub: also publish the pipeline, though nothing else in the folder.
            hub_arguments: those of `push_to_hub`.

        Examples:
            >>> pipe.save_pretrained("copy")
        """
        if hub_arguments and not push_to_hub:
            raise UserError(f"{min(hub_arguments)} has no effect without push_to_hub=True.")
        folder = Path(save_directory).expanduser()
        # Under a launcher, every process of a script may make this call.
        with writing(folder, wait=600 if processes_started() > 1 else 0) as writer:
            self.save_with(writer, safe_serialization, variant, max_shard_size)
        if push_to_hub:
            repo_id = hub_arguments.pop("repo_id", folder.resolve().name)
            self.push_to_hub(repo_id, variant=variant, **hub_arguments)

    def save_with(
        self,
        writer: Writer,
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        """`save_pretrained`, in a folder that the caller holds. As in diffusers, a model that is there is replaced."""
        suffix = f".{variant}" if variant else ""
        stem = f"diffusion_pytorch_model{suffix}"
        patterns = [pattern.format(stem=stem, variant=suffix) for pattern in WEIGHT_FILE_PATTERNS]
        old_weights = {f"unet/{path.name}" for pattern in patterns for path in (writer.folder / "unet").glob(pattern)}
        self._read_record(self.folder)
        self._read_record(writer.folder)  # This also stops at a record.json that is not ours.
        with writer.stage() as stage:
            self.write_files(stage, safe_serialization, variant, max_shard_size)
            written = set(staged_names(stage))
            writer.adopt(written | old_weights)
        writer.remove((old_weights | {RECORD, *GUIDE_FILES}) - written)

    def write_files(self, stage: Path, *options: Any) -> None:
        """Fill an empty folder. `options` are those of diffusers' `save_pretrained`."""
        portable = self._portable()
        DiffusionPipeline.save_pretrained(portable, os.fspath(stage), *options)
        portable.write_guide(stage)
        if self._record is not None:
            self.record.write(stage)

    def write_guide(self, stage: Path) -> None:
        if self.guide is not None and own_scale(self.unet):
            self.guide.save_pretrained(stage / GUIDE)

    @naming_arguments
    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        safe_serialization: bool = True,
        variant: str | None = None,
        revision: str | None = None,
        *,
        dataset: TrainingSource = None,
        allow_memorised: bool = False,
        allow_unchecked: bool = False,
    ) -> str:
        """Publish the pipeline and its card in one commit.

        The card's samples are first compared with the training images, and are left out if those cannot be had.

        Args:
            repo_id: such as "org/my-ddpm".
            commit_message: by default one of ours.
            private: a new repository is private unless this is False. One that exists keeps its visibility.
            token: by default that of `hf auth login`.
            create_pr: open a pull request in the place of a commit.
            safe_serialization: must be true.
            variant: "fp16" also uploads half-precision weights.
            revision: the branch to commit to.
            dataset: the training images, if the model has no record of them or they have moved.
            allow_memorised: publish to a public repository even if the model reproduces its training images.
            allow_unchecked: publish to a public repository even if the check for copies gives no verdict.

        Returns:
            The commit's URL.

        Examples:
            >>> pipe.push_to_hub("org/my-ddpm")
        """
        if not safe_serialization:
            raise UserError("Only safetensors weights are published. Leave safe_serialization out.")
        portable = self._portable()
        if not isinstance(portable.unet, PaperUNet):
            kind = type(portable.unet).__name__
            raise UserError(f"diffusers could not load a {kind} from the Hub. Save it instead.")
        target = hub.Target(repo_id, private, token, revision, create_pr)
        self._read_record(self.folder)
        known = self.record.verdict
        try:
            return hub.publish(
                self, portable, target, dataset, allow_memorised, allow_unchecked, variant, commit_message
            )
        finally:  # Copies that were found stay on record, even if the data is gone by the next push.
            if self.folder and self.record.verdict != known:
                self.keep_findings(self.folder, self.record.model_copy(update={"scores": {}}))

    def _read_record(self, folder: Path | None) -> None:
        if folder and (stored := Record.load(folder, self.process.id)):
            self.record.fill_from(stored)

    @classmethod
    def keep_findings(cls, folder: Path, findings: Record) -> None:
        """Record scores and a verdict beside a saved model, for its card, unless it has been replaced since.

        A run may hold the same weights twice. Copies that any of its weights drew also count against its model.
        """
        run = run_folder(folder)
        for place in dict.fromkeys([folder, run, run / BEST]):
            if (place / cls.config_name).is_file() and (findings.scores or findings.verdict):
                cls._keep(place, findings, is_subject=place == folder, is_its_run=place == run != folder)

    @classmethod
    def _keep(cls, folder: Path, findings: Record, is_subject: bool, is_its_run: bool) -> None:
        try:
            with writing(folder, RECORD_WAIT_SECONDS) as writer, without_loading_bar():
                record = cls.from_pretrained(folder).record
                if is_subject and findings.scores and record.model != findings.model:
                    logger.warning("%s now holds another model, so the scores are not recorded for its card.", folder)
                if is_its_run and record.weights != findings.weights:
                    findings = findings.for_weights(record.weights)
                if record.weights == findings.weights:
                    record.add(findings)
                    with writer.stage() as stage:
                        record.write(stage)
        except (OSError, ValueError) as error:
            logger.warning("Nothing was recorded beside the model, for its card. %s", str(error).partition(". ")[0])

    def _stock_entries(self) -> dict[str, Any]:
        twins = {name: getattr(part, "stock_class", None) for name, part in super().components.items()}
        parts = {name: ["diffusers", twin.__name__] for name, twin in twins.items() if twin}
        # Plain diffusers then stops at loading a model of pairs, with the name of the class that it lacks.
        return ({"_class_name": "DDPMPaperPipeline"} if self.pairing else super()._stock_entries()) | parts

    def _portable(self) -> PortablePipeline:
        """Without a swapped-in scheduler that stock `DDPMPipeline` would call wrongly."""
        scheduler = self.scheduler if runs_in_stock_pipeline(self.scheduler) else self.paper_scheduler
        check_scheduler(scheduler)
        portable = PortablePipeline(portable_network(self.unet), scheduler)
        portable.guide = self.guide
        return portable


def _refuse_other_parts(config: dict[str, Any]) -> None:
    """With an autoencoder or a text encoder left out, the network's output would pass for images."""
    parts = [name for name, entry in config.items() if isinstance(entry, list | tuple) and any(entry)]
    if others := [name for name in parts if name not in ("unet", "scheduler") and not name.startswith("_")]:
        kind = config.get("_class_name", "pipeline")
        raise UserError(f"This {kind} needs its {others[0]}, so it is not a DDPM of pixels. Use it with diffusers.")
