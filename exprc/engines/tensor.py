"""This module has `Tensor`, and turns tensors, NumPy arrays and numbers into the leaves of a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exprc.engines.frozen.storage import FrozenStorage
from exprc.errors import ArgumentError, DTypeError, ShapeError, SharingError
from exprc.interop import foreign
from exprc.ir.builders.elementwise import scalar, typed_input
from exprc.ir.graph.nodes import Node

if TYPE_CHECKING:
    from exprc.engines.backend import Storage
    from exprc.engines.engine import ComputeEngine


class Tensor:
    """A tensor is an array in an engine's memory. Engines make them, and `np.asarray` reads one.

    On the CPU, neither that nor DLPack makes a copy, unless the tensor is frozen.
    """

    # A replay's generated code reads `_engine` and `_storage` directly, because a property would cost a call.
    __slots__ = ("__weakref__", "_engine", "_storage")

    def __init__(self, engine: ComputeEngine, storage: Storage) -> None:
        self._engine = engine
        self._storage = storage

    @property
    def engine(self) -> ComputeEngine:
        return self._engine

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._storage.shape)

    @property
    def ndim(self) -> int:
        return len(self._storage.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._storage.dtype
        return dtype

    @property
    def is_frozen(self) -> bool:
        """This is true for a parameter or buffer of a model that `nn.freeze` has given. Nothing can write to it."""
        return type(self._storage) is FrozenStorage

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if isinstance(self._storage, np.ndarray):
            return np.array(self._storage, dtype, copy=copy)
        if self.is_frozen:
            if copy is False:
                raise _not_shared()
            # Other libraries write through a read-only view, so this is a copy. Its flag only shows a write up.
            values = np.asarray(self._engine.to_matrix(self), dtype)
            values.flags.writeable = bool(copy)
            return values
        if copy is False:
            raise ArgumentError("needs-copy", "a tensor off the CPU cannot become an array without a copy.")
        return np.asarray(self._engine._backend.download(self._storage), dtype)

    def __float__(self) -> float:
        if self.dtype.kind == "c":
            raise DTypeError("not-a-number", "a complex tensor is not a float. Use complex().")
        return complex(self).real

    def __complex__(self) -> complex:
        if math.prod(self.shape) != 1:
            raise DTypeError("not-a-number", f"a tensor of shape {self.shape} is not one number.")
        return complex(np.asarray(self).item())

    def __dlpack__(self, **options: Any) -> Any:
        return self._host_memory().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._host_memory().__dlpack_device__()

    def _host_memory(self) -> NDArray[Any]:
        if self.is_frozen:
            raise _not_shared()
        if not isinstance(self._storage, np.ndarray):
            raise SharingError(
                "needs-copy", "a tensor off the CPU cannot be shared by DLPack. Copy it with np.asarray."
            )
        return self._storage

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """The copy has new memory on the same engine. A frozen tensor needs none."""
        return self if self.is_frozen else self._engine._new(leaf_node(self))

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self._engine.device().value})"


def freeze_tensor(tensor: Tensor, *, prepare: bool = True) -> None:
    """Freeze a tensor that an engine has allocated, and whose memory nothing else refers to.

    Without `prepare`, nothing is folded or laid out anew, so the kernels stay those that a registry has.
    """
    if not tensor.is_frozen:
        tensor._storage = FrozenStorage(tensor._engine._backend, tensor._storage, prepare)


def place_together(tensors: Sequence[Tensor]) -> None:
    """Give distinct tensors of one engine new memory side by side. Their elements are lost, so do this first."""
    if tensors:
        backend = tensors[0]._engine._backend
        for tensor, storage in zip(tensors, backend.together([x._storage for x in tensors]), strict=True):
            tensor._storage = storage
        backend.release_idle()


def _not_shared() -> SharingError:
    return SharingError("frozen-parameter", "a frozen tensor's memory cannot be shared. Copy it with np.array.")


def plain_array(value: Any) -> NDArray[Any]:
    """Return the value as an ndarray, without a copy if it is one. Raise an error if that would lose its meaning."""
    if isinstance(value, np.ndarray):
        foreign.check_subclass(value)
    elif foreign.is_array_like(value):
        value = foreign.as_array(value)
    if foreign.is_dask_array(value):
        raise DTypeError("unsupported-array", "a Dask array works only as an argument of a jitted function.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError("ragged-array", f"cannot make an array of this {type(value).__name__}: {error}") from None


def destination_node(out: Any) -> Node:
    """Return a leaf for an array that is to be written. Anything that would need converting first is refused."""
    if not isinstance(out, Tensor | np.ndarray):
        raise DTypeError("not-an-array", f"expected a Tensor or a NumPy array, not {type(out).__name__}.")
    return leaf_node(out)


def leaf_node(value: Any) -> Node:
    """Return a leaf for a tensor or an array, which is read when the graph runs, or a run-time scalar for a number."""
    if isinstance(value, int | float | complex | np.generic):
        return scalar(value)
    data = value if isinstance(value, Tensor) else plain_array(value)
    if data.dtype == object:
        what = "an array of Python objects" if foreign.is_array_like(value) else type(value).__name__
        raise DTypeError("not-an-array", f"expected a tensor, an array of numbers or a number, not {what}.")
    return Node(typed_input(data.shape, data.dtype), (), data)
