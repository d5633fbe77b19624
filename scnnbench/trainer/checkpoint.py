"""Atomic checkpoints of a run's state at the end of an epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from pydantic_core import from_json
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from scnnbench.errors import InputError, JobError
from scnnbench.results.records import FORMAT_VERSION
from scnnbench.results.training import EpochMetrics
from scnnbench.system.files import write_atomically
from scnnbench.system.schema import FrozenModel

_METADATA_KEY = "past"  # part of the file format


class CheckpointMetadata(FrozenModel):
    """The JSON in a checkpoint's header. The field names are part of the file format."""

    format_version: int = FORMAT_VERSION
    key: str  # the training key
    restart_count: int = 0  # after a collapse, each time with a lower learning rate
    history: list[EpochMetrics] = []
    hardware: list[str] = []  # per epoch
    cores_taken: list[float] = []  # per epoch: the CPU load of other processes, in cores


def get_module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module`, without its non-tensor extra state."""
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write `tensors` and the header `metadata` to a safetensors file, atomically."""
    # safetensors rejects tied and channels-last tensors, so each is copied to contiguous memory.
    copies = {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(copies, metadata))


def write_checkpoint(path: Path, state: dict[str, Tensor], metadata: CheckpointMetadata) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The file to create or replace.
        state: An engine's state.
        metadata: The training key and the completed epochs.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path, state = Path(directory, "run.safetensors"), {"weight": torch.zeros(2)}
        ...     write_checkpoint(path, {"weight": torch.ones(2)}, CheckpointMetadata(key="a"))
        ...     restore_checkpoint(path, state, "a").history, state
        ([], {'weight': tensor([1., 1.])})
    """
    save_tensors(path, state, {_METADATA_KEY: metadata.model_dump_json()})


def restore_checkpoint(path: Path, state: dict[str, Tensor], key: str) -> CheckpointMetadata:
    """Load a checkpoint, if it exists. `write_checkpoint` has an example.

    Args:
        path: The checkpoint file.
        state: An engine's state, which is overwritten in place.
        key: The training key that the checkpoint must have.

    Returns:
        The checkpoint's metadata. Its history is empty if `path` does not exist.

    Raises:
        InputError: The file is corrupt, has a newer format, or belongs to another job.
    """
    if not path.exists():
        return CheckpointMetadata(key=key)
    try:
        with safe_open(path, "pt") as file:
            fields = from_json(file.metadata()[_METADATA_KEY])
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"Cannot resume from {path}: it needs a newer scnnbench.")
            metadata = CheckpointMetadata.model_validate(fields)
            # Compare sizes, not shapes: a dense weight is 3D in the Triton engine, else 2D.
            sizes = {name: prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            expected_sizes = {name: value.numel() for name, value in state.items()}
            if metadata.key != key or sizes != expected_sizes:
                raise ValueError("it belongs to another job")
            for name, value in state.items():
                value.copy_(file.get_tensor(name).view(value.shape))
    except InputError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"Cannot resume from {path}: {cause}. Delete it to restart from epoch 1."
        ) from None
    return metadata


@contextmanager
def lock_checkpoint(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the checkpoint `path`. Raise JobError if another run holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_suffix(".lock"), timeout=0).acquire()
    except Timeout:
        raise JobError(
            "The same training job is already running in this results directory."
        ) from None
    with lock:
        for stale_path in path.parent.glob(f".{path.name}.*.partial"):  # left by SIGKILL
            stale_path.unlink()
        yield
