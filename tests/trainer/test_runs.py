"""End-to-end runs through the Python API and the command line."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from scnnbench.data.preprocessing import load_run_dataset, scale_images
from scnnbench.errors import InputError, JobError
from scnnbench.system.torch_settings import has_bf16


@pytest.fixture
def train_model(train_model):
    """Override the defaults with SGD for three epochs."""
    return partial(train_model, epochs=3, batch_size=32, learning_rate=0.02)


def get_losses(run):
    return [epoch["train_loss"] for epoch in run.history]


def test_two_epochs_of_scnnb_on_real_mnist(cli, shared_directory):
    (run,) = cli.run_json(
        "train", "scnnb", "--dataset", "MNIST", "--data-dir", shared_directory / "data/mnist",
        "--epochs", 2, "--threads", 1,
    )  # fmt: skip
    assert run["test_accuracy"] > 0.975
    assert (run["dataset"], run["recipe"], run["changed"]) == ("mnist", "paper", {"epochs": 2})
    assert run["train_seconds"] == sum(epoch["seconds"] for epoch in run["history"])
    assert np.sum(run["confusion"], 1).tolist()[:3] == [980, 1135, 1032]
    assert np.trace(run["confusion"]) == round(run["test_accuracy"] * 10_000)
    assert cli.run_json("complexity", run["id"])[0]["conv_macs"] == 3_838_464


@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_seed_determines_the_history(train_model, model_path, engine):
    run, repeated_run, reseeded_run = (
        train_model(model_path, seed=seed, engine=engine, rotation=5) for seed in (1, 1, 2)
    )
    assert get_losses(run) == get_losses(repeated_run) != get_losses(reseeded_run)
    assert run.test_accuracy > 0.9
    assert run.id != repeated_run.id


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_cpu_engine_matches_eager_engine(train_model, model_path, edit_model, optimizer):
    edit_model("rate = 0.2", "rate = 0")
    options = {"optimizer": optimizer, "learning_rate": 1e-3, "precision": "fp32", "epochs": 2}
    options["fan_in_limit"] = 64
    cpu_run, eager_run = (
        train_model(model_path, engine=engine, **options) for engine in ("auto", "stock")
    )
    assert (cpu_run.engine, eager_run.engine) == ("tuned", "stock")
    assert get_losses(cpu_run) == pytest.approx(get_losses(eager_run), rel=2e-3)


def test_stored_weights_reproduce_recorded_predictions(train_model, model_path, tmp_path):
    run = train_model(model_path, epochs=1, learning_rate=1e-3, validation=0.2)
    test_split = load_run_dataset(run.record, tmp_path / "results").test
    predictions = run.module()(
        torch.from_numpy(scale_images(test_split.images, run.record.scaling))
    ).argmax(1)
    assert predictions.tolist() == run.record.predictions
    assert run.record.mistakes == np.flatnonzero(predictions.numpy() != test_split.labels).tolist()
    assert "validation_accuracy" in run.to_frame()


class ViewFlattenModel(nn.Module):
    """Flattens with view, has a lazy layer, and returns a tuple."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.LazyLinear(3)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.head(x.view(len(x), -1)), x


def test_live_module_and_global_state_are_not_mutated(train_model):
    module = ViewFlattenModel()
    weight, rng_state, thread_count = (
        module.conv.weight.clone(),
        torch.get_rng_state(),
        torch.get_num_threads(),
    )
    with torch.no_grad():
        run = train_model(module)
    assert run.test_accuracy > 0.9
    assert not torch.equal(run.module().conv.weight, weight)
    assert torch.equal(module.conv.weight, weight)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == thread_count


def test_frozen_weights_are_not_updated(train_model):
    module = nn.Sequential(
        nn.Conv2d(1, 4, 3).requires_grad_(False), nn.Flatten(), nn.Linear(784, 3)
    )
    assert torch.equal(train_model(module, epochs=1).module()[0].weight, module[0].weight)


@pytest.mark.parametrize(
    ("head_layers", "message"),
    [
        ([nn.Linear(256, 3), nn.Unflatten(1, (3, 1))], "has 3 classes"),
        ([nn.Linear(256, 3), nn.Softmax(1)], "softmax"),
    ],
)
def test_invalid_classifier_is_rejected(train_model, head_layers, message):
    with pytest.raises(InputError, match=message):
        train_model(nn.Sequential(nn.Flatten(), *head_layers))


def test_user_code_error_includes_its_traceback(train_model):
    class TrainingFailureModel(ViewFlattenModel):
        def forward(self, x):
            assert not self.training, "only when training"
            return super().forward(x)

    with pytest.raises(InputError, match=r"(?s)test_runs\.py.*only when training"):
        train_model(TrainingFailureModel())


def test_batch_norm_rejects_one_value_per_channel(train_model, model_path, edit_model):
    edit_model("units = 32 },", 'units = 32 }, { type = "batch_norm" },')
    with pytest.raises(InputError, match="batch"):
        train_model(model_path, batch_size=1)


@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_diverged_run_raises_and_stores_no_record(train_model, model_path, tmp_path, engine):
    with pytest.raises(JobError, match=r"NaN.*epoch \d+.*learning-rate"):
        train_model(model_path, learning_rate=1e12, engine=engine)
    assert not list(tmp_path.glob("results/*.json"))


def test_bf16_requires_hardware_support(train_model, model_path):
    if has_bf16("cpu"):
        assert train_model(model_path).precision == "bf16"
    else:
        assert train_model(model_path).precision == "fp32"
        with pytest.raises(InputError, match="no bf16"):
            train_model(model_path, precision="bf16")


@pytest.mark.parametrize("engine", ["auto", "stock"])
def test_bf16_run_converges(train_model, model_path, engine, monkeypatch):
    # Without hardware support, torch emulates bf16.
    monkeypatch.setattr("scnnbench.trainer.engines.selection.has_bf16", lambda device: True)
    run = train_model(model_path, engine=engine)
    assert run.precision == "bf16"
    assert run.test_accuracy > 0.9


def test_paper_recipe_defaults_to_fp32(train_model, model_path, monkeypatch):
    monkeypatch.setattr("scnnbench.trainer.engines.selection.has_bf16", lambda device: True)
    assert train_model(model_path, recipe="paper", epochs=1, engine="stock").precision == "fp32"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["icn"], "Did you mean 'icnn'"),
        (["scnnb", "--dataset", "mnsit"], "mnist"),
        (["scnnb", "--batch-size", 0], "batch_size"),
        (["scnnb", "--recipe", "fsat"], "Did you mean 'fast'"),
        (["icnn", "--image-shape", "1x9x9"], "too small"),
        (["scnnb", "--shift", 16, "--epochs", 1], "shift"),
    ],
)
def test_invalid_arguments_are_rejected(cli, dataset_path, args, message):
    assert message in cli.get_error_message("train", "--dataset", dataset_path, *args)


def test_triton_engine_has_no_silent_fallback(train_model, model_path):
    with pytest.raises(InputError, match="needs --device cuda"):
        train_model(model_path, engine="triton")
    with pytest.raises(InputError, match="needs a layer list"):
        train_model(ViewFlattenModel(), engine="triton")


def test_missing_gpu_has_no_cpu_fallback(cli, dataset_path):
    args = ("train", "scnnb", "--dataset", dataset_path, "--device", "cuda")
    assert "CUDA is not available" in cli.get_error_message(*args, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.cuda
def test_mixed_precision_converges_on_cuda(train_model, model_path):
    assert train_model(model_path, device="cuda").test_accuracy > 0.9
    assert train_model(model_path, device="cuda", engine="triton").test_accuracy > 0.9
    assert train_model(ViewFlattenModel(), device="cuda").test_accuracy > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("requested_engine", "engine"), [("triton", "triton"), ("auto", "cuda-graph")]
)
def test_cuda_graph_losses_match_cpu(
    train_model, model_path, edit_model, requested_engine, engine, optimizer, monkeypatch
):
    """An epoch is a 16-step graph and a 2-step graph with a partial batch. The rate decays."""
    monkeypatch.setattr(
        "scnnbench.trainer.engines.selection.has_triton", lambda: engine == "triton"
    )
    edit_model("rate = 0.2", "rate = 0")
    options = {"optimizer": optimizer, "learning_rate": 3e-4, "precision": "fp32", "batch_size": 15}
    options |= {"rotation": 5, "schedule": "linear"}
    cuda_run, cpu_run = (
        train_model(model_path, device="cuda", engine=requested_engine, **options),
        train_model(model_path, **options),
    )
    assert cuda_run.engine == engine
    assert get_losses(cuda_run) == pytest.approx(get_losses(cpu_run), rel=2e-2)
