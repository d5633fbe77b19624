"""ImageNet's class names, from timm's data files. Importing timm itself would import torch."""

import importlib.util
from pathlib import Path

# As in timm.data.imagenet_info, which infers the subset from the class count.
_SYNSET_FILES = {
    1000: "imagenet_synsets.txt",
    11221: "imagenet21k_miil_synsets.txt",
    11821: "imagenet12k_synsets.txt",
    21841: "imagenet22k_synsets.txt",
    21842: "imagenet22k_ms_synsets.txt",
    21843: "imagenet21k_goog_synsets.txt",
}


def read_synsets(class_count: int) -> list[str]:
    """Return the WordNet ids of the subset with `class_count` classes, or [] if there is none."""
    return _read_lines(_SYNSET_FILES[class_count]) if class_count in _SYNSET_FILES else []


def read_synset_names() -> dict[str, str]:
    """Return the name of each WordNet id, such as "tench, Tinca tinca" for n01440764.

    The result is empty if timm is not installed.
    """
    return dict(line.split("\t", 1) for line in _read_lines("imagenet_synset_to_lemma.txt"))


def list_imagenet_classes(class_count: int) -> list[str] | None:
    """Return the names of the ImageNet subset with `class_count` classes, if there is one."""
    names = read_synset_names()
    return [names[synset] for synset in read_synsets(class_count)] or None


def _read_lines(file_name: str) -> list[str]:
    spec = importlib.util.find_spec("timm")
    if spec is None or spec.origin is None:
        return []
    path = Path(spec.origin).parent / "data" / "_info" / file_name
    return path.read_text(encoding="utf-8").splitlines()
