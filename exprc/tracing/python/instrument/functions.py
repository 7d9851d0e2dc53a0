"""A function's twin is its code with a hook for each operation. It has the same closure, name, file and lines."""

import inspect
from types import CodeType, ModuleType
from typing import Any

from exprc.support.caches import BoundedCache
from exprc.tracing.python.instrument.expressions import Unsupported
from exprc.tracing.python.instrument.statements import StatementRewriter
from exprc.tracing.syntax.compiling import compile_function
from exprc.tracing.syntax.source import Source, find_source

MAX_TWINS = 4096
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR

# By the identity of the original, which the entry keeps alive. Equal code objects may come from different files.
_twins: BoundedCache[int, tuple[CodeType, CodeType | None]] = BoundedCache(MAX_TWINS)


def twin_of(code: CodeType, namespace: dict[str, Any], hooks: ModuleType) -> CodeType | None:
    """None if the code cannot be rewritten. `namespace` has its globals."""
    entry = _twins.get(id(code)) or _twins.keep(id(code), (code, _rewritten(code, namespace, hooks)))
    return entry[1]


def _rewritten(code: CodeType, namespace: dict[str, Any], hooks: ModuleType) -> CodeType | None:
    if code.co_flags & _ASYNCHRONOUS:
        return None
    try:
        source = find_source(code, namespace) or _from_bytecode(code)
        definition = StatementRewriter(source, code, hooks).function()
        twin = compile_function(definition, code, source.class_name, source.imported)
    except (Unsupported, SyntaxError, RecursionError):  # the last two are CPython's limits on nesting
        return None
    return twin if twin.co_freevars == code.co_freevars else None


def _from_bytecode(code: CodeType) -> Source:
    from exprc.tracing.syntax.decompiler.definition import decompile  # late, so that programs with source start sooner

    if (definition := decompile(code)) is None:
        raise Unsupported("bytecode without an exact translation")
    return Source(definition)
