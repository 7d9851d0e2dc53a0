"""This module cuts a launch's loops where its reshapes divide them, so that the divisions vanish.

A loop over 96 weights that reads a scale for each 32 computes `k // 32` at every point. As three runs of 32 it needs
no quotient: the scale's address moves with the outer loop, and stands still along the inner one. The windows of a
convolution, whose channels, rows and columns a reshape has merged into one depth, come apart in the same way.
"""

from collections.abc import Collection
from typing import NamedTuple

from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import specialised


class _Affine(NamedTuple):
    """An integer that is `offset` plus a stride times the variable of each loop, counting through all the nests."""

    offset: int
    strides: tuple[int, ...]

    def plus(self, other: "_Affine", factor: int = 1) -> "_Affine":
        strides = [own + factor * added for own, added in zip(self.strides, other.strides, strict=True)]
        return _Affine(self.offset + factor * other.offset, tuple(strides))


class _Cut(NamedTuple):
    """The loop with this number is to become an outer loop around an inner one of this length."""

    loop: int
    inner_length: int


def split_at_reshapes(launch: Launch, whole: Collection[Loop] = ()) -> Launch:
    """Return a specialised launch that does the same work, without the quotients that cutting a loop makes affine.

    The launch must be specialised. The pieces of a loop take its place in its nest, so the points keep their order.
    The loops in `whole` are not cut.
    """
    kernel = launch.kernel
    if all(kernel.body[number].op != "quotient" for number in kernel.live) or not points(*launch.nests):
        return launch
    while isinstance(found := _affine_values(launch, whole), _Cut):
        launch = _with_cut(launch, found)
    return specialised(_with_terms_in_addresses(launch, found))


def _address_value(launch: Launch, address: int) -> _Affine:
    return _Affine(launch.offsets[address], tuple([loop.strides[address] for nest in launch.nests for loop in nest]))


def _affine_values(launch: Launch, whole: Collection[Loop]) -> dict[int, _Affine] | _Cut:
    """Return the instructions of index arithmetic that are affine, or a cut that is needed to make one more so."""
    kernel, lengths = launch.kernel, [loop.length for nest in launch.nests for loop in nest]
    may_cut = [loop not in whole for nest in launch.nests for loop in nest]
    values: dict[int, _Affine] = {}
    for number in kernel.live:
        op, _, operands, detail = kernel.body[number]
        if op == "position":
            values[number] = _address_value(launch, detail)
        elif op == "combine" and all(operand in values for operand in operands):
            values[number] = _Affine(0, (0,) * len(lengths))
            for operand, size in zip(operands, detail, strict=True):
                values[number] = values[number].plus(values[operand], launch.sizes[size])
        elif op == "add" and all(operand in values for operand in operands):
            values[number] = values[operands[0]].plus(values[operands[1]])
        elif op == "quotient" and operands[0] in values and kernel.body[operands[1]].op == "size":
            quotient = _divided(values[operands[0]], launch.sizes[kernel.body[operands[1]].detail], lengths)
            if isinstance(quotient, _Cut) and may_cut[quotient.loop]:
                return quotient
            if isinstance(quotient, _Affine):
                values[number] = quotient
    return values


def _divided(dividend: _Affine, divisor: int, lengths: list[int]) -> _Affine | _Cut | None:
    """Return the quotient if it is affine, or a cut that leads to that, or None if no cuts do.

    It is affine if the loops whose strides the divisor does not divide together stay within one of its multiples.
    """
    least = greatest = dividend.offset % divisor  # These bound what those loops leave for the remainder.
    strides, cut = [], None
    for loop, (stride, length) in enumerate(zip(dividend.strides, lengths, strict=True)):
        is_exact = stride % divisor == 0
        strides.append(stride // divisor if is_exact else 0)
        if is_exact:
            continue
        inner_length = divisor // abs(stride)
        if divisor % stride == 0 and length > inner_length and length % inner_length == 0:
            cut, length = _Cut(loop, inner_length), inner_length
        least, greatest = least + min(stride, 0) * (length - 1), greatest + max(stride, 0) * (length - 1)
    if least < 0 or greatest >= divisor:
        return None
    return cut or _Affine(dividend.offset // divisor, tuple(strides))


def _with_cut(launch: Launch, cut: _Cut) -> Launch:
    nests, place = [], cut.loop
    for nest in launch.nests:
        if 0 <= place < len(nest):
            length, strides = nest[place]
            outer = Loop(length // cut.inner_length, tuple([stride * cut.inner_length for stride in strides]))
            nests.append((*nest[:place], outer, Loop(cut.inner_length, strides), *nest[place + 1 :]))
        else:
            nests.append(nest)
        place -= len(nest)
    return launch._replace(nests=tuple(nests))


def _displacements(kernel: Kernel) -> dict[int, int]:
    """Return, for each address, the combine that is added to it wherever it is used."""
    found = {store.address: store.displacement for store in kernel.stores}
    for number in kernel.live:
        op, _, operands, detail = kernel.body[number]
        if op == "load":
            found[detail[1]] = operands[0]
        elif op == "add" and [kernel.body[operand].op for operand in operands] == ["position", "combine"]:
            found[kernel.body[operands[0]].detail] = operands[1]
    return found


def _with_terms_in_addresses(launch: Launch, values: dict[int, _Affine]) -> Launch:
    """Move each affine term of a combine into the address that the combine is added to, and make its size 0."""
    addresses, sizes = [_address_value(launch, address) for address in range(len(launch.offsets))], list(launch.sizes)
    for address, number in _displacements(launch.kernel).items():
        combine = launch.kernel.body[number]
        for operand, size in zip(combine.operands, combine.detail, strict=True):
            if operand in values:
                addresses[address], sizes[size] = addresses[address].plus(values[operand], launch.sizes[size]), 0
    strides = zip(*[address.strides for address in addresses], strict=True)
    nests = tuple([tuple([Loop(loop.length, next(strides)) for loop in nest]) for nest in launch.nests])
    return launch._replace(nests=nests, offsets=tuple([address.offset for address in addresses]), sizes=tuple(sizes))
