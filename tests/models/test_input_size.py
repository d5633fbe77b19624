"""A layer list without `input` is validated against the input size of each job."""

import numpy as np
import pytest

from scnnbench.suite.api import plan_suite_run
from scnnbench.suite.selection import Selection

BLOCK = '{ type = "conv", filters = 2, padding = "same" }, { type = "max_pool" }, '
LAYERS = f'layers = [{BLOCK * 5}{{ type = "dense", units = "classes" }}]'


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    (tmp_path / "five.toml").write_text(LAYERS)
    images = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(20) % 2)


def test_five_pools_train_at_the_size_of_the_dataset(cli):
    (run,) = cli.run_json(
        "train", "five.toml", "--dataset", "data.npz", "--epochs", 1, "--engine", "stock"
    )
    assert cli.run_json("complexity", run["id"])[0]["inputs"] == ["1x3x64x64"]


@pytest.mark.parametrize("command", ["complexity", "profile"])
def test_five_pools_are_rejected_at_the_default_size(cli, command):
    assert "too small" in cli.get_error_message(command, "five.toml")


@pytest.mark.parametrize(("datasets", "expected"), [('["data.npz"]', "to do"), (None, "failed")])
def test_a_suite_checks_the_size_of_each_job(tmp_path, datasets, expected):
    suite = '[suites.mine]\nmodels = ["five.toml"]\njobs = ["count"]\n'
    config = tmp_path / "bench.toml"
    config.write_text(suite + (f"datasets = {datasets}" if datasets else ""))
    plan = plan_suite_run("mine", config, Selection(), tmp_path / "results", [], False, True)
    assert [job.outcome.status for job in plan.jobs] == [expected]
