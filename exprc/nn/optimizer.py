"""What every optimizer shares: groups of parameters, their options, and state."""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from exprc import dsl, jit
from exprc.array.live import Live
from exprc.array.protocol import is_tracing, prepares, reads
from exprc.diagnostics import report_memory
from exprc.dsl import Expr
from exprc.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from exprc.nn.parameter import Buffer, Name, Parameter, new_buffer

Options: TypeAlias = dict[str, Any]


def wide(x: Any) -> Expr:
    return dsl.leaf(x) if x.dtype.itemsize >= 4 else dsl.leaf(x) * np.float32(1)  # a promotion, which does not round


def clip_by_norm(gradients: Sequence[Any] | Mapping[str, Any], max_norm: float) -> Any:
    """The list or dict of gradients, scaled so that the norm of all together is at most `max_norm`."""
    if not max_norm > 0:
        raise ArgumentError("bad-option", f"the norm to clip to must be above 0, not {max_norm}.")
    given = [*map(wide, gradients.values() if isinstance(gradients, Mapping) else gradients)]
    scale = dsl.min(max_norm / (dsl.sqrt(sum((x * x).sum() for x in given)) + 1e-6), 1.0)
    scaled = [x * scale for x in given]
    return dict(zip(gradients, scaled, strict=True)) if isinstance(gradients, Mapping) else scaled


def _listed(params: Any) -> list[Any]:
    return list(params) if isinstance(params, Iterable) and not isinstance(params, Expr) else [params]


class Optimizer(abc.ABC):
    """Takes parameters, or dicts of "params" and options for them, which it keeps in `param_groups`."""

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        given = _listed(params)
        groups: list[Any] = given if given and all(isinstance(x, Mapping) for x in given) else [{"params": given}]
        if unknown := [name for group in groups for name in group if name not in (*defaults, "params")]:
            raise ArgumentError("bad-option", f"{type(self).__name__} has no option {unknown[0]!r}.")
        self.param_groups: list[Options] = [
            defaults | dict(x) | {"params": _listed(x.get("params", ()))} for x in groups
        ]
        self._parameters: list[Parameter] = [each for group in self.param_groups for each in group["params"]]
        if not self._parameters or not all(isinstance(x, Parameter) for x in self._parameters):
            raise DTypeError("not-a-parameter", "an optimizer needs nn.Parameters, as model.parameters() gives them.")
        if len({id(x.data) for x in self._parameters}) < len(self._parameters):
            raise ArgumentError(
                "bad-option", "a tensor is given to the optimizer twice. To tie weights, share one nn.Parameter."
            )
        self._engine = self._parameters[0].data.engine
        if any(x.data.engine is not self._engine for x in self._parameters):
            raise DeviceError(
                "wrong-engine", "the parameters belong to several engines. Give every layer the same engine=."
            )
        self._state: dict[tuple[int | None, str], Buffer] = {}  # by a parameter's place, or None, and a name
        self._first_values: dict[tuple[int | None, str], float] = {}
        self._steps = self._buffer(None, "step", 0, np.int32)
        for number, options in enumerate(self._each(self._options())):
            for name in self._state_names(self._parameters[number], options):
                self._buffer(number, name)
        self._jitted = jit(self._apply, engine=self._engine)
        report_memory("optimizer-created", self._engine.pool_stats())

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def step(self, gradients: Sequence[Any] | Mapping[str, Any]) -> None:
        """Takes the dict that `exprc.grad` gives for a module, or a list in the order of the parameters."""
        if isinstance(gradients, Mapping):
            found = {id(name.parameter): gradient for name, gradient in gradients.items() if isinstance(name, Name)}
            if any(id(parameter) not in found for parameter in self._parameters):
                raise ArgumentError(
                    "bad-argument", "step needs the dict that exprc.grad gives for this model, with its own keys."
                )
            gradients = [found[id(parameter)] for parameter in self._parameters]
        given = list(gradients)
        if [getattr(x, "shape", None) for x in given] != [x.shape for x in self._parameters]:
            raise ShapeError(
                "shape-conflict", f"step needs {len(self._parameters)} gradients, of the parameters' shapes."
            )
        if is_tracing():
            self._apply(self._options(), given)
            return
        is_lazy = any(isinstance(x, Expr) for x in given)
        self._jitted(self._options(), dsl.compute(self._engine, tuple(given)) if is_lazy else given)

    @reads
    def _options(self) -> list[Options]:
        if [id(x) for group in self.param_groups for x in group["params"]] != [*map(id, self._parameters)]:
            raise ArgumentError("bad-option", "an optimizer's parameters cannot change. Make a new one.")
        return [
            {name: checked_option(name, x) for name, x in group.items() if name != "params"}
            for group in self.param_groups
        ]

    def _each(self, options: Sequence[Options]) -> list[Options]:
        return [each for each, group in zip(options, self.param_groups, strict=True) for _ in group["params"]]

    def _buffer(self, number: int | None, name: str, value: float = 0, dtype: Any = None) -> Buffer:
        self._create_buffer(number, name, value, dtype)
        return self._state[number, name]

    @prepares
    def _create_buffer(self, number: int | None, name: str, value: float, dtype: Any) -> None:
        if (number, name) not in self._state:
            shape = () if number is None else self._parameters[number].shape
            if dtype is None and number is not None:
                dtype = self._parameters[number]._optimizer_dtype or wide(self._parameters[number]).dtype
            self._first_values[number, name] = value
            self._state[number, name] = new_buffer(shape, value, dtype, self._engine)

    def _apply(self, options: Sequence[Options], gradients: Sequence[Any], only_if: Expr | None = None) -> None:
        """While tracing."""
        changes: list[tuple[Live, Expr]] = [(self._steps, steps := self._steps + 1)]
        for number, (parameter, gradient, each) in enumerate(
            zip(self._parameters, gradients, self._each(options), strict=True)
        ):
            buffers = {name: self._buffer(number, name) for name in self._state_names(parameter, each)}
            state, weight = {name: wide(buffer) for name, buffer in buffers.items()}, wide(parameter)
            updated = self._updated(
                weight, wide(gradient).astype(weight.dtype), state, each, steps.astype(weight.dtype)
            )
            changes += [(parameter, updated), *((buffers[name], value) for name, value in state.items())]
        values = [value if only_if is None else dsl.select(only_if, value, target) for target, value in changes]
        for (target, _), value in zip(changes, values, strict=True):
            target[...] = value

    @abc.abstractmethod
    def _state_names(self, parameter: Parameter, options: Options) -> Sequence[str]: ...

    @abc.abstractmethod
    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        """The new weight. It replaces the values in `state` with theirs."""


def checked_option(name: str, value: Any) -> Any:
    if name in ("nesterov", "use_muon") and value in (True, False):
        return bool(value)
    if name == "betas":
        if not (isinstance(value, Sequence) and len(value) == 2 and all(0 <= beta < 1 for beta in value)):
            raise ArgumentError("bad-option", f"betas must be two numbers from 0 to below 1, not {value!r}.")
        return tuple(map(float, value))
    if isinstance(value, bool) or not (isinstance(value, int | float | np.number) and 0 <= value < math.inf):
        raise ArgumentError("bad-option", f"{name} must be a number from 0 up, not {value!r}.")
    if name == "ns_steps" and value != int(value):
        raise ArgumentError("bad-option", f"ns_steps must be a whole number, not {value!r}.")
    return int(value) if name == "ns_steps" else float(value)
