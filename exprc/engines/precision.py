"""Chooses a tier for each kernel that touches narrow floats, and prints NN_PREC_TRACE's lines.

The tiers, best first: `#a` is float16 arithmetic, `#x` is narrow storage with float32 arithmetic, and `cast` converts
around a float32 kernel.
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


class Choice(NamedTuple):
    asked: Kernel
    tier: str
    kernel: Kernel
    misses: list[tuple[str, str]]  # each better tier, and why it was passed over


def tiers(kernel: Kernel, native: bool) -> Iterator[tuple[str, Kernel]]:
    if native and kernel.form is Form.MAP and set(kernel.buffers) == {FLOAT16}:
        yield "#a", dataclasses.replace(kernel, native=True)
    yield "#x", kernel
    yield "cast", widened(kernel)


def choose_tiers(plan: Plan, backend: Backend, native: bool) -> tuple[Plan, list[Choice]]:
    choices = {
        number: _choose(launch.kernel, backend, native)
        for number, launch in enumerate(plan.launches)
        if any(dtype.is_narrow for dtype in launch.kernel.buffers)
    }
    if any(choice.tier == "#a" for choice in choices.values()):
        launches = [
            launch._replace(kernel=choices[n].kernel) if n in choices and choices[n].tier == "#a" else launch
            for n, launch in enumerate(plan.launches)
        ]
        plan = dataclasses.replace(plan, launches=tuple(launches))
    cast = [number for number, choice in choices.items() if choice.tier == "cast"]
    return widen(plan, cast) if cast else plan, list(choices.values())


def _choose(asked: Kernel, backend: Backend, native: bool) -> Choice:
    *better, last = tiers(asked, native)
    misses: list[tuple[str, str]] = []
    for tier, kernel in better:
        reason = backend.lacks(kernel)
        if reason is None and backend.store.strict and not backend.is_registered(kernel):
            reason = "no registry has it"
        if reason is None:
            return Choice(asked, tier, kernel, misses)
        misses.append((tier, reason))
    return Choice(asked, *last, misses)


def traced(program: Executable, choices: list[Choice], origins: dict[str, str]) -> Executable:
    """`origins` says where each kernel's code came from."""
    lines = []
    for asked, tier, kernel, misses in choices:
        for (wanted, reason), fallback in zip(misses, [*(name for name, _ in misses), tier][1:], strict=True):
            lines.append(("prec][miss", f"key={asked.key} wanted={wanted} fallback={fallback} reason={reason}"))
        if kernel.key in origins:  # an empty launch has no code, and is not dispatched
            read, written = (_names(asked.buffers[n] for n in numbers) for numbers in (asked.loaded, asked.stored))
            lines.append(
                ("prec", f"key={asked.key} in=[{read}] out={written} tier={tier} source={origins[kernel.key]}")
            )

    def run(*arguments: Any) -> Any:
        result = program(*arguments)
        for topic, text in lines if type(result) is not int else ():
            say(topic, text)
        return result

    return run


def _names(dtypes: Iterable[DType]) -> str:
    return ",".join(_SHORT_NAMES.get(dtype.name, f"{dtype.kind}{8 * dtype.size}") for dtype in dtypes)
