"""Check the README's headline accuracy table against the records in reports/results."""

import re
import sys
from pathlib import Path

import scnnbench
from scnnbench.report.reproduction.papers import PUBLISHED_ACCURACY

ROOT = Path(__file__).parents[1]
TABLE_ROW = re.compile(r"^\| `([\w-]+)` \| ([\w-]+) \|.*$", re.MULTILINE)
HEADLINE_ROW_COUNT = 4


def format_row(runs, model, dataset):
    """Return the table row for the unchanged paper recipe of `model` on `dataset`."""
    runs = runs[(runs.model == model) & (runs.dataset == dataset)]
    if runs.empty:
        return f"(no stored run of {model} on {dataset})"
    paper_accuracy = PUBLISHED_ACCURACY[model, dataset.removesuffix("-jpeg")]
    hardware = (
        f"{run.gpus if run.device == 'cuda' else run.cpu}, {run.precision}"
        for run in runs.itertuples()
    )
    cells = (
        f"`{model}`",
        dataset,
        f"{runs.epochs.max():.0f}",
        f"{paper_accuracy:.2%}",
        f"{runs.test_accuracy.mean():.2%}",
        str(len(runs)),
        "; ".join(dict.fromkeys(hardware)),
    )
    return f"| {' | '.join(cells)} |"


def find_errors(readme):
    records = scnnbench.load_results(ROOT / "reports" / "results")
    runs = records[(records.recipe == "paper") & (records.changed == "")]
    rows = list(TABLE_ROW.finditer(readme))
    if len(rows) != HEADLINE_ROW_COUNT:
        yield f"Expected {HEADLINE_ROW_COUNT} headline rows, found {len(rows)}."
    for row in rows:
        if row[0] != (expected := format_row(runs, *row.groups())):
            yield f"README:  {row[0]}\nrecords: {expected}"


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "README.md"
    sys.exit("\n".join(find_errors(path.read_text(encoding="utf-8"))) or None)
