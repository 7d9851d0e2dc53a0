"""Writes a random function with loops from a seed, with the scripts that prepare each of its calls."""

import contextlib
import io
import random
import re
import textwrap
import warnings
from pathlib import Path

from tests.random_programs.loops import grammar
from tests.random_programs.programs import Program

PRELUDE = Path(__file__).with_name("prelude.py").read_text("utf-8")
_PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")

ARRAYS_EVERY = 4  # One seed in so many gives a loop over whole arrays.
LENGTHS = [2, 3, 5, 8, 8, 9, 17, 20, 20, 33]
LARGE_SHAPES = [(4200,), (5000,), (70, 64), (66, 65)]
LAYOUTS = ["C"] * 5 + ["F", "strided", "reversed"]
_MOST_TRIES = 12
_MOST_EXPANSIONS = 3  # Below this depth, an expression takes the first choice of each rule, which is its simplest.
_LEAVES = ("int", "float", "complex", "test", "array")
_FRAME = """\
@jit
def program(a, b, g, p, k, x, items):
{body}
entry, receiver = with_own_random_state(program), ()
"""


class LoopProgram(Program):
    """Each of its operations has the bits of Python's own, whatever the values are."""

    @property
    def source(self) -> str:
        return PRELUDE + self.definition

    def __str__(self) -> str:
        numbered = enumerate(self.definition.splitlines(), PRELUDE.count("\n") + 1)
        lines = [f"# Seed {self.seed}. It follows loops/prelude.py.", *[f"{x:<100}  # line {n}" for n, x in numbered]]
        return "\n".join(lines + [f"{script}\nentry(*arguments)" for script in self.scripts])


def is_over_arrays(seed: int) -> bool:
    return seed % ARRAYS_EVERY == ARRAYS_EVERY - 1


def generate(seed: int) -> Program:
    return _Generator(seed).program()


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


class _Generator:
    """Draws one program. Each has only a few of the features, so that most keep to what compiles."""

    def __init__(self, seed: int) -> None:
        self.seed, self.random, self.is_over_arrays = seed, random.Random(seed), is_over_arrays(seed)
        self.features = {"", *self.random.sample(grammar.FEATURES, self.random.randint(2, 6))}
        self.rules, self.starts, self.results = (
            (grammar.ARRAY_RULES, grammar.ARRAY_STARTS, grammar.ARRAY_RESULTS)
            if self.is_over_arrays
            else (grammar.SCALAR_RULES, grammar.STARTS, grammar.RESULTS)
        )
        self.counters: list[str] = []  # These belong to the loops around the present statement.
        self.items: list[str] = []

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def program(self) -> Program:
        scripts = self.scripts()
        may_raise = self.chance(0.3 if "errors" in self.features else 0.05)
        for _ in range(_MOST_TRIES):
            definition = _FRAME.format(body=_indented(self.body()))
            if may_raise or not _raises(definition + scripts[0]):
                break
        return LoopProgram(self.seed, definition, scripts, has_source=True, rounds_its_result=False)

    # The function.

    def body(self) -> str:
        parts = [self.expand(text) for feature, text in self.starts.items() if feature in self.features]
        has_other_code = self.chance(0.45)
        for _ in range(1 + self.chance(0.2)):
            parts += [self.expand("$around")] * (has_other_code and self.chance(0.7))
            parts.append(self.guarded(self.loop()) if self.chance(0.12) else self.loop())
        parts += [self.expand("$around")] * (has_other_code and self.chance(0.7))
        results = [text for feature, text in self.results.items() if feature in self.features]
        results += [name for name in ("i0", "late") if self.chance(0.15) and f"{name} " in "".join(parts)]
        return "\n".join([*parts, f"return {', '.join(results)}"])

    def guarded(self, loop: str) -> str:
        handler = self.random.choice(["except (IndexError, ArithmeticError, ValueError):", "finally:"])
        return f"try:\n{_indented(loop)}\n{handler}\n{_indented(self.expand('$simple'))}"

    def loop(self) -> str:
        depth, outer_items = len(self.counters), self.items
        counter, item = f"i{depth}", f"item{depth}"
        head = self.expand(self.choose("head").replace("$counter", counter).replace("$item", item))
        self.counters.append(counter)
        self.items = outer_items + [item] * (item in head)
        text = f"{head}\n{self.block(self.random.randint(1, 4))}"
        self.counters.pop()
        self.items = outer_items
        return f"{text}\nelse:\n{self.block(1, may_jump=bool(self.counters))}" if self.chance(0.15) else text

    def block(self, count: int, may_jump: bool = True) -> str:
        return _indented("\n".join(self.statement(may_jump) for _ in range(count)))

    def statement(self, may_jump: bool) -> str:
        deepest, nesting = (2, 0.06) if self.is_over_arrays else (3, 0.2)
        if may_jump and len(self.counters) < deepest and self.chance(nesting / len(self.counters)):
            return self.loop()
        if may_jump and self.chance(0.15):
            jump = self.random.choice(["break", "break", "continue", "continue", "return $early"])
            return self.expand(f"if $test:\n    {jump}")
        if self.chance(0.15):
            text = f"{self.expand('if $test:')}\n{self.block(self.random.randint(1, 2), may_jump)}"
            return f"{text}\nelse:\n{self.block(1, may_jump)}" if self.chance(0.5) else text
        return self.expand("$simple")

    def choose(self, rule: str) -> str:
        """A choice that needs a feature is the likelier, since a program has few of those."""
        choices, weights = [], []
        for choice in self.rules[rule]:
            needs, text = re.fullmatch(r"(?:\[([a-z ]+)\] )?(.*)", choice, re.DOTALL).groups("")
            if self.features.issuperset(needs.split()):
                choices.append(text)
                weights.append(2 if needs else 1)
        return self.random.choices(choices, weights)[0]

    def expand(self, template: str, depth: int = 0) -> str:
        def replacement(match: re.Match[str]) -> str:
            match match[1]:
                case "seed":
                    return str(self.random.randrange(1000))
                case "i":
                    return self.random.choice(self.counters or ["k"])
                case "item_or_counter":
                    return self.random.choice(self.items or self.counters or ["k"])
                case rule if rule in _LEAVES and depth >= _MOST_EXPANSIONS:
                    return self.expand(self.rules[rule][0], depth)
                case rule:
                    return self.expand(self.choose(rule), depth + 1)

        return re.sub(r"\$([a-z_]+)", replacement, template)

    # The calls.

    def form(self) -> tuple[tuple[int, ...], str, str]:
        dtypes = ["float64"] * 5 + ["float32", "int64"]
        dtypes += ["float32", "int32", "int16"] * 2 * ("narrow" in self.features)
        dtypes += ["complex128", "complex128", "complex64"] * ("complex" in self.features)
        shape = self.random.choice(LARGE_SHAPES) if self.is_over_arrays else (self.random.choice(LENGTHS),)
        return shape, self.random.choice(dtypes), self.random.choice(LAYOUTS)

    def arguments(self, form: tuple[tuple[int, ...], str, str], pair: str, k: int, x: str) -> str:
        length = 12 if self.is_over_arrays else form[0][0]
        lines = [
            f"form = {form}",
            f"arguments = ({pair}, array($seed, ({length}, 6)), indices($seed, {length}), {k}, {x}, [2, 0.5, {k}])",
        ]
        return self.expand("\n".join(lines + ["model.field = array($seed, *form)"] * self.is_over_arrays))

    def pair(self) -> str:
        pairs = {
            "array($seed, *form), array($seed, *form)": 14,
            "*[array($seed, *form)] * 2": 1,
            "same := array($seed, *form), same[::-1]": 1,
            "*overlapping($seed, *form)": 1,
        }
        return self.random.choices(list(pairs), list(pairs.values()))[0]

    def scripts(self) -> tuple[str, ...]:
        """Most calls differ from the one before only in their arrays' values, so that a replay can follow."""
        form, pair, k, x = self.form(), self.pair(), self.random.randint(2, 9), "0.75"
        scripts = [self.expand("reset($seed)\n") + self.arguments(form, pair, k, x)]
        for _ in range(self.random.randint(3, 4)):
            if self.chance(0.2):
                shape, *rest = self.form()
                form = (shape, *rest) if self.chance(0.3) else (shape, *form[1:])
            pair = self.pair() if self.chance(0.25) else pair
            k = self.random.randint(0, 12) if self.chance(0.3) else k
            x = self.random.choice(["-2.5", "0.0", "1.25", "3", "np.float32(2)"]) if self.chance(0.2) else x
            changes = self.random.sample(grammar.CHANGES, 3 * ("outside" in self.features and self.chance(0.6)))
            scripts.append(self.expand("\n".join([*changes, ""])) + self.arguments(form, pair, k, x))
        return tuple(scripts)


def _raises(source: str) -> bool:
    """Returns whether the first call raises in plain Python."""
    names = {"__name__": "trial", "jit": lambda function: function}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        exec(_PRELUDE_CODE, names)
        exec(source, names)
        try:
            names["entry"](*names["arguments"])
        except Exception:
            return True
    return False
