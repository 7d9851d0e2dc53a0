"""A probe is a launch at made-up sizes or dtypes. It is only scheduled, to learn which variant it selects."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.graph.dtypes import FLOAT32, DType
from exprc.ir.kernel.kernel import Form, NestRole
from exprc.ir.kernel.launch import Launch, Loop, Nest
from exprc.ir.kernel.scan import MAX_STATE
from exprc.support.sizes import ceil_div

_Lengths: TypeAlias = tuple[int, ...]  # This has a length for each loop of one nest, outermost first.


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


def probes(launch: Launch) -> Iterator[Launch]:
    """Yield the launch itself, and then the launch at other sizes.

    All of a probe's loops are aligned or all are odd, except that up to two nests take another of their choices.
    """
    yield launch
    long_nests = launch.nests_with(NestRole.SWEPT) if launch.kernel.form in _PROBED_WITH_LONG_SWEEPS else ()
    for style in (_ALIGNED, _ODD):
        choices = [
            _choices(nest, style, with_long=style is _ALIGNED and index in long_nests)
            for index, nest in enumerate(launch.nests)
        ]
        for lengths in itertools.product(*choices):
            varied_nests = sum(chosen != options[0] for chosen, options in zip(lengths, choices, strict=True))
            if varied_nests <= _MOST_VARIED_NESTS:
                yield _resized(launch, _with_possible_state(launch, lengths))


def _choices(nest: Nest, style: _Style, with_long: bool) -> list[_Lengths]:
    """Return the lengths to try for a nest, starting with the plain style.

    The others give a length of 1 to all its loops, to the outermost or to the innermost, or make the innermost long.
    """
    if not nest:
        return [()]

    def styled(inner: int, outer: int) -> _Lengths:
        return (*[outer] * (len(nest) - 1), inner)

    plain = styled(*style)
    choices = [plain, styled(1, 1), (1, *plain[1:]), styled(1, style.outer)]
    if with_long:
        choices.append(styled(*_LONG))
    return list(dict.fromkeys(choices))


def _with_possible_state(launch: Launch, lengths: Sequence[_Lengths]) -> list[_Lengths]:
    """Shorten the state of a scan if it is longer than any that a real launch has."""
    result = list(lengths)
    for index in launch.nests_with(NestRole.STATE):
        result[index] = tuple([length if length <= MAX_STATE else MAX_STATE // 4 for length in lengths[index]])
    return result


def _resized(launch: Launch, lengths: Sequence[_Lengths]) -> Launch:
    """Return the launch with these lengths for its loops, and with strides that suit them."""
    loops = [loop for nest in launch.nests for loop in nest]
    new_lengths = [length for nest in lengths for length in nest]
    by_address = [_new_strides(loops, new_lengths, address) for address in range(len(launch.offsets))]
    new_loops = (Loop(length, tuple([strides[n] for strides in by_address])) for n, length in enumerate(new_lengths))
    return launch._replace(nests=tuple([tuple(itertools.islice(new_loops, len(nest))) for nest in launch.nests]))


def _new_strides(loops: Sequence[Loop], lengths: Sequence[int], address: int) -> list[int]:
    """Return an address's stride in each loop. Loops that walked memory without a gap still do, and others keep one."""
    strides = [0] * len(loops)
    old_span = new_span = 1  # The loops with smaller strides cover this many elements.
    for number in sorted(range(len(loops)), key=lambda number: abs(loops[number].strides[address])):
        old_stride = loops[number].strides[address]
        if not old_stride:
            continue
        stride = new_span * max(ceil_div(abs(old_stride), old_span), 1)
        if lengths[number] != 1:
            strides[number] = stride if old_stride > 0 else -stride
        old_span, new_span = abs(old_stride) * max(loops[number].length, 1), stride * lengths[number]
    return strides
