"""This module writes the launcher, which is the built-in Python function that runs a loaded plan.

The launcher checks the arguments, allocates the results and runs all the steps, with no Python code in between. It
returns None, one new array or a tuple of them. If it fails, it returns a `Status` or a `Fault` as an int. It raises
only what a signal's handler or a program's call to the host raises.
"""

import enum

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import F64, I32, I64, POINTER, U64, Value, larger, smaller
from exprc.codegen_cpu.runtime.control_flow import TICK_BITS
from exprc.codegen_cpu.runtime.memory_pool import array_data
from exprc.codegen_cpu.runtime.structs import (
    ARENA_WORD,
    ARGUMENT,
    COUNTERS,
    FIRST_ARGUMENT_WORD,
    IMPORTS,
    OVERLAP,
    PLAN,
    RESULT,
    SPAN,
    STEP,
    ArgumentKind,
    Fields,
    Record,
)
from exprc.codegen_cpu.writer import FAULT_WORD


class Status(enum.IntEnum):
    """A Status says why the launcher ran nothing. Faults, which kernels find, have positive numbers."""

    MISMATCH = 0  # The plan was made for other arguments.
    OUT_OF_MEMORY = -1  # There is no memory for the arena or for a result.


# This is NumPy's PyArrayObject_fields, after the object header. `nd` and `flags` are C ints.
_ARRAY = Record("data nd dimensions strides base descr flags")
_WRITEABLE = 0x400  # This is NumPy's NPY_ARRAY_WRITEABLE flag.


def write_launcher(module: Module) -> None:
    """Define `launch(self, arguments, count)` for METH_FASTCALL. `self` is a tuple that starts with the plan."""
    IMPORTS.declare(module, "imports")
    destructor = module.function("release_capsule", None, POINTER)
    data = destructor.call(POINTER, "PyCapsule_GetPointer", *destructor.parameters, destructor.constant(POINTER, 0))
    destructor.call_void("release", data)
    _Launcher(module.function("launch", POINTER, POINTER, POINTER, I64)).write()


class _Launcher:
    def __init__(self, function: Function) -> None:
        self.function = function
        holder, self.objects, self.count = function.parameters
        self.null = function.constant(POINTER, 0)
        self.imports = IMPORTS.at(function.symbol("imports"))
        self.plan = PLAN.at(array_data(function.call(POINTER, "PyTuple_GetItem", holder, self.count.like(0))))

    def write(self) -> None:
        function, plan = self.function, self.plan
        self._check_arguments()
        frame = self._acquire(plan["arena_class"], plan["arena_capacity"], plan["arena_bytes"])
        self._fail_if(frame.equals(0), Status.OUT_OF_MEMORY)
        words = self._fill_frame(frame)
        results = function.call(POINTER, "PyTuple_New", plan["result_count"])
        self._fail_if(results.equals(0), Status.OUT_OF_MEMORY, frame)
        with plan.each(RESULT, "result") as (number, result):
            function.store(self._allocate_result(result, number, frame, results), words.offset(number, I64))
        with function.when(plan["has_instructions"].differs(0)) as otherwise:
            self._raise_if(function.call(I64, "run_program", plan.start, frame).differs(0), frame, results)
            otherwise()
            self._run_steps(frame, results)
        fault = function.load(I64, frame.offset(FAULT_WORD, I64))
        self._fail_if(fault.differs(0), fault, frame, results)
        function.call_void("release", frame)
        for count in (0, 1):  # No result is returned as None, and a single one without its tuple.
            with function.when(plan["result_count"].equals(count)):
                only = self._first_result(results) if count else self.imports.pointer("none")
                function.call_void("Py_IncRef", only)
                function.call_void("Py_DecRef", results)
                function.ret(only)
        function.ret(results)

    def _first_result(self, results: Value) -> Value:
        return self.function.call(POINTER, "PyTuple_GetItem", results, self.count.like(0))

    def _fail_if(self, condition: Value, code: Value | int, frame: Value | None = None, *objects: Value) -> None:
        """Emit a return of `code` if the condition holds, which first releases the frame and the Python `objects`."""
        function = self.function
        with function.when(condition, rare=True):
            if frame is not None:
                function.call_void("release", frame)
                function.call_void("PyErr_Clear")
            for each in objects:
                function.call_void("Py_DecRef", each)
            status = code if isinstance(code, Value) else function.constant(I64, code)
            function.ret(function.call(POINTER, "PyLong_FromLongLong", status))

    def _raise_if(self, condition: Value, frame: Value, results: Value) -> None:
        """Emit a return with Python's present exception if the condition holds."""
        function = self.function
        with function.when(condition, rare=True):
            function.call_void("release", frame)
            function.call_void("Py_DecRef", results)
            function.ret(0)

    def _acquire(self, *size: Value) -> Value:
        """Take a block from the memory pool, given its size class, capacity and bytes."""
        return self.function.call(POINTER, "acquire", *size, self.plan.pointer("counters"))

    def _object(self, number: Value) -> Value:
        """Return the Python object that was passed as the argument of this number."""
        return self.function.load(POINTER, self.objects.offset(number, I64))

    def _check_arguments(self) -> None:
        """Emit a return of `MISMATCH` unless the arguments have the planned types, layouts and overlaps."""
        function, plan = self.function, self.plan
        self._fail_if(self.count.differs(plan["argument_count"]), Status.MISMATCH)
        with plan.each(ARGUMENT, "argument") as (number, expected):
            given = self._object(number)
            wanted_type = function.load(I64, self.imports.start.offset(expected["kind"], I64))
            given_type = function.load(I64, given.offset(object.__basicsize__ - 8))  # It ends the object header.
            self._fail_if(given_type.differs(wanted_type), Status.MISMATCH)
            with function.when(expected["kind"].equals(ArgumentKind.ARRAY)):
                self._check_array(_ARRAY.at(given.offset(object.__basicsize__)), expected)
        with plan.each(OVERLAP, "overlap") as (_, pair):
            first, second = (array_data(self._object(pair[name])).to(I64) for name in ("first", "second"))
            within = (second - first >= pair["least"]) & (second - first <= pair["greatest"])
            self._fail_if(within.differs(pair["within"].differs(0)), Status.MISMATCH)
        self._check_spans()

    def _check_spans(self) -> None:
        """Emit a return of `MISMATCH` if a written span meets another.

        A model's step has tens of thousands of such pairs. Most arrays lie outside all that it writes, and skip theirs.
        """
        function, plan = self.function, self.plan

        def ends(number: Value) -> tuple[Value, Value]:
            span = SPAN.at(plan.table_at("spans"), number)
            start = array_data(self._object(span["argument"])).to(I64)
            return (start + span["low"]).bitcast(U64), (start + span["high"]).bitcast(U64)

        lowest, highest = Variable(function.constant(U64, -1)), Variable(function.constant(U64, 0))
        with function.for_range(0, plan["span_count"], carry=[lowest, highest]) as number:
            low, high = ends(number)
            with (
                function.when((low <= highest.value) & (high >= lowest.value)),
                function.for_range(0, smaller(number, plan["written_spans"])) as written,
            ):
                other_low, other_high = ends(written)
                self._fail_if((low <= other_high) & (high >= other_low), Status.MISMATCH)
            is_written = number < plan["written_spans"]
            lowest.value = is_written.select(smaller(low, lowest.value), lowest.value)
            highest.value = is_written.select(larger(high, highest.value), highest.value)

    def _check_array(self, array: Fields, expected: Fields) -> None:
        function, rank = self.function, expected["rank"]
        given_rank, flags = (function.load(I32, array.address(name)).to(I64) for name in ("nd", "flags"))
        read_only = expected["written"].differs(0) & (flags & _WRITEABLE).equals(0)
        has_other_dtype = array["descr"].differs(expected["descriptor"])
        self._fail_if(has_other_dtype | given_rank.differs(rank) | read_only, Status.MISMATCH)
        wanted = self.plan.start.offset(expected["dimensions"], I64)
        with function.for_range(0, rank) as axis:
            length, stride = (function.load(I64, array.pointer(x).offset(axis, I64)) for x in ("dimensions", "strides"))
            wanted_length, wanted_stride = (function.load(I64, wanted.offset(at, I64)) for at in (axis, rank + axis))
            axis_differs = length.differs(wanted_length) | ((length > 1) & stride.differs(wanted_stride))
            self._fail_if(axis_differs, Status.MISMATCH)

    def _fill_frame(self, frame: Value) -> Value:
        """Write the arguments and constants into the frame, and return the place for the results' addresses."""
        function, plan = self.function, self.plan
        function.store(self.count.like(0), frame.offset(FAULT_WORD, I64))
        function.store(frame, frame.offset(ARENA_WORD, I64))
        words = frame.offset(FIRST_ARGUMENT_WORD, I64)
        with plan.each(ARGUMENT, "argument") as (number, argument):
            given, word = self._object(number), words.offset(number, I64)
            with function.when(argument["kind"].equals(ArgumentKind.ARRAY)):
                function.store(array_data(given), word)
            with function.when(argument["kind"].equals(ArgumentKind.FLOAT)):
                function.store(function.call(F64, "PyFloat_AsDouble", given), word)
            with function.when(argument["kind"].equals(ArgumentKind.INTEGER)):
                function.store(function.call(I64, "PyLong_AsUnsignedLongLongMask", given), word)
        with plan.each(Record("bits"), "constant") as (number, constant):
            function.store(constant["bits"], words.offset(self.count + number, I64))
        return words.offset(self.count + plan["constant_count"], I64)

    def _allocate_result(self, result: Fields, number: Value, frame: Value, results: Value) -> Value:
        """Put a new array in the tuple `results`, and return the address of its data.

        The array's base is a capsule, which returns the block to the pool when the last view dies.
        """
        function, null = self.function, self.null

        def check(pointer: Value) -> None:
            self._fail_if(pointer.equals(0), Status.OUT_OF_MEMORY, frame, results)

        data = self._acquire(result["size_class"], result["capacity"], result["bytes"])
        check(data)
        capsule = function.call(POINTER, "PyCapsule_New", data, null, function.symbol("release_capsule"))
        check(capsule)
        function.call_void("Py_IncRef", result.pointer("descriptor"))  # The next call steals a reference.
        array = function.call(
            POINTER,
            self.imports.pointer("new_array"),
            self.imports.pointer("array_type"),
            result.pointer("descriptor"),
            result["rank"].to(I32),
            self.plan.start.offset(result["dimensions"], I64),
            null,
            data,
            function.constant(I32, _WRITEABLE),
            null,
        )
        self._fail_if(array.equals(0), Status.OUT_OF_MEMORY, frame, results, capsule)
        function.call(I32, self.imports.pointer("set_base"), array, capsule)
        function.call(I32, "PyTuple_SetItem", results, number, array)
        return data

    def _run_steps(self, frame: Value, results: Value) -> None:
        """Run each step in turn, with the GIL released if the plan has enough work for that."""
        function, plan = self.function, self.plan
        COUNTERS.at(array_data(plan.pointer("counters")))["launches"] += plan["kernel_count"]
        saved, releases = function.alloca(8), plan["releases_gil"].differs(0)
        with function.when(releases):
            function.store(function.call(POINTER, "PyEval_SaveThread"), saved)
        last_tick = Variable(self.count.like(0))
        with plan.each(STEP, "step", last_tick) as (_, step):
            with function.when(plan["interruptible"].differs(0), last_tick):
                self._check_signals(last_tick, saved, frame, results)
            arguments = plan.start.offset(step["arguments"], I64)
            # A plan's checks come first, so stopping at a fault leaves its destinations as they were.
            with function.when(function.load(I64, frame.offset(FAULT_WORD, I64)).equals(0)):
                function.call_void("run_step", step.start, arguments, frame, frame.offset(plan["scratch_start"]))
        with function.when(releases):
            function.call_void("PyEval_RestoreThread", function.load(POINTER, saved))

    def _check_signals(self, last_tick: Variable, saved: Value, frame: Value, results: Value) -> None:
        """Run Python's signal handlers once in each tick, so that Ctrl-C need not wait for the end of a long plan."""
        function = self.function
        tick = (function.call(I64, "system_nanoseconds") >> TICK_BITS) + 1  # It is never 0, which means no tick yet.
        with function.when(last_tick.value.differs(0) & tick.differs(last_tick.value), rare=True):
            function.call_void("PyEval_RestoreThread", function.load(POINTER, saved))
            self._raise_if(function.call(I32, "PyErr_CheckSignals").differs(0), frame, results)
            function.store(function.call(POINTER, "PyEval_SaveThread"), saved)
        last_tick.value = tick
