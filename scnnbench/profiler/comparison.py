"""Comparison of two models: planning paired cases and summarizing their records."""

import math
from collections.abc import Sequence
from typing import Any

from scnnbench.backends.case import Case
from scnnbench.backends.planning import plan_cases
from scnnbench.backends.registry import get_reference_backend
from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec
from scnnbench.results.timing import ProfileRecord

_BASELINE_KEYS = ("precision", "batch", "median_ms", "ci_low_ms", "ci_high_ms", "test_accuracy")


def plan_pairs(
    baseline: ModelSpec, candidate: ModelSpec, backends: Sequence[str] = (), **axes: Any
) -> tuple[list[tuple[Case, Case]], list[str]]:
    """Return the combinations that both models support, and the messages for the others.
    `axes` are keyword arguments of `plan_cases`."""
    models = (baseline, candidate)
    if not backends:  # an ONNX file's default backend applies to both models
        backends = [
            get_reference_backend(model).name for model in models if not model.runs_in_torch
        ]
    baseline_plan, candidate_plan = (
        plan_cases([model], backends=backends, **axes) for model in models
    )
    candidate_cases = {_get_settings(case): case for case in candidate_plan.cases}
    pairs = [
        (case, candidate_cases[settings])
        for case in baseline_plan.cases
        if (settings := _get_settings(case)) in candidate_cases
    ]
    return pairs, list(dict.fromkeys(baseline_plan.left_out + candidate_plan.left_out))


def _get_settings(case: Case) -> tuple[object, ...]:
    return case.backend, case.mode, case.model.batch, case.threads, case.precision


def summarize_comparison(baseline: ProfileRecord, candidate: ProfileRecord) -> dict[str, Any]:
    """Return the object that `compare --format json` prints. Unprefixed keys describe B."""
    assert candidate.comparison is not None
    baseline_summary, candidate_summary = baseline.to_summary(), candidate.to_summary()
    return {
        "baseline": baseline.model.name,
        "model": candidate_summary["model"],
        **candidate.comparison.model_dump(),
        **{f"baseline_{key}": baseline_summary[key] for key in _BASELINE_KEYS},
        **candidate_summary,
        "notes": list(dict.fromkeys(baseline.notes + candidate.notes)),
    }


def parse_fraction(text: str, option: str) -> float:
    """Parse `5%` as 0.05. A number without the percent sign is ambiguous, unless it is 0."""
    number = text.strip().removesuffix("%")
    try:
        percent = float(number)
    except ValueError:
        percent = -1
    if not 0 <= percent < math.inf or (percent and number == text.strip()):
        raise InputError(f"{option} takes a percentage with its sign, such as 5%, not '{text}'.")
    return percent / 100
