"""What each op should give, written without exprc. An op that NumPy lacks needs an entry in `FORMULAS`."""

import functools
import math
import warnings

import mpmath
import numpy as np


def threefry(counter, key):
    """Threefry-2x32-13's second word, in Python's integers."""
    keys = [key % 2**32, key >> 32, (key % 2**32) ^ (key >> 32) ^ 0x1BD11BDA]
    x, y = (counter + keys[0]) % 2**32, ((counter >> 32) + keys[1]) % 2**32
    for done, turn in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17), 1):
        x = (x + y) % 2**32
        y = x ^ (y << turn | y >> 32 - turn) % 2**32
        if done % 4 == 0:
            x, y = (x + keys[done // 4 % 3]) % 2**32, (y + keys[(done // 4 + 1) % 3] + done // 4) % 2**32
    return y


def quotient(a, b):
    """C's division, in Python's integers, wrapped to the dtype. A zero divisor gives 0."""
    dtype = np.left_shift(a, b).dtype
    pairs = zip(*(x.tolist() for x in np.broadcast_arrays(a, b)), strict=True)
    exact = [y and abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1) for x, y in pairs]
    return np.array([x % 2**64 for x in exact], np.uint64).astype(dtype)


def sigmoid(x):
    with mpmath.workprec(80):
        return float(1 / (1 + mpmath.exp(-float(np.clip(x, -1000, 1000)))))


def as_float(x):
    return x.astype(np.sqrt(x).dtype)


def _erfcx(x):
    """mpmath refuses a huge argument, for which one term of the asymptotic series is enough."""
    if abs(x) > 1e15:
        return 1 / (x * mpmath.sqrt(mpmath.pi)) if x > 0 else mpmath.inf
    return mpmath.exp(x * x) * mpmath.erfc(x)


def _erfc(x):
    return mpmath.erfc(min(max(x, -200), 200))


def _log_ndtr(x):
    if x < 0:
        return mpmath.log(_erfcx(-x / mpmath.sqrt(2)) / 2) - x * x / 2
    return mpmath.log1p(-_erfc(x / mpmath.sqrt(2)) / 2)


SPECIAL = {
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(-x / mpmath.sqrt(2)) / 2,
    "log_ndtr": _log_ndtr,
    "log_gamma": lambda x: mpmath.loggamma(abs(x)) if 0 < abs(x) < mpmath.inf else mpmath.inf,
    "logit": lambda x: mpmath.log(x) - mpmath.log(1 - x) if 0 <= x <= 1 else mpmath.nan,
}


def special(name, x):
    """One of `SPECIAL` in 140 bits, rounded to the float type of `x`. Its elements must be exact in float64."""

    def text(number):
        if math.isnan(number):
            return "nan"
        with mpmath.workprec(140):
            result = SPECIAL[name](mpmath.mpf(number))
        return {"+inf": "inf"}.get(written := mpmath.nstr(result, 25), written)

    texts = [text(number) for number in x.astype("d").ravel().tolist()]
    with warnings.catch_warnings(action="ignore"):  # about results that are too large or too small
        return np.array(texts, np.longdouble).reshape(x.shape).astype(as_float(x).dtype)


def from_parts(real, imag):
    dtype = np.complex64 if np.result_type(real, imag) in (np.float16, np.float32) else np.complex128
    return np.vectorize(complex, [dtype])(real, imag)


FORMULAS = {
    "from_parts": from_parts,
    **{name: functools.partial(special, name) for name in SPECIAL},
    "quotient": quotient,
    "reciprocal": lambda x: np.reciprocal(x) if x.dtype.kind == "f" else np.reciprocal(x | (x == 0)) * (x != 0),
    "norm_root": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf, "d")(x).astype(as_float(x).dtype),
    "sigmoid": lambda x: np.vectorize(sigmoid, "d")(x.astype("d")).astype(as_float(x).dtype),
    "random_bits": lambda *words: np.vectorize(threefry, [np.uint32])(*(x.astype("uint64").astype("O") for x in words)),
}


def function_of(name):
    assert name in FORMULAS or hasattr(np, name), f"NumPy has no {name}, so give it a formula in {__file__}"
    return FORMULAS.get(name) or getattr(np, name)
