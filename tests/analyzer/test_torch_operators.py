"""Grouped, fused and composite operators, mkldnn modules, and data-dependent counts."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import mkldnn

from scnnbench import analyze

pytestmark = pytest.mark.filterwarnings("ignore")
needs_mkldnn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs mkldnn")


def create_offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def compute_scaled_mm(a, b):
    scale = torch.tensor(1.0), F.ScalingType.TensorWise
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    return F.scaled_mm(a, b.T, *scale, *scale, output_dtype=torch.float32)


def compute_grouped_mm(*ends):
    return lambda a, b: torch._grouped_mm(a, b, offs=create_offsets(*ends) if ends else None)


MAC_CASES = {
    "grouped rows": (compute_grouped_mm(4, 16), [(16, 8), (2, 8, 4)], 16 * 8 * 4),
    "grouped rows, padded": (compute_grouped_mm(4, 12), [(16, 8), (2, 8, 4)], 12 * 8 * 4),
    "grouped columns": (compute_grouped_mm(4, 16), [(2, 4, 8), (8, 16)], 4 * 8 * 16),
    "grouped depth": (compute_grouped_mm(4, 16), [(4, 16), (16, 8)], 4 * 16 * 8),
    "grouped batch": (compute_grouped_mm(), [(2, 4, 8), (2, 8, 4)], 2 * 4 * 8 * 4),
    "scaled_mm": (compute_scaled_mm, [(16, 32), (48, 32)], 16 * 32 * 48),
    "transposed tensordot": (lambda a, b: torch.tensordot(a, b.T, 2), [(8, 16), (16, 8)], 128),
    "broadcast tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(2, 3, 4), (1, 4, 5)], 40),
    "strided inner": (lambda a, b: torch.inner(a[::2], b), [(14,), (7,)], 7),
    "scalar inner": (lambda a: torch.inner(a, a.sum()), [(7,)], 0),
    "kron": (torch.kron, [(2, 3), (4, 5)], 120),
    "cosine_similarity": (lambda a, b: F.cosine_similarity(a, b, -1), [(3, 1, 7), (5, 7)], 105),
    "cdist": (torch.cdist, [(3, 7), (5, 7)], 105),
    "cdist by matmul": (torch.cdist, [(30, 7), (50, 7)], 10500),
    "cdist, p=1": (lambda a, b: torch.cdist(a, b, 1), [(3, 7), (5, 7)], 0),
    "thnn_conv2d": (
        lambda x, w: torch.ops.aten.thnn_conv2d(x, w, [3, 3]),
        [(1, 2, 5, 5), (4, 2, 3, 3)],
        72 * 9,
    ),
    "slow_conv_transpose2d": (
        lambda x, w: torch.ops.aten.slow_conv_transpose2d(x, w, [3, 3]),
        [(1, 2, 5, 5), (2, 4, 3, 3)],
        72 * 25,
    ),
}


@pytest.mark.parametrize("name", MAC_CASES)
def test_operator_macs(name, create_module):
    function, shapes, expected = MAC_CASES[name]
    function(*map(torch.ones, shapes))  # the real kernel accepts the case
    counts = analyze(create_module(lambda _, *inputs: function(*inputs)), shapes)
    assert (counts.macs, counts.uncounted, counts.notes) == (expected, [], [])


def test_tensordot_equals_einsum_for_any_memory_layout(create_module):
    rng = np.random.default_rng(0)
    for _ in range(25):
        sizes = dict(zip("abcde", rng.integers(2, 5, 5).tolist(), strict=True))
        left, right = (list(rng.permutation(list(sizes))[: rng.integers(1, 4)]) for _ in range(2))
        shared = [index for index in left if index in right]
        dims = [[term.index(index) for index in shared] for term in (left, right)]
        operands = [torch.ones([sizes[index] for index in term]) for term in (left, right)]
        operands[1] = operands[1].transpose(0, -1).contiguous().transpose(0, -1)
        counts = analyze(
            create_module(lambda _, a, b, dims=dims: torch.tensordot(a, b, dims)), operands
        )
        assert counts.macs == np.prod([sizes[index] for index in {*left, *right}]), (left, right)


def test_float4_operands_hold_two_elements_per_byte(create_module):
    def forward(self, x):
        scale = torch.ones(128 * 4, device="meta").to(torch.float8_e4m3fn)
        return torch._scaled_mm(x, self.weight.T, scale, scale, out_dtype=torch.bfloat16)

    x, weight = (torch.empty(128, 32, dtype=torch.float4_e2m1fn_x2, device="meta") for _ in "xw")
    counts = analyze(create_module(forward, weight=nn.Parameter(weight, requires_grad=False)), x)
    assert (counts.macs, counts.params, counts.weight_bytes) == (128 * 64 * 128, 8192, 4096)


def test_routed_grouped_matmul(create_module):
    def forward(self, x):
        experts = self.router(x).topk(2).indices.flatten()
        offsets = F.one_hot(experts, 4).sum(0).cumsum(0).int()
        return torch._grouped_mm(x[experts.argsort() // 2], self.experts, offs=offsets)

    module = create_module(
        forward, router=nn.Linear(8, 4), experts=nn.Parameter(torch.ones(4, 8, 16))
    )
    counts = analyze(module, (6, 8))
    assert (counts.macs, counts.uncounted) == (6 * 32 + 6 * 2 * 128, [])
    assert len(counts.notes) == 1 and "All rows are counted" in counts.notes[0]


@needs_mkldnn
@pytest.mark.parametrize("bias", [True, False])
def test_mkldnn_modules(bias):
    module = nn.Sequential(
        *(nn.Conv2d(4, 8, 3, groups=2, bias=bias), nn.BatchNorm2d(8), nn.PReLU(8)),
        nn.Linear(4, 5, bias=bias),
    ).eval()
    expected = analyze(module, (1, 4, 6, 6))
    counts = analyze(mkldnn.to_mkldnn(module), torch.ones(1, 4, 6, 6).to_mkldnn())
    assert (counts.params, counts.macs, counts.uncounted) == (expected.params, expected.macs, [])
    assert bool(counts.notes) != bias


@needs_mkldnn
def test_mkldnn_fused_operators(create_module):
    def forward(_, x, kernel, matrix):
        window, conv = ([0, 0], [1, 1], [1, 1], 2), torch.ops.mkldnn._convolution_pointwise
        y = conv(x, kernel, None, *window, "relu", [], "")
        y = conv.binary(x, y, kernel, None, *window, "add", None, None, [], None)
        return torch.ops.mkldnn._linear_pointwise(y, matrix, None, "relu", [], "")

    counts = analyze(create_module(forward), [(1, 4, 5, 5), (6, 2, 3, 3), (7, 3)])
    assert (counts.conv_macs, counts.macs) == (2 * 108 * 9, 2 * 108 * 9 + 18 * 21)


def assign_then_branch(x):
    buffer = torch.zeros(4)
    buffer[:] = x[0]
    return x if buffer.sum() > 0 else -x


DATA_DEPENDENT = {
    "bool": lambda x: x if x.max() > 0.5 else -x,
    "item": lambda x: x[:, : x.argmax().item() + 1],
    "tolist": lambda x: x[: x[0].argmax(0, True).tolist()[0] + 1],
    "numpy": lambda x: x[: int(x.argmax().numpy()) + 1],
    "equal": lambda x: x if torch.equal(x, x.relu()) else -x,
    "mask": lambda x: x[x[:, 0] > 0],
    "where": lambda x: x[torch.where(x[:, 0] > 0)[0]],
    "masked_select": lambda x: x.masked_select(x > 0),
    "unique": lambda x: x.round().unique(),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, 0),
    "one_hot": lambda x: F.one_hot(x.argmax(1)).float(),
    "random": lambda x: x if torch.rand(()) > 0.5 else -x,
    "in-place write": assign_then_branch,
}
DATA_INDEPENDENT = {
    "shape": lambda x: x if x.shape[0] > 2 else -x,
    "constant": lambda x: x if torch.ones_like(x).sum() > 0 else -x,
    "constant mask": lambda x: x[torch.tensor([True, False, True])],
    "integer index": lambda x: x[x[:, 0].argsort()],
    "masked_fill": lambda x: x.masked_fill(x > 0, 0),
    "one_hot with num_classes": lambda x: F.one_hot(x.argmax(1), 4).float(),
    "repeat_interleave by an int": lambda x: x.repeat_interleave(2, 0),
    "dropout": lambda x: F.dropout(x, training=True),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT | DATA_INDEPENDENT)
def test_data_dependent_count_has_a_note(name, create_module):
    function = (DATA_DEPENDENT | DATA_INDEPENDENT)[name]
    counts = analyze(
        nn.Sequential(nn.Linear(4, 4), create_module(lambda _, x: function(x))), (3, 4)
    )
    assert len(counts.notes) == (name in DATA_DEPENDENT)
    assert all("depends on the data" in note and " in 1." in note for note in counts.notes)


def test_early_exit_on_the_command_line(tmp_path):
    (tmp_path / "model.py").write_text(
        "from torch import nn\n"
        "class Exit(nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(4, 4)\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return y if y.abs().max() > 0 else super().forward(y)\n"
    )
    arguments = ["complexity", "model.py:Exit", "--input", "1x4", "--format", "json"]
    output = subprocess.check_output([sys.executable, "-m", "scnnbench", *arguments], cwd=tmp_path)
    (counts,) = json.loads(output)
    assert counts["macs"] == 16 and "depends on the data" in counts["notes"][0]
