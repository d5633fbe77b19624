"""A model's counts by layer, by module, by operator kind and in total."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from scnnbench.analyzer.trace import LayerInfo, OpRecord, Shape, Trace, count_bytes_moved
from scnnbench.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_ADDITIVE_FIELDS = ("conv_macs", "macs", "other_ops", "params", "train_macs", "bytes_moved")
_JSON_TOTAL_KEYS = (
    *("model", "inputs", "conv_macs", "macs", "flops", "params", "trainable_params"),
    *("other_ops", "train_macs", "weight_bytes", "bytes_moved", "arithmetic_intensity"),
    *("peak_activation_bytes", "uncounted", "notes"),
)
_JSON_KIND_KEYS = ("kind", "calls", "macs", "other_ops", "train_macs", "bytes_moved")


@dataclass
class LayerCount:
    """A layer's own work, summed over its calls and excluding its submodules."""

    name: str
    type: str
    kind: str = "none"  # of its most expensive operator
    calls: int = 0
    output_shape: Shape | None = None  # of its last call
    eq3: str = ""
    conv_macs: int = 0
    macs: int = 0
    other_ops: int = 0
    params: int = 0
    train_macs: int = 0
    bytes_moved: int = 0
    uncounted: list[str] = field(default_factory=list)

    @property
    def flops(self) -> int:
        return 2 * self.macs

    def to_json(self) -> dict[str, Any]:
        shape = None if self.output_shape is None else list(self.output_shape)
        return {**vars(self), "output_shape": shape, "flops": self.flops}

    def add_op(self, op: OpRecord, has_backward: bool, bytes_moved: int, run_count: int) -> None:
        """Add the cost of `run_count` executions of `op`."""
        cost = op.cost
        self.macs += run_count * cost.macs
        self.train_macs += run_count * (cost.macs + (cost.backward_macs if has_backward else 0))
        self.other_ops += run_count * cost.other_ops
        self.bytes_moved += run_count * bytes_moved
        if cost.kind == "conv":
            self.conv_macs += run_count * cost.macs
        elif cost.kind == "uncounted" and op.name not in self.uncounted:
            self.uncounted.append(op.name)


def merge_layer_counts(name: str, type: str, layers: Iterable[LayerCount]) -> LayerCount:
    """Return one row, of kind "group", that holds the sums of `layers`."""
    rows = list(layers)
    sums: dict[str, Any] = {key: sum(getattr(row, key) for row in rows) for key in _ADDITIVE_FIELDS}
    uncounted = list(dict.fromkeys(op_name for row in rows for op_name in row.uncounted))
    return LayerCount(name, type, "group", 1, uncounted=uncounted, **sums)


@dataclass(repr=False)
class Counts:
    """The counts of one forward pass over the whole input, batch included.

    The totals are lower bounds if `uncounted` is not empty. docs/counting.md defines each
    attribute.
    """

    model: str
    inputs: list[str]
    conv_macs: int
    macs: int
    other_ops: int
    params: int
    trainable_params: int
    train_macs: int
    weight_bytes: int
    bytes_moved: int
    peak_activation_bytes: int
    uncounted: list[str]
    notes: list[str]
    layers: list[LayerCount]
    kinds: list[LayerCount]  # one row per operator kind; `calls` counts its operator calls
    modules: dict[str, LayerInfo]
    separator: str

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def arithmetic_intensity(self) -> float:
        """FLOPs per byte moved."""
        return self.flops / self.bytes_moved if self.bytes_moved else 0.0

    @property
    def title(self) -> str:
        return f"{self.model} at {', '.join(self.inputs)}"

    def to_json(self) -> dict[str, Any]:
        """Convert the counts to the object that `complexity --format json` prints.

        Returns:
            A JSON-serializable dict of the totals, `kinds` and `layers`.

        Example:
            >>> import scnnbench
            >>> scnnbench.analyze("lenet5").to_json()["macs"]
            416520
        """
        return {key: getattr(self, key) for key in _JSON_TOTAL_KEYS} | {
            "kinds": [{key: getattr(kind, key) for key in _JSON_KIND_KEYS} for kind in self.kinds],
            "layers": [layer.to_json() for layer in self.layers],
        }

    def to_frame(self, depth: int | None = None) -> "DataFrame":
        """Convert the per-layer counts to a DataFrame.

        Args:
            depth: Merge each layer into its ancestor module at this depth. None keeps all layers.

        Returns:
            One row per layer or module. The count columns sum to the totals.

        Example:
            >>> import scnnbench
            >>> int(scnnbench.analyze("lenet5").to_frame().macs.sum())
            416520
        """
        from pandas import DataFrame

        rows = [layer.to_json() for layer in self.collapse_layers(depth)]
        return DataFrame(rows, columns=list(LayerCount("", "").to_json()))

    def collapse_layers(self, depth: int | None) -> list[LayerCount]:
        """Return the layers, with those deeper than `depth` merged into their ancestor module."""
        if depth is None:
            return self.layers
        if depth < 1:
            raise InputError(f"depth must be 1 or more, not {depth}.")
        groups: dict[str, list[LayerCount]] = {}
        for layer in self.layers:
            groups.setdefault(self.get_ancestor_name(layer.name, depth), []).append(layer)
        return [self.merge_module_layers(name, layers) for name, layers in groups.items()]

    def get_ancestor_name(self, name: str, depth: int) -> str:
        # A leading separator, which is common in ONNX node names, does not add a level.
        components = name.split(self.separator)
        return self.separator.join(components[: depth + name.startswith(self.separator)])

    def get_depth(self, name: str) -> int:
        return name.removeprefix(self.separator).count(self.separator) + 1

    def merge_module_layers(self, name: str, layers: list[LayerCount]) -> LayerCount:
        if len(layers) == 1 and name not in self.modules:  # an ONNX scope with one node
            return replace(layers[0], name=name)
        if len(layers) == 1 and layers[0].name == name:
            return layers[0]
        info = self.modules.get(name) or LayerInfo("", output_shape=layers[-1].output_shape)
        merged = merge_layer_counts(name, info.type, layers)
        return replace(merged, calls=info.calls, output_shape=info.output_shape)

    def __repr__(self) -> str:
        keys = ("model", "conv_macs", "macs", "flops", "params", "uncounted")
        return f"Counts({', '.join(f'{key}={getattr(self, key)!r}' for key in keys)})"

    def _repr_html_(self) -> str:
        from html import escape

        from pandas import DataFrame

        rows = [*self.layers, merge_layer_counts("total", "", self.layers)]
        count_columns = ["conv_macs", "macs", "flops", "other_ops", "params"]
        frame = DataFrame([row.to_json() for row in rows])[["name", "type", *count_columns]]
        frame.insert(2, "output", ["×".join(map(str, row.output_shape or ())) for row in rows])
        formatters = dict.fromkeys(count_columns, "{:,}".format)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.list_notes())
        title = escape(self.title)
        return (
            f"<b>{title}</b>{frame.to_html(index=False, max_rows=60, formatters=formatters)}{notes}"
        )

    def list_notes(self) -> list[str]:
        """Return `notes`, preceded by a warning if any operator is uncounted."""
        warning = f"The totals are lower bounds. Not counted: {', '.join(self.uncounted)}."
        return [warning, *self.notes] if self.uncounted else self.notes


def aggregate_counts(model_name: str, trace: Trace) -> Counts:
    """Sum the operator costs of `trace` by layer, by operator kind and in total."""
    layers: dict[str, LayerCount] = {}
    kinds: dict[str, LayerCount] = {}
    max_cost_by_layer: dict[str, tuple[int, int, int]] = {}
    factor_counts_by_layer: dict[str, dict[str, int]] = {}
    backward_indices = trace.find_backward_ops()

    def get_or_create_layer(name: str) -> LayerCount:
        if name not in layers:
            info = trace.layers[name]
            layers[name] = LayerCount(
                name, info.type, "none", info.calls, info.output_shape, params=info.params
            )
        return layers[name]

    for index, op in enumerate(trace.ops):
        layer, cost, bytes_moved = get_or_create_layer(op.layer), op.cost, count_bytes_moved(op)
        if cost.kind not in kinds:
            kinds[cost.kind] = LayerCount(cost.kind, "", cost.kind)
        kinds[cost.kind].calls += trace.run_count
        kinds[cost.kind].add_op(op, index in backward_indices, bytes_moved, trace.run_count)
        layer.add_op(op, index in backward_indices, bytes_moved, trace.run_count)
        cost_key = (cost.macs, cost.other_ops, bytes_moved)
        if cost_key > max_cost_by_layer.get(op.layer, (-1, 0, 0)):
            max_cost_by_layer[op.layer], layer.kind = cost_key, cost.kind
        if cost.eq3:
            factor_counts = factor_counts_by_layer.setdefault(op.layer, {})
            factor_counts[cost.eq3] = factor_counts.get(cost.eq3, 0) + trace.run_count
    for name, factor_counts in factor_counts_by_layer.items():
        layers[name].eq3 = " + ".join(
            f"{count}×({factors})" if count > 1 else factors
            for factors, count in factor_counts.items()
        )
    for name, info in trace.layers.items():
        if info.params:
            get_or_create_layer(name)
    rows = [layers[name] for name in trace.layers if name in layers]
    total = merge_layer_counts("", "", rows)
    return Counts(
        model=model_name,
        inputs=trace.inputs,
        **{key: getattr(total, key) for key in _ADDITIVE_FIELDS},
        trainable_params=trace.trainable_params,
        weight_bytes=trace.weight_bytes,
        peak_activation_bytes=trace.compute_peak_activation_bytes(),
        uncounted=total.uncounted,
        notes=trace.notes,
        layers=rows,
        kinds=sorted(kinds.values(), key=lambda kind: (-kind.macs, -kind.other_ops, kind.name)),
        modules=trace.layers,
        separator=trace.separator,
    )
