"""The index over a record set that every page queries."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from scnnbench.report.formatting import format_count
from scnnbench.report.labels import Labeler
from scnnbench.report.plots.palette import GRAY, assign_model_colors
from scnnbench.report.queries import get_batch_size, get_image_shape, group_by
from scnnbench.report.record_set import RecordSet
from scnnbench.report.seed_groups import SeedGroup, compute_seed_group_key
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord

DEFAULT_ITEM_LIMIT = 6  # figures or per-model tables of one kind, without --full
MIN_FIT_MODEL_COUNT = 30  # for a fit of latency to counts


class CaseKey(NamedTuple):
    """The identity of a timed case. The field names are CSV keys, in the tables' sort order."""

    machine: str
    device: str
    mode: str
    model: str
    input: str
    batch: int
    threads: int
    backend: str
    precision: str
    allocator: str

    @property
    def backend_label(self) -> str:
        allocator = ", system allocator" if self.allocator == "system" else ""
        return f"{self.backend} {self.precision}{allocator}"

    @property
    def workload_label(self) -> str:
        return f"batch {self.batch}, {format_count(self.threads, 'thread')}"

    def without_model(self) -> "CaseKey":
        """Return a key that is equal for different models timed under the same conditions."""
        return self._replace(model="")


class Catalog:
    """Selects and groups records. `full` removes the limits on figures and per-model tables.

    A catalog of a subset of its `parent`'s records has the parent's colors and machine labels.
    """

    def __init__(
        self, record_set: RecordSet, full: bool = False, parent: Self | None = None
    ) -> None:
        self.records = record_set.records
        self.summary_rows = record_set.summary_rows
        self.errors = record_set.errors
        self.full = full
        self.max_plotted_models = 200 if full else 20
        self.labeler = Labeler(self.records, parent.records if parent else self.records)
        self.runs = [record for record in self.records if isinstance(record, TrainRecord)]
        self.runs_by_id = {run.id: run for run in self.runs}
        self.profiles = [record for record in self.records if isinstance(record, ProfileRecord)]
        self.evaluations = [item for item in self.records if isinstance(item, EvaluationRecord)]
        self._case_keys = {profile.id: self._build_case_key(profile) for profile in self.profiles}
        self._record_counts_by_model = Counter(map(self.labeler.format_model, self.records))
        self.fit_sample_names = _find_fit_samples(self.records)
        # In the order of their oldest records, so that a new record changes no model's color.
        names = dict.fromkeys(record.model.name for record in self.records)
        sorted_names = sorted(names, key=self.fit_sample_names.__contains__)
        self.model_indices = {name: index for index, name in enumerate(sorted_names)}
        self.model_colors: dict[str, str] = (
            parent.model_colors
            if parent
            else assign_model_colors(name for name in names if name not in self.fit_sample_names)
        )

    def get_color(self, record: Record) -> str:
        """Return the color that every figure uses for the record's model."""
        return self.model_colors.get(record.model.name, GRAY)

    def is_fit_sample(self, record: Record) -> bool:
        """Return whether the record's model is one of many that serve only the latency fit."""
        return record.model.name in self.fit_sample_names

    def get_architecture_key(self, record: Record) -> tuple[str, str]:
        """Return the model's label and its image shape."""
        return self.labeler.format_model(record), get_image_shape(record)

    def get_case_key(self, profile: ProfileRecord) -> CaseKey:
        return self._case_keys[profile.id]

    def build_case_row(self, profile: ProfileRecord) -> dict[str, Any]:
        """Return the table cells that identify `profile`."""
        return {**self.get_case_key(profile)._asdict(), "id": profile.id}

    def select_latest(self, profiles: Iterable[ProfileRecord]) -> list[ProfileRecord]:
        """Return the last of `profiles` for each case, sorted by case key."""
        profiles_by_case = {self.get_case_key(profile): profile for profile in profiles}
        return [profiles_by_case[case] for case in sorted(profiles_by_case)]

    @cached_property
    def latest_profiles(self) -> list[ProfileRecord]:
        return self.select_latest(self.profiles)

    @cached_property
    def records_with_counts(self) -> list[Record]:
        """For each model and image shape, the latest record at the smallest batch size."""
        records = self._counted_records_by_architecture
        return sorted((records[key] for key in sorted(records)), key=self.is_fit_sample)

    def find_record_with_counts(self, record: Record) -> Record | None:
        """Return `record` if it has counts, or else another record of its architecture."""
        if record.counts:
            return record
        return self._counted_records_by_architecture.get(self.get_architecture_key(record))

    @cached_property
    def seed_groups(self) -> list[SeedGroup]:
        """The runs grouped by experiment, precision and hardware; sorted by dataset and label."""
        run_lists_by_dataset = group_by(
            group_by(self.runs, compute_seed_group_key).values(),
            lambda runs: self.labeler.format_dataset(runs[0].dataset),
        )
        groups = []
        for _, run_lists in sorted(run_lists_by_dataset.items()):
            labels = self.labeler.format_experiments([runs[0] for runs in run_lists])
            dataset_groups = map(SeedGroup.from_runs, labels, run_lists)
            groups += sorted(dataset_groups, key=lambda group: group.label)
        return groups

    def find_seed_group(self, run: TrainRecord) -> SeedGroup:
        """Return the group of `run`'s experiment, which omits `run` if it repeats a seed."""
        return self._seed_groups_by_key[compute_seed_group_key(run)]

    def find_source_run(self, record: Record) -> TrainRecord | None:
        """Return the training run whose weights `record` used, if its record is present."""
        return self.runs_by_id.get(record.model.run_id or "")

    def get_model_rank(self, record: Record) -> tuple[bool, int]:
        """Return a sort key: the models with the most records first, and fit samples last."""
        record_count = self._record_counts_by_model[self.labeler.format_model(record)]
        return self.is_fit_sample(record), -record_count

    def limit_items[T](
        self, items: Iterable[T], description: str, limit: int = DEFAULT_ITEM_LIMIT
    ) -> tuple[list[T], list[str]]:
        """Return the first `limit` items (all if `full`), and a notice if any were omitted."""
        items = list(items)
        if self.full or len(items) <= limit:
            return items, []
        notice = f"Shown: {limit} of {len(items):,} {description}. --full shows all of them."
        return items[:limit], [notice]

    @cached_property
    def _counted_records_by_architecture(self) -> dict[tuple[str, str], Record]:
        records = (record for record in reversed(self.records) if record.counts)
        groups = group_by(records, self.get_architecture_key)
        return {key: min(group, key=get_batch_size) for key, group in groups.items()}

    @cached_property
    def _seed_groups_by_key(self) -> dict[tuple[str, str, str], SeedGroup]:
        return {compute_seed_group_key(group.first_run): group for group in self.seed_groups}

    def _build_case_key(self, profile: ProfileRecord) -> CaseKey:
        return CaseKey(
            machine=self.labeler.format_machine(profile),
            device=profile.device,
            mode=profile.mode,
            model=self.labeler.format_model_with_weights(profile),
            input=get_image_shape(profile),
            batch=profile.batch,
            threads=profile.threads,
            backend=profile.backend,
            precision=profile.precision,
            allocator=profile.conditions.allocator,
        )


def _find_fit_samples(records: Sequence[Record]) -> set[str]:
    """Return the models that were only timed, if they suffice for a fit and others exist."""
    names = {record.model.name for record in records}
    studied_names = {
        record.model.name
        for record in records
        if not isinstance(record, ProfileRecord) or record.accuracy
    }
    timed_names = names - studied_names
    return timed_names if studied_names and len(timed_names) >= MIN_FIT_MODEL_COUNT else set()
