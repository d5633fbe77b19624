"""The types for a claim, its decision rule and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from scnnbench.results.records import Record

REPRODUCED = "reproduced"
WITHIN_NOISE = "within noise"
NOT_REPRODUCED = "not reproduced"
NOT_COMPARABLE = "not comparable"
NOT_RUN = "not run"
VERDICTS = (REPRODUCED, WITHIN_NOISE, NOT_REPRODUCED, NOT_COMPARABLE, NOT_RUN)
VERDICTS_BY_SIGN = {1: REPRODUCED, 0: WITHIN_NOISE, -1: NOT_REPRODUCED}


@dataclass(frozen=True)
class DecisionRule:
    name: str
    description: str


@dataclass(frozen=True)
class Claim:
    """A claim without records is NOT_RUN, and its `measured_value` names the missing records."""

    text: str
    rule: DecisionRule
    published_value: str
    measured_value: str
    verdict: str = NOT_RUN
    records: Sequence[Record] = ()

    def __post_init__(self) -> None:
        assert (self.verdict == NOT_RUN) == (not self.records), "only NOT_RUN has no records"


def get_interval_sign(low: float, high: float) -> int:
    """Return +1 if the interval is above zero, -1 if it is below, and 0 if it contains zero."""
    return 1 if low > 0 else -1 if high < 0 else 0
