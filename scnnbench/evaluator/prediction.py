"""The job that classifies image files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scnnbench.backends.case import Case
from scnnbench.backends.scoring.logits import (
    choose_batch_size,
    find_logits_output,
    start_classifier,
)
from scnnbench.backends.scoring.weights import list_untrained_notes, require_trained_weights
from scnnbench.data.dataset import LoadProgressCallback, ignore_progress
from scnnbench.data.decoding.files import decode_image_files, list_image_files
from scnnbench.errors import InputError
from scnnbench.evaluator.config import EvaluationConfig, parse_count
from scnnbench.evaluator.workspace import open_workspace
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store
from scnnbench.system.files import StrPath

_BATCHES_PER_CHUNK = 16  # bounds the memory of the decoded images
_SUM_TOLERANCE = 0.01
_INT8_PROBABILITY_STEP = 1 / 255


@dataclass(frozen=True)
class Predictions:
    rows: list[dict[str, Any]]  # the objects that `predict --format json` prints
    notes: list[str]


def predict_files(
    model: ModelSpec,
    paths: Iterable[StrPath],
    top_count: int,
    store: Store,
    config: EvaluationConfig,
    example: Any = None,
    on_progress: LoadProgressCallback = ignore_progress,
) -> Predictions:
    """Classify each file, and each image in or below each directory, in `paths`."""
    top_count = parse_count(top_count, "top") or 1
    if not (files := list_image_files(paths)):
        raise InputError("Pass one or more image files or directories.")
    preprocessing = config.preprocessing.resolve(model, store.directory)
    # Without its id, a run does not load its dataset.
    case = _plan_case(replace(model, run_id=None), config, example)
    batch_size = config.batch or choose_batch_size((len(files), *preprocessing.image_shape))
    chunk_size = _BATCHES_PER_CHUNK * batch_size
    rows: list[dict[str, Any]] = []
    with open_workspace([case], config, store, on_progress) as workspace:
        images = decode_image_files(files[:chunk_size], preprocessing)
        if reason := workspace.get_unavailable_reason(case):
            raise InputError(reason)
        require_trained_weights(workspace.artifacts, case)
        worker_config = workspace.build_worker_config(case, batch_size)
        pool = workspace.artifacts.pool
        output = find_logits_output(worker_config.reference.load(), preprocessing.classes)
        labels = preprocessing.classes or list(map(str, range(output.class_count)))
        with start_classifier(pool, worker_config, output, batch_size) as classifier:
            for offset in range(0, len(files), chunk_size):
                if offset:
                    images = decode_image_files(files[offset : offset + chunk_size], preprocessing)
                logits = np.concatenate(list(classifier.iterate_logits(images, preprocessing)))
                for probabilities in to_probabilities(logits, worker_config.precision):
                    top = _list_top_classes(probabilities, labels, top_count)
                    rows.append({"path": str(files[len(rows)]), **top[0], "top": top})
                on_progress("Classifying", len(rows), len(files))
    notes = list_untrained_notes(model)
    if preprocessing.classes is None:
        notes.append("The labels are output indices. For names, pass --classes FILE.")
    return Predictions(rows, notes)


def _plan_case(model: ModelSpec, config: EvaluationConfig, example: Any) -> Case:
    if len(config.backend) > 1:
        raise InputError(f"predict takes one backend, not {', '.join(config.backend)}.")
    return config.plan_cases([model], example).cases[0]


def to_probabilities(scores: np.ndarray, precision: str) -> np.ndarray:
    """Apply a softmax to each row, unless the model's own last layer did."""
    scores, tolerance = scores.astype(np.float64), _SUM_TOLERANCE
    if precision == "int8":  # each probability is rounded to a quantization level
        tolerance += scores.shape[1] * _INT8_PROBABILITY_STEP / 2
    is_in_range = scores.min() >= 0 and scores.max() <= 1 + _SUM_TOLERANCE
    if is_in_range and np.allclose(scores.sum(1), 1, rtol=0, atol=tolerance):
        return np.minimum(scores, 1)
    exponentials = np.exp(scores - scores.max(1, keepdims=True))
    return np.divide(exponentials, exponentials.sum(1, keepdims=True))


def _list_top_classes(
    probabilities: np.ndarray, labels: Sequence[str], count: int
) -> list[dict[str, Any]]:
    return [
        {"label": labels[index], "index": index, "probability": float(probabilities[index])}
        for index in np.argsort(-probabilities, kind="stable")[:count].tolist()
    ]
