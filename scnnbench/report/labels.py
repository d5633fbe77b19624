"""Display labels that distinguish the models, weights, datasets and machines of a record set."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scnnbench.report.dataset_families import label_dataset_families
from scnnbench.report.formatting import format_changed_settings
from scnnbench.report.queries import (
    get_dataset,
    get_image_shape,
    get_training_device_name,
    get_weights_identity,
    group_by,
)
from scnnbench.report.seed_groups import compute_experiment_key
from scnnbench.results.records import DatasetInfo, ModelInfo, Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord
from scnnbench.system.schema import MachineInfo

_ModelKey = tuple[str, str, int | None]  # name, digest and class count


class Labeler:
    """Labels the given records. A name gets a suffix only if it would otherwise be ambiguous.

    Machines are lettered by their order in `all_records`, which includes `records`.
    """

    def __init__(self, records: Sequence[Record], all_records: Sequence[Record]) -> None:
        models_by_name = group_by((record.model for record in records), lambda model: model.name)
        self._varying_args = {
            name: _list_varying_args(models) for name, models in models_by_name.items()
        }
        self._model_labels: dict[_ModelKey, str] = {}
        for name, models in models_by_name.items():
            self._model_labels |= _label_models(models, self._varying_args[name])
        datasets = filter(None, map(get_dataset, records))
        self._datasets_by_name = group_by(
            {(info.name, info.digest): info for info in datasets}.values(), lambda info: info.name
        )
        self._family_labels = label_dataset_families(records)
        machine_keys = dict.fromkeys(_get_machine_key(record.machine) for record in all_records)
        self._machine_labels = {key: _to_letters(index) for index, key in enumerate(machine_keys)}
        self._weights_labels = self._build_weights_labels(records)

    def format_model(self, record: Record) -> str:
        """Return the model's name, with what distinguishes it from others of that name."""
        return self._model_labels[_get_model_key(record.model)]

    def list_varying_args(self, record: Record) -> list[str]:
        """Return the arguments that differ between the models with the name of the record's."""
        return self._varying_args[record.model.name]

    def format_model_with_weights(self, record: Record) -> str:
        """Return the model's label, followed by the run or file that its weights came from."""
        label = self.format_model(record)
        if run_id := record.model.run_id:
            return f"{label} (run {run_id.rpartition('-')[2]})"
        weights_label = self._weights_labels.get((label, get_weights_identity(record)))
        return f"{label} ({weights_label})" if weights_label else label

    def format_dataset(self, dataset: DatasetInfo) -> str:
        """Return the name, with the image shape or the digest if other datasets share it."""
        namesakes = self._datasets_by_name[dataset.name]
        shapes = {info.image_shape for info in namesakes}
        if len(set(map(self.format_dataset_family, namesakes))) > 1:
            return f"{dataset.name} ({dataset.digest[:6]})"
        shape_text = "×".join(map(str, dataset.image_shape))
        return f"{dataset.name} at {shape_text}" if len(shapes) > 1 else dataset.name

    def format_dataset_family(self, dataset: DatasetInfo) -> str:
        """Return a label that a dataset has at every resolution."""
        return self._family_labels[dataset.name, dataset.digest]

    def format_machine(self, record: Record) -> str:
        """Return A, B, …, in order of each machine's oldest record."""
        return self._machine_labels[_get_machine_key(record.machine)]

    def format_hardware(self, record: ProfileRecord | TrainRecord) -> str:
        """Return the machine's label and the name of the CPU or GPU."""
        if isinstance(record, TrainRecord):
            name = get_training_device_name(record)
        else:
            name = record.machine.cpu if record.device == "cpu" else record.conditions.device_name
        return f"machine {self.format_machine(record)}, {name}"

    def format_experiments(self, runs: Sequence[TrainRecord]) -> list[str]:
        """Return each run's model label, with the attributes needed to distinguish `runs`."""
        labels = [self.format_model_with_weights(run) for run in runs]
        suffix_formatters: list[Callable[[TrainRecord], str]] = [
            lambda run: f"{run.recipe} recipe",
            format_changed_settings,
            lambda run: run.precision,
            get_training_device_name,
            lambda run: compute_experiment_key(run)[:6],
        ]
        return add_distinguishing_suffixes(runs, labels, suffix_formatters)

    def _build_weights_labels(self, records: Sequence[Record]) -> dict[tuple[str, str | None], str]:
        """Map (model label, weights identity) to the first file name, with a digest if needed."""
        file_names: dict[tuple[str, str | None], str] = {}
        for record in records:
            if record.model.weights and not record.model.run_id:
                key = self.format_model(record), get_weights_identity(record)
                file_names.setdefault(key, record.model.weights)
        counts = Counter((model, name) for (model, _), name in file_names.items())
        return {
            (model, identity): f"{name}, {str(identity)[:8]}" if counts[model, name] > 1 else name
            for (model, identity), name in file_names.items()
        }


def format_with_shapes(
    records: Sequence[Record], format_label: Callable[[Record], str]
) -> list[str]:
    """Return each record's label, with its image shape if the label occurs with several."""
    pairs = [(format_label(record), get_image_shape(record)) for record in records]
    shape_counts = Counter(label for label, _ in set(pairs))
    return [f"{label} at {shape}" if shape_counts[label] > 1 else label for label, shape in pairs]


def add_distinguishing_suffixes[T](
    items: Sequence[T], labels: Sequence[str], suffix_formatters: Sequence[Callable[[T], str]]
) -> list[str]:
    """Return the items' `labels`, extended by each suffix that tells equal labels apart."""
    labels = list(labels)
    for format_suffix in suffix_formatters:
        for indices in group_by(range(len(items)), labels.__getitem__).values():
            suffixes = {index: format_suffix(items[index]) for index in indices}
            if len(set(suffixes.values())) > 1:
                for index, suffix in suffixes.items():
                    labels[index] = ", ".join(filter(None, (labels[index], suffix)))
    return labels


def _get_model_key(model: ModelInfo) -> _ModelKey:
    return model.name, model.digest, model.classes


def _list_varying_args(models: Sequence[ModelInfo]) -> list[str]:
    args_list = {model.digest: model.args for model in models}.values()
    names = dict.fromkeys(name for args in args_list for name in args)
    return [name for name in names if len({_format_arg(args, name) for args in args_list}) > 1]


def _format_arg(args: Mapping[str, Any], name: str) -> str:
    return f"{name}={args[name]}" if name in args else f"default {name}"


def _label_models(models: Sequence[ModelInfo], varying_args: list[str]) -> dict[_ModelKey, str]:
    """Label models of one name by their arguments, digest and class count, where those differ."""
    args_texts = {
        model.digest: ", ".join(_format_arg(model.args, name) for name in varying_args)
        for model in models
    }
    digest_counts = Counter(args_texts.values())
    has_several_class_counts = len({model.classes for model in models} - {None}) > 1
    labels = {}
    for name, digest, classes in set(map(_get_model_key, models)):
        suffixes = [
            args_texts[digest],
            digest[:6] if digest_counts[args_texts[digest]] > 1 else "",
            f"{classes} classes" if has_several_class_counts and classes else "",
        ]
        suffix = ", ".join(filter(None, suffixes))
        labels[name, digest, classes] = f"{name} ({suffix})" if suffix else name
    return labels


def _get_machine_key(machine: MachineInfo) -> tuple[str, ...]:
    return machine.id, machine.cpu, *machine.gpus


def _to_letters(index: int) -> str:
    """Convert 0, 25, 26 to A, Z, AA."""
    return (_to_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
