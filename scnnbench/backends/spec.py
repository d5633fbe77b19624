"""The description of a backend that the parent process works from.

The parent imports every spec at start-up, so a spec's module must not import its runtime library.
Code that runs in a worker is named by `module:name` strings, which tests/test_entry_points.py
resolves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scnnbench.backends.case import Case

if TYPE_CHECKING:
    from scnnbench.backends.workers.config import OnnxFile, WorkerConfig
    from scnnbench.backends.workers.pool import WorkerPool

# Exports or converts a case's model to the case's precision.
type OnnxFileGetter = Callable[[Case], OnnxFile]


@dataclass(frozen=True)
class Microbenchmark:
    """A worker function that measures one hardware limit for the roofline."""

    library: str
    metric: str  # part of the cache key, with `library` and `args`
    function: str  # module:function
    args: tuple[Any, ...]


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """Everything that the profiler, the exporter and `doctor` know about a backend.

    Attributes:
        name: The value of `--backend`.
        library: The fork server that starts its workers. Backends with equal values share one.
        runner: The `module:Class` of its `Runner`. The fork server imports that module.
        get_unsupported_reason: Return why a case can run on no machine, or None.
        get_launch_benchmark: Return the microbenchmark of one operator's overhead, in ms.
        get_unavailable_reason: Return why a case cannot run on this machine, or None.
        prepare_artifact: Return the ONNX file that the runner reads as `config.onnx_file`. It is
            None for a backend that runs the PyTorch module.
        list_peak_benchmarks: Return microbenchmarks of FLOP/s for a device, a thread count and a
            precision. The roofline's peak is the maximum over all registered backends.
        preload_modules: Further modules that the fork server imports when a job uses the backend.
        supports_layer_timing: Whether the runner implements `sample_layers`.
        fuses_operators: Whether normalizations and activations cause no memory traffic.
        requires_compiler: Whether it compiles kernels with the system's C or C++ compiler.
        requires_static_shapes: Whether a runner accepts only the batch size of its first call.
    """

    name: str
    library: str
    runner: str
    get_unsupported_reason: Callable[[Case], str | None]
    get_launch_benchmark: "Callable[[WorkerConfig], Microbenchmark]"
    get_unavailable_reason: "Callable[[Case, WorkerPool], str | None]" = lambda case, pool: None
    prepare_artifact: "Callable[[Case, OnnxFileGetter], OnnxFile] | None" = None
    list_peak_benchmarks: Callable[[str, int, str], list[Microbenchmark]] = lambda *args: []
    preload_modules: tuple[str, ...] = ()
    supports_layer_timing: bool = False
    fuses_operators: bool = False
    requires_compiler: bool = False
    requires_static_shapes: bool = False

    @property
    def runner_module(self) -> str:
        return self.runner.partition(":")[0]

    @property
    def reads_onnx(self) -> bool:
        return self.prepare_artifact is not None
