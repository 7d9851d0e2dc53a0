"""Keeps what has been compiled for each *site*, which is a loop or a whole function, and finds it again."""

from __future__ import annotations

import ast
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from exprc.support.caches import BoundedCache
from exprc.tracing.nests import reads
from exprc.tracing.nests.compiling import Assumptions, CompiledNest, compile_nest
from exprc.tracing.nests.nest import Options
from exprc.tracing.nests.syntax.definitions import Definition, definition_of
from exprc.tracing.nests.values import Unsupported
from exprc.tracing.syntax import scopes
from exprc.tracing.values.proxies import to_real

MAX_SITES = 4096
MAX_VERSIONS = 16


class Wishes(NamedTuple):
    """These are the `Options` that the caller chooses."""

    may_be_handled: bool
    arrays_overlap: bool = False
    is_general: bool = False
    own_lists: frozenset[str] = frozenset()


class Version(NamedTuple):
    """A Version is a site as it was compiled, or refused, for values of certain types and sizes."""

    key: tuple[Any, ...]
    assumptions: Assumptions
    outcome: CompiledNest | Unsupported


class Site:
    def __init__(self, definition: Definition, loop: ast.For | ast.While | None) -> None:
        self.definition = definition
        self.loop = loop
        self.results_vary = False  # A replay has found that the types or shapes of its results depend on the data.
        self._versions: list[Version] = []
        self._fixes_integers = True

    def find(self, starts: Mapping[str, Any], wishes: Wishes) -> tuple[Version, list[Any]]:
        """Return the version for these variables, which is compiled if it is new, and the values of its reads."""
        key = wishes, None if self.loop else frozenset(starts)
        for version in self._versions:
            if version.key == key and (found := _values_if_alike(version.assumptions, starts)) is not None:
                if all(to_real(found[read]) == value for read, value in version.assumptions.fixed.items()):
                    return version, found
                self._fixes_integers = False
        options = Options(self._fixes_integers and not wishes.is_general, *wishes)
        assumptions, outcome, found = compile_nest(self.definition, self.loop, starts, options)
        self._versions = [version := Version(key, assumptions, outcome), *self._versions[: MAX_VERSIONS - 1]]
        return version, found

    def note_other_results(self) -> bool:
        """A replay calls this before it gives up, having run the loop in vain. It returns False."""
        self.results_vary = True
        return False


def _values_if_alike(assumptions: Assumptions, starts: Mapping[str, Any]) -> list[Any] | None:
    found: list[Any] = []
    for number, read in enumerate(assumptions.reads):
        found.append(value := reads.follow(read, found, starts))
        is_any_string = number in assumptions.any_strings and type(value) is str
        if not is_any_string and reads.signature_of(value) != assumptions.signatures[number]:
            return None
        if number not in assumptions.fixed and reads.magnitude_of(value) != assumptions.magnitudes[number]:
            return None
    return found


# These are by the identity of the code, which each entry holds, and by the position of the loop.
_sites: BoundedCache[tuple[int, int | None], tuple[types.CodeType, Site | None]] = BoundedCache(MAX_SITES)


def site_of(code: types.CodeType, namespace: dict[str, Any], position: int | None) -> Site | None:
    """Return the site of a function's loop, or with no position that of the function. None cannot be rolled at all."""
    if (entry := _sites.get((id(code), position))) is None:
        definition, site = definition_of(code, namespace), None
        if definition is not None and not definition.looks_at_its_variables:
            site = Site(definition, None if position is None else scopes.own_loops(definition.tree)[position])
        entry = _sites.keep((id(code), position), (code, site))
    return entry[1]
