"""Saving and printing a benchmark's results."""

import json
from pathlib import Path

from scnnbench.system.machine import get_library_versions, get_machine_info
from scnnbench.tables.table import Column, Table, to_markdown


def save_results(name, results):
    path = Path(__file__).parent / "results" / f"{name}.json"
    environment = {"machine": get_machine_info().model_dump(), "versions": get_library_versions()}
    path.write_text(json.dumps(environment | results, indent=1, ensure_ascii=False) + "\n")


def print_table(rows):
    print(to_markdown(Table([Column(key, key) for key in rows[0]], rows)), flush=True)
