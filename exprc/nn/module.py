"""`Module`: a function of expressions, with the parameters and modules that its attributes hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from exprc import Tensor, dsl
from exprc.array.protocol import is_tracing, reads
from exprc.array.tensor_ref import TensorRef
from exprc.dsl.gradients import call_with_backward
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.nn.dtypes import is_float
from exprc.nn.members.collecting import members, modules
from exprc.nn.members.rebinding import note_attribute, note_members
from exprc.nn.members.search import Holder
from exprc.nn.parameter import Name, Parameter, RandomCounter
from exprc.nn.precision import PrecisionProfile, rounded


class Module(Holder):
    """Subclass it, keep parameters, buffers and modules in attributes (or in objects there), and define `forward`.

    It may also define `backward(gradient, *inputs)`, which gives a gradient or None for each input and then for each of
    `parameters()`.
    """

    _training = True
    _precision: PrecisionProfile | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if (
            isinstance(held, TensorRef) and value is held
        ):  # after `self.count += 1`. A store would cost a step its replay
            return
        if isinstance(held, TensorRef) and not (value is None or isinstance(value, TensorRef | Module)):
            raise DTypeError(
                "not-a-parameter",
                f"this would take {name} out of the module. Assign an nn.Parameter or an nn.Buffer. To change its "
                f"values, use load_state_dict, or `{name}[...] = value` in a jitted function.",
            )
        if not is_tracing():
            note_attribute(self, name, held, value)
        super().__setattr__(name, value)

    @property
    def training(self) -> bool:
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        object.__setattr__(self, "_training", bool(mode))  # a module may be a frozen dataclass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError("no-forward", f"{type(self).__name__} does not define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_members(self)
        if (backward := getattr(self, "backward", None)) is None:
            return self.forward(*args, **kwargs)
        return call_with_backward(type(self).__name__, self.forward, backward, args, kwargs, [*self.parameters()])

    def parameters(self) -> Iterator[Parameter]:
        """Each parameter once, even if several layers share it."""
        return iter(self._parameter_list())

    @reads
    def _parameter_list(self) -> list[Parameter]:
        return list({id(x): x for x in self._state().values() if isinstance(x, Parameter)}.values())

    def state_dict(self) -> dict[str, Tensor]:
        """The own tensors of parameters and buffers, not copies, by their dotted names."""
        return {name: x.data for name, x in self._state().items() if not isinstance(x, RandomCounter)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy tensors or arrays into the parameters' existing memory. After an error, nothing has changed."""
        if not isinstance(state_dict, Mapping):
            raise DTypeError("bad-state-dict", f"expected a dict of names to arrays, not {type(state_dict).__name__}.")
        targets = self.state_dict()
        if missing := [name for name in targets if name not in state_dict]:
            raise ArgumentError("missing-weight", f"the state dict lacks {listed(missing)}.")
        if unexpected := [name for name in state_dict if name not in targets]:
            raise ArgumentError("unexpected-weight", f"{type(self).__name__} has no place for {listed(unexpected)}.")
        sources = {name: _source(name, state_dict[name], target) for name, target in targets.items()}
        tied = defaultdict(list)
        for name, target in targets.items():
            tied[id(target)].append((name, state_dict[name]))
        for values_by_name in tied.values():
            check_tied(values_by_name)
        # One plan reads every input before it writes, which matters when the values are this module's own, swapped.
        unshared = {id(target): (sources[name], target) for name, target in targets.items()}.values()
        for engine in {target.engine for _, target in unshared}:
            values, tensors = zip(*(pair for pair in unshared if pair[1].engine is engine), strict=True)
            dsl.compute_into(engine, values, tensors)

    def train(self, mode: bool = True) -> Self:
        for module in self._modules():
            object.__setattr__(module, "training", mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def set_precision(self, profile: PrecisionProfile) -> Self:
        """Convert the parameters, and have the layers follow the profile. Do this before making an optimizer."""
        if not isinstance(profile, PrecisionProfile):
            raise DTypeError(
                "bad-precision", f"expected a profile such as nn.PrecisionProfile.float16(), not {profile!r}."
            )
        for module in self._modules():
            object.__setattr__(module, "_precision", profile)
        for parameter in self.parameters():
            if is_float(parameter.dtype):
                parameter._optimizer_dtype = profile.optimizer
                if parameter.dtype != profile.param:
                    parameter._tensor = parameter.data.engine.clone(parameter.data, dtype=profile.param)
        return self

    @property
    def _profile(self) -> PrecisionProfile | None:
        return self._precision

    def _stable(self, x: dsl.Expr) -> dsl.Expr:
        return x if (profile := self._profile) is None else rounded(x, profile.stable)

    @reads
    def _modules(self) -> list[Module]:
        return modules(self)

    @reads
    def _state(self) -> dict[str, TensorRef]:
        """Parameters and buffers, a shared one under each of its names."""
        return {member.name: member.value for member in members(self) if isinstance(member.value, TensorRef)}

    @reads
    def _variables(self) -> dict[str, Parameter]:
        """What `grad` and `gradcheck` differentiate: each parameter, under its first name."""
        first: dict[int, Name] = {}
        for name, value, *_ in members(self, is_whole=True):
            if isinstance(value, Parameter) and id(value) not in first:
                first[id(value)] = Name(name, value)
        return {name: name.parameter for name in first.values()}


def _source(name: str, value: Any, target: Tensor) -> dsl.Expr:
    data = value.data if isinstance(value, TensorRef) else value
    if not isinstance(data, Tensor | np.ndarray | np.generic):
        raise DTypeError("not-an-array", f"{name} must be a tensor or a NumPy array, not {type(data).__name__}.")
    if data.shape != target.shape:
        raise ShapeError("weight-shape", f"{name} has shape {data.shape}, and the model needs {target.shape}.")
    if not np.can_cast(_for_casting(data.dtype), _for_casting(target.dtype), "same_kind"):
        raise DTypeError("weight-dtype", f"{name} is {data.dtype}, and the model needs {target.dtype}.")
    is_local = isinstance(data, Tensor) and data.engine is target.engine
    return dsl.leaf(data if is_local else np.asarray(data))


def check_tied(given: list[tuple[str, Any]]) -> None:
    """Of the names and values that are to be loaded into one tensor."""
    values = [x.data if isinstance(x, TensorRef) else x for _, x in given]
    for (name, _), value in zip(given[1:], values[1:], strict=True):
        if value is not values[0] and not np.array_equal(value, values[0], equal_nan=True):
            raise ArgumentError("unexpected-weight", f"the model ties {name} to {given[0][0]}, but they differ.")


def _for_casting(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if "float" in dtype.name else dtype


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
