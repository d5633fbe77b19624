"""The tables that `profile` and `compare` print."""

from collections import defaultdict
from collections.abc import Sequence

from scnnbench.tables.columns import (
    CONV_MACS_TITLE,
    MEDIAN_COLUMN,
    IntegerColumn,
    IntervalColumn,
    MeasurementColumn,
    NumberColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import MISSING_VALUE, Column, Row, Table, format_significant

_CASE_KEYS = ("model", "backend", "mode", "precision", "batch", "threads")
_INTEGER_CASE_KEYS = ("batch", "threads")
_MAX_CASE_COLUMNS = 2  # more would leave too little of an 80-character line for the metrics


def build_profile_tables(rows: Sequence[Row]) -> list[Table]:
    """Build the latency table, and each further table for which `rows` have values."""
    case_columns, title = _build_case_columns(rows, _CASE_KEYS)
    latency_columns = [
        MEDIAN_COLUMN,
        MeasurementColumn("p99_ms", "p99 ms", digits=2),
        MeasurementColumn("images_per_s", "images/s"),
        MeasurementColumn("peak_memory_bytes", "peak MiB", unit=2**20),
    ]
    phase_columns = [
        MeasurementColumn(f"{phase}_ms", f"{phase} ms")
        for phase in ("forward", "backward", "optimizer")
    ]
    efficiency_columns = [
        MeasurementColumn("achieved_flops_per_s", "GFLOP/s", unit=1e9),
        NumberColumn("roofline_share", "of roofline", "{:.0%}".format),
        Column("bound", "bound by", lambda row: row["bound"] or MISSING_VALUE),
        MeasurementColumn("joules_per_image", "mJ/image", unit=1e-3),
    ]
    check_columns = [
        NumberColumn(
            "output_error", "output error", lambda error: f"{error:.0e}" if error else "0"
        ),
        NumberColumn("test_accuracy", "test accuracy", "{:.2%}".format),
        MeasurementColumn("export_ms", "export ms", digits=2),
        MeasurementColumn("compile_ms", "compile ms", digits=2),
        MeasurementColumn("first_call_ms", "first call ms", digits=2),
    ]
    lacks_p99 = any(row["p99_ms"] is None for row in rows)
    notes = ["p99 requires 300 samples: raise --budget."] if lacks_p99 else []
    tables = [
        Table([*case_columns, *latency_columns], rows, title, notes),
        _build_optional_table(case_columns, phase_columns, rows, "Training step"),
        _build_optional_table(case_columns, efficiency_columns, rows, "Efficiency"),
        _build_optional_table(case_columns, check_columns, rows, "Check and one-off costs"),
    ]
    return [table for table in tables if table.rows] + build_layer_tables(rows)


def build_comparison_table(rows: Sequence[Row], baseline: str, candidate: str) -> Table:
    """Build the table of latency ratios. `baseline` and `candidate` are the MODEL arguments."""
    case_columns, shared_settings = _build_case_columns(rows, _CASE_KEYS[1:])
    columns = [
        *case_columns,
        MeasurementColumn("baseline_median_ms", "A ms"),
        MeasurementColumn("median_ms", "B ms"),
        IntervalColumn("ratio", "ratio_low", "ratio_high", "B / A [95%]"),
        TextColumn("verdict"),
    ]
    accuracy_columns = [
        NumberColumn("baseline_test_accuracy", "A accuracy", "{:.2%}".format),
        NumberColumn("test_accuracy", "B accuracy", "{:.2%}".format),
    ]
    columns += drop_empty_columns(accuracy_columns, rows)
    notes = [shared_settings]
    for key in ("precision", "batch"):
        notes += [
            f"The {key} is {baseline_value} for A and {candidate_value} for B."
            for baseline_value, candidate_value in {
                (row[f"baseline_{key}"], row[key]) for row in rows
            }
            if baseline_value != candidate_value
        ]
    return Table(columns, rows, f"A: {baseline}   B: {candidate}", notes)


def build_layer_tables(rows: Sequence[Row]) -> list[Table]:
    """Build a table for each row that has per-layer timings."""
    columns = [
        TextColumn("name", "layer"),
        TextColumn("kind"),
        IntegerColumn("conv_macs", CONV_MACS_TITLE),
        IntegerColumn("macs", "MACs"),
        MeasurementColumn("median_ms", "ms", digits=2),
        NumberColumn("share", "of time", "{:.1%}".format),
    ]
    tables = []
    for row in rows:
        if total_ms := sum(layer["median_ms"] for layer in row["layers"]):
            layers = [layer | {"share": layer["median_ms"] / total_ms} for layer in row["layers"]]
            note = (
                f"The layers sum to {format_significant(total_ms)} ms, {row['layers_share']:.0%} "
                f"of the whole model's {format_significant(row['median_ms'])} ms."
            )
            title = f"Layers of {_describe_case(row, _CASE_KEYS)}"
            tables.append(Table(columns, layers, title, [note]))
    return tables


def collect_notes(rows: Sequence[Row], case_keys: Sequence[str] = _CASE_KEYS) -> list[str]:
    """Return each distinct note, prefixed with its cases unless it applies to all of them."""
    rows_by_note: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for note in row["notes"]:
            rows_by_note[note].append(row)
    lines = []
    for note, note_rows in rows_by_note.items():
        identifying_keys = [
            key
            for key in _list_varying_keys(rows, case_keys)
            if key not in _list_varying_keys(note_rows, case_keys)
        ]
        prefix = _describe_case(note_rows[0], identifying_keys)
        prefix = prefix or f"{len(note_rows)} of {len(rows)} cases"
        lines.append(note if len(note_rows) == len(rows) else f"{prefix}: {note}")
    return lines


def _build_case_columns(rows: Sequence[Row], keys: Sequence[str]) -> tuple[list[Column], str]:
    """Return columns for the `keys` that vary, and a description of the others and the device."""
    varying_keys = _list_varying_keys(rows, keys) or list(keys[:1])
    shared_settings = _describe_case(rows[0], [key for key in keys if key not in varying_keys])
    description = " on ".join(filter(None, [shared_settings, rows[0]["device_name"]]))
    if len(varying_keys) <= _MAX_CASE_COLUMNS:
        columns = [Column(key, key, numeric=key in _INTEGER_CASE_KEYS) for key in varying_keys]
        return columns, description
    prefixes = {key: key[0] for key in _INTEGER_CASE_KEYS if key in varying_keys}
    legend = ", ".join(f"{prefix}: {key}" for key, prefix in prefixes.items())

    def format_case(row: Row) -> str:
        return " ".join(f"{prefixes.get(key, '')}{row[key]}" for key in varying_keys)

    return [Column("case", f"case ({legend})" if legend else "case", format_case)], description


def _list_varying_keys(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows}) > 1]


def _describe_case(row: Row, keys: Sequence[str]) -> str:
    templates = {"batch": "batch {}", "threads": "{} thread" + "s" * (row.get("threads", 1) > 1)}
    return ", ".join(templates.get(key, "{}").format(row[key]) for key in keys)


def _build_optional_table(
    case_columns: Sequence[Column],
    metric_columns: Sequence[Column],
    rows: Sequence[Row],
    title: str,
) -> Table:
    """Build a table without the rows and columns that have no metric."""
    columns = drop_empty_columns(metric_columns, rows)
    rows = [row for row in rows if any(row[column.key] is not None for column in columns)]
    return Table([*case_columns, *columns], rows, title)
