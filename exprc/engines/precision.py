"""This module chooses a *tier* for each kernel that touches narrow floats, and prints NN_PREC_TRACE's lines.

A tier is a way to run such a kernel. The best that the device has, and that a strict engine's registries have, wins:

    #a      The kernel stores float16 and computes in it too.
    #x      The kernel stores narrow floats and computes in float32.
    cast    Other kernels convert the arrays, and the kernel itself sees only float32.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from exprc.engines.backend import Backend, Executable
from exprc.ir.graph.dtypes import FLOAT16, DType
from exprc.ir.kernel.kernel import Form, Kernel
from exprc.ir.program import Plan
from exprc.passes.widening import widen, widened
from exprc.support.diagnostics import say

_SHORT_NAMES = {"bool": "bool", "bfloat16": "bf16", "float8_e4m3fn": "f8"}


class TierChoice(NamedTuple):
    """A TierChoice says that the plan's kernel, `asked`, runs in this tier as `kernel`."""

    asked: Kernel
    tier: str
    kernel: Kernel
    misses: list[tuple[str, str]]  # These are the better tiers, each with the reason that it was passed over.


def tiers(kernel: Kernel, native: bool) -> Iterator[tuple[str, Kernel]]:
    """Yield the kernel's tiers, best first, each with the kernel that it runs. `native` allows float16 arithmetic."""
    if native and kernel.form is Form.MAP and set(kernel.buffers) == {FLOAT16}:
        yield "#a", dataclasses.replace(kernel, native=True)
    yield "#x", kernel
    yield "cast", widened(kernel)


def choose_tiers(plan: Plan, backend: Backend, native: bool) -> tuple[Plan, list[TierChoice]]:
    """Return the plan with each kernel in the best tier that the backend can run, and the choices that were made."""
    choices = {
        number: _choose(launch.kernel, backend, native)
        for number, launch in enumerate(plan.launches)
        if any(dtype.is_narrow for dtype in launch.kernel.buffers)
    }
    in_float16 = [number for number, choice in choices.items() if choice.tier == "#a"]
    if in_float16:
        launches = list(plan.launches)
        for number in in_float16:
            launches[number] = launches[number]._replace(kernel=choices[number].kernel)
        plan = plan._replace(launches=tuple(launches))
    with_casts = [number for number, choice in choices.items() if choice.tier == "cast"]
    if with_casts:
        plan = widen(plan, with_casts)
    return plan, list(choices.values())


def _choose(asked: Kernel, backend: Backend, native: bool) -> TierChoice:
    *better, last_resort = tiers(asked, native)
    misses: list[tuple[str, str]] = []
    for tier, kernel in better:
        reason = backend.missing_feature(kernel)
        if reason is None and backend.store.strict and not backend.is_registered(kernel):
            reason = "no registry has it"
        if reason is None:
            return TierChoice(asked, tier, kernel, misses)
        misses.append((tier, reason))
    return TierChoice(asked, *last_resort, misses)


def with_precision_trace(executable: Executable, choices: list[TierChoice], origins: dict[str, str]) -> Executable:
    """Wrap an executable so that it prints its kernels' tiers after each call that succeeds.

    `origins` says, for the key of each kernel that has been loaded, where its code came from.
    """
    lines = [line for choice in choices for line in _trace_lines(choice, origins)]

    def run(*arguments: Any) -> Any:
        result = executable(*arguments)
        if type(result) is not int:
            for topic, text in lines:
                say(topic, text)
        return result

    return run


def _trace_lines(choice: TierChoice, origins: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the topic and the text of a line for each tier that was passed over, and of one for the tier that runs."""
    asked, tier, kernel, misses = choice
    tried = [*(missed for missed, _ in misses), tier]
    for (wanted, reason), fallback in zip(misses, tried[1:], strict=True):
        # `say` puts a topic in brackets, so this line starts with [prec][miss].
        yield "prec][miss", f"key={asked.key} wanted={wanted} fallback={fallback} reason={reason}"
    if kernel.key in origins:  # An empty launch has no code, and does not run.
        read = _short_names(asked.buffers[number] for number in asked.loaded)
        written = _short_names(asked.buffers[number] for number in asked.stored)
        yield "prec", f"key={asked.key} in=[{read}] out={written} tier={tier} source={origins[kernel.key]}"


def _short_names(dtypes: Iterable[DType]) -> str:
    return ",".join(_SHORT_NAMES.get(dtype.name, f"{dtype.kind}{8 * dtype.size}") for dtype in dtypes)
