"""Kernels: what is computed at each point of a loop nest. A kernel has no sizes, strides or even rank.

Loop variables never appear in the body. It sees them only through numbered *addresses*, each an offset
plus a stride for every loop, all of which come with the launch. So loops may be merged and reordered freely.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.support.caches import cached_property


class Form(enum.Enum):
    """The shape of the work, which decides the nests of loops that a launch has."""

    MAP = "map"  # (all,)
    REDUCE = "reduce"  # (kept, swept)
    MATMUL = "matmul"  # (batch, rows, columns, swept)
    ATTENTION = "attention"  # (batch, rows, columns, depths, keys). There is a depth for each product, of up to two
    SCAN = "scan"  # (lines, steps, inner). The last two have at most one loop each, and both count as swept
    SCATTER = "scatter"  # (in order, in any order)


class Fault(enum.IntEnum):
    """An error that only the running kernel can find."""

    INDEX_OUT_OF_RANGE = 1
    NEGATIVE_POWER = 2


class Instruction(NamedTuple):
    """One scalar value. Operands are the numbers of earlier instructions.

    Besides the ops of the op table, `op` may be:

    | op       | operands            | detail            | value                                                 |
    |----------|---------------------|-------------------|-------------------------------------------------------|
    | literal  |                     | the number's repr |                                                       |
    | scalar   |                     | its number        | a run-time parameter, in 64 bits                      |
    | size     |                     | its number        | an integer of the launch                              |
    | position |                     | an address        | that address's value                                  |
    | combine  | integers            | a size for each   | the sum of each operand times its size                |
    | all      | conditions          |                   | whether all hold                                      |
    | load     | a combine, an all   | buffer, address   | the element at address + combine, read only if all    |
    | convert  | any                 |                   | as `astype`; floats saturate and NaN becomes 0        |
    | narrow   | a float             | a storage dtype   | rounded to that type                                  |
    | require  | a condition, an all | a `Fault`         | the condition; a fault if it fails where all holds    |
    | after    | any, any            |                   | the first, but the second is evaluated too            |
    | reduce   | any                 | an op's name      | the operand folded over the swept loops               |
    | product  | left, right         | in a fold, which  | the sum of their products over the swept loop         |
    | peak     | a score             |                   | its maximum over the keys, if none is NaN             |
    | mass     | a score, a mask     |                   | the sum of exp(score - peak), or 0 if all are -inf    |
    | weighted | a score, a value, … |                   | that sum with each term times the other operands      |
    | scan     | as its roles say    | reverse, roles    | as the operation `Scan`                               |

    In the fold form a product is over its depth. A key whose score is -inf adds nothing, whatever its value. The mask
    is optional: it holds only where the score is -inf, and needs no product. So is a factor after the value, which
    varies as the score does.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def address(self) -> int | None:
        return self.detail[1] if self.op == "load" else self.detail if self.op == "position" else None

    @property
    def cost(self) -> int:
        return OPS[self.op].cost if self.op in OPS else int(self.op in ("load", "convert", "narrow", "position"))


# A displacement of 0 and a guard that always holds.
PLAIN_ACCESS = Instruction("combine", INT64, (), ()), Instruction("all", BOOL)


class Store(NamedTuple):
    """Writes `value` at address + `displacement` (a combine) where `guard` (an all) holds."""

    buffer: int
    address: int
    value: int
    displacement: int
    guard: int

    @property
    def operands(self) -> tuple[int, int, int]:
        return self.value, self.displacement, self.guard


@dataclass(frozen=True)
class Kernel:
    """At each point, every load comes before every store."""

    form: Form
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    buffers: tuple[DType, ...]  # what each buffer's elements are stored as
    swept: tuple[bool, ...]  # for each address, whether it moves with the swept loops
    native: bool = False  # its float32 arithmetic may be done in float16

    def __hash__(self) -> int:
        return hash((self.body, self.stores))

    @cached_property
    def key(self) -> str:
        """A digest that is the same in every process."""
        described = (self.form.value, *map(_plain, (self.body, self.stores)), self.buffers, self.swept, self.native)
        return hashlib.blake2b(repr(described).encode(), digest_size=8).hexdigest()

    def reached(self, roots: Iterable[int], stop: Callable[[int], bool] = lambda number: False) -> list[int]:
        """The instructions that `roots` need, in order. Those where `stop` holds are listed but not entered."""
        found, stack = set(), list(roots)
        while stack:
            number = stack.pop()
            if number not in found:
                found.add(number)
                if not stop(number):
                    stack += self.body[number].operands
        return sorted(found)

    def is_accumulated(self, number: int) -> bool:
        return self.body[number].op in ("reduce", "product", "peak", "mass", "weighted", "scan")

    def depending_on(self, source: Callable[[int], bool]) -> frozenset[int]:
        """The instructions where `source` holds, and their users. It does not pass through a fold or product."""
        found: set[int] = set()
        for number, instruction in enumerate(self.body):
            if source(number) or not (self.is_accumulated(number) or found.isdisjoint(instruction.operands)):
                found.add(number)
        return frozenset(found)

    def moving_with(self, addresses: Container[int | None]) -> frozenset[int]:
        """The instructions whose value changes when these addresses do."""
        return self.depending_on(lambda number: self.body[number].address in addresses)

    @cached_property
    def swept_values(self) -> frozenset[int]:
        return self.moving_with({address for address, swept in enumerate(self.swept) if swept})

    @cached_property
    def swept_stores(self) -> list[Store]:
        return [store for store in self.stores if self.swept[store.address]]

    @cached_property
    def kept_stores(self) -> list[Store]:
        return [store for store in self.stores if not self.swept[store.address]]

    @property
    def product(self) -> int:
        """The one that a kernel of the contract form has."""
        ((number,),) = self.sweeps
        return number

    @cached_property
    def live(self) -> list[int]:
        return self.reached(operands_of(self.stores))

    @cached_property
    def loaded(self) -> list[int]:
        """The buffers that are read."""
        return sorted({self.body[number].detail[0] for number in self.live if self.body[number].op == "load"})

    @cached_property
    def stored(self) -> list[int]:
        return sorted({store.buffer for store in self.stores})

    @cached_property
    def addresses(self) -> list[int]:
        """Those that are in use."""
        return self.addresses_of(self.live, self.stores)

    def addresses_of(self, instructions: Iterable[int], stores: Iterable[Store] = ()) -> list[int]:
        read = {self.body[number].address for number in instructions}
        return sorted({address for address in read if address is not None} | {store.address for store in stores})

    @cached_property
    def epilogue(self) -> list[int]:
        """The instructions between the accumulations, which are listed too, and the stores."""
        return self.reached(operands_of(self.stores), self.is_accumulated)

    @cached_property
    def sweeps(self) -> list[list[int]]:
        """The folds and products, grouped so that each group needs only the results of earlier ones."""
        depth: dict[int, int] = {}
        sweeps: list[list[int]] = []
        for number in self.live:
            instruction = self.body[number]
            depth[number] = max((depth[operand] for operand in instruction.operands), default=0)
            if self.is_accumulated(number):
                sweeps += [[]] if depth[number] == len(sweeps) else []
                sweeps[depth[number]].append(number)
                depth[number] += 1
        return sweeps

    @cached_property
    def coefficients(self) -> list[int]:
        """The sizes that multiply an operand of a combine."""
        return [size for instruction in self.body if instruction.op == "combine" for size in instruction.detail]

    def without_terms(self, zero_sizes: frozenset[int]) -> Kernel:
        """The same kernel for launches in which these sizes are 0. Most reshapes then need no division."""

        def pruned(instruction: Instruction) -> Instruction:
            terms = [
                term for term in zip(instruction.operands, instruction.detail, strict=True) if term[1] not in zero_sizes
            ]
            return instruction._replace(operands=tuple(x for x, _ in terms), detail=tuple(size for _, size in terms))

        body = tuple(pruned(instruction) if instruction.op == "combine" else instruction for instruction in self.body)
        return dataclasses.replace(self, body=body)


def copy_kernel(source: DType, target: DType) -> Kernel:
    """From buffer and address 0 to buffer and address 1. The two types must have the same arithmetic one."""
    load = Instruction("load", source.arithmetic, (0, 1), (0, 0))
    body = (*PLAIN_ACCESS, load)
    return Kernel(Form.MAP, body, (Store(1, 1, 2, 0, 1),), (source, target), (False, False))


def operands_of(stores: Iterable[Store]) -> list[int]:
    return [operand for store in stores for operand in store.operands]


def _plain(records: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [tuple(record) for record in records]
