"""A dataset's image shape and class count. For a built-in dataset, numpy is not imported."""

from collections.abc import Sequence

from scnnbench.data.builtin.registry import find_builtin_dataset
from scnnbench.system.files import StrPath


def get_dataset_shape(
    name_or_path: StrPath, image_shape: Sequence[int] | None = None
) -> tuple[tuple[int, ...], int]:
    """Find a dataset's image shape and class count, loading it only if necessary.

    Args:
        name_or_path: A built-in dataset's name, or a path.
        image_shape: The channels, height and width to convert to.

    Returns:
        The image shape and the class count.

    Example:
        >>> get_dataset_shape("cifar10")
        ((3, 32, 32), 10)
    """
    builtin = find_builtin_dataset(name_or_path)
    if builtin is not None and image_shape is None:
        return builtin.image_shape, len(builtin.classes)
    from scnnbench.data.loading import load_dataset

    info = load_dataset(name_or_path, image_shape=image_shape).info
    return info.image_shape, len(info.classes)
