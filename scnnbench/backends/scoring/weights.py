"""Detection of weights that are not trained."""

from scnnbench.backends.artifacts import ArtifactCache, compute_model_key
from scnnbench.backends.case import Case
from scnnbench.backends.pytorch.spec import LIBRARY as TORCH_LIBRARY
from scnnbench.errors import InputError
from scnnbench.models.onnx.file import read_structure
from scnnbench.models.spec import ModelSpec

RANDOM_WEIGHTS_KEY = "random_weights"  # in the metadata of an exported file


def is_bare_architecture(model: ModelSpec) -> bool:
    """Return whether the model is a layer list or a timm architecture without weights."""
    return (model.is_layer_list or model.is_library_model) and not model.is_pretrained


def has_random_weights(artifacts: ArtifactCache, case: Case) -> bool:
    """Return whether building the model draws its weights, so that the seed decides its output."""
    model = case.model
    if model.is_pretrained or not model.is_python_source:
        return is_bare_architecture(model)

    def compare_seeds() -> bool:  # a factory may load trained weights by itself
        function = "scnnbench.backends.pytorch.model:compute_output_digest"
        payload = artifacts.get_payload(case)
        first, second = (
            artifacts.pool.run(TORCH_LIBRARY, function, payload, seed) for seed in (1, 2)
        )
        return bool(first != second)

    return artifacts.get_or_compute(("random weights", compute_model_key(case)), compare_seeds)


def require_trained_weights(artifacts: ArtifactCache, case: Case) -> None:
    if has_random_weights(artifacts, case):
        raise InputError(describe_random_weights(case.model))


def describe_random_weights(model: ModelSpec) -> str:
    return (
        f"{model.name} has randomly initialized weights. Pass trained ones with --weights FILE, "
        "or use a training run's id or a pretrained hf: model."
    )


def list_untrained_notes(model: ModelSpec) -> list[str]:
    """Return the evidence that the given weights of a module or an ONNX file are untrained."""
    if model.is_live and not model.is_pretrained:
        variances = [
            buffer for name, buffer in model.live.named_buffers() if name.endswith("running_var")
        ]
        if variances and all((variance == 1).all() for variance in variances):
            return ["The weights look untrained: the batch norms have their initial statistics."]
    if not model.runs_in_torch and model.path is not None:
        metadata = read_structure(model.path).metadata_props
        if any(entry.key == RANDOM_WEIGHTS_KEY for entry in metadata):
            return ["The weights are untrained: the file was exported with random weights."]
    return []
