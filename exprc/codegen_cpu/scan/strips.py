"""This module writes the scan form with the lanes across lines, so that one addition takes a step for many lines.

A task takes a strip of lines through all the steps, a block of steps at a time. Each operand of a block is evaluated
into a panel in scratch, along whichever loop its memory runs, and is transposed if that loop is the steps. The sums go
back to memory the same way.

A weighted scan also has an inner loop. It keeps a running sum for each place in that loop, which is its state, and its
result at each step is the dot product of the state with the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from exprc.codegen_cpu.accumulators import Total, two_sum
from exprc.codegen_cpu.line_stores import finish_streaming, store_line
from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import BOOL, I64, Operand, Value, any_lane, larger, multiply_add, smaller, transposed
from exprc.codegen_cpu.loops import MAX_LANES, Axis, Lines, VectorAxis
from exprc.codegen_cpu.schedule import Strides
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.spelling import register_type
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.writer import KernelWriter
from exprc.ir.graph.frozen_record import FrozenRecord
from exprc.ir.kernel.scan import MAX_STATE, scan_parts

GROUP_STEPS = 8  # A sum stays in a register for this many steps.
BLOCK_STEPS = 64  # A panel holds at most this many steps.
PITCH = BLOCK_STEPS + MAX_LANES + 16  # Runs along the steps lie this many elements apart in scratch.
STATE_PITCH = MAX_STATE + 16  # Runs along the inner loop lie this many elements apart.


class _Span(NamedTuple):
    start: Value
    stop: Value


class Panel(NamedTuple):
    """A Panel says how one operand of a block, or the block's results, pass between memory and scratch."""

    along: str  # The lanes follow this loop while the operand is evaluated. It is "vector", "steps" or "inner".
    strides: Strides  # These run along that loop.
    by_line: bool  # The operand differs between the lines of a vector. If not, the whole strip shares its panel.
    by_inner: bool  # The operand differs along the inner loop.


class StripScanVariant(FrozenRecord):
    """This variant scans a vector of lines at a time, from operands that are packed into panels."""

    panels: tuple[tuple[str, Panel], ...]  # Each operand's panel comes with its role, such as "terms".
    epilogue: Panel

    def write(self, writer: KernelWriter) -> None:
        _StripWriter(writer, self).write()


def scan_lanes(target: Target, element_bytes: int) -> int:
    """Return how many lines make one vector. Narrow elements get no more lanes than 32-bit ones."""
    return target.vector_bytes // max(element_bytes, 4)


def scratch_elements(variant: StripScanVariant, lanes: int, width: int, block: int, inner: int) -> dict[str, int]:
    """Return the length of each array in scratch, in their order.

    A last group of steps may run past either end of a panel, so a gap lies before and after each array.
    """
    lengths = {"state": 2 * width * inner, "rows": lanes * PITCH, "sums": block * lanes}
    for role, panel in variant.panels:
        runs = inner if panel.by_inner else 1
        lengths[role] = runs * block * lanes if panel.by_line else max(runs * PITCH, block * STATE_PITCH)
    gap, with_gaps = GROUP_STEPS * STATE_PITCH, {}
    for name, length in lengths.items():
        with_gaps[f"{name} gap"] = gap
        with_gaps[name] = length
    return with_gaps | {"gap": gap}


class _StripWriter:
    def __init__(self, writer: KernelWriter, variant: StripScanVariant) -> None:
        self.writer, self.function, self.parts = writer, writer.function, scan_parts(writer.kernel)
        self.panels, self.epilogue = dict(variant.panels), variant.epilogue
        self.type = register_type(writer.kernel.body[self.parts.number].dtype)
        self.lanes = scan_lanes(writer.target, self.type.bytes)
        self.vector = self.type.vector(self.lanes)
        self.zero, self.block = self.function.constant(I64, 0), writer.argument("block")
        self.inner, self.steps = (Axis(writer, name).length for name in ("inner", "steps"))
        self.across, self.down = writer.task_coordinates("tiles_across")
        self.left, self.right = writer.block_range(self.across, "width", writer.argument("vector", "length"))

    def write(self) -> None:
        writer, function, launch = self.writer, self.function, Scope.of_launch(self.writer)
        lines = Lines(writer, "lines", writer.kernel.addresses)
        first_strip, stop_strip = writer.block_range(self.down, "height", writer.argument("line_count"))
        with lines.each(launch.offsets, first_strip, stop_strip) as offsets:
            strip = launch.at(offsets)
            self._write_starts(strip)
            with function.for_range(0, self.steps, self.block) as done:
                first = larger(self.steps - done - self.block, 0) if self.parts.reverse else done
                steps = _Span(first, first + smaller(self.block, self.steps - done))
                has_shared_resets = self._pack(strip, _Span(self.left, self.right), steps, by_line=False)
                with function.for_range(self.left, self.right, self.lanes) as line:
                    vector = _Span(line, smaller(line + self.lanes, self.right))
                    has_resets = has_shared_resets | self._pack(strip, vector, steps, by_line=True)
                    if "resets" in self.panels:
                        with function.when(has_resets) as otherwise:
                            self._sum_block(line, steps.stop - first, resets=True)
                            otherwise()
                            self._sum_block(line, steps.stop - first, resets=False)
                    else:
                        self._sum_block(line, steps.stop - first, resets=False)
                    self._write_epilogue(strip, vector, steps)
        finish_streaming(writer)

    # Scratch

    def _scratch_at(self, name: str, elements: Operand = 0) -> Value:
        return self.writer.scratch.offset(self.writer.argument("scratch", name)).offset(elements, self.type)

    def _state_at(self, line: Value, inner: Operand) -> Value:
        """Return a pointer to the running sums of a vector of lines. A vector of their rounding errors follows them."""
        return self._scratch_at("state", 2 * ((line - self.left) * self.inner + (self.zero + inner) * self.lanes))

    def _panel_at(self, role: str, inner: Value, step: Value) -> Value:
        """Return a pointer into an operand's panel. `step` counts from the start of the block."""
        panel = self.panels[role]
        run = inner if panel.by_inner else self.zero
        if panel.by_line:
            return self._scratch_at(role, (run * self.block + step) * self.lanes)
        return self._scratch_at(role, step * STATE_PITCH + run if panel.along == "inner" else run * PITCH + step)

    def _transpose(self, count: Value, by_step: Value, to_rows: bool) -> None:
        """Transpose `count` steps between `by_step`, which has a vector a step, and "rows", which has a run a line."""
        function = self.function
        with function.for_range(0, count, self.lanes) as step:
            rows = [self._scratch_at("rows", step + lane * PITCH) for lane in range(self.lanes)]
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
        """Emit a loop along the axis `name`, and yield a scope with the addresses moved there, and the index."""
        with self.function.for_range(start, stop, carry=carry) as index:
            yield scope.at(Axis(self.writer, name).moved(scope.offsets, addresses, index)), index

    def _evaluate(
        self, scope: Scope, role: str, span: _Span, place: Callable[[Value], Value], *flags: Variable
    ) -> None:
        """Evaluate an operand over `span` of its panel's loop, and store each vector at `place(index)`.

        For the resets, `flags` has one variable, which is set if any of them holds. They are stored as ones and zeros.
        """
        panel, value = self.panels[role], self.parts.operands[role].value
        axis = VectorAxis(self.writer, panel.along, panel.strides)
        scope.hoist([value], axis.varying)
        ahead = scope.prefetching(self._prefetch_distance)

        def body(index: Value, mask: Value | None) -> None:
            vector = ahead.vector(axis, index, self.lanes, mask).get_vector(value)
            for flag in flags:
                flag.value |= any_lane(vector if mask is None else vector & mask)
                vector = vector.select(self.function.constant(self.vector, 1), 0)
            self.function.store(vector, place(index))

        axis.each_vector(*span, self.lanes, body, flags)

    def _prefetch_distance(self, address: int) -> Value:
        """Return one block's distance. A strip reads more streams than the hardware follows, so it prefetches them."""
        return self.writer.argument("steps", address) * (-self.block if self.parts.reverse else self.block)

    def _write_starts(self, strip: Scope) -> None:
        """Set the state of each line in the strip to the scan's start, with no rounding error."""
        with self._each(strip, "inner", self.parts.operands["start"].addresses, 0, self.inner) as (scope, inner):

            def place(line: Value) -> Value:
                state = self._state_at(line, inner)
                self.function.store(self.function.constant(self.vector, 0), state.offset(self.lanes, self.type))
                return state

            self._evaluate(scope, "start", _Span(self.left, self.right), place)

    def _pack(self, strip: Scope, lines: _Span, steps: _Span, by_line: bool) -> Value:
        """Fill the panels that differ by line, or else those that do not, and return whether they hold a reset."""
        has_resets = Variable(self.function.constant(BOOL, 0))
        for role, panel in self.panels.items():
            if role != "start" and panel.by_line == by_line:
                flags = [has_resets] if role == "resets" else []
                self._pack_panel(strip, role, lines, steps, *flags)
        return has_resets.value

    def _pack_panel(self, strip: Scope, role: str, lines: _Span, steps: _Span, *flags: Variable) -> None:
        panel, addresses, first = self.panels[role], self.parts.operands[role].addresses, steps.start
        if panel.along == "inner":
            with self._each(strip, "steps", addresses, *steps, *flags) as (scope, step):
                span = _Span(self.zero, self.inner)
                self._evaluate(scope, role, span, lambda inner: self._panel_at(role, inner, step - first), *flags)
            return
        with self._each(strip, "inner", addresses, 0, self.inner if panel.by_inner else 1, *flags) as (run, inner):
            if not panel.by_line:
                self._evaluate(run, role, steps, lambda step: self._panel_at(role, inner, step - first), *flags)
            elif panel.along == "vector":
                with self._each(run, "steps", addresses, *steps, *flags) as (scope, step):
                    self._evaluate(scope, role, lines, lambda _: self._panel_at(role, inner, step - first), *flags)
            else:
                with self._each(run, "vector", addresses, *lines, *flags) as (scope, line):
                    row = (line - lines.start) * PITCH - first
                    self._evaluate(scope, role, steps, lambda step: self._scratch_at("rows", row + step), *flags)
                self._transpose(steps.stop - first, self._panel_at(role, inner, self.zero), to_rows=False)

    # Summing

    def _sum_block(self, line: Value, count: Value, resets: bool) -> None:
        """Take a vector of lines through a block of `count` steps, and leave the results in the array "sums"."""
        function = self.function
        with function.for_range(0, count, GROUP_STEPS) as done:
            first = count - 1 - done if self.parts.reverse else done
            steps = [first + (-n if self.parts.reverse else n) for n in range(GROUP_STEPS)]
            sum_group = self._weighted_sums if "weights" in self.panels else self._plain_sums
            sums = sum_group(line, steps, resets)
            for step, vector in zip(steps, sums, strict=True):
                function.store(vector, self._scratch_at("sums", step * self.lanes))

    def _load(self, role: str, inner: Value, step: Value) -> Value:
        type = self.vector if self.panels[role].by_line else self.type
        return self.function.load(type, self._panel_at(role, inner, step)).splat(self.lanes)

    def _plain_sums(self, line: Value, steps: list[Value], resets: bool) -> list[Value]:
        """Return the sums after each step of a group, and update the state.

        The group's terms add up plainly, and floats then join the total with compensation.
        """
        function, place, sums = self.function, self._state_at(line, 0), []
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

    def _weighted_sums(self, line: Value, steps: list[Value], resets: bool) -> list[Value]:
        """Return the weighted results at each step of a group, and update the state, which has no compensation."""
        function, sums = self.function, [Variable(self.function.constant(self.vector, 0)) for _ in steps]
        has_room = self.writer.target.registers >= 4 * GROUP_STEPS
        # With registers to spare, operands that do not change along the inner loop are loaded before it.
        invariant: list[str] = [x for x in ("terms", "factors") if x in self.panels and not self.panels[x].by_inner]
        roles = invariant if has_room else []
        held = {(role, n): self._load(role, self.zero, step) for role in roles for n, step in enumerate(steps)}
        with function.for_range(0, self.inner, carry=sums) as inner:

            def operand(role: str, n: int) -> Value:
                return held[role, n] if (role, n) in held else self._load(role, inner, steps[n])

            place = self._state_at(line, inner)
            state = function.load(self.vector, place)
            for n, total in enumerate(sums):
                state = operand("resets", n).differs(0).select(0, state) if resets else state
                term = operand("terms", n)
                state = multiply_add(term, operand("factors", n), state) if "factors" in self.panels else state + term
                total.value = multiply_add(state, operand("weights", n), total.value)
            function.store(state, place)
        return [total.value for total in sums]

    def _write_epilogue(self, strip: Scope, lines: _Span, steps: _Span) -> None:
        """Emit the kernel's stores for one block of a vector of lines, along the epilogue's own loop."""
        along_steps, number = self.epilogue.along == "steps", self.parts.number
        axis = VectorAxis(self.writer, self.epilogue.along, self.epilogue.strides, results_vary=True)
        name, outer, span = ("vector", lines, steps) if along_steps else ("steps", steps, lines)
        if along_steps:
            self._transpose(steps.stop - steps.start, self._scratch_at("sums"), to_rows=True)
        with self._each(strip, name, self.parts.epilogue, *outer) as (scope, index):
            start = (index - outer.start) * (PITCH if along_steps else self.lanes) - span.start

            def seed(vector: Scope) -> None:
                assert vector.index is not None
                place = self._scratch_at("rows" if along_steps else "sums", start + vector.index)
                vector.values[number] = self.function.load(self.type.vector(vector.lanes), place)

            store_line(scope, axis, self.writer.kernel.stores, *span, seed, [number], max_lanes=self.lanes)
