"""A suite's `evaluate` jobs."""

import numpy as np
import onnx
from onnx import numpy_helper

import scnnbench

MODEL_TEXT = """
<ir_version: 9, opset_import: ["": 18]>
brightness (float[N, 1, 8, 8] images) => (float[N, 2] logits) {
    pixels = Flatten(images)
    logits = MatMul(pixels, weights)
}
"""


def test_every_seed_is_evaluated_and_only_the_first_is_timed(write_config):
    write_config("""
        [suites.s]
        models = "tiny"
        datasets = "shades.npz"
        jobs = ["train", "evaluate", "profile"]
        seeds = [3, 4]
        backends = "onnx"
        precisions = ["fp32", "int8"]
        """)
    rows = scnnbench.run(dry_run=True)[2:][["kind", "seed", "precision"]].to_numpy().tolist()
    assert rows == [
        [kind, seed, precision]
        for kind, seed in (("evaluate", 3), ("evaluate", 4), ("profile", 3))
        for precision in ("fp32", "int8")
    ]


def test_file_is_scored_with_its_preprocessing_once(write_config):
    model = onnx.parser.parse_model(MODEL_TEXT)
    weights = np.tile(np.float32([-1, 1]), (64, 1))  # predicts 1 if the input's sum is positive
    model.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "brightness.onnx")
    suite_text = """
        [suites.s]
        models = {{ source = "brightness.onnx", mean = {mean}, std = 1 }}
        datasets = "shades.npz"
        jobs = "evaluate"
        """
    write_config(suite_text.format(mean=0.5))
    (row,) = scnnbench.run(out=None).to_dict("records")
    assert (row["status"], row["accuracy"], row["image_count"]) == ("done", 1, 16)
    assert list(scnnbench.run(dry_run=True)["status"]) == ["skipped"]
    write_config(suite_text.format(mean=0))
    assert list(scnnbench.run(dry_run=True)["status"]) == ["to do"]
