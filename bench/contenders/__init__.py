"""The libraries that are timed. Each is imported only by the process that runs it."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.operations import Case

SUBJECT = "exprc"


@dataclass(frozen=True)
class Entry:
    label: str
    module: str
    class_name: str


CONTENDERS = {
    SUBJECT: Entry("exprc", "with_exprc", "Exprc"),
    "numpy": Entry("NumPy", "with_numpy", "NumPy"),
    "numexpr": Entry("numexpr", "with_numexpr", "Numexpr"),
    "numba": Entry("Numba", "with_numba", "Numba"),
    "torch": Entry("PyTorch", "with_torch", "Eager"),
    "torch.compile": Entry("torch.compile", "with_torch", "Compiled"),
    "jax": Entry("JAX", "with_jax", "Jax"),
    "transformers": Entry("transformers", "with_transformers", "Transformers"),
}


@dataclass(frozen=True)
class Call:
    """`function(*arguments)` is what is timed. It returns only when the work is done."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    renew: Callable[[], Sequence[Any]] | None = (
        None  # makes each timed call's arguments, if the function writes to them
    )


class Contender:
    def __init__(self, threads: int | None, target: str | None) -> None:
        """A peer's threads and instruction set come from `bench.environment`, before it is imported."""
        self._functions: dict[str, Callable[..., Any] | None] = {}

    def describe(self) -> str:
        """The version, and the instruction set in use."""
        raise NotImplementedError

    def build(self, name: str) -> Callable[..., Any] | None:
        """The function for an operation, or None where this library has no sensible way to write it."""
        raise NotImplementedError

    def upload(self, array: np.ndarray) -> Any:
        return array

    def compiles(self) -> int | None:
        """How many kernels have been compiled, if the library counts them."""
        return None

    def bind(self, case: Case) -> Call | None:
        """The call for `case`, on fresh inputs."""
        if case.name not in self._functions:
            self._functions[case.name] = self.build(case.name)
        function = self._functions[case.name]
        return None if function is None else Call(function, list(map(self.upload, case.make_inputs())))


def load_contender(name: str, threads: int, target: str | None) -> Contender:
    entry = CONTENDERS[name]
    contender: Contender = getattr(importlib.import_module(f"{__name__}.{entry.module}"), entry.class_name)(
        threads, target
    )
    return contender


def collect_results(case: Case, call: Call, returned: Any) -> list[np.ndarray]:
    """What a call that gave back `returned` computed, as NumPy arrays."""
    if returned is None:
        returned = tuple(call.arguments[index] for index in case.operation.written)
    return [np.asarray(each) for each in (returned if isinstance(returned, tuple) else (returned,))]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy on a cache line, as PyTorch and JAX allocate, that keeps the huge pages that NumPy asks for."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
