"""A decompiled function does what its original does: the same results, effects, exceptions and traceback lines."""

import ast
import collections
import contextlib
import dataclasses
import random
import sys
import textwrap
import traceback
import weakref
from types import CodeType, FunctionType

import pytest

from exprc.tracing.syntax.compiling import compile_function
from exprc.tracing.syntax.decompiler.bytecode import Untranslatable
from exprc.tracing.syntax.decompiler.definition import decompile, state_machine, structured
from exprc.tracing.syntax.source import Source
from tests.stacks import marked, sweep

FILE = "<program>"

# CPython sees a string in place of each object constant, and warns where the tree calls one or compares it with `is`.
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")


def as_state_machine(code):
    return Source(state_machine(code))


def has_state_machine(code):
    with contextlib.suppress(Untranslatable):
        return state_machine(code) is not None
    return False


def recompiled(function, translate=decompile):
    source = translate(function.__code__)
    assert source is not None
    code = compile_function(source.definition, function.__code__, imported=source.imported)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def defined(source, **names):
    exec(compile(textwrap.dedent(source), FILE, "exec", dont_inherit=True), names)
    return names["f"]


def described(error):
    if error is None:
        return None
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == FILE]
    return type(error).__name__, str(error), lines, described(error.__context__), described(error.__cause__)


class World:
    """Logs all that a program does to its probes, and decides from a seed which of those operations fail."""

    def __init__(self, seed, failure_rate):
        self.log, self.random, self.failure_rate = [], random.Random(seed), failure_rate

    def effect(self, *details):
        self.log.append((repr(details), repr(sys.exc_info()[1])))
        if self.random.random() < self.failure_rate:
            raise self.random.choice([KeyError, ValueError])(len(self.log))
        return self.random.random()

    def probe(self, *arguments, **keywords):
        self.effect("probe", arguments, keywords)
        return Probe(self)


class Probe:
    def __init__(self, world):
        vars(self).update(world=world, number=len(world.log))

    def __repr__(self):
        return f"<{self.number}>"

    def __hash__(self):
        return self.number

    def __bool__(self):
        return self.world.effect("bool", self) < 0.5

    def __format__(self, specification):
        return f"{self.world.effect('format', self, specification):.2f}"

    def __iter__(self):
        count = 2 if self.world.effect("iter", self) < 0.8 else self.world.random.randrange(4)
        return (self.world.probe("next", self) for _ in range(count))

    def __exit__(self, kind, error, _):
        return self.world.effect("exit", self, described(error)) < 0.5

    def keys(self):
        return [f"key{int(self.world.effect('keys', self) * 5)}"]


def _logged(name):
    return lambda self, *arguments, **keywords: self.world.probe(name, self, *arguments, **keywords)


_METHODS = """add radd iadd mul rmul imul matmul rmatmul imatmul neg pos invert lt gt contains call enter
    getattr setattr delattr getitem setitem delitem"""
for _name in _METHODS.split():
    setattr(Probe, f"__{_name}__", _logged(_name))


def behaviour(code, seed, failure_rate):
    world = World(seed, failure_rate)
    function = FunctionType(code, {"p": world.probe, "g": Probe(world), "__name__": "program"})
    try:
        result = function(Probe(world), Probe(world))
        if hasattr(type(result), "send"):
            generator, result = result, [next(result)]
            for step in range(20):
                result.append(generator.throw(KeyError(step)) if step % 4 == 3 else generator.send(Probe(world)))
        outcome = repr(result)
    except Exception as error:
        outcome = described(error)
    return list(world.log), outcome


def assert_same_behaviour(source, seeds=range(12)):
    """Check the state machine, and the structured tree too if there is one."""
    original = defined(source, __name__="program")
    forms = [as_state_machine, *([structured] if structured(original.__code__) else [])]
    twins = [recompiled(original, form).__code__ for form in forms]
    for seed in seeds:
        failure_rate = (0, 0.03, 0.15)[seed % 3]
        expected = behaviour(original.__code__, seed, failure_rate)
        for twin in twins:
            assert behaviour(twin, seed, failure_rate) == expected, source


def function_of(body):
    return "def f(a, b):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")


BODIES = {
    "operators": "return -a + +b * ~a @ b, a < b, a in b, a not in b, a is b, a is not None, not a, not not b",
    "chained comparisons": "return a < p() < b, 1 if a < b < p() else 2",
    "boolean operators": "return p(1), a and b or p(2), p(3) if a or not b else p(4)",
    "slices": "a[1:2], a[b:, ::2] = a[:], a[..., None, 1:b:3]; del a[1:], a[b], a.x; a[1:2, b] += a[b : a or b]",
    "augmented assignment": "global g; a += b; a.x *= p(); a[p()] @= b or a; g += a; a += a if b else p(); return g",
    "a variable rebound in mid-expression": "return a + (a := p()) + a, [b, (b := a), b]",
    "swaps and unpacking": "a, b = b, a; c = d = p(); (e, h), *i = j, *k, m = a; return a, b, c, d, e, h, i, j, k, m",
    "displays": "return [a, *b, 1], (*a, b), {a, *b}, {1, 2, 3}, {a: 1, **b, 2: a}, {'x': a, 'y': b}, a in {1, 2}",
    "displays with branches": "return [*a, b or a, *b], {**a, 1: a or b, **b}, {*a, a and b, *b}, (*a, a or b)",
    "long displays": f"return [{'p(), ' * 40}], {{{'p(): a, ' * 40}}}, p({'a, ' * 40})",
    "a long sum": "return a" + " + b" * 200,
    "calls": "return p(a, k=b), a.m(b, k=1), p(*a), p(*a, k=p()), p(1, *a, k=p(), **b)",
    "merged keywords": "return p(k=a, **(a or b)), p(**a, **b)",
    "calls that span lines": "return (a\n.m(b)\n.n(\np(),\nk=a +\nb))",
    "a bad star argument": "return p(*1) if a else [*a, a or b, *1] if b else p(**1)",
    "f-strings": "return f'{a}-{b!r:>9}{a:{b}x}{a or b}{b!s}', '%s %r' % (a, b)",
    "assertions": "assert a, p(); assert not b",
    "raising": "if a: raise KeyError(1) from ValueError(2)\nif b: raise KeyError from None\nraise",
    "unbound variables": "if a: c = 1\nif b: del a\nif False: d = 1\nreturn c, a, d",
    "imports": """
        global sys
        import os.path, sys, xml.etree.ElementTree as tree
        from math import pi, e as base
        if a: from math import missing
        return os.__name__, sys.__name__, tree.__name__, pi, base
    """,
    "loops": """
        for x in a:
            for y, z in b:
                if y: break
                if z: continue
                while x:
                    if y: return z
                else: p(1)
            else: p(2)
    """,
    "comprehensions": "return [x + y for x in a if x for y in b], {x: p() for x in a}, {a for a in a}, a",
    "comprehensions that hide names": "x = p(); y = [[x for x in x] for x in a]; return x, y, [g for g in b], g",
    "comprehensions that share a variable": "return [c.x for c in a if [p() for c in b]]",
    "closures made in comprehensions": """
        made = []
        for _ in a:
            made += [lambda: (x, b) for x in a]
        return [h() for h in made], [list(x + y for y in b) for x in a]
    """,
    "generator expressions": "return list(x + b for x in a), all(x for x in a), any(x for x in b), tuple(x for x in a)",
    "nested functions": """
        @(lambda h: h)
        def inner(x: int, y=p(), *, z=a or b) -> str:
            "Its text."
            nonlocal a
            a = x
            return y, z
        return inner(1), a, inner.__annotations__, inner.__qualname__, inner.__doc__, inner.__module__
    """,
    "generators": "c = p((yield a), (yield a or b)); d = yield from (x for x in c); yield; return d",
    "a generator that never yields": "return a; yield",
    "a generator that leaks StopIteration": "yield a; raise StopIteration",
    "try statements": """
        for x in a:
            try:
                if x: return p(1)
                p([p() for _ in b])
            except KeyError as error:
                if b: continue
                for y in b: p(error)
                if a: raise
            except (ValueError, TypeError):
                raise OSError(2)
            else: p(3)
            finally:
                if p(4): break
        return error
    """,
    "a bad exception class": "try: raise KeyError\nexcept 1: pass",
    "with statements": """
        for x in a:
            with x as y, p() as (z, w):
                if y: continue
                if z: return [p() for _ in b if _]
                while w: p()
            p(1)
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_behaves_as_the_original(name):
    assert_same_behaviour(function_of(BODIES[name]))


class RandomProgram:
    EXPRESSIONS = (
        *("(@ + @)", "(@ and @)", "(@ or @)", "(@ if @ else @)", "(@ < @ < @)", "p(not @)", "p(@ is None)", "@.x"),
        *("@[@:@]", "@.m(@, k=@)", "p(*@, k=@)", "p([@, *@], {@: @})", "p(f'{a or b}{a:{b}}')", "p((lambda: a)())"),
        *("p([@ for c in a if @])", "p([(lambda: d)() for d in b])", "p(*(a + x for x in @))"),
    )
    SIMPLE = ("a = @", "c = b = @", "a, b = @, @", "a, c = @", "b += @", "a[@] += @", "a.x = @", "@", "assert @")
    LEAVING = ("return @", "return", "raise", "raise KeyError(@)")
    COMPOUND = (
        *(("if @",), ("if @", "elif @", "else"), ("for c in @",), ("for a in @", "else"), ("while p() and @",)),
        *(("with @",), ("with @ as b",), ("try", "finally"), ("try", "except KeyError as e"), ("try", "except")),
        ("try", "except ValueError", "except KeyError as c", "else", "finally"),
    )

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.simple = (*self.SIMPLE, "a = yield @", "yield from @") if seed % 4 == 0 else self.SIMPLE

    def filled(self, template, depth=2):
        first, *rest = template.split("@")
        return first + "".join(self.expression(depth) + text for text in rest)

    def expression(self, depth):
        if depth == 0 or self.random.random() < 0.5:
            return self.random.choice(["a", "b", "c", "g", "p()"])
        return self.filled(self.random.choice(self.EXPRESSIONS), depth - 1)

    def lines(self, depth, in_loop=False):
        for _ in range(self.random.randint(1, 2)):
            if depth == 0 or self.random.random() < 0.25:
                yield self.filled(self.random.choice(self.simple))
                continue
            for header in self.random.choice(self.COMPOUND):
                yield self.filled(header) + ":"
                yield from ("    " + x for x in self.lines(depth - 1, in_loop or header.startswith(("for", "while"))))
        if self.random.random() < 0.25:
            yield self.filled(self.random.choice(self.LEAVING + ("break", "continue") * 3 * in_loop))


@pytest.mark.parametrize("seed", marked(sweep, range(40), but=range(15)))
def test_random_programs_behave_as_their_originals(seed):
    source = function_of("\n".join(["c = p()", *RandomProgram(seed).lines(3)]))
    if sys.version_info >= (3, 14) and not has_state_machine(defined(source).__code__):
        pytest.skip("CPython 3.14 leaves some truth tests of nested `and` and `or` out of the exception table")
    assert_same_behaviour(source, range(6))


def test_a_branch_among_merged_keywords_has_only_a_structured_translation():
    function = defined("def f(a): return dict(**a, k=a or 1)")
    assert not has_state_machine(function.__code__)
    assert recompiled(function)({}) == {"k": 1}


def test_parameters_keep_their_kinds():
    function = defined("def f(a, /, b=2, *c, d, e=5, **h): return a, b, c, d, e, h")
    assert recompiled(function)(1, d=4, a=6) == (1, 2, (), 4, 5, {"a": 6})


def test_free_variables_stay_shared():
    count = 0

    def increment():
        nonlocal count
        count += 1

    recompiled(increment)()
    assert count == 1


def test_super_finds_its_class_and_instance():
    class Child(dict):
        def get(self, key):
            return super().get(key), super().__len__, super(Child, self).get(key)  # noqa: UP008

    child = Child(key=1)
    assert recompiled(Child.get)(child, "key") == child.get("key")


def test_a_variable_named_super_is_called_as_written():
    assert recompiled(defined("def f(super): return super()"))(list) == []


def test_assertions_that_pytest_rewrote_keep_their_explanations():
    def check(value):
        assert value + 1 == 3

    recompiled(check)(2)
    with pytest.raises(AssertionError, match=r"\(1 \+ 1\) == 3"):
        recompiled(check)(1)


def test_generated_constructors_work():
    point = dataclasses.make_dataclass("Point", ["x", ("y", list, dataclasses.field(default_factory=list))])
    recompiled(point.__init__)(made := object.__new__(point), 1)
    assert made == point(1, [])
    pair = collections.namedtuple("Pair", "x y")
    assert recompiled(pair.__new__)(pair, 1, y=2) == (1, 2)


def test_the_code_of_a_generator_expression_can_be_decompiled_itself():
    outer = defined("def f(a): return (x * 2 for x in a if x)")
    inner = next(x for x in outer.__code__.co_consts if isinstance(x, CodeType))
    assert list(recompiled(FunctionType(inner, {}))(iter([0, 1, 2]))) == [2, 4]


def test_straight_code_comes_out_as_it_was_written():
    lines = ["c = a[1:, 0] * b.m(1, k=2)", "c += a", "return (c, [*a])"]
    definition = state_machine(defined(function_of("\n".join(lines))).__code__)
    assert [ast.unparse(x) for x in definition.body] == lines


@pytest.mark.parametrize(
    "body",
    [
        "return (new() if a else b).real, count()",
        "new(new() or b); return count()",
        "c, d = new(), new(); c = d = None; return count()",
        "for c in [new(), new()]: c = None\nreturn count()",
        "[0 for c in [new()]]; return count()",
        "try: new(new(), a and 1 / 0)\nexcept ZeroDivisionError: return count()",
        "def waiting(): yield new() or b\nc = again(waiting)(); next(c); return count()",
    ],
)
@pytest.mark.parametrize("translate", [decompile, as_state_machine])
def test_temporaries_die_when_the_stack_would_drop_them(body, translate):
    alive = weakref.WeakSet()

    class Tracked:
        real = 0

        def __init__(self, *_):
            alive.add(self)

    function = defined(function_of(body), new=Tracked, count=alive.__len__, again=lambda x: recompiled(x, translate))
    assert recompiled(function, translate)(1, 2) in (0, (0, 0))


@pytest.mark.parametrize(
    "source",
    [
        "async def f(): pass",
        "def f():\n class C: pass",
        "def f(a):\n match a:\n  case [b]: return b",
        "def f():\n try: g()\n except* KeyError: pass",
        "def f(): return locals()",
        "def f(): return super().x",
    ],
)
def test_code_without_an_exact_translation_gives_none(source):
    assert decompile(defined(source).__code__) is None
