"""Number formatting, and escaping in each table format."""

import csv
import io
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from scnnbench.cli.output import print_table
from scnnbench.tables.table import (
    Column,
    Table,
    escape_control_characters,
    format_significant,
    format_with_interval,
    round_to_uncertainty,
    to_csv,
    to_latex,
    to_markdown,
)

SPECIAL_NAMES = [
    "a|b_<i>",
    "=1+1",
    "*star",
    "[1](x)",
    "$x$ & 5% #1",
    "a--b",
    "\\input{x}",
    "né~^`",
    "網",
]


def build_name_table(names):
    rows = [{"name": name, "n": 1} for name in names]
    return Table([Column("name", "name"), Column("n", "n", numeric=True)], rows)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.45213, 0.4471, 0.4582), "0.452 [0.447, 0.459]"),
        ((28.123, 26.01, 30.9), "28 [26, 31]"),
        ((28.123, 27.0, 29.3), "28.1 [27.0, 29.3]"),
        ((12345.6, 11950, 12790), "12,300 [11,900, 12,800]"),
        ((5, 1, 90), "5 [1, 90]"),
        ((-0.001, -0.08, 0.08), "0.00 [-0.08, 0.08]"),
        ((1, 1, 1), "1.000 [1.000, 1.000]"),
    ],
)
def test_precision_follows_the_interval_width(values, expected):
    assert format_with_interval(*values) == expected


def test_values_without_an_interval_are_rounded():
    assert round_to_uncertainty(12345.6, 420) == "12,300"
    assert [format_significant(value) for value in (0.09996, 1234.5, 0)] == [
        "0.100",
        "1,230",
        "0.00",
    ]


@given(st.floats(1e-4, 1e7), st.floats(0, 0.9), st.floats(0, 3))
def test_formatted_interval_contains_the_exact_interval(value, lower_error, upper_error):
    low, high = value * (1 - lower_error), value * (1 + upper_error)
    parts = re.split(r" \[|, |\]", format_with_interval(value, low, high))[:3]
    rounded_value, rounded_low, rounded_high = (float(part.replace(",", "")) for part in parts)
    assert 0 < rounded_low <= low * (1 + 1e-6) and high * (1 - 1e-6) <= rounded_high
    assert rounded_low <= rounded_value <= rounded_high


@settings(max_examples=150)
@given(st.sampled_from(SPECIAL_NAMES) | st.text("ab1 |\\`*_[]()<>&#!~-+.:=\n"))
def test_markdown_escapes_any_name(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(to_markdown(build_name_table([name])))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    texts = ["".join(child.content for child in cell) for cell in cells]
    assert texts == ["name", "n", escape_control_characters(name).strip(), "1"]


def test_csv_preserves_numbers_and_escapes_formulas():
    rows = [{"=key": name, "n": -0.123456789, "nested": [1]} for name in ("=1+1", "\t@x", 'a,"b"')]
    assert list(csv.reader(io.StringIO(to_csv(rows)))) == [
        ["'=key", "n"],
        ["'=1+1", "-0.123456789"],
        ["' @x", "-0.123456789"],
        ['a,"b"', "-0.123456789"],
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_only_booktabs(records, tmp_path):
    for name in (*SPECIAL_NAMES, "scnnb"):
        records.add_run(name, dataset="mnist" if name == "scnnb" else "dätä_%")
        records.add_profile(name, layers=[("conv", 0.5), ("pool", 0.5)])
    characters = [chr(code) for code in range(0x400)]  # the table also spans several pages
    tables = [*records.build_tables().values(), build_name_table(SPECIAL_NAMES + characters)]
    body = "\n".join(map(to_latex, tables))
    (tmp_path / "all.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "all.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull \\vbox" not in process.stdout
    assert r"a\textbar{}b\_\textless{}i\textgreater{}" in body and "\n{*}star &" in body


def test_terminal_output_escapes_markup(capsys):
    print_table(build_name_table(["[red]x[/red] :smile:", "\x1b[2Jclear"]))
    output = capsys.readouterr().out
    assert "[red]x[/red] :smile:" in output and "\x1b" not in output


@pytest.mark.parametrize("width", [30, 60, 80])
def test_narrow_terminal_does_not_wrap_numbers(width, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    number_columns = [Column(key, "training MACs per image", numeric=True) for key in "ab"]
    row = {
        "name": "layer4.2.downsample.convolution" * 2,
        "a": 123_456_789_012,
        "b": 987_654_321_098,
    }
    print_table(Table([Column("name", "layer"), *number_columns], [row]))
    output = capsys.readouterr().out
    assert "123,456,789,012" in output and "987,654,321,098" in output and "…" not in output
    assert max(map(len, output.splitlines())) <= max(width, 42)
