"""Planning of cases, their keys, and the parsing of percentages."""

from dataclasses import replace

import pytest

from scnnbench.errors import InputError
from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.cases import PRECISIONS, Case, TimingConfig, compute_case_key, plan_cases
from scnnbench.profiler.comparison import parse_fraction

SCNNB = resolve_model("scnnb")


def test_unsupported_combinations_are_omitted_with_a_reason():
    modes = ["inference", "train"]
    plan = plan_cases([SCNNB], "cpu", ["Torch", "ONNX"], modes, (), (), PRECISIONS)
    assert {(case.backend, case.mode, case.precision) for case in plan.cases} == {
        *(("torch", mode, precision) for mode in modes for precision in ("fp32", "bf16", "fp16")),
        ("onnx", "inference", "fp32"),
        ("onnx", "inference", "int8"),
    }
    assert sum("cannot train" in reason for reason in plan.left_out) == 1


def test_case_key_depends_on_every_setting_that_affects_the_timing():
    case = Case(SCNNB, threads=1)
    changes = [
        {"backend": "onnx"},
        {"mode": "train"},
        {"threads": 64},
        {"precision": "bf16"},
        {"model": SCNNB.with_batch(2)},
        {"model": replace(resolve_model("scnnb-a"), name="scnnb")},
    ]
    keys = [compute_case_key(replace(case, **change), TimingConfig()) for change in [{}, *changes]]
    keys += [
        compute_case_key(case, TimingConfig(layers=True)),
        compute_case_key(case, TimingConfig(allocator="system")),
    ]
    assert len(set(keys)) == len(keys)
    assert compute_case_key(case, TimingConfig(timeout_s=5)) == keys[0]


@pytest.mark.parametrize(("text", "expected"), [("5%", 0.05), (" 2.5 % ", 0.025), ("0", 0)])
def test_percentage_is_parsed(text, expected):
    assert parse_fraction(text, "--limit") == expected


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "nan%", "", "five"])
def test_ambiguous_percentage_is_rejected(text):
    with pytest.raises(InputError, match="such as 5%"):
        parse_fraction(text, "--limit")
