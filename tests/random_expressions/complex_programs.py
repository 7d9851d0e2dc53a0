"""Random programs of complex numbers. Their parts are short, so the results are compared for equality too."""

import numpy as np

from tests.random_expressions.programs import Program, exact_below, finite_magnitudes, quantum, require

UNARY = ("negative", "square", "rint", "isnan", "isinf", "isfinite", "logical_not", "conjugate")
BINARY = (*("add", "subtract", "multiply") * 4, "less", "greater_equal", "equal", "not_equal", "logical_or")
REDUCTIONS = ("sum", "sum", "sum", "prod", "any", "all")
SCALARS = (0, 2, -1, 0.5, 1j, 2 - 1j, -0.5j, True)


def _parts(x):
    return np.stack([np.real(x), np.imag(x)])


def _require_exact_products(x, y, terms=1):
    """So many products add up alike in any order, with or without an FMA."""
    x, y = _parts(x), _parts(y)
    largest = 2 * terms * finite_magnitudes(x).max(initial=0) * finite_magnitudes(y).max(initial=0)
    require(largest < exact_below(np.float32) * quantum(x) * quantum(y))


class ComplexProgram(Program):
    """It mixes one complex dtype with reals that do not widen it, and has no line that needs an order of numbers."""

    def _draw_dtypes(self):
        wide = self.random.random() < 0.4
        return ["complex128" if wide else "complex64"] * 3 + [self.random.choice(["float32", "int16", "bool"])]

    def _input_values(self, shape, dtype):
        if dtype.kind != "c":
            return super()._input_values(shape, dtype)
        values = np.empty(shape, dtype)
        values.real, values.imag = (super(ComplexProgram, self)._input_values(shape, values.real.dtype) for _ in "ri")
        return values

    def _scalar(self):
        number = self.random.choice(SCALARS)
        return repr(number), eval(repr(number))

    def _unary(self):
        name, x = self._pick()
        if x.dtype.kind == "c" and self.random.random() < 0.5:
            self._define(f"{name}.{self.random.choice(['real', 'imag'])}", view=True)
            return
        op = self.random.choice(UNARY)
        require(x.dtype.kind in "fc")
        _require_exact_products(x, x)
        self._define(f"np.{op}({name})")

    def _binary(self):
        op, first = self.random.choice(BINARY), self._pick()
        pair = [first, self._scalar() if self.random.random() < 0.3 else self._partner(first[1].shape)]
        self.random.shuffle(pair)
        (left, x), (right, y) = pair
        if op == "multiply":
            _require_exact_products(x, y)
        self._define(f"np.{op}({left}, {right})")

    def _cast(self):
        self._define(f"{self._pick()[0]}.astype('{self.random.choice([self.dtypes[0], 'complex64', 'bool'])}')")

    def _reduce(self):
        (name, x), op = self._pick(), self.random.choice(REDUCTIONS)
        self._define(self._reduction(name, x, op, self._axes(x, op), self.random.random() < 0.5))

    def _reduction(self, name, x, op, axes, keepdims):
        if x.dtype.kind != "c":
            return super()._reduction(name, x, op, axes, keepdims)
        require(op in REDUCTIONS)
        sizes, limit = finite_magnitudes(_parts(x)).sum(0), exact_below(np.float32)
        if op == "prod":
            require(
                np.isfinite(x).all() and quantum(_parts(x)) == 1 and np.all(np.maximum(sizes, 1).prod(axes) < limit)
            )
        if op == "sum":
            require(np.all(sizes.sum(axes) < limit * quantum(_parts(x))))
        return f"{name}.{op}({axes}, keepdims={keepdims})"

    def _normalise(self):
        name, x = self._pick(lambda x: x.ndim)
        self._define(f"{name} - {self._reduction(name, x, 'sum', self._axes(x, 'sum'), True)}")

    def _pairs(self):
        name, x = self._pick(lambda x: x.ndim == 2 and x.size * len(x) <= self.limit and x.dtype.kind == "c")
        _require_exact_products(x, x, x.shape[-1])
        self._define(f"({name}[:, None] * {name}.conj()).sum(-1)")

    def _require_exact_matmul(self, x, y):
        """BLAS leaves open which part of a product an infinity spoils."""
        require(np.isfinite(x).all() and np.isfinite(y).all())
        _require_exact_products(x, y, max(x.shape[-1], 1))

    def _require_exact_update(self, sign, window, y):
        require(window.dtype.kind == "c" or y.dtype.kind != "c")  # Otherwise NumPy warns, and does it itself.
        if sign == "*":
            _require_exact_products(window, y)
