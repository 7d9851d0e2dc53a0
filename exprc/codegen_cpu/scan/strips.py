"""The scan form, with lanes across independent lines, so that a step is one addition for a vector of them.

A task takes a strip of lines through all steps, a block at a time. Each operand of a block is evaluated into a panel,
along whichever loop its memory runs, and transposed if that is the steps. The sums go back the same way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_cpu.accumulators import Total, two_sum
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import BOOL, I64, Operand, Value, any_lane, larger, multiply_add, smaller, transposed
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import MAX_LANES, Axis, KernelWriter, Lines, VectorAxis
from exprc.ir.kernel.scan import MAX_STATE, scan_parts

GROUP = 8  # steps that a sum stays in a register for
BLOCK = 64  # the most steps in a panel
PITCH = BLOCK + MAX_LANES + 16  # elements between runs of steps
STATE_PITCH = MAX_STATE + 16


class Panel(NamedTuple):
    along: str  # the loop that lanes follow while it is evaluated: "vector", "steps" or "inner"
    strides: Strides
    by_line: bool  # it differs between the lines of a vector
    by_inner: bool


@dataclass(frozen=True)
class ScanVariant:
    panels: tuple[tuple[str, Panel], ...]  # by role
    epilogue: Panel

    def write(self, writer: KernelWriter) -> None:
        _Strip(writer, self).write()


def scan_lanes(target: Target, element_bytes: int) -> int:
    return target.vector_bytes // max(element_bytes, 4)


def scratch_elements(variant: ScanVariant, lanes: int, width: int, block: int, inner: int) -> dict[str, int]:
    """A last group of steps may run past either end of a panel, so a gap lies before and after each."""
    sizes = {"state": 2 * width * inner, "rows": lanes * PITCH, "sums": block * lanes}
    for role, panel in variant.panels:
        runs = inner if panel.by_inner else 1
        sizes[role] = runs * block * lanes if panel.by_line else max(runs * PITCH, block * STATE_PITCH)
    return {
        name: size for each, n in sizes.items() for name, size in ((f"{each} gap", GROUP * STATE_PITCH), (each, n))
    } | {"gap": GROUP * STATE_PITCH}


class _Strip:
    def __init__(self, writer: KernelWriter, variant: ScanVariant) -> None:
        self.writer, self.function, self.parts = writer, writer.function, scan_parts(writer.kernel)
        self.panels, self.epilogue = dict(variant.panels), variant.epilogue
        self.type = register_type(writer.kernel.body[self.parts.number].dtype)
        self.lanes = scan_lanes(writer.target, self.type.bytes)
        self.vector = self.type.vector(self.lanes)
        self.zero, self.block = self.function.constant(I64, 0), writer.argument("block")
        self.inner, self.steps = (Axis(writer, name).length for name in ("inner", "steps"))
        self.across, self.down = writer.split_task("tiles_across")
        self.left, self.right = writer.block(self.across, "width", writer.argument("vector", "length"))

    def write(self) -> None:
        writer, function, launch = self.writer, self.function, Scope.of_launch(self.writer)
        lines = Lines(writer, "lines", writer.kernel.addresses)
        with lines.each(launch.offsets, *writer.block(self.down, "height", writer.argument("line_count"))) as offsets:
            strip = launch.at(offsets)
            self._start(strip)
            with function.count(0, self.steps, self.block) as done:
                first = larger(self.steps - done - self.block, 0) if self.parts.reverse else done
                steps = first, first + smaller(self.block, self.steps - done)
                shared = self._pack(strip, (self.left, self.right), steps, by_line=False)
                with function.count(self.left, self.right, self.lanes) as line:
                    vector = line, smaller(line + self.lanes, self.right)
                    has_resets = shared | self._pack(strip, vector, steps, by_line=True)
                    if "resets" in self.panels:
                        with function.when(has_resets) as otherwise:
                            self._advance(line, steps[1] - first, resets=True)
                            otherwise()
                            self._advance(line, steps[1] - first, resets=False)
                    else:
                        self._advance(line, steps[1] - first, resets=False)
                    self._finish(strip, vector, steps)
        finish_streaming(writer)

    # Scratch

    def _at(self, name: str, elements: Operand = 0) -> Value:
        return self.writer.scratch.offset(self.writer.argument("scratch", name)).offset(elements, self.type)

    def _state(self, line: Value, inner: Operand) -> Value:
        """A vector of sums, and after it what they have lost."""
        return self._at("state", 2 * ((line - self.left) * self.inner + (self.zero + inner) * self.lanes))

    def _element(self, role: str, inner: Value, step: Value) -> Value:
        panel = self.panels[role]
        run = inner if panel.by_inner else self.zero
        if panel.by_line:
            return self._at(role, (run * self.block + step) * self.lanes)
        return self._at(role, step * STATE_PITCH + run if panel.along == "inner" else run * PITCH + step)

    def _transpose(self, count: Value, by_step: Value, to_rows: bool) -> None:
        function = self.function
        with function.count(0, count, self.lanes) as step:
            rows = [self._at("rows", step + lane * PITCH) for lane in range(self.lanes)]
            columns = [by_step.offset((step + lane) * self.lanes, self.type) for lane in range(self.lanes)]
            sources, targets = (columns, rows) if to_rows else (rows, columns)
            square = transposed([function.load(self.vector, place) for place in sources])
            for vector, place in zip(square, targets, strict=True):
                function.store(vector, place)

    # Packing

    @contextmanager
    def _each(
        self, scope: Scope, name: str, addresses: list[int], start: Operand, stop: Operand, *carry: Variable
    ) -> Iterator[tuple[Scope, Value]]:
        with self.function.count(start, stop, carry=carry) as index:
            yield scope.at(Axis(self.writer, name).moved(scope.offsets, addresses, index)), index

    def _evaluate(
        self, scope: Scope, role: str, span: tuple[Value, Value], place: Callable[[Value], Value], *seen: Variable
    ) -> None:
        """Along the panel's loop, to `place(index)`. `seen` notes whether any reset holds."""
        panel, value = self.panels[role], self.parts.operands[role].value
        axis = VectorAxis(self.writer, panel.along, panel.strides)
        scope.hoist([value], axis.varying)
        ahead = scope.prefetching(self._ahead)

        def body(index: Value, mask: Value | None) -> None:
            vector = ahead.vector(axis, index, self.lanes, mask).wide(value)
            for flag in seen:
                flag.value |= any_lane(vector if mask is None else vector & mask)
                vector = vector.select(self.function.constant(self.vector, 1), 0)
            self.function.store(vector, place(index))

        axis.each_vector(*span, self.lanes, body, seen)

    def _ahead(self, address: int) -> Value:
        """A strip reads more streams than the hardware follows, so each block asks for the next."""
        return self.writer.argument("steps", address) * (-self.block if self.parts.reverse else self.block)

    def _start(self, strip: Scope) -> None:
        with self._each(strip, "inner", self.parts.operands["start"].addresses, 0, self.inner) as (scope, inner):

            def place(line: Value) -> Value:
                state = self._state(line, inner)
                self.function.store(self.function.constant(self.vector, 0), state.offset(self.lanes, self.type))
                return state

            self._evaluate(scope, "start", (self.left, self.right), place)

    def _pack(self, strip: Scope, lines: tuple[Value, Value], steps: tuple[Value, Value], by_line: bool) -> Value:
        """Gives whether these panels hold a reset."""
        has_resets = Variable(self.function.constant(BOOL, 0))
        for role, panel in self.panels.items():
            if role != "start" and panel.by_line == by_line:
                self._pack_one(strip, role, lines, steps, *[has_resets] * (role == "resets"))
        return has_resets.value

    def _pack_one(
        self, strip: Scope, role: str, lines: tuple[Value, Value], steps: tuple[Value, Value], *seen: Variable
    ) -> None:
        panel, addresses, first = self.panels[role], self.parts.operands[role].addresses, steps[0]
        if panel.along == "inner":
            with self._each(strip, "steps", addresses, *steps, *seen) as (scope, step):
                self._evaluate(
                    scope, role, (self.zero, self.inner), lambda x: self._element(role, x, step - first), *seen
                )
            return
        with self._each(strip, "inner", addresses, 0, self.inner if panel.by_inner else 1, *seen) as (run, inner):
            if not panel.by_line:
                self._evaluate(run, role, steps, lambda step: self._element(role, inner, step - first), *seen)
            elif panel.along == "vector":
                with self._each(run, "steps", addresses, *steps, *seen) as (scope, step):
                    self._evaluate(scope, role, lines, lambda _: self._element(role, inner, step - first), *seen)
            else:
                with self._each(run, "vector", addresses, *lines, *seen) as (scope, line):
                    row = (line - lines[0]) * PITCH - first
                    self._evaluate(scope, role, steps, lambda step: self._at("rows", row + step), *seen)
                self._transpose(steps[1] - first, self._element(role, inner, self.zero), to_rows=False)

    # Summing

    def _advance(self, line: Value, count: Value, resets: bool) -> None:
        function = self.function
        with function.count(0, count, GROUP) as done:
            first = count - 1 - done if self.parts.reverse else done
            steps = [first + (-n if self.parts.reverse else n) for n in range(GROUP)]
            sums = (self._weighted if "weights" in self.panels else self._running)(line, steps, resets)
            for step, vector in zip(steps, sums, strict=True):
                function.store(vector, self._at("sums", step * self.lanes))

    def _load(self, role: str, inner: Value, step: Value) -> Value:
        type = self.vector if self.panels[role].by_line else self.type
        return self.function.load(type, self._element(role, inner, step)).splat(self.lanes)

    def _running(self, line: Value, steps: list[Value], resets: bool) -> list[Value]:
        """A group's terms add up plainly, and floats join the total with compensation."""
        function, place, sums = self.function, self._state(line, 0), []
        total, recent = (function.load(self.vector, place.offset(n, self.type)) for n in (0, self.lanes))
        for step in steps:
            if resets:
                is_reset = self._load("resets", self.zero, step).differs(0)
                total, recent = is_reset.select(0, total), is_reset.select(0, recent)
            recent += self._load("terms", self.zero, step)
            sums.append(total + recent)
        after = two_sum(total, recent) if self.type.kind == "f" else Total(total, recent)
        for n, vector in zip((0, self.lanes), after, strict=True):
            function.store(vector, place.offset(n, self.type))
        return sums

    def _weighted(self, line: Value, steps: list[Value], resets: bool) -> list[Value]:
        function, sums = self.function, [Variable(self.function.constant(self.vector, 0)) for _ in steps]
        has_room = self.writer.target.registers >= 4 * GROUP
        roles: list[str] = [
            x for x in ("terms", "factors") if x in self.panels and not self.panels[x].by_inner and has_room
        ]
        held = {(role, n): self._load(role, self.zero, step) for role in roles for n, step in enumerate(steps)}
        with function.count(0, self.inner, carry=sums) as inner:

            def operand(role: str, n: int) -> Value:
                return held[role, n] if (role, n) in held else self._load(role, inner, steps[n])

            state = function.load(self.vector, place := self._state(line, inner))
            for n, total in enumerate(sums):
                state = operand("resets", n).differs(0).select(0, state) if resets else state
                term = operand("terms", n)
                state = multiply_add(term, operand("factors", n), state) if "factors" in self.panels else state + term
                total.value = multiply_add(state, operand("weights", n), total.value)
            function.store(state, place)
        return [total.value for total in sums]

    def _finish(self, strip: Scope, lines: tuple[Value, Value], steps: tuple[Value, Value]) -> None:
        along_steps, number = self.epilogue.along == "steps", self.parts.number
        axis = VectorAxis(self.writer, self.epilogue.along, self.epilogue.strides, results_vary=True)
        name, outer, span = ("vector", lines, steps) if along_steps else ("steps", steps, lines)
        if along_steps:
            self._transpose(steps[1] - steps[0], self._at("sums"), to_rows=True)
        with self._each(strip, name, self.parts.epilogue, *outer) as (scope, index):
            start = (index - outer[0]) * (PITCH if along_steps else self.lanes) - span[0]

            def seed(vector: Scope) -> None:
                assert vector.index is not None
                place = self._at("rows" if along_steps else "sums", start + vector.index)
                vector.values[number] = self.function.load(self.type.vector(vector.lanes), place)

            store_line(scope, axis, self.writer.kernel.stores, *span, seed, [number], most_lanes=self.lanes)
