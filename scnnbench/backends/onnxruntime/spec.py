"""The spec of the `onnx` backend."""

from typing import TYPE_CHECKING

from scnnbench.backends.case import Case
from scnnbench.backends.pytorch import spec as torch_spec
from scnnbench.backends.spec import BackendSpec, Microbenchmark

if TYPE_CHECKING:
    from scnnbench.backends.workers.config import WorkerConfig
    from scnnbench.backends.workers.pool import WorkerPool

LIBRARY = "onnx"


def _get_unsupported_reason(case: Case) -> str | None:
    is_cuda, precision = case.device == "cuda", case.precision
    if case.mode == "train":
        return "ONNX Runtime cannot train: time training on the torch backend, in fp32 or bf16."
    if precision == "int8" and is_cuda:
        return "ONNX Runtime's CUDA provider would run int8 models in floats: use --device cpu."
    if precision == "bf16":
        return "ONNX Runtime has no bf16 convolutions: run bf16 on the torch backend."
    if precision == "fp16" and not is_cuda:
        return "ONNX Runtime's CPU provider would run fp16 models in fp32: use --device cuda."
    return None


def _get_unavailable_reason(case: Case, pool: "WorkerPool") -> str | None:
    function = "scnnbench.backends.onnxruntime.runner:has_cuda_provider"
    if case.device == "cuda" and not pool.run(LIBRARY, function):
        return "This ONNX Runtime has no CUDA provider: replace it with onnxruntime-gpu."
    return None


def _get_launch_benchmark(config: "WorkerConfig") -> Microbenchmark:
    if config.device != "cpu":  # this backend's microbenchmarks run only on the CPU
        return torch_spec.get_launch_benchmark(config)
    function = "scnnbench.backends.onnxruntime.microbenchmarks:measure_launch_ms"
    return Microbenchmark(LIBRARY, "launch_ms", function, (config.threads,))


def _list_peak_benchmarks(device: str, thread_count: int, precision: str) -> list[Microbenchmark]:
    if device != "cpu" or precision not in ("fp32", "int8"):
        return []
    function = "scnnbench.backends.onnxruntime.microbenchmarks:measure_peak_flops"
    return [Microbenchmark(LIBRARY, "peak_flops", function, (thread_count, precision))]


ONNX_RUNTIME = BackendSpec(
    name="onnx",
    library=LIBRARY,
    runner="scnnbench.backends.onnxruntime.runner:OnnxRunner",
    get_unsupported_reason=_get_unsupported_reason,
    get_unavailable_reason=_get_unavailable_reason,
    get_launch_benchmark=_get_launch_benchmark,
    prepare_artifact=lambda case, get_onnx_file: get_onnx_file(case),
    list_peak_benchmarks=_list_peak_benchmarks,
    supports_layer_timing=True,
    fuses_operators=True,
)
