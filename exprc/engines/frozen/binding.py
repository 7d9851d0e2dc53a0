"""Gives the plan of a specialised graph its prepared arrays, in the place of a call's frozen arguments.

A *binding* has those arrays for one choice of frozen tensors, so a plan serves every model of the same structure. It
ends when one of those tensors is dropped or laid out anew, and so a cached plan keeps no model's memory alive.
"""

from __future__ import annotations

import marshal
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from exprc.engines.backend import Backend, Executable, Storage
from exprc.engines.frozen.storage import Contents, FrozenStorage
from exprc.ir.graph.nodes import Node
from exprc.passes.frozen.panels import Panels
from exprc.passes.frozen.specialising import Fold, Literal, Prepared

Pick: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...]]


class Folds:
    """This computes an engine's folds, and shares each result among all the bindings that have it."""

    def __init__(
        self, backend: Backend, leaf_value: Callable[[Storage], Any], compute: Callable[[list[Node]], Any]
    ) -> None:
        self._backend, self._leaf_value, self._compute = backend, leaf_value, compute
        self._results: weakref.WeakValueDictionary[Hashable, FrozenStorage] = weakref.WeakValueDictionary()

    def result(self, fold: Fold, panels: Panels | None, arguments: Sequence[Any]) -> FrozenStorage:
        """Return the fold's value for these arguments of a call. Whoever asks with the same `panels` shares it."""
        values = [leaf.value if isinstance(leaf, Literal) else arguments[leaf] for leaf in fold.leaves]
        key = fold.formula, panels, *[x.serial if type(x) is FrozenStorage else repr(x) for x in values]
        if (result := self._results.get(key)) is None:
            values = [self._leaf_value(x.dense()) if type(x) is FrozenStorage else x for x in values]
            result = self._results[key] = FrozenStorage(self._backend, self._compute([fold.formula.on(values)]))
        return result


class _Binding(NamedTuple):
    numbers: bytes  # the values of the scalar arguments that its folds read
    storages: list[Storage]  # one for each prepared array
    results: list[FrozenStorage]  # those of its folds, which `Folds` holds only weakly
    watchers: list[weakref.ref[Contents]]  # each ends the binding when its contents are gone


class Binder:
    """A Binder turns the arguments of a call into those of its specialised graph, at any of that graph's sizes."""

    def __init__(self, backend: Backend, folds: Folds, arguments: Sequence[Any], prepared: Sequence[Prepared]) -> None:
        self._backend, self._folds, self._prepared = backend, folds, prepared
        self._count = len(arguments)
        self.frozen_numbers = [number for number, x in enumerate(arguments) if type(x) is FrozenStorage]
        self._types = [(arguments[number].shape, arguments[number].dtype) for number in self.frozen_numbers]
        frozen = set(self.frozen_numbers)
        self.passed_numbers = [number for number in range(self._count) if number not in frozen]
        in_folds = {leaf for each in prepared if isinstance(each.source, Fold) for leaf in each.source.leaves}
        self._frozen, self._passed = _picker(self.frozen_numbers), _picker(self.passed_numbers)
        self._scalars = _picker([number for number in self.passed_numbers if number in in_folds])
        self._bindings: dict[tuple[int, ...], _Binding] = {}  # by the identities of the frozen storages

    def bound(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Return the arguments of the specialised graph, or None if it was not made for such frozen ones."""
        if len(arguments) != self._count:
            return None
        key = (*map(id, self._frozen(arguments)),)
        binding = self._bindings.get(key)
        try:  # Unlike `==`, this tells 0.0 from -0.0. Version 2 is the last that ignores the objects' identities.
            numbers = marshal.dumps(self._scalars(arguments), 2)
        except ValueError:
            return None
        if binding is None or binding.numbers != numbers:
            binding = self._bind(key, numbers, arguments)
        return binding and [*self._passed(arguments), *binding.storages]

    def around(self, executable: Executable) -> BoundExecutable:
        """Return an executable that takes a call's arguments, given one that takes the specialised graph's."""
        return BoundExecutable(self, executable)

    def takes(self, *frozen: Any) -> bool:
        """Return whether these frozen arguments lie already as the graph reads them, and so will not be refused."""
        if (*map(id, frozen),) in self._bindings:
            return True
        by_number = dict(zip(self.frozen_numbers, frozen, strict=True))
        read = [(source, panels) for source, panels in self._prepared if isinstance(source, int)]
        return self._fits(frozen) and all(by_number[source].contents.panels == panels for source, panels in read)

    def _fits(self, frozen: Sequence[Any]) -> bool:
        return [type(x) is FrozenStorage and (x.shape, x.dtype) for x in frozen] == self._types

    def _bind(self, key: tuple[int, ...], numbers: bytes, arguments: Sequence[Any]) -> _Binding | None:
        frozen, bindings = self._frozen(arguments), self._bindings
        if not (self._fits(frozen) and all(type(x) in (int, float) for x in self._scalars(arguments))):
            return None
        is_new = key not in bindings
        sources = [
            arguments[source] if isinstance(source, int) else self._folds.result(source, panels, arguments)
            for source, panels in self._prepared
        ]
        contents = []
        for source, each in zip(sources, self._prepared, strict=True):
            if (laid_out := source.laid_out(each.panels)) is None:
                return None
            contents.append(laid_out)
        results = [
            source for source, each in zip(sources, self._prepared, strict=True) if isinstance(each.source, Fold)
        ]
        watchers = [weakref.ref(x.contents, lambda _: bindings.pop(key, None)) for x in frozen]
        binding = bindings[key] = _Binding(numbers, [each.storage for each in contents], results, watchers)
        if is_new:  # Otherwise the pool would keep the dense arrays, and the model that was frozen, as a second copy.
            self._backend.release_idle()
        return binding


@dataclass(frozen=True, slots=True)
class BoundExecutable:
    """This is the executable of a specialised graph. It takes the arguments of the graph as it was."""

    binder: Binder
    executable: Executable

    def __call__(self, *arguments: Any) -> Any:
        bound = self.binder.bound(arguments)
        return 0 if bound is None else self.executable(*bound)


def _picker(numbers: Sequence[int]) -> Pick:
    """Return a function that gives the items at these places, as a tuple however many there are."""
    return operator.itemgetter(*numbers) if len(numbers) > 1 else lambda items: tuple([items[n] for n in numbers])
