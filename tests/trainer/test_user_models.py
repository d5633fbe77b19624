"""Default training of users' own classifiers."""

import os
import resource
import subprocess

import numpy as np
import pytest
import torch
from sample_models import build_linear_model
from torch import nn

from scnnbench.data.preprocessing import load_run_dataset, scale_images
from scnnbench.errors import InputError, JobError
from scnnbench.system.torch_settings import get_precision_flags

WIDE_HEAD_LAYER_LIST = """layers = [
    { type = "conv", filters = 32, padding = "same" },
    { type = "batch_norm" },
    { type = "relu" },
    { type = "max_pool" },
    { type = "dense", units = "classes" },
]"""


def test_wide_head_converges_on_300_images(train_model, tmp_path, shared_directory):
    from scnnbench.data.loading import load_dataset

    cifar = load_dataset("cifar10", shared_directory / "data").train
    indices = np.flatnonzero(cifar.labels < 3)[:450]
    images, labels = cifar.images[indices].repeat(2, 2).repeat(2, 3), cifar.labels[indices]
    path = tmp_path / "photos.npz"
    np.savez(
        path, x_train=images[:300], y_train=labels[:300], x_test=images[300:], y_test=labels[300:]
    )
    (tmp_path / "wide.toml").write_text(WIDE_HEAD_LAYER_LIST)
    run = train_model(tmp_path / "wide.toml", path, epochs=5)
    assert (run.recipe, run.collapsed) == ("default", False)
    assert run.test_accuracy > 0.6


def test_command_lists_classes_and_reports_a_collapse(cli, dataset_path):
    (cli.directory / "net.py").write_text(
        "from torch import nn\n"
        "net = nn.Sequential(nn.Flatten(), nn.Threshold(1e9, 0), nn.Linear(256, 3))\n"
    )
    options = "--epochs", 1, "--validation", 0.2, "--format", "json"
    result = cli("train", "net.py:net", "--dataset", dataset_path, *options)
    description = "3 classes: 0, 1, 2. Images of 1×16×16: train 206, test 90, validation 51."
    assert result.stderr.index(description) < result.stderr.index("epoch 1/1")
    assert "for every test image" in result.stderr
    assert result.stderr.count("Restarting with a lower learning rate") == 2
    assert '"collapsed": true' in result.stdout


class DyingModel(nn.Linear):
    """Its output is constant once a weight has moved too far, as with dead ReLU units."""

    def __init__(self):
        super().__init__(256, 3)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("is_alive", torch.tensor(True))

    def forward(self, x):
        self.is_alive &= self.weight.abs().max() < 0.02
        return super().forward(x.flatten(1)) * self.is_alive.clone()


def test_collapsed_default_run_restarts_with_a_lower_rate(train_model, monkeypatch):
    monkeypatch.setattr("scnnbench.trainer.run.CHECKPOINT_INTERVAL_S", 0)
    expected = train_model(DyingModel(), epochs=3)
    assert expected.changed == {"epochs": 3, "learning_rate": 0.001}
    assert expected.test_accuracy > 0.9
    positions = []

    def interrupt_second_attempt(progress):
        positions.append(progress.done)
        if positions.count(0) == 2 and progress.done > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(DyingModel(), epochs=3, on_progress=interrupt_second_attempt)
    events = []
    resumed = train_model(DyingModel(), epochs=3, on_progress=events.append)
    assert (events[0].done, resumed.changed) == (1, expected.changed)
    assert resumed.history[-1]["train_loss"] == expected.history[-1]["train_loss"]


def test_explicit_learning_rate_is_never_lowered(train_model):
    with pytest.warns(UserWarning, match="for every test image"):
        run = train_model(DyingModel(), epochs=3, recipe="default", learning_rate=0.006)
    assert run.changed["learning_rate"] == 0.006


def test_python_api_warns_of_a_collapse(train_model):
    model = nn.Sequential(nn.Threshold(1e9, 0), build_linear_model())
    with pytest.warns(UserWarning, match="for every test image"):
        assert train_model(model).collapsed


@pytest.mark.parametrize("recipe", ["default", "fast"])
@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_batch_norm_statistics_match_final_weights(
    train_model, model_path, edit_model, tmp_path, recipe, engine
):
    edit_model('"batch_norm"', '"batch_norm", momentum = 0.001')
    run = train_model(model_path, recipe=recipe, engine=engine, batch_size=32)
    module, images = run.module(), load_run_dataset(run.record, tmp_path / "results").train.images
    activations = module.conv1(torch.from_numpy(scale_images(images, run.record.scaling))).detach()
    expected_variance, expected_mean = torch.var_mean(activations, (0, 2, 3))
    torch.testing.assert_close(module.bn1.running_mean, expected_mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(module.bn1.running_var, expected_variance, atol=0, rtol=0.01)
    assert module.bn1.num_batches_tracked == 8


def test_frozen_batch_norm_keeps_its_statistics(train_model):
    class FrozenNorm(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    norm = FrozenNorm(1)
    norm.running_mean.fill_(0.5)
    assert train_model(nn.Sequential(norm, build_linear_model())).module()[0].running_mean == 0.5


@pytest.mark.parametrize(("epochs", "expected"), [(1, 1), (13, 0)])
def test_paper_model_keeps_converged_moving_averages(train_model, monkeypatch, epochs, expected):
    calls = []
    monkeypatch.setattr(
        "scnnbench.trainer.run.recompute_statistics", lambda *args: calls.append(args)
    )
    train_model("scnnb", image_shape=(1, 8, 8), epochs=epochs, batch_size=16, engine="stock")
    assert len(calls) == expected


def test_settings_changed_on_import_are_reset_and_recorded(train_model, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "torch.set_float32_matmul_precision('medium')\n"
        "torch.set_num_threads(2)\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(256, 3)\n"
        "    def forward(self, x):\n"
        "        assert not self.training or torch.get_float32_matmul_precision() == 'highest'\n"
        "        with torch.backends.cudnn.flags(enabled=False):\n"
        "            return super().forward(x.flatten(1))\n"
    )
    previous_flags = get_precision_flags()
    record = train_model(f"{tmp_path}/net.py:Net", precision="fp32").record
    assert set(record.precision_flags.values()) == {"ieee"}
    assert record.threads == 1
    assert get_precision_flags() == previous_flags


class HookedModel(nn.Linear):
    def __init__(self, training_hook):
        super().__init__(256, 3)
        self.training_hook = training_hook

    def forward(self, x):
        if self.training:
            self.training_hook()
        return super().forward(x.flatten(1))


def test_precision_changed_in_forward_is_rejected(train_model):
    with pytest.raises(InputError, match=r"mkldnn\.matmul=bf16"):
        train_model(HookedModel(lambda: torch.set_float32_matmul_precision("medium")))


def test_only_an_allocation_failure_is_reported_as_out_of_memory(train_model):
    def raise_user_error():
        raise RuntimeError("cannot allocate a channel")

    with pytest.raises(InputError, match="cannot allocate a channel"):
        train_model(HookedModel(raise_user_error))
    with pytest.raises(JobError, match=r"Out of memory.* GiB"):
        train_model(HookedModel(lambda: torch.empty(2**60, dtype=torch.uint8)))


def test_memory_limit_error_reports_required_size(cli, dataset_path):
    result = subprocess.run(
        cli.build_command(
            "train", "scnnb", "--dataset", dataset_path, "--image-shape", "3x224x224"
        ),
        cwd=cli.directory,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (6 * 2**30,) * 2),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "needs more than 6.7 GiB, and the limit is 6.0 GiB" in result.stderr.splitlines()[-1]
