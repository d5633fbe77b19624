"""A model's layers as a tree of modules, each with the sum of its descendants' counts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from scnnbench.analyzer.aggregation import Counts, LayerCount


class TreeRow(NamedTuple):
    level: int  # 0 at the top level
    label: str  # the name relative to the parent module
    total: LayerCount


def build_module_tree(counts: Counts, depth: int) -> list[TreeRow]:
    """Return the rows of the module tree in pre-order, down to `depth`."""
    return list(_iter_rows(counts, counts.collapse_layers(depth), "", 0))


def choose_display_depth(counts: Counts, max_rows: int) -> int:
    """Return the greatest depth whose tree has at most `max_rows` rows, or 1 if none does."""
    max_depth = max((counts.get_depth(layer.name) for layer in counts.layers), default=1)
    names: set[str] = set()
    for depth in range(1, max_depth + 1):
        names.update(counts.get_ancestor_name(layer.name, depth) for layer in counts.layers)
        if len(names) > max_rows:
            return max(depth - 1, 1)
    return max_depth


def _iter_rows(
    counts: Counts, layers: list[LayerCount], parent: str, level: int
) -> Iterator[TreeRow]:
    groups: dict[str, list[LayerCount]] = {}
    for layer in layers:
        groups.setdefault(counts.get_ancestor_name(layer.name, level + 1), []).append(layer)
    for name, members in groups.items():
        label = name.removeprefix(parent).removeprefix(counts.separator)
        if name == parent:  # the module's own operators, such as a residual addition
            own_count = members[0]
            if own_count.macs or own_count.params or own_count.other_ops or own_count.uncounted:
                yield TreeRow(level, "(own)", replace(own_count, output_shape=None))
        elif len(members) == 1:
            leaf = members[0]
            yield TreeRow(
                level, leaf.name.removeprefix(parent).removeprefix(counts.separator), leaf
            )
        else:
            yield TreeRow(level, label, counts.merge_module_layers(name, members))
            yield from _iter_rows(counts, members, name, level + 1)
