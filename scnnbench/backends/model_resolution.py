"""The models of an `evaluate`, `predict`, `profile`, `compare` or `export` call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from scnnbench.backends.preprocessing_options import PreprocessingOptions
from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec, describe_inputs, is_shape
from scnnbench.models.names import qualify_names
from scnnbench.models.resolve import resolve_model
from scnnbench.models.spec import ModelSpec

_SHAPE_SAMPLE_SIZE = 64


def resolve_models(
    models: Sequence[Any],
    dataset: Any,
    preprocessing: PreprocessingOptions,
    is_scored: bool = False,
    **options: Any,
) -> list[ModelSpec]:
    """`options` are those of `resolve_model`. `dataset` gives the input shape and class count of
    each model for which neither its weights nor `preprocessing` fix them. With `is_scored`, a
    model that cannot classify images is rejected before the dataset is loaded."""
    return qualify_names(
        [_resolve_model(model, dataset, preprocessing, is_scored, options) for model in models]
    )


def resolve_with_inputs(
    models: Sequence[Any],
    inputs: Any,
    dataset: Any,
    preprocessing: PreprocessingOptions,
    is_scored: bool = False,
    **model_options: Any,
) -> tuple[list[ModelSpec], Any]:
    """Return the model specs, and the tensors in `inputs` as (args, kwargs) if it has any."""
    if inputs is None or isinstance(inputs, str) or is_shape(inputs):
        input_specs, example = describe_inputs(inputs), None
    else:
        from scnnbench.backends.workers.serialization import read_input

        input_specs, example = read_input(inputs)
    specs = resolve_models(
        models, dataset, preprocessing, is_scored, inputs=input_specs, **model_options
    )
    return specs, example


def _resolve_model(
    model: Any,
    dataset: Any,
    preprocessing: PreprocessingOptions,
    is_scored: bool,
    options: dict[str, Any],
) -> ModelSpec:
    from scnnbench.data.shapes import get_dataset_shape

    results, has_inputs = options["results"], bool(options["inputs"])
    try:
        spec = resolve_model(model, **options)
    except InputError:  # the model may be valid only at the dataset's shape
        if dataset is None:
            raise
        spec = resolve_model(model, dataset_shape=get_dataset_shape(dataset), **options)
    if is_scored:
        _check_scorable(spec, preprocessing, results)
    if dataset is None and not preprocessing:
        return spec
    is_trained = spec.run_id is not None or spec.has_hub_weights
    if dataset is not None and not is_trained and not PreprocessingOptions().find(spec, results):
        has_size = has_inputs or preprocessing.crop is not None or _declares_image_shape(spec)
        is_shape_only = not preprocessing and not preprocessing.allows_standardized
        # Only a layer list has no class count of its own.
        needs_class_count = spec.is_layer_list and preprocessing.classes is None
        if is_shape_only or needs_class_count:
            spec = resolve_model(model, dataset_shape=get_dataset_shape(dataset), **options)
        if not is_shape_only and not has_size:
            batch_size = next(iter(_get_input_shape(spec)), None) or 1
            shape = (batch_size, *_get_native_shape(dataset, spec))
            spec = resolve_model(spec, inputs=[InputSpec(shape)])
    return _apply_preprocessing(spec, preprocessing, results, has_inputs) if preprocessing else spec


def _check_scorable(spec: ModelSpec, preprocessing: PreprocessingOptions, results: Any) -> None:
    from scnnbench.backends.scoring.weights import describe_random_weights, is_bare_architecture

    if is_bare_architecture(spec):
        raise InputError(describe_random_weights(spec))
    may_be_standardized = preprocessing.allows_standardized or spec.run_id is not None
    if not may_be_standardized and not preprocessing.has_normalization(spec, results):
        preprocessing.require_normalization(spec, results)


def _apply_preprocessing(
    spec: ModelSpec, options: PreprocessingOptions, results: Any, has_inputs: bool
) -> ModelSpec:
    """Set the input shape and the class count that `options` give."""
    rgb_shape = None if options.crop is None else (3, options.crop, options.crop)
    preprocessing = options.resolve(spec, results, rgb_shape)
    if preprocessing.classes and not spec.has_hub_weights and options.classes is not None:
        spec = replace(spec, classes=len(preprocessing.classes))
    batch_size, *image_shape = _get_input_shape(spec) or (1,)
    is_program = spec.is_exported_graph and spec.runs_in_torch
    if tuple(image_shape) == preprocessing.image_shape or (is_program and options.crop is None):
        return spec
    if has_inputs:
        raise InputError(
            f"--crop {options.crop} differs from the input {spec.inputs[0]}. Pass one of them."
        )
    shape = (batch_size or 1, *preprocessing.image_shape)
    model_input = replace(spec.inputs[0], shape=shape) if spec.inputs else InputSpec(shape)
    return resolve_model(spec, inputs=[model_input])


def _get_input_shape(spec: ModelSpec) -> tuple[int | None, ...]:
    """Return the first input's shape, with None for a dynamic size, or () if it is unknown."""
    if spec.inputs or spec.runs_in_torch or spec.path is None:
        return spec.inputs[0].shape if spec.inputs else ()
    from scnnbench.models.onnx.file import read_input_shapes

    return next(iter(read_input_shapes(spec.path)), ())


def _declares_image_shape(spec: ModelSpec) -> bool:
    if spec.runs_in_torch:
        return spec.is_exported_graph
    shape = _get_input_shape(spec)
    return bool(shape) and None not in shape[1:]


def _get_native_shape(dataset: Any, spec: ModelSpec) -> tuple[int, ...]:
    """Return the shape that all of the dataset's images have. A size that the loader chose for
    images of several sizes is rejected, since the weights were not trained at that size."""
    from scnnbench.data.builtin.registry import find_builtin_dataset
    from scnnbench.data.dataset import ignore_progress
    from scnnbench.data.geometry import Geometry
    from scnnbench.data.loading import is_python_data, load_dataset
    from scnnbench.data.python.reading import open_splits, read_splits

    if is_python_data(dataset):
        source = next(iter(open_splits(dataset).values()))
        sample = read_splits({"train": source}, None, ignore_progress, _SHAPE_SAMPLE_SIZE)
        shape, notes = sample.splits["train"].images.shape[1:], sample.notes
    elif builtin := find_builtin_dataset(dataset):
        return builtin.image_shape
    else:
        info = load_dataset(dataset).info
        shape, notes = info.image_shape, info.notes
    if any(Geometry(shape).describe_resizing() in note for note in notes):
        raise InputError(
            f"The dataset's images do not give the input size of {spec.name}. Pass --resize and "
            "--crop, as in --resize 256 --crop 224, or --input 1x3x224x224 to stretch them."
        )
    return tuple(shape)
