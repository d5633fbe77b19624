"""The operation counts in a record: the object that `complexity --format json` prints."""

from typing import Annotated, Any, TypedDict

from pydantic import Field, StrictInt

from scnnbench.system.schema import FrozenModel

_Total = Annotated[StrictInt, Field(ge=0)]


# The rows are TypedDicts: pydantic validates and compares them several times faster than models,
# and a report reads up to 200 layers from each of thousands of records.
class LayerCountRow(TypedDict):
    """The operations of one layer over all of its calls, excluding its submodules."""

    name: str
    type: str
    kind: str
    calls: int
    output_shape: list[int] | None
    eq3: str  # the factors of `conv_macs`, as text
    conv_macs: int
    macs: StrictInt
    other_ops: int
    params: int
    train_macs: int
    bytes_moved: int
    uncounted: list[str]
    flops: int


class OperatorCountRow(TypedDict):
    """The operations of all operators of one kind."""

    kind: str
    calls: int
    macs: int
    other_ops: int
    train_macs: int
    bytes_moved: int


class CountsInfo(FrozenModel):
    """Totals for `inputs`, including the batch. They are lower bounds unless `is_complete`."""

    model: str
    inputs: list[str]
    conv_macs: _Total
    macs: _Total
    flops: _Total
    params: _Total
    trainable_params: int
    other_ops: int
    train_macs: int
    weight_bytes: int
    bytes_moved: int
    arithmetic_intensity: float
    peak_activation_bytes: int
    uncounted: list[str]  # operators that have no formula
    notes: list[str]
    kinds: list[OperatorCountRow]
    layers: list[LayerCountRow]

    def __getitem__(self, key: str) -> Any:
        """Return the value under `key` in the JSON object."""
        return self.model_dump(include={key})[key]

    @property
    def is_complete(self) -> bool:
        """Whether every operator was counted."""
        return not self.uncounted
