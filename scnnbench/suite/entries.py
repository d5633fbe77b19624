"""Resolves the entries of a grid's `models` and `datasets`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scnnbench.data.builtin.registry import BUILTIN_DATASETS, find_builtin_dataset
from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.data.loading import DatasetNotFoundError, load_dataset, validate_image_shape
from scnnbench.errors import InputError, format_suggestion
from scnnbench.models.inputs import parse_input, parse_shape
from scnnbench.models.python_files import is_file
from scnnbench.models.resolve import create_layer_list_spec, resolve_model
from scnnbench.models.spec import ModelSpec
from scnnbench.results.records import DatasetInfo
from scnnbench.suite.config import ConfigFile, is_builtin_model_name
from scnnbench.suite.schema import DatasetEntry, ModelEntry, Resolution


def resolve_model_entry(
    entry: ModelEntry, config_file: ConfigFile, results_directory: Path
) -> ModelSpec:
    """Resolve `entry`, with paths relative to `config_file`."""
    local_names = {name.lower(): name for name in config_file.models}
    source: ModelSpec | str
    if local_name := local_names.get(entry.source.strip().lower()):
        source = create_layer_list_spec(local_name, config_file.models[local_name])
    else:
        source = _resolve_source_path(entry.source, config_file)
    model = resolve_model(
        source,
        inputs=list(map(parse_input, entry.input)),
        args=entry.args,
        weights=config_file.resolve_path(entry.weights) if entry.weights else None,
        results=results_directory,
        config=config_file.path,
    )
    if entry.name in (None, model.name):
        return model
    return replace(model, name=str(entry.name), builtin=False)


def _resolve_source_path(source: str, config_file: ConfigFile) -> str:
    """Return the MODEL argument `source` with its path, if it has one, made absolute."""
    module_name, colon, target = source.strip().rpartition(":")
    if not colon:
        is_name = is_builtin_model_name(target) or not Path(target).suffix
        return target if is_name else str(config_file.resolve_path(target))
    if module_name.lower().endswith(".py"):
        return f"{config_file.resolve_path(module_name)}:{target}"
    stem = module_name.replace(".", "/")
    candidate_paths = map(config_file.resolve_path, (f"{stem}.py", f"{stem}/__init__.py"))
    return f"{next(filter(is_file, candidate_paths), module_name)}:{target}"


@dataclass(frozen=True)
class DatasetRef:
    """A dataset's location and metadata, without its images."""

    source: str  # a built-in name or an absolute path
    image_shape: tuple[int, ...] | None  # as requested
    info: DatasetInfo | None = None  # None unless it was loaded
    error_message: str | None = None  # if loading failed

    @property
    def name(self) -> str:
        return self.info.name if self.info else Path(self.source).name

    @property
    def shape(self) -> tuple[tuple[int, ...], int] | None:
        """The image shape and the class count, if they are known."""
        if self.info is not None:
            return self.info.image_shape, len(self.info.classes)
        if builtin := find_builtin_dataset(self.source):
            return self.image_shape or builtin.image_shape, len(builtin.classes)
        return None


class DatasetResolver:
    """Loads each dataset once, which also adds it to the disk cache that the jobs read."""

    def __init__(
        self,
        config_file: ConfigFile,
        data_directories: Sequence[Path],
        can_download: bool,
        on_progress: LoadProgressCallback | None,
    ) -> None:
        self._config_file = config_file
        self._data_directories = [*data_directories, *config_file.data_directories]
        self._can_download = can_download
        self._on_progress = on_progress
        self._cache: dict[str, DatasetRef] = {}
        self.notes: list[str] = []

    def list_candidates(self, entry: DatasetEntry) -> list[DatasetRef]:
        """Return the entry's source and fallback, validated but not loaded."""
        image_shape = (
            validate_image_shape(parse_shape(str(entry.image_shape))) if entry.image_shape else None
        )
        candidates = []
        for source in filter(None, (entry.source, entry.fallback)):
            builtin, path = find_builtin_dataset(source), self._config_file.resolve_path(source)
            if not builtin and not path.exists():
                raise InputError(
                    f"'{source}' is not a built-in dataset, and {path} does not exist. "
                    + format_suggestion(source, BUILTIN_DATASETS)
                )
            candidates.append(DatasetRef(builtin.name if builtin else str(path), image_shape))
        if not candidates:
            raise InputError("A dataset must be a name or a path, not an empty string.")
        return candidates

    def resolve(self, entry: DatasetEntry, needs_images: bool) -> DatasetRef:
        """Load the entry's dataset, unless its shape is known and `needs_images` is false."""
        candidates = self.list_candidates(entry)
        preferred = candidates[0]
        if not needs_images and preferred.shape:
            return preferred
        if (cache_key := repr(candidates)) not in self._cache:
            dataset = self._cache[cache_key] = self._load_first_available(candidates)
            if dataset.source != preferred.source:
                self.notes.append(f"{preferred.name} was not found, so {dataset.name} is used.")
            if dataset.info:
                self.notes += [f"{dataset.name}: {note}" for note in dataset.info.notes]
        return self._cache[cache_key]

    def locate(self, entry: DatasetEntry) -> DatasetRef:
        """Fetch a built-in dataset. A path is not loaded, as each model decodes it differently."""
        preferred = self.list_candidates(entry)[0]
        is_builtin = find_builtin_dataset(preferred.source) is not None
        return self.resolve(entry, needs_images=True) if is_builtin else preferred

    def resolve_resolutions(
        self, entry: DatasetEntry, resolutions: Sequence[Resolution], needs_images: bool
    ) -> list[DatasetRef]:
        """Resolve `entry` at each of `resolutions`, or once at its own if there are none."""
        if not resolutions:
            return [self.resolve(entry, needs_images)]
        if not (image_shape := self.list_candidates(entry)[0].image_shape):
            original = self.resolve(entry, needs_images=False)  # for its channel count
            if original.shape is None:
                return [original]
            image_shape = original.shape[0]
        return [
            self.resolve(entry.model_copy(update={"image_shape": shape}), needs_images)
            for shape in ([image_shape[0], *resolution] for resolution in resolutions)
        ]

    def _load_first_available(self, candidates: list[DatasetRef]) -> DatasetRef:
        """Try the local copy of each candidate, and then a download of the first."""
        preferred = candidates[0]
        attempts = [(candidate, False) for candidate in candidates]
        if self._can_download:
            attempts.append((preferred, True))
        for candidate, should_download in attempts:
            try:
                dataset = load_dataset(
                    candidate.source,
                    self._data_directories,
                    image_shape=candidate.image_shape,
                    progress=self._on_progress,
                    download=should_download,
                )
                return replace(candidate, info=dataset.info)
            except InputError as error:
                if should_download or not isinstance(error, DatasetNotFoundError):
                    return replace(candidate, error_message=str(error))
        self.notes.append(f"{preferred.name} is not on this machine yet.")
        return preferred
