"""This module has what every optimizer shares: groups of parameters, options, state, and skipping bad steps.

A step has three parts, which `Optimizer.step` and `train_step` both trace: `can_update` tests it, `apply_update`
assigns the new values if the test holds, and `count_step` counts it if it was skipped.
"""

import abc
import functools
import math
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from exprc import dsl
from exprc.dsl import Expr, TensorRef, all_true, is_tracing, jit, never_plain, untraced
from exprc.errors import ArgumentError, DeviceError, DTypeError, ExprcError, ShapeError
from exprc.nn.dtypes import is_narrow, wide
from exprc.nn.optimizers.clipping import scaled
from exprc.nn.optimizers.rounding import dithered, remainder_of, restored
from exprc.nn.parameter import Buffer, Parameter, ParameterName, new_buffer

Options: TypeAlias = dict[str, Any]
# A buffer of state has a parameter's number, or None if it belongs to the whole optimizer, and a name.
StateKey: TypeAlias = tuple[int | None, str]

MAX_SKIPPED_IN_A_ROW = 300


def _listed(params: Any) -> list[Any]:
    return list(params) if isinstance(params, Iterable) and not isinstance(params, Expr) else [params]


def _without_frozen(groups: list[Options]) -> list[Options]:
    """Return the groups without their frozen parameters, which must not be all that there are."""

    def trainable(group: Options) -> list[Any]:
        return [x for x in group["params"] if not (isinstance(x, Parameter) and x.data.is_frozen)]

    if any(group["params"] for group in groups) and not any(map(trainable, groups)):
        raise ArgumentError(
            "frozen-parameter", "all these parameters are frozen. Train the model that nn.freeze was given."
        )
    return [group | {"params": trainable(group)} for group in groups]


def _check_parameters(parameters: list[Any]) -> None:
    if not parameters or not all(isinstance(x, Parameter) for x in parameters):
        raise DTypeError("not-a-parameter", "an optimizer needs nn.Parameters, as model.parameters() gives them.")
    if len({id(x.data) for x in parameters}) < len(parameters):
        raise ArgumentError(
            "bad-option", "a tensor is given to the optimizer twice. To tie weights, share one nn.Parameter."
        )
    if any(x.data.engine is not parameters[0].data.engine for x in parameters):
        raise DeviceError(
            "wrong-engine", "the parameters belong to several engines. Give every layer the same engine=."
        )


class Optimizer(abc.ABC):
    """An Optimizer updates parameters from their gradients. A subclass defines `state_names` and `_updated`.

    `params` has parameters, or dicts of "params" and options for them, which it keeps in `param_groups`. The attribute
    `parameters` lists those of all the groups, and a parameter's *number* is its place there. `state_buffers` has
    the state.
    """

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        given = _listed(params)
        is_grouped = given and all(isinstance(x, Mapping) for x in given)
        groups: list[Any] = given if is_grouped else [{"params": given}]
        if unknown := [name for group in groups for name in group if name not in (*defaults, "params")]:
            raise ArgumentError("bad-option", f"{type(self).__name__} has no option {unknown[0]!r}.")
        self.param_groups: list[Options] = _without_frozen(
            [defaults | dict(group) | {"params": _listed(group.get("params", ()))} for group in groups]
        )
        self.parameters: list[Parameter] = [parameter for group in self.param_groups for parameter in group["params"]]
        _check_parameters(self.parameters)
        self.engine = self.parameters[0].data.engine

        self.state_buffers: dict[StateKey, Buffer] = {}
        self._initial_values: dict[StateKey, float] = {}
        self._steps = self.state_buffer(None, "step", 0, np.int32)
        self._skipped = self.state_buffer(None, "skipped_steps", 0, np.int32)
        self._skipped_in_a_row = self.state_buffer(None, "skipped_in_a_row", 0, np.int32)
        self._most_skipped_in_a_row = 0  # what that count can have reached since the host last read it
        for number, options in enumerate(self.options_by_parameter(self.checked_options())):
            for name in self.state_names(self.parameters[number], options):
                self.state_buffer(number, name)
            if is_narrow(self.parameters[number]):
                self.state_buffer(number, "remainder")
        self._jitted_step = jit(self._traced_step, engine=self.engine)
        self.engine.report_memory("optimizer-created")

    @property
    def lr(self) -> float:
        """This is the first group's learning rate. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    @property
    def skipped_steps(self) -> int:
        """This counts the steps that have changed nothing, because they were not finite. Checkpoints keep it."""
        return int(np.asarray(self._skipped.data))

    def step(self, gradients: Sequence[Any] | Mapping[str, Any], loss: Any = None) -> None:
        """Update the parameters from the dict that `exprc.grad` gives for a module, or from a list in their order.

        The step is skipped unless the gradients are finite, and the `loss` too if it is given.
        """
        if isinstance(gradients, Mapping):
            found = {id(name.parameter): x for name, x in gradients.items() if isinstance(name, ParameterName)}
            if any(id(parameter) not in found for parameter in self.parameters):
                raise ArgumentError(
                    "bad-argument", "step needs the dict that exprc.grad gives for this model, with its own keys."
                )
            gradients = [found[id(parameter)] for parameter in self.parameters]
        given = list(gradients)
        if [getattr(x, "shape", None) for x in given] != [x.shape for x in self.parameters]:
            raise ShapeError(
                "shape-conflict", f"step needs {len(self.parameters)} gradients, of the parameters' shapes."
            )
        if is_tracing():
            self._traced_step(self.checked_options(), given, loss)
            return
        is_lazy = any(isinstance(x, Expr) for x in given)
        loss = dsl.compute(self.engine, loss) if isinstance(loss, Expr) else loss
        self._jitted_step(self.checked_options(), dsl.compute(self.engine, tuple(given)) if is_lazy else given, loss)

    @untraced("reads")
    def checked_options(self) -> list[Options]:
        """Return the options that each group has at this moment, checked, and without its parameters."""
        if [id(x) for group in self.param_groups for x in group["params"]] != [*map(id, self.parameters)]:
            raise ArgumentError("bad-option", "an optimizer's parameters cannot change. Make a new one.")
        return [
            {name: checked_option(name, x) for name, x in group.items() if name != "params"}
            for group in self.param_groups
        ]

    def options_by_parameter(self, options: Sequence[Options]) -> list[Options]:
        """Repeat each group's options for each of its parameters, so that a parameter's number indexes them."""
        return [each for each, group in zip(options, self.param_groups, strict=True) for _ in group["params"]]

    def state_buffer(self, number: int | None, name: str, value: float = 0, dtype: Any = None) -> Buffer:
        """Return a buffer of state, which checkpoints save. One that is missing is made, and filled with `value`.

        It has the shape of the parameter `number`, or is a scalar if that is None.
        """
        self._create_buffer(number, name, value, dtype)
        return self.state_buffers[number, name]

    @untraced("prepares")
    def _create_buffer(self, number: int | None, name: str, value: float, dtype: Any) -> None:
        if (number, name) not in self.state_buffers:
            shape = () if number is None else self.parameters[number].shape
            if dtype is None and number is not None:
                dtype = self.parameters[number].optimizer_dtype or wide(self.parameters[number]).dtype
            self._initial_values[number, name] = value
            self.state_buffers[number, name] = new_buffer(shape, value, dtype, self.engine)

    def restore_state(self, options: Sequence[Options], loaded: Container[StateKey]) -> None:
        """Go on from a checkpoint that has these options and has filled the buffers `loaded`. Reset the others."""
        for key, buffer in self.state_buffers.items():
            if key not in loaded:
                self.engine.write(buffer.data, np.full(buffer.shape, self._initial_values[key], buffer.dtype))
        for group, stored in zip(self.param_groups, options, strict=True):
            group.update(stored)
        self._most_skipped_in_a_row = int(np.asarray(self._skipped_in_a_row.data))

    @never_plain
    def _traced_step(self, options: Sequence[Options], gradients: Sequence[Any], loss: Any) -> None:
        """Trace one whole step."""
        pairs = zip(gradients, self.parameters, strict=True)
        gradients = [wide(gradient).astype(wide(parameter).dtype) for gradient, parameter in pairs]
        is_loss_finite = dsl.leaf(True) if loss is None else dsl.isfinite(loss).all()
        is_sound = self.can_update(options, gradients, (), is_loss_finite)
        self.apply_update(options, gradients, (), is_sound)
        self.count_step(is_sound)

    def can_update(
        self, options: Sequence[Options], gradients: Sequence[Expr], factors: Sequence[Any], is_sound: Expr
    ) -> Expr:
        """Return whether `is_sound` holds, and an update by the gradients times the factors would stay finite."""
        tests = [
            self._stays_finite(number, scaled(gradients[number], factors), each)
            for number, each in enumerate(self.options_by_parameter(options))
        ]
        return all_true(tests, is_sound)

    def _stays_finite(self, number: int, gradient: Expr, options: Options) -> Expr:
        """Return whether the update is finite, for each element of a parameter. A subclass may know a cheaper test.

        A weight that is not finite already, such as the score of a forbidden transition, may stay so.
        """
        *state, (parameter, weight) = self._changes(number, gradient, options)
        fits = dsl.select(dsl.isfinite(parameter), dsl.isfinite(weight.astype(parameter.dtype)), dsl.isfinite(gradient))
        state_fits = [dsl.isfinite(value.astype(buffer.dtype)) for buffer, value in state]
        return functools.reduce(operator.and_, state_fits, fits)

    def apply_update(
        self, options: Sequence[Options], gradients: Sequence[Expr], factors: Sequence[Any], only_if: Expr
    ) -> None:
        """In a traced call, update the weights and the state by the gradients times the factors, where `only_if`."""
        # With a factor of its own the update shares no value with `can_update`, so only the gradients are stored.
        factors = (only_if.astype(np.float32), *factors)
        changes: list[tuple[TensorRef, Expr]] = []

        def change(target: TensorRef, value: Expr) -> Expr:
            chosen = dsl.select(only_if, value, target)
            changes.append((target, chosen))
            return chosen

        change(self._steps, self._steps + 1)
        for number, each in enumerate(self.options_by_parameter(options)):
            # Each value comes after those that it is made of, which lets them share a kernel.
            *state, (parameter, weight) = self._changes(number, scaled(gradients[number], factors), each)
            for buffer, value in state:
                change(buffer, dithered(value, buffer.dtype, self._steps))
            weight = change(parameter, weight)
            if is_narrow(parameter):
                remainder = self.state_buffer(number, "remainder")
                lost = remainder_of(weight, parameter.dtype, remainder.dtype)
                change(remainder, dithered(lost, remainder.dtype, self._steps))
        for target, value in changes:
            target[...] = value

    def _changes(self, number: int, gradient: Expr, options: Options) -> list[tuple[TensorRef, Expr]]:
        """Return a parameter's buffers and then the parameter, each with its new value, which is not yet rounded."""
        parameter = self.parameters[number]
        buffers = {name: self.state_buffer(number, name) for name in self.state_names(parameter, options)}
        state = {name: wide(buffer) for name, buffer in buffers.items()}
        weight = (
            restored(parameter, self.state_buffer(number, "remainder")) if is_narrow(parameter) else wide(parameter)
        )
        steps = (self._steps + 1).astype(weight.dtype)
        updated = self._updated(weight, gradient.astype(weight.dtype), state, options, steps)
        return [*((buffers[name], value) for name, value in state.items()), (parameter, updated)]

    def count_step(self, is_sound: Expr) -> None:
        """In a traced call, end a step: count it as skipped unless `is_sound`, and raise after too many in a row."""
        self._skipped[...] = self._skipped + ~is_sound
        self._skipped_in_a_row[...] = dsl.select(is_sound, 0, self._skipped_in_a_row + 1)
        self._check_progress()

    @untraced("follows")
    def _check_progress(self) -> None:
        """Raise if too many steps in a row were skipped.

        Reading the count waits for a GPU, so it is read only when it could have reached the limit.
        """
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
    def state_names(self, parameter: Parameter, options: Options) -> Sequence[str]:
        """Return the names of the buffers that the update rule keeps for this parameter."""

    @abc.abstractmethod
    def _updated(self, weight: Expr, gradient: Expr, state: dict[str, Expr], options: Options, steps: Expr) -> Expr:
        """Return the new weight, and replace the values in `state` with the new ones. `steps` counts this step too."""


def checked_option(name: str, value: Any) -> Any:
    """Return an option's value as a plain bool, int, float or pair, and refuse one that is out of range."""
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
