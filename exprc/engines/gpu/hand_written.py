"""Runs a user's own compute shader in an engine's queue."""

from __future__ import annotations

import numbers
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.codegen_spirv.compilers.patches import stays_within_bindings
from exprc.codegen_spirv.limits.profiles import MAX_GROUPS, PUSHED_WORDS
from exprc.engines.gpu.memory.arrays import GpuArray
from exprc.engines.gpu.runtime import FAULT_SLOT, BoundDispatch
from exprc.errors import ArgumentError, LimitError, RegistryMissError
from exprc.store.shader_jobs import SourceJob

if TYPE_CHECKING:
    from exprc.engines.gpu.backend import GpuBackend


def run_shader(
    backend: GpuBackend,
    name: str,
    source: str,
    groups: Any,
    constants: Any,
    given: Sequence[tuple[GpuArray, bool]],
    result: GpuArray | None,
) -> None:
    """Each given array comes with whether the shader writes it."""
    arrays = [*given] if result is None else [*given, (result, True)]
    counts, pushed = _group_counts(name, groups), _pushed_words(name, constants)
    if any(len(storage.pages) > 1 for storage, _ in arrays) or len(arrays) > backend.limits.bindings:
        raise LimitError(
            "device-limit",
            f"{name}: a shader takes up to {backend.limits.bindings} arrays of {backend.limits.page_bytes:,} bytes.",
        )
    shader = backend.store.get(SourceJob(source, backend.profile, backend.compiler.name, len(arrays)), name)
    if shader is None:
        raise RegistryMissError("registry-miss", f"strict mode compiles nothing, and {name} is a hand-written shader.")
    if not stays_within_bindings(shader.spirv, len(arrays)):  # a driver would crash on one that is not there
        raise ArgumentError("bad-kernel", f"{name}: its shader may use only bindings 0 to {len(arrays) - 1} of set 0.")
    slots = range(FAULT_SLOT + 1, FAULT_SLOT + 1 + len(arrays))
    written = [slot for slot, (_, is_written) in zip(slots, arrays, strict=True) if is_written]
    step, runtime = BoundDispatch(shader, name, pushed, counts, tuple(slots), tuple(written)), backend.runtime
    with backend.guard.lock:
        outcomes, outputs = [x.outcome for x, _ in given], [x for x, is_written in given if is_written]
        if outputs:  # a failed output counts too, because nothing says how much of it the shader overwrites
            backend.outcomes.confirm(outcomes)
        if result is not None:
            result.outcome = backend.outcomes.of_run(outcomes)
        if not all(counts):
            return
        for output in outputs:
            output.known = None
        runtime.run(runtime.prepare([step])([runtime.fault] * slots.start + [x.pages[0] for x, _ in arrays]))
        backend.launch_count += 1
        if not backend.open_batches:
            runtime.submit()


def _group_counts(name: str, groups: Any) -> tuple[int, int, int]:
    counts = list(groups) if isinstance(groups, tuple | list) else [groups]
    if not (0 < len(counts) <= 3 and all(isinstance(count, numbers.Integral) and int(count) >= 0 for count in counts)):
        raise ArgumentError("bad-kernel", f"{name}: groups must be one to three counts from 0 up, not {groups!r}.")
    x, y, z = map(int, [*counts, 1, 1][:3])
    if max(x, y, z) > MAX_GROUPS:
        raise LimitError("device-limit", f"{name}: groups is {groups}, and an axis takes at most {MAX_GROUPS:,}.")
    return x, y, z


def _pushed_words(name: str, constants: Any) -> np.ndarray[Any, np.dtype[np.uint32]]:
    def packed(value: Any) -> bytes:
        if isinstance(value, numbers.Integral) and not -(2**31) <= int(value) < 2**32:
            raise OverflowError
        return struct.pack("I", int(value) % 2**32) if isinstance(value, numbers.Integral) else struct.pack("f", value)

    try:
        return np.frombuffer(b"".join(map(packed, constants)).ljust(4 * PUSHED_WORDS, b"\0"), np.uint32).reshape(
            PUSHED_WORDS
        )
    except (OverflowError, struct.error, TypeError, ValueError):
        message = f"{name}: constants must be up to {PUSHED_WORDS} numbers that fit in 32 bits, not {constants!r}."
        raise ArgumentError("bad-kernel", message) from None
