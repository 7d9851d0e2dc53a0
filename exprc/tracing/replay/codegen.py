"""Compiles a recording into a replay, which is one Python function of this shape:

def replay(*args, **kwargs):
    while True:                  # it runs once, and is there so that `break` can give up from anywhere
        try:
            <prologue>
        except Exception: break
        <steps>
        <ending>
        return <result>
    return fallback(args, kwargs, code)
"""

from __future__ import annotations

import builtins
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.tracing.replay.guards import Guard, final_guards
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import PROLOGUE_VARIABLE, STEP_VARIABLE, Read
from exprc.tracing.replay.steps import ReplayStep, Risk

# `Replay.attempt` returns this where the replay gives up.
MISSED: Any = object()

# A replay has its own copies of the built-ins, so that a test which patches one does not change what a guard means.
_BUILTIN_NAMES = "Exception bytes dict float getattr hasattr id int len list object repr reversed set slice tuple type"
_BUILTINS = {name: getattr(builtins, name) for name in _BUILTIN_NAMES.split()}
_ARGUMENTS = re.compile(r"(?<![\w.])(kw)?args\b")
_LINES_AT_ONCE = 500  # Python's compiler takes some kilobytes for each line that it is given at once.


class Replay(NamedTuple):
    """A replay is a compiled recording. Its two functions take the call's arguments, but give up differently."""

    attempt: Callable[..., Any]  # returns MISSED
    entry: Callable[..., Any]  # calls the fallback, and so can serve as the jitted function itself
    text: str  # the Python of both, to read when debugging


def compile_replay(recording: Recording, result: str, fallback: Callable[..., Any], is_sealed: bool) -> Replay:
    """Return the replay of a finished recording, given the source of its result.

    `fallback` takes the arguments, the keywords, and the code object of the replay that has given up. If the function
    `is_sealed`, the part of the prologue that needs no argument runs now instead.
    """
    prologue = [*recording.prologue, *final_guards(recording)]
    namespace = recording.sources.constants | {"saved_state": saved_state, "__builtins__": _BUILTINS}
    if is_sealed:
        prologue = _settled(prologue, namespace)
    text = "\n".join(_function_lines(recording, prologue, result))
    module = compile(text, "<exprc replay>", "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    namespace["code"] = code
    # Each function has its own code object, which the interpreter specialises for its globals.
    attempt = types.FunctionType(code.replace(), namespace | {"fallback": lambda *_: MISSED})
    entry = types.FunctionType(code, namespace | {"fallback": fallback})
    return Replay(attempt, entry, text)


def _settled(prologue: list[Read | Guard], namespace: dict[str, Any]) -> list[Read | Guard]:
    """Run the lines that follow from constants alone, put their variables in the namespace, and return the others.

    If one fails, the call has changed what it reads, and so the whole prologue stays.
    """
    per_call, fixed, varying = list[Read | Guard](), list[str](), set[str]()
    for line in prologue:
        variables = PROLOGUE_VARIABLE.findall(line.text)
        # A guard without a variable tests the call itself, or NumPy's error state.
        if _ARGUMENTS.search(line.text) or not varying.isdisjoint(variables) or (type(line) is Guard and not variables):
            per_call.append(line)
            varying.update([line.variable] if isinstance(line, Read) else [])
        else:
            fixed.append(
                f"{line.variable} = {line.text}" if isinstance(line, Read) else f"if not ({line.text}): raise Exception"
            )
    settled = dict(namespace)
    try:
        for start in range(0, len(fixed), _LINES_AT_ONCE):
            exec("\n".join(fixed[start : start + _LINES_AT_ONCE]), settled)
    except Exception:
        return prologue
    namespace.update(settled)
    return per_call


def _function_lines(recording: Recording, prologue: list[Read | Guard], result: str) -> list[str]:
    undoes_draws = _may_give_up_after_draw(recording.steps)
    ending = [*recording.ending.lines, f"return {result}"]
    work = [*_step_lines(recording.steps, ending, undoes_draws), *ending]
    loop_body = ["try:", *_indented(_prologue_lines(prologue, work)), "except Exception: break", *work]
    body = ["while True:", *_indented(loop_body)]
    if undoes_draws:
        body = ["undo = []", *body, "for restore in reversed(undo): restore()"]
    return ["def replay(*args, **kwargs):", *_indented([*body, "return fallback(args, kwargs, code)"])]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _prologue_lines(prologue: Sequence[Read | Guard], work: Sequence[str]) -> list[str]:
    """Return the prologue with as few variables as it can have, given the lines that follow it.

    A model has thousands of guards, which run with cold caches. So a value that only the next guard needs is written
    into that guard, and the variable of one that is no longer needed is used again.
    """
    needed_by_work = set(PROLOGUE_VARIABLE.findall("\n".join(work)))
    uses = [PROLOGUE_VARIABLE.findall(line.text) for line in prologue]
    last_use = {variable: position for position, variables in enumerate(uses) for variable in variables}
    lines: list[str] = []
    free_variables: list[str] = []
    written_as: dict[str, str] = {}  # for each variable of the recording, the variable or expression in its place
    for position, line in enumerate(prologue):
        text = PROLOGUE_VARIABLE.sub(lambda match: written_as.get(match[0], match[0]), line.text)
        for used in dict.fromkeys(uses[position]):
            if last_use[used] == position and used not in needed_by_work and written_as.get(used, "").isidentifier():
                free_variables.append(written_as[used])
        if isinstance(line, Guard):
            lines.append(f"if not ({text}): break")
            continue
        variable = line.variable
        is_temporary = variable not in needed_by_work
        is_only_for_next_guard = last_use.get(variable) == position + 1 and isinstance(prologue[position + 1], Guard)
        if is_temporary and is_only_for_next_guard and uses[position + 1].count(variable) == 1:
            written_as[variable] = f"({text})"
        else:
            written_as[variable] = free_variables.pop() if is_temporary and free_variables else variable
            lines.append(f"{written_as[variable]} = {text}")
    return lines


def _may_give_up_after_draw(steps: Sequence[ReplayStep]) -> bool:
    failing = [position for position, step in enumerate(steps) if step.risk.may_fail or step.check]
    return any(step.generator for step in steps[: max(failing, default=-1) + 1])


def _step_lines(steps: Sequence[ReplayStep], ending: Sequence[str], undoes_draws: bool) -> Iterator[str]:
    """Yield the lines of the steps.

    A result is deleted after its last use, so that a replay holds no more arrays than the function would.
    """
    texts = [*(f"{step.text} {step.check}" for step in steps), " ".join(ending)]
    uses = [*map(STEP_VARIABLE.findall, texts)]
    last_use = {variable: position for position, variables in enumerate(uses) for variable in variables}
    can_give_up = True
    for position, step in enumerate(steps):
        if step.generator and undoes_draws:
            yield f"undo.append(saved_state({step.generator}))"
        if step.error:
            yield from _launch_lines(step, can_give_up)
        elif step.refusal:
            yield step.text
            yield f"if {step.text.partition(' = ')[0]} is {step.refusal}: break"
        elif step.risk is Risk.MAY_FAIL or step.check:
            yield f"try: {step.text}"
            yield "except Exception: break"
        else:
            yield step.text
        if step.check:
            yield f"if not ({step.check}): break"
        if step.risk.writes or (step.risk is Risk.DRAWS and not undoes_draws):
            can_give_up = False
        is_followed_by_work = any(later.error or later.risk is not Risk.NONE for later in steps[position + 1 :])
        dead = {variable for variable in uses[position] if last_use[variable] == position}
        if is_followed_by_work and dead:
            yield f"del {', '.join(sorted(dead))}"


def _launch_lines(step: ReplayStep, can_give_up: bool) -> Iterator[str]:
    """Yield the lines that call an executable. A status of zero means that it does not take these arguments."""
    status = step.text.partition(" = ")[0]
    yield step.text
    yield f"if type({status}) is int:"
    if can_give_up:
        yield "    break" if step.risk.may_fail else f"    if not {status}: break"
    yield f"    raise {step.error}({status})"


def saved_state(generator: Any) -> Callable[[], None]:
    """Return a function that puts the random generator back into its present state."""
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
