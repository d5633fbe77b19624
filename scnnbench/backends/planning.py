"""Planning the cases of a command from its options. Planning inspects no hardware."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from scnnbench.backends.case import Case
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.backends.registry import get_default_backend, get_unsupported_reason, list_backends
from scnnbench.errors import InputError, match_choice
from scnnbench.models.spec import ModelSpec

DEVICES = ("cpu", "cuda")
BACKENDS = tuple(backend.name for backend in list_backends())
MODES = ("inference", "train")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16", "int8")
MAX_CASES = 10_000


@dataclass(frozen=True)
class CasePlan:
    cases: list[Case]
    left_out: list[str]  # one message for each reason that a combination is unsupported


def plan_cases(
    models: Sequence[ModelSpec],
    device: str = "cpu",
    backends: Sequence[str] = (),
    modes: Sequence[str] = (),
    batches: Sequence[int] = (),
    threads: Sequence[int] = (),
    precisions: Sequence[str] = (),
    dataset: Any = None,
    preprocessing: PreprocessingOptions | None = None,
) -> CasePlan:
    """Return every supported combination. An empty sequence selects the default: torch (onnx for
    an ONNX file and for int8), inference, the model's batch size, all usable cores, fp32."""
    device = match_choice(device, DEVICES, "device")
    for thread_count in threads:
        if thread_count < 1:
            raise InputError(f"The thread count must be 1 or more, not {thread_count}.")
    backend_names = [backend.name for backend in list_backends()]
    axes: list[Sequence[Any]] = [
        models,
        _match_choices(modes, MODES, "mode") or ["inference"],
        list(dict.fromkeys(batches)) or [None],
        list(dict.fromkeys(threads)) or [None],
        _match_choices(backends, backend_names, "backend") or [None],
        _match_choices(precisions, PRECISIONS, "precision") or ["fp32"],
    ]
    if (case_count := math.prod(map(len, axes))) > MAX_CASES:
        raise InputError(f"The options give {case_count:,} cases, over the limit of {MAX_CASES:,}.")
    cases, reasons = [], []
    for model, mode, batch_size, thread_count, backend, precision in product(*axes):
        backend = backend or get_default_backend(model, precision).name
        model = model if batch_size is None else model.with_batch(batch_size)
        case = Case(model, backend, device, mode, thread_count, precision, dataset=dataset)
        case = replace(
            case, preprocessing=case.preprocessing if preprocessing is None else preprocessing
        )
        if reason := get_unsupported_reason(case):
            reasons.append(reason)
        else:
            cases.append(case)
    reasons = list(dict.fromkeys(reasons))
    if not cases:
        raise InputError(" ".join(reasons) or "There is no model to run.")
    return CasePlan(cases, [f"Left out: {reason}" for reason in reasons])


def _match_choices(names: Iterable[str], choices: Sequence[str], option_name: str) -> list[str]:
    return list(dict.fromkeys(match_choice(name, choices, option_name) for name in names))
