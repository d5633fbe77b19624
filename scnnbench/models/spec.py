"""The resolved form of a MODEL argument."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from scnnbench.models.inputs import InputSpec, validate_batch_size
from scnnbench.models.layers.types import LayerList, ResolvedLayer

if TYPE_CHECKING:
    from scnnbench.results.records import ModelInfo

ModelKind = Literal["layers", "python", "pt2", "onnx", "live", "hub", "timm"]


@dataclass(frozen=True)
class ModelSpec:
    """A description from which any process can build the model. `resolve_model` creates it."""

    name: str
    kind: ModelKind
    inputs: tuple[InputSpec, ...] = ()  # empty to use the shapes of a .pt2 or ONNX file
    batch: int | None = None  # the requested batch size, already applied to `inputs`
    classes: int | None = None
    layers: LayerList | None = None
    builtin: bool = False
    path: Path | None = None  # the .py, .pt2 or .onnx file
    # `Name` in that .py file, `package.module:name`, a hub repository or a timm architecture
    target: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    run_id: str | None = None  # the training run that produced `weights`
    live: Any = None  # an nn.Module
    revision: str | None = None  # the commit of a hub repository

    @property
    def is_layer_list(self) -> bool:
        """Whether `layers` defines the model."""
        return self.kind == "layers"

    @property
    def is_live(self) -> bool:
        """Whether the model is an object in the caller's process, which has no source file."""
        return self.kind == "live"

    @property
    def runs_in_torch(self) -> bool:
        """Whether the model can be built as an `nn.Module`. False for an ONNX file."""
        return self.kind != "onnx"

    @property
    def is_exported_graph(self) -> bool:
        """Whether the model declares its own input shapes and cannot be trained."""
        return self.kind in ("onnx", "pt2")

    @property
    def is_python_source(self) -> bool:
        """Whether building the model imports the user's code and passes it `args`."""
        return self.kind == "python"

    @property
    def is_pretrained(self) -> bool:
        """Whether the model starts from hub weights, a `weights` file or a run's weights."""
        return self.kind == "hub" or self.weights is not None

    @property
    def is_library_model(self) -> bool:
        """Whether timm or transformers builds the model from its name, `hf:…` or `timm:…`."""
        return self.kind in ("hub", "timm")

    @property
    def has_hub_weights(self) -> bool:
        """Whether the weights are those of the model's hub repository."""
        return self.kind == "hub" and self.weights is None

    def with_batch(self, batch: int) -> "ModelSpec":
        """Return a copy in which each input's first dimension is `batch`."""
        validate_batch_size(batch)
        return replace(
            self,
            batch=batch,
            inputs=tuple(input_spec.with_batch(batch) for input_spec in self.inputs),
        )

    def infer_shapes(self) -> list[ResolvedLayer]:
        """Return the layers of a layer list, with their shapes for this model's input."""
        assert self.layers is not None and self.classes is not None
        return self.layers.infer_shapes(self.inputs[0].shape[1:], self.classes)

    def to_info(self, results: Path) -> "ModelInfo":
        """Describe the model for a record in the directory `results`."""
        from scnnbench.models.dependencies import find_dependencies
        from scnnbench.models.identity import compute_model_digest
        from scnnbench.results.records import ModelInfo
        from scnnbench.results.store import Store
        from scnnbench.system.digest import compute_file_digest

        return ModelInfo(
            name=self.name,
            kind=self.kind,
            builtin=self.builtin,
            digest=compute_model_digest(self),
            digest_version=2,
            packages=find_dependencies(self).packages,
            inputs=[str(input_spec) for input_spec in self.inputs],
            classes=self.classes,
            layer_list=self.layers.to_table() if self.layers else None,
            path=Store(results).encode_path(self.path) if self.path else None,
            target=self.target,
            revision=self.revision,
            args=self.args,
            weights=self.weights.name if self.weights else None,
            weights_digest=compute_file_digest(self.weights) if self.weights else None,
            run_id=self.run_id,
        )
