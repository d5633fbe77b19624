"""Text formatting that the pages share."""

import re

from scnnbench.results.training import TrainRecord
from scnnbench.system.digest import compute_digest

COLLAPSED_REMARK = "predicts one class"


def format_count(count: int, noun: str) -> str:
    """Return `1 seed` or `3 seeds`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_changed_settings(run: TrainRecord) -> str:
    """Return the recipe settings that the user overrode, as `epochs=2, shift=0`."""
    return ", ".join(f"{key}={run.settings[key]}" for key in sorted(run.changed))


def make_file_stem(*parts: object) -> str:
    """Join `parts` into a portable file name. A digest keeps sanitized names distinct."""
    text = "-".join(map(str, parts)).replace("×", "x")
    stem = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return stem if stem == text and len(stem) <= 64 else f"{stem[:56]}-{compute_digest(text)[:6]}"
