"""The papers' claims about accuracy and convergence."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from scnnbench.report.reproduction import papers
from scnnbench.report.reproduction.datasets import get_original_dataset
from scnnbench.report.reproduction.runs import PaperRuns
from scnnbench.report.reproduction.verdicts import (
    NOT_COMPARABLE,
    NOT_REPRODUCED,
    NOT_RUN,
    VERDICTS_BY_SIGN,
    Claim,
    DecisionRule,
    get_interval_sign,
)
from scnnbench.report.seed_groups import AccuracyDifference, SeedGroup
from scnnbench.report.statistics import SIGNIFICANCE_LEVEL
from scnnbench.tables.table import Row

# Fixed, and below the papers' final accuracies: targets chosen from the curves could be biased.
CONVERGENCE_TARGETS = {
    "mnist": (0.990, 0.992, 0.993),
    "fashion-mnist": (0.910, 0.920, 0.925),
    "cifar10": (0.70, 0.75, 0.80),
}

ACCURACY_RULE = DecisionRule(
    "accuracy",
    "Our value is the mean test accuracy over seeds after the last epoch, with the test set's 95% "
    "Wilson interval. Reproduced: it is at least the paper's value. Within noise: it is lower, and "
    "the interval contains the paper's value. Not reproduced: the entire interval is lower. Not "
    "comparable: the paper gives no value. The best epoch is not used.",
)
CURVE_GAP_RULE = DecisionRule(
    "curve gap",
    "For the two variants on CIFAR-10, the paper gives only their accuracy gap to scnnb, averaged "
    "over all epochs. Reproduced: our gap is at least as large. Within noise: it is smaller by "
    "less than the two sampling errors added in quadrature. Otherwise not reproduced.",
)
PAIRED_TEST_RULE = DecisionRule(
    "paired test",
    "The last epoch's predictions are compared per image with the exact sign-flip test. With one "
    "seed per model this is McNemar's exact test, and applies only to those two trained networks. "
    "With at least two seeds per model, p is the larger of that test's and Welch's t-test's on the "
    "seeds. Reproduced: higher, with p < 0.05. Not reproduced: lower, with p < 0.05. Otherwise "
    "within noise.",
)
CONVERGENCE_RULE = DecisionRule(
    "convergence",
    "Our value is the first epoch at which test accuracy reaches each of three fixed targets, as "
    "the mean over seeds, or 'never' if a seed does not reach it. Reproduced: with batch norm, at "
    "least one epoch earlier for two or more targets, and at least one epoch later for none. Not "
    "reproduced: the reverse. Not comparable: neither model reaches any target. Otherwise within "
    "noise. With one seed per model, the verdict applies only to those two runs.",
)
BEST_OF_FOUR_RULE = DecisionRule(
    "best of four",
    "The paired test of icnn against each other case. Reproduced: higher than all three, each "
    "with p < 0.05. Not reproduced: lower than any, with p < 0.05 / 3. Otherwise within noise.",
)

_Evaluator = Callable[..., tuple[str, str]]  # seed groups -> (measured value, verdict)


def evaluate_accuracy_claims(runs: PaperRuns) -> Iterator[Claim]:
    def build_claim(
        template: str,
        rule: DecisionRule,
        published_value: str,
        models: Sequence[str],
        dataset: str,
        evaluate: _Evaluator,
    ) -> Claim:
        dataset = runs.choose_dataset(models, dataset)
        text = template.format(dataset=dataset)
        groups = {model: group for model in models if (group := runs.find_group(model, dataset))}
        if missing_models := [model for model in models if model not in groups]:
            return Claim(text, rule, published_value, f"no run of {', '.join(missing_models)}")
        measured_value, verdict = evaluate(*groups.values())
        if dataset == papers.CIFAR10_JPEG:
            verdict = NOT_COMPARABLE
        for model, group in groups.items():
            if group.collapse_remark:
                measured_value += f"; {model} {group.collapse_remark}"
        records = [run for group in groups.values() for run in group.runs]
        return Claim(text, rule, published_value, measured_value, verdict, records)

    for (model, dataset), accuracy in papers.PUBLISHED_ACCURACY.items():
        if dataset == "cifar10" and model in papers.PUBLISHED_CIFAR10_GAP:
            template = f"{model} is less accurate than scnnb on {{dataset}}"
            value = f"{100 * papers.PUBLISHED_CIFAR10_GAP[model]:.2f} points"
            models = ["scnnb", model]
            yield build_claim(template, CURVE_GAP_RULE, value, models, dataset, _evaluate_curve_gap)
        else:
            template = f"{model} on {{dataset}}"
            value = f"{accuracy:.2%}" if accuracy else "no value"
            yield build_claim(template, ACCURACY_RULE, value, [model], dataset, _evaluate_accuracy)

    ablations = [
        ("scnnb", baseline, dataset)
        for dataset in papers.SCNNB_DATASETS
        for baseline in ("scnnb-a", "scnnb-b")
    ]
    for model, baseline, dataset in [*ablations, ("icnn-bn", "icnn-base", "mnist")]:
        models = [model, baseline]
        high, low = (get_published_accuracy(name, dataset) for name in models)
        value = f"{100 * (high - low):+.2f} points" if high and low else "higher"
        template = f"Batch norm raises accuracy: {model} over {baseline} on {{dataset}}"
        yield build_claim(template, PAIRED_TEST_RULE, value, models, dataset, _evaluate_difference)

    template = "Batch norm speeds convergence: scnnb before scnnb-b on {dataset}"
    models = ["scnnb", "scnnb-b"]
    for dataset in papers.SCNNB_DATASETS:
        yield build_claim(
            template, CONVERGENCE_RULE, "earlier", models, dataset, _evaluate_convergence
        )

    template = "Augmentation with batch norm is the best of the four cases"
    models = list(reversed(papers.ICNN_CASES))
    yield build_claim(template, BEST_OF_FOUR_RULE, "highest", models, "mnist", _evaluate_best_case)


def get_published_accuracy(model: str, dataset: str) -> float | None:
    return papers.PUBLISHED_ACCURACY.get((model, get_original_dataset(dataset)))


def meets_target(accuracy: float, target: float) -> bool:
    return accuracy >= target - 1e-9  # the mean of equal floats can be slightly below them


def format_accuracy(accuracy: float, published_accuracy: float | None) -> str:
    """Format as a percentage, with a third decimal if two would round up to the published value."""
    would_round_up = (
        published_accuracy
        and not meets_target(accuracy, published_accuracy)
        and f"{accuracy:.2%}" == f"{published_accuracy:.2%}"
    )
    return f"{100 * accuracy:.{3 if would_round_up else 2}f}"


def format_accuracy_cell(row: Row) -> str:
    return format_accuracy(row["test_accuracy"], row["paper_accuracy"]) if row["seeds"] else NOT_RUN


def _evaluate_accuracy(group: SeedGroup) -> tuple[str, str]:
    low, high = group.accuracy_interval
    target = get_published_accuracy(group.label, group.first_run.dataset.name)
    text = f"{format_accuracy(group.mean_accuracy, target)}% [{100 * low:.2f}, {100 * high:.2f}]"
    if target is None:
        return text, NOT_COMPARABLE
    if low > target:
        text += ", entirely above the paper's"
    sign = 1 if meets_target(group.mean_accuracy, target) else 0 if high >= target else -1
    return text, VERDICTS_BY_SIGN[sign]


def _evaluate_curve_gap(scnnb: SeedGroup, variant: SeedGroup) -> tuple[str, str]:
    means = [fmean(map(fmean, group.get_curves("test_accuracy"))) for group in (scnnb, variant)]
    intervals = scnnb.accuracy_interval, variant.accuracy_interval
    error = math.hypot(*((high - low) / 2 for low, high in intervals))
    gap, target = means[0] - means[1], papers.PUBLISHED_CIFAR10_GAP[variant.label]
    excess = gap - target
    sign = 1 if meets_target(gap, target) else get_interval_sign(excess - error, excess + error)
    return f"{100 * gap:z.1f} ± {100 * error:.1f} points", VERDICTS_BY_SIGN[sign]


def _evaluate_difference(group: SeedGroup, baseline: SeedGroup) -> tuple[str, str]:
    difference = AccuracyDifference.from_groups(group, baseline)
    return str(difference), VERDICTS_BY_SIGN[difference.get_sign()]


def _evaluate_convergence(group: SeedGroup, baseline: SeedGroup) -> tuple[str, str]:
    targets = CONVERGENCE_TARGETS[get_original_dataset(group.first_run.dataset.name)]
    epoch_pairs = [
        (_compute_epochs_to_target(group, target), _compute_epochs_to_target(baseline, target))
        for target in targets
    ]
    text = "; ".join(
        f"{100 * target:g}% at epoch {' against '.join(map(_format_epoch, pair))}"
        for target, pair in zip(targets, epoch_pairs, strict=True)
    )
    if all(math.isinf(epoch) for pair in epoch_pairs for epoch in pair):
        return text, NOT_COMPARABLE
    # If neither model reaches a target, the difference is NaN and counts for neither.
    differences = [epoch - baseline_epoch for epoch, baseline_epoch in epoch_pairs]
    earlier_count = sum(difference <= -1 for difference in differences)
    later_count = sum(difference >= 1 for difference in differences)
    is_earlier = earlier_count >= 2 and not later_count
    is_later = later_count >= 2 and not earlier_count
    return text, VERDICTS_BY_SIGN[1 if is_earlier else -1 if is_later else 0]


def _compute_epochs_to_target(group: SeedGroup, target: float) -> float:
    """Return the mean first epoch that meets `target`; infinity if any seed never meets it."""

    def find_first_epoch(curve: Sequence[float]) -> float:
        epochs = (epoch for epoch, value in enumerate(curve, 1) if meets_target(value, target))
        return next(epochs, math.inf)

    return fmean(map(find_first_epoch, group.get_curves("test_accuracy")))


def _format_epoch(epoch: float) -> str:
    return "never" if math.isinf(epoch) else f"{round(epoch, 1):g}"


def _evaluate_best_case(group: SeedGroup, *baselines: SeedGroup) -> tuple[str, str]:
    differences = {
        baseline.label: AccuracyDifference.from_groups(group, baseline) for baseline in baselines
    }
    text = "; ".join(f"over {label} {difference}" for label, difference in differences.items())
    bonferroni_alpha = SIGNIFICANCE_LEVEL / len(differences)
    if any(difference.get_sign(bonferroni_alpha) < 0 for difference in differences.values()):
        return text, NOT_REPRODUCED
    is_best = all(difference.get_sign() > 0 for difference in differences.values())
    return text, VERDICTS_BY_SIGN[1 if is_best else 0]
