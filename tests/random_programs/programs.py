"""Writes a random Python function from a seed, with the scripts that change its outside state between calls."""

import contextlib
import dataclasses
import io
import random
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.random_programs.grammar import CHANGES, COMPLEX_RULES, INEXACT_ON_COMPLEX, RULES, SIZED_RULES, WIDENING
from tests.systems import address_limit

PRELUDE = Path(__file__).with_name("prelude.py").read_text("utf-8")
_PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")

SHAPES = [(), (4,), (5,), (6,), (3, 3), (3, 4), (4, 4), (4, 2), (3, 2, 3), (3, 3, 3)]
# Reruns of small arrays cost more than they save, so by default only these keep a function at that level.
LARGE_SHAPES = [(70_000,), (260, 260)]
DTYPES = ["float64"] * 8 + ["float32"] * 4 + ["int64", "int64", "int32", "bool"]
COMPLEX_DTYPES = ["complex128"] * 4 + ["complex64"] * 3 + ["float64", "float32"]
COMPLEX_EVERY = 6  # One seed in so many gives a program of complex numbers.
SIZED_EVERY = 4  # One seed in so many gives a program that is called at many lengths, with an integer for `k`.
# A letter stands for a length that changes from call to call. The shortest are where broadcasting and fusion change.
SIZED_SHAPES = [("n",), ("n",), ("n", 3), (4, "n"), ("n", "n"), ("n", "m"), ("n", 1), (2, "n", 3)]
LENGTHS = [0, 1, 2, 3, 4, *range(5, 13), *range(5, 20), *range(5, 20), 33, 64]
LAYOUTS = ["C", "C", "C", "F", "strided"]

# How often each kind of statement is drawn. Half of the programs keep to what can replay.
TRACEABLE_MIX = {"$assignment": 8, "$write": 4, "$store": 4, "$traceable_block": 1.5}
FULL_MIX = TRACEABLE_MIX | {"$opaque_statement": 6, "$block": 6, "$failure": 0.6}
SIZED_MIX = {"$assignment": 10, "$write": 3, "$store": 2, "$traceable_block": 1.5}
_MOST_TRIES = 20

# Each binds `entry` to what is called, and `receiver` to what the jitted function takes before the arguments.
_FRAMES = {
    "function": """\
@jit
def program(a, b, i, k):
{body}
entry, receiver = program, ()
""",
    "method": """\
class Stepper(Model):
    @jit
    def program(self, a, b, i, k):
{body}
model = Stepper()
entry, receiver = model.program, (model,)
""",
    "closure": """\
def build(carried):
    @jit
    def program(a, b, i, k):
{body}
    def put(value):
        nonlocal carried
        carried = value
    return program, lambda: carried, put
entry, get_carried, set_carried = build(None)
receiver = ()
""",
}


@dataclass(frozen=True)
class Program:
    """A function that is decorated with the global `jit`, and one script for each call, which binds `arguments`."""

    seed: int
    definition: str
    scripts: tuple[str, ...]
    has_source: bool
    rounds_its_result: bool

    @property
    def source(self) -> str:
        return PRELUDE + self.definition

    def __str__(self) -> str:
        numbered = enumerate(self.definition.splitlines(), PRELUDE.count("\n") + 1)
        lines = [f"# Seed {self.seed}, {'with' if self.has_source else 'without'} source. It follows prelude.py."]
        lines += [f"{line:<100}  # line {number}" for number, line in numbered]
        for number, script in enumerate(self.scripts, 1):
            lines += [f"# Call {number}", script, "entry(*arguments)"]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Form:
    """All of an array but its values."""

    shape: tuple[int, ...]
    dtype: str
    layout: str

    def __str__(self) -> str:
        return f"{self.shape}, {self.dtype!r}, {self.layout!r}"


def generate(seed: int, only_float32: bool = False) -> Program:
    """With `only_float32` the program suits any GPU: it computes nothing in float64, and it has source."""
    return _Generator(seed, only_float32).program()


def _state_names(code: str) -> set[str]:
    """Returns the words of `code` that may name a part of the outside state."""
    common = {"np", "model", "self", "lambda", "array", "None", "not", "x"}
    return set(re.findall(r"[A-Za-z]+", code)) - common


def _bounded_memory():
    """A statement may broadcast a long row against a long column. That must raise, and not fill the machine."""
    return address_limit(2 << 30)


class _Generator:
    """Draws one program. It tries each statement in plain Python, and so needs no rules for shapes and dtypes."""

    def __init__(self, seed: int, only_float32: bool) -> None:
        self.seed, self.only_float32 = seed, only_float32
        self.random = random.Random(seed)
        self.frame = self.random.choice(list(_FRAMES))
        self.mix = self.random.choice([TRACEABLE_MIX, FULL_MIX])
        if only_float32:
            self.shapes, self.dtypes = SHAPES, ["float32"]
        elif self.chance(0.04):
            self.shapes, self.dtypes = LARGE_SHAPES, ["float64", "int64"]  # float32 could not add them up exactly
        else:
            self.shapes, self.dtypes = SHAPES, DTYPES
        self.is_complex = seed % COMPLEX_EVERY == COMPLEX_EVERY - 1
        if self.is_complex and self.dtypes is DTYPES:
            self.dtypes = COMPLEX_DTYPES
        elif self.is_complex:
            self.dtypes = ["complex64" if only_float32 else "complex128"]
        self.form = _Form(*map(self.random.choice, (self.shapes, self.dtypes, LAYOUTS)))
        self.is_sized = seed % SIZED_EVERY == 1 and self.shapes is SHAPES
        if self.is_sized:
            self.mix = self.random.choice([SIZED_MIX] * 4 + [FULL_MIX])
            self.pattern = self.random.choice(SIZED_SHAPES)
            self.form = self.resized(range(5, 13))
        self.variables = ["a", "b"]
        self.statements: list[str] = []
        self.failures: set[int] = set()  # the positions of the statements that are meant to raise

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def program(self) -> Program:
        arguments = self.arguments()
        self.first_script = self.expand(f"reset($seed, {self.form})\n{arguments}")
        for _ in range(self.random.randint(2, 9)):
            self.add_statement()
        rounds_its_result = self.chance(0.15)
        last = self.variables[-1]
        returns = [f"return {last}, $rounded"] if rounds_its_result else [f"return {last}, $result", "return $result"]
        for _ in range(_MOST_TRIES):
            if self.keep_if_it_runs(self.expand(self.random.choice(returns))):
                break
        definition = self.definition(self.statements)
        scripts = (self.first_script, *(self.resizing_scripts if self.is_sized else self.later_scripts)(arguments))
        has_source = self.only_float32 or self.chance(0.9)
        return Program(self.seed, definition, scripts, has_source, rounds_its_result)

    # The function.

    def add_statement(self) -> None:
        (kind,) = self.random.choices(list(self.mix), list(self.mix.values()))
        fresh = f"v{len(self.variables) - 1}"
        for _ in range(_MOST_TRIES):
            widens = kind == "$assignment" and not self.only_float32 and self.chance(0.08)
            # A block may be skipped, and a failure may come first, so they assign only to variables that exist.
            may_not_assign = kind in ("$traceable_block", "$block", "$failure")
            target = self.variable() if may_not_assign or self.chance(0.15) else fresh
            statement = self.expand(self.random.choice(WIDENING) if widens else kind, target)
            if kind == "$failure":
                self.failures.add(len(self.statements))
                self.statements.append(statement)
                return
            if self.keep_if_it_runs(statement):
                if statement.startswith(f"{fresh} ="):
                    self.variables.append(fresh)
                return

    def variable(self) -> str:
        """Favours the latest, so that statements build on each other."""
        return self.variables[-1] if self.chance(0.35) else self.random.choice(self.variables)

    def expand(self, template: str, target: str = "") -> str:
        fixed = {"p": self.variable(), "q": self.variable(), "new": target}
        fixed["model"] = "self" if self.frame == "method" else "model"

        def choose(match: re.Match[str]) -> str:
            match match[1]:
                case name if name in fixed:
                    return fixed[name]
                case "v":
                    return self.variable()
                case "seed":
                    return str(self.random.randrange(1000))
                case "array":
                    return fill(f"array($seed, {self.form})")
                case "statement":
                    kinds = [kind for kind in self.mix if "block" not in kind and kind != "$failure"]
                    return self.expand(self.random.choice(kinds), self.variable())
                case name:
                    return fill(self.random.choice(self.choices(name)))

        def fill(text: str) -> str:
            return re.sub(r"\$([a-z_]+)", choose, text)

        return fill(template)

    def choices(self, rule: str) -> list[str]:
        is_only_sized = rule == "argument" or rule not in RULES
        if self.is_sized and rule in SIZED_RULES and (is_only_sized or self.chance(0.5)):
            return SIZED_RULES[rule]
        if not self.is_complex:
            return RULES[rule]
        if rule in COMPLEX_RULES and self.chance(0.5):
            return COMPLEX_RULES[rule]
        return [choice for choice in RULES[rule] if choice != INEXACT_ON_COMPLEX]

    def definition(self, statements: list[str]) -> str:
        body = "\n".join(statements)
        for name in ("WEIGHTS", "GAIN", "COUNT", "ENABLED", "carried"):
            if re.search(rf"\b{name} [-+*]?= ", body):
                is_cell = name == "carried" and self.frame == "closure"
                body = f"{'nonlocal' if is_cell else 'global'} {name}\n{body}"
        return _FRAMES[self.frame].format(body=textwrap.indent(body, " " * (4 if self.frame == "function" else 8)))

    def keep_if_it_runs(self, statement: str) -> bool:
        """Keeps `statement` unless it makes the first call raise in plain Python."""
        earlier = [each for position, each in enumerate(self.statements) if position not in self.failures]
        code = compile(self.definition([*earlier, statement]) + self.first_script, "<trial>", "exec")
        names = {"__name__": "trial", "jit": lambda function: function}
        exec(_PRELUDE_CODE, names)
        exec(code, names)
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"), _bounded_memory():
                names["entry"](*names["arguments"])
        except Exception:
            return False
        self.statements.append(statement)
        return True

    # The calls.

    def arguments(self) -> str:
        """Returns a template for a script that binds `arguments`. Each expansion has new values in the same forms."""
        other = self.changed_form(["dtype", "layout"]) if self.chance(0.25) else self.form
        pairs = {
            f"$array, array($seed, {other})": 12,
            "*[$array] * 2": 1,
            "same := $array, np.flip(same)": 1,
            f"*overlapping($seed, {self.form})": 2 if self.form.shape else 0,
            f"$array, array($seed, {dataclasses.replace(other, shape=other.shape[1:])})": 1,
            "WEIGHTS, $array": 1,
            "$array, model.w": 1,
            "np.flip(model.state), layers[0]": 1,
        }
        (pair,) = self.random.choices(list(pairs), list(pairs.values()))
        return f"arguments = ({pair}, np.array($indices), $argument)"

    def changed_form(self, fields: list[str]) -> _Form:
        field = self.random.choice(fields)
        choices = {"shape": self.shapes, "dtype": self.dtypes, "layout": LAYOUTS}[field]
        return dataclasses.replace(self.form, **{field: self.random.choice(choices)})

    def resized(self, lengths: Sequence[int]) -> _Form:
        chosen = {letter: self.random.choice(lengths) for letter in "nm"}
        return dataclasses.replace(self.form, shape=tuple(chosen.get(each, each) for each in self.pattern))

    def resizing_scripts(self, arguments: str) -> list[str]:
        """Each has another `k`, and most have other lengths, in the arguments and in the outside state alike."""
        scripts = []
        for _ in range(self.random.randint(8, 14)):
            if self.chance(0.8):
                before, self.form = self.form.shape, self.resized(LENGTHS)
                shapes = {str(before[1:]): str(self.form.shape[1:]), str(before): str(self.form.shape)}
                arguments = re.sub(r"\([\d, ]*\)", lambda match, new=shapes: new.get(match[0], match[0]), arguments)
            scripts.append(self.expand(f"reset($seed, {self.form})\n{arguments}"))
        return scripts

    def later_scripts(self, arguments: str) -> list[str]:
        """About half of them change nothing but the arguments' values, so that a replay can follow."""
        used = _state_names("\n".join(self.statements))
        relevant = [change for change in CHANGES if used & _state_names(change)]
        scripts = []
        for _ in range(self.random.randint(3, 5)):
            lines = []
            if self.chance(0.1):
                self.form = self.changed_form(["shape", "dtype", "layout"])
                arguments = self.arguments()
                lines += [f"reset($seed, {self.form})"] if self.chance(0.85) else []
            elif self.chance(0.1):
                arguments = self.arguments()
            elif self.chance(0.45):
                lines += self.random.sample(relevant if len(relevant) > 1 and self.chance(0.85) else CHANGES, 2)
            keeps_arguments = not lines and self.chance(0.2)
            scripts.append(self.expand("\n".join([*lines, "pass" if keeps_arguments else arguments])))
        return scripts
