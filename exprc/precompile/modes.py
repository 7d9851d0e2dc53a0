"""Finds the layers that an anchored call can reach, and takes them through training and evaluation mode."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from exprc import ComputeEngine
from exprc.nn import Module
from exprc.nn.members.references import functions_of
from exprc.nn.module import modules
from exprc.tracing.jit import Jitted
from exprc.tracing.python.visibility import is_seen, is_seen_module

# Up to this many models have their modes tried in every combination, as a student and a teacher need.
MOST_MODELS_MIXED = 3


def models_within_reach(*starts: Any) -> list[Module]:
    """Return the layers that these objects are, hold or capture, without those that are part of another.

    A frozen model is left out, since it has only one mode.
    """
    seen, waiting = dict[int, Any](), list(starts)
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            waiting += _referents(value)
    layers = [value for value in seen.values() if issubclass(type(value), Module) and not value.__exprc_frozen__]
    models, covered = [], set[int]()
    for layer in sorted(layers, key=lambda layer: len(modules(layer)), reverse=True):
        if id(layer) not in covered:
            models.append(layer)
            covered.update(map(id, modules(layer)))
    return models


def _referents(value: Any) -> list[Any]:
    """Return the objects that a value refers to.

    Of a Python module's contents, only those count that a function names, and only if `jit` would see into that
    function. The walk would otherwise cover the whole process. An engine is passed over too, since its caches lead to
    all that has run on it.
    """
    if issubclass(type(value), ModuleType | FrameType | ComputeEngine) or _is_namespace_of_library(value):
        return []
    if type(value) is Jitted:  # Its replays would lead to whole namespaces.
        return [value._function]
    if type(value) is not FunctionType:
        return gc.get_referents(value)
    found = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if not is_seen(value) or str(value.__globals__.get("__name__")).partition(".")[0] == "exprc":
        return found
    names = sorted(_names(value.__code__))
    # `sys.modules` is where an `import` inside the function looks.
    namespaces: list[dict[str, Any]] = [value.__globals__, sys.modules]
    for namespace in namespaces:
        for named in [namespace[name] for name in names if name in namespace]:
            found.append(named)
            if type(named) is ModuleType and not any(vars(named) is known for known in namespaces):
                namespaces.append(vars(named))
    return found


def _is_namespace_of_library(value: Any) -> bool:
    """A compiled function, such as one of NumPy's, refers to all of its module's contents."""
    if type(value) is not dict or "__spec__" not in value:
        return False
    return not is_seen_module(str(value.get("__name__")), str(value.get("__file__")))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def other_modes(models: Sequence[Module]) -> Iterator[str]:
    """Put the models in each mode but the one they are in, and yield its name. Use this within `keeping_modes`."""
    if len(models) <= MOST_MODELS_MIXED:
        choices = list(itertools.product((True, False), repeat=len(models)))
    else:
        choices = [(True,) * len(models), (False,) * len(models)]
    given = _modes(models)
    for choice in choices:
        for model, mode in zip(models, choice, strict=True):
            model.train(mode)  # A layer may override this, so the outcome is looked at.
        if _modes(models) != given:
            yield " and ".join(dict.fromkeys(map(_mode_name, choice)))
    yield from _one_class_against_the_rest(models)


def _one_class_against_the_rest(models: Sequence[Module]) -> Iterator[str]:
    """Put each class of layer in the other mode than the rest, as with a frozen BatchNorm or Dropout left on."""
    layers = [layer for model in models for layer in modules(model) if not layer.__exprc_frozen__]
    kinds = [kind for kind in dict.fromkeys(map(type, layers)) if _reads_mode(kind)]
    readers = [layer for layer in layers if type(layer) in kinds]
    tried = {(mode,) * len(readers) for mode in (True, False)}
    for kind, mode in itertools.product(kinds, (True, False)):
        for model in models:
            model.train(mode)
        for layer in readers:
            if type(layer) is kind:
                layer.train(not mode)
        if (mixture := tuple([layer.training for layer in readers])) not in tried:
            tried.add(mixture)
            yield f"{kind.__name__}'s {_mode_name(not mode)}"


def _reads_mode(kind: type) -> bool:
    """Return whether any method of a layer's class names the attribute `training`."""
    for base in kind.__mro__:
        if base is Module:
            continue
        for attribute in vars(base).values():
            if any("training" in _names(function.__code__) for function in functions_of(attribute)):
                return True
    return False


def _mode_name(is_training: bool) -> str:
    return "training" if is_training else "eval"


@contextlib.contextmanager
def keeping_modes(models: Sequence[Module]) -> Iterator[None]:
    """Afterwards each layer has the mode that it had, even where that is not its model's."""
    layers = [(layer, layer.training) for model in models for layer in modules(model)]
    try:
        yield
    finally:
        for layer, mode in layers:  # A layer comes before its parts, whose modes it also sets.
            if layer.training != mode:
                layer.train(mode)


def _modes(models: Sequence[Module]) -> list[bool]:
    return [layer.training for model in models for layer in modules(model)]
