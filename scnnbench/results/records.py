"""The fields that all records share. docs/records.md describes the format."""

from typing import Any, Literal

from scnnbench.results.counts import CountsInfo
from scnnbench.system.schema import FrozenModel, MachineInfo

FORMAT_VERSION = 1


class ModelInfo(FrozenModel):
    """The identity of a model, and the source that it can be rebuilt from."""

    name: str
    kind: Literal["layers", "python", "pt2", "onnx", "live", "hub", "timm"]
    builtin: bool = False  # a user's model may have the name of a built-in model
    digest: str
    digest_version: int = 1  # 2 also covers the files that building a Python model reads
    packages: dict[str, str] = {}  # versions of the installed distributions that its code imports
    inputs: list[str]
    classes: int | None = None
    layer_list: dict[str, Any] | None = None
    path: str | None = None  # from Store.encode_path
    target: str | None = None
    revision: str | None = None  # the commit of a hub repository, which is `target`
    args: dict[str, Any] = {}
    weights: str | None = None  # the file's name
    weights_digest: str | None = None  # SHA-256 of that file; version 0.2.1 stored none
    run_id: str | None = None

    @property
    def is_pretrained(self) -> bool:
        """Whether the model had hub weights, a weights file or a run's weights."""
        return self.kind == "hub" or self.weights is not None


class DatasetInfo(FrozenModel):
    """The identity and dimensions of a dataset."""

    name: str  # the name of a built-in dataset only if the content matches it
    digest: str
    official: bool
    image_shape: tuple[int, ...]
    classes: list[str]
    train_size: int
    test_size: int
    notes: list[str] = []


class Record(FrozenModel):
    """The stored result of one job."""

    format_version: int = FORMAT_VERSION
    kind: str
    id: str
    key: str  # the job's digest: equal for records of the same job
    created: str  # UTC, ISO 8601
    command: str
    machine: MachineInfo
    versions: dict[str, str]
    model: ModelInfo
    counts: CountsInfo | None = None

    def get_invalid_reason(self) -> str | None:
        """Return why the values cannot come from a measurement, or None if they are valid.

        This is not a pydantic validator, so that it never prevents a job from storing its result.
        """
        return None


class CountRecord(Record):
    """The result of counting a model's operations."""

    kind: Literal["count"] = "count"
