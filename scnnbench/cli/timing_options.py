"""The options, progress display and failure output of the commands that run a backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from scnnbench.backends import model_resolution as resolution
from scnnbench.backends.failures import list_failures
from scnnbench.backends.planning import BACKENDS, MODES, PRECISIONS
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.cli.options import parse_model_options
from scnnbench.cli.output import create_progress_bar, print_warning, print_warning_lines
from scnnbench.models.spec import ModelSpec
from scnnbench.profiler.cases import TimingConfig
from scnnbench.profiler.config import ProfileConfig

DEFAULT_TARGET = f"{100 * TimingConfig.target:g}%"


def _create_list_option(flag: str, description: str, default: str) -> Any:
    help_text = f"{description}; comma-separated. Default: {default}."
    return typer.Option(flag, metavar="LIST", help=help_text, show_default=False)


StringList = list[str] | None
Device = Annotated[str, typer.Option("--device", metavar="cpu|cuda", help="Device to run on.")]
Backends = Annotated[
    StringList,
    _create_list_option("--backend", ", ".join(BACKENDS), "torch, or onnx for .onnx and int8"),
]
Modes = Annotated[StringList, _create_list_option("--mode", ", ".join(MODES), "inference")]
BatchSizes = Annotated[
    StringList, _create_list_option("--batch", "Batch sizes", "that of the input, usually 1")
]
ThreadCounts = Annotated[
    StringList, _create_list_option("--threads", "Thread counts", "all usable cores")
]
Precisions = Annotated[
    StringList, _create_list_option("--precision", ", ".join(PRECISIONS), "fp32")
]
BatchSize = Annotated[
    int | None,
    typer.Option("--batch", metavar="N", help="Images per call. Default: from the image size."),
]
ThreadCount = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Default: all usable cores.")
]
Layers = Annotated[bool, typer.Option("--layers", help="Also time each layer.")]
Budget = Annotated[
    float | None,
    typer.Option("--budget", metavar="SECONDS", help="Maximum sampling time per case."),
]
Target = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="PERCENT",
        help="Stop sampling at this relative half-width of the confidence interval.",
    ),
]
Allocator = Annotated[
    str,
    typer.Option(
        "--allocator",
        metavar="held|system",
        help="held keeps freed memory in the process, which reduces timing variance.",
    ),
]
Timeout = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="Time limit of each worker call.")
]
EvaluationDataset = Annotated[
    str | None,
    typer.Option(
        "--dataset",
        metavar="NAME_OR_PATH",
        help="Dataset for int8 calibration and accuracy. It also gives an unknown input shape.",
    ),
]


def build_profile_config(parameters: Mapping[str, Any]) -> ProfileConfig:
    """Build the config from a command's parameters, which are named like its options."""
    from scnnbench.profiler.comparison import parse_fraction

    target = parse_fraction(parameters["target"], "--target")
    return ProfileConfig.from_options({**parameters, "target": target})


def resolve_models(
    models: Sequence[str],
    inputs: StringList,
    dataset: str | None,
    preprocessing: PreprocessingOptions,
    args: StringList,
    weights: Path | None,
    results: Path,
    is_scored: bool = False,
) -> list[ModelSpec]:
    """Resolve MODEL arguments. A model that has its own preprocessing keeps its shape."""
    options = parse_model_options(inputs, args)
    return resolution.resolve_models(
        models, dataset, preprocessing, is_scored, weights=weights, results=results, **options
    )


@contextmanager
def show_timing_progress() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar, and yield the `on_progress` callback that updates it."""
    from scnnbench.profiler.measure import WAITING_STATUS

    bar = create_progress_bar()
    bar.live.auto_refresh = False  # render only in the callback, never during a measurement
    task_id = bar.add_task("", total=1, status="")

    def update_bar(status: str, fraction: float) -> None:
        if status == WAITING_STATUS and bar.disable:
            print_warning(f"{status.capitalize()}.")
        bar.update(task_id, completed=fraction, status=status, refresh=True)

    with bar:
        yield update_bar


@contextmanager
def show_image_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Show a progress bar, and yield a callback that takes a label and two image counts."""
    bar = create_progress_bar()
    task_id = bar.add_task("Starting", total=None, status="")

    def update_bar(label: str, completed_count: int, total_count: int) -> None:
        bar.update(task_id, description=label, completed=completed_count, total=total_count or None)

    with bar:
        yield update_bar


def report_failures(case_results: Sequence[object]) -> bool:
    """Print the cases without a record. Return whether any failed, as opposed to unsupported."""
    failures = list_failures(case_results)
    for failure in failures:
        print_warning_lines(str(failure))
    return any(failure.kind != "left_out" for failure in failures)
