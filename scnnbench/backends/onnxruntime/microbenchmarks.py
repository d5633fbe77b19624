"""Worker-side measurement of the CPU's peak FLOP/s and launch overhead in ONNX Runtime."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime
from onnx.numpy_helper import from_array

from scnnbench.backends.microbenchmark import (
    LAUNCH_OPERATOR_COUNT,
    Workload,
    measure_max_flops,
    measure_ms_per_operator,
)
from scnnbench.backends.onnxruntime.model import CPU_PROVIDER, create_session_options

_WEIGHT_SIZE = 512


def measure_peak_flops(thread_count: int, precision: str) -> float:
    """Return the FLOP/s of a matmul with packed weights; for int8, integer operations/s."""
    if precision == "int8":
        graph = "(uint8[n,k] x) => (int32[n,k] y) { y = MatMulInteger(x, w) }"
        input_dtype, weight_dtype = "uint8", "int8"
    else:
        graph = "(float[n,k] x) => (float[n,k] y) { y = MatMul(x, w) }"
        input_dtype = weight_dtype = "float32"
    weight = np.ones((_WEIGHT_SIZE, _WEIGHT_SIZE), weight_dtype)
    run_graph = _compile_graph(graph, weight, thread_count)

    def build_matmul(row_count: int) -> tuple[Workload, float]:
        feeds = {"x": np.ones((row_count, _WEIGHT_SIZE), input_dtype)}
        return partial(run_graph, feeds), 2 * row_count * _WEIGHT_SIZE**2

    return measure_max_flops(build_matmul, [240 * 4**exponent for exponent in range(4)])


def measure_launch_ms(thread_count: int) -> float:
    """Return the time of an operator with negligible computation."""
    names = ["x", *(f"t{index}" for index in range(1, LAUNCH_OPERATOR_COUNT)), "y"]
    templates = ["Conv<pads = [1, 1, 1, 1]>({}, w)", "Relu({})"] * (LAUNCH_OPERATOR_COUNT // 2)
    body = " ".join(
        f"{names[index + 1]} = {template.format(names[index])}"
        for index, template in enumerate(templates)
    )
    graph = f"(float[1,1,4,4] x) => (float[1,1,4,4] y) {{ {body} }}"
    run_graph = _compile_graph(graph, np.ones((1, 1, 3, 3), np.float32), thread_count)
    return measure_ms_per_operator(partial(run_graph, {"x": np.ones((1, 1, 4, 4), np.float32)}))


def _compile_graph(graph: str, weight: np.ndarray, thread_count: int) -> Callable[..., object]:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> benchmark {graph}')
    model.graph.initializer.append(from_array(weight, "w"))
    options = create_session_options(thread_count)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER])
    return partial(session.run, None)
