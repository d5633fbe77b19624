import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from scnnbench.profiler import statistics
from scnnbench.profiler.statistics import Estimate


def generate_correlated_times(generator, process_count, process_sigma):
    """Return times with a random offset per process and AR(1) noise between rounds."""
    rounds = np.zeros((process_count, 8))
    rounds[:, 0] = generator.normal(0, 0.03, process_count)
    for index in range(1, 8):
        rounds[:, index] = 0.9 * rounds[:, index - 1] + generator.normal(0, 0.013, process_count)
    log_times = generator.normal(0, process_sigma, (process_count, 1, 1)) + rounds[..., None]
    return 2.0 * np.exp(log_times + generator.normal(0, 0.02, (process_count, 8, 10)))


@pytest.mark.parametrize("process_count", [3, 6, 13])
@pytest.mark.parametrize("process_sigma", [0, 0.1])
def test_interval_coverage_with_correlated_samples(process_count, process_sigma):
    generator = np.random.default_rng(0)
    estimates = [
        statistics.estimate_median(
            generate_correlated_times(generator, process_count, process_sigma)
        )
        for _ in range(400)
    ]
    assert 0.92 <= np.mean([estimate.low <= 2.0 <= estimate.high for estimate in estimates]) <= 0.98


def test_few_processes_give_students_interval():
    medians = [1.0, 1.1, 0.95, 1.2]
    low, high = stats.ttest_1samp(np.log(medians), 0).confidence_interval()
    estimate = statistics.estimate_median([[[value]] for value in medians])
    assert (estimate.low, estimate.high) == pytest.approx((np.exp(low), np.exp(high)))


def test_estimate_is_robust_to_one_outlier_process():
    estimate = statistics.estimate_median(
        [[[value]] for value in (1.0, 1.01, 0.99, 1.0, 1.0, 1.0, 5.0)]
    )
    assert 0.98 < estimate.low < estimate.value < estimate.high < 1.02


def test_p99_requires_300_samples():
    assert statistics.compute_p99([[range(1, 300)]]) is None
    assert statistics.compute_p99([[range(1, 151)], [range(151, 302)]]) == pytest.approx(298)


@given(st.integers(0, 2**32), st.floats(0.01, 100))
def test_ratio_scales_and_inverts(seed, factor):
    generator = np.random.default_rng(seed)
    baseline, candidate = (generate_correlated_times(generator, 7, 0.05) for _ in range(2))
    ratio = statistics.estimate_paired_ratio(baseline, candidate)
    inverse_ratio = statistics.estimate_paired_ratio(candidate, baseline)
    assert ratio.low * inverse_ratio.high == pytest.approx(1)
    scaled_ratio = statistics.estimate_paired_ratio(baseline, factor * candidate)
    assert scaled_ratio.value == pytest.approx(factor * ratio.value)


@pytest.mark.parametrize(
    ("value", "low", "high", "verdict"),
    [
        (1.05, 1.01, 1.09, "slower"),
        (0.9, 0.85, 0.95, "faster"),
        (1.01, 1.005, 1.015, "same"),
        (1.0, 0.97, 1.03, "same"),
        (1.0, 0.9, 1.1, "unclear"),
        (1.3, 0.99, 1.7, "unclear"),
    ],
)
def test_ratio_classification(value, low, high, verdict):
    assert statistics.classify_ratio(Estimate(value, low, high)) == verdict
