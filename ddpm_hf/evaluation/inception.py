"""The paper's FID and Inception score, which torch-fidelity computes."""

from importlib.util import find_spec
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ddpm_hf.data import ImageSet
from ddpm_hf.data.source import fingerprint
from ddpm_hf.errors import UserError
from ddpm_hf.evaluation.legacy_weights import load_legacy_state_dict
from ddpm_hf.images import three_bands

DIMENSIONS = 2048
EXTRACTOR = "Inception-v3 through torch-fidelity"


def require_inception(weights: str | None) -> None:
    if find_spec("torch_fidelity") is None:
        raise UserError('FID and the Inception score need torch-fidelity. In the checkout, run: pip install ".[fid]"')
    if weights is not None:
        try:  # torch-fidelity would unpickle whatever the file holds.
            if is_zipfile(weights):
                torch.load(weights, map_location="cpu", weights_only=True)
            else:
                load_legacy_state_dict(weights)
        except UnpicklingError, EOFError, RuntimeError:
            raise UserError(f"{weights} is not a file of plain weights. Use torch-fidelity's standard one.") from None


class _Colour(Dataset[Tensor]):
    def __init__(self, images: ImageSet) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return three_bands(self.images[[index]])[0]


def inception_scores(
    samples: ImageSet, reference: ImageSet, weights: str | None, device: torch.device
) -> dict[str, float | None]:
    from torch_fidelity import calculate_metrics

    scores = calculate_metrics(
        input1=_Colour(samples),
        input2=_Colour(reference),
        input2_cache_name=f"ddpm_hf-{fingerprint(reference.digest, files=[weights] if weights else [])}",
        isc=True,
        isc_splits=min(10, len(samples) // 2),
        fid=min(len(samples), len(reference)) > DIMENSIONS,
        feature_extractor_weights_path=weights,
        cuda=device.type == "cuda",
        save_cpu_ram=True,
        verbose=False,
    )
    names = {
        "fid": "frechet_inception_distance",
        "inception_score": "inception_score_mean",
        "spread": "inception_score_std",
    }
    return {ours: scores.get(theirs) for ours, theirs in names.items()}
