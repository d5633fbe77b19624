"""Conversion of the results that the Python functions return to a record set."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.report.record_set import RecordSet, create_record_set, load_record_set
from scnnbench.results.records import Record
from scnnbench.results.redaction import Redactor
from scnnbench.results.store import list_opened_directories


def collect_records(results: Iterable[Any]) -> tuple[RecordSet, RecordSet]:
    """Return the records of `results`, and all records of the directories that store them.

    The first set also has the training runs whose weights its records used.
    """
    references = list(_iter_references(results))
    paths = [item for item in references if isinstance(item, Path)]
    loaded_sets = [load_record_set(path) for path in paths]
    selected_ids = {record.id for record_set in loaded_sets for record in record_set.records}
    selected_ids |= {item for item in references if isinstance(item, str)}
    own_records = [item for item in references if isinstance(item, Record)]
    own_ids = {record.id for record in own_records}
    selected_ids |= own_ids
    missing_ids = selected_ids.difference(*(item.summary_rows for item in loaded_sets))
    for directory, file_stems in _rank_directories(missing_ids):
        # A renamed file is found only by reading it, which a record in memory does not need.
        if missing_ids - own_ids or missing_ids & file_stems:
            record_set = load_record_set(directory)
            if not missing_ids.isdisjoint(record_set.summary_rows):
                loaded_sets.append(record_set)
                missing_ids -= record_set.summary_rows.keys()
    redactor = Redactor()
    unstored = [redactor.redact_record(item) for item in own_records if item.id in missing_ids]
    if missing_ids := missing_ids - own_ids:
        raise InputError(
            f"The record {min(missing_ids)} is not in ./results, nor in a results directory that "
            "this process has used. Call load_results on its directory first."
        )
    context = RecordSet.merge([*loaded_sets, create_record_set(unstored)])
    run_ids = {record.model.run_id for record in context.records if record.id in selected_ids}
    return context.select(selected_ids | run_ids), context


def _rank_directories(record_ids: set[str]) -> list[tuple[Path, set[str]]]:
    """Return the known directories and their files' stems, those with one of the ids first."""
    directories = dict.fromkeys([*reversed(list_opened_directories()), Path("results").absolute()])
    listings = [
        (directory, {path.stem for path in directory.glob("*.json")})
        for directory in directories
        if directory.is_dir()
    ]
    return sorted(listings, key=lambda listing: record_ids.isdisjoint(listing[1]))


def _iter_references(results: Iterable[Any]) -> Iterator[Path | Record | str]:
    """Yield a directory, a record or a record's id for each item of the nested `results`."""
    from pandas import DataFrame, Series

    for result in results:
        if isinstance(result, str | os.PathLike):
            yield Path(result).expanduser()
        elif isinstance(result, Record):
            yield result
        elif isinstance(result, DataFrame) and "id" in result:
            for key in ("id", "baseline_id"):  # a job that did not finish has no id
                yield from result[key].dropna() if key in result else ()
        elif isinstance(result, Mapping | Series) and "id" in result:
            yield getattr(result, "record", str(result["id"]))
        elif isinstance(result, list | tuple):
            yield from _iter_references(result)
        else:
            raise InputError(
                f"Cannot plot this {type(result).__name__}. Pass a results directory, or what "
                "train, profile, evaluate, run or load_results returned, with its 'id' column."
            )
