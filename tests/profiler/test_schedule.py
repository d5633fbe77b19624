"""The schedule on synthetic timings, with a clock that only the fake samplers advance."""

import math
import random

import numpy as np
import pytest

from scnnbench.errors import JobError
from scnnbench.profiler.schedule import SampleBlock, Schedule
from scnnbench.profiler.statistics import classify_ratio, estimate_median, estimate_paired_ratio


class FakeMachine:
    def __init__(self, seed=0, get_slowdown=lambda now: 1, is_contended=lambda now: False):
        self.now, self.worker_count, self.max_worker_count, self.block_order = 0.0, 0, 0, []
        self.rng = random.Random(seed)
        self.get_slowdown, self.is_contended = get_slowdown, is_contended

    def run_schedule(self, samplers, budget_s=1.0, target=0.0, is_paired=False):
        return Schedule(budget_s, target, is_paired, lambda: self.now, self.rng).run(samplers)


class FakeSampler:
    def __init__(self, machine, call_ms, process_sigma=0.01, startup_s=0.05, failing_block=None):
        self.machine, self.call_ms, self.process_sigma = machine, call_ms, process_sigma
        self.startup_s, self.failing_block, self.block_count = startup_s, failing_block, 0

    def start_worker(self):
        machine = self.machine
        machine.now += self.startup_s
        machine.worker_count += 1
        machine.max_worker_count = max(machine.max_worker_count, machine.worker_count)
        self.process_call_ms = self.call_ms * machine.rng.lognormvariate(0, self.process_sigma)
        return self.process_call_ms

    def sample_block(self, call_count, call_ms):
        machine, times, is_block_contended = self.machine, [], False
        self.block_count += 1
        if self.block_count == self.failing_block:
            machine.now += 300
            raise JobError("Timed out.")
        machine.block_order.append(self)
        for _ in range(call_count):
            is_contended = machine.is_contended(machine.now)
            delay_factor = machine.rng.uniform(2, 20) if is_contended else 1
            noise = machine.rng.lognormvariate(0, 0.02)
            slowdown = machine.get_slowdown(machine.now)
            times.append((self.process_call_ms * slowdown * delay_factor * noise,))
            machine.now += times[-1][0] / 1000
            is_block_contended |= is_contended
        return SampleBlock(times, is_block_contended)

    def stop_worker(self):
        self.machine.worker_count -= 1


def flatten_samples(samples):
    return [time_ms for blocks in samples.samples_ms for block in blocks for time_ms in block]


def get_periodic_slowdown(now):
    return 1.3 + 0.3 * math.sin(2 * now)


def is_in_burst(now):
    return now % 0.9 < 0.45


def measure_ratio(true_ratio, seed, **conditions):
    machine = FakeMachine(seed, **conditions)
    samplers = [FakeSampler(machine, 8), FakeSampler(machine, 8 * true_ratio)]
    (baseline, candidate), _ = machine.run_schedule(samplers, 2, 0.01, is_paired=True)
    return estimate_paired_ratio(baseline.samples_ms, candidate.samples_ms)


@pytest.mark.parametrize(
    "conditions", [{}, {"get_slowdown": get_periodic_slowdown, "is_contended": is_in_burst}]
)
def test_verdicts_are_correct_with_and_without_background_load(conditions):
    ratios = [measure_ratio(1, seed, **conditions) for seed in range(40)]
    assert np.mean([classify_ratio(ratio) in ("faster", "slower") for ratio in ratios]) <= 0.05
    assert np.quantile([abs(ratio.value - 1) for ratio in ratios], 0.9) < 0.015
    verdicts = [classify_ratio(measure_ratio(1.05, seed, **conditions)) for seed in range(40)]
    assert verdicts.count("slower") >= 38


def test_early_stopping_preserves_interval_coverage():
    covered_count = 0
    for seed in range(200):
        machine = FakeMachine(seed)
        sampler = FakeSampler(machine, 10, process_sigma=0.015)
        (samples,), _ = machine.run_schedule([sampler], 2, 0.01)
        estimate = estimate_median(samples.samples_ms)
        covered_count += estimate.low <= 10 <= estimate.high
    assert covered_count >= 180


def test_blocks_are_interleaved_in_shuffled_rounds_with_one_process_per_case():
    machine = FakeMachine()
    samplers = [FakeSampler(machine, 1) for _ in range(3)]
    machine.run_schedule(samplers)
    offsets = range(0, len(machine.block_order), 3)
    rounds = [tuple(machine.block_order[offset : offset + 3]) for offset in offsets]
    assert all(set(order) == set(samplers) for order in rounds) and len(set(rounds)) == 6
    assert (machine.max_worker_count, machine.worker_count) == (3, 0)


def test_sampling_stops_at_the_target_or_the_budget():
    machine = FakeMachine()
    stable_sampler = FakeSampler(machine, 1, process_sigma=0.001)
    (samples,), stop_reason = machine.run_schedule([stable_sampler], 4, 0.01)
    assert (stop_reason, len(samples.samples_ms)) == ("precision", 8)
    noisy_sampler = FakeSampler(machine, 1, process_sigma=0.2)
    (samples,), stop_reason = machine.run_schedule([noisy_sampler], 4, 0.01)
    assert stop_reason == "budget"
    assert sum(flatten_samples(samples)) == pytest.approx(4000, rel=0.1)


@pytest.mark.parametrize("durations", [{"call_ms": 5000}, {"call_ms": 1, "startup_s": 20}])
def test_slow_calls_or_slow_startup_use_the_minimum_process_count(durations):
    machine = FakeMachine()
    (samples,), _ = machine.run_schedule([FakeSampler(machine, **durations)])
    assert len(samples.samples_ms) == 3


def test_sample_count_of_a_fast_model_is_bounded():
    machine = FakeMachine()
    (samples,), _ = machine.run_schedule([FakeSampler(machine, 0.002)], budget_s=0.3)
    assert 300 <= len(flatten_samples(samples)) <= 5000


def test_load_bursts_are_retried_and_sustained_load_is_reported():
    machine = FakeMachine(is_contended=is_in_burst)
    (samples,), _ = machine.run_schedule([FakeSampler(machine, 2)])
    assert estimate_median(samples.samples_ms).value == pytest.approx(2, rel=0.02)
    assert samples.discarded_block_count > 0 and not samples.is_contended
    machine = FakeMachine(is_contended=lambda now: True)
    (samples,), _ = machine.run_schedule([FakeSampler(machine, 2)])
    assert samples.is_contended and samples.discarded_block_count == 0 and machine.now < 7


def test_failure_affects_only_its_own_case():
    machine = FakeMachine()
    samplers = [FakeSampler(machine, 1, failing_block=20), FakeSampler(machine, 1)]
    (failed_case, completed_case), _ = machine.run_schedule(samplers)
    assert str(failed_case.error) == "Timed out." and completed_case.error is None
    assert len(completed_case.samples_ms) >= 3 and machine.worker_count == 0
