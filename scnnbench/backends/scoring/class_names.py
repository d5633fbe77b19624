"""The aliases of a class name: its normalized form, its synonyms and its ImageNet synset id."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

from scnnbench.models.hub.imagenet import read_synset_names, read_synsets

IMAGENET_CLASS_COUNT = 1000
# Published lists of the ImageNet-1k names differ in a few entries, such as "crane bird".
_MIN_IMAGENET_AGREEMENT = 0.9
_SYNSET_PREFIX = re.compile(r"(n\d{8})(?:[\W_]+|$)")


def normalize_name(name: str) -> str:
    """Return `name` in lowercase, without spaces, underscores, hyphens and apostrophes."""
    return re.sub(r"[\s_\-'’]+", "", unicodedata.normalize("NFKC", name).casefold())


def parse_synset(name: str) -> str | None:
    """Return the WordNet id in a name such as `n02085620` or `n02085620-Chihuahua`."""
    match = _SYNSET_PREFIX.match(name)
    return match[1] if match else None


def list_synonyms(name: str) -> set[str]:
    """Return the normalized name and its comma-separated parts, including those of its synset."""
    texts = [name]
    if synset := parse_synset(name):
        texts = [_SYNSET_PREFIX.sub("", name, count=1), load_lemmas().get(synset, "")]
    return {normalize_name(part) for text in texts for part in (text, *text.split(","))} - {""}


def list_output_synsets(names: Sequence[str]) -> list[str | None]:
    """Return each output's synset id. In a list of the ImageNet-1k classes in their standard
    order, the index identifies the synset, which distinguishes the two classes named "crane"."""
    synsets = list(map(parse_synset, names))
    if len(names) != IMAGENET_CLASS_COUNT or any(synsets) or not load_imagenet_synsets():
        return synsets
    standard_synonyms = list(map(list_synonyms, load_imagenet_synsets()))
    synonyms = list(map(list_synonyms, names))
    agrees = [bool(own & other) for own, other in zip(synonyms, standard_synonyms, strict=True)]
    if sum(agrees) < _MIN_IMAGENET_AGREEMENT * len(names):
        return synsets
    all_synonyms: set[str] = set().union(*standard_synonyms)
    return [
        synset if agrees[index] or not synonyms[index] & all_synonyms else None
        for index, synset in enumerate(load_imagenet_synsets())
    ]


@cache
def load_imagenet_synsets() -> list[str]:
    """Return the ids of the ImageNet-1k classes in their standard order, or [] without timm."""
    return read_synsets(IMAGENET_CLASS_COUNT)


@cache
def load_lemmas() -> dict[str, str]:
    """Return the comma-separated names of each ImageNet-21k synset, or {} without timm."""
    return read_synset_names()
