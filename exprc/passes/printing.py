"""Prints the IR after each pass, for `EXPRC_DEBUG=passes`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from exprc.ir.graph.nodes import Node
from exprc.ir.graph.printing import format_graph, node_labels
from exprc.ir.kernel.launch import Launch, points
from exprc.ir.kernel.printing import formula
from exprc.ir.program import Block, Host, If, Loop, Plan, Program, Step, Swap
from exprc.passes.kernel_passes import FusedGraph, LoweredGraph
from exprc.support.diagnostics import say

Inputs = ParamSpec("Inputs")
IR = TypeVar("IR")


class PassPrinter:
    """A PassPrinter prints the graph that it is given, and then runs passes and prints what each has changed.

    The IR is shown in up to four sections: the graph, its groups, their launches, and the arena. A section is printed
    whole, but only if it differs from when it was last printed.
    """

    def __init__(self, roots: Sequence[Node], leaves: Sequence[Node]) -> None:
        self._leaves = leaves
        self._printed: dict[str, str] = {}
        self._print("before any pass", list(roots))

    def __call__(self, function: Callable[Inputs, IR], /, *args: Inputs.args, **kwargs: Inputs.kwargs) -> IR:
        result = function(*args, **kwargs)
        self._print(f"after {function.__name__}", result)
        return result

    def _print(self, heading: str, result: object) -> None:
        sections = self._sections(result)
        changed = [text for name, text in sections.items() if text != self._printed.get(name, "")]
        self._printed |= sections
        lines = [f"\n  {line}" for text in changed for line in text.splitlines()]
        say("passes", f"{heading}:{''.join(lines) or ' unchanged'}")

    def _sections(self, result: Any) -> dict[str, str]:
        match result:
            case Program():
                return {"program": "\n".join([*_format_steps(result.steps), f"return {_slots(result.results)}"])}
            case Plan():
                return {"launches": _format_launches(result.launches), "arena": _format_arena(result)}
            case LoweredGraph(fused, _, launches):
                return self._sections(fused) | {"launches": _format_launches([each.launch for each in launches])}
            case FusedGraph():
                return self._sections(result.results) | {"groups": _format_groups(result)}
            case [Node(), *_]:
                return {"graph": format_graph(result, self._leaves)}
        return {"launches": _format_launches(result)}


def _format_groups(fused: FusedGraph) -> str:
    labels = node_labels(fused.results)
    places = {node: place for place, node in enumerate(labels)}

    def listed(nodes: Iterable[Node]) -> str:
        return " ".join(labels[node] for node in sorted(labels.keys() & nodes, key=places.__getitem__))

    lines = []
    for number, group in enumerate(fused.groups, 1):
        stored = [output.node for output in group.outputs]
        lines.append(f"group {number}: {group.form.value} of {listed([*group.members, *stored])}")
        lines.append(f"  stores {listed(stored)}, and ends because {group.reason}")
        for other, refusal in group.refusals.items():
            if refusal != group.reason:
                lines.append(f"  is not part of group {fused.groups.index(other) + 1}, because {refusal}")
    return "\n".join(lines)


def _format_launches(launches: Sequence[Launch]) -> str:
    lines = []
    for number, launch in enumerate(launches, 1):
        loops = " × ".join(str(points(nest)) for nest in launch.nests)
        arrays = [f"x{slot} is {buffer.space} {buffer.number}" for slot, buffer in enumerate(launch.buffers)]
        scalars = [f"s{slot} is argument {argument}" for slot, argument in enumerate(launch.scalars)]
        lines.append(f"launch {number}: {launch.kernel.form.value} over {loops}")
        lines.append(f"  {formula(launch.kernel)}")
        lines.append(f"  where {', '.join(arrays + scalars)}")
    return "\n".join(lines)


def _format_arena(plan: Plan) -> str:
    lines = [f"arena: {plan.arena_bytes} bytes"]
    for number, (offset, size) in enumerate(zip(plan.temporaries, plan.temporary_bytes, strict=True)):
        lines.append(f"  temporary {number}: {size} bytes at {offset}")
    return "\n".join(lines)


def _format_steps(steps: Sequence[Step]) -> Iterator[str]:
    """Yield the lines of a program, in which `$n` is slot n. Each of its plans has been printed by itself."""

    def indented(inner: Sequence[Step]) -> Iterator[str]:
        return (f"  {line}" for line in _format_steps(inner))

    for step in steps:
        match step:
            case Block(plan, arguments, results):
                written = [arguments[number] for number in plan.call.destinations if number is not None]
                yield f"{_slots([*results, *written])} = plan of {len(plan.launches)} launches on {_slots(arguments)}"
            case Host(call, arguments, results):
                yield f"{_slots(results)} = host {call.name} on {_slots(arguments)}"
            case Swap():
                yield f"swap {_slots(step)}"
            case Loop(counter, length, count, stop, steps=body):
                until = "" if stop is None else f" until ${stop}"
                yield f"for ${counter} below {length if count is None else f'${count}'}{until}:"
                yield from indented(body)
            case If(condition, if_true, if_false):
                yield from (f"if ${condition}:", *indented(if_true), "else:", *indented(if_false))


def _slots(slots: Iterable[int]) -> str:
    return " ".join(f"${slot}" for slot in slots) or "nothing"
