"""Expands a suite's grids into a plan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec, parse_input
from scnnbench.models.names import qualify_names
from scnnbench.models.resolve import resolve_model
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler.config import ProfileConfig
from scnnbench.results.records import Record
from scnnbench.results.store import Store
from scnnbench.suite.config import ConfigFile, Suite
from scnnbench.suite.entries import DatasetRef, DatasetResolver, resolve_model_entry
from scnnbench.suite.evaluations import EvaluationPlanner
from scnnbench.suite.jobs.base import JobResult
from scnnbench.suite.jobs.count import CountJob
from scnnbench.suite.jobs.timing import TimingJob
from scnnbench.suite.jobs.training import TrainingJob
from scnnbench.suite.plan import Plan, PlanEntry
from scnnbench.suite.schema import JOB_KINDS, Grid, prefix_errors
from scnnbench.suite.selection import MAX_JOBS, Selection
from scnnbench.suite.sweeps import ModelVariant, apply_resolution, expand_sweep
from scnnbench.system.machine import get_machine_info
from scnnbench.trainer.job import TrainConfig
from scnnbench.trainer.recipes import resolve_recipe


def build_plan(
    suite: Suite,
    config_file: ConfigFile,
    store: Store,
    dataset_resolver: DatasetResolver,
    selection: Selection,
    is_local: bool,
) -> Plan:
    """Expand `suite` into jobs, and mark those that have a record in `store` as skipped."""
    _check_job_count(suite)
    # Validate all entries before any dataset is loaded.
    models = _resolve_entries(suite, config_file, store.directory, dataset_resolver)
    selected_kinds = selection.kinds
    records, read_errors = store.read_all()
    reusable_records = {
        record.key: record
        for record in records
        if not (selection.retime and record.kind == "profile")
        and not _has_outdated_packages(record)
    }
    evaluation_planner = EvaluationPlanner(store, is_local, read_errors)
    expander = _GridExpander(dataset_resolver, evaluation_planner, selected_kinds, read_errors)
    for location, grid in suite.grids.items():
        if set(grid.kinds) & set(selected_kinds):
            with prefix_errors(location):
                expander.add_grid(grid, models[location])
    entries = sorted(expander.entries.values(), key=lambda entry: JOB_KINDS.index(entry.job.kind))
    selected_entries = [entry for entry in entries if entry.job.kind in selected_kinds]
    if not selected_entries:
        raise InputError(" ".join([f"The suite {suite.name} has no jobs to run.", *expander.notes]))
    notes = list(dict.fromkeys([*dataset_resolver.notes, *expander.notes]))
    plan = Plan(suite, store, is_local, reusable_records, notes, selected_entries)
    for entry in entries:  # an unselected training run may provide the weights for a timing
        plan.update_entry(entry)
    return plan


def _has_outdated_packages(record: Record) -> bool:
    """Return whether a package that the model imports has changed on the record's machine."""
    packages = record.model.packages
    if not packages or record.machine.id != get_machine_info().id:
        return False
    try:
        return any(metadata.version(name) != version for name, version in packages.items())
    except metadata.PackageNotFoundError:
        return True


def _check_job_count(suite: Suite) -> None:
    def count_combinations(*axes: Sequence[Any]) -> int:
        return prod(max(1, len(axis)) for axis in axes)

    job_count = 0
    for grid in suite.grids.values():
        has_training = "train" in grid.kinds
        run_count = count_combinations(grid.recipes, *grid.sweeps.values()) if has_training else 1
        case_count = count_combinations(
            grid.devices, grid.backends, grid.modes, grid.precisions, grid.batch_sizes, grid.threads
        )
        counts_by_kind = {
            "count": 1,
            "train": run_count * len(grid.seeds),
            "evaluate": run_count
            * len(grid.seeds)
            * count_combinations(grid.devices, grid.backends, grid.precisions),
            "profile": run_count * case_count,
        }
        jobs_per_model = sum(counts_by_kind[kind] for kind in grid.kinds)
        model_count = sum(count_combinations(*entry.sweep.values()) for entry in grid.models)
        input_count = count_combinations(grid.datasets, grid.resolutions)
        job_count += model_count * input_count * jobs_per_model
    if job_count > MAX_JOBS:
        raise InputError(
            f"The suite {suite.name} has {job_count:,} jobs, and the limit is {MAX_JOBS:,}. "
            "Shorten its lists, or split it."
        )


def _resolve_entries(
    suite: Suite,
    config_file: ConfigFile,
    results_directory: Path,
    dataset_resolver: DatasetResolver,
) -> dict[str, list[ModelVariant]]:
    """Validate each grid's models and datasets, and return its models by the grid's location."""
    models_by_location = {}
    for location, grid in suite.grids.items():
        with prefix_errors(f"{location}: models"):
            models = qualify_names(
                [
                    resolve_model_entry(entry, config_file, results_directory)
                    for entry in grid.models
                ]
            )
            _check_unique_names(models)
        with prefix_errors(f"{location}: input"):
            inputs = tuple(map(parse_input, grid.input))
        with prefix_errors(f"{location}: models"):
            models_by_location[location] = [
                variant
                for model, entry in zip(models, grid.models, strict=True)
                for variant in expand_sweep(
                    replace(model, inputs=inputs) if inputs and not entry.input else model,
                    entry,
                    config_file,
                )
            ]
        with prefix_errors(f"{location}: datasets"):
            for dataset_entry in grid.datasets:
                dataset_resolver.list_candidates(dataset_entry)
    return models_by_location


def _check_unique_names(models: list[ModelSpec]) -> None:
    """Reject different models with one name, which a report could not distinguish."""
    distinct_models = {repr(replace(model, inputs=())): model for model in models}
    name_counts = Counter(model.name for model in distinct_models.values() if model.run_id is None)
    for name, model_count in name_counts.items():
        if model_count > 1:
            raise InputError(f"Two models are named {name}. Write {{ source = …, name = … }}.")


@dataclass
class _GridExpander:
    """Collects the jobs of a suite's grids, without duplicates."""

    dataset_resolver: DatasetResolver
    evaluation_planner: EvaluationPlanner
    selected_kinds: list[str]
    notes: list[str]
    entries: dict[object, PlanEntry] = field(default_factory=dict)

    def add_grid(self, grid: Grid, variants: list[ModelVariant]) -> None:
        kinds = {kind for kind in grid.kinds if kind in self.selected_kinds}
        # An unselected training run may provide the weights for a timing or an evaluation.
        if "train" in grid.kinds and self.selected_kinds != ["count"]:
            kinds.add("train")
        datasets: list[DatasetRef | None] = []
        for entry in grid.datasets:
            if grid.scores_given_weights:
                datasets.append(self.dataset_resolver.locate(entry))
            else:
                datasets += self.dataset_resolver.resolve_resolutions(
                    entry, grid.resolutions, needs_images="train" in kinds
                )
        for variant, dataset in product(self._resize_inputs(grid, variants), datasets or [None]):
            self._add_jobs(grid, kinds, variant, dataset)

    def _add_jobs(
        self, grid: Grid, kinds: set[str], variant: ModelVariant, dataset: DatasetRef | None
    ) -> None:
        """Add the jobs of one model on one dataset."""
        model, error_message = variant.model, None
        # An exported graph has a fixed input shape and fixed weights.
        is_trained = "train" in grid.kinds and not model.is_exported_graph
        if is_trained and variant.preprocessing:
            raise InputError(
                f"'mean', 'std', 'resize', 'crop' and 'classes' do not apply to the training of "
                f"{model.name}. Evaluate its weights in a grid without 'train' jobs."
            )
        is_scored_as_given = "evaluate" in grid.kinds and not is_trained
        if is_scored_as_given and dataset is not None:
            model = self.evaluation_planner.resolve_scored_model(grid, variant, dataset.source)
        else:
            model, error_message = _adapt_model(model, None if model.is_exported_graph else dataset)
        variant = replace(variant, model=model)
        if "count" in kinds:
            job = CountJob(model)
            has_shape = is_scored_as_given or dataset is None or dataset.shape is not None
            key = job.compute_key() if has_shape and not error_message else None
            self._add_entry(PlanEntry(job, _get_model_attributes(variant), key), error_message)
        training_entries: list[PlanEntry] = []
        if "train" in kinds and not is_trained:
            self.notes.append(f"{model.name} is an exported graph, so it is not trained.")
        elif "train" in kinds and dataset is not None:
            training_error = error_message or dataset.error_message
            training_entries += self._add_training(grid, variant, dataset, training_error)
        if "evaluate" in kinds and dataset is not None:
            self._add_evaluations(grid, variant, dataset, training_entries)
        if "profile" in kinds and not training_entries:
            self._add_timings(grid, variant, None, error_message)
        elif "profile" in kinds:
            for entry in training_entries:
                if entry.attributes["seed"] == grid.seeds[0]:
                    self._add_timings(grid, variant, entry, None)

    def _add_evaluations(
        self,
        grid: Grid,
        variant: ModelVariant,
        dataset: DatasetRef,
        training_entries: list[PlanEntry],
    ) -> None:
        """Add the evaluations of each training run, or without any, of the model's own weights."""
        planner = self.evaluation_planner
        entries = [item for run in training_entries for item in planner.iter_run_entries(grid, run)]
        for entry in (
            entries if training_entries else planner.iter_model_entries(grid, variant, dataset)
        ):
            self._add_entry(entry, None)

    def _resize_inputs(self, grid: Grid, variants: list[ModelVariant]) -> Iterator[ModelVariant]:
        """Yield each variant at each resolution, unless a dataset determines its input."""
        for variant in variants:
            if grid.resolutions and variant.model.is_exported_graph:
                name = variant.model.name
                self.notes.append(f"{name} is an exported graph, so it keeps its resolution.")
                yield variant
            elif grid.resolutions and (grid.scores_given_weights or not grid.datasets):
                for resolution in grid.resolutions:
                    yield replace(variant, model=apply_resolution(variant.model, resolution))
            else:
                yield variant

    def _add_entry(self, entry: PlanEntry, error_message: str | None) -> PlanEntry:
        """Add `entry`, as failed if `error_message` is set. Return it or an earlier duplicate."""
        if error_message:
            entry.outcome = JobResult("failed", cause=error_message)
        return self.entries.setdefault(entry.key or (repr(entry.job), entry.training_entry), entry)

    def _add_training(
        self, grid: Grid, variant: ModelVariant, dataset: DatasetRef, error_message: str | None
    ) -> Iterator[PlanEntry]:
        """Add the training runs, and yield them."""
        model = variant.model
        recipes: list[str | None] = [*grid.recipes] or [None]
        for recipe, *sweep_values in product(recipes, *grid.sweeps.values()):
            changes = dict(zip(grid.sweeps, sweep_values, strict=True))
            recipe_name = (
                resolve_recipe(model, dataset.info, recipe, changes).name
                if dataset.info
                else recipe
            )
            options = grid.get_training_options() | {
                "dataset": dataset.source,
                "image_shape": dataset.image_shape,
                "recipe": recipe,
                "changes": changes,
            }
            attributes = variant.attributes | {
                "dataset": dataset.name,
                **(_get_resolution_attributes(dataset) if grid.resolutions else {}),
                "recipe": recipe_name,
                "changes": changes,
            }
            for seed in grid.seeds:
                config = TrainConfig.from_options(model, options | {"seed": seed})
                job = TrainingJob(config, dataset.info)
                key = job.compute_key() if dataset.info and not error_message else None
                entry = PlanEntry(job, attributes | {"seed": seed}, key)
                yield self._add_entry(entry, error_message)

    def _add_timings(
        self,
        grid: Grid,
        variant: ModelVariant,
        training_entry: PlanEntry | None,
        error_message: str | None,
    ) -> None:
        model = variant.model
        for device in grid.devices:
            config = ProfileConfig.from_options(grid.get_timing_options() | {"device": device})
            try:
                cases, unsupported_messages = config.plan_cases([model])
            except InputError as error:  # no combination is supported
                self.notes.append(f"Left out: {error}")
                continue
            self.notes += unsupported_messages
            for case in cases:
                attributes = (
                    training_entry.attributes
                    if training_entry
                    else _get_model_attributes(replace(variant, model=case.model))
                ) | {
                    name: getattr(case, name)
                    for name in ("backend", "device", "mode", "precision", "threads")
                }
                if training_entry or not model.inputs:  # otherwise "input" shows the batch size
                    attributes["batch"] = case.model.batch
                job = TimingJob(case, config.timing)
                self._add_entry(
                    PlanEntry(job, attributes, training_entry=training_entry), error_message
                )


def _adapt_model(model: ModelSpec, dataset: DatasetRef | None) -> tuple[ModelSpec, str | None]:
    """Return the model at the dataset's shape, and an error message if it is invalid there."""
    if dataset is not None:
        if dataset.shape is None:
            return model, dataset.error_message
        image_shape, class_count = dataset.shape
        model = replace(model, inputs=(InputSpec((1, *image_shape)),), classes=class_count)
    try:
        return resolve_model(model, inputs=model.inputs), None
    except InputError as error:
        return model, str(error)


def _get_model_attributes(variant: ModelVariant) -> dict[str, Any]:
    return variant.attributes | {"input": " ".join(map(str, variant.model.inputs)) or None}


def _get_resolution_attributes(dataset: DatasetRef) -> dict[str, Any]:
    return {"resolution": "x".join(map(str, (dataset.image_shape or ())[1:])) or None}
