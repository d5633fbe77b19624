"""The images on which a model is calibrated and scored."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scnnbench.backends.case import Case
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.data.dataset import Dataset, LoadProgressCallback
from scnnbench.data.evaluation import EvaluationData, load_evaluation_data
from scnnbench.data.geometry import build_geometry
from scnnbench.data.loading import is_python_data, load_dataset
from scnnbench.data.preprocessing import load_run_dataset
from scnnbench.data.splits import sample_indices
from scnnbench.errors import InputError
from scnnbench.models.onnx.file import read_structure
from scnnbench.models.spec import ModelSpec
from scnnbench.models.stored_preprocessing import get_run_fields
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.results.store import Store

TRAINING_DATASET_KEY = "training_dataset"  # in the metadata of an exported run
# A run on images that its caller had standardized has no mean and std.
_OWN_PREPROCESSING = PreprocessingOptions(allows_standardized=True)


@dataclass(frozen=True)
class ModelData:
    """A dataset whose images have one model's input size."""

    images: EvaluationData
    preprocessing: Preprocessing
    notes: list[str] = field(default_factory=list)

    @property
    def info(self) -> DatasetInfo:
        return self.images.info


def load_model_data(
    case: Case, store: Store, data_dir: Path | None, progress: LoadProgressCallback | None
) -> ModelData:
    """Load `case.dataset`, or else the dataset of a training run."""
    model, results = case.model, store.directory
    if case.dataset is None:
        return _load_run_data(case, store, data_dir)
    preprocessing = case.preprocessing.resolve(model, results)
    data = load_evaluation_data(case.dataset, data_dir, preprocessing, progress)
    notes = []
    if data.test.is_standardized:
        notes.append("The images are standardized already, so no mean and std are applied.")
    else:
        case.preprocessing.require_normalization(model, results)
    has_splits = not data.calibrates_on_test_images
    if not has_splits and (dataset := _find_training_dataset(case, data.info, store)):
        own_geometry = build_geometry(None, _OWN_PREPROCESSING.resolve(model, results))
        is_resized = build_geometry(None, preprocessing) != own_geometry
        if is_resized or dataset.info.image_shape != preprocessing.image_shape:
            raise InputError(_describe_training_overlap(model, data.info))
        notes.append(
            f"{model.name} was trained on {dataset.info.name}, so only the "
            f"{dataset.info.test_size:,} images that training held out are scored."
        )
        return ModelData(_select_test_split(dataset), preprocessing, notes)
    return ModelData(data, preprocessing, notes)


def _load_run_data(case: Case, store: Store, data_dir: Path | None) -> ModelData:
    record = store.load_training_run(str(case.model.run_id))
    options = replace(case.preprocessing, allows_standardized=True)
    preprocessing = options.resolve(case.model, store.directory)
    trained_preprocessing = Preprocessing(**dict(record.scaling) | get_run_fields(record))
    if build_geometry(None, preprocessing) != build_geometry(None, trained_preprocessing):
        raise InputError(
            f"The input shape or the resizing differs from the run's, {record.dataset.image_shape}."
        )
    dataset = load_run_dataset(record, store.directory, data_dir)
    return ModelData(_select_test_split(replace(dataset, info=record.dataset)), preprocessing)


def _select_test_split(dataset: Dataset) -> EvaluationData:
    images = dataset.train.images
    return EvaluationData(
        dataset.info, dataset.test, lambda count: images[sample_indices(len(images), count)]
    )


def _find_training_dataset(case: Case, info: DatasetInfo, store: Store) -> Dataset | None:
    """If the model was trained on `case.dataset`, which has no splits, return it with the splits
    that training made. Raise InputError if it seems to be a modified copy of that dataset."""
    trained_info = read_training_dataset_info(case.model, store)
    if trained_info is None or trained_info.classes != info.classes:
        return None
    if info.test_size < trained_info.train_size:
        return None
    with suppress(InputError):  # too few images to split, for example
        for dataset in _iterate_training_forms(case, trained_info, store):
            if dataset.info.digest == trained_info.digest:
                return dataset
    if not is_python_data(case.dataset) and info.name == trained_info.name:
        raise InputError(_describe_training_overlap(case.model, info))
    return None


def _iterate_training_forms(case: Case, info: DatasetInfo, store: Store) -> Iterator[Dataset]:
    """Yield the dataset as each way of resizing that training may have used decodes it."""
    preprocessing = _OWN_PREPROCESSING.resolve(case.model, store.directory)
    if preprocessing.resize is None:
        yield load_dataset(case.dataset, image_shape=info.image_shape)
    yield load_dataset(case.dataset, preprocessing=preprocessing)


def read_training_dataset_info(model: ModelSpec, store: Store) -> DatasetInfo | None:
    """Return the dataset of a run, of its weights file, or of the ONNX file of its export."""
    with suppress(InputError, KeyError, ValueError):
        if model.run_id is not None:
            return store.load_training_run(model.run_id).dataset
        if (weights := model.weights) is not None:
            return Store(weights.parent.parent).load_training_run(weights.stem).dataset
        if not model.runs_in_torch and model.path is not None:
            entries: Any = read_structure(model.path).metadata_props
            metadata = {entry.key: entry.value for entry in entries}
            return DatasetInfo.model_validate_json(metadata[TRAINING_DATASET_KEY])
    return None


def _describe_training_overlap(model: ModelSpec, info: DatasetInfo) -> str:
    return (
        f"{model.name} was trained on a part of {info.name}, which has no test split. Its images "
        "or their resizing have changed since, so the held-out images cannot be identified. Pass "
        "a dataset with a test split, or a directory of new images that has another name."
    )
