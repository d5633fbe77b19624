"""Matching the outputs of pretrained weights to a dataset's classes by name."""

from collections import defaultdict
from collections.abc import Sequence

from scnnbench.backends.scoring.class_names import list_synonyms


def match_classes(old_names: Sequence[str], new_names: Sequence[str]) -> dict[int, int]:
    """Match the classes of a dataset to those of trained weights.

    Names are compared exactly, then case-insensitively, then by an unambiguous synonym. If the
    class counts are equal, the remaining names are treated as renamed and paired in order.

    Args:
        old_names: The classes that the weights were trained on.
        new_names: The dataset's classes.

    Returns:
        The index in `old_names` for each index in `new_names` that has a match.

    Example:
        >>> match_classes(["cat", "dog"], ["ant", "Cat", "dog"])
        {2: 1, 1: 0}
    """
    old_indices: dict[int, int] = {}
    unmatched = dict(enumerate(old_names))
    for normalize in (str, str.casefold):
        index_by_name = {normalize(name): index for index, name in unmatched.items()}
        for index, name in enumerate(new_names):
            if index not in old_indices and normalize(name) in index_by_name:
                old_indices[index] = index_by_name.pop(normalize(name))
                del unmatched[old_indices[index]]
    indices_by_synonym = defaultdict(set)
    for old_index, name in unmatched.items():
        for synonym in list_synonyms(name):
            indices_by_synonym[synonym].add(old_index)
    for index, name in enumerate(new_names):
        candidates = set().union(*(indices_by_synonym[synonym] for synonym in list_synonyms(name)))
        if index not in old_indices and len(candidates) == 1 and candidates <= unmatched.keys():
            old_indices[index] = candidates.pop()
            del unmatched[old_indices[index]]
    if len(old_names) == len(new_names):
        renamed_indices = [index for index in range(len(new_names)) if index not in old_indices]
        old_indices.update(zip(renamed_indices, unmatched, strict=True))
    return old_indices
