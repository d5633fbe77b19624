"""Warm-up on synthetic call times."""

import pytest

from scnnbench.backends.warmup import MAX_WARMUP_MS, PageFaultFilter, warm_up


class FakeCall:
    def __init__(self, get_time_ms):
        self.get_time_ms, self.call_count = get_time_ms, 0

    def __call__(self):
        self.call_count += 1
        return (self.get_time_ms(self.call_count),)


def test_warm_up_lasts_until_times_converge():
    constant_call = FakeCall(lambda call_number: 5)
    decaying_call = FakeCall(lambda call_number: 5 + 50 * 0.9**call_number)
    assert warm_up(constant_call).has_converged and constant_call.call_count == 2
    assert warm_up(decaying_call).call_ms == pytest.approx(5, rel=0.02)


def test_later_processes_repeat_the_slow_calls_of_the_first():
    def get_time_ms(call_number):
        return 10 if call_number <= 30 else 1

    first_result = warm_up(FakeCall(get_time_ms), min_duration_ms=500)
    assert (first_result.call_ms, first_result.slow_call_count) == (1, 30)
    later_call = FakeCall(get_time_ms)
    warm_up(later_call, min_calls=first_result.slow_call_count)
    assert later_call.call_count >= 30


def test_warm_up_without_convergence_stops_at_the_limit():
    result = warm_up(FakeCall(lambda call_number: 400 / call_number**0.5))
    assert not result.has_converged and result.elapsed_ms < MAX_WARMUP_MS + 400


@pytest.mark.parametrize(("max_retries", "expected_ms"), [(8, [90, 91, 92]), (1, [90, 175, 91])])
def test_calls_with_page_faults_are_repeated_up_to_the_limit(max_retries, expected_ms):
    scripted_calls = iter([(90, 3), (170, 20_000), (175, 20_000), (91, 0), (92, 0)])
    fault_counts = []

    def time_call():
        time_ms, fault_count = next(scripted_calls)
        fault_counts.append(fault_count)
        return (time_ms,)

    fault_filter = PageFaultFilter(max_retries, lambda: sum(fault_counts))
    assert [fault_filter.time_call(time_call)[0] for _ in range(3)] == expected_ms
