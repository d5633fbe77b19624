"""Records and reports hold no user name, home directory or secret."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scnnbench.errors import InputError
from scnnbench.report.api import load_results, load_tables
from scnnbench.results.redaction import Redactor
from scnnbench.results.store import Store


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "people" / "annika"))
    monkeypatch.setenv("LOGNAME", "annika")
    Path.home().mkdir(parents=True)
    return Path.home()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--arg token=SECRET", "--arg 'token=<redacted>'"),
        ("--arg=hfApiKey=SECRET", "'--arg=hfApiKey=<redacted>'"),
        ("--arg db_password=1234", "--arg 'db_password=<redacted>'"),
        ("--arg x=hf_abcdefghijklmnop", "--arg 'x=<redacted>'"),
        ("--arg 'u=https://bo:SECRET@h/f?sig=1'", "--arg 'u=https://<redacted>@h/f?<redacted>'"),
        ("--data-dir /home/bo", "--data-dir '…'"),
        ("--data-dir ../../Users/bo/data", "--data-dir '…/data'"),
        (r"--weights 'C:\Users\Bo Lee\w.pt'", "--weights '…/w.pt'"),
        ("--weights ../scratch/annika/w.pt", "--weights '../scratch/…/w.pt'"),
        ("--arg num_tokens=197 --arg class_token=true --arg key_dim=8 --arg act=relu", None),
        ("nets/a.py:Net --input x=1x3x8x8:int64 --arg 'widths=(1, 2)'", None),
    ],
)
def test_command_is_redacted(home, command, expected):
    assert Redactor().redact_command(command) == (expected or command)


@given(
    st.recursive(
        st.sampled_from(["/home/bo/c.json", "~bo/c", {"api_key": "SECRET"}, '{"token": "SECRET"}']),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("xyz"), inner),
    )
)
def test_nested_arguments_are_redacted(value):
    redactor = Redactor()
    args = redactor.redact_args({"options": value})
    command = redactor.redact_command(shlex.quote(f"options={value}"))
    assert "SECRET" not in f"{args} {command}" and "bo" not in f"{args} {command}"
    assert redactor.redact_args(args) == args


def test_paths_round_trip(home, tmp_path, monkeypatch):
    assert Store(home / "results").encode_path(home / "data") == "../data"
    store = Store(tmp_path / "results")
    text = store.encode_path(home / "data")
    assert "annika" not in text
    assert store.decode_path(text) == store.decode_path("../people/annika/data") == home / "data"
    monkeypatch.setenv("SCNNBENCH_CACHE", str(tmp_path / "another-machine"))
    with pytest.raises(InputError, match="private path"):
        store.decode_path(text)


def test_path_on_another_drive_round_trips(tmp_path, monkeypatch):
    def raise_on_another_drive(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    monkeypatch.setattr("os.path.relpath", raise_on_another_drive)
    store = Store(tmp_path / "results")
    assert store.decode_path(store.encode_path(tmp_path / "data")) == tmp_path / "data"


def test_run_is_redacted_and_loads_by_id(cli, home, tmp_path):
    (home / "c.json").write_text("2")
    (home / "net.py").write_text(
        "from torch import nn\n"
        "def net(config, token):\n"
        "    assert token == 'SECRET' and config.endswith('annika/c.json')\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))"
    )
    images = np.random.default_rng(0).integers(0, 256, (40, 4, 4), np.uint8)
    np.savez(home / "data.npz", x=images, y=np.arange(40) % 2)
    options = ["--arg", f"config={home}/c.json", "--arg", "token=SECRET", "--epochs", 1]
    (run,) = cli.run_json("train", f"{home}/net.py:net", "--dataset", home / "data.npz", *options)
    assert cli.run_json("complexity", run["id"])[0]["macs"] == 32
    store = Store(tmp_path / "results")
    assert store.decode_path(store.load_training_run(run["id"]).dataset_path) == home / "data.npz"
    for path in filter(Path.is_file, store.directory.rglob("*")):
        assert b"annika" not in path.read_bytes() and b"SECRET" not in path.read_bytes()


def test_report_redacts_records_of_version_0_2_1(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1/results", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*.json"):
        fields = json.loads(path.read_text())
        fields["command"] = "scnnbench train ../home/annika/a.py:A --arg token=SECRET"
        if "dataset" in fields:
            fields["dataset"]["notes"] = ["Skipped /home/annika/data/a.png."]
        path.write_text(json.dumps(fields))
    text = "".join(
        table.to_csv() for table in [load_results(tmp_path), *load_tables(tmp_path).values()]
    )
    assert "token=<redacted>" in text and "annika" not in text and "SECRET" not in text
