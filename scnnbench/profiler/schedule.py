"""The sampling order of a group of cases, and the stopping rule.

A group is timed in passes. In each pass every case gets a new process. In each round of a pass,
those processes sample one block of calls each, in random order, so that drift and bursts of noise
affect all cases equally. A block with run-queue delay is contended: it is discarded and repeated.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple, Protocol

from scnnbench.backends.warmup import CallTimes
from scnnbench.errors import InputError, JobError
from scnnbench.profiler import statistics

BLOCK_MS = 10
PASS_S = 0.15  # sampling time per case, if processes start quickly
MIN_ROUNDS = 2
MAX_CALLS_PER_PASS = 500  # bounds the record size of a 20 µs model
MIN_PASSES, MIN_PAIRED_PASSES, MAX_PASSES = 3, 6, 40
# Stopping at the first narrow interval would select processes that agree by chance.
MIN_PASSES_FOR_TARGET, CONSECUTIVE_PASSES_ON_TARGET = 6, 3
# Multiples of the sampling budget that may be spent on starting processes and on repeated blocks.
SETUP_TIME_FACTOR = 1.5
RETRY_TIMEOUT_FACTOR = 3

StopReason = Literal["precision", "budget"]


class SampleBlock(NamedTuple):
    calls: list[CallTimes]
    is_contended: bool = False


class Sampler(Protocol):
    """The schedule's interface to a case. An InputError or JobError fails only that case."""

    def start_worker(self) -> float:
        """Start and warm up a new process, and return its call time in milliseconds."""

    def sample_block(self, call_count: int, call_ms: float) -> SampleBlock: ...

    def stop_worker(self) -> None: ...


@dataclass(eq=False)
class CaseSamples:
    sampler: Sampler
    passes: list[list[SampleBlock]] = field(default_factory=list)  # including contended blocks
    error: InputError | JobError | None = None
    call_ms: float = math.inf  # in the fastest block
    sampling_s: float = 0.0

    @property
    def _uncontended_passes(self) -> list[list[SampleBlock]]:
        passes = ([block for block in blocks if not block.is_contended] for blocks in self.passes)
        return [blocks for blocks in passes if blocks]

    @property
    def is_contended(self) -> bool:
        return len(self._uncontended_passes) < 2  # an interval needs two processes

    @property
    def accepted_passes(self) -> list[list[SampleBlock]]:
        """The uncontended blocks, or all blocks if too few are uncontended."""
        return self.passes if self.is_contended else self._uncontended_passes

    @property
    def discarded_block_count(self) -> int:
        return sum(map(len, self.passes)) - sum(map(len, self.accepted_passes))

    @property
    def samples_ms(self) -> list[list[list[float]]]:
        return [
            [[float(f"{call_times[0]:.5g}") for call_times in block.calls] for block in blocks]
            for blocks in self.accepted_passes
        ]


@dataclass
class Schedule:
    budget_s: float  # sampling time per case
    target: float  # the relative half-width of the interval
    is_paired: bool = False  # two cases, with `target` applied to their ratio
    clock: Callable[[], float] = time.perf_counter
    rng: random.Random = field(default_factory=random.Random)
    monitor_rounds: Callable[[], AbstractContextManager[None]] = nullcontext
    on_progress: Callable[[float], None] = lambda fraction: None
    # Running totals per case:
    sampled_s: float = 0.0
    retried_s: float = 0.0  # in blocks that were repeated

    def run(self, samplers: Sequence[Sampler]) -> tuple[list[CaseSamples], StopReason]:
        cases = [CaseSamples(sampler) for sampler in samplers]
        min_passes = MIN_PAIRED_PASSES if self.is_paired else MIN_PASSES
        max_passes = min(max(round(self.budget_s / PASS_S), MIN_PASSES_FOR_TARGET), MAX_PASSES)
        pass_count, planned_passes, passes_on_target, total_setup_s = 0, max_passes, 0, 0.0
        while pass_count < planned_passes and (active_cases := self._list_active(cases)):
            start, initial_rounds_s = self.clock(), self.sampled_s + self.retried_s
            pass_s = (self.budget_s - self.sampled_s) / (planned_passes - pass_count)
            self._run_pass(active_cases, pass_s)
            pass_count += 1
            passes_on_target = passes_on_target + 1 if self._meets_target(cases) else 0
            if passes_on_target == CONSECUTIVE_PASSES_ON_TARGET:
                return cases, "precision"
            if pass_count > 1:  # the first pass has one-time costs
                rounds_s = self.sampled_s + self.retried_s - initial_rounds_s
                setup_s = max((self.clock() - start) / len(active_cases) - rounds_s, 1e-9)
                total_setup_s += setup_s
                remaining_setup_s = SETUP_TIME_FACTOR * self.budget_s - total_setup_s
                has_budget = self.sampled_s < self.budget_s
                remaining_passes = int(remaining_setup_s / setup_s) if has_budget else 0
                planned_passes = max(min_passes, min(max_passes, pass_count + remaining_passes))
            self.on_progress(min(1, pass_count / planned_passes))
        return cases, "budget"

    def _list_active(self, cases: list[CaseSamples]) -> list[CaseSamples]:
        """Return the cases that have not failed. One failure ends both cases of a pair."""
        active_cases = [case for case in cases if case.error is None]
        return [] if self.is_paired and len(active_cases) < len(cases) else active_cases

    def _shuffle_active(self, cases: list[CaseSamples]) -> list[CaseSamples]:
        active_cases = self._list_active(cases)
        return self.rng.sample(active_cases, len(active_cases))

    def _run_pass(self, cases: list[CaseSamples], pass_s: float) -> None:
        for case in self._shuffle_active(cases):
            with _capture_error(case):
                case.call_ms = min(case.call_ms, case.sampler.start_worker())
                case.passes.append([])
        with self.monitor_rounds():
            self._run_rounds(cases, pass_s)
        for case in cases:
            with _capture_error(case):
                case.sampler.stop_worker()

    def _run_rounds(self, cases: list[CaseSamples], pass_s: float) -> None:
        round_count, elapsed_s = 0.0, 0.0
        # Stop after the round that ends nearest to `pass_s`.
        while round_count < MIN_ROUNDS or elapsed_s + elapsed_s / round_count / 2 < pass_s:
            if not (order := self._shuffle_active(cases)):
                break
            blocks = self._run_round(order, pass_s)
            can_retry = self.retried_s < RETRY_TIMEOUT_FACTOR * self.budget_s
            retried_times_s = [
                block_s for block, block_s in blocks if block.is_contended and can_retry
            ]
            self.retried_s += sum(retried_times_s) / len(order)
            accepted_fraction = 1 - len(retried_times_s) / len(order)
            accepted_s = (sum(block_s for _, block_s in blocks) - sum(retried_times_s)) / len(order)
            round_count += accepted_fraction
            # A block that MAX_CALLS_PER_PASS shortened counts in full: more rounds would undo that.
            elapsed_s += max(accepted_s, accepted_fraction * BLOCK_MS / 1000)
        self.sampled_s += elapsed_s

    def _run_round(
        self, order: list[CaseSamples], pass_s: float
    ) -> list[tuple[SampleBlock, float]]:
        """Sample one block per case. Return each block with its duration in seconds."""
        slowest_ms = max(case.call_ms for case in order)
        block_ms = max(BLOCK_MS, min(slowest_ms, 1000 * pass_s / MIN_ROUNDS))
        max_calls = max(3, int(MAX_CALLS_PER_PASS * block_ms / max(1000 * pass_s, block_ms)))
        blocks = {}
        for case in order:
            with _capture_error(case):
                call_count = min(max(1, round(block_ms / case.call_ms)), max_calls)
                start = self.clock()
                block = case.sampler.sample_block(call_count, case.call_ms)
                blocks[case] = block, self.clock() - start
                case.call_ms = min(case.call_ms, median(times[0] for times in block.calls))
        if self.is_paired and any(block.is_contended for block, _ in blocks.values()):
            blocks = {
                case: (block._replace(is_contended=True), block_s)
                for case, (block, block_s) in blocks.items()
            }
        for case, (block, block_s) in blocks.items():
            case.passes[-1].append(block)
            case.sampling_s += block_s
        return list(blocks.values())

    def _meets_target(self, cases: list[CaseSamples]) -> bool:
        samples = [case.samples_ms for case in self._list_active(cases)]
        if not samples or min(map(len, samples)) < MIN_PASSES_FOR_TARGET:
            return False
        if self.is_paired:
            return statistics.estimate_paired_ratio(*samples).half_width <= self.target
        estimates = map(statistics.estimate_median, samples)
        return all(estimate.half_width <= self.target for estimate in estimates)


@contextmanager
def _capture_error(case: CaseSamples) -> Iterator[None]:
    try:
        yield
    except (InputError, JobError) as error:
        case.error = case.error or error
