"""The optional libraries that build hub models."""

import importlib.util

from scnnbench.errors import InputError


def require_library(name: str, model_text: str) -> None:
    """Raise InputError if the package `name` of the `hub` extra is not installed."""
    if importlib.util.find_spec(name) is None:
        raise InputError(
            f"{model_text} requires the package {name}. Install it with "
            "pip install 'scnnbench[hub]'."
        )
