"""The tables of `scnnbench complexity`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from scnnbench.analyzer.aggregation import Counts, LayerCount, merge_layer_counts
from scnnbench.analyzer.job import truncate_layers
from scnnbench.analyzer.tree import build_module_tree, choose_display_depth
from scnnbench.models.layers.types import format_shape
from scnnbench.models.spec import ModelSpec
from scnnbench.report.reproduction.papers import PUBLISHED_EQ3, PUBLISHED_EQ3_IMAGE_SHAPE
from scnnbench.tables.table import Column, Row, Table

_TARGET_TREE_ROWS = 70
_MAX_TREE_ROWS = 200
_COLUMN_SPACING = 2  # spaces between the columns of a terminal table
_COLUMN_TITLES = {
    "conv_macs": "conv MACs (Eq. 3)",
    "macs": "MACs",
    "flops": "FLOPs",
    "other_ops": "other",
    "params": "params",
    "train_macs": "training MACs",
}
_SHORT_CONV_TITLE = "conv MACs"

# A column's key and its narrower replacement. None removes the column.
_Fallback = tuple[str, Column | None]


class CountedModel(NamedTuple):
    model: ModelSpec
    counts: Counts
    fvcore_result: dict[str, Any] | None  # None without --check


def _abbreviate_count(number: float) -> str:
    """Format `number` with three significant digits and an SI prefix."""
    for power, prefix in enumerate(("", "k", "M", "G", "T", "P", "E")):
        if number < 999.5 * 1000**power:
            return f"{number / 1000**power:#.3g}".rstrip(".") + prefix if power else str(number)
    return f"{number:.2e}"


def _format_bytes(byte_count: int) -> str:
    power = min(max(byte_count.bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{byte_count / 1024**power:,.{2 if power else 0}f} {unit}"


def _create_count_column(key: str, format_count: Callable[[int], str] = "{:,}".format) -> Column:
    def format_cell(row: Row) -> str:
        is_lower_bound = bool(row.get("uncounted")) and key not in ("params", "other_ops")
        return "≥" * is_lower_bound + (format_count(row[key]) if row[key] or is_lower_bound else "")

    return Column(key, _COLUMN_TITLES[key], format_cell, numeric=True)


def _create_mac_fraction_column(total_macs: int) -> Column:
    def format_cell(row: Row) -> str:
        text = f"{row['macs'] / total_macs:.1%}" if row["macs"] else ""
        return {"100.0%": "100%", "0.0%": "<0.1%"}.get(text, text)

    return Column("share", "MAC %", format_cell, numeric=True)


def _fit_to_width(table: Table, width: int | None, fallbacks: Sequence[_Fallback]) -> Table:
    """Apply `fallbacks` in order until the table is at most `width` characters wide."""
    for key, replacement in fallbacks:
        if width is None or _measure_width(table) <= width:
            break
        columns = [replacement if column.key == key else column for column in table.columns]
        table = replace(table, columns=[column for column in columns if column is not None])
    return table


def _measure_width(table: Table) -> int:
    lines = [[column.title for column in table.columns], *table.format_cells()]
    return (
        sum(max(map(len, cells)) + _COLUMN_SPACING for cells in zip(*lines, strict=True))
        - _COLUMN_SPACING
    )


def _list_abbreviated_columns(*keys: str) -> list[_Fallback]:
    return [(key, _create_count_column(key, _abbreviate_count)) for key in keys]


def _truncate_middle(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def build_layer_table(
    model: ModelSpec, counts: Counts, depth: int | None, width: int | None
) -> Table:
    """Build the module tree's table. `width` is the terminal width, or None for other formats."""
    visible, notes = counts, []
    if not model.runs_in_torch:  # reshapes and copies would be most of an ONNX graph's rows
        layers = [
            layer for layer in counts.layers if layer.kind not in ("view", "copy") or layer.params
        ]
        visible = replace(counts, layers=layers)
    if depth is None:
        depth = choose_display_depth(visible, _TARGET_TREE_ROWS)
        if any(counts.get_depth(layer.name) > depth for layer in visible.layers):
            notes.append(f"Modules are shown to depth {depth}. --depth {depth + 1} expands them.")
        if len(collapsed := visible.collapse_layers(depth)) > _MAX_TREE_ROWS:
            visible = truncate_layers(replace(visible, layers=collapsed), _TARGET_TREE_ROWS)
            notes.append("Only the most expensive layers are shown. Set --depth to show all.")
    # Markdown and LaTeX drop leading spaces, so they show full names instead of indentation.
    rows = [
        _build_layer_row(count, "  " * level + label if width else count.name or label, model)
        for level, label, count in build_module_tree(visible, depth)
    ]
    has_convolutions = any(row["eq3"] for row in rows)
    total = merge_layer_counts("total", "", counts.layers)
    rows.append(_build_layer_row(replace(total, eq3=f"{total.conv_macs:,}"), "total", model))
    columns = [
        Column("label", "layer"),
        Column("output", "output"),
        *[Column("eq3", _COLUMN_TITLES["conv_macs"])] * has_convolutions,
        *map(_create_count_column, ("macs", "flops", "other_ops", "params")),
        _create_mac_fraction_column(counts.macs),
    ]
    fallbacks: list[_Fallback] = [
        ("eq3", Column("eq3", _SHORT_CONV_TITLE)),
        *_list_abbreviated_columns("other_ops", "flops"),
        ("eq3", Column("eq3", _SHORT_CONV_TITLE, lambda row: _format_conv_factors(row, 17))),
        *_list_abbreviated_columns("params"),
        ("other_ops", None),
        *_list_abbreviated_columns("macs"),
        ("flops", None),
        ("label", Column("label", "layer", lambda row: _truncate_middle(row["label"], 30))),
        ("eq3", None),
    ]
    return _fit_to_width(Table(columns, rows, counts.title, notes), width, fallbacks)


def _format_conv_factors(row: Row, width: int) -> str:
    """Return the row's Eq. 3 factors, or its abbreviated conv MACs if they exceed `width`."""
    return str(row["eq3"]) if len(row["eq3"]) <= width else _abbreviate_count(row["conv_macs"])


def _build_layer_row(count: LayerCount, label: str, model: ModelSpec) -> dict[str, Any]:
    shape = count.output_shape or ()
    if model.is_layer_list or shape[:1] == (1,):  # the table title shows the batch size
        shape = shape[1:] or shape
    call_suffix = f" ×{count.calls}" if count.calls > 1 else ""
    return {**count.to_json(), "label": label + call_suffix, "output": format_shape(shape)}


def build_kind_table(counts: Counts, width: int | None) -> Table:
    rows = [kind.to_json() for kind in counts.kinds if kind.kind != "view"]
    columns = [
        Column("kind", "operator kind"),
        Column("calls", "calls", numeric=True),
        _create_count_column("macs"),
        _create_mac_fraction_column(counts.macs),
        _create_count_column("other_ops"),
        Column(
            "bytes_moved",
            "bytes moved",
            lambda row: _format_bytes(row["bytes_moved"]),
            numeric=True,
        ),
    ]
    return _fit_to_width(
        Table(columns, rows), width, _list_abbreviated_columns("other_ops", "macs")
    )


def build_totals_table(
    model: ModelSpec, counts: Counts, fvcore_result: dict[str, Any] | None
) -> Table:
    prefix = "≥" if counts.uncounted else ""
    published = _format_published_conv_macs(model)
    frozen_count = counts.params - counts.trainable_params
    entries = [
        (
            _COLUMN_TITLES["conv_macs"],
            f"{prefix}{counts.conv_macs:,}",
            f"paper: {published}" if published else "",
        ),
        ("MACs", f"{prefix}{counts.macs:,}", ""),
        ("FLOPs", f"{prefix}{counts.flops:,}", ""),
        ("training MACs", f"{prefix}{counts.train_macs:,}", ""),
        ("parameters", f"{counts.params:,}", f"{frozen_count:,} frozen" if frozen_count else ""),
        ("weights", _format_bytes(counts.weight_bytes), ""),
        (
            "bytes moved",
            _format_bytes(counts.bytes_moved),
            f"{counts.arithmetic_intensity:,.2f} FLOP/B",
        ),
        ("peak activations", _format_bytes(counts.peak_activation_bytes), ""),
    ]
    rows = [{"metric": metric, "value": value, "note": note} for metric, value, note in entries]
    columns = [Column("metric", "total"), Column("value", "count", numeric=True)]
    if fvcore_result and "error" not in fvcore_result:
        fvcore_counts = [f"{fvcore_result[key]:,}" for key in ("conv_macs", "macs")]
        for row, fvcore_count in zip_longest(rows, fvcore_counts):
            row["fvcore"] = fvcore_count or ""
        columns.append(Column("fvcore", "fvcore", numeric=True))
    notes = [*counts.list_notes(), *_describe_fvcore_result(fvcore_result)]
    return Table([*columns, Column("note", "")], rows, notes=notes)


def _format_published_conv_macs(model: ModelSpec) -> str | None:
    """Return the paper's Eq. 3 value, if `model` is built in and has the paper's input shape."""
    if not model.builtin or model.inputs[0].shape != (1, *PUBLISHED_EQ3_IMAGE_SHAPE):
        return None
    conv_macs = PUBLISHED_EQ3.get(model.name)
    return f"{conv_macs / 1e6:g} M" if conv_macs else None


def _describe_fvcore_result(result: dict[str, Any] | None) -> list[str]:
    if result is None or "error" in result:
        return [result["error"]] if result else []
    sentences = ["fvcore agrees." if result["agrees"] else "fvcore differs."]
    if not result["agrees"] and result["unsupported"]:
        sentences.append(f"It does not support {', '.join(result['unsupported'])}.")
    if result["total"] != result["macs"]:
        sentences.append(
            f"Its total, {result['total']:,}, also includes normalization, pooling and resizing."
        )
    return [" ".join(sentences)]


def build_comparison_table(counted_models: Sequence[CountedModel], width: int | None) -> Table:
    """Build a table with one row of totals per model."""
    rows, notes = [], []
    for model, counts, fvcore_result in counted_models:
        keys = ("model", "conv_macs", "macs", "flops", "params", "train_macs", "uncounted")
        row = {key: getattr(counts, key) for key in keys}
        row["input"] = " ".join(text.rpartition("=")[2] for text in counts.inputs)
        row["paper"] = _format_published_conv_macs(model)
        row["fvcore"] = (fvcore_result or {}).get("macs")
        rows.append(row)
        agrees = (fvcore_result or {}).get("agrees")
        fvcore_notes = [] if agrees else _describe_fvcore_result(fvcore_result)
        notes += [f"{counts.model}: {note}" for note in (*counts.list_notes(), *fvcore_notes)]
    input_shapes = {row["input"] for row in rows}
    has_fvcore = any(counted.fvcore_result for counted in counted_models)
    conv_column = _create_count_column("conv_macs")
    columns = [
        Column("model", "model"),
        *[Column("input", "input")] * (len(input_shapes) > 1),
        conv_column,
        *[Column("paper", "paper", numeric=True)] * any(row["paper"] for row in rows),
        _create_count_column("macs"),
        *[Column("fvcore", "fvcore", numeric=True)] * has_fvcore,
        *map(_create_count_column, ("flops", "params", "train_macs")),
    ]
    title = f"At {rows[0]['input']}" if len(input_shapes) == 1 else ""
    abbreviated_conv_column = _create_count_column("conv_macs", _abbreviate_count)
    fallbacks: list[_Fallback] = [
        ("conv_macs", replace(conv_column, title=_SHORT_CONV_TITLE)),
        *_list_abbreviated_columns("train_macs", "flops"),
        ("train_macs", None),
        ("flops", None),
        *_list_abbreviated_columns("params"),
        ("conv_macs", replace(abbreviated_conv_column, title=_SHORT_CONV_TITLE)),
        *_list_abbreviated_columns("macs"),
    ]
    return _fit_to_width(Table(columns, rows, title, notes), width, fallbacks)
