"""Runs the notebook in docs/ on generated photos, in a real kernel."""

from pathlib import Path

import nbclient
import nbformat
import numpy as np
from PIL import Image

NOTEBOOK_PATH = Path(__file__).parents[1] / "docs" / "fine-tuning.ipynb"
ASSERTIONS = """
from pathlib import Path

(score,) = scores.itertuples()
assert score.precision == "int8" and score.image_count == run.record.dataset.test_size == 16
assert min(run.test_accuracy, score.accuracy) > 0.9
assert list(predictions.label) == [Path(path).stem for path in predictions.path]
assert len(predictions) == 2
"""


def write_stripes(path, orientation, rng):
    phases = np.indices((80, 100))[["horizontal", "vertical"].index(orientation)]
    stripes = np.sin(phases / rng.uniform(1.5, 3))[..., None] * rng.uniform(50, 100, 3)
    pixels = 128 + stripes + rng.normal(0, 8, stripes.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def test_notebook_fine_tunes_quantizes_and_classifies(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("horizontal", "vertical"):
        write_stripes(tmp_path / "new-photos" / f"{name}.jpg", name, rng)
        for index in range(40):
            write_stripes(tmp_path / "photos" / name / f"{index}.jpg", name, rng)
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTIONS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    assert (tmp_path / "resnet18-int8.onnx").stat().st_size < 13e6  # 45 MB in fp32
