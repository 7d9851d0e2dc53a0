"""What every optimizer shares: groups of parameters, their options, and state."""

import abc
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from exprc import dsl, jit
from exprc.array.protocol import follows, is_tracing, never_plain, prepares, reads
from exprc.array.tensor_ref import TensorRef
from exprc.dsl import Expr
from exprc.dsl.finite import everywhere
from exprc.errors import ArgumentError, DeviceError, DTypeError, ExprcError, ShapeError
from exprc.nn.optimizers.clipping import clipping_factors, scaled
from exprc.nn.optimizers.rounding import dithered, is_narrow, remainder_of, restored, wide
from exprc.nn.parameter import Buffer, Name, Parameter, new_buffer
from exprc.support.diagnostics import report_memory

Options: TypeAlias = dict[str, Any]

MAX_SKIPPED_IN_A_ROW = 300


def clip_by_norm(gradients: Sequence[Any] | Mapping[str, Any], max_norm: float) -> Any:
    """The list or dict of gradients, scaled so that the norm of all together is at most `max_norm`."""
    if not max_norm > 0:
        raise ArgumentError("bad-option", f"the norm to clip to must be above 0, not {max_norm}.")
    given = [*map(wide, gradients.values() if isinstance(gradients, Mapping) else gradients)]
    factors = clipping_factors(given, max_norm)
    clipped = [scaled(x, factors) for x in given]
    return dict(zip(gradients, clipped, strict=True)) if isinstance(gradients, Mapping) else clipped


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
        self._skipped = self._buffer(None, "skipped_steps", 0, np.int32)
        self._skipped_in_a_row = self._buffer(None, "skipped_in_a_row", 0, np.int32)
        self._most_skipped_in_a_row = 0  # what that count can have reached since the host last read it
        for number, options in enumerate(self._each(self._options())):
            for name in self._state_names(self._parameters[number], options):
                self._buffer(number, name)
            if is_narrow(self._parameters[number]):
                self._buffer(number, "remainder")
        self._jitted = jit(self._take, engine=self._engine)
        report_memory("optimizer-created", self._engine.pool_stats())

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    @property
    def skipped_steps(self) -> int:
        """How many steps have changed nothing, because they were not finite. Checkpoints keep it."""
        return int(np.asarray(self._skipped.data))

    def step(self, gradients: Sequence[Any] | Mapping[str, Any], loss: Any = None) -> None:
        """Takes the dict that `exprc.grad` gives for a module, or a list in the order of the parameters.

        The step is skipped unless the gradients are finite, and the `loss` too if it is given.
        """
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
            self._take(self._options(), given, loss)
            return
        is_lazy = any(isinstance(x, Expr) for x in given)
        loss = dsl.compute(self._engine, loss) if isinstance(loss, Expr) else loss
        self._jitted(self._options(), dsl.compute(self._engine, tuple(given)) if is_lazy else given, loss)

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

    @never_plain
    def _take(self, options: Sequence[Options], gradients: Sequence[Any], loss: Any) -> None:
        """`step`, while tracing."""
        pairs = zip(gradients, self._parameters, strict=True)
        gradients = [wide(gradient).astype(wide(parameter).dtype) for gradient, parameter in pairs]
        is_sound = self._can_take(options, gradients, (), dsl.leaf(True) if loss is None else dsl.isfinite(loss).all())
        self._apply(options, gradients, (), is_sound)
        self._count(is_sound)

    def _can_take(
        self, options: Sequence[Options], gradients: Sequence[Expr], factors: Sequence[Any], is_sound: Expr
    ) -> Expr:
        """Whether `is_sound`, and an update by the gradients times all the factors would store only finite values."""
        tests = [
            self._fits(number, scaled(gradients[number], factors), each)
            for number, each in enumerate(self._each(options))
        ]
        return everywhere(tests, is_sound)

    def _fits(self, number: int, gradient: Expr, options: Options) -> Expr:
        """For each element of a parameter, whether its update is finite. A subclass may know a cheaper test.

        A weight that is not finite already, such as the score of a forbidden transition, may stay so.
        """
        *state, (parameter, weight) = self._changes(number, gradient, options)
        fits = dsl.select(dsl.isfinite(parameter), dsl.isfinite(weight.astype(parameter.dtype)), dsl.isfinite(gradient))
        return functools.reduce(operator.and_, [dsl.isfinite(x.astype(to.dtype)) for to, x in state], fits)

    def _apply(
        self, options: Sequence[Options], gradients: Sequence[Expr], factors: Sequence[Any], only_if: Expr
    ) -> None:
        """While tracing."""
        # With a factor of its own the update shares no value with `_can_take`, so only the gradients are stored.
        factors = (only_if.astype(np.float32), *factors)
        changes: list[tuple[TensorRef, Expr]] = []

        def change(target: TensorRef, value: Expr) -> Expr:
            changes.append((target, chosen := dsl.select(only_if, value, target)))
            return chosen

        change(self._steps, self._steps + 1)
        for number, each in enumerate(self._each(options)):
            # Each value comes after those that it is made of, which lets them share a kernel.
            *state, (parameter, weight) = self._changes(number, scaled(gradients[number], factors), each)
            for buffer, value in state:
                change(buffer, dithered(value, buffer.dtype, self._steps))
            weight = change(parameter, weight)
            if is_narrow(parameter):
                remainder = self._buffer(number, "remainder")
                lost = remainder_of(weight, parameter.dtype, remainder.dtype)
                change(remainder, dithered(lost, remainder.dtype, self._steps))
        for target, value in changes:
            target[...] = value

    def _changes(self, number: int, gradient: Expr, options: Options) -> list[tuple[TensorRef, Expr]]:
        """A parameter's state and then itself, each with its new value, which is not yet rounded."""
        parameter = self._parameters[number]
        buffers = {name: self._buffer(number, name) for name in self._state_names(parameter, options)}
        state = {name: wide(buffer) for name, buffer in buffers.items()}
        weight = restored(parameter, self._buffer(number, "remainder")) if is_narrow(parameter) else wide(parameter)
        steps = (self._steps + 1).astype(weight.dtype)
        updated = self._updated(weight, gradient.astype(weight.dtype), state, options, steps)
        return [*((buffers[name], value) for name, value in state.items()), (parameter, updated)]

    def _count(self, is_sound: Expr) -> None:
        """While tracing, at the end of each step."""
        self._skipped[...] = self._skipped + ~is_sound
        self._skipped_in_a_row[...] = dsl.select(is_sound, 0, self._skipped_in_a_row + 1)
        self._check_progress()

    @follows
    def _check_progress(self) -> None:
        """Reading the count waits for a GPU, so it is read only when it could have reached the limit."""
        self._most_skipped_in_a_row += 1
        if self._most_skipped_in_a_row < MAX_SKIPPED_IN_A_ROW:
            return
        self._most_skipped_in_a_row = count = int(np.asarray(self._skipped_in_a_row.data))
        if count >= MAX_SKIPPED_IN_A_ROW:
            raise ExprcError(
                "not-finite",
                f"the last {count} training steps were skipped, because the loss, a gradient or an update "
                "was NaN, infinite or too large to store. They changed nothing. Look for NaN or infinity in the "
                "batches, and for a mask that leaves no item. If the batches are sound, the weights have diverged: "
                "load a checkpoint, and lower the learning rate or set clip_norm. EXPRC_DEBUG=nan names the first "
                "operation that makes a NaN.",
            )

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
