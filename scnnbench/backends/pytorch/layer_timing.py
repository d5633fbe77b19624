"""The self time of each module in eager PyTorch, which excludes its submodules' time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import fx

from scnnbench.backends.pytorch.model import LoadedModel
from scnnbench.backends.pytorch.timer import Timer
from scnnbench.backends.runner import LayerSamples

# The module's name, its caller's name, and the start and end events. A plain tuple, because it is
# built inside the timed region of the caller.
Span = tuple[str, str | None, Any, Any]


def time_modules(model: LoadedModel, timer: Timer, call_count: int) -> list[LayerSamples]:
    spans: list[Span] = []
    samples_ms: dict[str, list[float]] = defaultdict(list)
    is_graph = isinstance(model.module, fx.GraphModule)
    instrument = _instrument_graph_nodes if is_graph else _instrument_modules
    with instrument(model, timer, spans) as run_forward:
        run_forward()
        for _ in range(call_count):
            spans.clear()
            run_forward()
            timer.synchronize()
            self_times_ms: dict[str, float] = defaultdict(float)
            for name, caller, start, end in spans:
                elapsed_ms = timer.get_elapsed_ms(start, end)
                self_times_ms[name] += elapsed_ms
                if caller is not None:
                    self_times_ms[caller] -= elapsed_ms
            for name, self_time_ms in self_times_ms.items():
                samples_ms[name].append(self_time_ms)
    return [LayerSamples(name, "other", times, (name,)) for name, times in samples_ms.items()]


@contextmanager
def _instrument_modules(
    model: LoadedModel, timer: Timer, spans: list[Span]
) -> Iterator[Callable[[], Any]]:
    """Wrap each `forward`. Hooks have ten times the overhead, and disable some fast paths."""
    call_stack: list[str | None] = [None]

    def wrap_forward(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call_stack.append(name)
            start = timer.record_event()
            result = forward(*args, **kwargs)
            end = timer.record_event()
            call_stack.pop()
            spans.append((name, call_stack[-1], start, end))
            return result

        return wrapper

    modules = dict(model.module.named_modules())
    original_forwards = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        if not isinstance(module, torch.jit.ScriptModule) or hasattr(module, "forward"):
            vars(module)["forward"] = wrap_forward(name, module.forward)
    try:
        yield model.forward
    finally:
        for name, module in modules.items():
            vars(module).pop("forward", None)
            if original_forwards[name] is not None:
                vars(module)["forward"] = original_forwards[name]


@contextmanager
def _instrument_graph_nodes(
    model: LoadedModel, timer: Timer, spans: list[Span]
) -> Iterator[Callable[[], Any]]:
    """An exported program calls no modules, so attribute each node to its source module."""

    class TimingInterpreter(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if not node.op.startswith("call_"):
                return super().run_node(node)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            handler = getattr(self, node.op)
            start = timer.record_event()
            result = handler(node.target, args, kwargs)
            end = timer.record_event()
            scopes = list(node.meta.get("nn_module_stack", {}).values())
            spans.append((scopes[-1][0] if scopes else "", None, start, end))
            return result

    interpreter = TimingInterpreter(model.module)
    yield lambda: interpreter.run(*model.inputs[0], *model.inputs[1].values())
