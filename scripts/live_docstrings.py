"""For the API reference: take docstrings from the imported package, where `with_help_of` has completed them."""

import inspect
from typing import Any

import griffe


class LiveDocstrings(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring and any("with_help_of" in decorator.callable_path for decorator in func.decorators):
            func.docstring.value = inspect.getdoc(griffe.dynamic_import(func.path)) or ""
