"""ONNX files, whose workers start without torch, compared with torchvision's preprocessing."""

import shutil

import numpy as np
import pytest
from scipy.special import softmax

import scnnbench
from scnnbench.results.store import Store


def test_command_equals_torchvision_for_a_subset_of_the_classes(
    cli, linear_model, photos, expected
):
    _, true_outputs, logits = expected
    linear_model.save_onnx(cli.directory / "linear.onnx", batch=4)  # 51 images need padding
    (cli.directory / "classes.txt").write_text("\n".join(linear_model.classes))
    options = "--mean 0.4,0.5,0.6 --std 0.2,0.25,0.3 --resize 10 --classes classes.txt"
    arguments = ["evaluate", "linear.onnx", "--dataset", photos, *options.split()]
    process = cli(*arguments, "--precision", "fp32,int8", "--threads", 1)

    (fp32, int8), errors = Store(cli.directory / "results").read_all()
    predictions = logits.argmax(1)
    assert 0.4 < fp32.accuracy < 1 and not errors and fp32.get_invalid_reason() is None
    assert fp32.mistakes == np.flatnonzero(predictions != true_outputs).tolist()
    is_top5 = (np.argsort(-logits)[:, :5] == true_outputs[:, None]).any(1)
    assert fp32.top5_accuracy == is_top5.mean()
    confusion = [
        [int(((true_outputs == row) & (predictions == column)).sum()) for column in (4, 0, 2)]
        for row in (4, 0, 2)
    ]
    assert fp32.confusion == [[*row, 17 - sum(row)] for row in confusion]
    assert any(row[-1] for row in fp32.confusion)
    assert fp32.to_summary()["class_accuracy"]["bee"] == confusion[1][1] / 17
    assert fp32.accuracy_low < fp32.accuracy < fp32.accuracy_high
    assert fp32.file_bytes == (cli.directory / "linear.onnx").stat().st_size > int8.file_bytes
    assert (int8.precision, int8.calibration) == ("int8", "51 test images of photos")
    assert int8.accuracy == pytest.approx(fp32.accuracy, abs=0.1) and int8.key != fp32.key
    assert "1: bee" in process.stdout and "other" in process.stdout
    assert "calibrated on 51 test images" in process.stderr


def test_exported_file_needs_no_options(cli, linear_model, photos, expected):
    paths, true_outputs, logits = expected
    source, output = linear_model.save_onnx(cli.directory / "a.onnx"), cli.directory / "b.onnx"
    options = {**linear_model.preprocessing, "classes": iter(linear_model.classes)}
    summary = scnnbench.export(source, output, dataset=photos, results=cli.directory, **options)
    accuracy = (logits.argmax(1) == true_outputs).mean()
    assert summary["test_accuracy"] == accuracy and summary["preprocessing"]["resize"] == 10

    frame = scnnbench.evaluate(output, photos, threads=1, results=cli.directory)
    assert frame["accuracy"].tolist() == [accuracy]
    frame = scnnbench.profile(
        output, dataset=photos, threads=1, budget_s=0.01, results=cli.directory
    )
    assert frame["test_accuracy"].tolist() == [accuracy]

    rows = cli.run_json("predict", output, paths[-1], photos, "--top", 2, "--batch", 2)
    assert [row["path"] for row in rows] == list(map(str, [paths[-1], *paths]))
    assert [row["label"] for row in rows[1:]] == [linear_model.classes[i] for i in logits.argmax(1)]
    probabilities = [[entry["probability"] for entry in row["top"]] for row in rows[1:]]
    assert probabilities == pytest.approx(-np.sort(-softmax(logits, 1))[:, :2], abs=1e-5)

    # Images of other classes still calibrate int8, but are not scored.
    (other := shutil.copytree(photos, cli.directory / "other")).joinpath("ant").rename(
        other / "yak"
    )
    with pytest.warns(UserWarning, match=r"accuracy is not measured.*yak"):
        summary = scnnbench.export(output, source, precision="int8", dataset=other)
    assert summary["calibration"] == "51 test images of other" and "test_accuracy" not in summary
    with pytest.raises(scnnbench.InputError, match=r"yak.*--classes FILE"):
        scnnbench.evaluate(source, other, results=cli.directory)


def test_dataset_without_preprocessing_gives_only_the_shape(tmp_path, linear_model):
    source = linear_model.save_onnx(tmp_path / "a.onnx")
    images = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
    np.savez(dataset := tmp_path / "noise.npz", x=images, y=np.arange(20) % 2)
    with pytest.warns(UserWarning) as caught:
        summary = scnnbench.export(source, tmp_path / "b.onnx", precision="int8", dataset=dataset)
    assert summary["calibration"] == "random inputs" and "preprocessing" not in summary
    assert any("images are not used" in str(warning.message) for warning in caught)


def test_accuracy_at_chance_is_reported(tmp_path, linear_model, photos):
    constant_model = type(linear_model)()
    constant_model.weight[:] = 0
    source = constant_model.save_onnx(tmp_path / "constant.onnx")
    options = {**linear_model.preprocessing, "classes": linear_model.classes}
    with pytest.warns(UserWarning, match="same class for every image"):
        scnnbench.evaluate(source, photos, results=tmp_path, **options)


def test_nan_output_is_not_scored(tmp_path, linear_model, photos):
    broken_model = type(linear_model)()
    broken_model.weight[0, 3] = np.nan
    source = broken_model.save_onnx(tmp_path / "nan.onnx")
    options = {**linear_model.preprocessing, "classes": linear_model.classes}
    with pytest.raises(scnnbench.JobError, match="NaN"):
        scnnbench.evaluate(source, photos, results=tmp_path, **options)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("lenet5", {"mean": 0, "std": 1}, "randomly initialized"),
        ("linear.onnx", {}, "--mean and --std"),
        ("linear.onnx", {"mean": 0, "std": 1, "dataset": None}, "--dataset"),
        ("linear.onnx", {"mean": 0, "std": 1, "backend": "torch"}, "requires the onnx backend"),
        ("linear.onnx", {"mean": 0, "std": 1, "batch": 0}, "batch takes"),
        ("torch.nn:Identity", {"mean": 0, "std": 1}, "do not give the input size"),
        ("torch.nn:Identity", {"mean": 0, "std": 1, "crop": 8, "inputs": (1, 3, 9, 9)}, "differs"),
    ],
)
def test_invalid_call_is_rejected(
    tmp_path, monkeypatch, linear_model, photos, model, options, message
):
    monkeypatch.chdir(tmp_path)
    linear_model.save_onnx(tmp_path / "linear.onnx")
    with pytest.raises(scnnbench.InputError, match=message):
        scnnbench.evaluate(model, **{"dataset": photos, **options})
