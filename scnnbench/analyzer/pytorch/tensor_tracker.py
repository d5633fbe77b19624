"""Tracking each tensor's allocation, gradient requirement and value validity during a run."""

from dataclasses import dataclass

import torch

from scnnbench.analyzer.trace import Allocation, TensorInfo


@dataclass(slots=True)
class StorageState:
    allocation: Allocation
    requires_grad: bool = False
    is_external: bool = False  # existed before the run, and must be restored
    is_stale: bool = False  # a write was skipped, so its values are invalid
    is_data_dependent: bool = False  # depends on input values or random numbers
    owner: str | None = None  # the module that has it as a parameter


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def count_elements(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.dtype == torch.float4_e2m1fn_x2 else 1)


def _get_storage_address(tensor: torch.Tensor) -> int:
    if not torch._C._has_storage(tensor):  # a sparse tensor
        return tensor._cdata
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def _count_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class TensorTracker:
    """The state of each storage, keyed by address so that no intermediate tensor is kept alive.

    An address can be reused, but every new tensor is an operator's result and replaces the old
    entry.
    """

    def __init__(self) -> None:
        self._storages: dict[int, StorageState] = {}
        self._detached: set[int] = set()
        self._external_tensors: list[torch.Tensor] = []

    def register_external(
        self, tensor: torch.Tensor, is_activation: bool, owner: str | None = None
    ) -> StorageState:
        """Register a tensor that no recorded operator created, such as an input or a parameter."""
        previous = self._storages.get(_get_storage_address(tensor))
        needs_grad = tensor.requires_grad and not is_activation
        storage = self._storages[_get_storage_address(tensor)] = StorageState(
            Allocation(_count_bytes(tensor), is_activation),
            requires_grad=needs_grad,
            is_external=True,
            is_stale=previous is not None and previous.is_stale,
            is_data_dependent=is_activation,
            owner=owner,
        )
        if previous is not None and previous.is_external and previous.requires_grad != needs_grad:
            # Parameters can share one allocation, as in cuDNN's recurrent layers.
            storage.requires_grad = True
        if not needs_grad:
            self._detached.update([tensor._cdata] if storage.requires_grad else [])
        self._external_tensors.append(tensor)
        return storage

    def get_storage(self, tensor: torch.Tensor) -> StorageState:
        return self._storages.get(_get_storage_address(tensor)) or self.register_external(
            tensor, is_activation=False
        )

    def has_values(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and not self.get_storage(tensor).is_stale

    def is_data_dependent(self, tensor: torch.Tensor) -> bool:
        return self.get_storage(tensor).is_data_dependent

    def detach(self, tensor: torch.Tensor) -> None:
        self._detached.add(tensor._cdata)

    def get_info(self, tensor: torch.Tensor) -> TensorInfo:
        storage = self.get_storage(tensor)
        shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.size())
        requires_grad = storage.requires_grad and tensor._cdata not in self._detached
        itemsize = tensor.element_size()
        if itemsize == 1 and tensor.dtype == torch.float4_e2m1fn_x2 and shape:
            axis = -2 if len(shape) > 1 and tensor.stride(-1) != 1 else -1
            unpacked_shape = list(shape)
            unpacked_shape[axis] *= 2
            return TensorInfo(tuple(unpacked_shape), 0.5, requires_grad, storage.allocation)
        return TensorInfo(shape, itemsize, requires_grad, storage.allocation)

    def add_results(
        self,
        results: list[torch.Tensor],
        inputs: list[torch.Tensor],
        requires_grad: bool,
        is_activation: bool,
        is_data_dependent: bool,
    ) -> bool:
        """Register an operator's results, and return whether any of them is a new allocation."""
        sources = {_get_storage_address(tensor): tensor for tensor in inputs}
        has_allocated = False
        for result in results:
            address = _get_storage_address(result)
            source = sources.get(address)
            if source is None:
                has_allocated = True
                needs_grad = requires_grad and (result.is_floating_point() or result.is_complex())
                self._storages[address] = StorageState(
                    Allocation(_count_bytes(result), is_activation),
                    needs_grad,
                    is_data_dependent=is_data_dependent,
                )
            if source is not None and source._cdata in self._detached:
                self._detached.add(result._cdata)
            else:
                self._detached.discard(result._cdata)
        return has_allocated

    def record_write(
        self,
        tensor: torch.Tensor,
        requires_grad: bool,
        is_activation: bool,
        is_data_dependent: bool,
    ) -> None:
        """Update the state of `tensor` after an in-place write."""
        storage = self.get_storage(tensor)
        storage.is_data_dependent |= is_data_dependent
        if requires_grad and tensor.is_floating_point():
            storage.requires_grad = True
            self._detached.discard(tensor._cdata)
        if is_activation and not storage.is_external:
            storage.allocation.is_activation = True
