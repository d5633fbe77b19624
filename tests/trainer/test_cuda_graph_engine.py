"""CudaGraphEngine's device-independent code, with eager execution instead of graph replay."""

import pytest
import torch

from scnnbench.models.layers.parser import parse_layer_list
from scnnbench.models.layers.to_torch import build_module
from scnnbench.trainer.engines import cuda_graph
from scnnbench.trainer.engines.eager import EagerEngine
from scnnbench.trainer.recipes import Recipe

LAYERS = [
    {"type": "conv", "filters": 4, "bias": False},
    {"type": "batch_norm"},
    {"type": "dropout", "rate": 0.3},
    {"type": "dense", "units": "classes"},
]


class EagerCapturer:
    """Like a graph, a replay reads the captured input buffers and overwrites one output buffer."""

    def __init__(self, device):
        pass

    def use_capture_stream(self):
        return torch.random.fork_rng([])

    def capture(self, function):
        output = torch.empty(0)

        def replay_graph():
            logits = function()
            return output.resize_(logits.shape).copy_(logits)

        return replay_graph


def make_eager_engine(images, optimizer):
    torch.manual_seed(0)
    module = build_module(parse_layer_list({"layers": LAYERS}, "test"), (2, 5, 5), 3)
    return EagerEngine(module, images, Recipe(optimizer=optimizer), torch.float32)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_replay_equals_eager_steps(monkeypatch, optimizer):
    """One graph is replayed twice per epoch, and another is captured mid-epoch."""
    monkeypatch.setattr(cuda_graph, "CudaCapturer", EagerCapturer)
    batch_sizes = [3] * (2 * cuda_graph.STEPS_PER_GRAPH + 1) + [2]
    images = torch.randn(sum(batch_sizes), 2, 5, 5)
    labels = torch.randint(3, [len(images)])
    rates = torch.linspace(1e-3, 1e-2, len(batch_sizes), dtype=torch.float64)
    eager_engine = make_eager_engine(images[:3], optimizer)
    graph_engine = cuda_graph.CudaGraphEngine(
        "test", make_eager_engine(images[:3], optimizer), images[:3]
    )
    for seed in (1, 2):
        logits = []
        for engine in (graph_engine, eager_engine):
            engine.begin_epoch(seed)
            logits.append(engine.run_steps(images * seed, labels, batch_sizes, rates / seed))
        torch.testing.assert_close(*logits)
        torch.testing.assert_close(graph_engine.get_state(), eager_engine.get_state())
