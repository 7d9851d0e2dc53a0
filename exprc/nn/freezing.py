"""This module makes models for inference, whose parameters and buffers are constants."""

import copy
import weakref
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

from exprc.dsl import Tensor, TensorRef, freeze_tensor
from exprc.errors import ArgumentError, DTypeError
from exprc.nn.members.references import captured_by
from exprc.nn.members.search import Holder, Search
from exprc.nn.module import Module, modules, named_tensors

__traceable__ = False  # These functions copy real tensors.

Model = TypeVar("Model", bound=Module)

_watched: "weakref.WeakSet[Tensor]" = weakref.WeakSet()  # These tensors have their finalizer.


def freeze(model: Model) -> Model:
    """Return a copy of the model in evaluation mode, whose parameters and buffers are constants.

    What depends on those alone is computed once, and each weight is laid out once for the product that reads it. To
    write to one, or to differentiate by one, is an error. `model` itself stays as it was.
    """
    if not isinstance(model, Module):
        raise DTypeError("not-a-layer", f"freeze takes an nn.Module, not {type(model).__name__}.")
    originals = {id(x.data): name for name, x in named_tensors(model).items() if not x.data.is_frozen}
    duplicate = _copied(model)
    for value in Search(duplicate).reached():
        if isinstance(value, TensorRef) and id(value.data) in originals:
            raise ArgumentError(
                "hidden-parameter",
                f"a copy of this {type(model).__name__} would still use the original's {originals[id(value.data)]}. "
                "Reach it through the model's attributes, and not through a global, a class or a __deepcopy__.",
            )
    _give_back_when_dropped(model)
    return freeze_in_place(duplicate)


def freeze_in_place(model: Model, prepare: bool = True) -> Model:
    """Freeze a model without copying it. Nothing else may hold its tensors' memory, as after loading it.

    `prepare` is that of `freeze_tensor`. Serving does without, so that it starts from the built-in registry.
    """
    for module in modules(model.eval()):
        object.__setattr__(module, "__exprc_frozen__", True)
    for reference in named_tensors(model).values():
        freeze_tensor(reference.data, prepare=prepare)
    _give_back_when_dropped(model)
    return model


def _give_back_when_dropped(model: Module) -> None:
    """Keep the CPU's pool from holding on to a dropped model's memory, which nothing is likely to ask for again.

    A finalizer runs before its own tensor's memory is freed, and so gives back that of the tensors before it.
    """
    for tensor in model.state_dict().values():
        if tensor.engine.device().value == "cpu" and tensor not in _watched:
            _watched.add(tensor)
            weakref.finalize(tensor, tensor.engine.release_idle_pool_blocks).atexit = False


def _copied(model: Model) -> Model:
    """Return a deep copy whose functions, unlike those of `copy.deepcopy`, refer to the copy's own parts."""
    search = Search(model)
    members = {id(member.value) for member in search.found}

    def leads_to_member(value: Any) -> bool:
        stand_in = Holder()
        vars(stand_in)["value"] = value
        return id(value) in members or not members.isdisjoint(map(id, Search(stand_in).reached()))

    def in_copy(value: Any) -> Any:
        return copy.deepcopy(value, memo) if leads_to_member(value) else memo.get(id(value), value)

    functions = [x for x in search.reached() if type(x) is FunctionType]
    functions = [x for x in functions if any(leads_to_member(value) for _, value in captured_by(x))]
    # A function may capture itself, so its copy is made with empty cells, which are filled last.
    cells = {id(cell): (cell, CellType()) for function in functions for cell in function.__closure__ or ()}
    # Unlike `deepcopy` of a tensor, this needs no kernel, which a strict engine might lack.
    tensors = {id(x.value.data): x.value.data for x in search.found if isinstance(x.value, TensorRef)}
    memo: dict[int, Any] = {key: x if x.is_frozen else x.engine.from_matrix(x) for key, x in tensors.items()}
    for function in functions:
        closure = tuple([cells[id(cell)][1] for cell in function.__closure__ or ()])
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    duplicate = copy.deepcopy(model, memo)
    for old, new in cells.values():
        with suppress(ValueError):  # It has no value yet.
            new.cell_contents = in_copy(old.cell_contents)
    for function in functions:
        twin = memo[id(function)]
        twin.__defaults__ = tuple(map(in_copy, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: in_copy(x) for name, x in (function.__kwdefaults__ or {}).items()}
        vars(twin).update({name: in_copy(x) for name, x in vars(function).items()})
    return duplicate
