"""Reads and assigns global variables and those of outer functions, and carries out imports.

Instrumented code names a variable of an outer function by `closing`, a lambda that closes over only that variable. That
is the one way to get hold of the variable's cell.
"""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING, Any

from exprc.tracing.effects import Namespace
from exprc.tracing.values.introspection import MISSING, cell_value
from exprc.tracing.values.proxies import ReplayConstant, to_real

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def load_global(tracer: Tracer | None, frame: types.FrameType, name: str) -> Any:
    return read_global(tracer, frame.f_globals, frame.f_builtins, name)


def read_global(tracer: Tracer | None, names: dict[str, Any], built_in: dict[str, Any], name: str) -> Any:
    if tracer and (stored := tracer.effects.read(Namespace(names, names), name)) is not MISSING:
        return stored
    if name in names:
        return tracer.observe(names[name], "{}[{}]", names, name) if tracer else names[name]
    if tracer and tracer.effects.changes(built_in):
        tracer.barrier("it uses a built-in name after changing `builtins`")
    if name not in built_in:
        if tracer:
            tracer.abandon_recording()
        raise NameError(f"name '{name}' is not defined", name=name)
    if tracer is None:
        return built_in[name]
    tracer.guard("{} not in {}", name, names)
    return tracer.observe(built_in[name], "{}[{}]", ReplayConstant(built_in), name)


def cell_of(closing: types.FunctionType) -> types.CellType:
    assert closing.__closure__ is not None
    return closing.__closure__[0]


def _outside_namespace(tracer: Tracer | None, cell: types.CellType) -> Namespace | None:
    """Return the cell as a namespace if it is outside state, and None if it is a variable of this call."""
    if tracer is None or id(cell) not in tracer.outside_cells:
        return None
    _, function, position = tracer.outside_cells[id(cell)]
    return Namespace(cell, function, f"{{}}.__closure__[{position}]")


def load_cell(tracer: Tracer | None, closing: types.FunctionType) -> Any:
    cell = cell_of(closing)
    namespace = _outside_namespace(tracer, cell)
    if tracer and namespace and (stored := tracer.effects.read(namespace, "cell_contents")) is not MISSING:
        return stored
    if (value := cell_value(cell)) is MISSING:
        if tracer:
            tracer.abandon_recording()
        return closing()  # This raises Python's own error for an unbound variable.
    if tracer and namespace:
        return tracer.observe(value, f"{namespace.path}.cell_contents", namespace.owner)
    return value if tracer else to_real(value)


def store_cell(tracer: Tracer | None, closing: types.FunctionType, value: Any) -> None:
    cell = cell_of(closing)
    namespace = _outside_namespace(tracer, cell)
    if tracer is None or namespace is None:
        cell.cell_contents = value if tracer else to_real(value)
        return
    tracer.observe(cell, namespace.path, namespace.owner)
    tracer.effects.add(namespace, "cell_contents", setattr, cell, "cell_contents", value)
    # Unseen code may have made this closure around a variable of a running frame, which reads it without any hook.
    if tracer.has_run_unseen_code:
        tracer.barrier("it assigns to a variable of an outer function")


def imported(
    tracer: Tracer | None, frame: types.FrameType, module: str | None, level: int, name: str, is_renamed: bool
) -> Any:
    """Return what `import name` binds, or with a module what `from module import name` does.

    Importing a module that is loaded already is only a read. Any other import is unseen code.
    """
    loaded = sys.modules.get(name if module is None else module) if not level else None
    is_ready = type(loaded) is types.ModuleType and not getattr(loaded.__spec__, "_initializing", False)
    if tracer and is_ready and (module is None or name in vars(loaded)):
        bound_module = name if is_renamed else name.partition(".")[0]  # `import a.b` binds `a`.
        key = bound_module if module is None else module
        found = tracer.observe(sys.modules[key], "{}[{}]", ReplayConstant(sys.modules), key)
        return found if module is None else tracer.attribute(found, name)
    arguments = frame.f_globals, module, level, name, is_renamed
    return tracer.run_unseen(f"it imports {name}", _import, *arguments) if tracer else _import(*arguments)


def _import(names: dict[str, Any], module: str | None, level: int, name: str, is_renamed: bool) -> Any:
    if module is None:
        package = __import__(name, names)
        return sys.modules[name] if is_renamed else package
    source = __import__(module, names, None, (name,), level)
    submodule = sys.modules.get(f"{source.__name__}.{name}", MISSING)
    found = getattr(source, name, submodule)
    if found is MISSING:
        raise ImportError(f"cannot import name '{name}' from '{source.__name__}'", name=source.__name__)
    return found
