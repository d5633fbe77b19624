"""Time `scnnbench report` and `load_results` on ten thousand records.

    python benchmarks/report.py [--source reports/results] [--quick]

The records are copies of real ones, spread over many models, seeds and machines, so that they have
real sizes and nothing collapses into one row.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from benchmark_output import save_results

from scnnbench.tables.table import Column, Table, format_significant, to_markdown

RECORD_COUNTS = (100, 1_000, 10_000)
MACHINE_COUNT = 4
CALLS = {
    "scnnbench report": ["-m", "scnnbench", "report"],
    "load_results": ["-c", "import scnnbench; scnnbench.load_results('results')"],
}


def write_record_copies(directory, originals, record_count):
    directory.mkdir()
    for index, original in enumerate(islice(cycle(originals), record_count)):
        copy_index, machine = divmod(index // len(originals), MACHINE_COUNT)
        name = original["model"]["name"] + (f"-{copy_index}" if copy_index else "")
        record = original | {
            "id": f"{original['id']}-{index}",
            "machine": original["machine"] | {"id": f"machine-{machine}"},
            "model": original["model"] | {"name": name},
        }
        if record["kind"] == "train":
            record["seed"] += 1000 * machine
        (directory / f"{record['id']}.json").write_text(json.dumps(record, separators=(",", ":")))


def measure_process(arguments, directory):
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{arguments} failed.")
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_memory_bytes": usage.ru_maxrss * 1024,
    }


def measure_calls(originals, record_count):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_record_copies(directory / "results", originals, record_count)
        stored_bytes = sum(path.stat().st_size for path in directory.glob("results/*"))
        return [
            {"call": call, "records": record_count, "records_bytes": stored_bytes}
            | measure_process(arguments, directory)
            for call, arguments in CALLS.items()
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("reports/results"))
    parser.add_argument("--quick", action="store_true", help="100 records, and store nothing")
    options = parser.parse_args()
    # Ids end in random digits, so this order mixes the kinds.
    paths = sorted(options.source.glob("*.json"), key=lambda path: path.stem[-8:])
    if not paths:
        sys.exit(f"There are no records to copy in {options.source}.")
    originals = [json.loads(path.read_bytes()) for path in paths]
    record_counts = RECORD_COUNTS[:1] if options.quick else RECORD_COUNTS
    rows = [row for record_count in record_counts for row in measure_calls(originals, record_count)]

    def make_scaled_column(key, title, unit=1):
        return Column(key, title, lambda row: format_significant(row[key] / unit, 2), numeric=True)

    columns = [Column("call", "call"), Column("records", "records", numeric=True)]
    columns += [
        make_scaled_column("records_bytes", "on disk, MiB", 2**20),
        make_scaled_column("seconds", "seconds"),
    ]
    columns += [make_scaled_column("peak_memory_bytes", "peak memory, MiB", 2**20)]
    print(to_markdown(Table(columns, rows)))
    if not options.quick:
        save_results("report", {"rows": rows})


if __name__ == "__main__":
    main()
