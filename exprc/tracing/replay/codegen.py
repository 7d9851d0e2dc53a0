"""Compiles a recording into a Python function that checks its guards and runs its steps."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.engines.tensor import Tensor
from exprc.tracing import errstate
from exprc.tracing.replay.guards import layout_of
from exprc.tracing.replay.recording import FAILING, Recording, ReplayStep, Risk, step_variables
from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.values.aliasing import (
    are_apart,
    may_overlap,
    overlap,
    share_nothing,
)

MISSED: Any = object()
_GUARD_VARIABLE = re.compile(r"(?<![\w.])[vk]\d+\b")


class Replay(NamedTuple):
    """Both functions take the call's arguments. Where a guard fails, they have changed nothing."""

    attempt: Callable[..., Any]  # which then gives MISSED
    entry: Callable[..., Any]  # which then calls the fallback
    source: str


def compile_replay(recording: Recording, result: str, fallback: Callable[..., Any]) -> Replay:
    """`fallback` takes the arguments, the keywords, and the code of the replay that did not hold."""
    quiet = recording.constant(errstate.current())
    conditions = [
        *_array_conditions(recording),
        f"{recording.constant(errstate.current)}() is {quiet} or not {recording.constant(errstate.raises)}()",
    ]
    if identities := [f"id({source})" for source in recording.distinct_spaces.values()]:
        conditions.append(f"len({{{', '.join(identities)}}}) == {len(identities)}")
    guards = [*recording.guards, *(("", condition) for condition in conditions)]
    failing = [n for n, step in enumerate(recording.steps) if step.risk in FAILING or step.check]
    undoes = any(step.generator for step in recording.steps[: max(failing, default=-1) + 1])
    ending = [*recording.ending, f"return {result}"]
    work = [*_step_lines(recording.steps, ending, undoes), *ending]
    body = ["try:", *_indented(_guard_lines(guards, work)), "except Exception: break", *work]
    lines = [
        "def replay(*args, **kwargs):",
        *_indented(["undo = []"] if undoes else []),
        *_indented(["while True:", *_indented(body)]),
        *_indented(["for restore in reversed(undo): restore()"] if undoes else []),
        "    return fallback(args, kwargs, code)",
    ]
    source = "\n".join(lines)
    code = next(x for x in compile(source, "<exprc replay>", "exec").co_consts if isinstance(x, types.CodeType))
    names = recording.constants | {"code": code, "saved_state": _saved_state, "__builtins__": _BUILTINS}
    # Each has its own code object, which the interpreter specialises for its globals.
    attempt = types.FunctionType(code.replace(), names | {"fallback": lambda *_: MISSED})
    return Replay(attempt, types.FunctionType(code, names | {"fallback": fallback}), source)


# As they are now, so that a test which patches a built-in does not change what a guard means.
_BUILTINS = {
    x.__name__: x
    for x in (
        Exception,
        bytes,
        dict,
        float,
        getattr,
        hasattr,
        id,
        int,
        len,
        list,
        object,
        repr,
        reversed,
        set,
        slice,
        tuple,
        type,
    )
}


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _guard_lines(guards: Sequence[tuple[str, str]], work: Sequence[str]) -> list[str]:
    """A model has thousands of guards, which run with cold caches. So they use as few variables as they can.

    A value that only the next line needs gets none, and the variable of one that is no longer needed is used again.
    """
    needed_later = set(_GUARD_VARIABLE.findall("\n".join(work)))
    uses = [_GUARD_VARIABLE.findall(text) for _, text in guards]
    last_use = {name: number for number, names in enumerate(uses) for name in names}
    lines, free, written_as = [], list[str](), dict[str, str]()
    for number, (name, original) in enumerate(guards):
        text = _GUARD_VARIABLE.sub(lambda found: written_as[found[0]], original)
        ended = [written_as[x] for x in dict.fromkeys(uses[number]) if last_use[x] == number and x not in needed_later]
        free += filter(str.isidentifier, ended)
        if not name:
            lines.append(f"if not ({text}): break")
            continue
        is_for_next_test = last_use.get(name) == number + 1 and not guards[number + 1][0]
        if is_for_next_test and uses[number + 1].count(name) == 1 and name not in needed_later:
            written_as[name] = f"({text})"
        else:
            written_as[name] = free.pop() if free and name not in needed_later else name
            lines.append(f"{written_as[name]} = {text}")
    return lines


def _step_lines(steps: Sequence[ReplayStep], ending: Sequence[str], undoes: bool) -> Iterator[str]:
    """A result is deleted after its last use, so that a replay holds no more arrays than the function would."""
    texts = [*(f"{step.text} {step.check}" for step in steps), " ".join(ending)]
    last_use = {name: number for number, text in enumerate(texts) for name in step_variables(text)}
    has_changed = False  # anything that giving up would not undo
    for number, step in enumerate(steps):
        if step.generator and undoes:
            yield f"undo.append(saved_state({step.generator}))"
        if step.error:
            status = step.text.partition(" = ")[0]
            gives_up = "break" if step.risk in FAILING else f"if not {status}: break"
            yield from (step.text, f"if type({status}) is int:", *_indented([] if has_changed else [gives_up]))
            yield f"    raise {step.error}({status})"
        elif step.risk is Risk.MAY_FAIL or step.check:
            yield from (f"try: {step.text}", "except Exception: break")
        else:
            yield step.text
        if step.check:
            yield f"if not ({step.check}): break"
        has_changed |= step.risk in (Risk.WRITES, Risk.FAILS_OR_WRITES) or (step.risk is Risk.DRAWS and not undoes)
        is_followed_by_work = any(x.error or x.risk is not Risk.NONE for x in steps[number + 1 :])
        if is_followed_by_work and (dead := {x for x in step_variables(texts[number]) if last_use[x] == number}):
            yield f"del {', '.join(sorted(dead))}"


def _saved_state(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


def _array_conditions(recording: Recording) -> Iterator[str]:
    """A replay that is one program leaves the layouts and overlaps of that program's arguments to the launcher."""
    constant, arrays = recording.constant, recording.arrays
    checked = recording.checked if recording.readers == 1 else set()
    for name, (array, (shape, dtype, strides)) in arrays.items():
        if type(array) is Tensor:
            yield f"{name}._engine is {constant(array.engine)}"
        if name in checked:
            continue
        if type(array) is Tensor:
            yield f"{constant(layout_of)}({name}) == {constant((shape, dtype, strides))}"
        else:
            same = "is" if dtype.isbuiltin == 1 else "=="  # the launcher compares dtypes by identity
            yield f"type({name}) is {constant(np.ndarray)} and {name}.dtype {same} {constant(dtype)}"
            yield f"{name}.shape == {constant(shape)} and {name}.strides == {constant(strides)}"
    written = [name for name, (array, _) in arrays.items() if any(may_overlap(array, x) for x in recording.written)]
    if checked.issuperset(written):
        return
    # A later program would refuse arrays that only interleave, so there they must lie wholly apart.
    test = are_apart if recording.readers > 1 else share_nothing
    if recording.readers == 1:
        written = [name for name in written if any(overlap(arrays[name].array, x) for x in recording.written)]
    others = [name for name in arrays if name not in written]
    if not test([arrays[x].array for x in written], [arrays[x].array for x in others]):
        raise Unrecordable("it writes to an array that overlaps another")
    yield f"{constant(test)}([{', '.join(written)}], [{', '.join(others)}])"
