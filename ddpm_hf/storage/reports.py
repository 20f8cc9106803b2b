"""The reports that jobs return and that a record keeps. They are dicts, as they are in JSON."""

from typing import Any, NotRequired, TypedDict


class DataSummary(TypedDict):
    """Images, as they may be published: with no path."""

    name: str | None
    hub_id: str | None
    split: str
    num_images: int
    digest: str
    resized: bool


class TrainingSummary(TypedDict):
    steps: int
    minutes: float
    runtime: str
    data: DataSummary
    fine_tuned: bool
    base_model: str | None
    settings: dict[str, Any]
    log: list[dict[str, Any]]


class Report(TypedDict):
    weights: str | None
    """The id of the weights that were scored, if it is known."""
    num_images: int
    reference: DataSummary
    methods: dict[str, str]
    """How each score was made, in a sentence."""
    spreads: dict[str, float | None]


class LikelihoodReport(Report):
    bits_per_dim: float
    standard_error: float | None
    prior: float
    diffusion: float
    decoder: float
    variance: str
    evaluations: int
    exact: bool
    resized: bool


class QualityReport(Report):
    frechet_distance: float | None
    kid: float
    precision: float
    recall: float
    fid: NotRequired[float | None]
    inception_score: NotRequired[float | None]
    near_copies: list[int]
    """The indices of the samples that were flagged."""
    near_copy_share: float | None
    memorised: bool | None
    """None where the check cannot tell."""
    network_precision: NotRequired[str | None]
    sampling: dict[str, Any] | None
    extractors: dict[str, str]
    preprocessing: str
    notes: list[str]


class Scores(TypedDict, total=False):
    likelihood: LikelihoodReport
    quality: QualityReport
