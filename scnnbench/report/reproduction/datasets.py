"""The rules by which a JPEG copy of CIFAR-10 substitutes for the original."""

from collections.abc import Mapping

from scnnbench.report.reproduction.papers import CIFAR10_JPEG


def get_original_dataset(name: str) -> str:
    """Return "cifar10" for its JPEG copy, and any other `name` unchanged."""
    return "cifar10" if name == CIFAR10_JPEG else name


def rank_datasets(sizes: Mapping[str, int]) -> list[str]:
    """Return the names in `sizes`, largest first.

    If both CIFAR-10 and its JPEG copy are present, the original takes the higher of their ranks
    and the copy is last.
    """
    scores = dict(sizes)
    if "cifar10" in scores:
        for name in (name for name in sizes if name.startswith(CIFAR10_JPEG)):
            scores |= {"cifar10": max(scores["cifar10"], sizes[name]), name: -1}
    return sorted(scores, key=lambda name: (-scores[name], name))
