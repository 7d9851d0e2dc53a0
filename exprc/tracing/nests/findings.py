"""Keeps what an attempt to compile a nest finds out too late, so that the next attempt can start from it.

The main case is what a list holds. A list is made before anything is put into it, and may go by many names. So its type
belongs to the place that makes it, and lists that one variable may hold share theirs.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exprc.tracing.nests.values import Value


class Findings:
    """The findings about one nest. If they `have_changed` during an attempt, its code may be wrong, and is dropped."""

    def __init__(self) -> None:
        self._by_site: dict[Hashable, ListType] = {}
        self.have_changed = False
        # In these statements a call changes what an earlier part has read, so Python must not read that again.
        self.careful_statements: set[ast.stmt] = set()
        # A loop has the host draw single numbers from a `RandomState`, as it must for `randn`. Taking turns with it at
        # the lock would cost more than the kernel's own draws save, so the host makes them all.
        self.has_host_draws = False
        self.texts: set[str] = set()  # These variables hold a string whose characters are read, and so may hold any.
        # The form of an array in a list names its origins, so their numbers must last too.
        self.origins: dict[Hashable, int] = {}

    def list_type_at(self, site: Hashable) -> ListType:
        return self._by_site.setdefault(site, ListType(self)).shared


class ListType:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.item: Value | None = None  # This is the form of an item, unless none is ever stored.
        self.is_shared = False  # Such a list may be the copy of one that other code can reach.
        self.is_changed = False
        self.estimated_length: int | None = None
        self._merged_into: ListType | None = None

    @property
    def shared(self) -> ListType:
        """This is the type that stands for all those that this one has been merged with."""
        root = self
        while root._merged_into is not None:
            root = root._merged_into
        return root

    def merge_into(self, other: ListType) -> None:
        """Let the other type stand for this one. The caller must then widen its item to fit this one's."""
        self._merged_into = other
        other.is_shared |= self.is_shared
        other.is_changed |= self.is_changed
        other.estimated_length = other.estimated_length or self.estimated_length
        self.findings.have_changed = True
