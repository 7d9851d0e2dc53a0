"""Dicts and sets inside serial kernels."""

import numpy as np
import pytest

from tests.tracing.nests.checks import assert_same_as_python, check

KEYS = np.random.default_rng(0).integers(-40, 40, 300)


def counts(keys):
    seen = {}
    for key in keys:
        seen[key] = seen.get(key, 0) + 1
        if int(key) << 40 in seen:
            seen[key] += 0.5
    busiest = 0
    for key, count in seen.items():
        busiest = max(busiest, count * key)
    return list(seen.items()), busiest, sum(seen.values()), len(seen), max(seen, key=seen.get)


def walks(keys):
    place, visited, returns = (0, 0), {(0, 0)}, 0
    for key in keys:
        place = place[0] + int(key) % 3 - 1, place[1] + int(key) % 2
        returns += place in visited or key in {1, 2, 3}
        visited.add(place)
    return visited, {"returns": returns, "share": returns / len(keys)}


@pytest.mark.parametrize("function", [counts, walks])
def test_a_table_holds_what_pythons_would(function):
    check(function, KEYS)


def test_a_table_is_one_object_in_pythons_order():
    def twice(keys):
        table, members = {}, set()
        for key in keys:
            table[int(key)] = key
            members.add(int(key) * 8)
        return table, table, members

    (first, second, members), (expected, _, expected_members) = check(twice, KEYS)(KEYS), twice(KEYS)
    assert first is second
    assert (list(first.items()), list(members)) == (list(expected.items()), list(expected_members))


def test_a_list_is_extended_by_the_keys_of_a_dict():
    def distinct(keys):
        table, found = {}, [-1]
        for position, key in enumerate(keys):
            table[int(key) % 3] = position
        found.extend(table)
        found.extend(found)
        return found

    check(distinct, KEYS)


def misses_a_key(keys):
    table = {0: 1}
    for position in range(len(keys)):
        table[position + 1] = table[position if position < 200 else -1]
    return table


def overflows_on_the_way(keys):
    table, total = {}, 1
    for key in keys:
        table[int(key)] = 7
    for key, value in table.items():
        total = total * value + key
    return total


@pytest.mark.parametrize("function", [misses_a_key, overflows_on_the_way])
def test_python_carries_on_with_the_table_so_far(function):
    check(function, KEYS, resumes=True)


def grows_while_it_is_gone_through(keys):
    table = {0: 0}
    for _ in keys:
        for key in table:
            table[key + 1] = 0


def has_equal_keys_of_two_types(keys):
    table = {}
    for key in keys:
        table[int(key)] = table.get(float(key), 0) + 1
    return list(table.items())


@pytest.mark.parametrize("function", [grows_while_it_is_gone_through, has_equal_keys_of_two_types])
def test_other_tables_are_left_to_python(function):
    assert_same_as_python(function, lambda: (KEYS,))
