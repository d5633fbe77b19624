"""Worker-side ONNX Runtime sessions, and the reference of a model that is an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from scnnbench.analyzer.job import count_model
from scnnbench.backends.output_check import get_unusable_reason
from scnnbench.backends.workers.config import (
    ModelPayload,
    Reference,
    get_batch_size,
    read_pickle,
    resize_batch,
    write_pickle,
)
from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec, parse_input

CPU_PROVIDER = "CPUExecutionProvider"
_NUMPY_DTYPE_NAMES = {"float": "float32", "double": "float64"}


def create_session_options(thread_count: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return options


def create_session(path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = create_session_options(thread_count)
    return onnxruntime.InferenceSession(str(path), options, [CPU_PROVIDER])


def run_session(
    session: onnxruntime.InferenceSession, arrays: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the numeric tensor outputs, without sequences, maps and strings."""
    outputs = session.run(None, build_feeds(session, arrays))
    return [array for array in outputs if isinstance(array, np.ndarray) and array.dtype.kind != "O"]


def build_feeds(session: onnxruntime.InferenceSession, arrays: list[np.ndarray]) -> dict[str, Any]:
    return {
        node_arg.name: np.require(array, _get_dtype(node_arg), "C")
        for node_arg, array in zip(session.get_inputs(), arrays, strict=True)
    }


def write_reference(payload: ModelPayload, thread_count: int, path: Path) -> int:
    """Write the `Reference` of the unoptimized graph to `path`, and return the batch size."""
    model = payload.model
    input_specs = [parse_input(text) for text in count_model(model).inputs]
    options = create_session_options(thread_count)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(str(model.path), options, [CPU_PROVIDER])
    except Exception as error:
        message = f"ONNX Runtime cannot load {model.name}: {_format_error(error)}"
        raise InputError(message) from error
    inputs = _create_inputs(session, payload, input_specs)
    try:
        outputs, repeated_outputs = run_session(session, inputs), run_session(session, inputs)
    except Exception as error:
        message = f"ONNX Runtime cannot run {model.name}: {_format_error(error)}"
        raise InputError(message) from error
    is_random = not all(map(np.allclose, outputs, repeated_outputs))
    reason = get_unusable_reason(outputs, is_random)
    names = [node_arg.name for node_arg in session.get_outputs()]
    has_logits = "logits" in names and len(names) == len(outputs)
    logits_index = names.index("logits") if has_logits else None
    write_pickle(Reference(inputs, outputs, "onnx unoptimised", reason, logits_index), path)
    return get_batch_size(inputs)


def _create_inputs(
    session: onnxruntime.InferenceSession, payload: ModelPayload, input_specs: list[InputSpec]
) -> list[np.ndarray]:
    """Return the caller's example arrays or the dataset's images, or else synthetic inputs."""
    node_args = session.get_inputs()
    args, kwargs = read_pickle(payload.example_path) if payload.example_path else ((), {})
    examples = dict(zip((node_arg.name for node_arg in node_args), args, strict=False)) | kwargs
    specs_by_name = {spec.name: spec for spec in input_specs}
    generator = np.random.default_rng(0)
    inputs = []
    for index, node_arg in enumerate(node_args):
        shape = (specs_by_name.get(node_arg.name) or input_specs[index]).shape
        if node_arg.name in examples:
            inputs.append(resize_batch(examples[node_arg.name], payload.model.batch))
        elif _get_dtype(node_arg).kind == "f" and payload.images and len(node_args) == 1:
            inputs.append(payload.images.load_inputs(np.arange(shape[0])))
        elif _get_dtype(node_arg).kind == "f":
            inputs.append(generator.standard_normal(shape, np.float32))
        else:
            inputs.append(np.ones(shape, _get_dtype(node_arg)))  # valid as token ids and as a mask
    return inputs


def _get_dtype(node_arg: Any) -> np.dtype:
    name = node_arg.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(_NUMPY_DTYPE_NAMES.get(name, name))


def _format_error(error: Exception) -> str:
    """Return the message on one line, without ONNX Runtime's status code prefix."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:400]
