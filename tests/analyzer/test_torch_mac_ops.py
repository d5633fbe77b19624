"""Closed-form MAC counts of torch operators and layers, derived from the shapes in each case."""

import pytest
import torch
import torch.nn.functional as F
import torchscript
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune, rnn

from scnnbench import analyze

pytestmark = pytest.mark.filterwarnings("ignore")


def prune_layer(layer):
    prune.ln_structured(layer, "weight", amount=0.5, n=2, dim=0)
    return layer


CONVOLUTIONS = {
    "1-D": (lambda: nn.Conv1d(4, 6, 5, stride=3), (2, 4, 20), 2 * 4 * 5 * 6 * 6),
    "3-D": (lambda: nn.Conv3d(2, 4, (1, 3, 3), groups=2), (1, 2, 4, 5, 6), 9 * 4 * 4 * 3 * 4),
    "no batch": (lambda: nn.Conv2d(3, 4, 3), (3, 8, 8), 3 * 9 * 4 * 36),
    "same": (lambda: nn.Conv2d(3, 4, 2, padding="same"), (1, 3, 7, 7), 3 * 4 * 4 * 49),
    "valid": (lambda: nn.Conv2d(3, 4, 3, padding="valid", dilation=2), (1, 3, 7, 7), 27 * 4 * 9),
    "circular": (lambda: nn.Conv2d(3, 4, 3, 1, 1, padding_mode="circular"), (1, 3, 5, 5), 2700),
    "reflect": (lambda: nn.Conv2d(3, 4, 3, 1, 1, padding_mode="reflect"), (1, 3, 5, 5), 2700),
    "transposed 1-D": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (2, 4, 7), 2 * 4 * 7 * 6 * 3),
    "transposed groups": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (1, 4, 5, 5), 2700),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 3, 3, 3), 54 * 3 * 8),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv2d(3, 4, 3)), (1, 3, 7, 7), 2700),
    "old weight norm": (lambda: nn.utils.weight_norm(nn.Conv2d(3, 4, 3)), (1, 3, 7, 7), 2700),
    "spectral": (lambda: parametrizations.spectral_norm(nn.Conv2d(3, 4, 3)), (1, 3, 7, 7), 2700),
    "old spectral": (lambda: nn.utils.spectral_norm(nn.Conv2d(3, 4, 3)), (1, 3, 7, 7), 2700),
    "pruned": (lambda: prune_layer(nn.Conv2d(3, 4, 3)), (1, 3, 7, 7), 2700),
    "lazy": (lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()), (1, 3, 7, 7), 2700),
    "half": (lambda: nn.Conv2d(3, 4, 3).half(), (1, 3, 7, 7), 2700),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    create_layer, shape, expected = CONVOLUTIONS[name]
    counts = analyze(create_layer(), shape)
    assert (counts.conv_macs, counts.macs, counts.uncounted) == (expected, expected, [])


def compute_attention(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


FUNCTIONS = {
    "vector · vector": (torch.matmul, [(5,), (5,)], 5),
    "matrix · vector": (torch.matmul, [(2, 3, 5), (5,)], 30),
    "vector · matrix": (torch.matmul, [(5,), (2, 5, 3)], 30),
    "broadcast": (torch.matmul, [(2, 1, 3, 4), (5, 4, 6)], 10 * 3 * 4 * 6),
    "mm": (torch.mm, [(3, 4), (4, 5)], 60),
    "out=": (lambda a, b: torch.mm(a, b, out=torch.empty(3, 5)), [(3, 4), (4, 5)], 60),
    "bmm": (torch.bmm, [(2, 3, 4), (2, 4, 5)], 120),
    "addmm": (torch.addmm, [(5,), (3, 4), (4, 5)], 60),
    "addmm_": (torch.Tensor.addmm_, [(3, 5), (3, 4), (4, 5)], 60),
    "baddbmm": (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "addbmm": (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "mv": (torch.mv, [(3, 4), (4,)], 12),
    "addmv": (torch.addmv, [(3,), (3, 4), (4,)], 12),
    "dot": (torch.dot, [(7,), (7,)], 7),
    "vdot": (torch.vdot, [(7,), (7,)], 7),
    "vecdot": (torch.linalg.vecdot, [(3, 7), (7,)], 21),
    "inner": (torch.inner, [(3, 7), (2, 7)], 42),
    "outer": (torch.outer, [(3,), (7,)], 21),
    "addr": (torch.addr, [(3, 7), (3,), (7,)], 21),
    "tensordot": (torch.tensordot, [(2, 3, 4), (3, 4, 5)], 120),
    "tensordot, all": (torch.tensordot, [(3, 4), (3, 4)], 12),
    "multi_dot": (
        lambda *matrices: torch.linalg.multi_dot(matrices),
        [(9, 2), (2, 8), (8, 1)],
        16 + 18,
    ),
    "matrix_power": (lambda matrix: torch.linalg.matrix_power(matrix, 4), [(3, 3)], 2 * 27),
    "linear, vector weight": (F.linear, [(2, 3, 4), (4,)], 24),
    "linear, rank 4": (F.linear, [(2, 3, 2, 4), (5, 4), (5,)], 12 * 20),
    "bilinear": (F.bilinear, [(2, 3, 4), (2, 3, 5), (6, 4, 5)], 6 * 120),
    "attention": (F.scaled_dot_product_attention, [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)], 2100),
    "attention, unfused": (compute_attention, [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)], 2100),
    "causal attention": (
        lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True),
        [(5, 4)],
        2 * 25 * 4,
    ),
    "grouped queries": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        [(1, 4, 5, 8), (1, 2, 7, 8)],
        2 * 4 * 5 * 7 * 8,
    ),
    "conv_tbc": (torch.conv_tbc, [(9, 2, 3), (4, 3, 5), (5,)], 6 * 2 * 60),
}
EINSUMS = {
    "ij,jk": ([(2, 3), (3, 4)], 24),
    "...qd,...kd->...qk": ([(2, 3, 5, 4), (3, 7, 4)], 6 * 5 * 7 * 4),
    "bi,ijk,bk->bj": ([(2, 3), (3, 4, 5), (2, 5)], 2 * 60 + 2 * 20),
    "ij,ij->": ([(3, 4), (3, 4)], 12),
    "i,j->ij": ([(3,), (4,)], 12),
    "ijx,jk->ik": ([(2, 3, 9), (3, 4)], 24),
    "ij,ij->ij": ([(3, 4), (3, 4)], 0),
    "bc,c->bc": ([(3, 4), (4,)], 0),
    "ij->ji": ([(3, 4)], 0),
    "ii": ([(3, 3)], 0),
}
for equation, (shapes, macs) in EINSUMS.items():
    FUNCTIONS[equation] = (lambda *x, equation=equation: torch.einsum(equation, *x), shapes, macs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_macs(name, create_module):
    function, shapes, expected = FUNCTIONS[name]
    counts = analyze(create_module(lambda _, *inputs: function(*inputs)), shapes)
    assert (counts.macs, counts.uncounted) == (expected, [])


ENCODER = 2 * (4 * 5 * 8 * 8 + 2 * 5 * 5 * 8 + 2 * 5 * 8 * 16)
LAYERS = {
    "rnn": (lambda: nn.RNN(3, 4, nonlinearity="relu"), [(5, 2, 3)], 10 * 4 * 7),
    "gru": (lambda: nn.GRU(3, 4, 2, bias=False), [(5, 3)], 5 * 12 * (7 + 8)),
    "lstm, projected": (
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True),
        [(2, 5, 3)],
        10 * 2 * (16 * (3 + 2) + 8 + 16 * (4 + 2) + 8),
    ),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), [(2, 3)], 2 * 16 * 7),
    "gru cell": (lambda: nn.GRUCell(3, 4), [(2, 3)], 2 * 12 * 7),
    "rnn cell": (lambda: nn.RNNCell(3, 4), [(3,)], 4 * 7),
    "cross attention": (
        lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=6),
        [(5, 1, 8), (7, 1, 3), (7, 1, 6)],
        2 * 5 * 64 + 7 * 8 * (3 + 6) + 2 * 5 * 7 * 8,
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        [(2, 5, 8)],
        ENCODER,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("variant", ["eager", "meta", "frozen", "script", "trace"])
def test_layer_counts_match_in_each_variant(name, variant):
    create_layer, shapes, expected = LAYERS[name]
    layer = create_layer().eval()
    params = sum(parameter.numel() for parameter in layer.parameters())
    if variant == "meta":
        layer.to("meta")
    elif variant == "frozen":
        layer.requires_grad_(False)
    elif variant == "script":
        layer = torchscript.script(nn.Sequential(layer) if isinstance(layer, nn.RNNBase) else layer)
    elif variant == "trace":
        with torch.no_grad():  # enables the fused fast paths
            layer = torchscript.trace(layer, tuple(map(torch.ones, shapes)), check_trace=False)
    counts = analyze(layer, shapes)
    assert (counts.macs, counts.params, counts.uncounted) == (expected, params, [])


def test_packed_sequence_excludes_padding(create_module):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.lstm(packed)[0])[0]

    counts = analyze(
        create_module(forward, lstm=nn.LSTM(3, 4)), (torch.ones(2, 5, 3), torch.tensor([2, 5]))
    )
    assert (counts.macs, counts.uncounted) == (7 * 16 * 7, [])


def test_padding_mask_does_not_reduce_encoder_macs():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).requires_grad_(False)
    mask = torch.tensor([[False] * 5, [False, False, True, True, True]])
    counts = analyze(encoder, {"src": torch.ones(2, 5, 8), "src_key_padding_mask": mask})
    assert (counts.macs, counts.uncounted) == (2 * ENCODER, [])


@pytest.mark.parametrize("name", ["gru", "lstm cell", "gru cell", "linear"])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_layers(name, dtype, create_module):
    create_layer, shapes, _ = LAYERS.get(name) or (lambda: nn.Linear(3, 4), [(2, 5, 3)], 0)
    layer = nn.GRU(3, 4, 2, bidirectional=True) if name == "gru" else create_layer()
    shapes = [(5, 2, 3)] if name == "gru" else shapes
    float_model = nn.Sequential(layer)
    if dtype == torch.float16 and "cell" in name:
        dtype = torch.qint8  # torch has no float16 cells
    quantized_model = quantization.quantize_dynamic(float_model, dtype=dtype)
    assert not list(quantized_model.parameters())
    counts, expected = analyze(quantized_model, shapes), analyze(float_model, shapes)
    assert (counts.macs, counts.params, counts.uncounted) == (expected.macs, expected.params, [])


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Conv2d(4, 6, 3, groups=2), nn.MaxPool2d(2), nn.Conv2d(6, 2, 1)], (2, 4, 8, 8)),
        (lambda: [nn.Conv1d(4, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)], (2, 4, 8)),
        (lambda: [nn.ConvTranspose2d(4, 6, 3, 2), nn.BatchNorm2d(6)], (1, 4, 5, 5)),
    ],
)
def test_statically_quantized_models(layers, shape):
    float_model = nn.Sequential(
        quantization.QuantStub(), *layers(), quantization.DeQuantStub()
    ).eval()
    float_model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(float_model)
    prepared(torch.randn(shape))
    counts, expected = analyze(quantization.convert(prepared), shape), analyze(float_model, shape)
    assert (counts.conv_macs, counts.macs, counts.params, counts.uncounted) == (
        expected.conv_macs,
        expected.macs,
        expected.params,
        [],
    )
    assert counts.weight_bytes < expected.weight_bytes


def test_common_non_mac_operators_are_recognized(create_module):
    def forward(self, x):
        x = self.layers(x)
        x = F.interpolate(x, scale_factor=2, mode="bilinear") + F.interpolate(x, scale_factor=2)
        x = torch.cat([x, x.flip(1).roll(1, 2)], 1).permute(0, 2, 3, 1).contiguous()
        x = torch.where(x > 0, x, x.exp()).masked_fill(x < 0, 0).cumsum(1).clamp(0, 1)
        x[:, 0] = x.mean(1) / x.std(1) + x.amax(1) * x.norm(dim=1)
        x = F.normalize(F.pad(x, (1, 1)).repeat(1, 2, 1, 1)).float().softmax(-1)
        selected = x[:, torch.arange(2)].topk(2).values.sort().values.triu()
        return F.unfold(selected, 2), F.one_hot(x.argmax(-1), 20), x.chunk(2, 1), x[x > 0.1]

    layers = nn.Sequential(
        *(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(8)),
        *(nn.RMSNorm(8), nn.LocalResponseNorm(2), nn.PReLU(), nn.GELU(), nn.Hardswish(), nn.SELU()),
        *(nn.LogSigmoid(), nn.Softplus(), nn.RReLU(), nn.Dropout2d(), nn.AvgPool2d(2, 1)),
        *(nn.AdaptiveMaxPool2d(4), nn.LPPool2d(2, 1), nn.PixelShuffle(2), nn.ZeroPad2d(1)),
    )
    counts = analyze(create_module(forward, layers=layers), (2, 4, 8, 8))
    assert (counts.macs, counts.uncounted) == (0, [])
    assert counts.other_ops > 0
