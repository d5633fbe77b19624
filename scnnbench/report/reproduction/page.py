"""The reproduction page: the papers' values next to the measured ones, and each claim's verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from scnnbench.report.catalog import Catalog
from scnnbench.report.document import Block, BulletList, Heading, Page, PlotBlock, TableBlock
from scnnbench.report.formatting import format_count
from scnnbench.report.pages import predictors
from scnnbench.report.pages.training import SEED_STD_COLUMN, build_run_table
from scnnbench.report.plots.training import CURVES_CAPTION, CurvePanel, draw_curves
from scnnbench.report.reproduction import cost, papers
from scnnbench.report.reproduction.accuracy import (
    evaluate_accuracy_claims,
    format_accuracy,
    format_accuracy_cell,
    get_published_accuracy,
)
from scnnbench.report.reproduction.datasets import get_original_dataset
from scnnbench.report.reproduction.fast_recipe import build_fast_recipe_section
from scnnbench.report.reproduction.runs import NO_AUGMENTATION, PAPER_RECIPE, PaperRuns
from scnnbench.report.reproduction.verdicts import NOT_REPRODUCED, VERDICTS, Claim
from scnnbench.report.seed_groups import SeedGroup
from scnnbench.tables.columns import IntegerColumn, PercentColumn, TextColumn, drop_empty_columns
from scnnbench.tables.table import Column, Row, Table

# Maximum difference between the best epoch of scnnb or icnn and the published accuracy, if the
# recipe is implemented as the authors intended.
BEST_EPOCH_TOLERANCES = {"mnist": 0.0015, "fashion-mnist": 0.003}
_ELIGIBILITY_TEXT = (
    "A run is listed only if it trained a built-in model from scratch, on the official data or "
    f"{papers.CIFAR10_JPEG}, with the paper's recipe unchanged, for all epochs. If a seed was run "
    "more than once, only its first run counts."
)
_ACCURACY_NOTE = (
    "The main result is the last epoch. The best epoch is selected on the test set, so it is "
    "biased upwards; it is listed because the SCNNB paper calls its value the 'highest'. 'Near' "
    "means within 0.15 points on mnist and 0.3 on fashion-mnist, and checks our interpretation of "
    "the recipe. All values are means over seeds. A dash under 'paper' means that the paper's text "
    "gives no value."
)
_AUGMENTATION_NOTE = (
    "The paper specifies no augmentation for CIFAR-10. We assume random flips and crops with 4 "
    "pixels of padding, except in rows marked 'no augmentation'."
)
_JPEG_NOTE = (
    f"{papers.CIFAR10_JPEG} is a JPEG copy of CIFAR-10, not the original pixels. Its results are "
    "listed for information, and every claim on it is 'not comparable'. A claim uses it only if a "
    "run on the original is missing, and never combines the two."
)


class PaperExperiment(NamedTuple):
    model: str
    dataset: str
    variant: str
    seed_group: SeedGroup


def build_reproduction_page(catalog: Catalog) -> Page | None:
    runs = PaperRuns(catalog.runs)
    all_claims = [
        cost.evaluate_eq3_claim(catalog),
        *evaluate_accuracy_claims(runs),
        *cost.evaluate_layer_time_claims(catalog),
        *cost.evaluate_training_step_claims(catalog),
    ]
    claims = [claim for claim in all_claims if claim.records]
    experiments = _list_experiments(runs)
    records = [run for experiment in experiments for run in experiment.seed_group.runs]
    fast_recipe_blocks, fast_recipe_findings = build_fast_recipe_section(catalog, runs)
    if not (records or fast_recipe_blocks or claims):
        return None
    verdict_counts = _format_verdict_counts(claims, len(all_claims) - len(claims))
    blocks: list[Block] = [
        BulletList([f"SCNNB: {papers.SCNNB_PAPER}.", f"icnn: {papers.ICNN_PAPER}."]),
        verdict_counts,
    ]
    if records:
        blocks += [
            Heading("Accuracy"),
            _ELIGIBILITY_TEXT,
            TableBlock("paper-accuracy", _build_accuracy_table(experiments), records),
            *_build_scnnb_plots(catalog, runs),
            *_build_icnn_blocks(runs),
        ]
    if claims:
        blocks += [Heading("Claims"), *_build_claim_blocks(claims)]
    if records:
        blocks += [Heading("Training time"), build_run_table(catalog, "paper-times", records)]
    blocks += predictors.build_predictor_section(catalog)[0]
    blocks += fast_recipe_blocks
    findings = [
        verdict_counts,
        *_list_accuracy_findings(runs),
        *_list_failure_findings(claims),
        *fast_recipe_findings,
    ]
    summary = "The papers' results next to ours, with a verdict on each claim."
    # A model of the papers that is only a study's baseline adds no finding to the index page.
    is_featured = bool(records)
    has_findings = (
        records or fast_recipe_blocks or any(claim.rule != cost.EQ3_RULE for claim in claims)
    )
    return Page(
        "reproduction",
        "Reproduction",
        summary,
        blocks,
        findings if has_findings else [],
        is_featured,
    )


def _list_experiments(runs: PaperRuns) -> list[PaperExperiment]:
    pairs = [(model, name) for name in runs.list_datasets() for model in papers.SCNNB_VARIANTS]
    pairs += [(model, "mnist") for model in papers.ICNN_CASES]
    return [
        PaperExperiment(model, dataset, variant, group)
        for model, dataset in pairs
        for variant in (PAPER_RECIPE, NO_AUGMENTATION)
        if (group := runs.find_group(model, dataset, variant))
    ]


def _build_accuracy_table(experiments: Sequence[PaperExperiment]) -> Table:
    rows = []
    for model, dataset, variant, group in experiments:
        target = get_published_accuracy(model, dataset)
        row: dict[str, Any] = {
            "model": model if variant == PAPER_RECIPE else f"{model}, {variant}",
            "dataset": dataset,
            "paper_accuracy": target,
            **group.compute_metrics(),
        }
        if target and model in ("scnnb", "icnn") and dataset in BEST_EPOCH_TOLERANCES:
            error = abs(row["best_epoch_accuracy"] - target)
            row["as_expected"] = "yes" if error <= BEST_EPOCH_TOLERANCES[dataset] + 1e-9 else "no"
        rows.append(row)
    optional_columns = [
        PercentColumn("last_ten_accuracy", "mean of last ten %"),
        PercentColumn("best_epoch_accuracy", "best epoch, selected on the test set %"),
        IntegerColumn("seeds"),
        SEED_STD_COLUMN,
        Column("interval_low", "test set's 95%", _format_interval_cell, numeric=True),
        IntegerColumn("epochs"),
        TextColumn("as_expected", "best epoch near the paper's"),
    ]
    columns = [
        TextColumn("model"),
        TextColumn("dataset"),
        PercentColumn("paper_accuracy", "paper %"),
        Column("test_accuracy", "ours, last epoch %", format_accuracy_cell, numeric=True),
        *drop_empty_columns(optional_columns, rows),
    ]
    notes = [_ACCURACY_NOTE, _AUGMENTATION_NOTE]
    if any(experiment.dataset == papers.CIFAR10_JPEG for experiment in experiments):
        notes.append(_JPEG_NOTE)
    return Table(columns, rows, notes=notes)


def _format_interval_cell(row: Row) -> str:
    return f"{100 * row['interval_low']:.2f}–{100 * row['interval_high']:.2f}"


def _build_scnnb_plots(catalog: Catalog, runs: PaperRuns) -> Iterator[PlotBlock]:
    for dataset in runs.list_datasets():
        groups = {model: runs.find_group(model, dataset) for model in papers.SCNNB_VARIANTS}
        groups[f"scnnb, {NO_AUGMENTATION}"] = runs.find_group("scnnb", dataset, NO_AUGMENTATION)
        series = {
            name: group.get_curves("test_accuracy") for name, group in groups.items() if group
        }
        if not series:
            continue
        targets = {
            name: target for name in series if (target := get_published_accuracy(name, dataset))
        }
        panel = CurvePanel(dataset, "test accuracy (%)", series, reference_values=targets)
        caption = f"The SCNNB paper's plot for {get_original_dataset(dataset)}, from our runs"
        if dataset == papers.CIFAR10_JPEG:
            caption += f" on its JPEG copy, {dataset}. The paper's value is for the original images"
        colors = {
            name: catalog.get_color(group.first_run) for name, group in groups.items() if group
        }
        draw = partial(
            draw_curves, panels=[panel], reference_label="the paper's value", colors=colors
        )
        yield PlotBlock(f"paper-{dataset}", f"{caption}. {CURVES_CAPTION}", draw)


def _build_icnn_blocks(runs: PaperRuns) -> Iterator[Block]:
    groups = [group for model in papers.ICNN_CASES if (group := runs.find_group(model, "mnist"))]
    if not groups:
        return
    split_titles = {"train": "training", "validation": "validation"}
    panels, rows = [], []
    for group in groups:
        title = f"case {papers.ICNN_CASES.index(group.label) + 1}: {group.label}"
        for metric, y_label in (("accuracy", "accuracy (%)"), ("loss", "loss")):
            series = {
                split_title: curves
                for split, split_title in split_titles.items()
                if (curves := group.get_curves(f"{split}_{metric}"))
            }
            panels.append(CurvePanel(title, y_label, series, is_accuracy=metric == "accuracy"))
        row: dict[str, Any] = {"model": group.label}
        targets = papers.PUBLISHED_ICNN_FINAL_ACCURACY[group.label]
        for split, target in zip(split_titles, targets, strict=True):
            final_accuracies = [curve[-1] for curve in group.get_curves(f"{split}_accuracy")]
            row[f"paper_{split}"] = target
            row[f"our_{split}"] = fmean(final_accuracies) if final_accuracies else None
        rows.append(row)
    caption = (
        "The icnn paper's plots, from our runs. Training metrics are measured with dropout and "
        f"augmentation. {CURVES_CAPTION}"
    )
    draw = partial(draw_curves, panels=panels, row_height=2.1, share_y=True)
    yield PlotBlock("paper-icnn", caption, draw)
    columns: list[Column] = [TextColumn("model")]
    for split, split_title in split_titles.items():
        columns.append(PercentColumn(f"paper_{split}", f"{split_title}, paper %"))
        columns.append(PercentColumn(f"our_{split}", f"{split_title}, ours %"))
    records = [run for group in groups for run in group.runs]
    yield TableBlock("paper-icnn", Table(columns, rows), records)


def _build_claim_blocks(claims: Sequence[Claim]) -> Iterator[Block]:
    rows = [
        {
            "claim": claim.text,
            "paper": claim.published_value,
            "ours": claim.measured_value,
            "verdict": claim.verdict,
            "rule": claim.rule.name,
        }
        for claim in claims
    ]
    records = [record for claim in claims for record in claim.records]
    yield TableBlock("claims", Table(list(map(TextColumn, rows[0])), rows), records)
    yield Heading("Decision rules", 3)
    rules = dict.fromkeys(claim.rule for claim in claims)
    yield BulletList([f"{rule.name}. {rule.description}" for rule in rules])


def _format_verdict_counts(claims: Sequence[Claim], unchecked_count: int) -> str:
    counts = Counter(claim.verdict for claim in claims)
    text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    sentences = {
        f"Of {format_count(len(claims), 'check')} of the papers' claims: {text}.": claims,
        f"Not run, for lack of records: {format_count(unchecked_count, 'check')}.": unchecked_count,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _list_accuracy_findings(runs: PaperRuns) -> list[str]:
    """Summarize the accuracy of the two models that the papers propose."""
    pairs = [("scnnb", runs.choose_dataset(["scnnb"], name)) for name in papers.SCNNB_DATASETS]
    clauses = []
    for model, dataset in [*pairs, ("icnn", "mnist")]:
        if group := runs.find_group(model, dataset):
            target = get_published_accuracy(model, dataset)
            suffix = ", on the original images" if dataset == papers.CIFAR10_JPEG else ""
            clauses.append(
                f"{model} on {dataset} {format_accuracy(group.mean_accuracy, target)}% "
                f"with {format_count(len(group.runs), 'seed')} (paper: {target:.2%}{suffix})"
            )
    if not clauses:
        return []
    return [f"After the last epoch of the papers' recipes: {'; '.join(clauses)}."]


def _list_failure_findings(claims: Sequence[Claim]) -> list[str]:
    texts = dict.fromkeys(f"“{claim.text}”" for claim in claims if claim.verdict == NOT_REPRODUCED)
    return [f"Not reproduced: {'; '.join(texts)}."] if texts else []
