"""A function without source gets back the statements that it was written with, and so the same kernels."""

import ast
import inspect
import textwrap

import numpy as np
import pytest

import exprc
from bench import loops
from exprc.tracing.syntax.decompiler import definition
from exprc.tracing.syntax.decompiler.definition import decompile, structured

AS_WRITTEN = {
    "for": "for i, (x, *y) in a:\n if x: break\n b += y\nelse: b = 0\nreturn b",
    "while": "while a < b and g(a):\n a += 1\nreturn a",
    "endless loop": "while True:\n a = g(a)\n if a: break\n b -= 1\nreturn b",
    "empty loop": "while g() and h(): pass",
    "continue": "for x in a:\n if x:\n  g(x)\n  if b: continue\n h(x)",
    "return from loops": "for x in a:\n for y in x:\n  if y: return y\n  if b: return 1\nreturn -1",
    "elif": "if a: c = 1\nelif b is None: c = 2\nelse: c = 3\ng(c)",
    "tests": "if (a or b) and not g(): h()\nif 0 <= a < b <= 9: h()\ng()",
    "values": "c = a and b or g(), a if b else -1, a < b < 3, (d := g()) + d\nreturn c",
    "augmented assignments": "a[b] += 1\na.x *= b or 2\na[1:-1] -= b\na[b, 1:] //= 2",
    "tuple assignments": "a, b = b, a + b\na[0], a[1] = a[1], a[0]\nc, d, e = b, a, 1\nc = d = a.x = 0\n_, _, e = a",
    "displays": "return [1, 2, -3], [*a, b], {a: 1, **b}, a in {1}, f'{a!r:>{b}} {b}'",
    "comprehensions": "c = [x if x and b else 0 for x in a if x > 0 for y in x]\nreturn c, {x: 1 for x in a}",
    "generator expressions": "return sum(x * b for x in a), any(x for x in a)",
    "nested functions": "@g\ndef h(x: int, y=1, *, z=a) -> str:\n 'Text.'\n nonlocal b\n b += x\nreturn lambda x: h(x)",
    "with": "with a as c:\n with b:\n  for x in c: g(x)\nh()",
    "except": "for x in a:\n try:\n  g(x)\n except E as e:\n  h(e)\n except:\n  break\n else:\n  h()\n g()\nreturn b",
    "finally": "try:\n for x in a:\n  if x: return g(x)\nfinally:\n if b: h()\nreturn b",
    "assertions": "assert a, 'message'\nassert not b\ng()",
    "generators": "for x in a:\n b = yield x\nyield from b",
}


def without_source(text, **names):
    exec(text, names)
    return names[ast.parse(text).body[-1].name]


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_statements_come_out_as_they_were_written(name):
    text = "def f(a, b):\n" + textwrap.indent(AS_WRITTEN[name], " ")
    source = structured(without_source(text).__code__)
    assert ast.unparse(source.definition.body) == ast.unparse(ast.parse(text).body[0].body)


def test_every_program_of_the_benchmark_gets_its_loops_back():
    def loop_kinds(tree):
        return sorted(type(node).__name__ for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))

    for name, (function, _) in loops.cases("small").items():
        written = ast.parse(inspect.getsource(function))
        assert loop_kinds(structured(function.__code__).definition) == loop_kinds(written), name


def test_a_wrong_proposal_is_not_used(monkeypatch):
    wrong = structured(without_source("def f(a): return a - 1").__code__)
    monkeypatch.setattr(definition, "propose", lambda code: wrong)
    source = decompile(without_source("def f(a): return a + 1").__code__)
    assert ast.unparse(source.definition.body) == "return a + 1"


def test_a_loop_of_nothing_but_a_finally_clause_is_translated():
    function = without_source("def f():\n while True:\n  try: pass\n  finally: g()")
    assert "g()" in ast.unparse(decompile(function.__code__).definition)


def smoothed(x, alpha):
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = alpha * x[i] + (1 - alpha) * y[i - 1] if 0 < x[i] < 0.9 else y[i - 1]
    return y


def diffused(u, alpha):
    u = u.copy()
    for _ in range(200):
        u[1:-1] += alpha * (u[2:] + u[:-2] - 2 * u[1:-1])
    return u


@pytest.mark.parametrize("function", [smoothed, diffused])
def test_a_loop_without_source_gets_the_kernels_that_it_gets_from_a_file(function):
    x = np.random.default_rng(0).random(5000)
    from_file, from_text = (exprc.jit(each) for each in (function, without_source(inspect.getsource(function), np=np)))
    expected, found = from_file.explain(x, 0.1), from_text.explain(x, 0.1)
    assert found.level == expected.level == "replay"
    assert [kernel.form for kernel in found.kernels] == [kernel.form for kernel in expected.kernels] != []
    np.testing.assert_allclose(from_text(x, 0.1), function(x, 0.1), rtol=1e-12)
