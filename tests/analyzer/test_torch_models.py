"""Whole PyTorch models: layer structure, wrappers, training MACs and state restoration."""

import json
import random
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchscript
from torch import nn
from torch.utils.checkpoint import checkpoint

from scnnbench import InputError, analyze, register_formula
from scnnbench.analyzer.custom import CUSTOM_FORMULAS
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.resolve import resolve_model

pytestmark = pytest.mark.filterwarnings("ignore")


def create_cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 36, 5))


SHAPE, CONV_MACS, MACS, PARAMS = (1, 3, 8, 8), 27 * 4 * 36, 27 * 4 * 36 + 720, 112 + 8 + 725


def get_totals(counts):
    return counts.conv_macs, counts.macs, counts.params, counts.uncounted


@pytest.fixture(autouse=True)
def clear_custom_formulas():
    yield
    CUSTOM_FORMULAS.clear()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_reference_cases(shared_directory, device):
    factories = runpy.run_path(str(shared_directory / "cases/torch_cases.py"))["CASES"]
    cases = json.loads((shared_directory / "cases/torch_expected.json").read_text())
    assert cases
    for case in cases:
        with torch.device(device):
            module = factories[case["name"]]()
        counts = analyze(module, case["input_shape"])
        assert get_totals(counts) == (case["conv_macs"], case["macs"], case["params"], []), case[
            "name"
        ]
        assert sum(layer.params for layer in counts.layers) == counts.params


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_counts_are_independent_of_gradient_mode(mode):
    expected = analyze(create_cnn(), SHAPE).to_json()
    with mode():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        assert analyze(create_cnn(), torch.ones(SHAPE)).to_json() == expected
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before


@pytest.mark.cuda
def test_cuda_counts_match_cpu():
    assert analyze(create_cnn().cuda(), SHAPE).to_json() == analyze(create_cnn(), SHAPE).to_json()


def compile_in_place(module):
    module.compile()
    return module


WRAPPERS = {
    "script": torchscript.script,
    "trace": lambda module: torchscript.trace(module, torch.ones(SHAPE)),
    "compile": torch.compile,
    "compile in place": compile_in_place,
    "fx": torch.fx.symbolic_trace,
    "data parallel": nn.DataParallel,
    "export": lambda module: torch.export.export(module, (torch.ones(SHAPE),)),
    "decomposed": lambda module: WRAPPERS["export"](module).run_decompositions(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_models(wrapper):
    counts = analyze(WRAPPERS[wrapper](create_cnn().eval()), SHAPE)
    assert get_totals(counts) == (CONV_MACS, MACS, PARAMS, [])
    assert [layer.name[-1] for layer in counts.layers if layer.macs] == ["0", "5"]


def test_frozen_script_constants_count_as_parameters():
    counts = analyze(torchscript.freeze(torchscript.script(create_cnn().eval())), SHAPE)
    assert get_totals(counts) == (CONV_MACS, MACS, PARAMS - 8, [])  # batch norm is folded in


def test_pt2_file_declares_its_input_shape(tmp_path):
    fixed, dynamic = tmp_path / "fixed.pt2", tmp_path / "dynamic.pt2"
    module, example = create_cnn().eval(), (torch.ones(2, 3, 8, 8),)
    torch.export.save(torch.export.export(module, example), fixed)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), dynamic)
    assert get_totals(analyze(fixed)) == (2 * CONV_MACS, 2 * MACS, PARAMS, [])
    assert [analyze(dynamic, batch=batch).macs for batch in (1, 5)] == [MACS, 5 * MACS]
    with pytest.raises(InputError, match="exported for the shape 2×3×8×8, not 5×3×8×8"):
        analyze(fixed, batch=5)
    with pytest.raises(InputError, match="any×3×8×8, not 1×3×9×9"):
        analyze(dynamic, (1, 3, 9, 9))
    with pytest.raises(InputError, match="Add the batch dimension"):
        analyze(dynamic, (3, 8, 8))


def test_layer_names_and_collapse_by_depth(create_module):
    block = create_module(lambda self, x: x + self.conv(self.conv(x)), conv=nn.Conv2d(3, 3, 1))
    model = create_module(lambda self, x: self.block(x), block=block, unused=nn.Linear(2, 2))
    counts = analyze(model, SHAPE)
    rows = [(layer.name, layer.calls, layer.macs, layer.params) for layer in counts.layers]
    assert rows == [("block", 1, 0, 0), ("block.conv", 2, 2 * 576, 12), ("unused", 0, 0, 6)]
    assert counts.layers[1].eq3 == "2×(3×1²×3×8²)"
    assert list(counts.to_frame(depth=1).name) == ["block", "unused"]
    for frame in (counts.to_frame(), counts.to_frame(depth=1)):
        assert (frame.macs.sum(), frame.params.sum()) == (counts.macs, counts.params)


def test_html_table_escapes_layer_names():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(1000, 2))
    html = analyze(model, (1, 1000))._repr_html_()
    assert "<table" in html and "2,000" in html and "&lt;b&gt;" in html


def test_keyword_and_integer_inputs(create_module):
    def forward(self, ids, *, scale, repeats=1):
        x = self.embed(ids) * scale
        for _ in range(repeats):
            x = self.mix(x)
        return {"out": x, "note": None}

    model = create_module(forward, embed=nn.Embedding(9, 4), mix=nn.Linear(4, 4))
    inputs = {"ids": torch.ones(2, 3, dtype=torch.long), "scale": np.ones(4, "f"), "repeats": 3}
    assert analyze(model, inputs).macs == 3 * 6 * 16
    assert analyze(model, {"ids": "2x3:int64", "scale": (4,)}, batch=4).macs == 12 * 16
    with pytest.raises(InputError, match="try --input ids=2x3:int64"):
        analyze(model, {"ids": (2, 3), "scale": (4,)})


def branch_on_item(self, x):
    return self.big(x) if self.first(x).sum().item() > 0 else self.small(x)


def branch_on_list(self, x):
    return self.big(x) if self.first(x).flatten().tolist()[0] > 0 else self.small(x)


def branch_on_buffer(self, x):
    scratch = torch.zeros(1, 1)
    scratch[:] = self.first(x)
    return self.big(x) if scratch.tolist()[0][0] > 0 else self.small(x)


def branch_in_try_block(self, x):
    try:
        is_positive = bool(self.first(x) > 0)
    except Exception:
        is_positive = False
    return self.big(x) if is_positive else self.small(x)


def branch_with_cond(self, x):
    return torch.cond(self.first(x).sum() > 0, self.big, lambda x: self.small(x).repeat(1, 9), (x,))


@pytest.mark.parametrize(
    "forward",
    [branch_on_item, branch_on_list, branch_on_buffer, branch_in_try_block, branch_with_cond],
)
def test_executed_branch_is_counted(forward, create_module):
    first = nn.Linear(4, 1, bias=False)
    nn.init.ones_(first.weight)
    model = create_module(forward, first=first, big=nn.Linear(4, 9), small=nn.Linear(4, 1))
    assert get_totals(analyze(model, torch.ones(1, 4)))[1::2] == (4 + 36, [])
    assert get_totals(analyze(model, -torch.ones(1, 4)))[1::2] == (4 + 4, [])


def test_boolean_mask_indexing(create_module):
    model = create_module(lambda self, x: self.expert(x[x[:, 0] > 0]), expert=nn.Linear(2, 3))
    x = torch.cat([torch.ones(7, 2), -torch.ones(100_000, 2)])
    assert analyze(model, x).macs == 7 * 6


def test_model_larger_than_memory(create_module):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(10**6, 10**6, bias=False) for _ in range(3)))
        branching = create_module(branch_on_item, first=model, big=model, small=model)
    assert get_totals(analyze(model, (10**6, 10**6))) == (0, 3 * 10**18, 3 * 10**12, [])
    with pytest.raises(InputError, match=r"Layer 0 \(Linear\) expects 1×1000000, not 1×5"):
        analyze(model, (1, 5))
    with pytest.raises(InputError, match="depends on tensor values"):
        analyze(branching, (1, 10**6))


def test_mask_keeps_its_values_in_a_meta_model(create_module):
    def forward(self, x, mask):
        x = self.a(x)
        selected = mask.to(x.device) & (torch.arange(4, device=x.device) < 3)
        return self.a(x[: selected.sum()])

    model, mask = (
        create_module(forward, a=nn.Linear(2, 2)).to("meta"),
        torch.tensor([0, 1, 1, 1]).bool(),
    )
    assert analyze(model, (torch.ones(4, 2, device="meta"), mask)).macs == (4 + 2) * 4


class StatefulModule(nn.Module):
    """Mutates its input, parameters, buffers, attributes, mode and the random state."""

    def __init__(self, reads_values, should_raise):
        super().__init__()
        self.reads_values, self.should_raise = reads_values, should_raise
        self.body, self.lazy = create_cnn(), nn.LazyLinear(2)
        self.body[1].eval()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("history", torch.zeros(100_000))
        self.unregistered, self.cache, self.log, self.lock = (
            torch.zeros(2),
            None,
            [],
            threading.Lock(),
        )

    def forward(self, x):
        x.mul_(2)
        self.calls += 1
        self.unregistered.add_(1)
        self.history.add_(1)
        F.batch_norm(x, self.mean, torch.ones(3), training=True)
        self.body[0].weight.data = self.body[0].weight.data.renorm(2, 0, 0.1)
        self.body[0].bias.data.zero_()
        self.body[5].bias.requires_grad_(False)
        self.cache = y = self.lazy(self.body(x + torch.randn_like(x) + random.random()))
        self.log.append(np.random.rand())
        self.train()
        if self.reads_values:
            y.sum().item()
        if self.should_raise:
            raise KeyError("mine")
        return y


@pytest.mark.parametrize("reads_values", [False, True])
@pytest.mark.parametrize("should_raise", [False, True])
def test_module_input_and_random_state_are_restored(reads_values, should_raise):
    model, x = StatefulModule(reads_values, should_raise), torch.ones(2, 3, 8, 8)

    def get_state():
        modes = [
            (type(submodule), submodule.training, sorted(vars(submodule)))
            for submodule in model.modules()
        ]
        random_states = (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1:3],
        )
        return compute_model_digest(resolve_model(model)), modes, repr(random_states), x.tolist()

    before = get_state()
    with pytest.raises(InputError, match="KeyError: 'mine'") if should_raise else nullcontext():
        assert analyze(model, x).macs == 2 * (MACS + 10)
    assert get_state() == before
    model.should_raise = False
    assert model(x).shape == (2, 2)


def test_training_macs_of_first_and_frozen_layers():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 6, 1), nn.Conv2d(6, 2, 1))
    macs0, macs1, macs2 = 9 * 4 * 36, 24 * 36, 12 * 36
    assert analyze(model, (1, 4, 8, 8)).train_macs == 2 * macs0 + 3 * macs1 + 3 * macs2
    model[1].requires_grad_(False)
    assert analyze(model, (1, 4, 8, 8)).train_macs == 2 * macs0 + 2 * macs1 + 3 * macs2
    model[0].requires_grad_(False)
    counts = analyze(model, (1, 4, 8, 8))
    assert (counts.train_macs, counts.trainable_params) == (macs0 + macs1 + 2 * macs2, 14)


def forward_with_no_grad(self, x):
    with torch.no_grad():
        x = self.a(x)
    return self.b(x)


def forward_through_slice(self, x):
    buffer = torch.zeros(3, 8)
    buffer[:, :4] = self.a(x)
    return self.b(buffer[:, 2:6])


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


FORWARD_FUNCTIONS = {
    "no_grad": forward_with_no_grad,
    "detach": lambda self, x: self.b(self.a(x).detach()),
    "data": lambda self, x: self.b(self.a(x).data),
    "minus a detached copy": lambda self, x: self.b((y := self.a(x)) - y.detach()),
    "unused result": lambda self, x: (self.a(x), self.b(x))[1],
    "slice": forward_through_slice,
    "custom autograd function": lambda self, x: self.b(StraightThrough.apply(self.a(x))),
    "ones_like": lambda self, x: self.b(torch.ones_like(self.a(x))),
    "attention": lambda self, x: compute_attention(self.a(x), x, self.b(x)),
    "cell": lambda self, x: self.cell(self.a(x), self.cell(x)),
    "recurrent": lambda self, x: self.rnn(x[:, None])[0],
}


def compute_attention(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


@pytest.mark.parametrize("name", FORWARD_FUNCTIONS)
def test_training_macs_match_autograd(name, create_module):
    from torch.utils.flop_counter import FlopCounterMode

    submodules = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "cell": nn.GRUCell(4, 4)}
    model, x = (
        create_module(
            FORWARD_FUNCTIONS[name], **submodules, rnn=nn.GRU(4, 5, 2, bidirectional=True)
        ),
        torch.ones(3, 4),
    )
    with FlopCounterMode(display=False) as flop_counter:
        model(x).sum().backward()
    assert 2 * analyze(model, x).train_macs == flop_counter.get_total_flops()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputation_is_excluded(reentrant, create_module):
    def forward(self, x):
        return checkpoint(self.b, self.a(x), use_reentrant=reentrant)

    counts = analyze(create_module(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (1, 4))
    assert (counts.macs, counts.train_macs) == (32, 80)


def test_autograd_call_in_forward(create_module):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.a(x).sum(), x)

    assert get_totals(analyze(create_module(forward, a=nn.Linear(4, 3)), (2, 4)))[1::2] == (
        2 * 24,
        [],
    )


def test_residual_block_memory(create_module):
    def forward(self, x):
        return x + self.down_projection(self.up_projection(x).relu_()).view(1, 10)

    model = create_module(
        forward, up_projection=nn.Linear(10, 40, False), down_projection=nn.Linear(40, 10, False)
    )
    counts = analyze(model, (1, 10))
    assert counts.weight_bytes == 4 * 800
    # x is live until the addition
    assert counts.peak_activation_bytes == 4 * (10 + 40 + 10)
    assert counts.bytes_moved == 4 * ((10 + 400 + 40) + (40 + 40) + (40 + 400 + 10) + 30)
    assert counts.arithmetic_intensity == 1600 / counts.bytes_moved
    assert analyze(model.half(), (1, 10)).bytes_moved == counts.bytes_moved // 2


@torch.library.custom_op("scnnbench_tests::gram", mutates_args=())
def compute_gram_matrix(x: torch.Tensor, repeats: int) -> torch.Tensor:
    return x @ x.T


@pytest.mark.parametrize(
    ("function", "expected_name"),
    [
        (lambda x: torch.fft.rfft(x).real, "fft"),
        (lambda x: torch.linalg.inv(x), "inv"),
        (lambda x: torch.pdist(x), "pdist"),
        (lambda x: torch.eye(4).to_sparse() @ x, "matmul"),
        (lambda x: torch.from_numpy(x.numpy() @ x.numpy()), "numpy"),
        (lambda x: compute_gram_matrix(x, 1), "scnnbench_tests::gram"),
    ],
)
def test_unsupported_operators_are_reported(function, expected_name, create_module):
    model = create_module(lambda self, x: function(self.a(x).detach()), a=nn.Linear(4, 4))
    counts = analyze(model, (4, 4))
    assert counts.macs == 64
    assert len(counts.uncounted) == 1 and expected_name in counts.uncounted[0]
    assert "lower bounds" in counts._repr_html_()


@pytest.mark.parametrize(
    "op",
    [
        compute_gram_matrix,
        "scnnbench_tests::gram",
        "scnnbench_tests.gram",
        torch.ops.scnnbench_tests.gram,
    ],
)
def test_custom_operator_formula(op, create_module):
    @register_formula(op)
    def count_gram_macs(inputs, outputs, arguments):
        return arguments[1] * outputs[0][0] * outputs[0][1] * inputs[0][1]

    assert get_totals(
        analyze(create_module(lambda self, x: compute_gram_matrix(x, 2)), (3, 5))
    ) == (0, 90, 0, [])


def test_call_on_another_thread_is_uncounted(create_module):
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.a, x).result()

    assert analyze(create_module(forward, a=nn.Linear(2, 2)), (1, 2)).uncounted == [
        "a call on another thread"
    ]


def test_module_formula_replaces_its_forward_pass():
    class Spectral(nn.Linear):
        def forward(self, x):
            return super().forward(torch.fft.fft(x).real)

    model = nn.Sequential(Spectral(4, 4), nn.Linear(4, 2))
    register_formula(Spectral, lambda inputs, outputs: 100 * inputs[0][0], conv=True)
    assert get_totals(analyze(model, (3, 4))) == (300, 324, 30, [])
    register_formula(Spectral, lambda inputs, outputs: 0.5)
    with pytest.raises(InputError, match=r"formula for Spectral.*an integer"):
        analyze(model, (3, 4))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 1, 8, 8), r"Layer 0 \(Conv2d\) expects 1×3×8×8, not 1×1×8×8"),
        ((1, 3, 9, 9), r"Layer 5 \(Linear\) expects 1×144, not 1×196"),
        ((1, 3, 2, 2), r"Layer 0 \(Conv2d\) failed on conv2d of 1×3×2×2 and 4×3×3×3"),
        ((3, 8, 8), "lacks its batch dimension: try --input 1x3x8x8"),
        ([SHAPE, SHAPE], r"takes \(input\): too many"),
        (None, "needs an input shape"),
        ((0, 3, 8, 8), "not a shape"),
        (3.5, "An input is a shape"),
    ],
)
def test_invalid_input_has_a_single_line_error(shape, message):
    with pytest.raises(InputError, match=message) as raised:
        analyze(create_cnn(), shape)
    assert "\n" not in str(raised.value)


def test_script_shape_error_names_the_layer():
    with pytest.raises(InputError, match=r"Layer 5 \(Linear\).*1×196.*144"):
        analyze(torchscript.script(create_cnn()), (1, 3, 9, 9))
