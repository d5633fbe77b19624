"""Operating points: the pairing of each model's accuracy with its MACs or measured latency."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scnnbench.report.catalog import Catalog
from scnnbench.report.pareto import ParetoPoint, find_pareto_front
from scnnbench.report.queries import (
    get_image_shape,
    get_macs_per_image,
    get_weights_identity,
    group_by,
)
from scnnbench.report.scored_models import (
    FULL_PRECISION,
    AccuracyEstimate,
    ScoredModel,
    get_runtime,
)
from scnnbench.results.timing import ProfileRecord


class OperatingPoint(NamedTuple):
    model: ScoredModel
    accuracy: AccuracyEstimate
    cost: float  # MACs per image, or median time in ms
    profile: ProfileRecord | None = None  # if `cost` is a time
    backend_label: str = ""

    @property
    def bounds(self) -> ParetoPoint:
        """The confidence intervals, with the accuracy's widened to the range of the seeds."""
        profile, accuracy_id = self.profile, f"{self.model.record.id} {self.accuracy.value}"
        cost = (profile.ci_low_ms, profile.ci_high_ms) if profile else (self.cost, self.cost)
        return ParetoPoint(cost, self.accuracy.bounds, accuracy_id)

    @property
    def full_label(self) -> str:
        label = self.model.label
        return f"{label} ({self.backend_label})" if self.backend_label else label


def mark_pareto_front(points: Sequence[OperatingPoint]) -> list[tuple[OperatingPoint, bool]]:
    """Return `points` sorted by cost, each with whether it is on the Pareto front."""
    points = sorted(points, key=lambda point: (point.cost, -point.accuracy.value, point.full_label))
    eligible_bounds = [point.bounds for point in points if not point.model.exclusion_reason]
    front_mask = iter(find_pareto_front(eligible_bounds))
    return [(point, not point.model.exclusion_reason and next(front_mask)) for point in points]


def iter_macs_points(catalog: Catalog, models: Sequence[ScoredModel]) -> Iterator[OperatingPoint]:
    """Yield each model's fp32 point, unless its MAC count is 0 or only a lower bound."""
    for model in models:
        record, accuracy = catalog.find_record_with_counts(model.record), model.estimate_accuracy()
        counts = record and record.counts
        if accuracy and record and counts and counts.macs and counts.is_complete:
            yield OperatingPoint(model, accuracy, round(get_macs_per_image(record)))


def iter_latency_points(
    catalog: Catalog, models: Sequence[ScoredModel]
) -> Iterator[OperatingPoint]:
    """Yield a point for each timing of each model whose accuracy on that runtime is known."""
    for model, profile in iter_timings(catalog, models):
        if accuracy := model.estimate_accuracy(get_runtime(catalog, profile)):
            backend_label = catalog.get_case_key(profile).backend_label
            yield OperatingPoint(model, accuracy, profile.median_ms, profile, backend_label)


def iter_timings(
    catalog: Catalog, models: Sequence[ScoredModel]
) -> Iterator[tuple[ScoredModel, ProfileRecord]]:
    """Yield one timing for each model and inference case.

    It is a timing of the model's own weights, or else an fp32 timing of its architecture.
    """
    profiles = [profile for profile in catalog.latest_profiles if profile.mode == "inference"]
    profiles.sort(key=lambda profile: profile.created)
    by_architecture = group_by(profiles, catalog.get_architecture_key)
    by_seed_group: dict[str, list[ProfileRecord]] = {}  # by the id of its first run
    for profile in profiles:
        run = catalog.find_source_run(profile)
        if run and get_image_shape(run) == get_image_shape(profile):
            by_seed_group.setdefault(catalog.find_seed_group(run).first_run.id, []).append(profile)
    for model in models:
        candidates = [
            profile
            for profile in by_architecture.get(catalog.get_architecture_key(model.record), [])
            if _has_equal_size(model, profile)
        ]
        by_weights = group_by(candidates, get_weights_identity)
        if model.seed_group:
            own_profiles = by_seed_group.get(model.record.id, [])
        else:
            own_profiles = by_weights.get(get_weights_identity(model.record), [])
        untrained_profiles = [
            profile for profile in by_weights.get(None, []) if profile.precision == FULL_PRECISION
        ]
        by_case = group_by(
            [*own_profiles, *untrained_profiles],
            lambda profile: catalog.get_case_key(profile).without_model(),
        )
        yield from ((model, case_profiles[0]) for case_profiles in by_case.values())


def _has_equal_size(model: ScoredModel, profile: ProfileRecord) -> bool:
    """A pretrained model keeps its name and digest when training replaces its head."""
    counts = model.record.counts
    return not (counts and profile.counts) or counts.params == profile.counts.params
