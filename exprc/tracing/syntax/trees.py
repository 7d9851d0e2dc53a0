"""Gives a function's syntax tree, from its source if that is current, and else from its bytecode."""

from types import CodeType
from typing import Any

from exprc.support.caches import BoundedCache
from exprc.tracing.syntax.source import Source, find_source

MAX_CACHED = 4096

# Each entry has the code and its tree. It is by identity, because equal code objects may come from different files.
_cache: BoundedCache[int, tuple[CodeType, Source | None]] = BoundedCache(MAX_CACHED)


def source_of(code: CodeType, namespace: dict[str, Any]) -> Source | None:
    """Return the tree, or None if the bytecode has no exact translation. `namespace` has the code's globals."""
    entry = _cache.get(id(code)) or _cache.keep(id(code), (code, find_source(code, namespace) or _from_bytecode(code)))
    return entry[1]


def _from_bytecode(code: CodeType) -> Source | None:
    # This import is late, so that programs with source start sooner.
    from exprc.tracing.syntax.decompiler.definition import decompile

    return decompile(code)
