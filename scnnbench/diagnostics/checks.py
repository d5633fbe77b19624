"""The list of checks. Libraries run in worker processes, so a crash fails one check only."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from scnnbench.backends.artifacts import ArtifactCache
from scnnbench.backends.availability import query_gpu
from scnnbench.backends.case import Case
from scnnbench.backends.durations import DEFAULT_TIMEOUT_S
from scnnbench.backends.onnxruntime.spec import ONNX_RUNTIME
from scnnbench.backends.pytorch.spec import EAGER
from scnnbench.backends.registry import list_backends
from scnnbench.backends.workers.config import GpuInfo
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.diagnostics import environment
from scnnbench.diagnostics.backends import BackendChecker
from scnnbench.diagnostics.model import ONE_KERNEL_LAYERS, make_layer_model, make_python_model
from scnnbench.diagnostics.result import CheckResult, Verdict, run_check
from scnnbench.errors import InputError, match_choice
from scnnbench.exporter.onnx_files import OnnxFileCache
from scnnbench.profiler.cases import DEVICES, PRECISIONS
from scnnbench.results.store import Store
from scnnbench.system.machine import get_usable_cpu_count, require_posix
from scnnbench.trainer import job as training_job

Checks = dict[str, Callable[[], Verdict]]

_TRAINING_LIBRARY = "training"
_MAX_THREADS = 2


def run_checks(device: str) -> Iterator[CheckResult]:
    """Yield each check's result as it finishes."""
    device = match_choice(device, DEVICES, "device")
    yield run_check("versions", environment.describe_versions)
    yield run_check("machine", environment.describe_machine)
    yield run_check("onnxruntime package", environment.check_onnxruntime_packages)
    try:
        require_posix("doctor")
    except InputError as error:
        yield CheckResult("backends and engines", "skipped", str(error))
        return
    yield run_check("contention detection", environment.check_contention_detection)
    yield (compiler_result := run_check("compiler", partial(environment.check_compiler, device)))
    preload_modules = _list_preload_modules()
    # The pool closes first, so that an interrupt also ends the executor's checks.
    with ThreadPoolExecutor(1) as executor, WorkerPool(preload_modules, DEFAULT_TIMEOUT_S) as pool:
        for library in preload_modules:
            pool.start_server(library)
        function = "scnnbench.diagnostics.training:check_torch_build"
        yield run_check("torch build", partial(pool.run, _TRAINING_LIBRARY, function, device))
        gpu, is_exclusive = None, False
        if device == "cuda":
            device_result, gpu = _check_cuda_device(pool)
            yield device_result
            check_mode = partial(environment.check_compute_mode, gpu.uuid if gpu else None)
            yield (mode_result := run_check("compute mode", check_mode))
            is_exclusive = mode_result.status == "failed"
        backend_checks = _list_backend_checks(pool, device, gpu, compiler_result.status == "passed")
        engine_checks = _list_engine_checks(pool, device)
        if device == "cuda" and not gpu:
            for name in backend_checks | engine_checks:
                yield CheckResult(name, "skipped", "The cuda device check failed.")
            return
        # Both groups spend most of their time compiling, so they run concurrently.
        engine_results = executor.map(run_check, engine_checks, engine_checks.values())
        if is_exclusive:  # one CUDA context at a time
            executor.shutdown(wait=True)
        yield from map(run_check, backend_checks, backend_checks.values())
        yield from engine_results


def _list_preload_modules() -> dict[str, list[str]]:
    """Each library's fork server is used by one thread. A failed import affects only that one."""
    modules = {_TRAINING_LIBRARY: ["scnnbench.diagnostics.training", "torch._dynamo"]}
    for backend in list_backends():
        modules.setdefault(backend.library, [backend.runner_module])
    modules[EAGER.library].append("torch._dynamo")
    return modules


def _check_cuda_device(pool: WorkerPool) -> tuple[CheckResult, GpuInfo | None]:
    gpu = None

    def describe_gpu() -> Verdict:
        nonlocal gpu
        gpu = query_gpu(pool)
        return "passed", f"{gpu.name}, {gpu.free_bytes / 2**30:.1f} GiB free"

    result = run_check("cuda device", describe_gpu)
    return result, gpu


def _list_backend_checks(
    pool: WorkerPool, device: str, gpu: GpuInfo | None, has_compiler: bool
) -> Checks:
    artifacts = ArtifactCache(pool, Store(pool.scratch_directory), None, _get_thread_count())
    check_case = BackendChecker(pool, OnnxFileCache(artifacts), gpu, has_compiler).check_case
    checks: Checks = {}
    for backend, precision in product(list_backends(), PRECISIONS):
        is_compiled = backend.requires_compiler
        model = make_layer_model(ONE_KERNEL_LAYERS) if is_compiled else make_layer_model()
        case = Case(model, backend.name, device, precision=precision)
        checks[f"backend {backend.name} {precision}"] = partial(check_case, case)
    checks["onnx export"] = lambda: check_case(Case(make_python_model(), ONNX_RUNTIME.name, device))
    return checks


def _list_engine_checks(pool: WorkerPool, device: str) -> Checks:
    function = "scnnbench.diagnostics.training:check_engine"
    return {
        f"engine {engine} {precision}": partial(
            pool.run, _TRAINING_LIBRARY, function, engine, device, precision, _get_thread_count()
        )
        for engine, precision in product(training_job.ENGINES, training_job.PRECISIONS)
        if precision != "auto"
    }


def _get_thread_count() -> int:
    return min(_MAX_THREADS, get_usable_cpu_count())
