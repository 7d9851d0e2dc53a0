"""This module checks a user's own compute shader, and runs it in order with the engine's other work."""

from __future__ import annotations

import numbers
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.compilers.patches import stays_within_bindings
from exprc.codegen_spirv.limits.profiles import MAX_GROUPS, PUSHED_WORDS
from exprc.engines.gpu.memory.arrays import GpuArray
from exprc.engines.gpu.runtime import FIRST_ARRAY_SLOT, BoundDispatch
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
    """Do what `Backend.run_shader` describes. Each given array comes with whether the shader writes it."""
    arrays = [*given] if result is None else [*given, (result, True)]
    counts = _group_counts(name, groups)
    pushed = _pushed_words(name, constants)
    if any(len(array.pages) > 1 for array, _ in arrays) or len(arrays) > backend.limits.bindings:
        raise LimitError(
            "device-limit",
            f"{name}: a shader takes up to {backend.limits.bindings} arrays of {backend.limits.page_bytes:,} bytes.",
        )
    shader = backend.store.get(SourceJob(source, backend.profile, backend.compiler.name, len(arrays)), name)
    if shader is None:
        raise RegistryMissError("registry-miss", f"strict mode compiles nothing, and {name} is a hand-written shader.")
    if not stays_within_bindings(shader.spirv, len(arrays)):  # A driver would crash on a binding that is not there.
        raise ArgumentError("bad-kernel", f"{name}: its shader may use only bindings 0 to {len(arrays) - 1} of set 0.")

    slots = range(FIRST_ARRAY_SLOT, FIRST_ARRAY_SLOT + len(arrays))
    written = [slot for slot, (_, is_written) in zip(slots, arrays, strict=True) if is_written]
    dispatch = BoundDispatch(shader, name, pushed, counts, tuple(slots), tuple(written))
    outputs = [array for array, is_written in given if is_written]
    runtime = backend.runtime
    with backend.driver.lock:
        outcomes = [array.outcome for array, _ in given]
        if outputs:  # A failed output counts too, because nothing says how much of it the shader overwrites.
            backend.outcomes.confirm(outcomes)
        if result is not None:
            result.outcome = backend.outcomes.of_run(outcomes)
        if not all(counts):
            return
        for output in outputs:
            output.host_copy = None
        # This shader binds none of the slots before its arrays, so any block will do for those.
        blocks = [runtime.fault] * FIRST_ARRAY_SLOT + [array.pages[0] for array, _ in arrays]
        record = runtime.prepare([dispatch])
        runtime.run(record(blocks))
        backend.launch_count += 1
        if not backend.open_batches:
            runtime.submit()


def _group_counts(name: str, groups: Any) -> tuple[int, int, int]:
    """Check a `Shader`'s `groups`, and return the number of workgroups along each of the three axes."""
    counts = list(groups) if isinstance(groups, tuple | list) else [groups]
    are_counts = all(isinstance(count, numbers.Integral) and int(count) >= 0 for count in counts)
    if not (0 < len(counts) <= 3 and are_counts):
        raise ArgumentError("bad-kernel", f"{name}: groups must be one to three counts from 0 up, not {groups!r}.")
    x, y, z = map(int, [*counts, 1, 1][:3])
    if max(x, y, z) > MAX_GROUPS:
        raise LimitError("device-limit", f"{name}: groups is {groups}, and an axis takes at most {MAX_GROUPS:,}.")
    return x, y, z


def _pushed_words(name: str, constants: Any) -> NDArray[np.uint32]:
    """Check a `Shader`'s `constants`, and return them as words, padded with zeros to fill the push constants."""
    try:
        padded = b"".join(map(_word_of, constants)).ljust(4 * PUSHED_WORDS, b"\0")
        return np.frombuffer(padded, np.uint32).reshape(PUSHED_WORDS)  # The reshape fails if there are too many.
    except (OverflowError, struct.error, TypeError, ValueError):
        message = f"{name}: constants must be up to {PUSHED_WORDS} numbers that fit in 32 bits, not {constants!r}."
        raise ArgumentError("bad-kernel", message) from None


def _word_of(value: Any) -> bytes:
    """An integer may be signed or unsigned, because only the shader says which it is."""
    if not isinstance(value, numbers.Integral):
        return struct.pack("f", value)
    if not -(2**31) <= int(value) < 2**32:
        raise OverflowError
    return struct.pack("I", int(value) % 2**32)
