"""Hypothesis tests and regression. All are two-sided, at the 95% level.

scipy.stats is slow to import, so each function that needs it imports it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

SIGNIFICANCE_LEVEL = 0.05

ErrorsBySeed = Sequence[Sequence[int]]  # for each seed, the indices of misclassified test images


def compute_sign_flip_p_value(
    errors_a: ErrorsBySeed, errors_b: ErrorsBySeed, image_count: int
) -> float:
    """Return the p-value of the exact sign-flip test on two models' per-image error rates.

    With one seed per model this is McNemar's exact test. scipy.stats.permutation_test is exact
    only by enumeration, which is infeasible for thousands of images.
    """

    def count_errors(errors: ErrorsBySeed) -> np.ndarray:
        indices = [index for seed_errors in errors for index in seed_errors]
        return np.bincount(indices, minlength=image_count)

    differences = count_errors(errors_a) * len(errors_b) - count_errors(errors_b) * len(errors_a)
    if not differences.any():
        return 1.0
    differences //= np.gcd.reduce(differences)
    magnitudes, multiplicities = np.unique(np.abs(differences), return_counts=True)
    total = int(magnitudes @ multiplicities)
    # Distribution of the sum of a random subset of the magnitudes, by its characteristic function.
    fft_size = 1 << total.bit_length()
    angles = -2j * np.pi * np.arange(fft_size // 2 + 1) / fft_size
    spectrum = np.ones_like(angles)
    for magnitude, multiplicity in zip(magnitudes, multiplicities, strict=True):
        spectrum *= ((1 + np.exp(angles * magnitude)) / 2) ** multiplicity
    tail_length = (total - abs(int(differences.sum()))) // 2 + 1
    tail_probability = np.fft.irfft(spectrum, fft_size)[:tail_length].sum()
    return round(float(np.clip(2 * tail_probability, 0, 1)), 10)


def compute_welch_p_value(sample_a: Sequence[float], sample_b: Sequence[float]) -> float | None:
    """Return the p-value of Welch's t-test, or None if a sample has fewer than two values."""
    if min(len(sample_a), len(sample_b)) < 2:
        return None
    from scipy.stats import ttest_ind_from_stats

    # `stdev` is exactly 0 for a constant sample, on which ttest_ind warns of precision loss.
    mean_a, mean_b = fmean(sample_a), fmean(sample_b)
    std_a, std_b = stdev(sample_a), stdev(sample_b)
    if std_a == std_b == 0:
        return 1.0 if mean_a == mean_b else 0.0
    result = ttest_ind_from_stats(
        mean_a, std_a, len(sample_a), mean_b, std_b, len(sample_b), equal_var=False
    )
    return float(result.pvalue)


@dataclass(frozen=True)
class PowerLawFit:
    """time = scale · predictor ** slope, fitted by least squares on the logarithms."""

    scale: float
    slope: float
    r_squared: float
    rank_correlation: float
    median_error: float  # leave-one-out prediction error, as a factor of at least 1
    p90_error: float


def fit_power_law(predictor: Sequence[float], times: Sequence[float]) -> PowerLawFit | None:
    """Fit `times` to `predictor`. Return None if too few values differ for leave-one-out fits."""
    if len(set(predictor)) < 3 or len(set(times)) < 2:
        return None
    from scipy.stats import linregress, spearmanr

    x, y = np.log(np.array(predictor, float)), np.log(times)
    line = linregress(x, y)
    leverage = 1 / len(x) + (x - x.mean()) ** 2 / (len(x) * x.var())
    leave_one_out_residuals = np.abs(y - line.slope * x - line.intercept) / (1 - leverage)
    values = (
        math.exp(line.intercept),
        line.slope,
        line.rvalue**2,
        spearmanr(x, y).statistic,
        *np.exp(np.quantile(leave_one_out_residuals, [0.5, 0.9])),
    )
    # Round, so that the report's bytes do not depend on the BLAS implementation.
    return PowerLawFit(*(float(f"{value:.8g}") for value in values))
