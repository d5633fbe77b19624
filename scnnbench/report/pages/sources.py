"""The page of the machines, library versions and commands that produced each table."""

from collections import Counter
from collections.abc import Sequence

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import (
    Block,
    BulletList,
    Heading,
    Link,
    Page,
    TableBlock,
    collect_tables,
)
from scnnbench.report.formatting import format_count
from scnnbench.report.queries import group_by
from scnnbench.results.records import Record
from scnnbench.tables.columns import (
    IntegerColumn,
    MeasurementColumn,
    TextColumn,
    drop_empty_columns,
)
from scnnbench.tables.table import Table

MAX_LISTED_COMMANDS = 20
_VERSION_COLUMNS = (IntegerColumn("set"), TextColumn("versions"), IntegerColumn("records"))
_MACHINE_COLUMNS = (
    TextColumn("machine"),
    TextColumn("cpu", "CPU"),
    IntegerColumn("cores", "usable cores"),
    MeasurementColumn("memory_bytes", "memory GiB", unit=2**30),
    TextColumn("gpus", "GPUs"),
    TextColumn("system"),
    TextColumn("id"),
    IntegerColumn("records"),
)


def build_sources_page(catalog: Catalog, pages: Sequence[Page]) -> Page:
    def get_versions(record: Record) -> str:
        return catalog.summary_rows[record.id]["versions"]

    record_counts = Counter(map(get_versions, catalog.records))
    set_numbers = {versions: number for number, versions in enumerate(record_counts, 1)}
    version_rows = [
        {"set": set_numbers[versions], "versions": versions, "records": count}
        for versions, count in record_counts.items()
    ]
    blocks: list[Block] = [
        Heading("Machines"),
        _build_machine_table(catalog),
        Heading("Versions"),
        TableBlock("versions", Table(_VERSION_COLUMNS, version_rows), ()),
        Heading("Records by table"),
        (Link("records.csv", "tables/records.csv"), " has a row for every record."),
    ]
    format_machine = catalog.labeler.format_machine
    for table_block in collect_tables(pages):
        source_counts = Counter(
            (format_machine(record), set_numbers[get_versions(record)], record.command)
            for record in {record.id: record for record in table_block.records}.values()
        )
        lines = [
            f"{format_count(count, 'record')} from machine {machine}, version set {set_number}: "
            f"{command}"
            for (machine, set_number, command), count in sorted(source_counts.items())
        ]
        if not catalog.full and len(lines) > MAX_LISTED_COMMANDS:
            notice = f"and {len(lines) - MAX_LISTED_COMMANDS:,} more, which --full lists"
            lines = [*lines[:MAX_LISTED_COMMANDS], notice]
        if lines:
            blocks += [Heading(table_block.name, 3), BulletList(lines)]
    summary = "The machines, versions and commands that produced each table."
    return Page("sources", "Sources", summary, blocks)


def _build_machine_table(catalog: Catalog) -> TableBlock:
    rows = []
    for label, records in group_by(catalog.records, catalog.labeler.format_machine).items():
        machine = records[-1].machine
        gpus = ", ".join(f"{count} × {name}" for name, count in Counter(machine.gpus).items())
        rows.append({"machine": label, **dict(machine), "gpus": gpus, "records": len(records)})
    return TableBlock("machines", Table(drop_empty_columns(_MACHINE_COLUMNS, rows), rows), ())
