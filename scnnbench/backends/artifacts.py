"""The inputs of a case's workers, each computed once for all the cases that share it."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scnnbench.analyzer.aggregation import Counts
from scnnbench.analyzer.job import count_model
from scnnbench.backends.case import Case
from scnnbench.backends.pytorch import spec as torch_spec
from scnnbench.backends.registry import get_reference_backend
from scnnbench.backends.workers.config import ImageFile, ModelPayload, ReferenceFile, write_pickle
from scnnbench.backends.workers.pool import WorkerPool
from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.errors import InputError, JobError, UserCodeError
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store

if TYPE_CHECKING:
    from scnnbench.backends.scoring.data import ModelData

SAMPLE_IMAGE_COUNT = 128  # the inputs of the reference and of the timed calls
CALIBRATION_IMAGE_COUNT = 1024
# Each larger image has more activations, and calibration must end within the worker's timeout.
MAX_SMALL_IMAGE_PIXELS, LARGE_CALIBRATION_IMAGE_COUNT = 128 * 128, 256


class ArtifactCache:
    """Caches data, references and counts. An error is cached too, and raised on each access."""

    def __init__(
        self,
        pool: WorkerPool,
        store: Store,
        data_dir: Path | None,
        thread_count: int,
        on_load_progress: LoadProgressCallback | None = None,
    ) -> None:
        self.pool, self.thread_count = pool, thread_count
        self._store, self._data_dir, self._on_load_progress = store, data_dir, on_load_progress
        self._results: dict[Hashable, Any] = {}
        self._file_numbers = count()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            try:
                self._results[key] = compute()
            except (InputError, JobError) as error:
                self._results[key] = error
        result = self._results[key]
        if isinstance(result, InputError | JobError):
            raise result
        return result  # type: ignore[no-any-return]

    def allocate_path(self, suffix: str) -> Path:
        """Return an unused path in the pool's scratch directory."""
        return self.pool.scratch_directory / f"file{next(self._file_numbers)}{suffix}"

    def get_payload(self, case: Case) -> ModelPayload:
        model = case.model
        module_path = example_path = images = None
        if model.is_live:
            key: Hashable = ("module", id(model.live))
            module_path = self.get_or_compute(key, lambda: self._write_module(model))
        if case.example is not None:
            key = ("example", id(case.example), model.runs_in_torch)
            example_path = self.get_or_compute(key, lambda: self._write_example(case))
        elif data := self.find_data(case):
            key = ("sample", compute_model_key(case))
            images = self.get_or_compute(key, lambda: self._write_sample(data))
        return ModelPayload(replace(model, live=None), module_path, example_path, images)

    def get_data(self, case: Case) -> "ModelData":
        """Return `case.dataset`, or else a run's dataset. Raise InputError if it is unusable."""
        from scnnbench.backends.scoring.data import load_model_data

        return self.get_or_compute(
            ("data", compute_model_key(case)),
            lambda: load_model_data(case, self._store, self._data_dir, self._on_load_progress),
        )

    def find_data(self, case: Case) -> "ModelData | None":
        """Like `get_data`, but return None if the case can be timed or exported without it."""
        if case.dataset is None and (case.model.run_id is None or case.example is not None):
            return None
        return None if self.get_missing_data_reason(case) else self.get_data(case)

    def get_missing_data_reason(self, case: Case) -> str | None:
        """Return why a dataset's images are not used. An invalid `case.dataset` raises instead,
        unless it may have been given only for its shape."""
        model = case.model
        if case.dataset is None and model.run_id is None:
            return None
        try:
            self.get_data(case)
        except (InputError, JobError) as error:
            from scnnbench.data.loading import DatasetNotFoundError

            if case.dataset is None:
                return f"The dataset of run {model.run_id} cannot be used. {error}"
            is_unavailable = isinstance(error, DatasetNotFoundError) and not case.preprocessing
            has_normalization = case.preprocessing.has_normalization(model, self._store.directory)
            if model.run_id or (has_normalization and not is_unavailable):
                raise
            return f"The dataset's images are not used for calibration or accuracy. {error}"
        return None

    def get_calibration_images(self, case: Case) -> ImageFile | None:
        if (data := self.find_data(case)) is None:
            return None
        key = ("calibration", compute_model_key(case))
        return self.get_or_compute(key, lambda: self._write_calibration_images(data))

    def get_reference(self, case: Case) -> ReferenceFile:
        key = ("reference", compute_input_key(case))
        return self.get_or_compute(key, lambda: self._write_reference(case))

    def get_counts(self, case: Case) -> Counts:
        key = ("counts", compute_input_key(case))
        return self.get_or_compute(key, lambda: self._compute_counts(case))

    def _write_sample(self, data: "ModelData") -> ImageFile:
        images = data.images.test.images
        sample = images[:: max(1, len(images) // SAMPLE_IMAGE_COUNT)][:SAMPLE_IMAGE_COUNT]
        return self._write_images(sample, data, "test")

    def _write_calibration_images(self, data: "ModelData") -> ImageFile:
        _, height, width = data.preprocessing.image_shape
        is_large = height * width > MAX_SMALL_IMAGE_PIXELS
        images = data.images.load_calibration_images(
            LARGE_CALIBRATION_IMAGE_COUNT if is_large else CALIBRATION_IMAGE_COUNT
        )
        split_name = "test" if data.images.calibrates_on_test_images else "training"
        return self._write_images(images, data, split_name)

    def _write_images(self, images: np.ndarray, data: "ModelData", split_name: str) -> ImageFile:
        np.save(path := self.allocate_path(".npy"), images)
        description = f"{split_name} images of {data.info.name}"
        return ImageFile(path, len(images), data.preprocessing, description)

    def _write_reference(self, case: Case) -> ReferenceFile:
        path, library = self.allocate_path(".pickle"), get_reference_backend(case.model).library
        function = (
            "scnnbench.backends.pytorch.model:write_reference"
            if case.model.runs_in_torch
            else "scnnbench.backends.onnxruntime.model:write_reference"
        )
        try:
            payload = self.get_payload(case)
            batch_size = self.pool.run(library, function, payload, self.thread_count, path)
        except UserCodeError:
            self.get_counts(case)  # also fails on a shape mismatch, and names the layer
            raise
        return ReferenceFile(path, case.model.batch or batch_size)

    def _compute_counts(self, case: Case) -> Counts:
        model = case.model
        if model.is_layer_list or not model.runs_in_torch:
            return count_model(model)
        if model.is_live:  # counted in this process, where the caller's formulas are registered
            from scnnbench.backends.pytorch.model import resize_inputs

            return count_model(model, case.example and resize_inputs(case.example, model.batch))
        function = "scnnbench.backends.pytorch.model:count_payload"
        counts: Counts = self.pool.run(torch_spec.LIBRARY, function, self.get_payload(case))
        return counts

    def _write_module(self, model: ModelSpec) -> Path:
        from scnnbench.backends.workers.serialization import serialize_module

        serialize_module(model.live, path := self.allocate_path(".pickle"))
        return path

    def _write_example(self, case: Case) -> Path:
        example = case.example
        if not case.model.runs_in_torch:  # the worker that reads it has no torch
            from scnnbench.backends.pytorch.model import to_arrays

            args, kwargs = example
            example = to_arrays(args), {name: to_arrays(value)[0] for name, value in kwargs.items()}
        write_pickle(example, path := self.allocate_path(".pickle"))
        return path


def compute_model_key(case: Case) -> str:
    """Return a cache key for the case's model and data that is equal at every batch size."""
    model = replace(case.model.with_batch(1), live=None)
    dataset = case.dataset if isinstance(case.dataset, str) else id(case.dataset)
    return repr((model, id(case.model.live), id(case.example), dataset, case.preprocessing))


def compute_input_key(case: Case) -> tuple[str, str]:
    """Return a cache key for the case's model and data at its batch size."""
    return compute_model_key(case), repr((case.model.batch, case.model.inputs))
