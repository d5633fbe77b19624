import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
find_errors = runpy.run_path(str(ROOT / "scripts" / "check_readme.py"))["find_errors"]


def test_headline_table_matches_the_records():
    assert list(find_errors(README)) == []


def test_edited_accuracy_is_detected():
    (error,) = find_errors(README.replace("| 99.48% |", "| 99.84% |"))
    assert "99.48%" in error


def test_example_output_is_current(cli):
    command, *expected = README.split("```console\n$ scnnbench ")[1].split("```")[0].splitlines()
    actual = cli(*command.split(), env={"COLUMNS": "100"}).stdout.splitlines()
    assert [line.rstrip() for line in actual if line.strip()] == expected
