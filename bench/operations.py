"""What each formula takes, and the least work that it needs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

Shape = tuple[int, ...]
MEBI = 1 << 20
ITEM_BYTES = 4


@dataclass(frozen=True)
class Input:
    """Uniform float32 values. Each letter of `axes` is the initial of a size, or a digit."""

    axes: str
    low: float = -1.0
    high: float = 1.0


@dataclass(frozen=True)
class Operation:
    name: str  # of its method in `Formulas`
    sizes: Mapping[str, int]  # the defaults
    inputs: tuple[Input, ...]
    result: str | None = None  # the axes of the returned array
    updates: tuple[int, ...] = ()  # the inputs that are read and written
    overwrites: tuple[int, ...] = ()  # the inputs that are only written
    contracts: bool = False  # one multiply-add for each combination of the sizes
    multiply_adds: Callable[[Mapping[str, int]], float] | None = None  # if not that
    tolerance: float = 3e-5  # tight enough to tell tanh-GELU from erf-GELU
    objection: Callable[[Mapping[str, int]], str | None] = lambda sizes: None

    @property
    def written(self) -> tuple[int, ...]:
        return self.updates + self.overwrites


def _rope_objection(sizes: Mapping[str, int]) -> str | None:
    return "rope rotates pairs, so --cols must be even" if sizes["cols"] % 2 else None


_VECTOR = Input("s")
_ACTIVATIONS = Input("s", -4, 4)
_MATRIX = Input("rc", -4, 4)
_LARGE = {"size": 16 * MEBI}
_MEDIUM = {"size": 4 * MEBI}
_GRID = {"rows": 4096, "cols": 1024}
_ATTENTION = {"batch": 12, "rows": 1024, "cols": 64}
_SCAN = {"batch": 8, "heads": 4, "dk": 32, "steps": 1024}
# Of the scores, about. A window's share depends on the length, and is taken for the default one.
_VISIBLE_SHARES = {"attention": 1, "causal_attention": 0.5, "alibi_attention": 0.5, "window_attention": 0.22}


def _attention_work(share: float) -> Callable[[Mapping[str, int]], float]:
    return lambda sizes: share * 2 * sizes["rows"] * math.prod(sizes.values())


def _scan_work(per_element: int) -> Callable[[Mapping[str, int]], float]:
    return lambda sizes: per_element * sizes["dk"] * math.prod(sizes.values())


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("multiply_add", _LARGE, (_VECTOR,) * 3, "s"),
        Operation("multiply_add_into", _LARGE, (_VECTOR,) * 4, overwrites=(3,)),
        Operation("gelu", _MEDIUM, (_ACTIVATIONS,), "s"),
        Operation("swiglu", _MEDIUM, (_ACTIVATIONS,) * 2, "s"),
        Operation("black_scholes", _MEDIUM, (Input("s", 10, 50), Input("s", 10, 50), Input("s", 0.25, 5)), "s"),
        Operation("softmax", _GRID, (_MATRIX,), "rc"),
        Operation("softmax_first_axis", _GRID, (_MATRIX,), "rc"),
        Operation("layer_norm", _GRID, (_MATRIX, Input("c"), Input("c")), "rc"),
        Operation("layer_norm_first_axis", _GRID, (_MATRIX, Input("r1"), Input("r1")), "rc"),
        Operation("rms_norm", _GRID, (_MATRIX, Input("c")), "rc"),
        Operation(
            "rope",
            {"batch": 32, "rows": 1024, "cols": 128},
            (Input("brc"), Input("rc"), Input("rc")),
            "brc",
            objection=_rope_objection,
        ),
        # The peers add millions of terms one after another in each float32 lane.
        Operation("dot", _LARGE, (_VECTOR,) * 2, "", tolerance=1e-3),
        Operation("adamw", _MEDIUM, (_VECTOR, _VECTOR, _VECTOR, Input("s", 1e-3, 1e-2)), updates=(0, 2, 3)),
        Operation(
            "matmul",
            {"rows": 1024, "inner": 1024, "cols": 1024},
            (Input("ri"), Input("ic")),
            "rc",
            contracts=True,
        ),
        Operation("gemv", {"inner": 768, "cols": 50257}, (Input("1i"), Input("ic")), "1c", contracts=True),
        *(
            Operation(name, _ATTENTION, (Input("brc"),) * 3, "brc", multiply_adds=_attention_work(share))
            for name, share in _VISIBLE_SHARES.items()
        ),
        Operation("cumsum", _GRID, (_MATRIX,), "rc"),
        # Two states to update and three products, or one and three.
        Operation("prefix_scan", _SCAN, (Input("bhds"),) * 4, "5bhds", multiply_adds=_scan_work(5)),
        Operation(
            "suffix_scan", _SCAN, (Input("bhdds"), Input("bhds"), Input("bhds")), "3bhds", multiply_adds=_scan_work(4)
        ),
        Operation(
            "batched_matmul",
            {"batch": 12, "rows": 256, "inner": 256, "cols": 256},
            (Input("bri"), Input("bic")),
            "brc",
            contracts=True,
        ),
        Operation(
            "linear_gelu",
            {"rows": 512, "inner": 768, "cols": 3072},
            # Small weights keep the sums where GELU bends, as in a trained model.
            (Input("ri"), Input("ic", -0.1, 0.1), Input("c")),
            "rc",
            contracts=True,
        ),
    )
}


@dataclass(frozen=True)
class Case:
    """An operation at given sizes. Any process can make the same inputs from it."""

    name: str
    overrides: Mapping[str, int] = field(default_factory=dict)
    traced: bool = True  # False makes exprc build the expression on every call

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    @property
    def sizes(self) -> dict[str, int]:
        return {**self.operation.sizes, **self.overrides}

    @property
    def dimensions(self) -> str:
        return "×".join(map(_abbreviate, self.sizes.values()))

    @property
    def bytes_read(self) -> int:
        inputs = enumerate(self.operation.inputs)
        return sum(self._bytes(each.axes) for index, each in inputs if index not in self.operation.overwrites)

    @property
    def bytes_written(self) -> int:
        if self.operation.result is not None:
            return self._bytes(self.operation.result)
        return sum(self._bytes(self.operation.inputs[index].axes) for index in self.operation.written)

    @property
    def working_set(self) -> int:
        return self.bytes_read + (0 if self.operation.updates else self.bytes_written)

    @property
    def flops(self) -> int:
        if self.operation.multiply_adds:
            return int(2 * self.operation.multiply_adds(self.sizes))
        return 2 * math.prod(self.sizes.values()) if self.operation.contracts else 0

    def make_inputs(self) -> list[np.ndarray]:
        generator = np.random.default_rng(0)
        arrays = []
        for each in self.operation.inputs:
            array = generator.random(self._shape(each.axes), np.float32)
            array *= each.high - each.low
            array += each.low
            arrays.append(array)
        return arrays

    def _shape(self, axes: str) -> Shape:
        lengths = {digit: int(digit) for digit in "135"} | {name[0]: length for name, length in self.sizes.items()}
        return tuple(lengths[axis] for axis in axes)

    def _bytes(self, axes: str) -> int:
        return ITEM_BYTES * math.prod(self._shape(axes))


def _abbreviate(length: int) -> str:
    if length % MEBI == 0:
        return f"{length // MEBI}M"
    return f"{length // 1024}K" if length % (64 * 1024) == 0 else str(length)
