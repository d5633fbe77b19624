"""Inferring splits and classes from the structure of an image directory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from scnnbench.data.formats.class_directories import (
    EXPECTED_FORMATS,
    build_ambiguity_error,
    check_class_names,
    check_class_structure,
)
from scnnbench.data.formats.directory_tree import (
    Directory,
    format_names,
    is_auxiliary_image,
    is_auxiliary_name,
    is_storage_name,
)
from scnnbench.data.formats.layout import Layout, get_class_index
from scnnbench.data.source import ARCHIVE_SUFFIXES, SourceFile, is_image
from scnnbench.data.splits import get_qualifier, parse_split_name, split_words
from scnnbench.errors import InputError

_UNLABELLED_NAMES = ("images", "unknown", "unlabeled", "unlabelled")
_PROJECT_SUFFIXES = (".py", ".ipynb", ".toml")


def find_layout(files: list[SourceFile], root: Path, for_training: bool = True) -> Layout:
    """Assign each image to a split and a class, or raise InputError if that is ambiguous.

    Without `for_training`, one class is enough, and so are held-out splits.
    """
    images = list(filter(is_image, files))
    if not images:
        if archives := [
            file.path for file in files if file.path.lower().endswith(ARCHIVE_SUFFIXES)
        ]:
            raise InputError(f"{root} contains the archive {archives[0]}. Pass it, or extract it.")
        raise InputError(f"{root} contains no dataset. {EXPECTED_FORMATS}")
    dataset_root = _find_dataset_directory(Directory(str(root), 0, images))
    if not for_training:
        dataset_root = _find_test_directory(dataset_root) or dataset_root
    is_project = any(
        len(file.parts) == dataset_root.depth + 1 and file.parts[-1].endswith(_PROJECT_SUFFIXES)
        for file in files
    )
    directories = _find_top_level_splits(dataset_root, for_training) or _find_splits_in_classes(
        dataset_root, is_project, for_training
    )
    class_indices = {name: index for index, name in enumerate(directories["train"].children)}
    splits = {}
    for split, directory in directories.items():
        labelled = [
            (get_class_index(name, class_indices, child.images[0].path), child)
            for name, child in directory.children.items()
        ]
        labelled.sort(key=lambda pair: pair[0])
        splits[split] = [(file, label) for label, child in labelled for file in child.images]
    return Layout(splits, list(class_indices))


def _find_dataset_directory(root: Directory) -> Directory:
    """Locate the dataset in `root`, which may be an archive's wrapper or a project directory."""
    root = root.skip_wrappers()
    candidates = list(_iterate_split_datasets(root))
    if len(candidates) > 1:
        raise build_ambiguity_error(
            root,
            f"it contains several datasets: {format_names(child.path for child in candidates)}",
            "Pass one of them, or use train/CLASS and test/CLASS.",
        )
    if candidates:
        dataset = candidates[0]
        paths = {file.path for file in dataset.images}
        other_count = sum(
            file.path not in paths and not is_auxiliary_image(file, root.depth)
            for file in root.images
        )
        if other_count >= len(paths) / 4:
            raise build_ambiguity_error(
                root,
                f"the dataset is {dataset.path}, without the other {other_count:,} images",
                "Pass that directory, or move it out of the dataset.",
            )
        return dataset
    names = [name for name in root.children if not is_auxiliary_name(name)]
    if len(names) == 1 and is_storage_name(names[0]) and root.children[names[0]].children:
        return _find_dataset_directory(root.children[names[0]])
    return root


def _find_test_directory(directory: Directory) -> Directory | None:
    """Return the test split of a directory that has only a test and a validation split."""
    splits = {parse_split_name(name): child for name, child in directory.children.items()}
    is_held_out = len(directory.children) == 2 and splits.keys() == {"test", "validation"}
    if is_held_out and splits["test"].children.keys() & splits["validation"].children.keys():
        return splits["test"]
    return None


def _iterate_split_datasets(directory: Directory) -> Iterator[Directory]:
    """Yield the outermost directories with a training split of classes and a held-out split."""
    train_names = _list_train_names(directory)
    if any(
        len(directory.children[name].skip_wrappers().children) > 1
        and _list_held_out_names(directory, name)
        for name in train_names
    ):
        yield directory
    else:
        for child in directory.children.values():
            yield from _iterate_split_datasets(child)


def _list_train_names(directory: Directory) -> list[str]:
    """A split contains class directories. `train` of images, or of splits, is a class."""
    return [
        name
        for name, child in directory.children.items()
        if parse_split_name(name) == "train"
        and any(
            get_qualifier(subdirectory) or not parse_split_name(subdirectory)
            for subdirectory in child.skip_wrappers().children
        )
    ]


def _list_held_out_names(directory: Directory, train_name: str) -> list[str]:
    """A held-out split is named like the training split, or contains one of its classes."""
    classes = {name.casefold() for name in directory.children[train_name].skip_wrappers().children}
    return [
        name
        for name, child in directory.children.items()
        if parse_split_name(name) in ("test", "validation")
        and (
            get_qualifier(name) <= get_qualifier(train_name)
            or any(
                subdirectory.casefold() in classes
                for subdirectory in child.skip_wrappers().children
            )
        )
    ]


def _find_top_level_splits(
    dataset_root: Directory, for_training: bool
) -> dict[str, Directory] | None:
    """Read the layout SPLIT/CLASS, or CLASS beside test/CLASS."""
    train_names = _list_train_names(dataset_root)
    if train_names:
        held_out_names = _list_held_out_names(dataset_root, train_names[0])
        train = dataset_root.children[train_names[0]].skip_wrappers()
        others = [name for name in dataset_root.children if name not in train_names]
        if not held_out_names and not all(map(is_auxiliary_name, others)):
            raise build_ambiguity_error(
                dataset_root,
                f"'{train_names[0]}' is a split with the classes {format_names(train.children)}",
                "Name the other split 'test', or pass the training directory alone.",
            )
    else:
        held_out_names = [
            name
            for name, child in dataset_root.children.items()
            if parse_split_name(name) in ("test", "validation")
            and child.children
            and all(
                subdirectory in dataset_root.children and not parse_split_name(subdirectory)
                for subdirectory in child.children
            )
        ]
        if not held_out_names:
            return None
        class_directories = (
            dataset_root.children[name]
            for name in dataset_root.children
            if name not in held_out_names
        )
        train = replace(
            dataset_root, images=[file for child in class_directories for file in child.images]
        )
    check_class_structure(train, for_training)
    names_by_split: dict[str, str] = {}
    for name in (*train_names, *held_out_names):
        split = str(parse_split_name(name))
        if (other := names_by_split.setdefault(split, name)) != name:
            raise InputError(
                f"{dataset_root.path} has two {split} directories, '{other}' and '{name}'."
            )
    directories = {"train": train}
    for name in held_out_names:
        directory = dataset_root.children[name]
        if train.children.keys().isdisjoint(directory.children):
            directory = directory.skip_wrappers()
        if not _is_unlabelled(directory, train):
            directories[str(parse_split_name(name))] = directory
    return directories


def _is_unlabelled(directory: Directory, train: Directory) -> bool:
    """Test for a competition's test images: in no subdirectory, or in one such as `unknown`."""
    return all(
        name not in train.children and (parse_split_name(name) or name.lower() in _UNLABELLED_NAMES)
        for name in directory.children
    )


def _find_splits_in_classes(
    dataset_root: Directory, is_project: bool, for_training: bool
) -> dict[str, Directory]:
    """Read the layout CLASS, or CLASS/SPLIT."""
    splits_by_class = {
        name: _classify_subdirectories(dataset_root, name) for name in dataset_root.children
    }
    split_classes = [
        name for name, splits in splits_by_class.items() if set(splits.values()) - {"train"}
    ]
    is_consistent = len(split_classes) > 1 or all(splits_by_class.values())
    images_by_split: dict[str, list[SourceFile]] = defaultdict(list)
    for class_name, child in dataset_root.children.items():
        splits = splits_by_class[class_name]
        has_train = "train" in splits.values() or len(splits) == len(child.children)
        if class_name in split_classes and not (is_consistent and has_train):
            name = next(name for name in splits if splits[name] != "train")
            raise InputError(
                f"{child.path}/{name} is ambiguous: it is a {splits[name]} split, or ordinary "
                f"images of the class '{class_name}'. Give every class a train and a test "
                "directory, or rename it."
            )
        images_by_split["train"] += child.direct_images
        for name, subdirectory in child.children.items():
            images_by_split[splits.get(name, "train")] += subdirectory.images
    directories = {
        split: replace(dataset_root, images=files) for split, files in images_by_split.items()
    }
    if not split_classes:
        check_class_names(dataset_root, is_project)
    check_class_structure(dataset_root, for_training)
    if for_training and len(directories["train"].children) < 2:
        raise InputError(f"{dataset_root.path} needs training images of two or more classes.")
    return directories


def _classify_subdirectories(dataset_root: Directory, class_name: str) -> dict[str, str]:
    """Map the subdirectories of a class that are splits to their split.

    `test`, `cat_test` in `cat`, and `seg_test` beside `seg_train` are splits; `test_flight` is not.
    """
    class_words = {word.removesuffix("s") for word in split_words(class_name)}
    splits = {
        name: split
        for name in dataset_root.children[class_name].children
        if (split := parse_split_name(name))
    }
    return {
        name: split
        for name, split in splits.items()
        if all(word.removesuffix("s") in class_words for word in get_qualifier(name))
        or any(
            get_qualifier(other) == get_qualifier(name) and splits[other] != split
            for other in splits
        )
    }
