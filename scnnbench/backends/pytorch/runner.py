"""The `torch` and `compile` backends, which run the user's module unmodified."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from scnnbench.backends.output_check import compute_output_error
from scnnbench.backends.pytorch.layer_timing import time_modules
from scnnbench.backends.pytorch.model import list_tensors, load_payload, replace_input, to_arrays
from scnnbench.backends.pytorch.timer import create_timer
from scnnbench.backends.registry import get_backend
from scnnbench.backends.runner import LayerSamples, Runner, RuntimeInfo
from scnnbench.backends.warmup import CallTimes
from scnnbench.backends.workers.config import WorkerConfig
from scnnbench.errors import InputError, JobError
from scnnbench.models.user_errors import wrap_user_errors
from scnnbench.system.process_memory import measure_peak_growth
from scnnbench.system.torch_settings import get_precision_flags, has_bf16, set_tf32

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PRECISION_BY_DTYPE = {torch.float32: "fp32", torch.float64: "fp64"} | {
    dtype: precision for precision, dtype in HALF_DTYPES.items()
}
_MAC_OPERATORS = ("convolution", "_convolution", "mm", "addmm", "bmm", "baddbmm")
# Costs the same arithmetic as any other rate. A realistic one would overfit the single batch, and
# the step would then be timed on denormal gradients, which are slow.
LEARNING_RATE = 1e-12
CHANNELS_LAST_TOLERANCE = 1e-5  # relative L2 error; the kernels differ only in summation order


class _PrecisionRecorder(TorchDispatchMode):
    """Records the output precision of each convolution and matmul."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.precisions: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator = func.__name__.partition(".")[0]
        if operator in _MAC_OPERATORS and result.dtype in _PRECISION_BY_DTYPE:
            self.precisions.add(_PRECISION_BY_DTYPE[result.dtype])
        return result


class EagerRunner(Runner):
    provider = "aten"
    supports_loss_scaling = True

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        torch.set_num_threads(config.threads)
        self.runtime_info.provider = self.provider
        self.timer = create_timer(config.device)
        self.is_training = config.mode == "train"
        if config.precision == "bf16" and not has_bf16(config.device):
            note = "No bf16 instructions were detected, so bf16 may be emulated."
            self.runtime_info.notes.append(note)
        torch.set_grad_enabled(self.is_training)
        self.uses_autocast = self.is_training and config.precision in HALF_DTYPES
        self._load_model()
        try:
            self.run_first_call()
        except InputError:
            if self.uses_autocast or config.precision not in HALF_DTYPES:
                raise
            self.uses_autocast = True  # the forward pass may create fp32 tensors
            self._load_model()
            self.run_first_call()

    def _load_model(self) -> None:
        config = self.config
        dtype = HALF_DTYPES.get(config.precision, torch.float32)
        dtype = torch.float32 if self.uses_autocast else dtype
        self.model = load_payload(config.payload).to(config.device, dtype)
        if config.device == "cuda":  # after the import of the model's code, which may set these
            set_tf32(config.precision == "tf32")
            torch.backends.cudnn.benchmark = True  # ONNX Runtime searches for algorithms too
        self.runtime_info.flags["weights"] = str(dtype).removeprefix("torch.")
        self.runtime_info.flags["autocast"] = self.uses_autocast
        if any(".quantized" in type(layer).__module__ for layer in self.model.module.modules()):
            self.runtime_info.precision = "int8"
        self.phases: list[Callable[[], object]] = [self._run_inference]
        if self.is_training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        module = self.model.module
        with wrap_user_errors():
            module.train()
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not parameters:
            raise InputError("The model has no trainable parameter, so it has no training step.")
        self.optimizer = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9)
        scales_loss = self.supports_loss_scaling and self.config.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self.config.device, init_scale=128, enabled=scales_loss)
        self.labels: torch.Tensor | None = None
        self.runtime_info.flags |= {"optimizer": "SGD with momentum", "loss_scaling": scales_loss}
        self.phases = [self._run_forward, self._run_backward, self._step_optimizer]

    def _apply_autocast(self) -> AbstractContextManager[Any]:
        if not self.uses_autocast:
            return nullcontext()
        dtype = HALF_DTYPES[self.config.precision]
        return torch.autocast(self.config.device, dtype, cache_enabled=False)

    def _run_inference(self) -> Any:
        if not self.uses_autocast:  # avoids a context manager in the timed region
            return self.model.forward()
        with self._apply_autocast():
            return self.model.forward()

    def _run_forward(self) -> None:
        with self._apply_autocast():
            outputs = [
                output for output in list_tensors(self.model.forward()) if output.requires_grad
            ]
            if not outputs:
                raise InputError(
                    "No output depends on a trainable parameter, so the model cannot train."
                )
            self.loss = sum(map(self._compute_loss, outputs[1:]), self._compute_loss(outputs[0]))

    def _compute_loss(self, output: torch.Tensor) -> torch.Tensor:
        if output.ndim != 2:
            return output.float().square().mean()
        if self.labels is None or len(self.labels) != len(output):
            self.labels = torch.zeros(len(output), dtype=torch.long, device=output.device)
        return nn.functional.cross_entropy(output, self.labels)

    def _run_backward(self) -> None:
        self.scaler.scale(self.loss).backward()

    def _step_optimizer(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def run_first_call(self) -> None:
        self.timer.synchronize()  # waits for the host-to-device copies
        with wrap_user_errors():
            super().run_first_call()

    def time_call(self) -> CallTimes:
        timer = self.timer
        if not self.is_training:
            start = time.perf_counter()
            self.phases[0]()
            timer.synchronize()
            return (1000 * (time.perf_counter() - start),)
        start, events = time.perf_counter(), [timer.record_event()]
        for phase in self.phases:
            phase()
            events.append(timer.record_event())
        timer.synchronize()
        total_ms = 1000 * (time.perf_counter() - start)
        return total_ms, *(timer.get_elapsed_ms(*pair) for pair in pairwise(events))

    def compute_outputs(self, images: np.ndarray | None = None) -> list[np.ndarray]:
        if images is not None and not get_backend(self.config.backend).requires_static_shapes:
            return self._compute_batch_outputs(images)
        arrays = self.load_reference_inputs() if images is None else [images]
        # Earlier calls may have modified the inputs in place.
        for tensor, array in zip(list_tensors(self.model.inputs), arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        return to_arrays(self.phases[0]())

    def _compute_batch_outputs(self, images: np.ndarray) -> list[np.ndarray]:
        if self._supports_channels_last:
            try:
                return self._run_in_format(images, torch.channels_last)
            except RuntimeError:  # `view` can reject these strides at some batch sizes only
                self._supports_channels_last = False
        with wrap_user_errors():
            return self._run_in_format(images, torch.contiguous_format)

    @cached_property
    def _supports_channels_last(self) -> bool:
        """Whether the model reproduces the reference in the layout that CPU kernels prefer."""
        reference = self.config.reference.load()
        if (self.config.device, self.config.precision) != ("cpu", "fp32"):
            return False
        try:
            outputs = self._run_in_format(reference.inputs[0], torch.channels_last)
            error = compute_output_error(outputs, reference.outputs)
        except Exception:  # the model's code requires contiguous tensors
            return False
        return error <= CHANNELS_LAST_TOLERANCE

    def _run_in_format(
        self, images: np.ndarray, memory_format: torch.memory_format
    ) -> list[np.ndarray]:
        (previous_input,) = list_tensors(self.model.inputs)
        tensor = torch.from_numpy(images).to(previous_input, copy=True, memory_format=memory_format)
        self.model.inputs = replace_input(self.model.inputs, tensor)
        return to_arrays(self._run_inference())

    def measure_peak_memory(self) -> int | None:
        if self.config.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.time_call()
            return torch.cuda.max_memory_allocated()
        persistent_tensors = list_tensors([self.model.list_weights(), self.model.inputs])
        if self.is_training:
            persistent_tensors += list_tensors(list(self.optimizer.state.values()))
        if self.runtime_info.precision == "int8":  # packed weights are not parameters or buffers
            persistent_tensors += list_tensors(list(self.model.module.state_dict().values()))
        storages = [
            tensor.untyped_storage() for tensor in persistent_tensors if not tensor.is_sparse
        ]
        growth_bytes = measure_peak_growth(self.time_call)
        sizes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return None if growth_bytes is None else growth_bytes + sum(sizes_by_address.values())

    def sample_layers(self, call_count: int) -> list[LayerSamples]:
        with self._apply_autocast():
            return time_modules(self.model, self.timer, call_count)

    def list_compute_precisions(self) -> list[str]:
        if self.runtime_info.precision == "int8":  # quantized modules use other operators
            return ["int8"]
        with _PrecisionRecorder() as recorder:
            self._run_inference()
        return sorted(recorder.precisions)

    def get_runtime_info(self) -> RuntimeInfo:
        # Read the settings back, because the model's forward pass may have changed them.
        info, is_cuda = self.runtime_info, self.config.device == "cuda"
        info.threads = torch.get_num_threads()
        precision_flags = get_precision_flags()
        matmul_flag, conv_flag = (
            ("cuda.matmul", "cudnn.conv") if is_cuda else ("mkldnn.matmul", "mkldnn.conv")
        )
        info.flags["matmul_fp32_precision"] = precision_flags[matmul_flag]
        info.flags["conv_fp32_precision"] = precision_flags[conv_flag]
        for name, value in precision_flags.items():
            is_reduced = value in ("tf32", "bf16") and name.startswith("cu") == is_cuda
            if is_reduced and self.config.precision == "fp32":
                raise JobError(
                    f"The model's forward pass sets torch.backends.{name}.fp32_precision to "
                    f"{value}, so this is not an fp32 timing. Remove that setting, and select the "
                    "precision with --precision."
                )
        if is_cuda:
            cudnn = torch.backends.cudnn
            info.flags |= {"cuda": torch.version.cuda, "cudnn": cudnn.version()}
            info.flags["cudnn_benchmark"] = cudnn.benchmark
        else:
            info.flags["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
        return info


class CompileRunner(EagerRunner):
    provider = "inductor"

    def _load_model(self) -> None:
        super()._load_model()
        if self.model.has_lazy_weights:
            self._run_inference()
        self.model.module = torch.compile(self.model.module, dynamic=False)  # type: ignore

    def list_compute_precisions(self) -> list[str]:
        with torch.compiler.set_stance("force_eager"):  # compiled kernels bypass the dispatcher
            return super().list_compute_precisions()

    def run_first_call(self) -> None:
        from torch._dynamo.exc import TorchDynamoException
        from torch._dynamo.utils import counters

        try:
            super().run_first_call()
        except InputError as error:
            if not isinstance(error.__cause__, TorchDynamoException):
                raise
            cause = str(error.__cause__).strip().splitlines()[0]
            raise JobError(f"torch.compile failed: {cause}") from error.__cause__
        self.runtime_info.compile_ms = self.runtime_info.first_call_ms
        if not (graph_count := counters["stats"]["unique_graphs"]):
            raise JobError("torch.compile captured no graph, so the model would run in eager mode.")
        self.runtime_info.flags["graphs"] = graph_count
        super().run_first_call()
