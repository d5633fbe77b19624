"""The registered backends, and the queries that involve more than one of them."""

import pkgutil
from collections.abc import Sequence

from scnnbench.backends.case import Case
from scnnbench.backends.onnxruntime.spec import ONNX_RUNTIME
from scnnbench.backends.pytorch.spec import EAGER
from scnnbench.backends.spec import BackendSpec
from scnnbench.models.spec import ModelSpec

_SPECS_BY_NAME: dict[str, BackendSpec] = {}
_MODULES_BY_HUB_LIBRARY = {
    "timm": "scnnbench.models.hub.timm_models",
    "transformers": "scnnbench.models.hub.transformers_models",
}


def register_backend(reference: str) -> None:
    """Register the `BackendSpec` that `reference` names as `module:name`."""
    spec: BackendSpec = pkgutil.resolve_name(reference)
    if spec.name in _SPECS_BY_NAME:
        raise ValueError(f"A backend named '{spec.name}' is already registered.")
    _SPECS_BY_NAME[spec.name] = spec


register_backend("scnnbench.backends.pytorch.spec:EAGER")
register_backend("scnnbench.backends.pytorch.spec:COMPILE")
register_backend("scnnbench.backends.onnxruntime.spec:ONNX_RUNTIME")
register_backend("scnnbench.backends.pytorch.spec:CUDA_GRAPH")


def list_backends() -> list[BackendSpec]:
    return list(_SPECS_BY_NAME.values())


def get_backend(name: str) -> BackendSpec:
    return _SPECS_BY_NAME[name]


def get_reference_backend(model: ModelSpec) -> BackendSpec:
    """Return the backend that loads `model` unconverted, and so computes its reference output."""
    return EAGER if model.runs_in_torch else ONNX_RUNTIME


def get_default_backend(model: ModelSpec, precision: str) -> BackendSpec:
    return ONNX_RUNTIME if precision == "int8" else get_reference_backend(model)


def get_unsupported_reason(case: Case) -> str | None:
    """Return why `case` can run on no machine, or None. This inspects no hardware."""
    backend, model = get_backend(case.backend), case.model
    if not model.runs_in_torch and not backend.reads_onnx:
        names = " or ".join(spec.name for spec in list_backends() if spec.reads_onnx)
        return f"{model.name} is an ONNX file, which requires the {names} backend."
    if reason := backend.get_unsupported_reason(case):
        return reason
    if model.is_exported_graph and case.mode == "train":
        return f"{model.name} is an exported program, whose mode is fixed: it cannot train."
    if case.precision == "tf32" and case.device != "cuda":
        return "tf32 exists only on NVIDIA GPUs: it needs --device cuda."
    return None


def list_preload_modules(cases: Sequence[Case]) -> dict[str, list[str]]:
    """Return the modules that each library's fork server imports once for all workers."""
    modules: dict[str, list[str]] = {spec.library: [] for spec in list_backends()}
    # References and the roofline use the first two, whichever backends the cases name.
    for spec in (EAGER, ONNX_RUNTIME, *(get_backend(case.backend) for case in cases)):
        modules[spec.library] += [spec.runner_module, *spec.preload_modules]
    for case in cases:
        model = case.model
        if model.runs_in_torch and not model.is_layer_list and not model.is_live:
            modules[EAGER.library].append("scnnbench.analyzer.pytorch.reader")
        # This import takes a second, and inference of a layer list does not need it.
        if case.mode == "train" or not model.is_layer_list:
            modules[EAGER.library].append("torch._dynamo")
        if model.is_library_model:
            from scnnbench.models.hub.resolve import get_library_versions

            (library,) = get_library_versions(model)
            modules[EAGER.library].append(_MODULES_BY_HUB_LIBRARY[library])
        if model.run_id or case.dataset is not None:
            for library_modules in modules.values():
                library_modules.append("scnnbench.data.preprocessing")
    return {library: list(dict.fromkeys(names)) for library, names in modules.items()}
