import csv
import io
import json
import subprocess
import sys

import onnx.parser
import pytest

MODELS_SOURCE = """
import torch
from torch import nn

print("importing")

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a_rather_long_name_for_a_convolution = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return x + self.norm(self.a_rather_long_name_for_a_convolution(x))

class Deep(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(*(nn.Sequential(*(Block(width) for _ in range(8))) for _ in range(4)))

    def forward(self, x):
        return torch.fft.rfft(super().forward(x))

class Broken(nn.Linear):
    def forward(self, x):
        return {}["missing"]
"""


def get_import_log(cli, *args):
    return cli(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.replace(" ", "")


def test_scnnb_table(cli):
    lines = cli("complexity", "SCNNB").stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines if line.strip()}
    assert rows["conv2"][1:5] == ["64×14×14", "32×3²×64×14²", "3,612,672", "7,225,344"]
    assert rows["conv2"][-2:] == ["18,496", "45.9%"]
    assert rows["conv"][1:] == ["MACs", "(Eq.", "3)", "3,838,464", "paper:", "3.8", "M"]
    assert max(map(len, lines)) <= 80
    assert list(cli.directory.iterdir()) == []


@pytest.mark.parametrize("args", [["scnnb", "--batch", 2], ["scnnb", "--dataset", "cifar10"]])
def test_published_value_requires_published_input_shape(cli, args):
    assert "3.8 M" not in cli("complexity", *args).stdout


def test_published_value_requires_builtin_model(cli):
    (cli.directory / "scnnb.toml").write_text('layers = [{ type = "conv", filters = 2 }]')
    assert "3.8 M" not in cli("complexity", "scnnb.toml").stdout


def test_layer_list_does_not_import_torch_or_numpy(cli):
    modules = get_import_log(cli, "complexity", "scnnb", "--dataset", "mnist")
    assert "|rich\n" in modules
    assert not [name for name in ("torch", "numpy") if f"|{name}\n" in modules]


def test_layer_list_does_not_import_pydantic():
    # The command itself cannot show this, because typer imports pydantic to parse arguments.
    code = "import sys, scnnbench.cli.complexity; scnnbench.analyze('scnnb'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pydantic" not in modules


def test_multiple_models_in_each_format(cli):
    arguments = ("complexity", "scnnb", "lenet5")
    scnnb, lenet5 = cli.run_json(*arguments)
    assert (scnnb["model"], scnnb["flops"], scnnb["uncounted"]) == ("scnnb", 15_730_688, [])
    assert sum(layer["macs"] for layer in lenet5["layers"]) == lenet5["macs"] == 416_520
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").stdout)))
    assert [row["conv_macs"] for row in rows] == ["3838464", "357600"]
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv", "--layers").stdout)))
    assert (rows[0]["name"], rows[0]["output_shape"]) == ("conv1", "1x32x28x28")
    assert (
        "| scnnb | 3,838,464 | 3.8 M | 7,865,344 |"
        in cli(*arguments, "--format", "markdown").stdout
    )


def test_save_stores_a_record(cli):
    (output_counts,) = cli.run_json("complexity", "lenet5", "--save", "--results", "kept")
    (path,) = (cli.directory / "kept").glob("count-lenet5-*.json")
    assert json.loads(path.read_text())["counts"] == output_counts


def test_models_lists_builtin_models(cli):
    params_by_model = {row["model"]: row["params"] for row in cli.run_json("models")}
    assert len(params_by_model) == 9 and params_by_model["scnnb"] - params_by_model[
        "scnnb-b"
    ] == 2 * (32 + 64)


def test_deep_python_model_with_fvcore_check(cli):
    (cli.directory / "nets.py").write_text(MODELS_SOURCE)
    process = cli("complexity", "nets.py:Deep", "--arg", "width=4", "--input", "1,4,9,9", "--check")
    lines, macs = process.stdout.splitlines(), 32 * 16 * 9 * 81
    assert "importing" not in process.stdout and max(map(len, lines)) <= 80
    assert "--depth 3 expands them" in process.stdout
    assert ["MACs", f"≥{macs:,}", f"{macs:,}"] in [line.split() for line in lines]
    assert "Not counted: aten::_fft_r2c" in process.stdout
    assert sorted(path.name for path in cli.directory.iterdir()) == ["nets.py"]


def test_user_code_error_shows_only_user_frames(cli):
    (cli.directory / "nets.py").write_text(MODELS_SOURCE)
    size_arguments = ("--arg", "in_features=2", "--arg", "out_features=2")
    message = cli.get_error_message("complexity", "nets:Broken", *size_arguments, "--input", "1x2")
    assert 'return {}["missing"]' in message and "KeyError: 'missing'" in message
    assert message.count('File "') == 1


def test_onnx_file_with_custom_operator(cli):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17, "my": 1]>
        g (float[N, 4] x) => (float[N, 4] y) { ["=a|b"] y = my.Mix(x) }"""
    )
    onnx.save(model, cli.directory / "m.onnx")
    process = cli("complexity", "m.onnx", "--format", "csv")
    assert "taken as 1" in process.stderr and "my::Mix" in process.stdout
    code = "import scnnbench\nscnnbench.register_formula('Mix', lambda i, o: 7 * i[0][1])"
    (cli.directory / "mine.py").write_text(code)
    table = cli("complexity", "m.onnx", "--formulas", "mine.py", "--format", "markdown").stdout
    assert "| =a\\|b | 4 | 28 | 56 |" in table and "lower bounds" not in table


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["scnb"], "Did you mean 'scnnb'"),
        (["scnnb", "--dataset", "mnits"], "mnist"),
        (["icnn", "--input", "1x1x8x8"], "too small"),
        (["scnnb", "--input", "1x28x28"], "Add the batch"),
        (["scnnb", "--batch", 0], "1 or more"),
        (["scnnb", "--depth", 0], "1 or more"),
    ],
)
def test_invalid_arguments(cli, args, expected_message):
    message = cli.get_error_message("complexity", *args)
    assert expected_message in message and len(message.splitlines()) <= 2
