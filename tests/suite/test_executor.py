"""The scheduling that all executors inherit."""

from pathlib import Path

from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.cases import Case, TimingConfig
from scnnbench.suite.executors.base import Executor
from scnnbench.suite.jobs.base import JobResult, ProgressEvent
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.suite.jobs.count import CountJob
from scnnbench.suite.jobs.timing import TimingJob


class FakeExecutor(Executor):
    """Has unlimited workers, and finishes all running batches in each poll."""

    def __init__(self):
        super().__init__()
        self.running = []

    def get_progress(self):
        return dict.fromkeys(self.running, ProgressEvent("running"))

    def close(self):
        pass

    def _try_start(self, batch):
        self.running.append(batch)
        return True

    def _poll(self):
        finished, self.running = self.running, []
        return {batch: [JobResult("done")] for batch in finished}


def test_exclusive_batch_runs_alone_in_submission_order():
    model = resolve_model("lenet5")
    count_job, timing_job = CountJob(model), TimingJob(Case(model), TimingConfig())
    jobs = [count_job, count_job, timing_job, count_job]
    batches = [JobBatch([job], Path("/results")) for job in jobs]
    executor = FakeExecutor()
    for batch in batches:
        executor.submit(batch)
    assert [list(executor.wait()) for _ in range(4)] == [batches[:2], batches[2:3], batches[3:], []]


def test_batch_skips_only_stored_jobs(tmp_path):
    jobs = [CountJob(resolve_model(name)) for name in ("lenet5", "scnnb")]
    batch = JobBatch(jobs, tmp_path, {jobs[0].compute_key(): "stored-id"})
    skipped, done = batch.run(lambda event: None)
    assert skipped == JobResult("skipped", "stored-id")
    assert [path.stem for path in tmp_path.iterdir()] == [done.record_id]
