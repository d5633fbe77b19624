"""The SCNNB paper's claims about operation counts and time."""

from collections.abc import Iterator

from scnnbench.report.catalog import Catalog
from scnnbench.report.formatting import format_count
from scnnbench.report.queries import get_batch_size, get_counts, get_image_shape, has_cpu_contention
from scnnbench.report.reproduction import papers
from scnnbench.report.reproduction.verdicts import (
    NOT_COMPARABLE,
    NOT_REPRODUCED,
    REPRODUCED,
    VERDICTS_BY_SIGN,
    Claim,
    DecisionRule,
    get_interval_sign,
)
from scnnbench.results.records import Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.tables.table import format_with_interval

PAPER_IMAGE_SHAPE = "×".join(map(str, papers.PUBLISHED_EQ3_IMAGE_SHAPE))
LAYER_PROFILE_BATCH_SIZES = (1, 128)

EQ3_RULE = DecisionRule(
    "Eq. 3",
    f"Reproduced: Eq. 3 (conv MACs) for one {PAPER_IMAGE_SHAPE} image equals the paper's value to "
    "two significant digits. Otherwise not reproduced.",
)
TIME_FRACTION_RULE = DecisionRule(
    "time share",
    "From the per-layer profile of scnnb's inference in eager PyTorch at fp32. The sum of the "
    "layer times differs from the model's time, and the interval's bounds attribute all or none of "
    "that difference to the pooling and dense layers. Reproduced: they take 5–10%. Within noise: "
    "the interval overlaps that range. Otherwise not reproduced.",
)
STEP_MACS_RULE = DecisionRule(
    "step count",
    "Training MACs (forward and backward) for one image of the stated size, in both networks. "
    "Reproduced: scnnb has fewer. Otherwise not reproduced, or not comparable if the other network "
    "has an uncounted operator.",
)
STEP_TIME_RULE = DecisionRule(
    "step time",
    "The median time of a training step (forward, backward and optimizer), with the same input, "
    "batch size, backend, precision and thread count on one machine. Reproduced: scnnb's 95% "
    "interval is entirely below the other's. Not reproduced: entirely above. Otherwise within "
    "noise.",
)


def is_scnnb(record: Record) -> bool:
    return record.model.builtin and record.model.name == "scnnb"


def evaluate_eq3_claim(catalog: Catalog) -> Claim:
    expected = papers.PUBLISHED_EQ3["scnnb"]
    text, published_value = "Eq. 3 of scnnb", f"{expected / 1e6:g} M"
    for record in reversed(catalog.records):
        if is_scnnb(record) and record.counts and get_image_shape(record) == PAPER_IMAGE_SHAPE:
            conv_macs = record.counts.conv_macs // get_batch_size(record)
            verdict = REPRODUCED if float(f"{conv_macs:.2g}") == expected else NOT_REPRODUCED
            return Claim(text, EQ3_RULE, published_value, f"{conv_macs:,}", verdict, [record])
    return Claim(text, EQ3_RULE, published_value, f"no count at {PAPER_IMAGE_SHAPE}")


def evaluate_layer_time_claims(catalog: Catalog) -> Iterator[Claim]:
    min_fraction, max_fraction = papers.PUBLISHED_POOL_AND_DENSE_FRACTION
    published_value = f"{100 * min_fraction:g}–{max_fraction:.0%}"
    profiles = catalog.select_latest(
        profile
        for profile in catalog.profiles
        if is_scnnb(profile) and profile.layers_share
        if get_image_shape(profile) == PAPER_IMAGE_SHAPE
        if (profile.backend, profile.mode, profile.precision) == ("torch", "inference", "fp32")
    )
    for batch in LAYER_PROFILE_BATCH_SIZES:
        text = f"Pooling and dense layers take {published_value} of the time, at batch {batch}"
        batch_profiles = [profile for profile in profiles if profile.batch == batch]
        if not batch_profiles:
            yield Claim(text, TIME_FRACTION_RULE, published_value, "no per-layer profile of scnnb")
        for profile in batch_profiles:
            fraction, low, high = _compute_pool_and_dense_fraction(profile)
            overlaps = low <= max_fraction and high >= min_fraction
            sign = 1 if min_fraction <= fraction <= max_fraction else 0 if overlaps else -1
            conditions = _format_conditions(catalog, profile)
            value = f"{fraction:.0%} [{100 * low:.0f}, {100 * high:.0f}] {conditions}"
            verdict = VERDICTS_BY_SIGN[sign]
            yield Claim(text, TIME_FRACTION_RULE, published_value, value, verdict, [profile])


def _compute_pool_and_dense_fraction(profile: ProfileRecord) -> tuple[float, float, float]:
    """Return the fraction of the layer times and its bounds, as TIME_FRACTION_RULE defines them."""
    layers = profile.layers
    total_ms = sum(layer.median_ms for layer in layers)
    selected_ms = sum(layer.median_ms for layer in layers if layer.kind in ("pool", "dense"))
    bounds = selected_ms / profile.median_ms, 1 - (total_ms - selected_ms) / profile.median_ms
    return selected_ms / total_ms, max(min(bounds), 0), min(max(bounds), 1)


def evaluate_training_step_claims(catalog: Catalog) -> Iterator[Claim]:
    profiles = [profile for profile in catalog.latest_profiles if profile.mode == "train"]
    scnnb_profiles = {
        catalog.get_case_key(profile).without_model(): profile
        for profile in filter(is_scnnb, profiles)
    }
    for family, prefix in papers.DEEP_NETWORKS.items():
        pairs = [
            (scnnb, baseline)
            for baseline in profiles
            if _get_torchvision_name(baseline).startswith(prefix)
            if (scnnb := scnnb_profiles.get(catalog.get_case_key(baseline).without_model()))
        ]
        if not pairs:
            text = f"scnnb's step is cheaper than {family}'s"
            reason = "no training-step profiles of both with the same input and conditions"
            yield Claim(text, STEP_TIME_RULE, "cheaper", reason)
        pairs_by_architecture = {
            (baseline.model.digest, get_image_shape(baseline)): (scnnb, baseline)
            for scnnb, baseline in pairs
        }
        for pair in pairs_by_architecture.values():
            if all(profile.counts and profile.counts.train_macs for profile in pair):
                yield _evaluate_step_macs(*pair)
        for pair in pairs:
            yield _evaluate_step_time(catalog, *pair)


def _evaluate_step_macs(scnnb: ProfileRecord, baseline: ProfileRecord) -> Claim:
    pair = [scnnb, baseline]
    scnnb_macs, baseline_macs = (
        get_counts(profile).train_macs // baseline.batch for profile in pair
    )
    if scnnb_macs < baseline_macs:
        verdict = REPRODUCED
    else:
        verdict = NOT_REPRODUCED if get_counts(baseline).is_complete else NOT_COMPARABLE
    text = f"scnnb's step has fewer MACs than {_format_baseline(baseline)}"
    value = f"{scnnb_macs:,} against {baseline_macs:,}"
    return Claim(text, STEP_MACS_RULE, "fewer", value, verdict, pair)


def _evaluate_step_time(catalog: Catalog, scnnb: ProfileRecord, baseline: ProfileRecord) -> Claim:
    pair = [scnnb, baseline]
    times = " against ".join(
        format_with_interval(profile.median_ms, profile.ci_low_ms, profile.ci_high_ms)
        for profile in pair
    )
    conditions = _format_conditions(catalog, *pair)
    value = f"{times} ms at batch {baseline.batch}, {baseline.precision} {conditions}"
    sign = get_interval_sign(
        baseline.ci_low_ms - scnnb.ci_high_ms, baseline.ci_high_ms - scnnb.ci_low_ms
    )
    text = f"scnnb's step takes less time than {_format_baseline(baseline)}"
    return Claim(text, STEP_TIME_RULE, "less", value, VERDICTS_BY_SIGN[sign], pair)


def _get_torchvision_name(record: Record) -> str:
    """Return the lowercase name of a torchvision model, or "" for any other model."""
    module, _, name = (record.model.target or "").partition(":")
    return name.lower() if module.startswith("torchvision.models") else ""


def _format_baseline(record: Record) -> str:
    return f"{_get_torchvision_name(record)}'s, at {get_image_shape(record)}"


def _format_conditions(catalog: Catalog, *profiles: ProfileRecord) -> str:
    case = catalog.get_case_key(profiles[0])
    suffix = ", under CPU contention" if any(map(has_cpu_contention, profiles)) else ""
    threads = format_count(case.threads, "thread")
    return f"(machine {case.machine}, {case.backend} on {case.device}, {threads}{suffix})"
