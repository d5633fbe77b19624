"""What a repository declares about its model's input and output."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Description:
    """The input shape, class count and preprocessing of a hub model."""

    image_shape: tuple[int, ...] | None
    class_count: int | None
    # The known fields of `Preprocessing`, and timm's `crop_fraction`, which gives `resize` for
    # other input sizes.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    # Why `preprocessing` does not reproduce the library's transform, if it does not.
    unsupported_reason: str | None = None
