"""Reading a state dict in the format from before PyTorch 1.6, which `weights_only=True` rejects."""

import pickle
import tarfile
from typing import IO, Any

import torch

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _RestrictedPickle:
    """A `pickle_module` for `torch.load` that can build only dicts and tensors. torch resolves storage types itself."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in _ALLOWED_GLOBALS:
                raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a weights file")
            return super().find_class(module, name)

    @classmethod
    def load(cls, file: IO[bytes], **options: Any) -> Any:
        return cls.Unpickler(file, **options).load()


def load_legacy_state_dict(path: str) -> dict[str, torch.Tensor]:
    """Load the tensors in `path`, and raise `UnpicklingError` for any other object."""
    if tarfile.is_tarfile(path):  # torch would extract it to disk.
        raise pickle.UnpicklingError("tar archives are not allowed")
    return torch.load(path, map_location="cpu", pickle_module=_RestrictedPickle, weights_only=False)
