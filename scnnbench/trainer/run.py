"""A complete training run: resume, train, evaluate, checkpoint, and store the record."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scnnbench.data.builtin.registry import find_builtin_dataset
from scnnbench.data.dataset import Dataset
from scnnbench.data.preprocessing import prepare_splits
from scnnbench.errors import InputError, JobError
from scnnbench.models.stored_preprocessing import KNOWN_SCALING_KEY
from scnnbench.results.counts import CountsInfo
from scnnbench.results.preprocessing import Preprocessing
from scnnbench.results.records import DatasetInfo
from scnnbench.results.store import Store, build_record_header
from scnnbench.results.training import EpochMetrics, Scaling, TrainRecord
from scnnbench.system.allocator import disable_malloc_trim
from scnnbench.system.digest import compute_digest
from scnnbench.system.load_monitor import BackgroundLoadMonitor
from scnnbench.system.machine import get_machine_info, get_usable_cpu_count
from scnnbench.system.torch_settings import (
    apply_training_settings,
    get_precision_flags,
    select_device,
)
from scnnbench.trainer import checkpoint
from scnnbench.trainer.batch_norm import has_converged_statistics, recompute_statistics
from scnnbench.trainer.checkpoint import CheckpointMetadata
from scnnbench.trainer.classifier import count_classifier, count_outputs
from scnnbench.trainer.collapse import MAX_RESTART_COUNT, RATE_DIVISOR, has_collapsed
from scnnbench.trainer.device_split import DeviceSplit
from scnnbench.trainer.engines.protocol import STATE_LAYOUTS
from scnnbench.trainer.engines.selection import create_engine, select_precision
from scnnbench.trainer.job import (
    TrainConfig,
    adapt_model_to_dataset,
    compute_training_key,
    get_job_geometry,
    load_job_dataset,
)
from scnnbench.trainer.logits import extract_logits
from scnnbench.trainer.loop import RunningMetrics, evaluate_split, train_epoch
from scnnbench.trainer.memory import estimate_min_bytes, guard_memory
from scnnbench.trainer.normalization import resolve_scaling
from scnnbench.trainer.recipes import resolve_recipe

CHECKPOINT_INTERVAL_S = 10.0


@dataclass(frozen=True)
class TrainingProgress:
    """The event that `on_progress` receives.

    Attributes:
        epochs: The total number of epochs.
        done: The number of completed epochs, plus the completed fraction of the current one.
        loss: The mean training loss of the current epoch so far. None between epochs.
        accuracy: The training accuracy of the current epoch so far. None between epochs.
        last: The metrics of the last completed epoch, if any.
    """

    epochs: int
    done: float
    loss: float | None
    accuracy: float | None
    last: EpochMetrics | None


TrainingCallback = Callable[[TrainingProgress], None]


def run_training(
    job: TrainConfig,
    store: Store,
    on_progress: TrainingCallback | None = None,
    dataset: Dataset | None = None,
) -> TrainRecord:
    """Run a training job, resuming from its checkpoint if one exists.

    Args:
        job: The model, the dataset and the options.
        store: The destination of the checkpoint, the weights and the record.
        on_progress: Called before each epoch, after each chunk of steps, and at the end.
        dataset: The job's dataset, if it is already loaded.

    Returns:
        The stored record.

    Raises:
        InputError: The model, the dataset or an option is invalid.
        JobError: The loss diverged, memory or disk space ran out, or the job is already running.

    Example:
        >>> import tempfile
        >>> from scnnbench.models.resolve import resolve_model
        >>> images, labels = np.random.randint(256, size=(8, 28, 28), dtype=np.uint8), [0, 1] * 4
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = f"{directory}/images.npz"
        ...     np.savez(path, x_train=images, y_train=labels, x_test=~images, y_test=labels)
        ...     job = TrainConfig(resolve_model("lenet5"), path, changes={"epochs": 2})
        ...     len(run_training(job, Store(f"{directory}/results")).history)
        2
    """
    device = select_device(job.device)
    select_precision(job.precision, device)  # rejects unsupported bf16 before any data is loaded
    dataset = dataset or load_job_dataset(job)
    store.check_writable()
    disable_malloc_trim()
    thread_count = job.threads or min(get_usable_cpu_count(), torch.get_num_threads())
    with apply_training_settings(device, thread_count):
        job, head_classes = _resolve_head(job, dataset.info, device)
        job, precision = _resolve_defaults(job, dataset.info, store, device)
        trainer = _Trainer(job, dataset.info, store, device, precision, head_classes)
        with guard_memory(estimate_min_bytes(trainer.counts, trainer.recipe, dataset), device):
            trainer.set_up(dataset)
            with checkpoint.lock_checkpoint(trainer.checkpoint_path):
                try:
                    metadata = trainer.run_epochs(on_progress or (lambda progress: None))
                    return trainer.store_results(metadata)
                except OSError as error:
                    raise JobError(
                        f"Cannot write to {store.directory}: {error.strerror}. Once that is fixed, "
                        "the same command resumes from the last checkpoint."
                    ) from None


def _resolve_head(
    job: TrainConfig, dataset: DatasetInfo, device: str
) -> tuple[TrainConfig, list[str] | None]:
    """Return the job to run, and the classes to adapt its model's head to, if any.

    A live module with another class count than the dataset is taken to be pretrained.
    """
    if job.model.is_live and not job.model.is_pretrained:
        if count_outputs(job.model, dataset.image_shape, device) in (None, len(dataset.classes)):
            return job, None
        job = replace(job, recipe=job.recipe or "fine-tune")
    return job, dataset.classes if job.can_adapt_model else None


def _resolve_defaults(
    job: TrainConfig, dataset: DatasetInfo, store: Store, device: str
) -> tuple[TrainConfig, str]:
    """Return the job to run and its precision.

    An interrupted run resumes with the defaults that it started with.
    """
    candidates = list(_iterate_default_variants(job, dataset, device))
    if store.get_checkpoint_path("").parent.is_dir():
        for candidate, precision in candidates:
            key = compute_training_key(candidate, dataset)
            paths = (
                _get_checkpoint_path(store, key, device, precision, layout)
                for layout in STATE_LAYOUTS
            )
            if any(path.exists() for path in paths):
                return candidate, precision
    return candidates[0]


def _iterate_default_variants(
    job: TrainConfig, dataset: DatasetInfo, device: str
) -> Iterator[tuple[TrainConfig, str]]:
    """Yield the job and its precision with the current defaults, then with earlier releases'.

    Those were bf16 for `paper`, `fast` instead of `default`, and for a `weights` file the recipe
    and the scaling of the same model with random weights.
    """
    recipe = resolve_recipe(job.model, dataset, job.recipe, job.changes)
    yield job, select_precision(job.precision, device, recipe.name)
    yield job, select_precision(job.precision, device)
    is_recipe_implicit = job.recipe is None
    if job.model.weights is not None:
        try:
            untrained_model = replace(job.model, weights=None, run_id=None)
            recipe = resolve_recipe(untrained_model, dataset, job.recipe, job.changes)
        except InputError:  # the job has a value that only pretrained weights allow
            return
        changes = {"scaling": recipe.values.scaling} | job.changes
        job = replace(job, recipe=recipe.name, changes=changes)
        yield job, select_precision(job.precision, device, recipe.name)
        yield job, select_precision(job.precision, device)
    if is_recipe_implicit and recipe.name == "default":
        yield replace(job, recipe="fast"), select_precision(job.precision, device)


def _get_checkpoint_path(store: Store, key: str, device: str, precision: str, layout: str) -> Path:
    return store.get_checkpoint_path(compute_digest(key, device, precision, layout))


class _Trainer:
    """The state of one run. Call `set_up`, `run_epochs` and `store_results`, in that order."""

    def __init__(
        self,
        job: TrainConfig,
        dataset_info: DatasetInfo,
        store: Store,
        device: str,
        precision: str,
        head_classes: list[str] | None,
    ) -> None:
        self.head_classes = head_classes
        self.job, self.store, self.device, self.precision = job, store, device, precision
        self.dataset_info, self.model = dataset_info, adapt_model_to_dataset(job, dataset_info)
        self.resolved_recipe = resolve_recipe(self.model, dataset_info, job.recipe, job.changes)
        self.recipe, self.key = self.resolved_recipe.values, compute_training_key(job, dataset_info)
        # Captured before training, during which the model's source file may be edited.
        self.model_info = self.model.to_info(store.directory)
        is_path = isinstance(job.dataset, str) and not find_builtin_dataset(job.dataset)
        self.dataset_path = store.encode_path(job.dataset) if is_path else None
        self.thread_count = torch.get_num_threads()
        self.hardware = _describe_hardware(device, self.thread_count)
        self.counts = count_classifier(self.model, head_classes, device)

    def set_up(self, dataset: Dataset) -> None:
        """Prepare the splits for the device, and create the engine."""
        device = self.device
        dataset = prepare_splits(dataset, dict(self.recipe))
        self.scaling = resolve_scaling(self.model, self.recipe, dataset.train)
        self.preprocessing = self._describe_preprocessing()
        self.train_split = DeviceSplit(dataset.train, self.scaling, device)
        self.test_split = DeviceSplit(dataset.test, self.scaling, device)
        self.validation_split = dataset.validation and DeviceSplit(
            dataset.validation, self.scaling, device
        )
        self._create_engine()
        self.precision_flags = get_precision_flags()
        self.checkpoint_path = _get_checkpoint_path(
            self.store, self.key, device, self.precision, self.engine.layout
        )

    def _describe_preprocessing(self) -> Preprocessing | None:
        if self.scaling is None:
            return None
        geometry, info = get_job_geometry(self.job), self.dataset_info
        fields = dict(geometry or {}) | {"image_shape": info.image_shape, "classes": info.classes}
        return Preprocessing.model_validate(fields | dict(self.scaling))

    def _create_engine(self) -> None:
        example = self.train_split.read_inputs(slice(self.recipe.batch_size))
        # Counting imported the model's code, which may have changed the thread count.
        torch.set_num_threads(self.thread_count)
        self.engine = create_engine(
            self.model, example, self.recipe, self.precision, self.job.seed, self.job.engine,
            self.head_classes,
        )  # fmt: skip

    def run_epochs(self, on_progress: TrainingCallback) -> CheckpointMetadata:
        """Restore the checkpoint, train the remaining epochs, and return all epochs' metadata."""
        path, epoch_count = self.checkpoint_path, self.recipe.epochs
        metadata = checkpoint.restore_checkpoint(path, self.engine.get_state(), self.key)
        self._set_learning_rate(metadata.restart_count)
        last_save_time = time.monotonic()
        while len(metadata.history) < epoch_count:
            start_time, load_monitor = time.monotonic(), BackgroundLoadMonitor()
            with load_monitor.monitor():
                metrics = self._run_epoch(metadata.history, on_progress)
            end_time = time.monotonic()
            if self._should_restart(metrics, metadata.restart_count):
                metadata = CheckpointMetadata(
                    key=self.key, restart_count=metadata.restart_count + 1
                )
                self._set_learning_rate(metadata.restart_count)
                del self.engine  # frees its memory first
                self._create_engine()
                continue
            metadata = CheckpointMetadata(
                key=self.key,
                restart_count=metadata.restart_count,
                history=[*metadata.history, metrics],
                hardware=[*metadata.hardware, self.hardware],
                cores_taken=[*metadata.cores_taken, load_monitor.mean_background_cores],
            )
            # The work that would be unsaved after one more epoch of the same duration.
            unsaved_s = (end_time - last_save_time) + (end_time - start_time)
            if unsaved_s >= CHECKPOINT_INTERVAL_S and metrics.epoch < epoch_count:
                checkpoint.write_checkpoint(path, self.engine.get_state(), metadata)
                last_save_time = time.monotonic()
        on_progress(TrainingProgress(epoch_count, epoch_count, None, None, metadata.history[-1]))
        return metadata

    def _should_restart(self, metrics: EpochMetrics, restart_count: int) -> bool:
        """Return whether the default learning rate has collapsed the model.

        Only the second half of a run is checked, since a deep network may start on a plateau.
        """
        recipe = self.resolved_recipe
        return (
            recipe.name == "default"
            and "learning_rate" not in recipe.original_values
            and restart_count < MAX_RESTART_COUNT
            and 2 * metrics.epoch > self.recipe.epochs
            and has_collapsed(
                self.engine.infer, self.train_split, metrics.train_loss, self.recipe.batch_size
            )
        )

    def _set_learning_rate(self, restart_count: int) -> None:
        initial_recipe = self.resolved_recipe.values
        learning_rate = initial_recipe.learning_rate / RATE_DIVISOR**restart_count
        self.recipe = initial_recipe.model_copy(update={"learning_rate": learning_rate})

    def _run_epoch(
        self, history: list[EpochMetrics], on_progress: TrainingCallback
    ) -> EpochMetrics:
        epoch, epoch_count = len(history) + 1, self.recipe.epochs
        previous_metrics = history[-1] if history else None

        def report_progress(metrics: RunningMetrics) -> None:
            completed_epochs = len(history) + metrics.image_count / len(self.train_split)
            on_progress(
                TrainingProgress(
                    epoch_count, completed_epochs, metrics.loss, metrics.accuracy, previous_metrics
                )
            )

        on_progress(TrainingProgress(epoch_count, len(history), None, None, previous_metrics))
        try:
            start_time = time.perf_counter()
            train_metrics = train_epoch(
                self.engine, self.train_split, self.recipe, self.job.seed, epoch, report_progress
            )
            seconds = time.perf_counter() - start_time  # reading the metrics synchronized the GPU
            evaluation_metrics = self._evaluate_splits(is_final=epoch == epoch_count)
        except JobError as error:
            raise JobError(
                f"{error} in epoch {epoch}, so the run was stopped. Try a --learning-rate "
                f"below {self.recipe.learning_rate}."
            ) from None
        self._check_precision_flags()
        return EpochMetrics(
            epoch=epoch,
            train_loss=train_metrics.loss,
            train_accuracy=train_metrics.accuracy,
            seconds=seconds,
            **evaluation_metrics,
        )

    def _check_precision_flags(self) -> None:
        if (flags := get_precision_flags()) != self.precision_flags:
            changed_flags = ", ".join(
                f"{name}={value}" for name, value in flags.items() if value != "ieee"
            )
            raise InputError(
                f"The forward pass of {self.model.name} changes torch's fp32 precision "
                f"({changed_flags}), so the run would not be {self.precision}. Remove that call, "
                "and choose the precision with --precision."
            )

    def _evaluate_splits(self, is_final: bool) -> dict[str, Any]:
        """Return the validation and test metrics, and save the test predictions."""
        compute_logits = self._finalize_module() if is_final else self.engine.infer
        values: dict[str, float] = {}
        for name, split in (("validation", self.validation_split), ("test", self.test_split)):
            if split:
                metrics, self.predictions = evaluate_split(
                    compute_logits, split, self.recipe.batch_size
                )
                values |= {f"{name}_loss": metrics.loss, f"{name}_accuracy": metrics.accuracy}
        return values

    def _finalize_module(self) -> Callable[[Tensor], Tensor]:
        """Finalize the batch norm statistics, and return the module's fp32 forward function.

        The last epoch is evaluated with it, so that the stored weights reproduce the metrics.
        """
        module = self.engine.get_module().eval()
        if not self._should_keep_moving_averages(module):
            recompute_statistics(module, self.train_split, self.recipe.batch_size)
        return lambda images: extract_logits(module(images))

    def _should_keep_moving_averages(self, module: nn.Module) -> bool:
        """The papers evaluate their models with batch norm's moving averages."""
        step_count = self.recipe.epochs * len(self.train_split) // self.recipe.batch_size
        is_published = self.model.builtin and self.resolved_recipe.name in ("paper", "fast")
        return is_published and has_converged_statistics(module, step_count)

    def store_results(self, metadata: CheckpointMetadata) -> TrainRecord:
        """Store the weights and the record, and delete the checkpoint."""
        predictions, labels = self.predictions.cpu().numpy(), self.test_split.labels.cpu().numpy()
        confusion = np.zeros((len(self.dataset_info.classes),) * 2, int)
        np.add.at(confusion, (labels, predictions), 1)
        original_values = dict(self.resolved_recipe.original_values)
        if metadata.restart_count:
            original_values["learning_rate"] = self.resolved_recipe.values.learning_rate
        channel_count = self.dataset_info.image_shape[0]
        record = TrainRecord(
            **build_record_header("train", self.key, self.model_info),
            counts=CountsInfo.model_validate(self.counts),
            dataset=self.dataset_info,
            dataset_path=self.dataset_path,
            recipe=self.resolved_recipe.name,
            settings=dict(self.recipe),
            changed=original_values,
            seed=self.job.seed,
            device=self.device,
            precision=self.precision,
            precision_flags=self.precision_flags,
            threads=torch.get_num_threads(),
            engine=self.engine.name,
            scaling=self.scaling or Scaling(mean=[0] * channel_count, std=[1] * channel_count),
            has_known_scaling=self.scaling is not None,
            preprocessing=self.preprocessing,
            history=metadata.history,
            epochs_by_hardware={name: metadata.hardware.count(name) for name in metadata.hardware},
            cores_taken=round(fmean(metadata.cores_taken), 2),
            confusion=confusion.tolist(),
            predictions=predictions.tolist(),
            mistakes=np.flatnonzero(predictions != labels).tolist(),
        )
        weights = checkpoint.get_module_tensors(self.engine.get_module())
        weights_metadata = _build_weights_metadata(record)
        checkpoint.save_tensors(self.store.get_weights_path(record.id), weights, weights_metadata)
        self.store.add(record)
        self.checkpoint_path.unlink(missing_ok=True)
        return record


def _build_weights_metadata(record: TrainRecord) -> dict[str, str]:
    metadata = {
        "scaling": record.scaling.model_dump_json(),
        KNOWN_SCALING_KEY: json.dumps(record.has_known_scaling),
        "classes": json.dumps(record.dataset.classes),
    }
    if record.preprocessing is not None:
        metadata["preprocessing"] = record.preprocessing.model_dump_json()
    return metadata


def _describe_hardware(device: str, thread_count: int) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{get_machine_info().cpu}, {thread_count} thread{'s' * (thread_count > 1)}"
