"""A factory of synthetic records with known values."""

import itertools
import random
from datetime import UTC, datetime, timedelta

import pytest

from scnnbench.analyzer.job import compute_record_counts
from scnnbench.models.layers.parser import BUILTIN_MODELS
from scnnbench.models.resolve import resolve_model
from scnnbench.report.catalog import Catalog
from scnnbench.report.document import collect_plots, collect_tables
from scnnbench.report.pages.index import build_pages
from scnnbench.report.record_set import load_record_set
from scnnbench.results.evaluation import EvaluationRecord, compute_wilson_interval
from scnnbench.results.records import CountRecord
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord

TEST_SIZE = 10_000
OFFICIAL_DATASETS = ("mnist", "fashion-mnist", "cifar10")


class RecordFactory:
    """Writes records to a results directory. A model that is not built in is a renamed lenet5."""

    def __init__(self, directory):
        self.results_directory = directory / "results"
        self.output_directory = directory / "report"
        self._counter = itertools.count()

    def add_count(self, name="net", **fields):
        return self._add_record(CountRecord, name, **fields)

    def add_profile(
        self,
        name="net",
        median_ms=1.0,
        relative_error=0.01,
        batch=1,
        background_load=0.0,
        layers=(),
        **fields,
    ):
        """`layers` are (kind, median_ms) pairs."""
        conditions = {"provider": "aten", "device_name": "CPU", "allocator": "held"}
        defaults = {
            "group": "group",
            "backend": "torch",
            "device": "cpu",
            "mode": "inference",
            "threads": 2,
            "precision": "fp32",
            "median_ms": median_ms,
            "ci_low_ms": median_ms * (1 - relative_error),
            "ci_high_ms": median_ms * (1 + relative_error),
            "p99_ms": 1.5 * median_ms,
            "images_per_s": 1000 * batch / median_ms,
            "peak_memory_bytes": 2**24,
            "samples_ms": [[[median_ms] * 5]],
            "stopped_by": "precision",
            "setup": {"first_call_ms": 9, "warmup_ms": 90, "settled": True},
            "conditions": conditions | {"cores_taken": background_load},
            "check": {"reference": "torch fp32", "error": 0, "tolerance": 1e-4},
            "layers": [{"name": kind, "kind": kind, "median_ms": time} for kind, time in layers],
        }
        return self._add_record(ProfileRecord, name, batch, **defaults | fields)

    def add_run(self, name="net", dataset="mnist", accuracy=0.99, curve=(), errors=None, **fields):
        """`curve` has the accuracies before the last epoch. `errors` are the indices of the
        misclassified test images; by default, the lowest indices."""
        errors = list(range(round(TEST_SIZE * (1 - accuracy))) if errors is None else errors)
        accuracies = [*curve, 1 - len(errors) / TEST_SIZE]
        rng = random.Random(len(errors))
        confusion = [
            [TEST_SIZE // 10 * (row == column) for column in range(10)] for row in range(10)
        ]
        for index in errors:
            confusion[index % 10][index % 10] -= 1
            confusion[index % 10][(index + rng.choice([1, 1, 1, 2, 4, 7])) % 10] += 1
        changes = fields.pop("changes", {})
        defaults = {
            "dataset": self.build_dataset_info(dataset) | fields.pop("dataset_fields", {}),
            "recipe": "paper",
            "settings": {"epochs": len(accuracies)} | changes,
            "changed": dict.fromkeys(changes, "original value"),
            "seed": 0,
            "device": "cpu",
            "precision": "fp32",
            "threads": 2,
            "engine": "tuned",
            "scaling": {"mean": [0], "std": [1]},
            "history": list(itertools.starmap(build_epoch_metrics, enumerate(accuracies, 1))),
            "cores_taken": 0.0,
            "confusion": confusion,
            "predictions": [],
            "mistakes": errors,
        }
        return self._add_record(TrainRecord, name, **defaults | fields)

    def add_evaluation(self, name="net", accuracy=0.9, dataset="mnist", mean=0, **fields):
        """Every error is a prediction of a class that the dataset lacks, from class 0 on."""
        error_count = round(TEST_SIZE * (1 - accuracy))
        confusion = [[0] * 11 for _ in range(10)]
        for index, row in enumerate(confusion):
            row[10] = min(max(error_count - index * TEST_SIZE // 10, 0), TEST_SIZE // 10)
            row[index] = TEST_SIZE // 10 - row[10]
        low, high = compute_wilson_interval(accuracy, TEST_SIZE)
        defaults = {
            "dataset": self.build_dataset_info(dataset) | {"digest": f"test split of {dataset}"},
            "preprocessing": {"image_shape": (1, 28, 28), "mean": [mean], "std": [1]},
            "backend": "torch",
            "device": "cpu",
            "precision": "fp32",
            "image_count": TEST_SIZE,
            "accuracy": accuracy,
            "accuracy_low": low,
            "accuracy_high": high,
            "top5_accuracy": None,
            "confusion": confusion,
            "mistakes": list(range(error_count)),
        }
        return self._add_record(EvaluationRecord, name, **defaults | fields)

    @staticmethod
    def build_dataset_info(name):
        sizes = {"image_shape": (1, 28, 28), "train_size": 60_000, "test_size": TEST_SIZE}
        identity = {"name": name, "digest": f"of {name}", "official": name in OFFICIAL_DATASETS}
        return sizes | identity | {"classes": list("0123456789")}

    def build_pages(self):
        """Return the report's pages by name, without rendering them."""
        catalog = Catalog(load_record_set(self.results_directory))
        return {page.name: page for page in build_pages(catalog)}

    def build_tables(self):
        pages = list(self.build_pages().values())
        return {block.name: block.table for block in collect_tables(pages)}

    def list_plots(self, page_name):
        return collect_plots([self.build_pages()[page_name]])

    def list_rows(self, table_name):
        return self.build_tables()[table_name].rows

    def select_columns(self, table_name, *keys):
        """Return a tuple of the values under `keys` for each row."""
        return [tuple(row[key] for key in keys) for row in self.list_rows(table_name)]

    def _add_record(
        self, record_type, name, batch=1, image_shape=(1, 28, 28), machine="one", **fields
    ):
        index, is_builtin = next(self._counter), name in BUILTIN_MODELS
        model = resolve_model(
            name if is_builtin else "lenet5", batch=batch, dataset_shape=(image_shape, 10)
        )
        model_info = model.to_info(self.results_directory).model_dump()
        if not is_builtin:
            model_info |= {"name": name, "builtin": False, "digest": f"of {name}"}
        created = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=index)
        hardware = {"cpu": f"CPU {machine}", "cores": 2, "memory_bytes": 2**33, "gpus": []}
        header = {
            "id": f"record-{index:08x}",
            "key": str(index),
            "created": created.isoformat(timespec="milliseconds"),
            "command": f"scnnbench {name}",
            "machine": hardware | {"id": machine, "system": "Linux x86_64"},
            "versions": {"torch": "2.13.0"},
            "model": model_info | fields.pop("model", {}),
            "counts": compute_record_counts(model) | fields.pop("counts", {}),
        }
        if record_type is ProfileRecord:
            fields |= {"batch": batch}
        record = record_type(**header | fields)
        self.results_directory.mkdir(exist_ok=True)
        path = self.results_directory / f"{record.id}.json"
        path.write_text(record.model_dump_json(), encoding="utf-8")
        return record


def build_epoch_metrics(epoch, accuracy):
    metrics = {"epoch": epoch, "seconds": 10}
    for split, error_scale in (("train", 2 / epoch**0.5), ("validation", 1.2), ("test", 1)):
        metrics[f"{split}_accuracy"] = round(1 - error_scale * (1 - accuracy), 6)
        metrics[f"{split}_loss"] = 3 * error_scale * (1 - accuracy)
    return metrics


@pytest.fixture
def records(tmp_path):
    return RecordFactory(tmp_path)
