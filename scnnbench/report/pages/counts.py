"""The page of operation counts, by model and by layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import format_count, make_file_stem
from scnnbench.report.labels import format_with_shapes
from scnnbench.report.plots.costs import IntervalValue, draw_dot_plot
from scnnbench.report.queries import (
    get_batch_size,
    get_counts,
    get_image_shape,
    get_input_spec,
    get_macs_per_image,
)
from scnnbench.results.records import Record
from scnnbench.tables.columns import (
    CONV_MACS_TITLE,
    CountColumn,
    IntegerColumn,
    PercentColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Table

_COUNT_COLUMNS = (
    CountColumn("conv_macs", CONV_MACS_TITLE),
    CountColumn("macs", "MACs"),
    CountColumn("flops", "FLOPs"),
    IntegerColumn("params", "parameters"),
)
_MODEL_COLUMNS = (
    TextColumn("model"),
    TextColumn("input"),
    *_COUNT_COLUMNS,
    CountColumn("train_macs", "training MACs"),
    TextColumn("uncounted", "not counted"),
    TextColumn("count_notes", "notes"),
)
_LAYER_COLUMNS = (
    TextColumn("name", "layer"),
    TextColumn("output_shape", "output"),
    TextColumn("eq3", "conv MACs formula"),
    *_COUNT_COLUMNS,
    PercentColumn("share", "% of MACs", 1),
)
_DEFINITIONS = (
    "Counts are for the listed input, including the batch. A MAC is one multiply-accumulate, and "
    "FLOPs are twice the MACs. Conv MACs cover convolutions only, as in Eq. 3 of the SCNNB paper. "
    "Training MACs cover the forward and backward pass."
)


def build_counts_page(catalog: Catalog) -> Page | None:
    records = catalog.records_with_counts
    if not records:
        return None
    rows = [_build_model_row(catalog, record) for record in records]
    table = Table(drop_empty_columns(_MODEL_COLUMNS, rows), rows, notes=[_DEFINITIONS])
    ranked_records = sorted(records, key=catalog.get_model_rank)
    layer_records, notices = catalog.limit_items(ranked_records, "models, by number of records")
    blocks: list[Block] = [
        Heading("By model"),
        TableBlock("counts", table, records),
        *_build_plots(catalog, ranked_records),
        Heading("By layer"),
        *notices,
    ]
    for record in layer_records:
        title = f"{catalog.labeler.format_model(record)} at {_format_input(record)}"
        blocks += [Heading(title, 3), _build_layer_table(catalog, record)]
    summary = f"MACs, {CONV_MACS_TITLE} and parameters, by model and by layer."
    return Page("counts", "Counts", summary, blocks, [_format_finding(catalog, records)])


def _format_input(record: Record) -> str:
    shape = get_image_shape(record)
    is_single_input = shape and " " not in shape
    return f"{get_batch_size(record)}×{shape}" if is_single_input else get_input_spec(record)


def _build_model_row(catalog: Catalog, record: Record) -> dict[str, Any]:
    counts = get_counts(record)
    return {
        "model": catalog.labeler.format_model(record),
        "input": _format_input(record),
        **{key: value for key, value in counts if isinstance(value, int | float)},
        "counts_complete": counts.is_complete,
        "uncounted": ", ".join(counts.uncounted),
        "count_notes": " ".join(counts.notes),
    }


def _build_layer_table(catalog: Catalog, record: Record) -> TableBlock:
    counts = get_counts(record)
    rows = [
        {
            **layer,
            "name": layer["name"] or "(root module)",
            "output_shape": "×".join(map(str, layer["output_shape"] or ())),
            "share": layer["macs"] / counts.macs if counts.macs else None,
            "counts_complete": not layer["uncounted"],
        }
        for layer in counts.layers
    ]
    name = make_file_stem("layers", catalog.labeler.format_model(record), get_image_shape(record))
    return TableBlock(name, Table(drop_empty_columns(_LAYER_COLUMNS, rows), rows), [record])


def _build_plots(catalog: Catalog, ranked_records: Sequence[Record]) -> list[PlotBlock]:
    records = [item for item in ranked_records if catalog.full or not catalog.is_fit_sample(item)]
    records = sorted(records[: catalog.max_plotted_models], key=get_macs_per_image)
    labels = format_with_shapes(records, catalog.labeler.format_model)
    panels: dict[tuple[str, str], dict[str, dict[str, IntervalValue]]] = {}
    for x_label, series, key in (
        ("MACs per image", "MACs", "macs"),
        ("MACs per image", CONV_MACS_TITLE, "conv_macs"),
        ("parameters", "", "params"),
    ):
        for label, record in zip(labels, records, strict=True):
            if total := getattr(record.counts, key):  # a logarithmic axis cannot show 0
                value = total if key == "params" else total / get_batch_size(record)
                panel = panels.setdefault(("", x_label), {})
                panel.setdefault(series, {})[label] = IntervalValue(value, value, value)
    if not panels:
        return []
    subject = "each model"
    if len(records) < len(ranked_records):
        subject = f"the {len(records)} models with the most records"
    caption = f"MACs and parameters of {subject}, on logarithmic axes."
    colors = dict(zip(labels, map(catalog.get_color, records), strict=True))
    draw = partial(draw_dot_plot, row_labels=labels, row_colors=colors, panels=panels)
    return [PlotBlock("counts", caption, draw, "counts")]


def _format_finding(catalog: Catalog, records: Sequence[Record]) -> str:
    def describe_counts(record: Record) -> str:
        counts = get_counts(record)
        qualifier = "" if counts.is_complete else "at least "
        return (
            f"{catalog.labeler.format_model(record)} performs {qualifier}"
            f"{get_macs_per_image(record):,.0f} MACs per {get_image_shape(record)} input, "
            f"with {counts.params:,} parameters"
        )

    if len(records) == 1:
        return f"{describe_counts(records[0])}."
    smallest, *_, largest = sorted(records, key=get_macs_per_image)
    return (
        f"The lowest and highest of {format_count(len(records), 'count')}: "
        f"{describe_counts(smallest)}; {describe_counts(largest)}."
    )
