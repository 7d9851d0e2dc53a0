"""This module emits a kernel's body at one place in its loops, for one point or for a vector of points."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from exprc.codegen_cpu import vector_memory
from exprc.codegen_cpu.llvm.values import I64, Operand, Type, Value, any_lane, multiply_add
from exprc.codegen_cpu.loops import Offsets, VectorAxis
from exprc.codegen_cpu.schedule import Stride
from exprc.codegen_cpu.spelling import convert, from_memory, memory_type, register_type, spell, to_memory
from exprc.codegen_cpu.writer import FAULT_WORD, KernelWriter
from exprc.ir.kernel.kernel import FUSED, Instruction, Store, operands_of

CACHE_LINE = 64


@dataclass(frozen=True)
class Scope:
    """A Scope is a place in a kernel's loops, together with the values that have been emitted for that place.

    Values are emitted on demand, and once. Code inside a loop or branch needs a scope of its own, because what it emits
    is not available afterwards. A value that is the same in every lane stays a scalar.

    A scope never computes an accumulated instruction, such as a sum. The form's writer puts those in `values`.
    """

    writer: KernelWriter
    offsets: Offsets
    values: dict[int, Value]  # These instructions have been emitted, or supplied by the form's writer.
    axis: VectorAxis | None = None  # A scope for a single point has none.
    index: Value | None = None  # This is the first lane's place along the axis.
    lanes: int = 1
    mask: Value | None = None  # It says which lanes are active. Without one, all are.
    # Given a swept address, this returns how many elements ahead of each load to prefetch.
    prefetch_distance: Callable[[int], Operand] | None = None

    @staticmethod
    def of_launch(writer: KernelWriter) -> Scope:
        """Return the outermost scope, and emit the values that are the same for the whole launch."""
        kernel = writer.kernel
        scope = Scope(writer, {address: writer.argument("offset", address) for address in kernel.addresses}, {})
        changing = kernel.depending_on(lambda n: kernel.is_accumulated(n) or kernel.body[n].address is not None)
        for number in kernel.live:
            if number not in changing:
                scope.get(number)
        return scope

    def at(self, offsets: Offsets) -> Scope:
        """Return an inner scope at these offsets, which starts with this scope's values."""
        return dataclasses.replace(self, offsets=offsets, values=dict(self.values))

    def vector(self, axis: VectorAxis, index: Value, lanes: int, mask: Value | None) -> Scope:
        """Return an inner scope for the `lanes` points from `index` on along `axis`."""
        return Scope(self.writer, self.offsets, dict(self.values), axis, index, lanes, mask, self.prefetch_distance)

    def prefetching(self, elements: Callable[[int], Operand]) -> Scope:
        """Return this scope, but with contiguous loads of swept addresses prefetching `elements(address)` ahead."""
        return dataclasses.replace(self, prefetch_distance=elements)

    def hoist(self, roots: Iterable[int], changing: Container[int]) -> None:
        """Emit here whatever `roots` need that is not `changing` in the loop to come."""
        for number in self._missing(roots):
            if number not in changing:
                self.get(number)

    def _missing(self, roots: Iterable[int]) -> list[int]:
        kernel = self.writer.kernel
        needed = kernel.reached(roots, lambda number: number in self.values or kernel.is_accumulated(number))
        return [number for number in needed if number not in self.values]

    def get(self, number: int) -> Value:
        """Return the value of an instruction, and emit whatever it needs that this scope lacks."""
        for missing in self._missing([number]):
            if missing not in self.values and not self._load_both_parts(missing):
                self.values[missing] = self._evaluate(self.writer.kernel.body[missing])
        return self.values[number]

    def get_vector(self, number: int) -> Value:
        """Return the value of an instruction with all of this scope's lanes, even if it is the same in each."""
        return self.get(number).splat(self.lanes)

    def _evaluate(self, instruction: Instruction) -> Value:
        """Emit one instruction whose operands have been emitted. `Instruction` says what each op means."""
        writer = self.writer
        op, dtype, numbers, detail = instruction
        operands, type = [self.values[number] for number in numbers], register_type(dtype)
        match op:
            case "literal":
                number = {"True": 1, "False": 0}.get(detail, detail)
                return writer.function.constant(type, float(number) if dtype.kind == "f" else int(number))
            case "scalar":
                return writer.frame_word(type, "scalar", detail)
            case "size":
                return writer.argument("size", detail)
            case "position":
                first, stride = self._first_lane(detail)
                return first if stride is Stride.UNIFORM else first + self._lane_offsets(detail)
            case "combine":
                terms = [x * writer.argument("size", size) for x, size in zip(operands, detail, strict=True)]
                return functools.reduce(operator.add, terms) if terms else writer.function.constant(type, 0)
            case "all":
                return functools.reduce(operator.and_, operands) if operands else writer.function.constant(type, 1)
            case "load":
                return self._load(*detail, *numbers)
            case "convert":
                return convert(operands[0], dtype)
            case "narrow":
                return from_memory(to_memory(operands[0], detail), detail)
            case "require":
                failed = ~operands[0] & operands[1]
                with writer.function.when(any_lane(failed if self.mask is None else failed & self.mask), rare=True):
                    writer.function.store(writer.function.constant(I64, detail), writer.frame.offset(FAULT_WORD, I64))
                return operands[0]
            case "after":
                return operands[0]
            case "add" if detail == FUSED:
                a, b = map(self.get, writer.kernel.body[numbers[0]].operands)
                return multiply_add(a, b, operands[1])
        return spell(op, operands)

    # Memory

    def _first_lane(self, address: int) -> tuple[Value, Stride]:
        """Return an address's value in the first lane, and how it moves along the other lanes."""
        offset = self.offsets[address]
        if self.axis is None or self.index is None or self.axis.strides[address] is Stride.UNIFORM:
            return offset, Stride.UNIFORM
        stride = self.axis.strides[address]
        if stride is Stride.PAIRED:
            return offset + self.index * 2, stride
        return offset + (self.index if stride is Stride.UNIT else self.index * self.axis.stride(address)), stride

    def _stride(self, address: int) -> Value:
        assert self.axis is not None
        return self.axis.stride(address)

    def _lane_offsets(self, address: int) -> Value:
        with self.writer.function.at_entry():
            return vector_memory.lane_offsets(self._stride(address), self.lanes)

    def pointer(self, buffer: int, address: int, displacement: int) -> tuple[Value, Stride]:
        """Return the first lane's pointer, and how the other lanes follow it.

        If the displacement differs between lanes, as in a gather, the result has a pointer for each lane.
        """
        offset, stride = self._first_lane(address)
        offset += self.get(displacement)
        if offset.type.lanes > 1 and stride is not Stride.UNIFORM:
            offset += self._lane_offsets(address)
        return self.writer.buffer(buffer).offset(offset, memory_type(self.writer.kernel.buffers[buffer])), stride

    def _predicate(self, number: int) -> Value | None:
        """Return the value of an `all` instruction, or None if it has no conditions and so always holds."""
        return self.get(number) if self.writer.kernel.body[number].operands else None

    def _load(self, buffer: int, address: int, displacement: int, predicate: int) -> Value:
        """Emit the cheapest load for the way that the address moves. An inactive lane never causes a bad access."""
        function, dtype = self.writer.function, self.writer.kernel.buffers[buffer]
        pointer, stride = self.pointer(buffer, address, displacement)
        condition = self._predicate(predicate)
        element, mask = memory_type(dtype), vector_memory.both(self.mask, condition)
        vector = element.vector(self.lanes)
        if pointer.type.lanes > 1:
            stored = function.load(vector, pointer, mask)
        elif stride is Stride.UNIFORM:
            if condition is not None and mask is not None:  # If no lane needs it, read the frame, which is safe.
                pointer = any_lane(mask).select(pointer, self.writer.frame)
            stored = function.load(element, pointer)
        elif stride is Stride.UNIT:
            if condition is not None and mask is not None:  # A masked load from an unmapped page takes microcode.
                pointer = any_lane(mask).select(pointer, self.writer.frame)
            stored = vector_memory.load_contiguous(vector, pointer, mask, often_full=self.mask is None)
            if mask is None:
                self._prefetch(address, pointer, vector)
        elif mask is None:
            stored = vector_memory.load_strided(vector, pointer, self._stride(address))
        else:
            stored = function.load(vector, pointer.offset(self._lane_offsets(address), element), mask)
        return from_memory(stored, dtype)

    def _prefetch(self, address: int, pointer: Value, vector: Type, parts: int = 1) -> None:
        """If this scope prefetches, ask for the memory that a later vector at a swept address will load."""
        if self.prefetch_distance and self.writer.kernel.swept[address]:
            later = pointer.offset(self.prefetch_distance(address), vector.vector(parts))
            for line in range(0, vector.bytes, CACHE_LINE):
                self.writer.function.prefetch(later.offset(line), level=2)

    def _load_both_parts(self, number: int) -> bool:
        """If the instruction loads a part of complex numbers that can be read whole, give both parts their values.

        Return whether it was so. The load of an imaginary part comes right after that of its real part.
        """
        kernel, instruction = self.writer.kernel, self.writer.kernel.body[number]
        if instruction.op != "load" or self.axis is None or not kernel.is_part(instruction.detail[1]):
            return False
        (buffer, address), (displacement, predicate) = instruction.detail, instruction.operands
        mask = vector_memory.both(self.mask, self._predicate(predicate))
        if self.get(displacement).type.lanes > 1 or not self._accesses_whole_pairs(self.axis.strides[address], mask):
            return False
        part, element = int(address not in kernel.pairs), memory_type(kernel.buffers[buffer])
        pointer, stride = self.pointer(buffer, address, displacement)
        pointer, vector = pointer.offset(-part, element), element.vector(2 * self.lanes)
        if stride is Stride.ANY:
            pairs = vector_memory.load_strided_pairs(vector, pointer, self._stride(address))
        elif mask is None:
            pairs = self.writer.function.load(vector, pointer)
            self._prefetch(address, pointer, vector, parts=2)
        else:  # A masked load from an unmapped page takes microcode.
            pointer = any_lane(mask).select(pointer, self.writer.frame)
            pairs = self.writer.function.load(vector, pointer, vector_memory.mask_of_pairs(mask, self.lanes))
        for each in (0, 1):
            self.values[number - part + each] = pairs.shuffle(range(each, 2 * self.lanes, 2))
        return True

    def _accesses_whole_pairs(self, stride: Stride, mask: Value | None) -> bool:
        """Tell whether complex numbers are read and written whole, with shuffles between them and their parts."""
        if self.lanes == 1 or stride not in (Stride.PAIRED, Stride.ANY):
            return False
        return mask is None or (stride is Stride.PAIRED and self.writer.target.has_masked_access(32))

    def store(self, stores: Sequence[Store], streaming: Sequence[Value | None] = ()) -> None:
        """Emit these stores, after all the loads that they need.

        `streaming` has, for each store, a condition under which whole vectors bypass the cache, or None if they never
        do.
        """
        for number in operands_of(stores):
            self.get(number)
        by_address = {store.address: store for store in stores}
        for number, store in enumerate(stores):
            self._store(store, by_address, streaming[number] if streaming else None)

    def _store(self, store: Store, by_address: Mapping[int, Store], streaming: Value | None) -> None:
        """Emit one store. Where it can, that of a real part writes the imaginary one too, which `by_address` has."""
        kernel = self.writer.kernel
        dtype = kernel.buffers[store.buffer]
        function, value = self.writer.function, to_memory(self.get(store.value), dtype)
        pointer, stride = self.pointer(store.buffer, store.address, store.displacement)
        condition = self._predicate(store.guard)
        mask = vector_memory.both(self.mask, condition)
        if pointer.type.lanes == 1 and stride is Stride.UNIFORM:  # There is one point, or the axis has length 1.
            value = value if value.type.lanes == 1 else value.lane(0)
            if condition is None or mask is None:
                function.store(value, pointer)
            else:
                with function.when(any_lane(mask)):
                    function.store(value, pointer)
            return
        value = value.splat(self.lanes)
        is_contiguous = stride is Stride.UNIT
        if kernel.is_part(store.address) and pointer.type.lanes == 1 and self._accesses_whole_pairs(stride, mask):
            if store.address not in kernel.pairs:
                return
            value = vector_memory.interleaved(value, self.get_vector(by_address[store.address + 1].value))
            if stride is Stride.ANY:
                vector_memory.store_strided_pairs(value, pointer, self._stride(store.address))
                return
            is_contiguous, mask = True, vector_memory.mask_of_pairs(mask, self.lanes)
        if pointer.type.lanes > 1:
            function.store(value, pointer, mask)
        elif not is_contiguous and mask is None:
            vector_memory.store_strided(value, pointer, self._stride(store.address))
        elif not is_contiguous:
            function.store(value, pointer.offset(self._lane_offsets(store.address), memory_type(dtype)), mask)
        elif streaming is None or mask is not None:
            vector_memory.store_contiguous(value, pointer, mask)
        else:
            with function.when(streaming) as otherwise:
                function.store_streaming(value, pointer)
                otherwise()
                function.store(value, pointer)
