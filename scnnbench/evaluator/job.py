"""The evaluation job, from planned cases to stored records."""

from collections.abc import Sequence
from functools import partial

from scnnbench.backends.case import Case
from scnnbench.backends.failures import CaseFailure
from scnnbench.backends.scoring.logits import choose_batch_size
from scnnbench.backends.scoring.scores import compute_scores, get_scoring_task
from scnnbench.data.dataset import LoadProgressCallback, ignore_progress
from scnnbench.errors import InputError, JobError
from scnnbench.evaluator.config import EvaluationConfig
from scnnbench.evaluator.record_builder import build_record
from scnnbench.evaluator.workspace import Workspace, open_workspace
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.store import Store

CaseResult = EvaluationRecord | CaseFailure


def evaluate_cases(
    cases: Sequence[Case],
    store: Store,
    config: EvaluationConfig,
    on_progress: LoadProgressCallback = ignore_progress,
) -> list[CaseResult]:
    """Return a result for each case, in order. Each record is stored as soon as its case ends."""
    for case in cases:
        if case.dataset is None and case.model.run_id is None:
            raise InputError(f"Pass the images to score {case.model.name} on as --dataset.")
    store.check_writable()
    results: list[CaseResult] = []
    with open_workspace(cases, config, store, on_progress) as workspace:
        for case in cases:
            try:
                results.append(_evaluate_case(case, workspace, store, on_progress))
            except (InputError, JobError) as error:
                results.append(CaseFailure.from_error(case, error))
    return results


def _evaluate_case(
    case: Case, workspace: Workspace, store: Store, on_progress: LoadProgressCallback
) -> CaseResult:
    if reason := workspace.get_unavailable_reason(case):
        return CaseFailure(case, reason, "left_out")
    artifacts, label = workspace.artifacts, f"{case.model.name} ({case.backend}, {case.precision})"
    task = get_scoring_task(artifacts, case)
    images = task.data.images.test.images
    on_progress(label, 0, len(images))
    batch_size = workspace.config.batch or choose_batch_size(images.shape)
    config = workspace.build_worker_config(case, batch_size)
    scores = compute_scores(artifacts.pool, config, task, batch_size, partial(on_progress, label))
    record = build_record(case, config, task, scores, workspace, store)
    store.add(record)
    return record
