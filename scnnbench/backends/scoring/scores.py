"""A model's accuracy on the test images of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from scnnbench.backends.artifacts import ArtifactCache, compute_model_key
from scnnbench.backends.case import Case
from scnnbench.backends.runner import RuntimeInfo
from scnnbench.backends.scoring.class_matching import CLASSES_HINT, ClassMatch, match_classes
from scnnbench.backends.scoring.logits import (
    LogitsOutput,
    choose_batch_size,
    find_logits_output,
    start_classifier,
)
from scnnbench.backends.scoring.weights import (
    is_bare_architecture,
    list_untrained_notes,
    require_trained_weights,
)
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.errors import InputError
from scnnbench.results.evaluation import compute_wilson_interval

if TYPE_CHECKING:
    from scnnbench.backends.scoring.data import ModelData

TOP_K = 5
_MIN_IMAGES_FOR_CHANCE_NOTE = 10
_MIN_REORDERING_Z_SCORE = 4
_MIN_IMAGES_PER_CLASS = 5
_MIN_DISTINCT_FRACTION = 0.8


@dataclass(frozen=True)
class ScoringTask:
    """A dataset whose classes are matched to the outputs of a trained model."""

    data: "ModelData"
    output: LogitsOutput
    match: ClassMatch
    notes: list[str]


@dataclass(frozen=True)
class Scores:
    """The outcome for each test image."""

    predicted_outputs: np.ndarray
    true_ranks: np.ndarray  # the rank of the true class's logit, from 0
    runtime_info: RuntimeInfo

    @property
    def is_correct(self) -> np.ndarray:
        return np.equal(self.true_ranks, 0)

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())


def get_scoring_task(artifacts: ArtifactCache, case: Case) -> ScoringTask:
    """Return the case's task. Raise InputError if its accuracy cannot be measured."""

    def build_task() -> ScoringTask:
        require_trained_weights(artifacts, case)
        data = artifacts.get_data(case)
        model_classes, classes = data.preprocessing.classes, data.info.classes
        output = find_logits_output(artifacts.get_reference(case).load(), model_classes)
        image_counts = np.bincount(data.images.test.labels, minlength=len(classes))
        unused_classes = [classes[index] for index in np.flatnonzero(image_counts == 0)]
        match = match_classes(classes, model_classes, output.class_count, unused_classes)
        notes = [*data.notes, *filter(None, [match.assumption]), *list_untrained_notes(case.model)]
        return ScoringTask(data, output, match, notes)

    return artifacts.get_or_compute(("scoring task", compute_model_key(case)), build_task)


def find_scoring_task(artifacts: ArtifactCache, case: Case) -> tuple[ScoringTask | None, list[str]]:
    """For commands in which the accuracy is optional, return the task if there is one, and the
    notes to print. Unmatched classes are an error for a run, and with `--classes`."""
    if artifacts.find_data(case) is None:
        reason = artifacts.get_missing_data_reason(case)
        is_shape_only = is_bare_architecture(case.model) and case.precision != "int8"
        return None, [reason] if reason and not is_shape_only else []
    try:
        task = get_scoring_task(artifacts, case)
    except InputError as error:
        if case.model.run_id or (case.preprocessing.classes and case.model.is_pretrained):
            raise
        return None, [f"The accuracy is not measured. {error}"]
    return task, task.notes


def compute_scores(
    pool: WorkerPool,
    config: WorkerConfig,
    task: ScoringTask,
    batch_size: int | None = None,
    on_progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
) -> Scores:
    """Classify every test image. The prediction is the largest of all the model's logits."""
    split = task.data.images.test
    output_indices = np.array([-1 if i is None else i for i in task.match.output_indices])
    true_outputs = output_indices[split.labels]
    predicted_outputs, true_ranks = np.empty((2, len(true_outputs)), np.int64)
    batch_size, offset = batch_size or choose_batch_size(split.images.shape), 0
    with start_classifier(pool, config, task.output, batch_size) as classifier:
        for logits in classifier.iterate_logits(split.images, task.data.preprocessing):
            rows = slice(offset, offset := offset + len(logits))
            predicted_outputs[rows] = logits.argmax(1)
            true_ranks[rows] = rank_outputs(logits, true_outputs[rows])
            on_progress(offset, len(true_outputs))
        runtime_info = classifier.get_runtime_info()
    if task.match.assumption:
        check_assumed_order(true_outputs, predicted_outputs, task.match.assumption)
    return Scores(predicted_outputs, true_ranks, runtime_info)


def list_chance_notes(task: ScoringTask, scores: Scores) -> list[str]:
    """Return a note if the model does no better than one that ignores the images."""
    labels = task.data.images.test.labels
    advice = "Check that the weights are trained, and the preprocessing and the class order."
    if len(labels) < _MIN_IMAGES_FOR_CHANCE_NOTE:
        return []
    if np.ptp(labels) and not np.ptp(scores.predicted_outputs):
        return [f"The model predicts the same class for every image. {advice}"]
    if compute_wilson_interval(scores.accuracy, len(labels))[0] <= 1 / task.output.class_count:
        return [f"The accuracy is not significantly above chance. {advice}"]
    return []


def rank_outputs(logits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the rank of one logit in each row. As in `argmax`, the lower index wins a tie."""
    selected = np.take_along_axis(logits, indices[:, None], 1)
    is_earlier = np.arange(logits.shape[1]) < indices[:, None]
    return np.count_nonzero((logits > selected) | ((logits == selected) & is_earlier), axis=1)


def check_assumed_order(
    true_outputs: np.ndarray, predicted_outputs: np.ndarray, assumption: str
) -> None:
    """Raise InputError if the output that each class's images most often select contradicts the
    assumed order. A model's own errors do not map the classes to distinct outputs."""
    classes = np.unique(true_outputs)
    if len(classes) < 2 or len(true_outputs) < _MIN_IMAGES_PER_CLASS * len(classes):
        return
    modes = np.array([np.bincount(predicted_outputs[true_outputs == i]).argmax() for i in classes])
    is_correct = predicted_outputs == true_outputs
    is_correct_reordered = predicted_outputs == modes[np.searchsorted(classes, true_outputs)]
    accuracy, reordered_accuracy = is_correct.mean(), is_correct_reordered.mean()
    distinct_fraction = len(set(modes.tolist())) / len(classes)
    is_reordered = distinct_fraction == 1 or (
        distinct_fraction >= _MIN_DISTINCT_FRACTION and accuracy < reordered_accuracy / 2
    )
    gain = is_correct_reordered.sum() - is_correct.sum()  # compared as in McNemar's test
    critical_gain = _MIN_REORDERING_Z_SCORE * (is_correct != is_correct_reordered).sum() ** 0.5
    if is_reordered and gain > critical_gain:
        raise InputError(
            f"{assumption} That gives an accuracy of {accuracy:.1%}, but another order gives "
            f"{reordered_accuracy:.1%}. {CLASSES_HINT}"
        )
