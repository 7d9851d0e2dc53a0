"""A launch at other sizes and dtypes, to learn which variants those would select. A probe is never run."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from exprc.ir.graph.dtypes import FLOAT32, DType
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.launch import Launch, Loop, Nest
from exprc.ir.kernel.scan import MAX_STATE
from exprc.support.sizes import ceil_div

# For a nest's innermost loop and for its others: whole vectors, and not.
_ALIGNED, _ODD = (1024, 8), (67, 3)
_LONG = (1 << 17, 8)


def retyped(launch: Launch, dtype: DType) -> Launch:
    """With `dtype` for the float32 arguments and results. Narrow floats leave the body and temporaries as they are."""
    pairs = zip(launch.kernel.buffers, launch.buffers, strict=True)
    buffers = tuple([dtype if old is FLOAT32 and buffer.space != "temporary" else old for old, buffer in pairs])
    return launch._replace(kernel=dataclasses.replace(launch.kernel, buffers=buffers))


def probes(launch: Launch) -> Iterator[Launch]:
    """All loops are aligned or all are odd, and then each nest in turn is flat, or loses its first or last loop."""
    yield launch
    is_swept = [
        launch.kernel.form in (Form.REDUCE, Form.ATTENTION) and nest is launch.nests[-1] for nest in launch.nests
    ]
    for style in (_ALIGNED, _ODD):
        options = [
            _lengths(nest, style, long and style is _ALIGNED) for nest, long in zip(launch.nests, is_swept, strict=True)
        ]
        for lengths in itertools.product(*options):
            if sum(chosen != each[0] for chosen, each in zip(lengths, options, strict=True)) <= 2:
                yield _resized(launch, _within_state(launch, lengths))


def _within_state(launch: Launch, lengths: tuple[tuple[int, ...], ...]) -> Sequence[tuple[int, ...]]:
    if launch.kernel.form is not Form.SCAN:
        return lengths
    return [*lengths[:-1], tuple([length if length <= MAX_STATE else MAX_STATE // 4 for length in lengths[-1]])]


def _lengths(nest: Nest, style: tuple[int, int], long: bool) -> list[tuple[int, ...]]:
    def styled(inner: int, outer: int) -> tuple[int, ...]:
        return (*[outer] * (len(nest) - 1), inner)[: len(nest)]

    whole = styled(*style)
    options = [whole, styled(1, 1), (1, *whole[1:])[: len(nest)], styled(1, style[1]), *[styled(*_LONG)] * long]
    return list(dict.fromkeys(options))


def _resized(launch: Launch, lengths: Sequence[tuple[int, ...]]) -> Launch:
    loops, new = [loop for nest in launch.nests for loop in nest], [length for nest in lengths for length in nest]
    by_address = [_restrided(loops, new, address) for address in range(len(launch.offsets))]
    resized = iter([Loop(length, tuple([each[n] for each in by_address])) for n, length in enumerate(new)])
    return launch._replace(nests=tuple([tuple(itertools.islice(resized, len(nest))) for nest in launch.nests]))


def _restrided(loops: Sequence[Loop], lengths: Sequence[int], address: int) -> list[int]:
    """Loops that walked memory without a gap still do, and the others keep a gap."""
    strides, old_span, new_span = [0] * len(loops), 1, 1
    for number in sorted(range(len(loops)), key=lambda n: abs(loops[n].strides[address])):
        if old := loops[number].strides[address]:
            stride = new_span * max(ceil_div(abs(old), old_span), 1)
            strides[number] = 0 if lengths[number] == 1 else stride if old > 0 else -stride
            old_span, new_span = abs(old) * max(loops[number].length, 1), stride * lengths[number]
    return strides
