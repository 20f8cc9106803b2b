"""Stock on disk, paper classes in memory: what lets plain diffusers load our models, and us load theirs."""

import inspect
import json
from typing import Any, ClassVar

# Keys of the network's config, which go with a model to the Hub. Stock diffusers ignores them, and keeps them.
ALPHA_KEY = "_alpha"
AUTOGUIDANCE_KEY = "_autoguidance_scale"
CLASS_NAMES_KEY = "_class_names"
INPUT_KEY = "_input"
MEMORISED_KEY = "_memorised"
PATCHES_KEY = "_patches"
SATURATED_KEY = "_saturated"
SIZE_KEY = "_sample_size"
WINDOW_KEY = "_window"


class StockTwin:
    """Mixin for a diffusers component that is saved as `stock_class` and reads its configs."""

    stock_class: ClassVar[type]

    def to_json_string(self) -> str:
        config = json.loads(super().to_json_string())  # type: ignore[misc]
        config.pop("_name_or_path", None)  # A local path, which must not be published.
        return json.dumps(config | self._stock_entries(), indent=2, sort_keys=True) + "\n"

    def _stock_entries(self) -> dict[str, Any]:
        return {"_class_name": self.stock_class.__name__}


def with_stock_defaults(config: dict[str, Any], cls: type[StockTwin]) -> dict[str, Any]:
    """`config` with what its author left at a default spelled out, so that the paper's defaults do not apply."""
    explicit = {key: value for key, value in config.items() if key != "_use_default_values"}
    if config.get("_class_name", cls.__name__) == cls.__name__ and "_use_default_values" not in config:
        return explicit
    parameters = inspect.signature(cls.stock_class).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | explicit
