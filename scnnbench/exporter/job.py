"""The export job: convert a model, validate the ONNX file, and write it with its metadata."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scnnbench.backends.artifacts import ArtifactCache
from scnnbench.backends.case import Case
from scnnbench.backends.durations import DEFAULT_TIMEOUT_S, validate_duration
from scnnbench.backends.onnxruntime.spec import ONNX_RUNTIME
from scnnbench.backends.output_check import TOLERANCES
from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.backends.runner import Runner
from scnnbench.backends.runner_process import start_runner
from scnnbench.backends.scoring.data import TRAINING_DATASET_KEY
from scnnbench.backends.scoring.logits import find_logits_output
from scnnbench.backends.scoring.scores import compute_scores, find_scoring_task, list_chance_notes
from scnnbench.backends.scoring.weights import RANDOM_WEIGHTS_KEY, has_random_weights
from scnnbench.backends.workers.config import OnnxFile, QuantizationResult, ReferenceFile
from scnnbench.errors import InputError, JobError, match_choice
from scnnbench.exporter.onnx_files import OnnxFileCache, create_worker_pool, start_fork_servers
from scnnbench.models.spec import ModelSpec
from scnnbench.results.store import Store
from scnnbench.system.files import write_atomically
from scnnbench.system.machine import get_usable_cpu_count
from scnnbench.version import __version__

PRECISIONS = ("fp32", "int8")
MAX_ACCURACY_DROP = 0.03
SIGNIFICANCE_LEVEL = 0.05  # one-sided


def export_model(
    model: ModelSpec,
    output_path: Path,
    precision: str,
    store: Store,
    *,
    example: Any = None,
    dataset: Any = None,
    preprocessing: PreprocessingOptions,
    data_dir: Path | None = None,
    calibration: Any = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> dict[str, Any]:
    """Return the object that `export --format json` prints. `calibration` is a .npy file or an
    array. `output_path` is written only if the file passes validation."""
    precision = match_choice(precision, PRECISIONS, "precision")
    case = Case(
        model,
        ONNX_RUNTIME.name,
        precision=precision,
        example=example,
        dataset=dataset,
        preprocessing=preprocessing,
    )
    _validate_arguments(case, output_path, calibration)
    validate_duration("timeout", timeout_s)
    with create_worker_pool([case], timeout_s) as pool:
        start_fork_servers(pool, [case])
        artifacts = ArtifactCache(pool, store, data_dir, get_usable_cpu_count())
        missing_data_reason = artifacts.get_missing_data_reason(case)
        if model.run_id and missing_data_reason and precision == "int8" and calibration is None:
            raise InputError(
                f"int8 is calibrated on the run's training images. {missing_data_reason}"
            )
        calibration_path = _get_calibration_path(calibration, pool.scratch_directory)
        onnx_files = OnnxFileCache(artifacts, calibration_path)
        source_config = onnx_files.build_worker_config(replace(case, precision="fp32"))
        with start_runner(pool, source_config) as worker:
            check = worker.call_method(Runner.validate_outputs)
        config = onnx_files.build_worker_config(case)
        assert config.onnx_file is not None
        file, quantization = config.onnx_file, config.onnx_file.quantization
        task, data_notes = find_scoring_task(artifacts, case)
        is_random = has_random_weights(artifacts, case)
        notes = [*data_notes, *_list_notes(is_random, file, config.reference)]
        metadata = {
            "model": model.name,
            "precision": file.precision,
            "calibration": quantization and quantization.calibration,
            "calibration_method": quantization and quantization.method,
            "output_error": quantization.error if quantization else check and check.error,
            **({RANDOM_WEIGHTS_KEY: True} if is_random else {}),
            **_load_run_metadata(model, store),
            **_build_preprocessing_metadata(case, store, config.reference),
        }
        if task is not None:
            scores = compute_scores(pool, config, task)
            is_correct = scores.is_correct
            if model.run_id is None:
                notes += list_chance_notes(task, scores)
            metadata["test_accuracy"] = float(is_correct.mean())
            metadata["test_dataset"] = task.data.info.name
            metadata["test_image_count"] = len(is_correct)
            if quantization:
                is_correct_in_fp32 = compute_scores(pool, source_config, task).is_correct
                check_accuracy_drop(is_correct_in_fp32, is_correct)
                metadata["fp32_accuracy"] = float(is_correct_in_fp32.mean())
        elif quantization:
            _check_quantization_error(quantization)
        with write_atomically(output_path) as temporary_path:
            function = "scnnbench.exporter.conversion:write_with_metadata"
            args = (file.path, temporary_path, _encode_metadata(metadata))
            signature = pool.run(ONNX_RUNTIME.library, function, *args)
    return {
        **metadata,
        "path": str(output_path),
        "bytes": output_path.stat().st_size,
        "open_batch": file.has_dynamic_batch,
        **signature,
        "notes": notes,
    }


def check_accuracy_drop(is_correct_in_fp32: np.ndarray, is_correct_in_int8: np.ndarray) -> None:
    """Raise JobError if int8 loses over MAX_ACCURACY_DROP, and McNemar's test rules out chance."""
    from scipy.special import ndtri

    net_loss = int(is_correct_in_fp32.sum()) - int(is_correct_in_int8.sum())
    discordant_count = int((is_correct_in_fp32 != is_correct_in_int8).sum())
    critical_loss = ndtri(1 - SIGNIFICANCE_LEVEL) * discordant_count**0.5
    image_count = len(is_correct_in_fp32)
    if net_loss > max(MAX_ACCURACY_DROP * image_count, critical_loss):
        raise JobError(
            f"int8 lowers the accuracy on {image_count:,} test images from "
            f"{is_correct_in_fp32.mean():.2%} to {is_correct_in_int8.mean():.2%}, by more than "
            f"{100 * MAX_ACCURACY_DROP:g} points. Use --precision fp32."
        )


def _check_quantization_error(quantization: QuantizationResult) -> None:
    if quantization.error is not None and not quantization.error <= TOLERANCES["int8"]:
        raise JobError(
            f"Output mismatch: on {quantization.calibration}, the int8 output has a relative error "
            f"of {quantization.error:.3g}. The tolerance is {TOLERANCES['int8']:g}. Use "
            "--precision fp32, pass real inputs with --calibration, or pass a --dataset of the "
            "model's classes, on which the accuracy is validated instead."
        )


def _validate_arguments(case: Case, output_path: Path, calibration: Any) -> None:
    """Raise InputError for invalid arguments, and create the output's parent directory."""
    if output_path.is_dir():
        raise InputError(
            f"{output_path} is a directory. Give a file path, such as {output_path / 'model.onnx'}."
        )
    if output_path.suffix.lower() != ".onnx":  # also prevents overwriting a source file
        raise InputError(f"The output file name must end in .onnx, not '{output_path.name}'.")
    if case.model.path and output_path.exists() and output_path.samefile(case.model.path):
        raise InputError(f"{output_path} is the source model. Choose another output path.")
    if calibration is not None and case.precision != "int8":
        raise InputError("--calibration requires --precision int8.")
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {output_path.parent}: {error.strerror}.") from None


def _get_calibration_path(calibration: Any, scratch_directory: Path) -> Path | None:
    """Return the path of `calibration`. An array is first saved to `scratch_directory`."""
    if calibration is None:
        return None
    if isinstance(calibration, str | Path):
        return Path(calibration).expanduser()
    np.save(path := scratch_directory / "calibration.npy", np.asarray(calibration))
    return path


def _load_run_metadata(model: ModelSpec, store: Store) -> dict[str, Any]:
    if model.run_id is None:
        return {}
    record = store.load_training_run(model.run_id)
    return {
        "run_id": record.id,
        "dataset": record.dataset.name,
        "classes": record.dataset.classes,
        TRAINING_DATASET_KEY: record.dataset.model_dump(mode="json", exclude={"notes"}),
        "trained_accuracy": record.test_accuracy,
    }


def _build_preprocessing_metadata(
    case: Case, store: Store, reference: ReferenceFile
) -> dict[str, Any]:
    preprocessing = case.preprocessing.find(case.model, store.directory)
    if preprocessing is None:
        return {}
    if case.preprocessing.classes is not None:
        find_logits_output(reference.load(), preprocessing.classes)  # validates their count
    return {
        "preprocessing": preprocessing.model_dump(mode="json"),
        "input_scaling": "(pixel / 255 - mean) / std, with a mean and a std for each channel",
        "input_mean": preprocessing.mean,
        "input_std": preprocessing.std,
        **({"classes": preprocessing.classes} if preprocessing.classes else {}),
    }


def _encode_metadata(metadata: dict[str, Any]) -> dict[str, str]:
    return {"scnnbench_version": __version__} | {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in metadata.items()
        if value is not None
    }


def _list_notes(is_random: bool, file: OnnxFile, reference: ReferenceFile) -> list[str]:
    notes, quantization = [], file.quantization
    if is_random:
        notes.append("The weights are random. For trained weights, export a training run's id.")
    if quantization and quantization.calibration == "random inputs":
        notes.append(
            "int8 was calibrated on random inputs, which is valid only for timing. To deploy the "
            "file, pass --dataset with the model's --mean and --std, or --calibration FILE.npy."
        )
    if not file.has_dynamic_batch:
        notes.append(
            f"The file accepts only batch size {reference.batch_size}: {file.static_batch_reason}. "
            "For another size, export with that size in --input."
        )
    has_quantization_error = quantization is not None and quantization.error is not None
    if not has_quantization_error and (reason := reference.load().unusable_reason):
        notes.append(f"The output is not checked: {reason}.")
    return notes
