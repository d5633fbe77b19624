"""Estimates with confidence intervals from raw samples.

Consecutive calls are correlated, and so are all calls of one process. Each process therefore
contributes one value, and an interval is computed from the variance between processes only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit  # scipy.stats takes several times as long to import

Samples = Sequence[Sequence[Sequence[float]]]  # [process][round][call]

CONFIDENCE = 0.95
MIN_P99_SAMPLES = 300  # with fewer, there is over a 5% chance that none exceeds the true p99
MIN_DIFFERENCE = 1.02  # memory layout alone can cause a smaller ratio
EQUIVALENCE_MARGIN = 1.04


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        """The distance to the upper limit, relative to `value`."""
        return self.high / self.value - 1


def estimate_median(samples: Samples) -> Estimate:
    """Estimate the median call time of a typical process."""
    log_medians = [float(np.log(np.median(np.concatenate(rounds)))) for rounds in samples]
    return _compute_trimmed_mean_interval(log_medians)


def compute_p99(samples: Samples) -> float | None:
    times = np.concatenate([calls for rounds in samples for calls in rounds])
    return float(np.quantile(times, 0.99)) if len(times) >= MIN_P99_SAMPLES else None


def estimate_paired_ratio(baseline: Samples, candidate: Samples) -> Estimate:
    """Estimate the candidate's time divided by the baseline's. Blocks of the same round ran within
    milliseconds of each other, so a slowdown of both cancels in their ratio."""

    def compute_log_medians(rounds: Sequence[Sequence[float]]) -> np.ndarray:
        return np.log([np.median(calls) for calls in rounds])

    log_ratios = [
        np.median(compute_log_medians(candidate_rounds) - compute_log_medians(baseline_rounds))
        for baseline_rounds, candidate_rounds in zip(baseline, candidate, strict=True)
    ]
    return _compute_trimmed_mean_interval(list(map(float, log_ratios)))


def classify_ratio(ratio: Estimate) -> Literal["faster", "slower", "same", "unclear"]:
    if ratio.low > 1 and ratio.value > MIN_DIFFERENCE:
        return "slower"
    if ratio.high < 1 and ratio.value < 1 / MIN_DIFFERENCE:
        return "faster"
    is_equivalent = ratio.low > 1 / EQUIVALENCE_MARGIN and ratio.high < EQUIVALENCE_MARGIN
    return "same" if is_equivalent else "unclear"


def _compute_trimmed_mean_interval(log_values: Sequence[float]) -> Estimate:
    """Return the exponential of the 20% trimmed mean and its Tukey-McLaughlin interval, which are
    robust to one outlier. With fewer than six values, use the mean and Student's interval.

    scipy's `mstats.trimmed_mean_ci` has a different standard error: it scales by the nominal
    trimming fraction, not by the number of values that remain.
    """
    sorted_values, count = np.sort(log_values), len(log_values)
    trim_count = count // 5 if count > 5 else 0
    trimmed = sorted_values[trim_count : count - trim_count]
    winsorized_sum_of_squares = np.clip(sorted_values, trimmed[0], trimmed[-1]).var() * count
    standard_error = np.sqrt(winsorized_sum_of_squares / (len(trimmed) * (len(trimmed) - 1)))
    margin = stdtrit(len(trimmed) - 1, (1 + CONFIDENCE) / 2) * standard_error
    return Estimate(*np.exp(trimmed.mean() + np.array([0, -margin, margin])).tolist())
