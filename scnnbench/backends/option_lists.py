"""Options that take one value or several. `scnnbench --help` imports this module."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

from scnnbench.errors import InputError


def parse_list(value: Any, separators: str = "") -> list[Any]:
    """Normalize an option that takes one value or several.

    Args:
        value: None, a single value or an iterable. A string or a mapping is a single value.
        separators: The characters at which each string is split.

    Returns:
        The values. A string with only separators is kept, so that validation rejects it.

    Example:
        >>> parse_list(["torch,onnx", "compile"], ",")
        ['torch', 'onnx', 'compile']
    """
    if value is None:
        return []
    is_single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    values = []
    for item in [value] if is_single else value:
        if separators and isinstance(item, str):
            parts = map(str.strip, re.split(f"[{re.escape(separators)}]", item))
            values += list(filter(None, parts)) or [item]
        else:
            values.append(item)
    return values


def parse_integers(value: Any, option_name: str) -> list[int]:
    """Like `parse_list`, for integers. The InputError for another value names `option_name`."""
    items = parse_list(value, ", ")
    try:
        return [int(item) if isinstance(item, str) else operator.index(item) for item in items]
    except (TypeError, ValueError):
        text = ",".join(map(str, items))
        raise InputError(f"{option_name} takes whole numbers, such as 1,2, not '{text}'.") from None
