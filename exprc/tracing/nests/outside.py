"""Turns what a nest reads from outside into values, and into the arguments of its kernel."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial.builder import ZERO, SerialBuilder, literal
from exprc.ir.serial.kernel import POINTER, Check, Operand, Receive
from exprc.ir.serial.recipes import ARRAY_HEADER_WORDS, Kind, Recipe
from exprc.tracing.nests import reads
from exprc.tracing.nests.boxing import number_recipe
from exprc.tracing.nests.reads import ArraySignature, Read, Step
from exprc.tracing.nests.values import (
    COMPLEX_KINDS,
    DTYPES,
    Array,
    Known,
    List,
    Number,
    Outside,
    Tuple,
    Unsupported,
    Value,
    from_constant,
)
from exprc.tracing.values.proxies import LazyArray, is_array, to_real

if TYPE_CHECKING:
    from exprc.tracing.nests.nest import Options

MISMATCH_EXIT = 0
MAX_READS = 1024


class OutsideValues:
    """The reads of one nest, in the order in which it makes them, and the kernel's arguments among them."""

    def __init__(
        self,
        code: SerialBuilder,
        starts: Mapping[str, Any],
        new_memory: Callable[[Hashable], tuple[int, int]],
        options: Options,
        text_names: frozenset[str],
    ) -> None:
        """`new_memory` returns an origin and a slot."""
        self._code, self._starts, self._new_memory, self._options = code, starts, new_memory, options
        self._text_names = text_names
        self.any_strings: set[int] = set()  # These reads may give any string, where others have theirs compiled in.
        self.texts: dict[int, Array] = {}  # These are the code points of strings, by read.
        self.reads: dict[Read, int] = {}
        self.examples: list[Any] = []  # These are the reads' values on the call that is being compiled.
        self.fixed: set[int] = set()  # These reads give integers that are compiled in.
        self.arguments: dict[int, Recipe] = {}  # These are by read, in order.
        self.arrays: dict[int, Array] = {}  # These are the arrays among them.
        self.lists: dict[int, List] = {}  # These are the copies of lists among them.
        self.appended: set[int] = set()  # These reads give the lists that the host appends to.
        self.word_count = 0
        self._values: list[Value] = []
        self._modules: dict[Known, int] = {}

    def find(self, step: Step, parent: int, key: Any = None) -> int:
        """Return the number of a read, which is made if it is new."""
        read = Read(step, parent, key)
        if read not in self.reads:
            if len(self.reads) == MAX_READS:
                raise Unsupported(f"it reads over {MAX_READS} values from outside")
            number = self.reads[read] = len(self.examples)
            self.examples.append(reads.follow(read, self.examples, self._starts))
            self._values.append(Outside(number))
            self._values[number] = self._take(number, read)
            if step in reads.CHANGEABLE and isinstance(self._values[parent], Outside):
                self.argument(parent)  # A long loop makes the read again, to see whether it has changed.
        return self.reads[read]

    def read(self, step: Step, parent: int, key: Any = None) -> Value:
        return self._values[self.find(step, parent, key)]

    def is_own_list(self, read: int) -> bool:
        return any(self.reads.get(Read(Step.START, 0, name)) == read for name in self._options.own_lists)

    def read_of_module(self, module: Known) -> int | None:
        return self._modules.get(module)

    def argument(self, read: int) -> int:
        """Pass the read's value to the kernel, if it is not yet, and return the number of that argument."""
        self.arguments.setdefault(read, Recipe(Kind.ARGUMENT))
        return list(self.arguments).index(read)

    def give_up_examples(self) -> list[Any]:
        """Return the call's values and let go of them, so that the compiler's reference cycles do not keep them."""
        examples, self.examples, self._starts = self.examples, [], {}
        return examples

    def _take(self, read: int, how: Read) -> Value:
        example = to_real(self.examples[read])
        if how.step is Step.START and how.key in self._text_names:
            self.any_strings.add(read)
            return Outside(read)
        signature = reads.signature_of(example)
        if isinstance(signature, Known):
            if type(example) is types.ModuleType:
                self._modules.setdefault(signature, read)
            return from_constant(example)
        is_fixed = (how.step is Step.GLOBAL and self._options.fixes_integers) or (how.step is Step.LENGTH and how.key)
        if signature is int and is_fixed:
            self.fixed.add(read)
            return from_constant(example)
        if isinstance(signature, type) and signature in DTYPES:
            return self._take_number(read, signature, example)
        if isinstance(signature, ArraySignature):
            return self._take_array(
                read, signature, example._expr.shape if type(example) is LazyArray else example.shape
            )
        if is_array(example):
            raise Unsupported("it uses a tensor, or an array of a kind that a serial kernel does not take")
        if type(example) is tuple and len(example) <= reads.MAX_ITEMS:
            return Tuple(tuple([self.read(Step.ITEM, read, position) for position in range(len(example))]))
        return Outside(read)

    def receive(self, dtype: DType, estimate: Any = None) -> Operand:
        with self._code.at_start():
            self._code.emit(Receive(target := self._code.temporary(dtype), self.word_count))
        self.word_count += 1
        if estimate is not None:
            self._code.estimates[target] = int(estimate)
        return target

    def _take_number(self, read: int, kind: type, example: Any) -> Number:
        self.arguments[read] = number_recipe(kind, self.word_count)
        estimate = example if isinstance(example, int | np.integer) else None
        return Number(kind, tuple([self.receive(DTYPES[kind], estimate) for _ in range(1 + (kind in COMPLEX_KINDS))]))

    def _take_array(self, read: int, signature: ArraySignature, example_shape: tuple[int, ...]) -> Array:
        """The runtime checks the dtype and the rank. The kernel checks the rest of the signature as it starts."""
        code, dtype, rank = self._code, np.dtype(signature.kind), len(example_shape)
        origin, slot = self._new_memory(read)
        if self._options.is_general:
            signature = signature._replace(lengths=(None,) * rank, is_contiguous=False, has_contiguous_rows=False)
        self.arguments[read] = Recipe(Kind.ARRAY, dtype, self.word_count, rank=rank, slot=slot)
        self.word_count += ARRAY_HEADER_WORDS - 1
        pointer = self.receive(POINTER)
        shape = [self.receive(INT64, length) for length in example_shape]
        strides = [self.receive(INT64) for _ in example_shape]
        with code.at_start():
            conditions = []
            for axis, length in enumerate(signature.lengths):
                if length is not None:
                    conditions.append(code("equal", shape[axis], length))
                    shape[axis] = literal(length)
                elif (
                    not self._options.is_general
                ):  # Another kernel can stretch an axis of 1, and not leave it to Python.
                    conditions.append(code("not_equal", shape[axis], 1))
            is_empty: Operand = code("invert", code.all(*[code("not_equal", length, 0) for length in shape]))
            dense_axes = rank if signature.is_contiguous else int(signature.has_contiguous_rows)
            stride: Operand = literal(dtype.itemsize)
            for axis in reversed(range(rank - dense_axes, rank)):
                if signature.lengths[axis] != 1:
                    conditions.append(code("bitwise_or", code("equal", strides[axis], stride), is_empty))
                strides[axis], stride = stride, code("exact_multiply", stride, shape[axis])
            if signature.is_ordered and not signature.is_contiguous:
                steps = [
                    code("absolute", x) for x, length in zip(strides, signature.lengths, strict=True) if length != 1
                ]
                conditions += [code("greater_equal", a, b) for a, b in itertools.pairwise(steps)]
            code.emit(Check(code.all(*conditions), MISMATCH_EXIT))
        self.arrays[read] = Array(
            signature.kind, pointer, tuple(shape), tuple(strides), literal(slot), ZERO, (origin,), signature.is_ordered
        )
        return self.arrays[read]
