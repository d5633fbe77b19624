"""The report's statistics, against scipy and brute-force references."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from scnnbench.report.pareto import ParetoPoint, find_pareto_front
from scnnbench.report.statistics import (
    compute_sign_flip_p_value,
    compute_welch_p_value,
    fit_power_law,
)
from scnnbench.results.evaluation import compute_wilson_interval

ERRORS_BY_SEED = st.lists(st.sets(st.integers(0, 7)), min_size=1, max_size=3)
INTERVALS = st.tuples(st.integers(0, 6), st.integers(0, 6)).map(sorted).map(tuple)


def is_dominated(point, others):
    """Each point is (cost, accuracy)."""
    return any(other != point and other[0] <= point[0] and other[1] >= point[1] for other in others)


@pytest.mark.parametrize(
    ("correct_count", "image_count"), [(9954, 10_000), (0, 7), (7, 7), (31, 60)]
)
def test_wilson_interval_matches_scipy(correct_count, image_count):
    expected = stats.binomtest(correct_count, image_count).proportion_ci(method="wilson")
    actual = compute_wilson_interval(correct_count / image_count, image_count)
    assert actual == pytest.approx(tuple(expected), abs=1e-7)


@given(st.integers(1, 900), st.integers(0, 900), st.integers(0, 50))
def test_sign_flip_test_with_one_seed_matches_mcnemar(only_a_count, only_b_count, shared_count):
    errors_a = range(only_a_count + shared_count)
    errors_b = range(only_a_count, only_a_count + shared_count + only_b_count)
    expected = stats.binomtest(only_a_count, only_a_count + only_b_count).pvalue
    actual = compute_sign_flip_p_value([errors_a], [errors_b], 10_000)
    assert actual == pytest.approx(expected, abs=1e-9)


@given(ERRORS_BY_SEED, ERRORS_BY_SEED)
def test_sign_flip_test_matches_enumeration(errors_a, errors_b):
    def compute_error_rates(errors_by_seed):
        return np.mean([[index in errors for index in range(8)] for errors in errors_by_seed], 0)

    differences = compute_error_rates(errors_a) - compute_error_rates(errors_b)
    sums = np.abs(np.array(list(product([1, -1], repeat=8))) @ differences)
    expected = np.mean(sums >= abs(differences.sum()) - 1e-9)
    assert compute_sign_flip_p_value(errors_a, errors_b, 8) == pytest.approx(expected, abs=1e-9)


def test_welch_p_value_matches_scipy():
    sample_a, sample_b = [0.991, 0.994, 0.993], [0.990, 0.9905]
    expected = stats.ttest_ind(sample_a, sample_b, equal_var=False).pvalue
    assert compute_welch_p_value(sample_a, sample_b) == pytest.approx(expected)
    assert compute_welch_p_value(sample_a, [0.9]) is None


@pytest.mark.filterwarnings("error")
def test_welch_p_value_accepts_constant_samples():
    assert compute_welch_p_value([0.9, 0.9], [0.9, 0.9]) == 1
    assert compute_welch_p_value([0.9, 0.9], [0.8, 0.8]) == 0
    expected = stats.ttest_1samp([0.8, 0.85], 0.9).pvalue
    assert compute_welch_p_value([0.9, 0.9], [0.8, 0.85]) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_front_of_exact_points_is_the_non_dominated_set(points):
    exact_points = [ParetoPoint((cost, cost), (accuracy, accuracy)) for cost, accuracy in points]
    assert find_pareto_front(exact_points) == [not is_dominated(point, points) for point in points]


@given(st.lists(st.builds(ParetoPoint, INTERVALS, INTERVALS, st.none())))
def test_point_is_excluded_only_if_its_best_case_is_dominated(points):
    worst_cases = [(point.cost[1], point.accuracy[0]) for point in points]
    best_cases = [(point.cost[0], point.accuracy[1]) for point in points]
    expected = [not is_dominated(best_case, worst_cases) for best_case in best_cases]
    assert find_pareto_front(points) == expected


def test_power_law_fit_reports_leave_one_out_errors():
    rng = np.random.default_rng(0)
    macs = rng.integers(1, 20, 30) * 1e5  # with ties
    times = macs**0.7 * rng.lognormal(0, 0.3, 30)
    x, y = np.log(macs), np.log(times)
    lines = [np.polyfit(np.delete(x, index), np.delete(y, index), 1) for index in range(30)]
    residuals = [abs(np.polyval(line, x[index]) - y[index]) for index, line in enumerate(lines)]
    fit = fit_power_law(macs, times)
    assert fit.median_error == pytest.approx(np.exp(np.median(residuals)))
    assert fit.slope == pytest.approx(np.polyfit(x, y, 1)[0])
    assert fit.r_squared == pytest.approx(np.corrcoef(x, y)[0, 1] ** 2)
    assert fit.rank_correlation == pytest.approx(stats.spearmanr(macs, times).statistic)
    assert fit_power_law([1e5] * 30, times) is None
