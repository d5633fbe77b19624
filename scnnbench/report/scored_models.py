"""Scored models: a model's weights on one test set, with their accuracy on each runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

from scnnbench.report.catalog import Catalog
from scnnbench.report.formatting import COLLAPSED_REMARK
from scnnbench.report.labels import add_distinguishing_suffixes
from scnnbench.report.queries import get_dataset, get_image_shape, get_weights_identity, group_by
from scnnbench.report.seed_groups import SeedGroup
from scnnbench.results.evaluation import EvaluationRecord, compute_wilson_interval
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord

FULL_PRECISION = "fp32"


class Runtime(NamedTuple):
    """What executed a model. Below fp32, the accuracy depends on each of these."""

    machine: str
    device: str
    backend: str
    precision: str


class Measurement(NamedTuple):
    """An accuracy from `evaluate`, or from a timing."""

    record: EvaluationRecord | ProfileRecord
    runtime: Runtime
    accuracy: float
    image_count: int
    run: TrainRecord | None  # that produced the weights


@dataclass(frozen=True)
class AccuracyEstimate:
    value: float
    image_count: int
    source: str
    records: Sequence[Record]
    seed_values: Sequence[float] = ()  # whose mean is `value`; empty without training runs
    is_extrapolated: bool = False  # a change that was measured on some seeds is applied to all

    @property
    def interval(self) -> tuple[float, float]:
        """The test set's 95% sampling interval."""
        return compute_wilson_interval(self.value, max(self.image_count, 1))

    @property
    def bounds(self) -> tuple[float, float]:
        """The sampling interval, widened to the range of the seeds."""
        values = [*self.interval, *self.seed_values]
        return min(values), max(values)


@dataclass(eq=False)
class ScoredModel:
    """A seed group, or one set of weights with one preprocessing, on one test set."""

    record: Record  # its first, which describes the model and the input
    dataset: DatasetInfo
    seed_group: SeedGroup | None = None
    measurements: list[Measurement] = field(default_factory=list)  # the preferred one is last
    label: str = ""
    exclusion_reason: str = ""  # why it cannot be the best, nor on a Pareto front

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.record.preprocessing if isinstance(self.record, EvaluationRecord) else None

    def estimate_accuracy(self, runtime: Runtime | None = None) -> AccuracyEstimate | None:
        """Return the accuracy on `runtime`, or None if it is unknown. Default: any in fp32."""
        matches = [item for item in self.measurements if item.runtime == runtime]
        is_fp32 = runtime is None or runtime.precision == FULL_PRECISION
        if self.seed_group:
            return _estimate_from_seeds(self.seed_group, matches, is_fp32)
        if is_fp32 and not matches:
            matches = [
                item for item in self.measurements if item.runtime.precision == FULL_PRECISION
            ]
        if not matches:
            return None
        record, measured_runtime, accuracy, image_count, _ = matches[-1]
        source = "this backend" if measured_runtime == runtime else f"{record.backend} fp32"
        return AccuracyEstimate(accuracy, image_count, source, [record])


def get_runtime(catalog: Catalog, record: EvaluationRecord | ProfileRecord) -> Runtime:
    machine = catalog.labeler.format_machine(record)
    return Runtime(machine, record.device, record.backend, record.precision)


def list_scored_models(catalog: Catalog) -> list[ScoredModel]:
    """Return the seed groups, followed by the other weights that have a measured accuracy."""
    models_by_first_run = {
        group.first_run.id: ScoredModel(
            group.first_run, group.first_run.dataset, group, [], group.label, group.collapse_remark
        )
        for group in catalog.seed_groups
    }
    models_by_weights: dict[tuple, list[ScoredModel]] = {}
    records: list[EvaluationRecord | ProfileRecord] = [*catalog.evaluations]
    records += [profile for profile in catalog.profiles if profile.accuracy]
    for record in records:
        dataset, run = get_dataset(record), catalog.find_source_run(record)
        assert dataset is not None
        if run and _uses_test_set_of_run(catalog, record, dataset, run):
            model = models_by_first_run[catalog.find_seed_group(run).first_run.id]
        else:
            family = catalog.labeler.format_dataset_family(dataset)
            key = *catalog.get_architecture_key(record), get_weights_identity(record), family
            candidates = models_by_weights.setdefault(key, [])
            if not (matches := _filter_by_preprocessing(candidates, record)):
                candidates.append(ScoredModel(record, dataset))
            model = (matches or candidates)[-1]
            model.label = catalog.labeler.format_model_with_weights(record)
        if run and run.is_collapsed and not model.exclusion_reason:
            model.exclusion_reason = COLLAPSED_REMARK
        model.measurements.append(_create_measurement(catalog, record, run))
    models = [*models_by_first_run.values()]
    models += [model for candidates in models_by_weights.values() for model in candidates]
    for model in models:
        model.measurements.sort(key=lambda item: isinstance(item.record, EvaluationRecord))
    for family_models in group_by_dataset_family(catalog, models).values():
        _make_labels_unique(family_models)
    return models


def group_by_dataset_family(
    catalog: Catalog, models: Sequence[ScoredModel]
) -> dict[str, list[ScoredModel]]:
    return group_by(models, lambda model: catalog.labeler.format_dataset_family(model.dataset))


def format_resize(model: ScoredModel) -> str:
    """Describe how `evaluate` resized the images, or return "" for another source."""
    if (preprocessing := model.preprocessing) is None:
        return ""
    size = f"resize {preprocessing.resize}" if preprocessing.resize else "no crop"
    return f"{size} {preprocessing.interpolation}"


def format_normalization(model: ScoredModel) -> str:
    """Describe how `evaluate` normalized the images, or return "" for another source."""
    if (preprocessing := model.preprocessing) is None:
        return ""
    mean, std = (
        "/".join(dict.fromkeys(f"{value:.3g}" for value in values))
        for values in (preprocessing.mean, preprocessing.std)
    )
    return f"mean {mean} std {std}"


def _make_labels_unique(models: Sequence[ScoredModel]) -> None:
    shapes = [get_image_shape(model.record) for model in models]
    labels = add_distinguishing_suffixes(
        models,
        [
            f"{model.label} at {shape}" if len(set(shapes)) > 1 else model.label
            for model, shape in zip(models, shapes, strict=True)
        ],
        [
            lambda model: "" if model.seed_group else "evaluated",
            format_resize,
            format_normalization,
            lambda model: model.record.id.rpartition("-")[2],
        ],
    )
    for model, label in zip(models, labels, strict=True):
        model.label = label


def _create_measurement(
    catalog: Catalog, record: EvaluationRecord | ProfileRecord, run: TrainRecord | None
) -> Measurement:
    if isinstance(record, EvaluationRecord):
        accuracy, image_count = record.accuracy, record.image_count
    else:
        assert record.accuracy is not None
        accuracy, image_count = record.accuracy.test_accuracy, record.accuracy.dataset.test_size
    return Measurement(record, get_runtime(catalog, record), accuracy, image_count, run)


def _filter_by_preprocessing(
    models: Sequence[ScoredModel], record: EvaluationRecord | ProfileRecord
) -> list[ScoredModel]:
    """A timing does not store its preprocessing, so it matches only if there is no choice."""
    if isinstance(record, EvaluationRecord):
        return [model for model in models if model.preprocessing == record.preprocessing]
    return [model for model in models if len(models) == 1 or model.preprocessing is None]


def _uses_test_set_of_run(
    catalog: Catalog, record: Record, dataset: DatasetInfo, run: TrainRecord
) -> bool:
    """Return whether `record` scored the test images of `run`, preprocessed as in `run`."""
    format_family = catalog.labeler.format_dataset_family
    if format_family(dataset) != format_family(run.dataset):
        return False
    if dataset.image_shape != run.dataset.image_shape:
        return False
    if not isinstance(record, EvaluationRecord):
        return True
    actual = record.preprocessing
    expected_values = [*run.scaling.mean, *run.scaling.std]
    values = [*actual.mean, *actual.std]
    return (
        actual.resize == (run.preprocessing.resize if run.preprocessing else None)
        and actual.classes in (None, run.dataset.classes)
        and len(values) == len(expected_values)
        and all(map(partial(math.isclose, rel_tol=1e-5), values, expected_values))
    )


def _estimate_from_seeds(
    group: SeedGroup, measurements: Sequence[Measurement], is_fp32: bool
) -> AccuracyEstimate | None:
    """Add the change that `measurements` show on their runs to the accuracy of each seed."""
    test_size = group.first_run.dataset.test_size
    latest = {item.run.id: (item, item.run) for item in measurements if item.run}
    changes = {key: item.accuracy - run.test_accuracy for key, (item, run) in latest.items()}

    def is_within_noise(measurement: Measurement, run: TrainRecord) -> bool:
        low, high = compute_wilson_interval(run.test_accuracy, test_size)
        return low <= measurement.accuracy <= high

    if is_fp32 and all(is_within_noise(*pair) for pair in latest.values()):
        mean, accuracies = group.mean_accuracy, group.accuracies
        return AccuracyEstimate(mean, test_size, "training runs", group.runs, accuracies)
    if not latest:
        return None
    mean_change = fmean(changes.values())
    values = [
        latest[run.id][0].accuracy
        if run.id in latest
        else min(max(run.test_accuracy + mean_change, 0), 1)
        for run in group.runs
    ]
    is_extrapolated = any(run.id not in latest for run in group.runs)
    source = "training runs, with this backend's change" if is_extrapolated else "this backend"
    records = [*(item.record for item, _ in latest.values()), *group.runs]
    return AccuracyEstimate(fmean(values), test_size, source, records, values, is_extrapolated)
