"""The assignment of a dataset's classes to a model's outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scnnbench.backends.scoring.class_names import (
    IMAGENET_CLASS_COUNT,
    list_output_synsets,
    list_synonyms,
    load_imagenet_synsets,
    load_lemmas,
    normalize_name,
    parse_synset,
)
from scnnbench.errors import InputError

CLASSES_HINT = (
    "Pass --classes FILE with one line for each of the model's outputs, in their order, and spell "
    "the names as the dataset does."
)


@dataclass(frozen=True)
class ClassMatch:
    output_indices: list[int | None]  # for each class of the dataset; None if it has no output
    assumption: str | None = None  # describes the order, if the model's names did not give it


def match_classes(
    dataset_classes: Sequence[str],
    model_classes: Sequence[str] | None,
    output_count: int,
    unused_classes: Sequence[str] = (),
) -> ClassMatch:
    """Find the output that predicts each class of a dataset.

    Args:
        dataset_classes: The dataset's class names.
        model_classes: The name of each output, or None if the model has none.
        output_count: The number of logits.
        unused_classes: The classes without an image to score, which need no output.

    Returns:
        The output indices.

    Raises:
        InputError: A class matches no output or several, or two classes match the same output.

    Example:
        >>> match_classes(["dog", "Tabby_cat"], ["tabby, tabby cat", "ant", "dog"], 3)
        ClassMatch(output_indices=[2, 0], assumption=None)
    """
    if model_classes is None:
        return _match_unnamed_outputs(dataset_classes, output_count, unused_classes)
    indices = _parse_indices(dataset_classes, output_count)
    # 0..k-1 may number the dataset's own k classes, which need not be the model's first k.
    are_indices = indices and (len(indices) == output_count or max(indices) > len(indices))
    if are_indices and not any(name.isdecimal() for name in model_classes):
        return ClassMatch(list(indices), "The dataset's labels are read as output indices.")
    return ClassMatch(_match_names(dataset_classes, model_classes, unused_classes))


def _match_unnamed_outputs(
    classes: Sequence[str], output_count: int, unused_classes: Sequence[str]
) -> ClassMatch:
    prefix = "The model has no class names, so"
    if indices := _parse_indices(classes, output_count):
        return ClassMatch(list(indices), f"{prefix} the labels are read as output indices.")
    if output_count == IMAGENET_CLASS_COUNT and load_imagenet_synsets():
        names = [f"{synset} {load_lemmas()[synset]}" for synset in load_imagenet_synsets()]
        assumption = f"{prefix} its outputs are read as the ImageNet-1k classes."
        match_count = sum(map(bool, map(_OutputIndex(names).find_outputs, classes)))
        # Other classes can number 1,000 too.
        if len(classes) != output_count or match_count > output_count / 2:
            return ClassMatch(_match_names(classes, names, unused_classes), assumption)
    if len(classes) == output_count:
        order = _format_names(classes)
        assumption = f"{prefix} its outputs are read in the order of the dataset's: {order}."
        return ClassMatch(list(range(output_count)), assumption)
    raise InputError(
        f"The model has {output_count:,} outputs without class names, and the dataset has "
        f"{len(classes):,} classes: {_format_names(classes)}. {CLASSES_HINT}"
    )


def _parse_indices(classes: Sequence[str], output_count: int) -> list[int]:
    """Return the names as integers if they are distinct output indices, or else []."""
    indices = [int(name) for name in classes if name.isdecimal() and int(name) < output_count]
    return indices if len(set(indices)) == len(classes) else []


class _OutputIndex:
    """Looks up outputs by synset id, by exact name, and by synonym, in that order."""

    def __init__(self, names: Sequence[str]) -> None:
        self._synsets = list_output_synsets(names)
        self._indices: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for index, (name, synset) in enumerate(zip(names, self._synsets, strict=True)):
            synonyms = list_synonyms(name) | list_synonyms(synset or "")
            keys = [("synset", synset), ("exact", name), *(("synonym", text) for text in synonyms)]
            for key in keys:
                self._indices[key].append(index)

    def find_outputs(self, name: str) -> list[int]:
        synset = parse_synset(name)
        if synset is None:
            return self._indices["exact", name] or self._indices["synonym", normalize_name(name)]
        if indices := self._indices["synset", synset]:
            return indices
        # An output with another synset id is another class, even if a synonym is equal.
        candidates = {
            index for synonym in list_synonyms(name) for index in self._indices["synonym", synonym]
        }
        return sorted(index for index in candidates if self._synsets[index] is None)


def _match_names(
    dataset_classes: Sequence[str], model_classes: Sequence[str], unused_classes: Sequence[str]
) -> list[int | None]:
    output_index = _OutputIndex(model_classes)
    candidates = {name: output_index.find_outputs(name) for name in dataset_classes}
    used_classes = [name for name in dataset_classes if name not in unused_classes]
    if unknown_classes := [name for name in used_classes if not candidates[name]]:
        raise InputError(_describe_unknown_classes(unknown_classes, model_classes))
    classes_by_output: dict[int, str] = {}
    for name in used_classes:
        index, *other_indices = candidates[name]
        if other_indices:
            outputs = [f"{index} ({model_classes[index]})" for index in candidates[name]]
            raise InputError(
                f"The class '{name}' matches several outputs: {_format_names(outputs)}. "
                + CLASSES_HINT
            )
        if index in classes_by_output:
            raise InputError(
                f"The classes '{classes_by_output[index]}' and '{name}' both match output {index} "
                f"({model_classes[index]}). {CLASSES_HINT}"
            )
        classes_by_output[index] = name
    for name in unused_classes:
        if len(candidates[name]) == 1:
            classes_by_output.setdefault(candidates[name][0], name)
    outputs_by_class = {name: index for index, name in classes_by_output.items()}
    return [outputs_by_class.get(name) for name in dataset_classes]


def _describe_unknown_classes(unknown_classes: list[str], model_classes: Sequence[str]) -> str:
    message = (
        f"The dataset has classes that the model does not predict: {_format_names(unknown_classes)}"
        f". The model's classes are {_format_names(model_classes)}. {CLASSES_HINT}"
    )
    if all(name.isdecimal() for name in unknown_classes):
        message += f" If the labels are output indices, list 0 to {len(model_classes) - 1}."
    if any(map(parse_synset, [*unknown_classes, *model_classes])) and not load_lemmas():
        message += " To match ImageNet synset ids with names, install scnnbench[hub]."
    return message


def _format_names(names: Sequence[str], limit: int = 10) -> str:
    separator = "; " if any("," in name for name in names[:limit]) else ", "
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + remainder
