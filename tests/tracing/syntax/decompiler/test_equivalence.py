"""Two code objects count as the same program only if they do the same, whatever their layout."""

import pytest

from exprc.tracing.syntax.decompiler.equivalence import are_equivalent


def code_of(body):
    names = {}
    exec("def f(a, b):\n " + body.replace("\n", "\n "), names)
    return names["f"].__code__


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("return g() if a else h()", "return h() if not a else g()"),
        ("if a or b: g()", "if not (not a and not b): g()"),
        ("return g() if a in b else h()", "return h() if a not in b else g()"),
        ("while a: g()", "while a: g(); continue"),
    ],
)
def test_the_layout_makes_no_difference(one, other):
    assert are_equivalent(code_of(one), code_of(other))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("return a - b", "return b - a"),
        ("return a + b", "return a * b"),
        ("a += b", "a = a + b"),
        ("return 0.0", "return -0.0"),
        ("return (1, 2)", "return (True, 2)"),
        ("return 0j", "return -0j"),
        ("return a.x", "return a.y"),
        ("return g(x=a)", "return g(y=a)"),
        ("return f'{a!r}'", "return f'{a!s}'"),
        ("return a in b", "return a not in b"),
        ("if a in b: g()", "if a not in b: g()"),
        ("if a is b: g()", "if a in b: g()"),
        ("if a is None: g()", "if a is not None: g()"),
        ("if a is None: g()", "if a: g()"),
        ("if a < b: g()", "if not a >= b: g()"),
        ("if a and b: g()", "if a or b: g()"),
        ("while a: g()", "if a: g()"),
        ("for c in a:\n if c: break\n g()", "for c in a:\n if c: continue\n g()"),
        ("try: g(); h()\nexcept E: pass", "try: g()\nexcept E: pass\nelse: h()"),
        ("try: g()\nexcept E: pass", "try: g()\nexcept F: pass"),
        ("g()", "\ng()"),
        ("import os", "import sys as os"),
        ("return lambda: a", "return lambda: b"),
        ("return lambda x: 1", "return lambda y: 1"),
        ("def h(): 'one'", "def h(): 'other'"),
        ("return a", "return a; yield"),
        ("return c", "return c; c = 1"),
    ],
)
def test_any_difference_in_behaviour_is_found(one, other):
    assert are_equivalent(code_of(one), code_of(one))
    assert not are_equivalent(code_of(one), code_of(other))
