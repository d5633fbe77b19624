"""The default worker timeout, and the validation of options that are given in seconds."""

import math

from scnnbench.errors import InputError

DEFAULT_TIMEOUT_S = 300


def validate_duration(option_name: str, seconds: float | None) -> None:
    """Raise InputError unless `seconds` is None, or finite and positive."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"The {option_name} must be a number of seconds above 0, not {seconds:g}.")
