"""User-facing exceptions, and the input validation that all packages share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """An argument or input file is invalid. The message gives the cause and fix. Exit status 2."""


class UserCodeError(InputError):
    """The user's code raised. The message contains its traceback, without scnnbench's frames."""


class JobError(RuntimeError):
    """A valid job failed while it was running. Exit status 1."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Build the hint that follows an unknown name in an error message.

    Args:
        name: The name that the user wrote.
        choices: The valid names.

    Returns:
        A sentence with the closest choice, or with all choices if none is close.

    Example:
        >>> format_suggestion("mnsit", ["mnist", "cifar10"])
        "Did you mean 'mnist'?"
    """
    import difflib

    names = list(choices)
    anagrams = [choice for choice in names if sorted(choice) == sorted(name.lower())]
    matches = anagrams or difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(names)}."


def match_choice(name: object, choices: Iterable[str], description: str) -> str:
    """Match a name to a choice, ignoring letter case, spaces, hyphens and underscores.

    Args:
        name: The value that the user wrote.
        choices: The valid names.
        description: What the name denotes, for the error message.

    Returns:
        The matching element of `choices`.

    Raises:
        InputError: No choice matches.

    Example:
        >>> match_choice("CUDA_Graph", ["stock", "cuda-graph"], "engine")
        'cuda-graph'
    """
    names = list(choices)
    for candidate in names:
        if _normalize_choice(candidate) == _normalize_choice(str(name)):
            return candidate
    raise InputError(f"Unknown {description} '{name}'. {format_suggestion(str(name), names)}")


def _normalize_choice(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


MAX_TOML_BYTES = 16 * 2**20


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a user's TOML file.

    Args:
        path: A UTF-8 file, with or without a byte-order mark.

    Returns:
        The top-level table.

    Raises:
        InputError: The file is unreadable, too large or invalid.

    Example:
        >>> from scnnbench.models.layers.parser import BUILTIN_DIRECTORY
        >>> read_toml(BUILTIN_DIRECTORY / "scnnb.toml")["recipe"]
        'scnnb'
    """
    import tomllib

    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} exceeds the TOML size limit of {MAX_TOML_BYTES >> 20} MiB.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
