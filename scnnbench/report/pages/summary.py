"""The summary table of size, cost and accuracy, which is formatted for a paper."""

from collections.abc import Iterator, Sequence
from functools import partial

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, TableBlock
from scnnbench.report.formatting import format_count, make_file_stem
from scnnbench.report.queries import group_by
from scnnbench.report.scored_models import FULL_PRECISION, list_scored_models
from scnnbench.report.summary_rows import Summary, build_summaries
from scnnbench.tables.columns import IntegerColumn, TextColumn, drop_empty_columns
from scnnbench.tables.table import (
    MISSING_VALUE,
    Column,
    Row,
    Table,
    format_with_error,
    format_with_prefix,
)

MAX_ONE_DECIMAL_TEST_SIZE = 1000  # a larger test set resolves a second decimal of a percentage
_LOWEST_IS_BEST = ("params", "macs", "file_bytes", "median_ms")


def build_summary_page(catalog: Catalog) -> Page:
    """The first block is the table that the index page opens with."""
    main_summary, *other_summaries = build_summaries(catalog, list_scored_models(catalog))
    blocks: list[Block] = [_build_table_block("summary", main_summary)]
    if not catalog.full and catalog.fit_sample_names:
        blocks.append(
            f"{len(catalog.fit_sample_names):,} models that were only timed are omitted. --full "
            "lists them."
        )
    other_summaries, notices = catalog.limit_items(other_summaries, "other timing settings")
    blocks += notices
    for summary in other_summaries:
        setting = summary.setting
        assert setting is not None
        name = make_file_stem(
            *("summary", setting.machine.lower(), setting.device, setting.backend),
            *("batch", setting.batch, "threads", setting.threads),
            *(["system-allocator"] if setting.allocator == "system" else []),
        )
        blocks += [Heading(summary.conditions), _build_table_block(name, summary)]
    description = "Each model's size, cost and accuracy, with a table for each timing setting."
    return Page("summary", "Summary", description, blocks)


def _build_table_block(name: str, summary: Summary) -> TableBlock:
    rows = [row.values for row in summary.rows]
    has_mixed_sizes = len(_list_distinct(rows, "file_bytes_from")) > 1
    scored_rows = [row for row in rows if row["test_accuracy"] is not None]
    # A setting that all rows share is stated in the notes instead of a column.
    varying_keys = {
        key
        for key in ("dataset", "training", "seeds")
        if len({row[key] for row in scored_rows}) > 1
    }
    if set(_list_distinct(rows, "precision")) - {FULL_PRECISION}:
        varying_keys.add("precision")
    columns = [
        TextColumn("model", "Model"),
        TextColumn("dataset", "Dataset"),
        TextColumn("training", "Training"),
        TextColumn("input", "Input"),
        TextColumn("precision", "Precision"),
        Column("params", "Parameters", _format_params, numeric=True),
        Column("macs", "MACs", _format_macs, numeric=True),
        Column("file_bytes", "File size", partial(_format_size, has_mixed_sizes), numeric=True),
        Column("median_ms", "Latency (ms)", _format_latency, numeric=True),
        Column("test_accuracy", "Accuracy (%)", _format_accuracy, numeric=True),
        IntegerColumn("seeds", "Seeds"),
    ]
    constant_keys = {"dataset", "training", "seeds", "precision"} - varying_keys
    columns = drop_empty_columns([item for item in columns if item.key not in constant_keys], rows)
    groups = list(group_by(range(len(rows)), lambda index: rows[index]["dataset"]).values())
    bold_cells = {
        (index, column.key)
        for indices in groups
        for column in columns
        for index in _find_best_rows(column, {index: rows[index] for index in indices})
    }
    notes = [
        *_describe_accuracy(scored_rows, varying_keys),
        *_describe_costs(rows, summary.conditions, varying_keys),
    ]
    if bold_cells:
        notes.append(f"Bold: the best value{' for each dataset' if len(groups) > 1 else ''}.")
    table = Table(
        columns,
        rows,
        notes=[" ".join(notes), *_list_footnotes(rows, has_mixed_sizes)],
        bold_cells=bold_cells,
        section_starts=[indices[0] for indices in groups[1:]],
        has_printed_notes=True,
    )
    return TableBlock(name, table, [record for row in summary.rows for record in row.records])


def _list_distinct(rows: Sequence[Row], key: str) -> list:
    return list(dict.fromkeys(row[key] for row in rows if row[key] is not None))


def _format_params(row: Row) -> str:
    return MISSING_VALUE if row["params"] is None else format_with_prefix(row["params"])


def _format_macs(row: Row) -> str:
    if row["macs"] is None:
        return MISSING_VALUE
    return ("" if row["counts_complete"] else "≥ ") + format_with_prefix(row["macs"])


def _format_size(has_mixed_sizes: bool, row: Row) -> str:
    if row["file_bytes"] is None:
        return MISSING_VALUE
    marker = "†" if has_mixed_sizes and row["file_bytes_from"] == "parameters" else ""
    return format_with_prefix(row["file_bytes"], "B") + marker


def _format_latency(row: Row) -> str:
    if (median := row["median_ms"]) is None:
        return MISSING_VALUE
    error = max(median - row["ci_low_ms"], row["ci_high_ms"] - median)
    return format_with_error(median, error) + ("*" if row["contended"] else "")


def _format_accuracy(row: Row) -> str:
    if row["test_accuracy"] is None:
        return MISSING_VALUE
    decimals = 2 if row["test_images"] > MAX_ONE_DECIMAL_TEST_SIZE else 1
    values = (row[key] for key in ("test_accuracy", "seed_sd") if row[key] is not None)
    markers = ("‡" if _is_extrapolated(row) else "") + ("§" if row["remarks"] else "")
    return " ± ".join(f"{100 * value:.{decimals}f}" for value in values) + markers


def _is_extrapolated(row: Row) -> bool:
    return str(row["accuracy_from"]).endswith("change")


def _find_best_rows(column: Column, rows: dict[int, Row]) -> list[int]:
    """Return the indices of the rows that print the best value, unless all rows print it."""
    key = column.key
    if key not in (*_LOWEST_IS_BEST, "test_accuracy"):
        return []
    rows = {
        index: row for index, row in rows.items() if row[key] is not None and not row["remarks"]
    }
    if not rows:
        return []
    best_row = (min if key in _LOWEST_IS_BEST else max)(rows.values(), key=lambda row: row[key])
    if key == "macs" and not best_row["counts_complete"]:  # the lowest count is unknown
        return []

    def format_value(row: Row) -> str:
        return column.format_cell(row).partition(" ±")[0].rstrip("†‡")

    indices = [index for index, row in rows.items() if format_value(row) == format_value(best_row)]
    return indices if len(indices) < len(rows) else []


def _describe_accuracy(rows: Sequence[Row], varying_keys: set[str]) -> Iterator[str]:
    if not rows:
        return
    row = rows[0]
    text = "Accuracy: top-1 on the test set"
    if "dataset" not in varying_keys and len(_list_distinct(rows, "test_images")) == 1:
        text = f"Accuracy: top-1 on {format_count(row['test_images'], 'test image')}"
    if "dataset" not in varying_keys:
        text += f" of {row['dataset']}"
    seeds = "seeds" if "seeds" in varying_keys else format_count(row["seeds"] or 0, "seed")
    if _list_distinct(rows, "seed_sd"):
        text += f", mean ± standard deviation over {seeds}"
    elif "seeds" not in varying_keys and row["seeds"]:
        text += f", {seeds}"
    yield f"{text}."
    if "training" not in varying_keys and row["training"]:
        yield f"Training: {row['training']}."


def _describe_costs(rows: Sequence[Row], conditions: str, varying_keys: set[str]) -> Iterator[str]:
    if conditions:
        precision = "" if "precision" in varying_keys else f"{FULL_PRECISION}, "
        yield f"Latency: median ± 95% interval; {precision}{conditions}."
    if _list_distinct(rows, "macs"):
        yield "MACs are per image."
    if sources := _list_distinct(rows, "file_bytes_from"):
        yield f"File size: of the {'ONNX file' if 'ONNX file' in sources else 'parameters alone'}."


def _list_footnotes(rows: Sequence[Row], has_mixed_sizes: bool) -> list[str]:
    footnotes = {
        "≥ An operator was not counted.": any(row["counts_complete"] is False for row in rows),
        "* Timed under background load.": any(row["contended"] for row in rows),
        "† The size of the parameters alone.": has_mixed_sizes,
        "‡ The mean over seeds, plus the change that was measured on some of them.": any(
            map(_is_extrapolated, rows)
        ),
        "§ A run predicts one class for every image.": any(row["remarks"] for row in rows),
    }
    return [text for text, applies in footnotes.items() if applies]
