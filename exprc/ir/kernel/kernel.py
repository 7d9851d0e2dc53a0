"""A kernel says what to compute at each point of some loops. It knows no sizes, no strides, and not even the rank.

Those numbers come with a *launch*, so one compiled kernel serves arrays of any shape. These are the terms of the model:

- The *body* is a list of scalar instructions in SSA form. An instruction is known by its *number*, which is its index
  in the body. It is *live* if a store needs it, directly or through other instructions.
- A *buffer* is one of the arrays that the kernel reads or writes.
- An *address* is an integer that is affine in the loop variables: an offset, plus a stride times each variable. The
  body never sees a loop variable, only numbered addresses, so a schedule may merge and reorder loops freely.
- A *nest* is a group of loops that play the same role. The kernel's *form* says which nests its launches have.
- An *accumulation* is an instruction that combines values from many points, such as a sum. The loops that it runs over
  are *swept*, one pass over them is a *sweep*, and the loops that remain in its result are *kept*.
- The *epilogue* is the elementwise work between the accumulations and the stores.

For example, `out[i] = sqrt(sum(x[i, j] for j))` has the reduce form, with `i` kept and `j` swept. Address 0 is
`i * width + j`, and address 1 is `i`. The body loads `x` at address 0, reduces that with "add", and takes the root,
which is the epilogue. One store writes the root to `out` at address 1.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from exprc.ir.graph.dtypes import BOOL, INT64, DType
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.support.caches import cached_property


class Form(enum.Enum):
    """A form is the loop structure of a kernel. `NESTS` lists the nests of each form."""

    MAP = "map"  # Every point is computed by itself.
    REDUCE = "reduce"  # Each row is swept one or more times, as in a sum or a softmax.
    MATMUL = "matmul"  # One matrix product is fused with the expressions of its operands and with an epilogue.
    ATTENTION = "attention"  # Scores made of up to two products go through a running softmax, and then weight values.
    SCAN = "scan"  # Each line carries a running sum from step to step.
    RECURRENCE = "recurrence"  # Each line carries any values from step to step, by an elementwise formula.
    SCATTER = "scatter"  # Stores go through an array of indices, which may repeat, so their order matters.

    @property
    def is_reduction(self) -> bool:
        """Whether the last nest is swept and all others are independent, as in the reduce and matmul forms."""
        return self in (Form.REDUCE, Form.MATMUL)


class NestRole(enum.Enum):
    """A role says how the points of a nest depend on each other, and so what a schedule may do with them."""

    INDEPENDENT = enum.auto()  # The points may run in any order, or in parallel.
    SWEPT = enum.auto()  # The points are accumulated, in any order.
    ORDERED = enum.auto()  # The points must run one after another.
    NESTED_SUM = enum.auto()  # Each loop is the depth of one product, which is summed anew at every swept point.
    STATE = enum.auto()  # The points number the sums that are carried from one ordered point to the next.


# This table names the nests of each form, in the order in which a launch holds them.
NESTS: dict[Form, dict[str, NestRole]] = {
    Form.MAP: {"points": NestRole.INDEPENDENT},
    Form.REDUCE: {"kept": NestRole.INDEPENDENT, "swept": NestRole.SWEPT},
    Form.MATMUL: {
        "batch": NestRole.INDEPENDENT,
        "rows": NestRole.INDEPENDENT,
        "columns": NestRole.INDEPENDENT,
        "depth": NestRole.SWEPT,
    },
    Form.ATTENTION: {
        "batch": NestRole.INDEPENDENT,
        "rows": NestRole.INDEPENDENT,
        "columns": NestRole.INDEPENDENT,
        "depths": NestRole.NESTED_SUM,
        "keys": NestRole.SWEPT,
    },
    # A scan's last two nests have at most one loop each. `Kernel.swept` counts an address as swept if either moves it.
    Form.SCAN: {"lines": NestRole.INDEPENDENT, "steps": NestRole.ORDERED, "inner": NestRole.STATE},
    # A recurrence has one loop of steps, and an inner loop if it has sums. Only the steps make an address swept.
    Form.RECURRENCE: {"lines": NestRole.INDEPENDENT, "steps": NestRole.ORDERED, "inner": NestRole.STATE},
    Form.SCATTER: {"turns": NestRole.ORDERED, "points": NestRole.INDEPENDENT},
}


class Fault(enum.IntEnum):
    """A fault is an error that only the running kernel can find."""

    INDEX_OUT_OF_RANGE = 1
    NEGATIVE_POWER = 2


class Instruction(NamedTuple):
    """An instruction computes one scalar value. Its operands are the numbers of earlier instructions.

    `op` is an elementwise op of the op table, or one of these:

    | op       | operands            | detail             | value                                                     |
    |----------|---------------------|--------------------|-----------------------------------------------------------|
    | literal  |                     | the number's repr  | that number                                               |
    | scalar   |                     | an index           | that run-time scalar of the launch, in 64 bits            |
    | size     |                     | an index           | that integer among the launch's `sizes`                   |
    | position |                     | an address         | the value of that address                                 |
    | combine  | integers            | a size for each    | the sum of each operand times its size                    |
    | all      | conditions          |                    | whether all of them hold                                  |
    | load     | a combine, an all   | buffer, address    | the element at address + combine, read only if all holds  |
    | convert  | any value           |                    | as by `astype`; floats saturate, and NaN becomes 0        |
    | narrow   | a float             | a storage dtype    | the operand, rounded to that type                         |
    | require  | a condition, an all | a `Fault`          | the condition; it is a fault if it fails where all holds  |
    | after    | any two values      |                    | the first, but the second is evaluated too                |
    | pair     | two floats          |                    | a complex number. It is never live: only its parts are    |

    An add whose detail is `FUSED` has a multiply as its first operand, and the two may be rounded once, as an FMA.

    The accumulations are:

    | op       | operands            | detail             | value                                                     |
    |----------|---------------------|--------------------|-----------------------------------------------------------|
    | reduce   | any value           | an op's name       | the operand, combined with that op over the swept loops   |
    | product  | left, right         | see below          | the sum of left times right over the swept loop           |
    | peak     | a score             |                    | the maximum of the score over the keys, if none is NaN    |
    | mass     | a score, a mask     |                    | the sum of exp(score - peak), or 0 if all scores are -inf |
    | weighted | a score, a value, … |                    | that sum, with each term times the other operands         |
    | scan     | one for each role   | reverse, the roles | the running sum that the graph operation `Scan` defines   |
    | carry    | its first value     | a serial number    | what `Kernel.carries` has handed on from the step before  |

    In the recurrence form, a reduce is a sum over the inner loop at one step. A store whose address is not swept sees
    the carries after the last step.

    Peak, mass and weighted are the three totals of an online softmax, in the attention form: `softmax(score) @ value`
    is weighted / mass. A key whose score is -inf adds nothing, whatever its value is. The mask of a mass is optional.
    It holds only where the score is -inf and needs no product, so a schedule can use it to skip keys. A weighted may
    have a third operand, a factor that varies with the same loops as the score. In that form, a product is summed over
    a depth and not over the keys, and its detail is the index of that loop in the nest of depths.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def address(self) -> int | None:
        """The address that the instruction reads, if it is a load or a position."""
        if self.op == "load":
            address: int = self.detail[1]
            return address
        return self.detail if self.op == "position" else None

    @property
    def cost(self) -> int:
        """A rough cost of one evaluation, in the units of the op table."""
        if self.op in OPS:
            return OPS[self.op].cost
        return 1 if self.op in ("load", "convert", "narrow", "position") else 0


ACCUMULATIONS = ("reduce", "product", "peak", "mass", "weighted", "scan", "carry")
FUSED = "fused"

# An access that is neither indexed nor masked has these operands: a displacement of 0, and a guard that always holds.
PLAIN_ACCESS = Instruction("combine", INT64, (), ()), Instruction("all", BOOL)


class Store(NamedTuple):
    """A store writes `value` to a buffer, at `address` plus `displacement`, wherever `guard` holds.

    The last three fields are numbers of instructions. The displacement is a combine, and the guard is an all.
    """

    buffer: int
    address: int
    value: int
    displacement: int
    guard: int

    @property
    def operands(self) -> tuple[int, int, int]:
        return self.value, self.displacement, self.guard

    def renumbered(self, new_number: Callable[[int], int]) -> Store:
        """Return the same store for a body in which its operands have other numbers."""
        return Store(self.buffer, self.address, *map(new_number, self.operands))


@dataclass(frozen=True)
class Kernel:
    """A kernel is a form, a body and some stores. At each point, every load happens before every store."""

    form: Form
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    buffers: tuple[DType, ...]  # Each buffer's elements are stored in this type.
    swept: tuple[bool, ...]  # There is one entry for each address, which says whether it moves with the swept loops.
    native: bool = False  # If this is set, float32 arithmetic may be done in float16.
    # The buffer of a complex array holds its parts. Each of these addresses is that of a real part, and the address
    # with the next number is that of the imaginary part beside it. Their two loads, or their two stores, are
    # neighbours in the kernel. Knowing this only allows faster accesses, so a rewrite may leave it out.
    pairs: tuple[int, ...] = ()
    # Each pair is a carry instruction of a recurrence, and the instruction whose value it has at the next step.
    carries: tuple[tuple[int, int], ...] = ()

    def __hash__(self) -> int:
        return hash((self.body, self.stores))

    @cached_property
    def key(self) -> str:
        """A digest of the kernel that is the same in every process. Stored code and traces name the kernel by it."""
        body = [tuple(instruction) for instruction in self.body]
        stores = [tuple(store) for store in self.stores]
        described = (self.form.value, body, stores, self.buffers, self.swept, self.native, *self.pairs, *self.carries)
        return hashlib.blake2b(repr(described).encode(), digest_size=8).hexdigest()

    def reached(self, roots: Iterable[int], stop: Callable[[int], bool] = lambda number: False) -> list[int]:
        """Return `roots` and the instructions that they need, in the order of the body.

        An instruction for which `stop` holds is listed, but its operands are not followed.
        """
        found, stack = set(), list(roots)
        while stack:
            number = stack.pop()
            if number not in found:
                found.add(number)
                if not stop(number):
                    stack += self.body[number].operands
        return sorted(found)

    @property
    def computes_complex_numbers(self) -> bool:
        return any(instruction.op == "pair" for instruction in self.body)

    def is_part(self, address: int) -> bool:
        """Return whether the address is that of the real or the imaginary part of a complex number."""
        return address in self.pairs or address - 1 in self.pairs

    def is_accumulated(self, number: int) -> bool:
        """Return whether the instruction is an accumulation."""
        return self.body[number].op in ACCUMULATIONS

    def depending_on(self, source: Callable[[int], bool]) -> frozenset[int]:
        """Return the instructions for which `source` holds, and all that use them other than through accumulations."""
        found: set[int] = set()
        for number, instruction in enumerate(self.body):
            inherits = not found.isdisjoint(instruction.operands) and not self.is_accumulated(number)
            if source(number) or inherits:
                found.add(number)
        return frozenset(found)

    @cached_property
    def swept_values(self) -> frozenset[int]:
        """The instructions whose value changes during a sweep. All others can be hoisted out of it."""
        swept_addresses = {address for address, is_swept in enumerate(self.swept) if is_swept}
        return self.depending_on(lambda number: self.body[number].address in swept_addresses)

    @cached_property
    def swept_stores(self) -> list[Store]:
        """The stores that happen at every point of the swept loops, such as that of a softmax."""
        return [store for store in self.stores if self.swept[store.address]]

    @cached_property
    def kept_stores(self) -> list[Store]:
        """The stores that happen once for each point of the kept loops, such as that of a sum."""
        return [store for store in self.stores if not self.swept[store.address]]

    @property
    def product(self) -> int:
        """The number of the one product instruction in a kernel of the matmul form."""
        ((number,),) = self.sweeps
        return number

    @property
    def roots(self) -> list[int]:
        """The instructions that the stores and the carries use directly."""
        return [*operands_of(self.stores), *(number for pair in self.carries for number in pair)]

    @cached_property
    def live(self) -> list[int]:
        """The instructions that the roots need. A rewrite may leave others in the body, and those get no code."""
        return self.reached(self.roots)

    @cached_property
    def loaded(self) -> list[int]:
        """The buffers that the kernel reads."""
        return sorted({self.body[number].detail[0] for number in self.live if self.body[number].op == "load"})

    @cached_property
    def stored(self) -> list[int]:
        """The buffers that the kernel writes."""
        return sorted({store.buffer for store in self.stores})

    @cached_property
    def addresses(self) -> list[int]:
        """The addresses that a live instruction or a store uses."""
        return self.addresses_of(self.live, self.stores)

    @cached_property
    def product_addresses(self) -> tuple[list[int], ...]:
        """The addresses of each operand of a matmul kernel, and then those of its epilogue."""
        operands = [self.addresses_of(self.reached([operand])) for operand in self.body[self.product].operands]
        return *operands, self.addresses_of(self.epilogue, self.stores)

    def addresses_of(self, instructions: Iterable[int], stores: Iterable[Store] = ()) -> list[int]:
        """Return the addresses that these instructions and stores use themselves, not counting their operands."""
        read = {self.body[number].address for number in instructions}
        return sorted({address for address in read if address is not None} | {store.address for store in stores})

    @cached_property
    def epilogue(self) -> list[int]:
        """The instructions between the accumulations and the stores, together with those accumulations."""
        return self.reached(operands_of(self.stores), self.is_accumulated)

    @cached_property
    def sweeps(self) -> list[list[int]]:
        """The live accumulations, in groups that can each share one sweep.

        A group needs only the results of earlier groups. A softmax has two: the maximum, and then the sum.
        """
        sweeps_needed: dict[int, int] = {}  # This many sweeps must finish before an instruction has its value.
        sweeps: list[list[int]] = []
        for number in self.live:
            earlier = max((sweeps_needed[operand] for operand in self.body[number].operands), default=0)
            sweeps_needed[number] = earlier
            if self.is_accumulated(number):
                if earlier == len(sweeps):
                    sweeps.append([])
                sweeps[earlier].append(number)
                sweeps_needed[number] += 1
        return sweeps

    @cached_property
    def coefficients(self) -> list[int]:
        """The indices of the launch's sizes that multiply an operand of a combine."""
        return [size for instruction in self.body if instruction.op == "combine" for size in instruction.detail]

    def without_terms(self, zero_sizes: frozenset[int]) -> Kernel:
        """Return the kernel for launches in which these sizes are 0, whose combines lack the terms that vanish.

        The operands of those terms are often no longer live, which is how most reshapes come to need no division.
        """
        body = list(self.body)
        for number, (op, dtype, operands, sizes) in enumerate(self.body):
            if op == "combine":
                terms = {term: size for term, size in enumerate(sizes) if size not in zero_sizes}
                body[number] = Instruction(op, dtype, tuple([operands[term] for term in terms]), tuple(terms.values()))
        return dataclasses.replace(self, body=tuple(body))


def copy_kernel(source: DType, target: DType) -> Kernel:
    """Return the kernel that copies buffer 0, at address 0, to buffer 1, at address 1.

    Both storage types must have the same arithmetic type, as float16 and float32 do.
    """
    load = Instruction("load", source.arithmetic, operands=(0, 1), detail=(0, 0))
    store = Store(buffer=1, address=1, value=2, displacement=0, guard=1)
    return Kernel(Form.MAP, (*PLAIN_ACCESS, load), (store,), (source, target), swept=(False, False))


def operands_of(stores: Iterable[Store]) -> list[int]:
    """Return the numbers of the instructions that these stores use directly."""
    return [operand for store in stores for operand in store.operands]


def literal_value(detail: str) -> float:
    """Return the bool, int or float that the detail of a literal instruction spells."""
    if detail in ("True", "False"):
        return detail == "True"
    return int(detail) if detail.lstrip("-").isdecimal() else float(detail)
