"""`scnnbench.profile` and `scnnbench.compare`."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from scnnbench.backends.failures import build_result_frame
from scnnbench.backends.model_resolution import resolve_with_inputs
from scnnbench.backends.preprocessing_options import (
    ChannelValues,
    ClassNames,
)
from scnnbench.profiler.cases import PAPER_MODELS, TimingConfig
from scnnbench.profiler.comparison import summarize_comparison
from scnnbench.profiler.config import ProfileConfig
from scnnbench.profiler.measure import WAITING_STATUS, measure_cases, measure_pairs
from scnnbench.results.store import Store
from scnnbench.results.timing import ProfileRecord
from scnnbench.system.files import StrPath
from scnnbench.system.machine import require_posix

if TYPE_CHECKING:
    from pandas import DataFrame


def profile(
    model: Any = PAPER_MODELS,
    inputs: Any = None,
    *,
    device: str = ProfileConfig.device,
    backend: str | Iterable[str] = (),
    mode: str | Iterable[str] = (),
    batch: int | Iterable[int] = (),
    threads: int | Iterable[int] = (),
    precision: str | Iterable[str] = (),
    layers: bool = TimingConfig.layers,
    budget_s: float | None = TimingConfig.budget_s,
    target: float = TimingConfig.target,
    allocator: str = TimingConfig.allocator,
    timeout_s: float = TimingConfig.timeout_s,
    dataset: Any = None,
    data_dir: StrPath | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassNames | None = None,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
) -> "DataFrame":
    """Measure latency for every combination of the options, and store a record for each.

    Args:
        model: A built-in name, a model file, a training run or its id, an `nn.Module`, or a
            list of these. Default: the papers' models.
        inputs: A shape with its batch dimension, a tensor, or a tuple or dict of tensors.
        device: "cpu" or "cuda".
        backend: Backend names. Default: "torch", or "onnx" for an ONNX file and for int8.
        mode: "inference" (default) or "train".
        batch: Batch sizes. Default: that of the input.
        threads: Thread counts. Default: all usable cores.
        precision: "fp32" (default), "tf32", "bf16", "fp16" or "int8".
        layers: Whether to time each layer too.
        budget_s: The maximum sampling time per case. Default: derived from the case count.
        target: The relative half-width of the confidence interval at which sampling stops.
        allocator: "held" keeps freed memory in the process; "system" leaves malloc unchanged.
        timeout_s: The time limit of each worker call.
        dataset: The dataset for int8 calibration and the test accuracy, in any form that
            `evaluate` accepts. For a model whose preprocessing is unknown, it gives only the
            input shape and class count.
        data_dir: The directory that contains the built-in datasets.
        mean: The mean of each channel, or one for all, for pixels scaled to 0..1.
        std: Like `mean`.
        resize: The length of an image's shorter side before the crop.
        crop: The height and width of the center crop.
        classes: The class names in the order of the logits, or a file with them.
        args: Keyword arguments of the model's constructor.
        weights: A file of weights to load into the model.
        results: The results directory.

    Returns:
        A row for each case, with the keys of `scnnbench profile --format json`. A failed case
        issues a warning and is listed in `attrs["failures"]`.

    Raises:
        InputError: The options are invalid, or no case is supported.
        JobError: No case succeeded.

    Example:
        >>> import scnnbench
        >>> scnnbench.profile("lenet5", batch=[1, 8], budget_s=0.1)["batch"].tolist()
        [1, 8]
    """
    require_posix("profile")
    config = ProfileConfig.from_options(locals())
    models = model if isinstance(model, list | tuple) else [model]
    specs, example = resolve_with_inputs(
        models, inputs, dataset, config.preprocessing, args=args, weights=weights, results=results
    )
    cases, unsupported_messages = config.plan_cases(specs, example)
    case_results = measure_cases(
        cases, Store(results), config.timing, data_dir=config.data_dir, on_progress=_warn_if_waiting
    )
    rows = [result.to_summary() for result in case_results if isinstance(result, ProfileRecord)]
    return build_result_frame(rows, case_results, unsupported_messages)


def compare(
    baseline: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    device: str = ProfileConfig.device,
    backend: str | Iterable[str] = (),
    mode: str | Iterable[str] = (),
    batch: int | Iterable[int] = (),
    threads: int | Iterable[int] = (),
    precision: str | Iterable[str] = (),
    layers: bool = TimingConfig.layers,
    budget_s: float | None = TimingConfig.budget_s,
    target: float = TimingConfig.target,
    allocator: str = TimingConfig.allocator,
    timeout_s: float = TimingConfig.timeout_s,
    dataset: Any = None,
    data_dir: StrPath | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassNames | None = None,
    args: dict[str, Any] | None = None,
    weights: StrPath | None = None,
    results: StrPath = "results",
) -> "DataFrame":
    """Measure the latency of two models in paired rounds.

    Args:
        baseline: The reference model, in any form that `profile` accepts for one model.
        candidate: The model that is compared with it.
        inputs: As for `profile`, like all keyword arguments. They apply to both models.

    Returns:
        A row for each case, with the keys of `scnnbench compare --format json`: `ratio` (the
        candidate's latency divided by the baseline's), `ratio_low`, `ratio_high` and `verdict`.

    Example:
        >>> import scnnbench
        >>> scnnbench.compare("scnnb", "lenet5", budget_s=0.1)["baseline"].tolist()
        ['scnnb']
    """
    require_posix("compare")
    config = ProfileConfig.from_options(locals())
    (baseline_spec, candidate_spec), example = resolve_with_inputs(
        [baseline, candidate],
        inputs,
        dataset,
        config.preprocessing,
        args=args,
        weights=weights,
        results=results,
    )
    pairs, unsupported_messages = config.plan_pairs(baseline_spec, candidate_spec, example)
    pair_results = measure_pairs(
        pairs, Store(results), config.timing, data_dir=config.data_dir, on_progress=_warn_if_waiting
    )
    case_results = [result for pair in pair_results for result in pair]
    return build_result_frame(summarize_pairs(pair_results), case_results, unsupported_messages)


def summarize_pairs(pair_results: Iterable[tuple[object, object]]) -> list[dict[str, Any]]:
    """Return a comparison row for each result of `measure_pairs` in which both cases succeeded."""
    return [
        summarize_comparison(baseline, candidate)
        for baseline, candidate in pair_results
        if isinstance(baseline, ProfileRecord) and isinstance(candidate, ProfileRecord)
    ]


def _warn_if_waiting(status: str, fraction: float) -> None:
    if status == WAITING_STATUS:
        warnings.warn(f"scnnbench is {status}.", stacklevel=2)
