"""This module cuts the terms of a windowed reduction into the values of the image, of the weights and of the windows.

A gradient's term is often `where(condition, a * b, 0)`, with conditions for the edges and for dropped elements, or `a *
where(condition, b, 0)`. Each such condition is moved into a factor, which is zeroed as it is staged, so that the inner
loop only multiplies and adds. That gives the same sum unless a zeroed factor meets one that is not finite, or the 0 is
some other number at run time. The writers test for both, and then compute the sum again as the kernel states it.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from exprc.codegen_cpu.llvm.values import Value, any_lane
from exprc.codegen_cpu.scope import Scope
from exprc.codegen_cpu.windows.slides import Role
from exprc.ir.kernel.kernel import Kernel

_EVERY_ROLE = Role.IMAGE | Role.WEIGHT | Role.CENTRE


class Condition(NamedTuple):
    """A term counts only where the instruction with this number has this value."""

    number: int
    value: bool


class Terms(NamedTuple):
    """These are the instructions that a kernel's terms are made of."""

    operands: dict[int, tuple[int, ...]]  # Each accumulation has its term, or the two factors of that.
    parts: dict[Role, list[int]]  # These are the largest values of each role that the operands need.
    mixed_cost: int  # It costs so many additions to make the terms of those.
    zeroed: dict[int, list[Condition]]  # Such a part is 0 unless all its conditions hold.
    # Such a part is multiplied by 0 unless all its conditions hold, where the kernel has a 0 for the other factor.
    muted: dict[int, list[Condition]]
    conditions: list[Condition]  # These remain to be tested for each term.
    fillers: list[int]  # These are the terms where a condition fails. All of the above assumes that they are 0.

    def tests(self, part: int) -> list[int]:
        """Return the instructions that decide whether a part is zeroed or muted."""
        return [condition.number for condition in (*self.zeroed.get(part, ()), *self.muted.get(part, ()))]

    def needs(self, role: Role) -> list[int]:
        """Return the parts of a role, and their tests."""
        return [number for part in self.parts[role] for number in (part, *self.tests(part))]

    def part(self, scope: Scope, number: int) -> Value:
        """Emit a part, muted and zeroed as its conditions say."""
        value = scope.get(number)
        if number in self.muted:
            value = where_all(scope, self.muted[number], value, value * 0)
        return where_all(scope, self.zeroed.get(number, ()), value, value.like(0))

    def is_doubtful(self, scope: Scope, total: Value) -> Value:
        """Return whether a sum of zeroed terms may differ from the kernel's own, in any active lane."""
        doubtful = any_lane(total.is_nan() if scope.mask is None else total.is_nan() & scope.mask)
        for filler in self.fillers:
            doubtful |= scope.get(filler).differs(0)
        return doubtful


def where_all(scope: Scope, conditions: Sequence[Condition], value: Value, otherwise: Value) -> Value:
    """Return `value` where all the conditions hold."""
    if not conditions:
        return value
    tests = [scope.get(number) if wanted else ~scope.get(number) for number, wanted in conditions]
    return functools.reduce(Value.__and__, tests).select(value, otherwise)


@functools.lru_cache(maxsize=1 << 8)
def terms_of(kernel: Kernel, address_roles: tuple[Role, ...]) -> Terms | None:
    """Return the kernel's terms, or None if they read memory or check an index in a way that fits no role."""
    roles: list[Role] = []
    for number, instruction in enumerate(kernel.body):
        own = _EVERY_ROLE if instruction.address is None else address_roles[instruction.address]
        inherited = functools.reduce(Role.__and__, [roles[operand] for operand in instruction.operands], own)
        roles.append(Role.CENTRE if kernel.is_accumulated(number) else inherited)
    accumulations = [number for sweep in kernel.sweeps for number in sweep]
    operands, conditions, fillers = {}, list[Condition](), list[int]()
    muted: dict[int, list[Condition]] = {}
    for number in accumulations:
        _, dtype, (term,), op = kernel.body[number]
        moves_conditions = len(accumulations) == 1 and op == "add" and dtype.kind == "f"
        if moves_conditions:
            term, conditions, fillers = _without_conditions(kernel, term, roles)
        is_product = op == "add" and kernel.body[term].op == "multiply"
        operands[number] = kernel.body[term].operands if is_product else (term,)
        for masked, other in itertools.permutations(operands[number]) if is_product and moves_conditions else ():
            factor, masks, numbers = _without_conditions(kernel, masked, roles)
            if masks and roles[other] and all(_best(roles[other]) in roles[mask.number] for mask in masks):
                operands[number], muted[other] = (factor, other), masks
                fillers += numbers
                break
    factors = [factor for each in operands.values() for factor in each]
    zeroed: dict[int, list[Condition]] = {}
    remaining: list[Condition] = []
    for condition in conditions:
        takers = [factor for factor in factors if roles[factor] and _best(roles[factor]) in roles[condition.number]]
        (zeroed.setdefault(takers[0], []) if takers else remaining).append(condition)
    reached = kernel.reached([*factors, *[each.number for each in remaining]], lambda number: bool(roles[number]))
    mixed = [kernel.body[number] for number in reached if not roles[number]]
    if any(instruction.address is not None or instruction.op == "require" for instruction in mixed):
        return None
    parts = {role: [number for number in reached if roles[number] and _best(roles[number]) is role] for role in Role}
    cost = len(accumulations) + len(remaining) + sum(instruction.cost for instruction in mixed)
    return Terms(operands, parts, cost, zeroed, muted, remaining, fillers)


def _best(roles: Role) -> Role:
    """Return the role in which a value that has several is evaluated least often."""
    return next(role for role in (Role.CENTRE, Role.WEIGHT, Role.IMAGE) if role in roles)


def _without_conditions(kernel: Kernel, term: int, roles: Sequence[Role]) -> tuple[int, list[Condition], list[int]]:
    """Look through the choices between a term and a number. Return the term, where it is chosen, and the numbers."""
    varying = kernel.depending_on(lambda n: kernel.is_accumulated(n) or kernel.body[n].address is not None)
    conditions, fillers = [], []
    while not roles[term] and kernel.body[term].op == "where":
        condition, if_true, if_false = kernel.body[term].operands
        if if_true in varying and if_false in varying:
            break
        term, filler = (if_true, if_false) if if_true in varying else (if_false, if_true)
        conditions.append(Condition(condition, term == if_true))
        fillers.append(filler)
    return term, conditions, fillers
