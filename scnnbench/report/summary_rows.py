"""The rows of the summary: each model's size, cost and accuracy under one timing setting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import Any, NamedTuple

from scnnbench.report.catalog import CaseKey, Catalog
from scnnbench.report.formatting import format_count
from scnnbench.report.labels import add_distinguishing_suffixes
from scnnbench.report.operating_points import iter_timings
from scnnbench.report.queries import (
    get_counts,
    get_image_shape,
    get_macs_per_image,
    get_training_device_name,
    group_by,
    has_cpu_contention,
)
from scnnbench.report.reproduction.datasets import rank_datasets
from scnnbench.report.scored_models import (
    FULL_PRECISION,
    AccuracyEstimate,
    Runtime,
    ScoredModel,
    format_normalization,
    format_resize,
    get_runtime,
    group_by_dataset_family,
)
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import Record
from scnnbench.results.timing import ProfileRecord


@dataclass(frozen=True)
class SummaryRow:
    record: Record  # describes the model and the input
    values: dict[str, Any]  # by CSV key
    records: Sequence[Record]  # that the values come from
    accuracy: AccuracyEstimate | None


class Summary(NamedTuple):
    """The rows for one machine, device, backend, batch size, thread count and allocator."""

    setting: CaseKey | None  # None if nothing was timed
    conditions: str  # `setting` as text
    rows: list[SummaryRow]


@dataclass(frozen=True)
class _Subject:
    """A scored model, or an architecture without an accuracy, and its timings."""

    record: Record
    scored_model: ScoredModel | None
    labels: dict[str, Any]  # by CSV key
    profiles_by_setting: dict[CaseKey, list[ProfileRecord]]


def build_summaries(catalog: Catalog, models: Sequence[ScoredModel]) -> list[Summary]:
    """Return a summary for each timing setting, starting with the one that covers most models.

    The first has a row for every model. The others have only the rows that they timed.
    """
    subjects = _list_subjects(catalog, models)
    timings = [pair for subject in subjects for pair in subject.profiles_by_setting.items()]
    first_profiles = {setting: profiles[0] for setting, profiles in timings}

    def get_setting_rank(setting: CaseKey) -> tuple:
        timed = [subject for subject in subjects if setting in subject.profiles_by_setting]
        scored_count = sum(subject.scored_model is not None for subject in timed)
        row_count = sum(len(subject.profiles_by_setting[setting]) for subject in timed)
        return -scored_count, -len(timed), setting.batch, -row_count, -setting.threads, setting

    settings: list[CaseKey | None] = [*sorted(first_profiles, key=get_setting_rank)]
    summaries: list[Summary] = []
    for setting in settings or [None]:
        rows = [
            row
            for subject in subjects
            if not summaries or setting in subject.profiles_by_setting
            for row in _build_rows(catalog, subject, setting)
            if not summaries or row.values["median_ms"] is not None
        ]
        conditions = _format_conditions(catalog, first_profiles[setting]) if setting else ""
        summaries.append(Summary(setting, conditions, rows))
    return summaries


def _format_conditions(catalog: Catalog, profile: ProfileRecord) -> str:
    case = catalog.get_case_key(profile)
    allocator = ", system allocator" if case.allocator == "system" else ""
    hardware = catalog.labeler.format_hardware(profile)
    return f"{case.backend}{allocator}, {case.workload_label}, {hardware}"


def _list_subjects(catalog: Catalog, models: Sequence[ScoredModel]) -> list[_Subject]:
    """Return the subjects by dataset, and then those without an accuracy."""

    def group_by_setting(profiles: Sequence[ProfileRecord]) -> dict[CaseKey, list[ProfileRecord]]:
        return group_by(
            profiles,
            lambda profile: catalog.get_case_key(profile)._replace(
                model="", input="", precision=""
            ),
        )

    def get_rank(subject: _Subject) -> tuple:
        record = catalog.find_record_with_counts(subject.record)
        size = (get_counts(record).params, get_macs_per_image(record)) if record else (0, 0)
        return catalog.model_indices[subject.record.model.name], size

    timings = group_by(iter_timings(catalog, models), lambda pair: pair[0])
    families = group_by_dataset_family(catalog, models)
    subjects: list[_Subject] = []
    for family in rank_datasets({name: len(members) for name, members in families.items()}):
        members = families[family]
        family_subjects = (
            _Subject(
                model.record,
                model,
                labels | {"dataset": family},
                group_by_setting([profile for _, profile in timings.get(model, [])]),
            )
            for model, labels in zip(members, _label_models(catalog, members), strict=True)
        )
        subjects += sorted(family_subjects, key=get_rank)

    scored_architectures = {catalog.get_architecture_key(model.record) for model in models}
    profiles = [profile for profile in catalog.latest_profiles if profile.mode == "inference"]
    profiles.sort(key=lambda profile: profile.created)
    profiles_by_architecture = group_by(profiles, catalog.get_architecture_key)
    unscored_subjects = (
        _Subject(
            records[-1],
            None,
            {"model": key[0], "input": key[1], "training": None, "dataset": None},
            group_by_setting(profiles_by_architecture.get(key, [])),
        )
        for key, records in group_by(catalog.records, catalog.get_architecture_key).items()
        if key not in scored_architectures
        if catalog.full or not catalog.is_fit_sample(records[0])
    )
    return subjects + sorted(unscored_subjects, key=get_rank)


def _label_models(catalog: Catalog, models: Sequence[ScoredModel]) -> Iterator[dict[str, Any]]:
    """Yield the cells that distinguish `models`, without the id of any run."""

    def format_model(record: Record) -> str:
        if record.model.run_id:
            return catalog.labeler.format_model(record)
        return catalog.labeler.format_model_with_weights(record)

    def format_device(model: ScoredModel) -> str:
        return get_training_device_name(model.seed_group.first_run) if model.seed_group else ""

    def get_cells(model: ScoredModel) -> tuple[str, str, str | None]:
        record = model.record
        return format_model(record), get_image_shape(record), _format_training(catalog, model)

    labels = {}
    for (name, shape, training), duplicates in group_by(models, get_cells).items():
        numbers = {model: f"#{number}" for number, model in enumerate(duplicates, 1)}
        names = add_distinguishing_suffixes(
            duplicates,
            [name] * len(duplicates),
            [format_device, format_resize, format_normalization, numbers.__getitem__],
        )
        for model, unique_name in zip(duplicates, names, strict=True):
            labels[model] = {"model": unique_name, "input": shape, "training": training}
    return (labels[model] for model in models)


def _format_training(catalog: Catalog, model: ScoredModel) -> str | None:
    """Describe the training, or return None if no record does."""
    run = model.seed_group.first_run if model.seed_group else catalog.find_source_run(model.record)
    if run is None:
        return None
    parts = [f"{run.recipe} recipe", format_count(len(run.history), "epoch")]
    parts += [f"{key}={run.settings[key]}" for key in sorted(run.changed) if key != "epochs"]
    if run.precision != FULL_PRECISION:
        parts.append(run.precision)
    if run.model.run_id:
        parts.append("from an earlier run")
    if model.seed_group is None:
        parts.append(f"seed {run.seed}, on {catalog.labeler.format_dataset(run.dataset)}")
    return ", ".join(parts)


def _build_rows(
    catalog: Catalog, subject: _Subject, setting: CaseKey | None
) -> Iterator[SummaryRow]:
    """Yield a row for each precision at which `subject` has a timing or an accuracy."""
    setting_profiles = subject.profiles_by_setting.get(setting, []) if setting else []
    profiles = {get_runtime(catalog, profile): profile for profile in setting_profiles}
    model = subject.scored_model
    measured_runtimes = [item.runtime for item in model.measurements] if model else []

    def is_in_setting(runtime: Runtime) -> bool:
        return setting is not None and runtime == _get_setting_runtime(setting, runtime.precision)

    runtimes: list[Runtime | None] = []
    for precision in sorted({runtime.precision for runtime in [*profiles, *measured_runtimes]}):
        if precision == FULL_PRECISION:
            continue
        measured = [runtime for runtime in measured_runtimes if runtime.precision == precision]
        # Another runtime's accuracy has a row without a latency, if the setting's is unknown.
        by_backend = {
            (runtime.backend, runtime.device): runtime
            for runtime in list(filter(is_in_setting, measured)) or measured
        }
        timed = [runtime for runtime in profiles if runtime.precision == precision]
        runtimes += dict.fromkeys([*timed, *by_backend.values()])
    fp32_runtime = _get_setting_runtime(setting, FULL_PRECISION) if setting else None
    if fp32_runtime in profiles or not runtimes or (model and model.estimate_accuracy()):
        runtimes.insert(0, fp32_runtime)
    for runtime in runtimes:
        profile = profiles.get(runtime) if runtime else None
        accuracy = model.estimate_accuracy(runtime) if model else None
        precision_label = runtime.precision if runtime else FULL_PRECISION
        if runtime and not is_in_setting(runtime):
            device = "" if runtime.device == "cpu" else f", {runtime.device}"
            precision_label += f" ({runtime.backend}{device})"
        counted_record = catalog.find_record_with_counts(subject.record)
        evaluation = _find_file_evaluation(model, runtime)
        values = {
            **subject.labels,
            "precision": precision_label if profile or accuracy else None,
            **_get_size_values(counted_record, evaluation, runtime == fp32_runtime),
            **_get_latency_values(catalog, profile),
            **_get_accuracy_values(accuracy),
            "remarks": model.exclusion_reason if model else "",
            **{
                f"args.{name}": subject.record.model.args.get(name)
                for name in catalog.labeler.list_varying_args(subject.record)
            },
        }
        records = [counted_record, evaluation, profile, *(accuracy.records if accuracy else ())]
        yield SummaryRow(subject.record, values, list(filter(None, records)), accuracy)


def _get_setting_runtime(setting: CaseKey, precision: str) -> Runtime:
    return Runtime(setting.machine, setting.device, setting.backend, precision)


def _find_file_evaluation(model: ScoredModel | None, runtime: Runtime | None) -> Record | None:
    """Return the latest evaluation that measured the model's file at the runtime's precision."""
    is_fp32 = runtime is None or runtime.precision == FULL_PRECISION
    for item in reversed(model.measurements if model else []):
        is_match = item.runtime.precision == FULL_PRECISION if is_fp32 else item.runtime == runtime
        if is_match and isinstance(item.record, EvaluationRecord) and item.record.file_bytes:
            return item.record
    return None


def _get_size_values(
    counted_record: Record | None, evaluation: Record | None, is_fp32: bool
) -> dict[str, Any]:
    counts = counted_record.counts if counted_record else None
    file_bytes = evaluation.file_bytes if isinstance(evaluation, EvaluationRecord) else None
    source = "ONNX file" if file_bytes else None
    if counts and is_fp32 and not file_bytes:
        file_bytes, source = counts.weight_bytes, "parameters"
    return {
        "params": counts.params if counts else None,
        "macs": round(get_macs_per_image(counted_record)) if counted_record else None,
        "counts_complete": counts.is_complete if counts else None,
        "file_bytes": file_bytes,
        "file_bytes_from": source,
    }


def _get_latency_values(catalog: Catalog, profile: ProfileRecord | None) -> dict[str, Any]:
    case = catalog.get_case_key(profile) if profile else None
    case_keys = ("machine", "device", "backend", "batch", "threads")
    return {
        **{key: getattr(profile, key, None) for key in ("median_ms", "ci_low_ms", "ci_high_ms")},
        **{key: getattr(case, key, None) for key in case_keys},
        "contended": has_cpu_contention(profile) if profile else None,
    }


def _get_accuracy_values(accuracy: AccuracyEstimate | None) -> dict[str, Any]:
    keys = ("test_accuracy", "interval_low", "interval_high", "test_images", "accuracy_from")
    if accuracy is None:
        return dict.fromkeys((*keys, "seeds", "seed_sd"))
    values = accuracy.value, *accuracy.interval, accuracy.image_count, accuracy.source
    has_spread = len(accuracy.seed_values) > 1 and not accuracy.is_extrapolated
    return dict(zip(keys, values, strict=True)) | {
        "seeds": len(accuracy.seed_values) or None,
        "seed_sd": stdev(accuracy.seed_values) if has_spread else None,
    }
