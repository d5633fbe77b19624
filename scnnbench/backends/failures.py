"""The cases of a command that have no result."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from scnnbench.backends.case import Case
from scnnbench.errors import InputError, JobError

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class CaseFailure:
    case: Case
    cause: str  # empty if the only problem is that the other case of a pair has no result
    # "input": the model or its input is invalid. "left_out": this machine cannot run the case.
    kind: str = "failed"

    @classmethod
    def from_error(cls, case: Case, error: InputError | JobError) -> Self:
        return cls(case, str(error), "input" if isinstance(error, InputError) else "failed")

    def __str__(self) -> str:
        status = "Left out" if self.kind == "left_out" else "Failed"
        return f"{status}: {self.case.label}: {self.cause}"


def raise_if_all_cases_invalid(results: Sequence[object]) -> None:
    """Raise InputError if every result is a failure of kind "input" or "left_out"."""
    if all(isinstance(result, CaseFailure) and result.kind != "failed" for result in results):
        causes = (failure.cause for failure in list_failures(results))
        raise InputError("\n".join(dict.fromkeys(causes)))


def list_failures(results: Sequence[object]) -> list[CaseFailure]:
    """Return the failures that have a cause to report."""
    return [result for result in results if isinstance(result, CaseFailure) and result.cause]


def build_result_frame(
    rows: list[dict[str, Any]], case_results: Sequence[Any], messages: list[str]
) -> "DataFrame":
    """Return `rows` to a Python caller, with a warning for each message and failed case."""
    from pandas import DataFrame

    raise_if_all_cases_invalid(case_results)
    failures = [str(failure) for failure in list_failures(case_results)]
    if not rows:
        raise JobError("\n".join(failures))
    for message in messages + failures:
        warnings.warn(message, stacklevel=3)
    frame = DataFrame(rows)
    frame.attrs["failures"] = failures
    return frame
