import numpy as np
import pytest

from scnnbench.backends.scoring import class_matching
from scnnbench.backends.scoring.class_matching import match_classes
from scnnbench.backends.scoring.class_names import load_imagenet_synsets, load_lemmas
from scnnbench.backends.scoring.logits import find_logits_output
from scnnbench.backends.scoring.scores import check_assumed_order, rank_outputs
from scnnbench.backends.workers.config import Reference
from scnnbench.errors import InputError
from scnnbench.evaluator.prediction import to_probabilities

SYNSETS = load_imagenet_synsets()
LEMMAS = [load_lemmas()[synset] for synset in SYNSETS]
FIRST_SYNONYMS = [lemma.partition(",")[0] for lemma in LEMMAS]
PETS = ["dog", "cat", "Guinea pig"]


@pytest.mark.parametrize("names", [SYNSETS, LEMMAS, FIRST_SYNONYMS, None])
def test_imagenet_classes_match_in_every_notation(names):
    classes = ["n01440764", "English_springer", "chainsaw", "n02085620-Chihuahua", "n03126707"]
    assert match_classes(classes, names, 1000).output_indices == [0, 217, 491, 151, 517]
    assert match_classes(SYNSETS[::-1], names, 1000).output_indices == list(range(999, -1, -1))


def test_reordered_imagenet_names_are_not_matched_by_index():
    names = [LEMMAS[1], LEMMAS[0], *LEMMAS[2:]]
    assert match_classes(SYNSETS[:3], names, 1000).output_indices == [1, 0, 2]


@pytest.mark.parametrize(
    ("classes", "names", "output_count", "expected", "is_assumed"),
    [
        (["cat", "guinea_pig"], PETS, 3, [1, 2], False),
        (["a", "A"], ["A", "a"], 2, [1, 0], False),
        (["1", "2"], ["2", "7", "1"], 3, [2, 0], False),
        (["0", "1", "2"], PETS, 3, [0, 1, 2], True),
        (["0", "217"], LEMMAS, 1000, [0, 217], True),
        (["0", "10", "2"], None, 11, [0, 10, 2], True),
        (["1", "2", "3"], None, 3, [0, 1, 2], True),
        (["ant", "bee"], None, 2, [0, 1], True),
    ],
)
def test_classes_match(classes, names, output_count, expected, is_assumed):
    match = match_classes(classes, names, output_count)
    assert (match.output_indices, match.assumption is not None) == (expected, is_assumed)


def test_class_without_images_needs_no_output():
    match = match_classes(["ant", "cat", "dog"], PETS, 3, unused_classes=["ant", "dog"])
    assert match.output_indices == [None, 1, 0]


@pytest.mark.parametrize(
    ("classes", "names", "output_count", "message"),
    [
        (["cat", "cow", "dog"], PETS, 3, "does not predict: cow"),
        (["crane", "tench"], LEMMAS, 1000, r"134 \(crane\), 517 \(crane\)"),
        (["Cardigan", "tench"], LEMMAS, 1000, "several outputs"),
        (["tench", "n01440764"], LEMMAS, 1000, "both match output 0"),
        (["0", "1", "2"], LEMMAS, 1000, "If the labels are output indices"),
        (["ant", "bee"], None, 3, "3 outputs without class names"),
        (["airplane", "truck"], None, 1000, "does not predict"),
    ],
)
def test_impossible_or_ambiguous_match_is_rejected(classes, names, output_count, message):
    with pytest.raises(InputError, match=message) as error:
        match_classes(classes, names, output_count)
    assert "--classes FILE" in str(error.value)


def test_synset_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setattr(class_matching, "load_lemmas", dict)
    with pytest.raises(InputError, match=r"scnnbench\[hub\]"):
        match_classes(["n01440764"], PETS, 3)


def test_assumed_order_is_rejected_if_another_fits_better():
    labels = np.arange(90) % 3
    check_assumed_order(labels, labels, "")
    check_assumed_order(labels, np.random.default_rng(0).integers(0, 3, 90), "")
    with pytest.raises(InputError, match=r"33\.3%, but another order gives 100\.0%"):
        check_assumed_order(labels, np.array([1, 0, 2])[labels], "")


def test_ranks_break_ties_like_argmax():
    logits = np.array([[1.0, 1, 0], [1, 1, 0], [0, -np.inf, 2]])
    assert rank_outputs(logits, np.array([0, 1, 1])).tolist() == [0, 1, 2]


def test_logits_output_is_identified_or_rejected():
    def build_reference(*shapes, dtype="f", logits_index=None):
        outputs = [np.zeros(shape, "f") for shape in shapes]
        return Reference([np.zeros((2, 3, 4, 4), dtype)], outputs, "", None, logits_index)

    assert find_logits_output(build_reference((2, 64), (2, 3, 1, 1)), PETS).index == 1
    assert find_logits_output(build_reference((2, 3), (2, 3), logits_index=1), None).index == 1
    for reference, names, message in [
        (build_reference((2, 64), (2, 3)), None, "64 and 3 values"),
        (build_reference((2, 4)), PETS, "4 outputs, but 3 class names"),
        (build_reference((2, 1)), None, "two or more classes"),
        (build_reference((2, 3, 4, 4)), PETS, "not 2×3×4×4"),
        (build_reference((2, 3), dtype="uint8"), PETS, "not uint8"),
    ]:
        with pytest.raises(InputError, match=message):
            find_logits_output(reference, names)


def test_softmax_is_applied_once():
    probabilities = np.array([[0.7, 0.2, 0.1]])
    for scores in (probabilities, np.log(probabilities), np.log(probabilities) + 1000):
        assert to_probabilities(scores, "fp32") == pytest.approx(probabilities)
