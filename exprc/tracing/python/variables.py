"""Globals, closure cells and imports."""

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
    names, built_in = frame.f_globals, frame.f_builtins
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


def _outside_space(tracer: Tracer | None, cell: types.CellType) -> Namespace | None:
    if tracer is None or id(cell) not in tracer.outside_cells:
        return None
    _, function, place = tracer.outside_cells[id(cell)]
    return Namespace(cell, function, f"{{}}.__closure__[{place}]")


def load_cell(tracer: Tracer | None, closing: types.FunctionType) -> Any:
    space = _outside_space(tracer, cell := cell_of(closing))
    if tracer and space and (stored := tracer.effects.read(space, "cell_contents")) is not MISSING:
        return stored
    if (value := cell_value(cell)) is MISSING:
        if tracer:
            tracer.abandon_recording()
        return closing()  # which raises
    if tracer and space:
        return tracer.observe(value, f"{space.path}.cell_contents", space.owner)
    return value if tracer else to_real(value)


def store_cell(tracer: Tracer | None, closing: types.FunctionType, value: Any) -> None:
    space = _outside_space(tracer, cell := cell_of(closing))
    if tracer is None or space is None:
        cell.cell_contents = value if tracer else to_real(value)
        return
    tracer.observe(cell, space.path, space.owner)
    tracer.effects.add(space, "cell_contents", setattr, cell, "cell_contents", value)
    if tracer.has_run_unseen_code:  # which may have made this closure around a variable of a frame that is running
        tracer.barrier("it assigns to a variable of an outer function")


def imported(
    tracer: Tracer | None, frame: types.FrameType, module: str | None, level: int, name: str, is_renamed: bool
) -> Any:
    """What `import name` binds, or with a module `from module import name`."""
    loaded = sys.modules.get(name if module is None else module) if not level else None
    is_ready = type(loaded) is types.ModuleType and not getattr(loaded.__spec__, "_initializing", False)
    if tracer and is_ready and (module is None or name in vars(loaded)):
        key = module if module is not None else name if is_renamed else name.partition(".")[0]
        found = tracer.observe(sys.modules[key], "{}[{}]", ReplayConstant(sys.modules), key)
        return found if module is None else tracer.attribute(found, name)
    arguments = frame.f_globals, module, level, name, is_renamed
    return tracer.run_unseen(f"it imports {name}", _import, *arguments) if tracer else _import(*arguments)


def _import(names: dict[str, Any], module: str | None, level: int, name: str, is_renamed: bool) -> Any:
    if module is None:
        package = __import__(name, names)
        return sys.modules[name] if is_renamed else package
    source = __import__(module, names, None, (name,), level)
    if (found := getattr(source, name, sys.modules.get(f"{source.__name__}.{name}", MISSING))) is MISSING:
        raise ImportError(f"cannot import name '{name}' from '{source.__name__}'", name=source.__name__)
    return found
