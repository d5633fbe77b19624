import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import scnnbench
from scnnbench.data.loading import load_dataset
from scnnbench.exporter.job import check_accuracy_drop


def run_onnx_file(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {"input": images})[0]


def test_metadata_is_sufficient_to_use_an_int8_export(cli, shared_directory, short_timing_options):
    mnist = load_dataset("mnist", shared_directory / "data" / "mnist")
    images, labels = mnist.test.images[:333], mnist.test.labels[:333]
    train_arrays = {"x_train": mnist.train.images[:2000, 0], "y_train": mnist.train.labels[:2000]}
    np.savez(cli.directory / "digits.npz", **train_arrays, x_test=images[:, 0], y_test=labels)
    options = {
        "epochs": 3,
        "batch_size": 32,
        "learning_rate": 0.02,
        "engine": "stock",
        "threads": 1,
        "results": cli.directory / "results",
    }
    training_run = scnnbench.train("lenet5", cli.directory / "digits.npz", recipe="fast", **options)
    assert training_run.test_accuracy > 0.7

    stdout = cli("export", training_run.id, "-o", "out/digits.onnx", "--precision", "int8").stdout
    assert (
        "(pixel / 255 - mean) / std" in stdout and "9: 9" in stdout and "training images" in stdout
    )
    file = onnx.load(cli.directory / "out" / "digits.onnx")
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(metadata["classes"]) == list("0123456789")
    assert "QuantizeLinear" in {node.op_type for node in file.graph.node}
    (mean,), (std,) = json.loads(metadata["input_mean"]), json.loads(metadata["input_std"])
    logits = run_onnx_file(
        cli.directory / "out" / "digits.onnx", ((images / 255 - mean) / std).astype("f")
    )
    accuracy = (logits.argmax(1) == labels).mean()
    assert accuracy == pytest.approx(float(metadata["test_accuracy"]), abs=0.004)
    assert accuracy == pytest.approx(training_run.test_accuracy, abs=0.03)

    rows = cli.run_json(
        "profile", training_run.id, "--precision", "fp32,int8", *short_timing_options
    )
    expected = [training_run.test_accuracy, float(metadata["test_accuracy"])]
    assert [row["test_accuracy"] for row in rows] == pytest.approx(expected, abs=0.004)

    # Another dataset: a different image size, and a subset of the classes at other indices.
    is_selected = labels >= 7
    other_images = np.repeat(np.repeat(images[is_selected, 0], 2, 1), 2, 2)
    for split in ("train", "test"):
        for index, (image, label) in enumerate(zip(other_images, labels[is_selected], strict=True)):
            if (index % 3 == 0) == (split == "train"):
                directory = cli.directory / "other" / split / str(label)
                directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(directory / f"{index}.png")
    other_dataset = load_dataset(cli.directory / "other", image_shape=(1, 28, 28))
    (summary,) = cli.run_json("export", training_run.id, "-o", "other.onnx", "--dataset", "other")
    logits = run_onnx_file(
        cli.directory / "other.onnx", ((other_dataset.test.images / 255 - mean) / std).astype("f")
    )
    expected = (logits.argmax(1) == other_dataset.test.labels + 7).mean()
    assert (summary["test_dataset"], summary["test_image_count"]) == ("other", len(logits))
    assert summary["test_accuracy"] == pytest.approx(expected) and expected > 0.5
    (row,) = cli.run_json("profile", training_run.id, "--dataset", "other", *short_timing_options)
    assert row["test_accuracy"] == pytest.approx(expected)
    for split in ("train", "test"):
        (cli.directory / "other" / split / "7").rename(cli.directory / "other" / split / "cat")
    assert "cat" in cli.get_error_message(
        "export", training_run.id, "-o", "other.onnx", "--dataset", "other"
    )

    cli("export", "out/digits.onnx", "-o", "reexported.onnx")
    keys = {entry.key for entry in onnx.load(cli.directory / "reexported.onnx").metadata_props}
    assert "classes" in keys and "test_accuracy" not in keys

    (cli.directory / "digits.npz").unlink()
    arguments = "export", training_run.id, "-o", "no-data.onnx", "--precision", "int8"
    assert "training images" in cli.get_error_message(*arguments)


def test_module_is_exported_with_a_dynamic_batch_and_no_local_paths(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    images = torch.randn(7, 3, 8, 8) * 20
    options = {"precision": "int8", "calibration": images, "results": tmp_path}
    summary = scnnbench.export(model, tmp_path / "m.onnx", images[:1], **options)
    assert summary["inputs"] == ["input=batchx3x8x8:float32"] and summary["open_batch"]
    expected = model.eval()(images).detach().numpy()
    error = np.linalg.norm(run_onnx_file(tmp_path / "m.onnx", images.numpy()) - expected)
    assert error < 0.05 * np.linalg.norm(expected)
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_int8_is_checked_on_the_calibration_inputs(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ConvTranspose2d(8, 6, 2, 2, groups=2), nn.Conv2d(6, 4, 3)).eval()
    pixels = torch.rand(40, 8, 6, 6) / 4  # N(0, 1) noise would saturate this range
    options = {"precision": "int8", "calibration": pixels, "results": tmp_path}
    summary = scnnbench.export(model, tmp_path / "m.onnx", (1, 8, 6, 6), **options)
    expected = model(pixels).detach().numpy()
    difference = run_onnx_file(tmp_path / "m.onnx", pixels.numpy()) - expected
    error = np.linalg.norm(difference) / np.linalg.norm(expected)
    assert error < 0.05 and summary["output_error"] == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "is_accepted"),
    [(500, 40, 27, True), (10_000, 250, 0, True), (20, 1, 0, True), (500, 40, 5, False)],
)
def test_int8_accuracy_criterion(image_count, lost_count, gained_count, is_accepted):
    indices = np.arange(image_count)
    in_fp32, in_int8 = indices >= gained_count, indices < image_count - lost_count
    if is_accepted:
        check_accuracy_drop(in_fp32, in_int8)
    else:
        with pytest.raises(scnnbench.JobError, match=r"from 99\.00% to 92\.00%"):
            check_accuracy_drop(in_fp32, in_int8)


def test_failed_export_preserves_the_existing_file(cli, models_file):
    (cli.directory / "m.onnx").write_text("old")
    process = cli(
        "export", "nets.py:ExportMismatch", "--input", "1x3x8x8", "-o", "m.onnx", status=1
    )
    assert "mismatch" in process.stderr and (cli.directory / "m.onnx").read_text() == "old"


def test_invalid_output_path_is_rejected(cli, models_file):
    assert "must end in .onnx" in cli.get_error_message("export", "scnnb", "-o", "nets.py")
    assert "is a directory" in cli.get_error_message("export", "scnnb", "-o", ".")
