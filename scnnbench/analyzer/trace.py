"""The output of every reader: the executed operators in order, with their tensors and costs."""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Allocation:
    """A block of memory. Views and in-place results share one instance."""

    __slots__ = ("is_activation", "nbytes")

    def __init__(self, nbytes: int, is_activation: bool = True) -> None:
        self.nbytes = nbytes
        self.is_activation = is_activation  # False for a weight or a constant


class TensorInfo(NamedTuple):
    """A tensor's metadata, without its values."""

    shape: Shape
    itemsize: float = 4  # bytes per element; 0.5 for int4
    requires_grad: bool = False
    allocation: Allocation = Allocation(0, is_activation=False)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.itemsize)


class Cost(NamedTuple):
    """The work of one operator call."""

    kind: str
    macs: int = 0
    backward_macs: int = 0
    other_ops: int = 0
    eq3: str = ""  # a convolution's factors as text, such as "32×3²×64×14²"


class OpRecord(NamedTuple):
    """One operator call, attributed to the layer that made it."""

    layer: str
    name: str
    cost: Cost
    reads: list[TensorInfo]
    writes: list[TensorInfo]


@dataclass(slots=True)
class LayerInfo:
    """A module's or an ONNX node's type, call count, last output shape and parameter count."""

    type: str
    calls: int = 1
    output_shape: Shape | None = None
    params: int = 0


@dataclass
class Trace:
    """One forward pass of a model."""

    layers: dict[str, LayerInfo] = field(default_factory=dict)
    ops: list[OpRecord] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # in the syntax of `--input`
    trainable_params: int = 0
    weight_bytes: int = 0
    run_count: int = 1  # number of sequential executions of `ops`
    separator: str = "."  # separates the components of a layer name
    notes: list[str] = field(default_factory=list)

    def find_backward_ops(self) -> set[int]:
        """Return the indices of the operators that a gradient from the outputs flows through."""
        with_gradient = {tensor.allocation for tensor in self.outputs if tensor.requires_grad}
        indices = set()
        for index in reversed(range(len(self.ops))):
            op = self.ops[index]
            if any(
                tensor.requires_grad and tensor.allocation in with_gradient for tensor in op.writes
            ):
                indices.add(index)
                with_gradient.update(
                    tensor.allocation for tensor in op.reads if tensor.requires_grad
                )
        return indices

    def compute_peak_activation_bytes(self) -> int:
        """Return the peak size of live activations. Each is live from first write to last use."""
        first_use: dict[Allocation, int] = {}
        last_use: dict[Allocation, int] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.reads:
                first_use.setdefault(tensor.allocation, 0)  # a model input is live from index 0
                last_use[tensor.allocation] = index
            for tensor in op.writes:
                first_use.setdefault(tensor.allocation, index)
                last_use[tensor.allocation] = index
        for tensor in self.outputs:
            first_use.setdefault(tensor.allocation, 0)
            last_use[tensor.allocation] = len(self.ops)
        byte_deltas = [0] * (len(self.ops) + 2)
        for allocation, start in first_use.items():
            if allocation.is_activation:
                byte_deltas[start] += allocation.nbytes
                byte_deltas[last_use[allocation] + 1] -= allocation.nbytes
        live_bytes = peak_bytes = 0
        for delta in byte_deltas:
            live_bytes += delta
            peak_bytes = max(peak_bytes, live_bytes)
        return peak_bytes


def count_bytes_moved(op: OpRecord) -> int:
    """Return the bytes that `op` reads and writes, assuming no fusion and no cache."""
    if op.cost.kind == "view":
        return 0
    written_bytes = sum(tensor.nbytes for tensor in op.writes)
    if op.cost.kind == "lookup":  # a lookup reads only the selected rows
        return 2 * written_bytes
    return written_bytes + sum(tensor.nbytes for tensor in op.reads)
