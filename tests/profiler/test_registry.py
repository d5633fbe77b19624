"""A backend is one directory and one registry line."""

import pytest

from scnnbench.backends import registry
from scnnbench.errors import InputError
from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.cases import TimingConfig, plan_cases
from scnnbench.profiler.measure import measure_cases
from scnnbench.results.store import Store

SPEC_SOURCE = """
from scnnbench.backends.onnxruntime.spec import ONNX_RUNTIME
from scnnbench.backends.spec import BackendSpec

TOY = BackendSpec(
    name="toy",
    library="toy",
    runner="toy_backend.runner:ToyRunner",
    get_unsupported_reason=lambda case: "toy cannot train." if case.mode == "train" else None,
    get_launch_benchmark=ONNX_RUNTIME.get_launch_benchmark,
    prepare_artifact=lambda case, get_onnx_file: get_onnx_file(case),
)
"""
RUNNER_SOURCE = """
from onnx.reference import ReferenceEvaluator

from scnnbench.backends.runner import Runner, measure_ms


class ToyRunner(Runner):
    def __init__(self, config):
        super().__init__(config)
        self.runtime_info.provider = "onnx.reference"
        self.evaluator = ReferenceEvaluator(str(config.onnx_file.path))
        (self.images,) = self.load_reference_inputs()
        self.run_first_call()

    def compute_outputs(self, images=None):
        return self.evaluator.run(None, {"input": self.images if images is None else images})

    def time_call(self):
        return (measure_ms(self.compute_outputs),)
"""
MODEL_SOURCE = 'input = "1x4x4"\nlayers = [{type = "dense", units = 10}]'


@pytest.fixture
def toy_backend(tmp_path, monkeypatch):
    (directory := tmp_path / "toy_backend").mkdir()
    (directory / "spec.py").write_text(SPEC_SOURCE)
    (directory / "runner.py").write_text(RUNNER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_SPECS_BY_NAME", dict(registry._SPECS_BY_NAME))
    registry.register_backend("toy_backend.spec:TOY")


def test_registered_backend_is_planned_checked_and_timed(toy_backend, tmp_path):
    (tmp_path / "dense.toml").write_text(MODEL_SOURCE)
    model = resolve_model(tmp_path / "dense.toml")
    plan = plan_cases([model], backends=["toy"], modes=["inference", "train"], threads=[1])
    assert plan.left_out == ["Left out: toy cannot train."]
    config = TimingConfig(layers=True, budget_s=0.01)
    (record,) = measure_cases(plan.cases, Store(tmp_path / "results"), config)
    assert (record.backend, record.conditions.provider) == ("toy", "onnx.reference")
    assert record.median_ms > 0 and record.check.error < 1e-5 and record.roofline.flops == 320
    assert not record.layers and any("Layers are timed only" in note for note in record.notes)


def test_unknown_backend_is_rejected_with_the_registered_names(toy_backend):
    with pytest.raises(InputError, match="cuda-graph, toy"):
        plan_cases([resolve_model("scnnb")], backends=["missing"])


def test_duplicate_name_is_rejected():
    with pytest.raises(ValueError, match="already registered"):
        registry.register_backend("scnnbench.backends.pytorch.spec:EAGER")
