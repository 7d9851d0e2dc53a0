"""The attributes and items that a traced function may have read. Nothing stands in for them, so they are watched."""

import collections
import functools
import itertools
import operator
import types
import zlib
from array import ArrayType
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MappingView
from typing import Any, cast

import numpy as np

from exprc.dsl import captures
from exprc.dsl.expr import Expr
from exprc.engines import foreign
from exprc.engines.tensor import Tensor

MAX_SEARCHED = 2000  # objects
MAX_ITEMS = 500  # of one container
SAMPLED = 4096  # elements of an array that the function may or may not use
MACHINERY = ("exprc.engines", "exprc.ir", "exprc.dsl")  # whose objects hold nothing of the user's

# Python and exprc.nn call these without the user's code naming them.
_IMPLICIT = (
    *[f"__{x}__" for x in ("call", "getitem", "getattr", "iter", "len", "bool", "contains", "float", "index", "array")],
    *[f"__{r}{x}__" for x in ("add", "sub", "mul", "truediv", "matmul", "pow") for r in ("", "r")],
    "forward",
    "backward",
)
_PLAIN = (int, float, str, bytes, np.generic, types.NoneType, np.ufunc, Expr)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
_BUFFERS = (bytearray, memoryview, ArrayType)
_WRAPPERS = {collections.ChainMap: "maps", collections.UserDict: "data", collections.UserList: "data"}
# Code that names one of these may read any attribute, or ask for one that is not there yet.
_REFLECTIVE = frozenset(("getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"))


class Reads:
    """Follows only the names in the user's code, so that a counter which the function ignores costs no new trace.

    `logs` are the identities of the containers that the function itself adds to.
    """

    def __init__(self, roots: Iterable[Any], is_users: Callable[[Any], bool], logs: Container[int]) -> None:
        self._is_users, self._logs = is_users, logs
        self._watches: list[captures.Watch] = []
        self._arrays: dict[int, Any] = {}
        self.names = set(_IMPLICIT)
        self._owners: list[Any] = []
        self._queue = list(roots)
        self.visited: dict[int, Any] = {}
        for value in itertools.islice(self._queue, MAX_SEARCHED):
            if id(value) not in self.visited and not isinstance(value, _PLAIN) and not _is_array(value):
                self.visited[id(value)] = value
                self._visit(value)

    def watches(self, inputs: list[Any]) -> Iterator[captures.Watch]:
        """`inputs` are what the plan reads with no stand-in: these arrays, views of them, or NumPy's results."""
        yield from self._watches
        if not self._arrays:
            return
        arrays = [x for x in self._arrays.values() if isinstance(x, np.ndarray)]
        hosted = [x for x in inputs if not isinstance(x, Tensor)]
        sources = [{id(x) for x in arrays if np.may_share_memory(x, read)} for read in hosted]
        live = set[int]().union(*sources)
        has_results = not (all(sources) and self.names.isdisjoint(("float", "int", "item", "tolist")))
        for array in self._arrays.values():
            if not isinstance(array, np.ndarray):
                yield captures.of_foreign_contents(array)
            elif id(array) not in live:
                yield captures.of_contents(array)
            elif has_results:  # perhaps of this array. A whole checksum would cost more than the kernel that reads it
                yield captures.of_contents(array, SAMPLED)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._queue += value.__self__, value.__func__
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            self._hold([value.__self__])
        elif isinstance(value, MappingView):  # a dict's view has the first name, and any other mapping's the second
            self._queue += [getattr(value, name, None) for name in ("mapping", "_mapping")]
        elif isinstance(value, _BUFFERS):
            self._watches.append(_of_result(functools.partial(_checksum, value)))
        elif isinstance(value, functools.partial):
            self._queue.append(value.func)
            self._hold([*value.args, *value.keywords.values()])
        elif isinstance(value, property):
            self._queue.append(value.fget)
        elif not (isinstance(value, types.ModuleType) and captures.is_library(value.__name__)):
            if isinstance(value, _CONTAINERS) and id(value) not in self._logs:
                self._hold(_items(value))
                self._watches += [] if isinstance(value, tuple | frozenset) else [_of_items(value)]
            if type(value) not in _CONTAINERS:
                self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        own = vars(function)
        self._queue += [own.get("__wrapped__"), *map(captures.contents_of, function.__closure__ or ())]
        if self._is_users(function):
            self._queue += captures.variables(function).values()
            self._queue += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            new = captures.names_in(function.__code__).every.union(_strings_in(function.__code__)) - self.names
            self.names |= new
            for owner in self._owners:
                self._read(owner, new)
            if own:
                self._visit_object(function)

    def _visit_object(self, value: Any) -> None:
        own, kind = _own_namespace(value), cast(Any, type(value))
        self._queue.append(own.get("__wrapped__"))
        if isinstance(value, staticmethod | classmethod):
            self._queue.append(value.__func__)
        elif any(x.__module__.startswith("exprc.nn") for x in kind.__mro__):  # it may hold the user's layers
            held = [y for x in list(own.values()) for y in (_items(x) if isinstance(x, _CONTAINERS) else [x])]
            self._queue += filter(callable, held)
            self._watches += [(functools.partial(own.get, x), own[x]) for x in _options(kind) if x in own]
        if not kind.__module__.startswith(MACHINERY):
            self._owners.append(value)
            self._read(value, self.names | {name for each, name in _WRAPPERS.items() if isinstance(value, each)})

    def _read(self, owner: Any, names: set[str] | frozenset[str]) -> None:
        own = _own_namespace(owner)
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        inherited = [vars(x) for x in classes if x is not owner and not captures.is_library(x.__module__)]
        if not _REFLECTIVE.isdisjoint(names) and _is_record(owner):
            names = names | {name for x in (own, *inherited) for name in list(x) if not name.startswith("__")}
            self._watches += [_of_result(x.__len__) for x in (own, *inherited)]
        for namespace in (own, *inherited):
            for name in names.intersection(namespace):
                read: Callable[[], Any] = functools.partial(namespace.get, name)
                if isinstance(read(), types.MemberDescriptorType):
                    read = functools.partial(getattr, owner, name, None)
                self._hold([value := read()])
                if not (
                    isinstance(value, types.FunctionType | property) and isinstance(namespace, types.MappingProxyType)
                ):
                    self._watches.append((read, value))
                    if name not in own:  # an instance may yet hide its class's value
                        self._watches.append((functools.partial(own.get, name), None))

    def _hold(self, values: list[Any]) -> None:
        self._queue += [x for x in values if not isinstance(x, _PLAIN)]
        self._arrays.update({id(x): x for x in values if _is_array(x)})


@functools.lru_cache(maxsize=256)
def _options(kind: type) -> frozenset[str]:
    """The public attributes that a built-in layer's own methods name, such as `eps`."""
    classes = [x for x in kind.__mro__ if x.__module__.startswith(("exprc.nn.layers", "exprc.nn.models"))]
    methods = [x for each in classes for x in vars(each).values() if isinstance(x, types.FunctionType)]
    return frozenset(name for x in methods for name in captures.names_in(x.__code__).every if name[0] != "_")


def _is_array(value: Any) -> bool:
    is_foreign = not captures.is_library(type(value).__module__) and foreign.is_array_like(value)
    return is_foreign or isinstance(value, np.ndarray)


def _is_record(value: Any) -> bool:
    """Whether its attributes are the user's, and not the workings of a library."""
    kind = value if isinstance(value, type) else type(value)
    is_bare = kind is types.ModuleType or kind.__name__.endswith("Namespace")  # argparse is slow to import
    return is_bare or not captures.is_library(kind.__module__)


def _own_namespace(value: Any) -> Mapping[str, Any]:
    try:
        namespace: Mapping[str, Any] = (
            vars(value) if isinstance(value, type) else object.__getattribute__(value, "__dict__")
        )
    except AttributeError:
        return {}
    return namespace


def _strings_in(code: types.CodeType) -> Iterator[str]:
    """Those that may name an attribute."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _strings_in(constant)
        else:
            yield from (x for x in (constant if isinstance(constant, tuple) else [constant]) if isinstance(x, str))


def _items(container: Any) -> list[Any]:
    parts = (container, container.values()) if isinstance(container, Mapping) else (container,)
    return [x for part in parts for x in list(itertools.islice(part, MAX_ITEMS))]


def _of_items(container: Any) -> captures.Watch:
    length, before = len(container), _items(container)

    def read() -> Any:
        return container if len(container) == length and all(map(operator.is_, _items(container), before)) else None

    return read, container


def _of_result(measure: Callable[[], int | None]) -> captures.Watch:
    before = measure()
    return lambda: measure() == before, True


def _checksum(buffer: Any) -> int | None:
    try:
        return zlib.crc32(bytes(buffer))
    except ValueError:  # a released memoryview
        return None
