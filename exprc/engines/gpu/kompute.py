"""This runtime reaches the GPU through the library Kompute.

Kompute binds whole tensors only, enables no device feature, and puts no barrier between dispatches. So a slab is one
block, shaders keep to the baseline profile, and each dispatch and copy is submitted and waited for by itself.
"""

import ctypes
import functools
import importlib.util
import logging
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.codegen_spirv.compilers.selection import BUILD_FROM_SOURCE
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.engines.gpu.adapters import Adapter
from exprc.engines.gpu.memory.pool import ALIGNMENT, Block
from exprc.engines.gpu.runtime import BoundDispatch, Bytes, FaultReport, Recorder, Runtime
from exprc.errors import DeviceError
from exprc.support import forks
from exprc.system import SYSTEM

_objects: weakref.WeakSet[Any] = weakref.WeakSet()  # These are Kompute's. Their destructors call the driver.
_queue_lock = forks.new_lock()  # The engines on one device take turns at its queue.


def _tracked(kompute_object: Any) -> Any:
    _objects.add(kompute_object)
    return kompute_object


def _keep_objects_in_child() -> None:
    """Give each object a reference that outlasts Python, because a forked child must not call the driver."""
    for kompute_object in list(_objects):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kompute_object))


SYSTEM.register_at_fork(after_in_child=_keep_objects_in_child)


def is_available() -> bool:
    return importlib.util.find_spec("kp") is not None


def _import_kompute() -> Any:
    """Import Kompute, and undo what that does to the root logger, which is the program's own business."""
    if not is_available():
        raise DeviceError("no-runtime", f"Kompute is not installed. To get it: {BUILD_FROM_SOURCE}.")
    handlers = logging.root.handlers.copy()
    import kp

    logging.root.handlers[:] = handlers
    return kp


@functools.cache
def _open_manager(index: int) -> Any:
    """Engines share a device, because a driver allows only so many, and Kompute aborts if it is refused one."""
    return _tracked(_import_kompute().Manager(index))


class _Slab:
    """A slab is one of Kompute's tensors, which has memory on the device and a copy of it on the host."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def free(self) -> None:
        self.tensor.destroy()


class KomputeRuntime(Runtime):
    """Its recording is a list of dispatches, each with the Kompute algorithm that binds its blocks."""

    name = "kompute"
    profile = Profile()
    divides_slabs = False

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._kp = _import_kompute()
        self._manager = _open_manager(adapter.index)
        self._slabs: weakref.WeakSet[_Slab] = weakref.WeakSet()
        self._sequence = _tracked(self._manager.sequence())
        self.fault = Block(self.new_slab(ALIGNMENT), 0, ALIGNMENT)

    def _evaluate(self, operation: Any) -> None:
        """Submit one of Kompute's operations, and wait for it."""
        self.submissions += 1
        try:
            with _queue_lock:
                self._sequence.eval(operation)
        except RuntimeError as error:
            _open_manager.cache_clear()  # The next engine opens a new device.
            raise DeviceError("device-lost", f"Kompute failed on {self.adapter.name}: {error}") from None

    def new_slab(self, size: int) -> _Slab:
        slab = _Slab(_tracked(self._manager.tensor_t(np.zeros(size // 4, np.uint32))))
        self._slabs.add(slab)
        return slab

    def _on_host(self, block: Block) -> Bytes:
        """Return a view of the host's copy of a block. The copy may be stale, and the view must not be kept."""
        data: Bytes = block.slab.tensor.data().view(np.uint8)
        return data

    def write(self, block: Block, offset: int, data: Bytes) -> None:
        if data.size < block.size:  # The whole block goes to the device, so the rest of it must be fresh.
            self._evaluate(self._kp.OpTensorSyncLocal([block.slab.tensor]))
        self._on_host(block)[offset : offset + data.size] = data
        self._evaluate(self._kp.OpTensorSyncDevice([block.slab.tensor]))

    def read(self, block: Block, offset: int, out: Bytes) -> None:
        self._evaluate(self._kp.OpTensorSyncLocal([block.slab.tensor]))
        out[:] = self._on_host(block)[offset : offset + out.size]

    def prepare(self, dispatches: Sequence[BoundDispatch]) -> Recorder:
        return lambda blocks: [(dispatch, self._algorithm(dispatch, blocks)) for dispatch in dispatches]

    def _algorithm(self, dispatch: BoundDispatch, blocks: Sequence[Block]) -> Any:
        tensors = [blocks[slot].slab.tensor for slot in dispatch.slots]
        spirv, constants = dispatch.shader.spirv, np.zeros(0, np.uint32)
        return _tracked(self._manager.algorithm(tensors, spirv, dispatch.groups, constants, dispatch.pushed))

    def run(self, recording: list[tuple[BoundDispatch, Any]]) -> None:
        for dispatch, algorithm in recording:
            self._evaluate(self._kp.OpAlgoDispatch(algorithm, dispatch.pushed))

    def time(self, dispatch: BoundDispatch, blocks: Sequence[Block]) -> float:
        """Time a dispatch by the host's clock."""
        recording = self.prepare([dispatch])(blocks)
        start = time.perf_counter()
        self.run(recording)
        return time.perf_counter() - start

    def submit(self) -> None:
        """All work has already run."""

    def wait(self) -> None:
        """All work has already run."""

    def clear_fault(self) -> None:
        self.write(self.fault, 0, np.zeros(ALIGNMENT, np.uint8))

    def report_fault(self) -> FaultReport:
        word = np.zeros(1, np.uint32)
        self.read(self.fault, 0, word.view(np.uint8))
        return FaultReport(int(word[0]))

    def trim(self) -> None:
        """Kompute pools nothing."""

    def close(self) -> None:
        self._sequence.destroy()
        for slab in list(self._slabs):
            slab.free()
