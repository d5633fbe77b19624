"""What is sent to a cluster host and what comes back, without a cluster."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from scnnbench.data.cache import serialize_dataset
from scnnbench.data.loading import load_dataset
from scnnbench.data.preprocessing import load_run_dataset
from scnnbench.models.inputs import parse_input
from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.cases import Case, TimingConfig
from scnnbench.results.store import Store
from scnnbench.suite.executors.bundle import create_bundle, to_host_path, unpack_bundle
from scnnbench.suite.executors.local_worker import JobProcess
from scnnbench.suite.jobs.base import JobResult
from scnnbench.suite.jobs.batch import JobBatch
from scnnbench.suite.jobs.count import CountJob
from scnnbench.suite.jobs.timing import TimingJob

RELEASED_FILES = Path(__file__).parents[1] / "results" / "format-1"
RUN_ID = "train-net-20270102-12a21b50"


def read_contents(bundle):
    datasets = [
        load_dataset(dataset.source, image_shape=dataset.image_shape) for dataset in bundle.datasets
    ]
    return [*(path.read_bytes() for path in bundle.files), *map(serialize_dataset, datasets)]


def test_host_loads_dataset_with_private_path(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    store = Store(shutil.copytree(RELEASED_FILES / "results", tmp_path / "results"))
    (tmp_path / "ada").mkdir()
    dataset_path = store.encode_path(shutil.copy(RELEASED_FILES / "halves.npz", tmp_path / "ada"))
    assert dataset_path.startswith("private:")
    run = store.load_training_run(RUN_ID).model_copy(update={"dataset_path": dataset_path})
    (store.directory / f"{RUN_ID}.json").write_text(run.model_dump_json())
    case = Case(resolve_model(RUN_ID, results=store.directory))

    bundle = create_bundle(JobBatch([TimingJob(case, TimingConfig())], store.directory))
    contents = read_contents(bundle)
    shutil.rmtree(tmp_path / "ada")
    monkeypatch.setenv("SCNNBENCH_CACHE", str(tmp_path / "host-cache"))
    host_directory = unpack_bundle(bundle, contents, tmp_path / "host").results_directory

    host_run = Store(host_directory).load_training_run(RUN_ID)
    assert load_run_dataset(host_run, host_directory).info == run.dataset


@pytest.mark.parametrize("source", ["nets.py:Net", "zoo.nets:Net"])
def test_host_imports_modules_from_callers_python_path(
    tmp_path, monkeypatch, write_model, wait_until, source
):
    write_model()
    library_directory, project_directory = tmp_path / "library", tmp_path / "project"
    (library_directory / "zoo").mkdir(parents=True)
    project_directory.mkdir()
    (library_directory / "zoo/__init__.py").touch()
    (library_directory / "zoo/unused.py").write_text("DEPTH = 1\n")
    shutil.move(tmp_path / "sizes.py", library_directory)
    shutil.copy(tmp_path / "nets.py", library_directory / "zoo")
    shutil.move(tmp_path / "nets.py", project_directory)
    monkeypatch.chdir(project_directory)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(library_directory)
        job = CountJob(resolve_model(source, inputs=[parse_input("1x1x8x8")]))
        expected_key = job.compute_key()
        bundle = create_bundle(JobBatch([job], project_directory / "results"))
    contents, root = read_contents(bundle), tmp_path / "host"
    shutil.rmtree(library_directory)

    batch = unpack_bundle(bundle, contents, root)
    process = JobProcess(
        sys.argv,
        working_directory=to_host_path(root, bundle.working_directory),
        import_directories=[to_host_path(root, path) for path in bundle.import_directories],
    )
    with closing(process):
        process.start(batch)
        [result] = wait_until(process.poll)
    assert result.status == "done", result.cause
    assert [record.key for record in Store(batch.results_directory).read_all()[0]] == [expected_key]


def test_callers_user_name_is_redacted_from_hosts_record(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    from scnnbench.suite.executors.dask import store_response
    from scnnbench.suite.executors.dask_worker import WorkerResponse

    run = Store(RELEASED_FILES / "results").load_training_run(RUN_ID)
    run = run.model_copy(update={"dataset_path": "../lovelace/halves.npz"})
    response = WorkerResponse(
        [JobResult("skipped", RUN_ID)], {RUN_ID: run}, {RUN_ID: b"weights"}, "", is_resumable=False
    )
    monkeypatch.setenv("LOGNAME", "lovelace")
    store = Store(tmp_path / "results")

    assert store_response(response, store) == [JobResult("done", RUN_ID)]
    assert "lovelace" not in (store.directory / f"{RUN_ID}.json").read_text()
    stored_path = store.decode_path(store.load_training_run(RUN_ID).dataset_path)
    assert stored_path == tmp_path / "lovelace" / "halves.npz"
    assert store.get_weights_path(RUN_ID).read_bytes() == b"weights"
