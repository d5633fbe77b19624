"""The figures that `scnnbench.plots` returns, which are also the report's."""

from itertools import combinations

import pytest
from matplotlib.colors import to_hex

import scnnbench
from scnnbench import InputError, plots


def list_error_bars(axes):
    """Return the color, the x values and the y values of each `errorbar` call."""
    lines = [container.lines[0] for container in axes.containers]
    return [(to_hex(line.get_color()), *map(list, line.get_data())) for line in lines]


def test_tradeoff_has_separate_labels_and_error_bars_on_both_axes(records):
    names = [f"model {index}" for index in range(8)]
    for index, name in enumerate(names):  # all but the first nearly coincide
        records.add_evaluation(name, 0.9 if index else 0.5)
        records.add_profile(name, 2 + index / 100 if index else 0.5, relative_error=0.1)
    figure = plots.plot_tradeoff(records.results_directory, cost="latency")
    (axes,) = figure.axes
    assert sorted(text.get_text() for text in axes.texts) == names
    boxes = [text.get_window_extent() for text in axes.texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    points = axes.transData.transform([text.xy for text in axes.texts])
    assert not any(box.count_contains(points) for box in boxes)
    x_bar, y_bar = (bars.get_segments()[0] for bars in axes.containers[0].lines[2])
    assert list(x_bar[:, 0]) == pytest.approx([0.45, 0.55])
    assert list(y_bar[:, 1]) == pytest.approx([49.02, 50.98], abs=0.01)
    assert "batch 1, 2 threads, machine A" in figure.get_suptitle()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_model_keeps_its_color_in_other_plots_and_subsets(records):
    records.add_run("first", accuracy=0.8)
    run = records.add_run("second", accuracy=0.9)
    frame = scnnbench.load_results(records.results_directory)
    colors = {ys[0]: color for color, _, ys in list_error_bars(plots.plot_tradeoff(frame).axes[0])}
    assert colors[80] != colors[90]
    (curve,) = plots.plot_training(frame[frame["model"] == "second"]).axes[0].lines
    assert to_hex(curve.get_color()) == colors[90]
    assert list_error_bars(plots.plot_counts([run]).axes[0])[0][0] == colors[90]


def test_sweep_has_a_line_for_each_value_of_the_other_arguments(records):
    for depth in (1, 2):
        for width in (16, 4):
            model = {"digest": f"{depth} {width}", "args": {"width": width, "depth": depth}}
            accuracy, counts = 0.5 + depth * width / 100, {"params": depth * width}
            records.add_run(model=model, accuracy=accuracy, counts=counts)
    records.add_run("baseline", accuracy=0.75)
    figure = plots.plot_sweep(records.results_directory, axis="width")
    axes_by_label = {axes.get_ylabel(): axes for axes in figure.axes}
    assert [bars[1:] for bars in list_error_bars(axes_by_label["parameters"])] == [
        ([4, 16], [4, 16]),
        ([4, 16], [8, 32]),
    ]
    accuracy_axes = axes_by_label["test accuracy (%)"]
    assert list_error_bars(accuracy_axes)[1][2] == pytest.approx([58, 82])
    assert list(accuracy_axes.lines[-1].get_ydata()) == [75, 75]
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["net, depth=1", "net, depth=2", "baseline"]


def test_filters_select_the_conditions(records):
    records.add_profile(median_ms=1.0)
    records.add_profile(median_ms=7.0, machine="two")
    figure = plots.plot_latency(records.results_directory, machine="B")
    assert list_error_bars(figure.axes[0])[0][1] == [7.0]
    assert "machine B, CPU two" in figure.get_suptitle()


def test_record_without_a_file_is_plotted(records):
    evaluation = records.add_evaluation(accuracy=0.85, id="evaluate-unstored")
    (records.results_directory / "evaluate-unstored.json").unlink()
    axes = plots.plot_confusion(evaluation).axes[0]
    assert axes.get_xticklabels()[-1].get_text() == "(other)"
    assert axes.images[0].get_array()[:3, -1].tolist() == [100, 50, 0]


def test_invalid_input_is_rejected(records):
    records.add_count()
    frame = scnnbench.load_results(records.results_directory)
    for results, options, message in [
        (frame, {}, "needs a timing"),
        (frame, {"model": "nte"}, "No result has model=nte"),
        (frame, {"modle": "net"}, "Did you mean 'model'"),
        (frame.drop(columns="id"), {}, "'id' column"),
        (frame.assign(id="absent"), {}, "The record absent is not in"),
        (frame[:0], {}, "no result to plot"),
    ]:
        with pytest.raises(InputError, match=message):
            plots.plot_latency(results, **options)
