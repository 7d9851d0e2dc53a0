"""Works out the strides that NumPy gives a reshape or a broadcast, with arithmetic that also takes sizes."""

from exprc.ir.graph.tensor_types import Shape, dense_strides


def broadcast(source: Shape, strides: tuple[int, ...], shape: Shape, itemsize: int) -> tuple[int, ...]:
    kept = [0 if length == 1 else stride for length, stride in zip(source, strides, strict=True)]
    return (0,) * (len(shape) - len(source)) + tuple(kept)


def reshaped(source: Shape, strides: tuple[int, ...], shape: Shape, itemsize: int) -> tuple[int, ...] | None:
    """Return the strides of a reshape in C order, or None if it has to copy. Those of axes of length 1 are arbitrary.

    The source's axes are joined into runs that have one stride each. No new axis may span two runs.
    """
    if 0 in source:
        return tuple([itemsize * stride for stride in dense_strides(shape)])
    runs: list[tuple[int, int]] = []  # Each is a length and a stride, and the fastest comes last.
    for length, stride in zip(source, strides, strict=True):
        if length != 1:
            joins = runs and runs[-1][1] == length * stride
            runs.append((runs.pop()[0] * length if joins else length, stride))
    result, taken = [], 1  # The new axes so far span `taken` elements of the fastest run that is left.
    for length in reversed(shape):
        if length != 1 and taken == runs[-1][0]:
            runs.pop()
            taken = 1
        result.append(taken * runs[-1][1] if runs else itemsize)
        taken *= length
        if len(runs) > 1 and taken > runs[-1][0]:
            return None
    return tuple(reversed(result))
