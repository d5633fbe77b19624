import subprocess
import sys

import pytest
import torch
import torchscript
from torch import nn

from scnnbench.models.identity import compute_model_digest
from scnnbench.models.resolve import resolve_model

# As in a notebook: the classes and functions have no source file.
SOURCE = """
import torch
from torch import nn
GAIN = 2
def helper(x): return x * GAIN
class Base(nn.Module):
    def finish(self, x): return x + 1
class Net(Base):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.repeats = nn.Linear(2, 2), nn.Linear(2, 2), 1
        self.b.load_state_dict(self.a.state_dict())
        self.table, self.options = torch.ones(2), {"mode": "x"}
        self.register_buffer("scale", torch.ones(1), persistent=False)
        slope = 3
        self.act = lambda x: x * slope
    def forward(self, x): return self.finish([helper(y) - 4 for y in x])
torch.manual_seed(0)
net = Net()
"""


def compute_source_digest(source):
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return compute_model_digest(resolve_model(namespace["net"]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 2", "GAIN = 3"),
        ("x * GAIN", "x / GAIN"),
        ("x + 1", "x + 2"),
        ("- 4", "- 5"),
        ("slope = 3", "slope = 4"),
        ("(2, 2), 1", "(2, 2), 2"),
        ("torch.ones(2)", "torch.zeros(2)"),
        ("torch.ones(1)", "torch.zeros(1)"),
        ('"x"', '"y"'),
        ("seed(0)", "seed(1)"),
        ("net = Net()", "net = Net(); net.b.weight = net.a.weight"),
        ("net = Net()", "net = Net(); net.a.requires_grad_(False)"),
        ("net = Net()", "net = Net(); net.a.register_forward_hook(lambda m, i, o: -o)"),
    ],
)
def test_behavior_change_changes_the_digest(old, new):
    assert old in SOURCE
    assert compute_source_digest(SOURCE.replace(old, new)) != compute_source_digest(SOURCE)


def test_digest_ignores_line_numbers_and_annotation_access():
    source = SOURCE.replace("class Net(Base):", "class Net(Base):\n    repeats: int")
    assert compute_source_digest(source) == compute_source_digest("\n\n" + source)
    assert compute_source_digest(source) == compute_source_digest(source + "Net.__annotations__")


def test_digest_is_independent_of_process_and_training_mode():
    script = "from scnnbench.models.pytorch.live_digest import compute_live_digest\n"
    script += "print(compute_live_digest(net.eval()))"
    process = subprocess.run(
        [sys.executable, "-c", SOURCE + script], capture_output=True, text=True
    )
    assert process.stdout.strip() == compute_source_digest(SOURCE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        torchscript.script,
        torch.fx.symbolic_trace,
        torch.ao.quantization.quantize_dynamic,
        lambda module: torchscript.freeze(torchscript.script(module.eval())),
        lambda module: module.bfloat16(),
    ],
)
def test_digest_of_wrapped_module_covers_weights_and_attributes(wrap):
    def compute_wrapped_digest(seed, activation):
        torch.manual_seed(seed)
        return compute_model_digest(resolve_model(wrap(nn.Sequential(nn.Linear(2, 2), activation))))

    assert compute_wrapped_digest(0, nn.ELU()) == compute_wrapped_digest(0, nn.ELU())
    assert (
        len(
            {
                compute_wrapped_digest(0, nn.ELU()),
                compute_wrapped_digest(1, nn.ELU()),
                compute_wrapped_digest(0, nn.ELU(2.0)),
            }
        )
        == 3
    )
