"""This module defines `Module`, the base class of layers, and the functions that read a module's tensors and settings.

Those are functions and not methods, so that they take no attribute names away from a user's subclass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from exprc import dsl
from exprc.dsl import Tensor, TensorRef, call_with_backward, is_tracing, untraced
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.nn.dtypes import is_float
from exprc.nn.members.collecting import find_members, find_modules
from exprc.nn.members.rebinding import note_attribute, note_members
from exprc.nn.members.search import Holder
from exprc.nn.parameter import Parameter, ParameterName, RandomCounter
from exprc.nn.precision import PrecisionProfile, rounded


@untraced("reads")
def modules(root: Module) -> list[Module]:
    """Return `root` and every module within it, each once."""
    return find_modules(root)


@untraced("reads")
def named_tensors(root: Module) -> dict[str, TensorRef]:
    """Return the parameters and buffers by their dotted names. A shared one is there under each of its names."""
    return {member.name: member.value for member in find_members(root) if isinstance(member.value, TensorRef)}


@untraced("reads")
def named_parameters(root: Module) -> dict[str, Parameter]:
    """Return what `grad` and `gradcheck` differentiate: each parameter, under its first name.

    Frozen ones are left out if there is any other.
    """
    first_names: dict[int, ParameterName] = {}
    for member in find_members(root, is_whole=True):
        if isinstance(member.value, Parameter) and id(member.value) not in first_names:
            first_names[id(member.value)] = ParameterName(member.name, member.value)
    trainable = [name for name in first_names.values() if not name.parameter.data.is_frozen]
    return {name: name.parameter for name in trainable or first_names.values()}


@untraced("reads")
def _distinct_parameters(root: Module) -> list[Parameter]:
    return list({id(x): x for x in named_tensors(root).values() if isinstance(x, Parameter)}.values())


def precision_of(module: Module) -> PrecisionProfile | None:
    """Return the profile that `set_precision` has given to the module, or None."""
    return module.__exprc_precision__


class Module(Holder):
    """A Module is a function of expressions, together with the parameters, buffers and modules that it holds.

    Subclass it, keep those in attributes or in objects there, and define `forward`. A subclass may also define
    `backward(gradient, *inputs)`, which returns a gradient or None for each input and then for each of `parameters()`.
    """

    _training = True
    __exprc_frozen__ = False
    __exprc_precision__: PrecisionProfile | None = None

    # By these, `grad` and `gradcheck` know a module, and find its tensors.
    __exprc_parameters__ = named_parameters
    __exprc_state__ = named_tensors

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        # `self.count += 1` ends by assigning the buffer to its own attribute. That store would cost a step its replay.
        if isinstance(held, TensorRef) and value is held:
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
        """This is true in training mode, which a module starts in, and false in evaluation mode."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        object.__setattr__(self, "_training", bool(mode))  # a module may be a frozen dataclass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the layer's formula for these inputs. Every subclass defines this."""
        raise ArgumentError("no-forward", f"{type(self).__name__} does not define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_members(self)
        if (backward := getattr(self, "backward", None)) is None:
            return self.forward(*args, **kwargs)
        return call_with_backward(type(self).__name__, self.forward, backward, args, kwargs, [*self.parameters()])

    def parameters(self) -> Iterator[Parameter]:
        """Yield each parameter once, even if several layers share it."""
        return iter(_distinct_parameters(self))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of the parameters and buffers by their dotted names. They are not copies."""
        return {name: x.data for name, x in named_tensors(self).items() if not isinstance(x, RandomCounter)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy tensors or arrays into the parameters' existing memory. After an error, nothing has changed."""
        if not isinstance(state_dict, Mapping):
            raise DTypeError("bad-state-dict", f"expected a dict of names to arrays, not {type(state_dict).__name__}.")
        targets = self.state_dict()
        if missing := [name for name in targets if name not in state_dict]:
            raise ArgumentError("missing-weight", f"the state dict lacks {listed(missing)}.")
        if unexpected := [name for name in state_dict if name not in targets]:
            raise ArgumentError("unexpected-weight", f"{type(self).__name__} has no place for {listed(unexpected)}.")
        for target in targets.values():
            target.engine.check_writable(target)
        sources = {name: _source(name, state_dict[name], target) for name, target in targets.items()}
        tied = defaultdict(list)
        for name, target in targets.items():
            tied[id(target)].append((name, state_dict[name]))
        for values_by_name in tied.values():
            check_tied(values_by_name)
        # One plan reads every input before it writes, which matters when the values are this module's own, swapped.
        copies = {id(target): (sources[name], target) for name, target in targets.items()}.values()
        for engine in {target.engine for _, target in copies}:
            on_engine = [(source, target) for source, target in copies if target.engine is engine]
            values, tensors = zip(*on_engine, strict=True)
            dsl.compute_into(engine, values, tensors)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and on every module within it that is not frozen, and return this module."""
        if mode and self.__exprc_frozen__:
            raise ArgumentError(
                "frozen-parameter", "a frozen model cannot train. Use the one that nn.freeze was given."
            )
        for module in modules(self):
            object.__setattr__(module, "training", mode and not module.__exprc_frozen__)
        return self

    def eval(self) -> Self:
        """Switch this module and every module within it to evaluation mode, and return this module."""
        return self.train(False)

    def set_precision(self, profile: PrecisionProfile) -> Self:
        """Convert the parameters, and have the layers follow the profile. Do this before making an optimizer."""
        if not isinstance(profile, PrecisionProfile):
            raise DTypeError(
                "bad-precision", f"expected a profile such as nn.PrecisionProfile.float16(), not {profile!r}."
            )
        if any(parameter.data.is_frozen for parameter in self.parameters()):
            raise ArgumentError(
                "frozen-parameter", "frozen parameters keep their type. Set the precision, then freeze."
            )
        for module in modules(self):
            object.__setattr__(module, "__exprc_precision__", profile)
        for parameter in self.parameters():
            if is_float(parameter.dtype):
                parameter.optimizer_dtype = profile.optimizer
                if parameter.dtype != profile.param:
                    parameter.replace_data(parameter.data.engine.clone(parameter.data, dtype=profile.param))
        return self

    def _stable(self, x: dsl.Expr) -> dsl.Expr:
        """Return the input of a norm or a softmax, rounded to the profile's `stable` type if there is a profile."""
        profile = precision_of(self)
        return x if profile is None else rounded(x, profile.stable)


def _source(name: str, value: Any, target: Tensor) -> dsl.Expr:
    """Return an expression for a value of a state dict, after checking that it fits `target`."""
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
    """Refuse these pairs of a name and a value, which are to be loaded into one tensor, unless the values are equal."""
    (first_name, first), *others = [(name, x.data if isinstance(x, TensorRef) else x) for name, x in given]
    for name, value in others:
        if value is not first and not np.array_equal(value, first, equal_nan=True):
            raise ArgumentError("unexpected-weight", f"the model ties {name} to {first_name}, but they differ.")


def _for_casting(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 for any float type, because NumPy's casting rules do not treat the narrow ones as floats."""
    return np.dtype(np.float32) if "float" in dtype.name else dtype


def listed(names: list[str], most: int = 3) -> str:
    """Return the first few names as text for an error message, with a count of the rest."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
