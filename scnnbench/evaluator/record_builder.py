"""Builds a case's `EvaluationRecord` from its scores."""

import numpy as np

from scnnbench.analyzer.job import truncate_layers
from scnnbench.backends.case import Case
from scnnbench.backends.scoring.scores import TOP_K, Scores, ScoringTask, list_chance_notes
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.errors import InputError, JobError
from scnnbench.evaluator.workspace import Workspace
from scnnbench.models.onnx.file import list_external_files
from scnnbench.results.counts import CountsInfo
from scnnbench.results.evaluation import EvaluationRecord, compute_wilson_interval
from scnnbench.results.store import Store, build_record_header
from scnnbench.system.digest import compute_digest


def build_record(
    case: Case,
    config: WorkerConfig,
    task: ScoringTask,
    scores: Scores,
    workspace: Workspace,
    store: Store,
) -> EvaluationRecord:
    data, precision = task.data, scores.runtime_info.precision
    image_count, output_count = len(scores.true_ranks), task.output.class_count
    accuracy_low, accuracy_high = compute_wilson_interval(scores.accuracy, image_count)
    quantization = config.onnx_file.quantization if config.onnx_file else None
    notes = [*task.notes, *scores.runtime_info.notes]
    notes += list_chance_notes(task, scores)
    if precision != case.precision and workspace.config.precision:
        notes.append(f"The model is stored in {precision}, and was not converted.")
    if reason := config.reference.load().unusable_reason:
        notes.append(f"The output is not checked: {reason}.")
    if quantization:
        notes.append(f"int8 was calibrated on {quantization.calibration}.")
    try:
        counts = CountsInfo(**truncate_layers(workspace.artifacts.get_counts(case)).to_json())
    except (InputError, JobError) as error:  # the accuracy is valid without them
        counts = None
        notes.append(f"Cannot compute the counts: {error}")
    model = case.model.to_info(store.directory)
    key = compute_digest(
        ["evaluate", model.name, model.digest, model.weights_digest, model.run_id, model.classes],
        [data.info.digest, data.preprocessing.model_dump(), case.backend, case.device, precision],
    )
    return EvaluationRecord(
        **build_record_header("evaluate", key, model),
        counts=counts,
        dataset=data.info,
        preprocessing=data.preprocessing,
        backend=case.backend,
        device=case.device,
        precision=precision,
        image_count=image_count,
        accuracy=scores.accuracy,
        accuracy_low=accuracy_low,
        accuracy_high=accuracy_high,
        top5_accuracy=float((scores.true_ranks < TOP_K).mean()) if output_count > TOP_K else None,
        confusion=_compute_confusion(task, scores),
        mistakes=np.flatnonzero(~scores.is_correct).tolist(),
        file_bytes=_get_file_bytes(case, config),
        output_count=output_count,
        calibration=quantization.calibration if quantization else None,
        notes=notes,
    )


def _compute_confusion(task: ScoringTask, scores: Scores) -> list[list[int]]:
    class_count = len(task.data.info.classes)
    columns_by_output = np.full(task.output.class_count, class_count)
    for class_index, output_index in enumerate(task.match.output_indices):
        if output_index is not None:
            columns_by_output[output_index] = class_index
    matrix = np.zeros((class_count, class_count + 1), np.int64)
    labels = task.data.images.test.labels
    np.add.at(matrix, (labels, columns_by_output[scores.predicted_outputs]), 1)
    rows: list[list[int]] = matrix.tolist()
    return rows


def _get_file_bytes(case: Case, config: WorkerConfig) -> int | None:
    """Return the size of the ONNX file with its external data, if the backend runs one."""
    if (file := config.onnx_file) is None:
        return None
    # An unconverted file may run as a copy with added node names.
    is_users_file = not case.model.runs_in_torch and file.path == file.source_path
    path = (case.model.path if is_users_file else None) or file.path
    return sum(part.stat().st_size for part in (path, *list_external_files(path)))
