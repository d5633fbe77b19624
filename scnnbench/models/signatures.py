"""Inspecting the signature of a user's function."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature:
    """Inspect a callable whose annotations may refer to names that only a type checker imports.

    Args:
        function: The function or class.
        follow_wrapped: Whether to inspect the function inside a decorator instead.

    Returns:
        The signature, with undefined names as forward references.

    Example:
        >>> str(get_signature(lambda width=2: width, follow_wrapped=False))
        '(width=2)'
    """
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # scripts/gpu also runs on 3.12
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, follow_wrapped=follow_wrapped, **options)
