"""Worker-side inspection and rewriting of an ONNX file's precision, node names and metadata."""

from collections import Counter
from pathlib import Path

import onnx

from scnnbench.backends.onnxruntime.precision import get_stored_precision
from scnnbench.errors import InputError
from scnnbench.models.onnx.file import list_external_files, read_structure

_ACCURACY_KEYS = ("test_accuracy", "test_dataset", "test_image_count", "fp32_accuracy")


def describe_file(path: Path) -> tuple[str, bool, bool]:
    """Return the stored precision, whether the batch is dynamic, and if all nodes have names."""
    graph = read_structure(path).graph
    has_node_names = all(node.name for node in graph.node)
    return get_stored_precision(graph), has_dynamic_batch(graph), has_node_names


def has_dynamic_batch(graph: onnx.GraphProto) -> bool:
    shapes = (value.type.tensor_type.shape for value in list_runtime_inputs(graph))
    return any(dim.dim_value <= 0 for shape in shapes for dim in shape.dim[:1])


def list_runtime_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the graph inputs without the initializers, which old files list as inputs too."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initializer_names]


def convert_to_fp16(source_path: Path, target_path: Path) -> None:
    """Convert the inputs and outputs too, as the torch backends do."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source_path)), target_path)


def write_with_node_names(source_path: Path, target_path: Path) -> None:
    """Name each unnamed node after its operator. ONNX Runtime's trace refers to nodes by name."""
    model = onnx.load(source_path)
    used_names = {node.name for node in model.graph.node}
    operator_counts: Counter[str] = Counter()
    for node in model.graph.node:
        while not node.name:
            operator_counts[node.op_type] += 1
            ordinal = operator_counts[node.op_type]
            name = node.op_type if ordinal == 1 else f"{node.op_type}#{ordinal}"
            node.name = "" if name in used_names else name
    onnx.save(
        model,
        target_path,
        save_as_external_data=bool(list_external_files(source_path)),
        location=f"{target_path.name}.data",
    )


def write_with_metadata(
    source_path: Path, target_path: Path, metadata: dict[str, str]
) -> dict[str, list[str]]:
    """Write a single file with embedded weights. Return its `inputs` and `outputs` as text."""
    model = onnx.load(source_path)
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) >= 2**31:
        raise InputError("The weights are over 2 GiB, the limit of a single ONNX file.")
    source_metadata = {entry.key: entry.value for entry in model.metadata_props}
    if "scnnbench_version" in source_metadata:  # its accuracy does not describe the new file
        for key in _ACCURACY_KEYS:
            source_metadata.pop(key, None)
    onnx.helper.set_model_props(model, source_metadata | metadata)
    onnx.save(model, target_path, "protobuf")
    return {
        "inputs": list(map(_format_value_info, list_runtime_inputs(model.graph))),
        "outputs": list(map(_format_value_info, model.graph.output)),
    }


def _format_value_info(value: onnx.ValueInfoProto) -> str:
    tensor_type = value.type.tensor_type
    if not tensor_type.elem_type:
        return str(value.name)
    shape = "x".join(str(dim.dim_param or dim.dim_value or "?") for dim in tensor_type.shape.dim)
    return f"{value.name}={shape}:{onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)}"
