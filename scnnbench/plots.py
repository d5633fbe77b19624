"""The report's figures, from results in memory, as matplotlib figures.

Each function takes any number of results: what `train`, `profile`, `compare`, `evaluate`, `run`
and `load_results` return, rows or lists of these, or the path of a results directory. If they
span several datasets, machines or timing settings, it returns the figure that the report shows
first, whose title names its conditions.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from matplotlib.figure import Figure

from scnnbench.backends.option_lists import parse_list
from scnnbench.errors import InputError, format_suggestion, match_choice
from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Page, PlotBlock, collect_plots
from scnnbench.report.in_memory import collect_records
from scnnbench.report.pages.counts import build_counts_page
from scnnbench.report.pages.efficiency import build_efficiency_page
from scnnbench.report.pages.evaluation import build_evaluation_page
from scnnbench.report.pages.index import build_pages
from scnnbench.report.pages.latency import build_latency_page
from scnnbench.report.pages.sweeps import build_sweeps_page
from scnnbench.report.pages.tradeoffs import build_tradeoffs_page
from scnnbench.report.pages.training import build_training_page
from scnnbench.report.plots.standalone import create_figure
from scnnbench.report.queries import get_dataset
from scnnbench.results.records import Record
from scnnbench.results.training import TrainRecord

_PageBuilder = Callable[[Catalog], Page | None]


class Filters(TypedDict, total=False):
    """Each keeps the records that have one of its values, and those to which it does not apply."""

    model: str | Sequence[str]
    dataset: str | Sequence[str]
    machine: str | Sequence[str]  # its letter in the report
    device: str | Sequence[str]
    backend: str | Sequence[str]
    precision: str | Sequence[str]
    mode: str | Sequence[str]
    batch: int | Sequence[int]
    threads: int | Sequence[int]


def plot_tradeoff(*results: Any, cost: str = "macs", **filters: Unpack[Filters]) -> Figure:
    """Plot accuracy against cost, with labelled points, error bars and the Pareto front.

    Args:
        results: Results that have at least two accuracies on one dataset.
        cost: "macs" or "latency".
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> plot_tradeoff("reports/results", cost="latency", dataset="mnist").savefig("front.pdf")
    """
    cost = match_choice(cost, ("macs", "latency"), "cost")
    requirement = f"two models or backends with an accuracy on one dataset, and their {cost}"
    return _plot_first(results, filters, [build_tradeoffs_page], f"tradeoff {cost}", requirement)


def plot_sweep(*results: Any, axis: str | None = None, **filters: Unpack[Filters]) -> Figure:
    """Plot parameters, MACs, latency and accuracy over a model's argument or the resolution.

    Args:
        results: Results of one model at several values of the axis.
        axis: The name of an argument, or "resolution". Default: the first that varies.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_sweep(scnnbench.run("study"), axis="width")  # doctest: +SKIP
    """
    kind = "sweep" if axis is None else f"sweep {axis}"
    requirement = f"one model at several values of {axis or 'an argument or of the resolution'}"
    return _plot_first(results, filters, [build_sweeps_page], kind, requirement)


def plot_counts(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot each model's MACs and parameters.

    Args:
        results: Results of any kind.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_counts("reports/results", model=["scnnb", "lenet5"])
    """
    return _plot_first(results, filters, [build_counts_page], "counts", "a model with counts")


def plot_latency(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot each model's median time by backend, at one thread count.

    Args:
        results: Results that include timings.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_latency("reports/results", batch=1, threads=2)
    """
    return _plot_first(results, filters, [build_latency_page], "latency", "a timing")


def plot_throughput(*results: Any, axis: str = "batch", **filters: Unpack[Filters]) -> Figure:
    """Plot images per second over the batch size or the thread count.

    Args:
        results: Results that include timings at several values of the axis.
        axis: "batch" or "threads".
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_throughput("reports/results", model="scnnb")
    """
    axis = match_choice(axis, ("batch", "threads"), "axis")
    requirement = f"timings of one model at several values of {axis}"
    return _plot_first(results, filters, [build_latency_page], f"throughput {axis}", requirement)


def plot_roofline(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot achieved FLOP/s against arithmetic intensity, below the hardware's limits.

    Args:
        results: Results that include timings.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_roofline("reports/results", precision="fp32")
    """
    requirement = "a timing with a roofline"
    return _plot_first(results, filters, [build_efficiency_page], "roofline", requirement)


def plot_layers(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot each layer's fraction of the time and of the MACs.

    Args:
        results: Results that include a timing with `layers=True`.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_layers("reports/results", model="lenet5", backend="torch", batch=1)
    """
    requirement = "a timing with layers=True"
    return _plot_first(results, filters, [build_efficiency_page], "layers", requirement)


def plot_training(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot test accuracy and training loss by epoch, as the mean and range over seeds.

    Args:
        results: Results that include training runs.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_training("reports/results", dataset="fashion-mnist")
    """
    return _plot_first(results, filters, [build_training_page], "curves", "a training run")


def plot_confusion(*results: Any, **filters: Unpack[Filters]) -> Figure:
    """Plot the confusion matrix of the most accurate evaluation, or else training run.

    Args:
        results: Results that include an evaluation or a training run.
        filters: The values to keep: see `Filters`.

    Returns:
        The figure.

    Example:
        >>> figure = plot_confusion("reports/results", model="lenet5", dataset="mnist")
    """
    builders = [build_evaluation_page, build_training_page]
    return _plot_first(results, filters, builders, "confusion", "an evaluation or a training run")


def plot_all(*results: Any, full: bool = False, **filters: Unpack[Filters]) -> dict[str, Figure]:
    """Draw every figure of the report on `results`.

    Args:
        results: Results of any kind.
        full: Remove the limits on the number of figures.
        filters: The values to keep: see `Filters`.

    Returns:
        The figures, keyed by the stem of their files in a report.

    Example:
        >>> "counts" in plot_all("reports/results", model="alexnet")
        True
    """
    plots = collect_plots(build_pages(_build_catalog(results, filters, full)))
    return {plot.name: _draw_plot(plot) for plot in plots}


def _plot_first(
    results: Sequence[Any],
    filters: Filters,
    page_builders: Sequence[_PageBuilder],
    kind: str,
    requirement: str,
) -> Figure:
    catalog = _build_catalog(results, filters)
    # The limits may have omitted the only figure of this kind.
    for is_full in (False, True):
        catalog.full = is_full
        pages = [page for build_page in page_builders if (page := build_page(catalog))]
        for plot in collect_plots(pages):
            if kind in (plot.kind, plot.kind.partition(" ")[0]):
                return _draw_plot(plot)
    raise InputError(f"This plot needs {requirement}, which the results do not have.")


def _draw_plot(plot: PlotBlock) -> Figure:
    return create_figure(plot.draw, plot.title, plot.caption)


def _build_catalog(
    results: Sequence[Any], filters: Mapping[str, Any], full: bool = False
) -> Catalog:
    record_set, directory_set = collect_records(results)
    for message in record_set.errors:
        warnings.warn(message, stacklevel=4)
    directory_catalog = Catalog(directory_set)
    for name, requested in filters.items():
        key = match_choice(name, Filters.__annotations__, "filter")
        values_by_id = {
            record.id: _list_filter_values(directory_catalog, record, key)
            for record in record_set.records
        }
        requested_values = list(map(str, parse_list(requested)))
        valid_values = dict.fromkeys(value for values in values_by_id.values() for value in values)
        for value in requested_values:
            if value not in valid_values:
                hint = format_suggestion(value, valid_values) if valid_values else ""
                raise InputError(f"No result has {key}={value}. {hint}".strip())
        kept_ids = {
            record_id
            for record_id, values in values_by_id.items()
            if not values or set(values) & set(requested_values)
        }
        record_set = record_set.select(kept_ids)
    if not record_set.records:
        raise InputError("There is no result to plot.")
    return Catalog(record_set, full, parent=directory_catalog)


def _list_filter_values(catalog: Catalog, record: Record, key: str) -> list[str]:
    """Return the values of the filter `key` that select `record`, or [] if it does not apply."""
    labeler = catalog.labeler
    if key == "model":
        return [record.model.name, labeler.format_model(record)]
    if key == "dataset":
        if (dataset := get_dataset(record)) is None:
            return []
        return [
            dataset.name,
            labeler.format_dataset(dataset),
            labeler.format_dataset_family(dataset),
        ]
    if isinstance(record, TrainRecord) or record.kind == "count":
        return []  # the other filters select how a model is executed, not how it was trained
    if key == "machine":
        return [labeler.format_machine(record)]
    return [str(getattr(record, key))] if hasattr(record, key) else []
