"""Checks that the subdirectories of a directory have no plausible role other than classes."""

import re
from statistics import median

from scnnbench.data.formats.directory_tree import (
    Directory,
    format_names,
    is_auxiliary_name,
    is_storage_name,
)
from scnnbench.data.splits import get_qualifier, parse_split_name, split_words
from scnnbench.errors import InputError

EXPECTED_FORMATS = (
    "Pass a directory with one subdirectory of images per class, images with a CSV file of "
    "labels, a CSV file of pixels, an .npz file or IDX files."
)
_ACQUISITION_NAME = re.compile(
    r"(batch|part|session|day|cam|camera|run|shard|chunk)[\W_]?\d+|(19|20)\d\d[\d\W_]*",
    re.IGNORECASE,
)


def build_ambiguity_error(directory: Directory, alternative: str, hint: str) -> InputError:
    return InputError(
        f"{directory.path} is ambiguous: its classes are {format_names(directory.children)}, "
        f"or {alternative}. {hint}"
    )


def check_class_structure(directory: Directory, for_training: bool) -> None:
    """Run the checks that also apply inside a training split."""
    classes = directory.children
    if len(classes) < (2 if for_training else 1):
        raise InputError(
            f"{directory.path} needs {'two' if for_training else 'one'} or more classes, and has "
            f"{len(classes)}. {EXPECTED_FORMATS}"
        )
    for name, child in classes.items():
        repeated_names = [
            subdirectory
            for subdirectory in child.children
            if subdirectory in classes
            and subdirectory != name
            and not subdirectory.isdigit()
            and not parse_split_name(subdirectory)
        ]
        if repeated_names:
            raise build_ambiguity_error(
                directory,
                f"'{name}' contains a copy or another part of {format_names(repeated_names)}",
                f"Move {child.path} out of the dataset, or pass it alone.",
            )
    # The same subdirectories under every class, as in color/{cat,dog} and gray/{cat,dog}.
    common_names = [
        subdirectory
        for subdirectory in next(iter(classes.values())).children
        if all(subdirectory in child.children for child in classes.values())
        and not (parse_split_name(subdirectory) or _ACQUISITION_NAME.fullmatch(subdirectory))
    ]
    if len(common_names) > 1:
        raise build_ambiguity_error(
            directory,
            f"they are {format_names(common_names)}, which each of those contains",
            "Pass one subdirectory, put the images directly in their class directories, or list "
            "them in a CSV file of labels.",
        )
    if all(map(is_storage_name, classes)):
        raise InputError(
            f"In {directory.path}, {format_names(classes)} are not class names, and no CSV file "
            f"labels the images. {EXPECTED_FORMATS}"
        )


def check_class_names(directory: Directory, is_project: bool) -> None:
    """Reject a top-level directory whose subdirectories may be splits or parts of a project."""
    classes = directory.children
    _reject_split_names(directory)
    has_auxiliary = any(map(is_auxiliary_name, classes))
    nested_names = [name for name, child in classes.items() if len(child.children) > 1]
    for name in nested_names:
        child = classes[name]
        is_dominant = len(nested_names) == 1 and len(child.images) >= 0.8 * len(directory.images)
        is_outlier = len(nested_names) == 1 and (is_project or has_auxiliary)
        if len(classes) > 1 and (is_storage_name(name) or is_dominant or is_outlier):
            raise build_ambiguity_error(
                directory,
                f"the dataset is '{name}', with the classes {format_names(child.children)}",
                f"Pass {child.path}, or put its images directly in it.",
            )
    sizes = [len(child.images) for name, child in classes.items() if not is_auxiliary_name(name)]
    for name in filter(is_auxiliary_name, classes):
        if is_project or not sizes or len(classes[name].images) < median(sizes) / 4:
            raise build_ambiguity_error(
                directory,
                f"'{name}' is a project directory and not a class",
                "Move it out of the dataset, or rename it if it is a class.",
            )


def _reject_split_names(directory: Directory) -> None:
    classes = directory.children
    splits = {name: split for name in classes if (split := parse_split_name(name))}
    train_qualifiers = {get_qualifier(name) for name in splits if splits[name] == "train"}
    held_out_names = [name for name in splits if splits[name] != "train"]
    if len(splits) == len(classes) and held_out_names:
        if train_qualifiers & set(map(get_qualifier, held_out_names)):
            raise InputError(
                f"{directory.path} has no class directories in its splits "
                f"{format_names(splits)}. {EXPECTED_FORMATS}"
            )
        if not any(map(get_qualifier, splits)):
            raise InputError(f"{directory.path} has no training directory. {EXPECTED_FORMATS}")
    for name in held_out_names:
        # `valid` beside `invalid`, and `test` beside `control`, are ordinary class names.
        is_split_name = not get_qualifier(name) and split_words(name) not in (["valid"], ["dev"])
        if get_qualifier(name) in train_qualifiers or (is_split_name and len(classes) > 2):
            raise build_ambiguity_error(
                directory,
                f"'{name}' is a {splits[name]} split",
                "Rename it if it is a class. Otherwise use train/CLASS and test/CLASS.",
            )
