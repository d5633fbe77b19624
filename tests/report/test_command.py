"""The report command and its Python API, end to end."""

import json
import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image

import scnnbench
from scnnbench.report.api import load_tables

ROOFLINE = {
    "flops": 10**6,
    "bytes_moved": 10**5,
    "achieved_flops_per_s": 1e9,
    "peak_flops_per_s": 1e11,
    "bandwidth_bytes_per_s": 1e10,
    "floor_ms": 0.01,
    "share": 0.01,
    "bound": "overhead",
}


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_report_has_valid_pages_links_and_figures(cli, records):
    for name, accuracy in (("a|b_<i>", 0.9), ("=$\\frac$ 網", 0.95), ("icnn", 0.99)):
        for seed in (0, 1):
            records.add_run(name, accuracy=accuracy - seed / 100, curve=[0.8], seed=seed)
        records.add_profile(name, accuracy, roofline=ROOFLINE)
    classes = [f"a long name for class {index}" for index in range(30)]
    records.add_run(dataset="wide", dataset_fields={"classes": classes}, confusion=[[1] * 30] * 30)
    records.add_profile("a|b_<i>", batch=8, layers=[("conv", 0.5), ("pool", 0.4)])
    process = cli("report", env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported_modules = set(re.findall(r"\| +(\S+)$", process.stderr, re.MULTILINE))
    assert "matplotlib" in imported_modules and "torch" not in imported_modules
    assert "Warning" not in process.stderr and "a|b_<i>" in process.stdout
    parser = MarkdownIt("commonmark").enable("table")
    pages = {
        path.name: parser.render(path.read_text()) for path in records.output_directory.glob("*.md")
    }
    assert len(pages) == 9
    assert pages["README.md"].startswith("<h1>scnnbench report</h1>\n<h2>Summary</h2>\n<table>")
    assert "<td>a|b_&lt;i&gt;</td>" in pages["latency.md"]
    assert not any("<i>" in page for page in pages.values())
    assert "'=$" in (records.output_directory / "tables/counts.csv").read_text()

    links = {link for page in pages.values() for link in re.findall(r'(?:href|src)="(.*?)"', page)}
    anchors = {link.partition("#")[2] for link in links} - {""}
    assert anchors == set(re.findall("<h3>(.*)</h3>", pages["sources.md"]))
    file_names = {
        path.as_posix()
        for path in read_files(records.output_directory)
        if not path.name.startswith(".")
    }
    assert {link.partition("#")[0] for link in links} == file_names
    for path in records.output_directory.glob("figures/*"):
        image = Image.open(path).convert("L")
        bounding_box = image.point(lambda value: 255 * (value < 200)).getbbox()
        assert (
            min(bounding_box[:2]) > 0
            and bounding_box[2] < image.width
            and bounding_box[3] < image.height
        ), path
        assert path.stat().st_size < 100_000


def test_report_is_byte_for_byte_deterministic(cli, records):
    records.add_run("scnnb")
    cli("report", "--pdf", env={"PYTHONHASHSEED": "1"})
    shutil.copytree(records.results_directory, cli.directory / "moved")
    (cli.directory / "matplotlibrc").write_text("font.size: 20\nsavefig.bbox: tight\n")
    environment = {"PYTHONHASHSEED": "2", "TZ": "Asia/Tokyo"}
    pages = cli.run_json("report", "--pdf", "--results", "moved", "--out", "again", env=environment)
    assert pages[0]["path"] == "again/README.md"
    assert read_files(cli.directory / "again") == read_files(records.output_directory)
    assert (records.output_directory / "figures/counts.pdf").read_bytes().startswith(b"%PDF")


def test_corrupt_record_is_named_and_skipped(cli, records):
    records.add_count("net")
    (records.results_directory / "truncated.json").write_text('{"format_version": 1, "ki')
    assert "truncated.json" in cli("report", env={"PYTHONIOENCODING": "ascii"}).stderr
    assert "truncated.json" in (records.output_directory / "README.md").read_text()
    assert "416,520" in (records.output_directory / "counts.md").read_text()


@pytest.mark.parametrize(
    ("method_name", "overrides"),
    [
        ("add_run", {"history": []}),
        ("add_run", {"confusion": [[1]]}),
        ("add_run", {"mistakes": [10**6]}),
        ("add_run", {"changed": {"unknown": 1}}),
        ("add_profile", {"median_ms": 0}),
        ("add_profile", {"batch": 0}),
        ("add_count", {"counts": {"macs": "many"}}),
        ("add_count", {"format_version": 99}),
    ],
)
def test_record_with_invalid_values_is_skipped(records, method_name, overrides):
    valid_record = getattr(records, method_name)()
    (records.results_directory / "invalid.json").write_text(
        json.dumps(valid_record.model_dump() | {"id": "b"} | overrides)
    )
    with pytest.warns(UserWarning, match=r"invalid\.json"):
        assert list(scnnbench.load_results(records.results_directory)["id"]) == [valid_record.id]


def test_results_load_as_dataframes(records):
    records.add_count("scnnb")
    records.add_run("net", accuracy=0.9, curve=[0.5])
    profile = records.add_profile("net", 2.0, batch=4)
    shutil.copy(
        records.results_directory / f"{profile.id}.json", records.results_directory / "a copy.json"
    )
    frame = scnnbench.load_results(str(records.results_directory)).set_index("kind")
    assert list(frame.index) == ["count", "train", "profile"]
    assert frame.loc["count", "conv_macs"] == 3_838_464
    assert list(frame.loc["train", ["test_accuracy", "epochs", "train_seconds"]]) == [0.9, 2, 20]
    assert list(frame.loc["profile", ["median_ms", "images_per_s"]]) == [2, 2000]
    assert list(load_tables(records.results_directory)["counts"]["params"]) == [61_706, 4_047_178]


def test_user_readme_is_preserved_and_stale_pages_are_deleted(records):
    records.output_directory.mkdir()
    (records.output_directory / "README.md").write_text("user content")
    deleted_record = records.add_count("scnnb")
    records.add_count("net")
    assert (
        scnnbench.write_report(records.results_directory, records.output_directory)
        == records.output_directory / "index.md"
    )
    assert "(index.md)" in (records.output_directory / "reproduction.md").read_text()
    (records.results_directory / f"{deleted_record.id}.json").unlink()
    scnnbench.write_report(records.results_directory, records.output_directory)
    assert not [
        path
        for path in read_files(records.output_directory)
        if re.search("repro|paper|claims", path.name)
    ]
    assert (records.output_directory / "README.md").read_text() == "user content"


def test_invalid_directories_are_rejected(cli, records):
    assert "no results directory" in cli.get_error_message("report")
    records.results_directory.mkdir()
    assert "no readable record" in cli.get_error_message("report")
    assert scnnbench.load_results(records.results_directory).empty
    assert not records.output_directory.exists()
    records.add_count()
    records.output_directory.write_text("a file")
    assert "not a directory" in cli.get_error_message("report")
