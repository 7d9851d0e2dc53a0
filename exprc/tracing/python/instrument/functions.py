"""Compiles and caches the instrumented copy of a function's code, which has the same closure, name, file and lines."""

import inspect
from types import CodeType, ModuleType
from typing import Any

from exprc.support.caches import BoundedCache
from exprc.tracing.python.instrument.expressions import Unsupported
from exprc.tracing.python.instrument.statements import StatementRewriter
from exprc.tracing.syntax.compiling import compile_function
from exprc.tracing.syntax.trees import source_of

MAX_CACHED = 4096
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Each entry has the original and its copy. It is by identity, because equal code objects may come from different files.
_cache: BoundedCache[int, tuple[CodeType, CodeType | None]] = BoundedCache(MAX_CACHED)


def instrumented_code(code: CodeType, namespace: dict[str, Any], hooks: ModuleType) -> CodeType | None:
    """Return the instrumented copy, or None if the code cannot be rewritten. `namespace` has its globals."""
    entry = _cache.get(id(code)) or _cache.keep(id(code), (code, _rewritten(code, namespace, hooks)))
    return entry[1]


def _rewritten(code: CodeType, namespace: dict[str, Any], hooks: ModuleType) -> CodeType | None:
    if code.co_flags & _ASYNCHRONOUS:
        return None
    try:
        if (source := source_of(code, namespace)) is None:
            return None
        definition = StatementRewriter(source, code, hooks).function()
        rewritten = compile_function(definition, code, source.class_name, source.imported)
    except (Unsupported, SyntaxError, RecursionError):  # The last two are CPython's limits on nesting.
        return None
    return rewritten if rewritten.co_freevars == code.co_freevars else None
