"""Plans a grid's `evaluate` jobs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from scnnbench.backends.model_resolution import resolve_models
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.data.builtin.registry import find_builtin_dataset
from scnnbench.errors import InputError
from scnnbench.evaluator.config import EvaluationConfig
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store
from scnnbench.suite.entries import DatasetRef
from scnnbench.suite.jobs.base import JobResult
from scnnbench.suite.jobs.evaluation import EvaluationJob, compute_data_key
from scnnbench.suite.plan import PlanEntry
from scnnbench.suite.schema import Grid
from scnnbench.suite.sweeps import ModelVariant


@dataclass(frozen=True)
class EvaluationPlanner:
    store: Store
    is_local: bool
    notes: list[str]

    def resolve_scored_model(self, grid: Grid, variant: ModelVariant, source: str) -> ModelSpec:
        """Return the model with the input shape and classes that `evaluate` gives it."""
        has_inputs = variant.has_explicit_input or bool(grid.resolutions)
        (model,) = resolve_models(
            [variant.model],
            source,
            variant.preprocessing,
            is_scored=True,
            inputs=variant.model.inputs if has_inputs else (),
            results=self.store.directory,
        )
        return model

    def iter_run_entries(self, grid: Grid, training_entry: PlanEntry) -> Iterator[PlanEntry]:
        """Yield the evaluations of a training run on its own test split."""
        for job in self._iter_jobs(grid, training_entry.job.model, None, PreprocessingOptions()):
            attributes = training_entry.attributes | _get_case_attributes(job)
            yield PlanEntry(job, attributes, training_entry=training_entry)

    def iter_model_entries(
        self, grid: Grid, variant: ModelVariant, dataset: DatasetRef
    ) -> Iterator[PlanEntry]:
        """Yield the evaluations of a model's own weights on `dataset`."""
        jobs = list(self._iter_jobs(grid, variant.model, dataset.source, variant.preprocessing))
        data_key, outcome = self._identify_data(jobs[0], dataset) if jobs else (None, None)
        for job in jobs:
            job = replace(job, data_key=data_key)
            attributes = variant.attributes | {"dataset": dataset.name}
            attributes["input"] = " ".join(map(str, job.model.inputs)) or None
            key = job.compute_key() if data_key else None
            entry = PlanEntry(job, attributes | _get_case_attributes(job), key)
            entry.outcome = outcome or entry.outcome
            yield entry

    def _identify_data(
        self, job: EvaluationJob, dataset: DatasetRef
    ) -> tuple[str | None, JobResult | None]:
        """Return the job's data key if the images are available, and its outcome if it has one."""
        from scnnbench.backends.scoring.data import load_model_data

        if find_builtin_dataset(dataset.source):
            if dataset.info is None:  # a dry run does not download it
                cause = dataset.error_message
                return None, JobResult("failed", cause=cause) if cause else None
        elif not self.is_local:
            # A host receives decoded arrays, which the model's preprocessing would resize again.
            cause = "A cluster evaluates given weights only on a built-in dataset."
            return None, JobResult("left out", cause=cause)
        try:
            data = load_model_data(job.case, self.store, None, None)
        except InputError as error:
            return None, JobResult("failed", cause=str(error))
        return compute_data_key(data.info.digest, data.preprocessing), None

    def _iter_jobs(
        self, grid: Grid, model: ModelSpec, source: str | None, options: PreprocessingOptions
    ) -> Iterator[EvaluationJob]:
        for device in grid.devices:
            config = EvaluationConfig(
                device=device,
                backend=tuple(grid.backends),
                precision=tuple(grid.precisions),
                timeout_s=grid.timeout or EvaluationConfig.timeout_s,
                dataset=source,
                preprocessing=options,
            )
            try:
                case_plan = config.plan_cases([model])
            except InputError as error:  # no combination is supported
                self.notes.append(f"Left out: {error}")
                continue
            self.notes.extend(case_plan.left_out)
            yield from (EvaluationJob(case, config) for case in case_plan.cases)


def _get_case_attributes(job: EvaluationJob) -> dict[str, str]:
    return {name: getattr(job.case, name) for name in ("backend", "device", "precision")}
