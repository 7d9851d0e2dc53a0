"""The pieces that random programs are made of. They use the names of `prelude.py`.

`$name` stands for a new choice from `RULES[name]`, or for one of these, which the generator fills in:

- `$v` is any local array, and `$p` and `$q` are local arrays that stay the same throughout a template.
- `$new` is the variable that a statement assigns, and `$model` is `self` in a method and `model` elsewhere.
- `$statement` is a statement without a block, on a line of its own.

A template need not suit every shape and dtype, since the generator tries each statement before it keeps it. It must be
exact, though: it may add up only local arrays, whose values `exactness.py` watches, and at most a product of two. It
must also keep float32 as float32, unless it is in `WIDENING`.
"""


def _choices(text: str) -> list[str]:
    """Splits `text` at line ends and at ` | `."""
    return [choice.strip() for line in text.strip().splitlines() for choice in line.split(" | ")]


RULES = {
    # The arguments `i` and `k`. No index is repeated, and the last choice is out of range for most shapes.
    "indices": ["[0, 1]", "[1, 0]", "[2, 0]", "[1, 2]"] * 4 + ["[1, 5]"],
    "argument": _choices("2.0 | 2.0 | 2.0 | 0.5 | -1.0 | 1.0 | 2"),
    # Operands.
    "stored": _choices("""
        WEIGHTS | $model.w | $model.state | slots.values | table["bias"] | layers[0] | layers[-1] | carried
    """),
    "x": _choices("$v | $v | $v | $stored"),
    "literal": _choices("2 | 2 | -1 | 0.5"),
    "number": _choices("""
        $literal | $literal | $literal | k | k | GAIN | $model.gain | $model.offset | table["rate"] | settings.scale
    """),
    "counter": _choices('COUNT | $model.steps | Model.calls | slots.count | tally["calls"]'),
    "mask": _choices("$p > 0 | $p > 0 | $p <= $q"),
    # Expressions that a tracer can follow to the end.
    "formula": _choices("""
        $x + $x | $x - $x | $x * $number | $x * $number + $x | $v * $x | $x + $number | -$x | abs($x) | $x % 3
        np.maximum($x, $x) | np.where($mask, $x, $number) | np.clip($x, -2, 2) | $x * ($mask) | $x + $model.doubled
    """),
    "reduction": _choices("""
        $v.sum() | $v.max() | $v.sum(axis=0) | $v.min(axis=-1, keepdims=True) | ($v * $v).sum() | $p - $p.max()
        np.cumsum($v, axis=-1) | $p @ $q.T | $p[$mask].sum() | np.vdot($v, $v)
    """),
    "view": _choices("""
        $x[1:] | $x[:-1] | $x[::-1] | $x[..., ::2] | $x[0] | $x[..., -1] | $x[None] | $x[...] | $x.T | $x.T
        $x.ravel() | $x.reshape(-1) | $x.T.reshape(-1) | $x.ravel(order="F") | np.swapaxes($x, 0, -1) | $x
        np.asarray($x) | np.ascontiguousarray($x) | $p.astype($p.dtype, copy=False) | np.squeeze($x[:1])
    """),
    "copy": _choices("""
        $x.copy() | $x.copy(order="F") | np.array($x) | $x.flatten() | np.zeros_like($x) | np.ones($p.shape, $p.dtype)
        $x[i] | np.take($x, i, axis=0) | np.concatenate([$p, $q]) | np.stack([$p, $q]) | np.roll($x, 1)
    """),
    "helper_call": _choices("""
        activate($x) | activate($x) | shifted($x, $number) | shifted(scale=$number, x=$x) | $model.apply($x)
        $model.apply($x) | $model.remember($x) | $x + accumulate($v) | (lambda y: y + $p)($x) | sum(multiples($v))
        sum([$v * n for n in range(2)]) | sum(y + $p for y in layers) | {n: $p + n for n in (1, 2)}[2]
        (Pair($x, $x) + Pair($v, $v))[1] | Point($x + 1, $x).x | $x * ($counter % 3) | $p * len($p)
        $p + 1 if isinstance($p, np.ndarray) else $p - 1 | $p * 2 if type($p) is np.ndarray else $p
    """),
    "host_step": _choices("""
        np.sort($x) | np.sort($formula, axis=0) | np.rint(np.fft.ifft(np.fft.fft($x)).real)
        np.linalg.solve(2 * np.eye(len($p), dtype=$p.dtype), $p) | np.rint(np.linalg.norm($v))
        $p + rng.integers(0, 3, $p.shape).astype($p.dtype) | rng.permutation($v) | np.maximum.accumulate($x)
    """),
    # Expressions that need a value, or that call what a tracer cannot see into.
    "opaque": _choices("""
        np.unique($x) | $p[$mask] | $x + float($v.max()) | $x - int($v.min()) | $x + math.floor($v.max())
        $x * next(rates) | $x + int(rng.integers(3)) | np.array($p.tolist(), $p.dtype) | copy.copy($x)
        copy.deepcopy([$x])[0] | functools.reduce(operator.add, [$x, $x]) | operator.itemgetter(0)($x)
        max($v.max(), $v.min() + 2) | np.apply_along_axis(activate, 0, $x) | eval("$p + 1") | locals()["$p"]
        $x + bisect.bisect([-1, 0, 1], $v.max()) | next(map(activate, [$formula])) | np.asarray(memoryview($v))
        sorted([$p, $q], key=np.max)[0] | checked($formula)
    """),
    # Statements.
    "assignment": _choices("""
        $new = $formula | $new = $formula | $new = $formula | $new = $formula | $new = $reduction | $new = $view
        $new = $view | $new = $copy | $new = $helper_call | $new = $helper_call | $new = $host_step
    """),
    "write": _choices("""
        $x += $x | $x -= $number | $x *= $literal | $x[...] = $formula | $x[0] = $number | $p[1:] = $p[:-1]
        $p[1:] += $q[:-1] | $x[..., ::2] *= 2 | $p[$mask] = $number | $p[$mask] += 1 | $p[$mask] = $q[$mask]
        $x[i] = $number | $x[i] += 1 | $p[i] = $q[i] | np.add.at($x, i, 1) | np.add($x, $x, out=$x) | bump($x)
        $new = np.multiply($x, 2, out=$x) | np.negative($q, out=$p, where=$mask) | np.copyto($x, $x) | $x.fill(1)
        $x.T[0] = 2 | $x.reshape(-1)[0] = 3 | $p[0], $p[-1] = $p[-1], $p[0] | $p, $q = $q, $p
    """),
    "store": _choices("""
        $stored = $formula | $stored = $formula | $stored = $v | $stored += $v | $counter += 1 | $counter += 1
        $model.state = 0.5 * $model.state + $v | $model.previous = $v | GAIN = -GAIN | $model.gain = 3 - $model.gain
        $model.offset = $number | table["last"] = $reduction | table["seen"] = table.get("seen", 0) + 1
        history.append($reduction) | history.append($v) | recent.append($formula) | ENABLED = not ENABLED
        layers[0], layers[1] = layers[1], layers[0] | settings.latest = Pair($formula, $view)
    """),
    "opaque_statement": _choices("""
        $new = $opaque | $new = $opaque | $new = $opaque | $new = $opaque | $new = $opaque | $new = $opaque
        print($v + 0) | print(f"{$v.max() + 0:.1f}", $counter) | $x.sort() | rng.shuffle($v) | operator.iadd($x, 1)
        operator.setitem($x, 0, $number) | np.put($x, 0, 2) | operator.setitem(table, "kept", $formula)
        setattr($model, "state", $formula) | recent.extend(map(activate, [$v])) | list(map(bump, [$x]))
        vars($model).update(w=$formula) | $model.gain = float($v.max() > 2) + 1 | assert $data_test
    """),
    # Tests, and statements that fail on some calls or on all.
    "state_test": _choices("""
        ENABLED | $counter % 2 | $number > 1 | $model.previous is None | "last" in table | len(recent) > 1 | $v.ndim > 1
    """),
    "data_test": _choices("$v.sum() > 0 | $x.max() > 2 | ($mask).any() | $x.min() < -2 and ENABLED | np.all($x < 3)"),
    "test": _choices("$state_test | $data_test | $data_test"),
    "risk": _choices("""
        $new = $x[i + 2] | $x[i + 2] = 1 | $x -= $x[i + 1].max() | $x[i + 2] | $new = checked($x) | $new = $x[7]
        $new = $p + np.ones(7, $p.dtype) | $p += np.stack([$p, $p]) | $new = $v.reshape(7) | $new = table["last"]
        $new = $v.sum(axis=2) | $new = $p[$p > 2].max() | $new = $x.ravel()[$v.argmax() + 3]
    """),
    "caught": _choices("IndexError | (IndexError, ValueError) | (LookupError, ValueError) | Exception"),
    "traceable_block": [
        "if $state_test:\n    $statement",
        "if $state_test:\n    $statement\nelse:\n    $statement",
        "for _ in range(2):\n    $statement\n    $statement",
        "for layer in layers:\n    $p = $p + layer",
        "for n, y in enumerate(multiples($q)):\n    $p = y - n",
    ],
    "block": [
        "if $data_test:\n    $statement",
        "if $data_test:\n    $statement\nelse:\n    $statement",
        "if $test:\n    return $formula",
        "if $test:\n    raise RuntimeError('stopped')",
        "for _ in range(3):\n    $statement\n    if $data_test:\n        break\nelse:\n    $statement",
        "for row in $v[:2]:\n    row += 1",
        "for n in i:\n    $p[n] = $p[n] + $q[n - 1]",
        "for y in recent:\n    $p = $p + y.max()",
        "trips = 0\nwhile trips < 3 and $p.max() > 0:\n    $p = $p - 2\n    trips += 1",
        "try:\n    $statement\n    $risk\n    $statement\nexcept $caught:\n    $statement",
        "try:\n    $risk\nexcept $caught:\n    $statement\nelse:\n    $statement\nfinally:\n    $statement",
        "with Counting():\n    $risk\n    $statement",
        "with contextlib.suppress(IndexError, ValueError):\n    $statement\n    $risk",
        "with raised($v):\n    $statement",
    ],
    "failure": ["$risk", "$risk", "try:\n    $statement\n    $risk\nfinally:\n    $statement"],
    # Results. Only the rounded ones are inexact, and nothing is computed from them.
    "result": _choices("""
        $formula | $formula | $view | $reduction | $v | $stored | $mask | $v.argmax() | Pair($v, $formula)
        {"value": $formula, "count": $counter} | Point($v, $view) | [$p, $p] | None
    """),
    "rounded": _choices("np.tanh($v * 0.5) | np.exp(-abs($v * 0.5)) | np.sqrt(abs($v * 0.5)) + 1 | $v.mean()"),
}

# A program of complex numbers draws from these as often as from the rules of the same name. A factor has parts that
# are powers of two, so that its products are exact.
COMPLEX_RULES = {
    "argument": _choices("1j | 2 - 1j | -0.5j | np.complex64(1 + 1j)"),
    "literal": _choices("1j | (1 - 2j) | -0.5j"),
    "number": _choices("k * 1j | k.conjugate() | k.imag | complex(1, GAIN.real)"),
    "mask": _choices("$p.real > $q.imag | $p.imag > 0 | $p != $q"),
    "formula": _choices("""
        $x.conj() | np.conj($x) - $x | $x.real + 1j * $x.imag | $v * $v.conj() | $v ** 2 + $number | $x / 2j
        np.where($mask, $x, 1j) | $x * 1j + $x.imag
    """),
    # A real array's `imag` is read-only. `ufunc.at` overlooks that in NumPy, and `explain` does not.
    "view": _choices("$x.real | np.real($x.T) | np.asarray($p, np.result_type($p, 1j))[::-1].imag"),
    "write": _choices("""
        $x.real = $v.imag | $x.imag += 1 | $x.imag[0] = 2 | $p.real[$mask] = 0 | np.conjugate($q, out=$p)
        $p[$p.real > 0] = $p[$p.real > 0] ** 2 + $number | $x.real[i] -= 1
    """),
    "rounded": _choices("abs($v) | np.angle($v + 0.25) | np.exp(0.125j * $v.real) | 1 / ($v + 0.25j)"),
}
# The magnitude of a complex number rounds, so such a program leaves this out of its formulas.
INEXACT_ON_COMPLEX = "abs($x)"

# A program that is called at changing sizes draws from these as often as from the rules of the same name.
SIZED_RULES = {
    "argument": [str(number) for number in (-7, -2, -1, 0, 1, 2, 3, 4, *range(5, 12), *range(5, 12))],
    "size": _choices("k | k | k - 3 | -k | len($v) | $v.shape[-1] | len($v) // 2 | $v.shape[0] - k | k % 4 + 1"),
    "number": _choices("$size | $v.size % 5"),
    "formula": _choices("""
        $p + np.arange($p.shape[-1]).astype($p.dtype) | np.arange($size, dtype=$p.dtype) * $p.max() | $x + ($size)
        np.ones((abs($size), 1), $p.dtype) * $p.ravel() | $x * (($size) % 3) | np.clip($x, -2, $size)
        np.where($x > ($size), $x, 1) | $p[1:] - $p[:-1] | np.arange(2, $size, 3, dtype=$p.dtype) | $p ** (k % 3)
    """),
    "reduction": _choices("""
        $v[:$size].sum(axis=0) | $v[$size:].max() | $p.T @ $q | $v.argmax(axis=0).astype($p.dtype) | np.diff($v)
        $v.reshape(len($p), -1).sum(axis=1) | np.einsum("i...,i...->...", $p, $q) | np.outer($v, $v)[::2].sum(0)
    """),
    "view": _choices("""
        $x[$size] | $x[:$size] | $x[$size:] | $x[..., $size::-1] | $x[1:$size:2] | $x[::$size] | $x[-3:]
        $x.reshape($size, -1) | $x.reshape(-1, 2) | $p.reshape($p.shape[::-1]) | $p.reshape($p.shape[:1] + (-1, 1))
        $x[np.int64(k)] | $x[np.int8(k) :]
        $x[::2].reshape(-1) | $x[:, :$size].ravel() | np.squeeze($x) | np.broadcast_to($p, (2, *$p.shape)).copy()
    """),
    "copy": _choices("""
        np.zeros(($size, 2), $p.dtype) | np.full($v.shape, $size, $p.dtype) | np.repeat($x, $size, axis=0)
        np.tile($x, $size) | np.roll($x, $size, axis=0) | np.pad($x, 1) | np.concatenate([$p[:$size], $q])
        np.tril($x) | np.flip($x) | np.eye(len($p), dtype=$p.dtype) | np.array([$size, 2], $p.dtype)
    """),
    "write": _choices("""
        $x[$size] = $number | $x[:$size] += 1 | $p[$size:] = $q[0] | $p[:k] = $q[-k:] | $x[..., $size] *= 2
    """),
    "state_test": _choices("""
        len($v) > 8 | $size == 7 | $v.shape == $x.shape | $v.size % 2 | k in (5, 6) | len($v) | np.size($v) < 20
    """),
    "result": _choices("$v.shape | len($v) * k | $v.nbytes | np.shape($v) | $v[:$size] | $v[:$size] * 2"),
    "rounded": _choices("$v.sum() / (len($v) + 1) | $v.mean(axis=0)"),
}

# These mix dtypes, and so may compute in float64.
WIDENING = _choices("""
    $new = $x.astype(np.float64) | $new = $x.astype(np.float32) | $new = $x.astype(np.int64) | $new = $mask
    $new = $x // 2 | $new = $x / 2 | $new = np.argsort($x, kind="stable") | $new = np.zeros($p.shape, order="F") + $p
""")

# What happens to the outside state between calls. `$array` is a new array, and `$seed` a new seed.
CHANGES = _choices("""
    WEIGHTS = $array | model.w = $array | model.state = $array | slots.values = $array | table["bias"] = $array
    layers[0] = $array | layers.append($array) | set_carried($array) | model.w = WEIGHTS | model.state = model.w
    refill(WEIGHTS, $seed) | refill(model.w, $seed) | refill(model.state, $seed) | refill(slots.values, $seed)
    refill(table["bias"], $seed) | refill(layers[0], $seed) | refill(get_carried(), $seed)
    GAIN = $literal | model.gain = $literal | model.offset = $literal | table["rate"] = $literal
    settings.scale = $literal | ENABLED = not ENABLED | COUNT += 1 | model.steps = 5 | Model.calls += 1
    model.calls = 7 | slots.count += 1 | tally.clear() | table.pop("last", None) | recent.clear() | history.clear()
    model.previous = None | rng = np.random.default_rng($seed) | activate = clamp | activate.__code__ = clamp.__code__
    activate.__code__ = (lambda x: x + 2).__code__ | shifted.__kwdefaults__["scale"] = 3 | bump = lambda x: x.fill(2)
    Model.apply = subtract_gain | Layer.apply = lambda self, x: x - 1 | model.apply = lambda x: x * 3
    Model.doubled = property(lambda self: self.w + 2) | Pair.__add__ = lambda self, other: other
""")
