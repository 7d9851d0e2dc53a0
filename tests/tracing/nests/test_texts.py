"""Strings that a serial kernel reads character by character."""

from unittest import mock

import numpy as np

from exprc import CpuEngine, jit
from exprc.tracing.loops import sites
from tests.tracing.nests.checks import assert_same_as_python, check


def common_length(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), int)
    for i, letter in enumerate(a):
        for j in range(len(b)):
            table[i + 1, j + 1] = table[i, j] + 1 if letter == b[j] else max(table[i, j + 1], table[i + 1, j])
    return table


def test_other_strings_take_the_same_kernel():
    jitted = check(common_length, "a stitch in time saves nine", "naïve 🙂 \ud800 listeners see it")
    with mock.patch.object(sites, "compile_nest", side_effect=AssertionError):
        check(common_length, "all that glitters is not gold", "still waters run deep", jitted=jitted)
    assert_same_as_python(common_length, lambda: ("", "x" * 300))


def test_a_long_string_is_not_copied_on_each_call_for_a_few_characters():
    def end_of_word(text, position):
        while text[position] != " ":
            position += 1
        return position

    engine, text = CpuEngine(), ("a" * 1999 + " ") * 2000
    jitted = jit(end_of_word, engine=engine)
    assert [jitted(text, start) for start in range(1000, 1012)] == [1999] * 12
    assert 0 < engine.stats().launches <= 4  # The function and its loop each have two kernels, which each try once.


def test_characters_are_compared_counted_and_kept():
    def survey(text):
        counts, kept, previous, score = {"e": 100}, [], "", 0
        for letter in reversed(text):
            counts[letter] = counts.get(letter, 0) + 1
            if letter in "aeiou" or (letter != previous and letter < "c"):
                kept.append(letter)
            score, previous = score + ord(letter) - ord("a") + ("ACGT"[score % 4] == "G"), letter
        return list(counts.items()), kept, score, previous

    check(survey, "a bee in the bonnet, " * 20)


def test_python_raises_at_the_end_of_a_string():
    def skips(text):
        position = 0
        for letter in text:
            position += 1 + (text[position] == letter)
        return position

    check(skips, "ab" * 200, resumes=True, jitted=jit(skips))
