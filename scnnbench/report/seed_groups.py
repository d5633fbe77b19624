"""Groups of training runs that differ only in their seed, and the comparison of two groups."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Self

from scnnbench.report.formatting import COLLAPSED_REMARK
from scnnbench.report.queries import get_training_device_name, get_weights_identity
from scnnbench.report.statistics import (
    SIGNIFICANCE_LEVEL,
    compute_sign_flip_p_value,
    compute_welch_p_value,
)
from scnnbench.results.evaluation import compute_wilson_interval
from scnnbench.results.training import TrainRecord
from scnnbench.system.digest import compute_digest
from scnnbench.trainer.recipes import Recipe


@dataclass(frozen=True)
class SeedGroup:
    label: str
    runs: tuple[TrainRecord, ...]  # one per seed, sorted by seed

    @classmethod
    def from_runs(cls, label: str, runs: Iterable[TrainRecord]) -> Self:
        """Keep the first run of each seed, so that rerunning a seed cannot change the result."""
        runs_by_seed: dict[int, TrainRecord] = {}
        for run in runs:
            runs_by_seed.setdefault(run.seed, run)
        return cls(label, tuple(runs_by_seed[seed] for seed in sorted(runs_by_seed)))

    @property
    def first_run(self) -> TrainRecord:
        return self.runs[0]

    @property
    def epoch_count(self) -> int:
        return len(self.first_run.history)

    @property
    def accuracies(self) -> list[float]:
        return [run.test_accuracy for run in self.runs]

    @property
    def mean_accuracy(self) -> float:
        return fmean(self.accuracies)

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.mean_accuracy, self.first_run.dataset.test_size)

    @property
    def collapse_remark(self) -> str:
        """Empty unless a seed's final weights predict a single class."""
        seeds = [str(run.seed) for run in self.runs if run.is_collapsed]
        return f"{COLLAPSED_REMARK} (seed {', '.join(seeds)})" if seeds else ""

    def get_curves(self, metric: str) -> list[list[float]]:
        """Return a field of EpochMetrics by seed and epoch, or [] if it was not measured."""
        curves = [[getattr(epoch, metric) for epoch in run.history] for run in self.runs]
        return [] if any(None in curve for curve in curves) else curves

    def compute_metrics(self) -> dict[str, Any]:
        """Return the accuracy statistics, under their CSV keys."""
        curves = self.get_curves("test_accuracy")
        interval_low, interval_high = self.accuracy_interval
        return {
            "epochs": self.epoch_count,
            "seeds": len(self.runs),
            "test_accuracy": self.mean_accuracy,
            "interval_low": interval_low,
            "interval_high": interval_high,
            "seed_sd": stdev(self.accuracies) if len(self.runs) > 1 else None,
            "seed_min": min(self.accuracies),
            "seed_max": max(self.accuracies),
            "last_ten_accuracy": fmean(fmean(curve[-10:]) for curve in curves),
            "best_epoch_accuracy": fmean(map(max, curves)),
            "test_images": self.first_run.dataset.test_size,
        }


def compute_experiment_key(run: TrainRecord) -> str:
    """Return a digest of the model, data and recipe, without seed, precision and hardware."""
    model, dataset = run.model, run.dataset
    return compute_digest(
        (model.name, model.digest, model.inputs, get_weights_identity(run)),
        (dataset.digest, dataset.test_size, dataset.classes),
        (run.recipe, _select_key_settings(run.settings), len(run.history)),
    )


def compute_seed_group_key(run: TrainRecord) -> tuple[str, str, str]:
    """Return a key that is equal for runs whose accuracies are averaged."""
    return compute_experiment_key(run), run.precision, get_training_device_name(run)


def _select_key_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings added after format version 1 that have their default, which older
    records lack. A setting from a newer release has no known default, so it is kept."""
    unknown_names = settings.keys() - Recipe.model_fields.keys()
    key_settings = Recipe.model_construct(**settings).select_key_fields()
    return key_settings | {name: settings[name] for name in unknown_names}


@dataclass(frozen=True)
class AccuracyDifference:
    points: float  # percentage points
    p_value: float

    @classmethod
    def from_groups(cls, group: SeedGroup, baseline: SeedGroup) -> Self:
        """Return `group` minus `baseline`, with the larger of the per-image and per-seed p."""
        image_p_value = compute_sign_flip_p_value(
            [run.mistakes for run in group.runs],
            [run.mistakes for run in baseline.runs],
            group.first_run.dataset.test_size,
        )
        seed_p_value = compute_welch_p_value(group.accuracies, baseline.accuracies)
        points = 100 * (group.mean_accuracy - baseline.mean_accuracy)
        return cls(points, max(image_p_value, seed_p_value or 0))

    def get_sign(self, alpha: float = SIGNIFICANCE_LEVEL) -> int:
        """Return +1 or -1 if the difference is significant at level `alpha`, and otherwise 0."""
        return 0 if self.p_value >= alpha else 1 if self.points > 0 else -1

    def __str__(self) -> str:
        decimals = 3 if self.p_value < 0.1 else 2
        p_text = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.{decimals}f}"
        return f"{self.points:+z.2f} points, {p_text}"
