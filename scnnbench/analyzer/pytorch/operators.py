"""Operator metadata for the recorder, and traversal of the tensors in arguments and results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from scnnbench.analyzer.pytorch import mac_ops, shape_rules
from scnnbench.analyzer.pytorch.non_mac_ops import get_non_mac_kind


@dataclass(frozen=True, slots=True)
class OperatorInfo:
    name: str
    rule: mac_ops.CostRule | None
    has_macs: bool
    non_mac_kind: str | None
    should_decompose: bool
    shape_rule: shape_rules.ShapeRule | None
    runs_on_meta: bool
    defaults: tuple[tuple[str, Any], ...]
    mutated_indices: tuple[int, ...]  # of the arguments that it writes
    is_random: bool = False

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return all arguments in schema order, with defaults applied."""
        if len(args) == len(self.defaults):
            return list(args)
        return [*args, *(kwargs.get(name, value) for name, value in self.defaults[len(args) :])]

    def list_mutated_tensors(self, values: list[Any]) -> list[torch.Tensor]:
        return (
            list_tensors([values[index] for index in self.mutated_indices])
            if self.mutated_indices
            else []
        )


@cache
def get_operator_info(op: Any) -> OperatorInfo:
    schema = op._schema
    name = schema.name
    mac_rule = mac_ops.MAC_RULES.get(name) or mac_ops.MAC_RULES.get(name.removesuffix("_"))
    rule, kind = mac_rule or mac_ops.POOL_RULES.get(name), get_non_mac_kind(op)
    is_known_to_dispatcher = torch._C._dispatch_has_kernel(op.name())

    def has_kernel(key: str) -> bool:
        # op.has_kernel_for_dispatch_key would also report kernels that are written in Python.
        query_dispatcher = torch._C._dispatch_has_kernel_for_dispatch_key
        return is_known_to_dispatcher and query_dispatcher(op.name(), key)

    # `reshape`, `to` and `dropout` copy only in some cases, so they are decomposed.
    is_leaf = rule is not None or kind not in (None, "view", "elementwise")
    has_out = any(argument.is_out for argument in schema.arguments)
    return OperatorInfo(
        name=name,
        rule=rule,
        has_macs=mac_rule is not None,
        non_mac_kind=kind,
        should_decompose=not is_leaf and has_kernel("CompositeImplicitAutograd"),
        shape_rule=None if has_out else shape_rules.SHAPE_RULES.get(name),
        # The fbgemm functions have no per-device kernels, and dereference their arguments' data.
        runs_on_meta="fbgemm_" not in name
        and (name.startswith(("aten::", "prims::")) or has_kernel("Meta")),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        defaults=tuple((argument.name, argument.default_value) for argument in schema.arguments),
        mutated_indices=tuple(
            index
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
    )


def iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in `value`, recursing into sequences, dicts and object attributes."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            pending += reversed(item)
        elif id(item) not in seen and not callable(item):
            seen.add(id(item))
            children = item if isinstance(item, dict) else getattr(item, "__dict__", None)
            pending += reversed(children.values()) if isinstance(children, dict) else ()


def list_tensors(values: Any) -> list[torch.Tensor]:
    """Return the tensors in an operator's arguments or results, including those in lists."""
    if isinstance(values, torch.Tensor):
        return [values]
    tensors = []
    for value in values if isinstance(values, list | tuple) else ():
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


def replace_tensors(value: Any, transform: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return transform(value)
    if isinstance(value, list | tuple):
        return [replace_tensors(item, transform) for item in value]
    return value
