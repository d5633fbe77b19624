"""Values derived from a single record, and grouping of records."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from scnnbench.results.counts import CountsInfo
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord
from scnnbench.system.digest import compute_digest

IDLE_LOAD_CORES = 0.15  # upper bound on the background load of an idle system


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key`, preserving the order of groups and items."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def get_counts(record: Record) -> CountsInfo:
    """Return the counts of a record that is known to have them."""
    assert record.counts is not None
    return record.counts


def get_dataset(record: Record) -> DatasetInfo | None:
    """Return the dataset on which the record measured an accuracy, if any."""
    if isinstance(record, ProfileRecord) and record.accuracy:
        return record.accuracy.dataset
    return record.dataset if isinstance(record, TrainRecord | EvaluationRecord) else None


def get_input_spec(record: Record) -> str:
    """Return the input shapes as stored. For ONNX and .pt2 files, only the counts have them."""
    inputs = record.model.inputs or (record.counts.inputs if record.counts else ())
    if not inputs and isinstance(record, EvaluationRecord):
        return "x".join(map(str, (1, *record.preprocessing.image_shape)))
    return " ".join(inputs)


def get_batch_size(record: Record) -> int:
    """Return the leading dimension of the first input, or 1 if it is unknown."""
    shapes = _parse_input_shapes(record)
    dimension = shapes[0].partition("x")[0] if shapes else ""
    return int(dimension) if dimension.isdecimal() else 1


def get_image_shape(record: Record) -> str:
    """Return the input shapes without the batch dimension, as `1×28×28`."""
    shapes = _parse_input_shapes(record)
    return " ".join(shape.partition("x")[2].replace("x", "×") for shape in shapes)


def _parse_input_shapes(record: Record) -> list[str]:
    """Strip the name and dtype from each `name=1x3x8x8:dtype`."""
    return [spec.rpartition("=")[2].partition(":")[0] for spec in get_input_spec(record).split()]


def get_macs_per_image(record: Record) -> float:
    return get_counts(record).macs / get_batch_size(record)


def get_weights_identity(record: Record) -> str | None:
    """Return a value that two records share only if they loaded the same weights, or None."""
    model = record.model
    if model.run_id or model.weights_digest or not model.weights:
        return model.run_id or model.weights_digest
    # Version 0.2.1 stored only the file's name, and hashed its content into the job's key.
    if isinstance(record, ProfileRecord):
        return compute_digest(record.group, model.weights)
    return record.key


def get_training_device_name(run: TrainRecord) -> str:
    """Return the model name of the CPU or GPUs that `run` used."""
    gpu_names = ", ".join(dict.fromkeys(run.machine.gpus))
    return run.machine.cpu if run.device == "cpu" else gpu_names or run.device


def has_cpu_contention(record: ProfileRecord | TrainRecord) -> bool:
    """Return whether background load left the job fewer cores than it had threads."""
    if isinstance(record, ProfileRecord) and record.conditions.disturbed:
        return True
    conditions = record.conditions if isinstance(record, ProfileRecord) else record
    return record.machine.cores - conditions.cores_taken < record.threads - IDLE_LOAD_CORES
