"""A probe is a launch at made-up sizes or dtypes. It is only scheduled, to learn which variant it selects."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.graph.dtypes import FLOAT32, DType
from exprc.ir.kernel.kernel import Form, NestRole
from exprc.ir.kernel.launch import Launch, Loop, Nest
from exprc.ir.kernel.scan import MAX_STATE
from exprc.support.sizes import ceil_div

_Lengths: TypeAlias = tuple[int, ...]  # This has a length for each loop of one nest, outermost first.


class Sizes(enum.Enum):
    """These are the sizes at which a launch is tried. More of them select more variants, which take longer to build."""

    NONE = enum.auto()  # It is not tried at all, and so gets only its general variants.
    SEEN = enum.auto()  # It is tried only at its own.
    USUAL = enum.auto()  # Its loops are also made long, aligned or odd, except those of length 1.
    USUAL_AND_ONES = enum.auto()  # Every loop is resized, also to 1, which about doubles the variants.


class _Step(NamedTuple):
    """A loop moves an address by `spans` times what the loops with smaller strides cover, forwards or backwards."""

    loop: int
    spans: int
    direction: int


class _Style(NamedTuple):
    """A style gives one length to the innermost loop of a nest, and another to each of its outer loops."""

    inner: int
    outer: int


_ALIGNED = _Style(1024, 8)  # These loops hold whole vectors.
_ODD = _Style(67, 3)
_LONG = _Style(1 << 17, 8)
_PROBED_WITH_LONG_SWEEPS = (Form.REDUCE, Form.ATTENTION)
_MOST_VARIED_NESTS = 2


def retyped(launch: Launch, dtype: DType) -> Launch:
    """Return the launch with a narrow float for its float32 arguments and results. The body and temporaries stay."""
    pairs = zip(launch.kernel.buffers, launch.buffers, strict=True)
    buffers = tuple([dtype if old is FLOAT32 and buffer.space != "temporary" else old for old, buffer in pairs])
    return launch._replace(kernel=dataclasses.replace(launch.kernel, buffers=buffers))


def probes(launch: Launch, sizes: Sizes) -> Iterator[Launch]:
    """Yield the launch itself, and then the launch at other sizes. `sizes` is `USUAL` or `USUAL_AND_ONES`."""
    yield launch
    yield from _varied(launch, _usual_choices)
    if sizes is Sizes.USUAL_AND_ONES:
        yield from _varied(launch, _choices_with_ones)


def _varied(launch: Launch, choices_for: Callable[[Nest, _Style, bool], list[_Lengths]]) -> Iterator[Launch]:
    """Yield probes whose nests are all aligned or all odd, except that up to two take another of their choices."""
    long_nests = launch.nests_with(NestRole.SWEPT) if launch.kernel.form in _PROBED_WITH_LONG_SWEEPS else ()
    loops = [loop for nest in launch.nests for loop in nest]
    memory_orders = [_memory_order(loops, address) for address in range(len(launch.offsets))]
    for style in (_ALIGNED, _ODD):
        choices = [
            list(dict.fromkeys(choices_for(nest, style, style is _ALIGNED and index in long_nests))) if nest else [()]
            for index, nest in enumerate(launch.nests)
        ]
        for lengths in itertools.product(*choices):
            varied_nests = sum(chosen != options[0] for chosen, options in zip(lengths, choices, strict=True))
            if varied_nests <= _MOST_VARIED_NESTS:
                yield _resized(launch, _with_possible_state(launch, lengths), memory_orders)


def _styled(nest: Nest, style: _Style) -> _Lengths:
    return (*[style.outer] * (len(nest) - 1), style.inner)


def _usual_choices(nest: Nest, style: _Style, with_long: bool) -> list[_Lengths]:
    """Return the style, the nest's own lengths, and perhaps a long sweep. A length of 1 stays in all of them."""
    own = tuple([loop.length for loop in nest])

    def keeping_ones(lengths: _Lengths) -> _Lengths:
        return tuple([1 if old == 1 else new for old, new in zip(own, lengths, strict=True)])

    choices = [keeping_ones(_styled(nest, style)), own]
    return [*choices, keeping_ones(_styled(nest, _LONG))] if with_long else choices


def _choices_with_ones(nest: Nest, style: _Style, with_long: bool) -> list[_Lengths]:
    """Return the style, the same with 1 for all loops, the outermost or the innermost, and perhaps a long sweep."""
    plain = _styled(nest, style)
    choices = [plain, (1,) * len(nest), (1, *plain[1:]), (*plain[:-1], 1)]
    return [*choices, _styled(nest, _LONG)] if with_long else choices


def _with_possible_state(launch: Launch, lengths: Sequence[_Lengths]) -> list[_Lengths]:
    """Shorten the state of a scan if it is longer than any that a real launch has."""
    result = list(lengths)
    for index in launch.nests_with(NestRole.STATE):
        result[index] = tuple([length if length <= MAX_STATE else MAX_STATE // 4 for length in lengths[index]])
    return result


def _memory_order(loops: Sequence[Loop], address: int) -> list[_Step]:
    """Return the loops that move an address, from the smallest stride to the largest."""
    steps, span = [], 1  # The loops with smaller strides cover this many elements.
    for number in sorted(range(len(loops)), key=lambda number: abs(loops[number].strides[address])):
        if stride := loops[number].strides[address]:
            steps.append(_Step(number, max(ceil_div(abs(stride), span), 1), 1 if stride > 0 else -1))
            span = abs(stride) * max(loops[number].length, 1)
    return steps


def _resized(launch: Launch, lengths: Sequence[_Lengths], memory_orders: Sequence[Sequence[_Step]]) -> Launch:
    """Return the launch with these lengths. Loops that walked memory without a gap still do, and others keep one."""
    new_lengths = [length for nest in lengths for length in nest]
    strides = [[0] * len(memory_orders) for _ in new_lengths]
    for address, steps in enumerate(memory_orders):
        span = 1
        for loop, spans, direction in steps:
            if new_lengths[loop] != 1:
                strides[loop][address] = direction * spans * span
            span *= spans * new_lengths[loop]
    loops = map(Loop, new_lengths, map(tuple, strides))
    return launch._replace(nests=tuple([tuple(itertools.islice(loops, len(nest))) for nest in launch.nests]))
