"""The specs of the `torch`, `compile` and `cuda-graph` backends."""

from functools import partial
from typing import TYPE_CHECKING

from scnnbench.backends.case import Case
from scnnbench.backends.spec import BackendSpec, Microbenchmark

if TYPE_CHECKING:
    from scnnbench.backends.workers.config import WorkerConfig

LIBRARY = "torch"


def get_launch_benchmark(config: "WorkerConfig", use_cuda_graph: bool = False) -> Microbenchmark:
    function = "scnnbench.backends.pytorch.microbenchmarks:measure_launch_ms"
    args = (config.device, config.threads, use_cuda_graph)
    return Microbenchmark(LIBRARY, "launch_ms", function, args)


def get_bandwidth_benchmark(config: "WorkerConfig", sizes_bytes: list[int]) -> Microbenchmark:
    function = "scnnbench.backends.pytorch.microbenchmarks:measure_bandwidths"
    args = (config.device, config.threads, sizes_bytes)
    return Microbenchmark(LIBRARY, "bandwidths", function, args)


def _list_peak_benchmarks(device: str, thread_count: int, precision: str) -> list[Microbenchmark]:
    if precision == "int8":
        return []
    function = "scnnbench.backends.pytorch.microbenchmarks:measure_peak_flops"
    return [Microbenchmark(LIBRARY, "peak_flops", function, (device, thread_count, precision))]


def _get_unsupported_reason(case: Case, requires_cuda: bool = False) -> str | None:
    if requires_cuda and case.device != "cuda":
        return f"The {case.backend} backend needs --device cuda."
    if case.precision == "int8":
        return "int8 is static quantization of an ONNX file: use the onnx backend."
    return None


EAGER = BackendSpec(
    name="torch",
    library=LIBRARY,
    runner="scnnbench.backends.pytorch.runner:EagerRunner",
    get_unsupported_reason=_get_unsupported_reason,
    get_launch_benchmark=get_launch_benchmark,
    list_peak_benchmarks=_list_peak_benchmarks,
    supports_layer_timing=True,
)
COMPILE = BackendSpec(
    name="compile",
    library=LIBRARY,
    runner="scnnbench.backends.pytorch.runner:CompileRunner",
    get_unsupported_reason=_get_unsupported_reason,
    get_launch_benchmark=get_launch_benchmark,
    preload_modules=("torch._dynamo", "torch._inductor.compile_fx"),
    fuses_operators=True,
    requires_compiler=True,
    requires_static_shapes=True,
)
CUDA_GRAPH = BackendSpec(
    name="cuda-graph",
    library=LIBRARY,
    runner="scnnbench.backends.pytorch.cuda_graph:CudaGraphRunner",
    get_unsupported_reason=partial(_get_unsupported_reason, requires_cuda=True),
    get_launch_benchmark=partial(get_launch_benchmark, use_cuda_graph=True),
    requires_static_shapes=True,
)
