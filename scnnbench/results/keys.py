"""Versioned job keys: a field added after format version 1 does not change existing keys."""

from collections.abc import Collection, Mapping
from typing import Any


def select_key_fields(
    values: Mapping[str, Any], defaults: Mapping[str, Any], version_1_fields: Collection[str]
) -> dict[str, Any]:
    """Return the entries of `values` that are hashed into a key.

    A version 1 field is always hashed. A later field is hashed only when it differs from its
    entry in `defaults`, so that default must select the behaviour from before the field existed.
    """
    return {
        name: value
        for name, value in values.items()
        if name in version_1_fields or name not in defaults or value != defaults[name]
    }
