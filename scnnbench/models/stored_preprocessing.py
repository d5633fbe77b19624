"""Reading the preprocessing that scnnbench stores in records, weights files and ONNX files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from scnnbench.errors import InputError
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.store import Store
from scnnbench.results.training import Scaling, TrainRecord

# The known fields of `Preprocessing`. Files from before version 0.3.0 have no `image_shape`, and
# a run on images that the caller had standardized has no `mean` and `std`.
PreprocessingFields = dict[str, Any]

KNOWN_SCALING_KEY = "has_known_scaling"  # in a weights file: the record's field, as JSON


def get_run_fields(record: TrainRecord) -> PreprocessingFields:
    """Return the preprocessing of a training run."""
    if record.preprocessing is not None:
        return dict(record.preprocessing)
    fields = {"image_shape": record.dataset.image_shape, "classes": record.dataset.classes}
    return fields | dict(record.scaling) if record.has_known_scaling else fields


def read_weights_fields(path: Path) -> PreprocessingFields:
    """Return the preprocessing of a weights file, which is empty unless scnnbench wrote it."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:  # a torch checkpoint, or a corrupt file, which loading reports
        return {}
    with _wrap_metadata_errors(path):
        if _has_preprocessing(metadata):
            return dict(Preprocessing.model_validate_json(metadata["preprocessing"]))
        if '"mean"' not in metadata.get("scaling", ""):
            return {}
        scaling = Scaling.model_validate_json(metadata["scaling"])
        classes = json.loads(metadata.get("classes", "null"))
    with suppress(InputError):  # a file in a results directory has the name of its run
        record = Store(path.parent.parent).load_training_run(path.stem)
        if record.scaling == scaling:
            return get_run_fields(record)
    has_known_scaling = metadata.get(KNOWN_SCALING_KEY) != "false"
    return (dict(scaling) if has_known_scaling else {}) | {"classes": classes}


def read_class_count(path: Path) -> int | None:
    """Return the number of outputs of a weights file that scnnbench wrote, or else None."""
    return len(read_weights_fields(path).get("classes") or ()) or None


def read_onnx_fields(path: Path) -> PreprocessingFields:
    """Return the preprocessing of an ONNX file, which is empty unless scnnbench exported it."""
    from scnnbench.models.onnx.file import read_structure

    metadata = {entry.key: entry.value for entry in read_structure(path).metadata_props}
    with _wrap_metadata_errors(path):
        if _has_preprocessing(metadata):
            return dict(Preprocessing.model_validate_json(metadata["preprocessing"]))
        if "scnnbench_version" not in metadata:
            return {}
        fields = {"classes": json.loads(metadata["classes"])} if "classes" in metadata else {}
        if "input_mean" not in metadata:
            return fields
        mean, std = (json.loads(metadata[key]) for key in ("input_mean", "input_std"))
        return dict(Scaling(mean=mean, std=std)) | {"classes": None} | fields


def _has_preprocessing(metadata: dict[str, str]) -> bool:
    return '"image_shape"' in metadata.get("preprocessing", "")  # other tools use this key too


@contextmanager
def _wrap_metadata_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The preprocessing in the metadata of {path.name} is invalid, or requires a newer "
            f"scnnbench: {cause}"
        ) from None
