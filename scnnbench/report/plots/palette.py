"""The colors of models and of other series."""

from collections.abc import Iterable

# The first ten are colorblind-safe.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
COLORS += ["#332288", "#882255", "#999933", "#444444"]
COLORS += ["#aa4499", "#117733", "#ee3377", "#8c510a", "#44aa99", "#7f6fe8"]
COLORS += ["#b2182b", "#66a61e", "#004455", "#c9a27c"]
GRAY = "#999999"


def assign_model_colors(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct color for as many of `names` as the palette allows."""
    return dict(zip(names, COLORS, strict=False))
