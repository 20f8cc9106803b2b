"""Reading a file of settings."""

from pathlib import Path
from typing import Any

import yaml

from ddpm_hf.errors import UserError, one_line


def read_settings(path: str) -> dict[str, Any]:
    """Each value as it was typed, for its setting's own type to parse. YAML would make 8 of 010, and 1.1 of 1.10."""
    try:
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {one_line(error, None)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `name: value` lines, like the settings.yaml of a run.")
    settings = {}
    for key, node in root.value:
        name = str(key.value).replace("-", "_")
        where = f"{path}, line {key.start_mark.line + 1}"
        if name in settings:
            raise UserError(f"{where}: {name} is set twice. Remove one.")
        if node.value == "":
            raise UserError(f"{where}: {name} is empty. Give a value, or remove the line.")
        settings[name] = _as_typed(node)
    return settings


def _as_typed(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [item.value for item in node.value]
    return None if node.tag.endswith(":null") else node.value
