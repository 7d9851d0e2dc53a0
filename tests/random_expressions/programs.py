"""Random programs, as Python source that runs on NumPy arrays and on expressions alike.

Each line is run in NumPy as it is drawn, and is kept only if its result is defined whatever the order of a sum and
the width of a temporary. So results are compared for equality. The sign of a zero is the one thing left open, since
it depends on the order of a maximum; the op table's tests check it.
"""

import math
import warnings
from random import Random

import numpy as np

from exprc import dsl
from exprc.ir.graph.dtypes import NUMPYS_OWN
from tests.random_expressions.memory import Placed, random_layout

DTYPES = [dtype.name for dtype in NUMPYS_OWN] + ["float32"] * 10 + ["float64", "int32", "int64"] * 2
SMALL_LENGTHS = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 13)
VECTOR_LENGTHS = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129)
LONG_LENGTHS = (255, 257, 400, 513, 1025, 2049, 4100, 33000, 70001)

UNARY = ("negative", "absolute", "sign", "square", "floor", "rint", "isnan", "invert", "logical_not", "sqrt")
BINARY = (
    *("add", "subtract", "multiply") * 5,
    *("maximum", "minimum", "divide", "floor_divide", "remainder", "less", "greater_equal", "equal", "not_equal"),
    *("bitwise_and", "bitwise_xor", "left_shift", "right_shift", "logical_or"),
)
REDUCTIONS = ("sum", "sum", "sum", "max", "max", "min", "prod", "mean", "var", "argmax", "argmin", "any", "all")

# How often each kind of line is drawn.
MIXES = {
    "views": {"binary": 5, "unary": 1, "select": 1, "cast": 1, "view": 7, "join": 3, "gather": 2, "maker": 1},
    "reductions": {"binary": 6, "unary": 1, "cast": 1, "view": 3, "reduce": 4, "normalise": 4, "join": 1, "gather": 1},
    "runs": {"binary": 5, "cast": 1, "view": 4, "cumsum": 4, "windows": 4, "reduce": 3, "pairs": 2, "matmul": 1},
    "products": {"binary": 5, "cast": 1, "view": 4, "matmul": 5, "reduce": 1, "join": 1, "gather": 1},
    "writes": {"binary": 3, "view": 4, "assign": 6, "scatter": 2, "reduce": 1, "normalise": 1, "matmul": 1},
}
MIXES["everything"] = {kind: 2 for mix in MIXES.values() for kind in mix if kind != "assign"} | {"binary": 6, "view": 5}


class Unsuitable(Exception):
    """The line has no single right answer."""


def require(condition):
    if not condition:
        raise Unsuitable


def extent(shape):
    """The size, as if no axis were empty."""
    return math.prod(filter(None, shape))


def scatter(base, rows, values, add):
    if not isinstance(base, np.ndarray):
        return (dsl.scatter_add if add else dsl.scatter)(base, rows, values)
    result, values = base.copy(), np.broadcast_to(values, rows.shape + base.shape[1:])
    for place in np.ndindex(rows.shape):
        result[rows[place], ...] = np.add(result[rows[place], ...], values[place]) if add else values[place]
    return result


def finite_magnitudes(x):
    return np.abs(np.nan_to_num(np.asarray(x, np.float64), nan=0, posinf=0, neginf=0))


def quantum(x):
    """A power of two that every element is a multiple of."""
    magnitudes = finite_magnitudes(x)
    found = next((step for step in (1, 2**-2, 2**-6, 2**-12) if not (magnitudes / step % 1).any()), None)
    require(found)
    return found


def exact_below(dtype):
    return 2 ** (np.finfo(dtype).nmant + 1)


class Program:
    def __init__(self, seed, mix, long=False):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.writes = "assign" in MIXES[mix]
        self.limit = 400_000 if long else 20_000
        self.lengths = [self.random.choice(choices) for choices in (SMALL_LENGTHS, SMALL_LENGTHS, VECTOR_LENGTHS)]
        self.lengths += [self.random.choice(LONG_LENGTHS)] * 2 if long else [self.random.choice(VECTOR_LENGTHS), 1]
        self.lengths += [0] * (self.random.random() < 0.1)
        self.dtypes = self._draw_dtypes()
        self.inputs = {}  # each one's first values and layout
        self.values = {}
        self.lines = []
        self.rounded = set()  # names that a fused multiply-add could see more exactly than NumPy does
        self.unused = []
        self._operands = []
        self.new_input()
        wanted = self.random.randint(1, 10)
        for kind in self.random.choices(list(MIXES[mix]), list(MIXES[mix].values()), k=60):
            if len(self.lines) < wanted:
                self._attempt(getattr(self, f"_{kind}"))
        extra = self.random.sample(list(self.values), min(self.random.choice([0, 0, 1, 2]), len(self.values)))
        self.results = self.unused[-4:] + extra or list(self.values)[-1:]

    def _draw_dtypes(self):
        return self.random.choices(DTYPES, k=self.random.choice([1, 1, 2, 3]))

    def _attempt(self, draw):
        before = dict(self.inputs), dict(self.values)
        self._operands = []
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                draw()
        except (Unsuitable, TypeError, ValueError, IndexError, OverflowError):
            self.inputs, self.values = before
        else:
            self.unused = [name for name in self.unused if name not in self._operands]

    @property
    def source(self):
        body = [*self.lines, f"return ({', '.join(self.results)},)"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)

    def __str__(self):
        inputs = [f"# {name}: {x.dtype}{list(x.shape)} {layout}\n" for name, (x, layout) in self.inputs.items()]
        return "".join(inputs) + self.source

    def function(self):
        scope = {"np": np, "scatter": scatter}
        exec(self.source, scope)
        return scope["program"]

    def place_inputs(self):
        return [Placed(*each) for each in self.inputs.values()]

    @property
    def expected(self):
        return [np.asarray(self.values[name]) for name in self.results]

    # Operands

    def new_input(self, shape=None, dtype=None, values=None):
        if values is None:
            shape, dtype = self._shape() if shape is None else shape, np.dtype(dtype or self.random.choice(self.dtypes))
            require(extent(shape) <= self.limit)
            values = self._input_values(shape, dtype)
        name = f"a{len(self.inputs)}"
        self.inputs[name] = values, random_layout(self.random, values.ndim, self.writes)
        self.values[name] = Placed(*self.inputs[name]).array
        return name

    def _input_values(self, shape, dtype):
        values = self.numbers.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 6, shape)
        values = np.array(values, dtype)
        if values.size and dtype.kind != "b" and self.random.random() < 0.15:
            special = [np.nan, np.inf, -np.inf, 0.25] if dtype.kind == "f" else [np.iinfo(dtype).max]
            values.flat[self.random.choice([-1, self.random.randrange(values.size)])] = self.random.choice(special)
        return values

    def _shape(self, ranks=(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4)):
        while extent(shape := self.random.choices(self.lengths, k=self.random.choice(ranks))) > self.limit:
            pass
        return tuple(shape)

    def _pick(self, suits=lambda x: True):
        names = [name for name, x in self.values.items() if suits(x)]
        require(names)
        self._operands.append(names[-1] if self.random.random() < 0.55 else self.random.choice(names))
        return self._operands[-1], self.values[self._operands[-1]]

    def _like(self, suits, shape, dtype=None):
        """A value that suits, if there is one and chance wants it, or else a new input."""
        names = [name for name, x in self.values.items() if suits(x)]
        reuse = names and self.random.random() < 0.7
        self._operands.append(self.random.choice(names) if reuse else self.new_input(shape, dtype))
        return self._operands[-1], self.values[self._operands[-1]]

    def _partner(self, shape, dtype=None, within=False):
        """Something that broadcasts with `shape`, or `within` it."""

        def suits(x):
            pairs = list(zip(reversed(x.shape), reversed(shape), strict=False))
            if within:
                return x.ndim <= len(shape) and all(a in (1, b) for a, b in pairs) and dtype in (None, x.dtype.name)
            fits = math.prod(shape) * x.size <= self.limit * math.prod(min(pair) for pair in pairs)
            return fits and all(a == b or 1 in (a, b) for a, b in pairs)

        own = [1 if self.random.random() < 0.2 else length for length in shape]
        return self._like(suits, own[self.random.choice([0, 0, 0, 1, 2]) :], dtype)

    def _scalar(self):
        number = self.random.choice([0, 1, 2, 3, -1, 0.5, -2.0, True])
        return repr(number), number

    def _indices(self, length, shape):
        if length and self.random.random() < 0.3:
            name, _ = self._pick(lambda x: x.dtype.kind in "iu" and x.ndim <= 2 and x.size <= 200)
            return f"({name}.astype('int64') % {length})"
        dtype = self.random.choice(["int64", "int32"] + ["int8", "uint8", "uint64"] * (length < 128))
        return self.new_input(values=np.array(self.numbers.integers(-length * (dtype[0] == "i"), length, shape), dtype))

    def _slice(self, length):
        if self.random.random() < 0.4:
            return ":"
        start, stop = (self.random.choice(["", "", 1, -1, self.random.randint(-length, length)]) for _ in range(2))
        step = self.random.choice([1, 1, 1, -1, -1, 2, -2, 3, 7])
        if not range(length)[slice(*(None if x == "" else x for x in (start, stop)), step)]:
            start, stop = (start, stop) if self.random.random() < 0.1 else ("", "")
        return f"{start}:{stop}:{step}"

    def _key(self, shape, arrays=0):
        items = [self._slice(n) if self.random.random() < 0.85 else str(self.random.randrange(-n, n)) for n in shape]
        picked = self._shape((0, 1, 1, 1, 2))
        require(not arrays or math.prod(picked) * math.prod(shape) <= 100 * self.limit)
        for axis in self.random.sample(range(len(shape)), arrays):
            items[axis] = self._indices(shape[axis], [1 if self.random.random() < 0.2 else n for n in picked])
        if self.random.random() < 0.2:
            items.insert(self.random.randint(0, len(items)), "None")
        return ", ".join([*items, "..."])

    def _evaluate(self, text, values=None):
        return eval(text, {"np": np, "scatter": scatter}, values or self.values)

    def _define(self, text, view=False, rounds=False, rounded=False):
        value = self._evaluate(text)
        require(extent(value.shape) <= self.limit and value.ndim <= 5)
        if value.dtype.name == "float16" and not rounds:  # we compute these in float32
            wide = {name: x.astype("f") if x.dtype.name == "float16" else x for name, x in self.values.items()}
            require(np.array_equal(value, self._evaluate(text, wide), equal_nan=True))
        name = f"v{len(self.lines)}"
        # A write shows whether a later reshape has copied. That depends on the layout, in which `jit` follows NumPy.
        self.values[name] = value if view else np.array(value, value.dtype.name, order="K" if self.writes else "C")
        self.lines.append(f"{name} = {text}")
        self.unused.append(name)
        if rounded or self.rounded.intersection(self._operands):
            self.rounded.add(name)

    # Lines

    def _unary(self):
        (name, x), op = self._pick(), self.random.choice(UNARY)
        require(x.dtype.kind == "f" or op not in ("sqrt", "rint"))
        self._define(f"np.{op}({name})", rounded=op == "square" and _has_long_floats(x))

    def _binary(self):
        op, first = self.random.choice(BINARY), self._pick()
        pair = [first, self._scalar() if self.random.random() < 0.2 else self._partner(first[1].shape)]
        self.random.shuffle(pair)
        (left, x), (right, y) = pair
        floats = op == "divide" or np.result_type(x, y).kind == "f"
        require(not (floats and op in ("divide", "floor_divide")) or np.all(y != 0))
        rounded = op == "multiply" and floats and (_has_long_floats(x) or _has_long_floats(y))
        self._define(f"np.{op}({left}, {right})", rounded=rounded)

    def _select(self):
        name, x = self._pick()
        other = self._scalar() if self.random.random() < 0.3 else self._partner(x.shape, within=True)
        require(other[0] != "-1" or x.dtype.kind != "u")
        self._define(f"np.where({self._partner(x.shape, within=True)[0]} > 0, {name}, {other[0]})")

    def _cast(self):
        (name, x), dtype = self._pick(), np.dtype(self.random.choice(DTYPES))
        _require_defined_cast(x, dtype)
        self._define(f"{name}.astype('{dtype}')", rounds=True)

    def _maker(self):
        self._define(f"np.full_like({self._pick()[0]}, {self.random.randint(0, 3)})")

    def _view(self):
        name, x = self._pick(lambda x: x.ndim)
        match self.random.choice(["slice", "slice", "transpose", "transpose", "reshape", "reshape", "broadcast"]):
            case "slice":
                self._define(f"{name}[{self._key(x.shape)}]", view=True)
            case "transpose":
                self._define(f"{name}.transpose({self.random.sample(range(x.ndim), x.ndim)})", view=True)
            case "reshape":
                self._define(f"{name}.reshape({self._reshaped(x.shape)})", view=True)
            case "broadcast":
                shape = [self.random.choice(self.lengths) if n == 1 else n for n in (1, *x.shape)]
                self._define(f"np.broadcast_to({name}, {shape[self.random.randint(0, 1) :]})", view=True)

    def _reshaped(self, shape):
        factors = [1] * self.random.choice([0, 0, 1])
        for length in shape:
            divisor = self.random.choice([n for n in range(1, 17) if length % n == 0])
            factors += [divisor, length // divisor] if divisor > 1 else [length]
        if self.random.random() < 0.4:
            self.random.shuffle(factors)
        while len(factors) > 1 and (len(factors) > 4 or self.random.random() < 0.5):
            axis = self.random.randrange(len(factors) - 1)
            factors[axis : axis + 2] = [factors[axis] * factors[axis + 1]]
        return factors

    def _join(self):
        name, x = self._pick(lambda x: x.ndim)
        axis, kind = self.random.randrange(x.ndim), self.random.choice(["concatenate", "concatenate", "stack", "pad"])
        if kind == "pad":
            widths = [tuple(self.random.choices([0, 0, 1, 2, 5], k=2)) for _ in x.shape]
            self._define(f"np.pad({name}, {widths}, constant_values={self.random.randint(0, 2)})")
            return
        free, pieces = axis if kind == "concatenate" else None, [name]

        def suits(y):
            return y.ndim == x.ndim and all(k == free or y.shape[k] == x.shape[k] for k in range(x.ndim))

        for _ in range(self.random.choice([0, 1, 1, 1, 2, 3])):
            shape = [self.random.choice(self.lengths) if k == free else n for k, n in enumerate(x.shape)]
            pieces.insert(self.random.randint(0, len(pieces)), self._like(suits, shape)[0])
        self._define(f"np.{kind}([{', '.join(pieces)}], {axis})")

    def _gather(self):
        name, x = self._pick(lambda x: x.ndim)
        self._define(f"{name}[{self._key(x.shape, self.random.choice([1, 1, 2]))}]")

    def _reduction(self, name, x, op, axes, keepdims):
        if op in ("sum", "mean", "var", "prod") and (x.dtype.kind == "f" or op in ("mean", "var")):
            require(name not in self.rounded)
            limit = exact_below(x.dtype if x.dtype.kind == "f" else float)
            if op == "prod":
                require(quantum(x) == 1 and np.all(np.maximum(finite_magnitudes(x), 1).prod(axes) < limit))
            summed = [x, np.square(x - np.mean(x, axes, float, keepdims=True))] if op == "var" else [x]
            for terms in summed:
                require(np.all(finite_magnitudes(terms).sum(axes) < limit * quantum(terms)))
        return f"{name}.{op}({axes}, keepdims={keepdims})"

    def _axes(self, x, op):
        if self.random.random() < 0.15:
            return None
        if op.startswith("arg"):
            return self.random.randrange(-x.ndim, x.ndim)
        return tuple(self.random.sample(range(x.ndim), self.random.choice([1, 1, 1, 1, 1, 1, 2, 2, 3, 0])))

    def _reduce(self):
        (name, x), op = self._pick(), self.random.choice(REDUCTIONS)
        self._define(self._reduction(name, x, op, self._axes(x, op), self.random.random() < 0.5))

    def _normalise(self):
        """Reductions over the same axes that feed each other, as in softmax."""
        name, x = self._pick(lambda x: x.ndim)
        axes = self._axes(x, "sum")
        self._define(self._reduction(name, x, self.random.choice(["sum", "max", "min"]), axes, True))
        for _ in range(self.random.randint(1, 3)):
            reduced = self._operands[-1] = self.unused.pop()
            self._operands.append(name)
            try:
                self._define(f"np.{self.random.choice(['subtract', 'maximum', 'fmod'])}({name}, {reduced})")
                name = self.unused[-1]
                op = self.random.choice(["sum", "max"])
                self._define(self._reduction(name, self.values[name], op, axes, True))
            except (Unsuitable, TypeError, ValueError):
                return

    def _cumsum(self):
        name, x = self._pick(lambda x: x.ndim)
        axis = self._axes(x, "argmax")
        self._reduction(name, x, "sum", axis, False)
        self._define(f"{name}.cumsum({axis})")

    def _windows(self):
        name, x = self._pick(lambda x: x.ndim)
        axis = self.random.randrange(x.ndim)
        width = self.random.randint(1, min(x.shape[axis], 9))
        self._define(f"np.lib.stride_tricks.sliding_window_view({name}, {width}, {axis})")

    def _pairs(self):
        name, x = self._pick(lambda x: x.ndim == 2 and extent(x.shape) * len(x) <= self.limit)
        other, _ = self._like(lambda y: y.shape[1:] == x.shape[1:] and extent(x.shape) * len(y) <= self.limit, x.shape)
        self._define(f"np.maximum({name}[:, None], {other}).{self.random.choice(['min', 'max'])}(-1)")

    def _matmul(self):
        name, x = self._pick(lambda x: x.ndim)
        on_left, other = self.random.random() < 0.6, self.random.choice(self.lengths)
        depth = x.shape[-1 if on_left or x.ndim == 1 else -2]
        batch = [self.random.choice([1, n, n]) for n in x.shape[:-2]] or [3]
        shape = [*batch[self.random.randint(0, 2) :], *((depth, other) if on_left else (other, depth))]
        partner = self._like(
            lambda y: y.ndim and y.shape[-2 if on_left and y.ndim > 1 else -1] == depth,
            [depth] if self.random.random() < 0.15 else shape,
        )
        (left, x), (right, y) = ((name, x), partner) if on_left else (partner, (name, x))
        require(extent(x.shape) * extent(y.shape) <= 100 * self.limit * max(depth, 1))
        self._require_exact_matmul(x, y)
        self._define(f"{left} @ {right}")

    def _require_exact_matmul(self, x, y):
        if (dtype := np.result_type(x, y)).kind == "f":
            largest = finite_magnitudes(x) @ finite_magnitudes(y)
            require(np.all(largest < exact_below(dtype) * quantum(x) * quantum(y)))

    def _scatter(self):
        (name, x), add = self._pick(lambda x: x.ndim), self.random.random() < 0.6
        rows = self._indices(len(x), self._shape((0, 1, 1, 1, 2)))
        require(self._evaluate(rows).size <= 2000 and (x.dtype.name != "float16" or not add))
        values, _ = self._partner(self._evaluate(rows).shape + x.shape[1:], x.dtype.name, within=True)
        self._define(f"scatter({name}, {rows}, {values}, {add})")

    def _assign(self):
        name, x = self._pick(lambda x: x.ndim and x.flags.writeable)
        arrays = self.random.choice([0, 0, 0, 0, 1, 1, 2])
        key = "..." if self.random.random() < 0.2 else self._key(x.shape, arrays)
        window, sign = self._evaluate(f"{name}[{key}]"), self.random.choice(["", "", "+", "+", "-", "*"])
        require(window.size <= self.limit)
        if self.random.random() < 0.25:  # as in a stencil
            value = f"{name}[{key}]" + self.random.choice(["[::-1]", ".T", "[:1]", "[..., -1:]"])
            y = self._evaluate(value)
        else:
            value, y = self._partner(window.shape, self.random.choice([None, x.dtype.name]), within=True)
        require(not self.rounded.intersection(self._operands))
        _require_defined_cast(y, x.dtype)
        self._require_exact_update(sign, window, y)
        # NumPy's assignment does not always notice an overlap.
        rest = f"{sign}= {value}.copy()"
        # It also visits an index array in the order of its memory, which would decide between repeated indices.
        items = np.index_exp[self._evaluate(f"np.s_[{key}]")]
        in_order = tuple(np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in items)
        exec(f"{name}[key] {rest}", {"key": in_order}, self.values)
        self.lines.append(f"{name}[{key}] {rest}")
        self._operands.remove(name)

    def _require_exact_update(self, sign, window, y):
        require(sign != "*" or not (_has_long_floats(window) or _has_long_floats(y)))


def _has_long_floats(x):
    """Whether a product with it might be rounded."""
    x = np.asarray(x, np.float64)
    return not np.array_equal(x, x.astype(np.float16), equal_nan=True)


def _require_defined_cast(x, dtype):
    if x.dtype.kind == "f" and dtype.kind in "iu":
        require(np.all((x >= (0 if dtype.kind == "u" else -100)) & (x <= 100)))
