"""This module has `save` and `load`. docs/checkpoints.md describes their formats.

A checkpoint is one safetensors file, whose weights other programs can read.
"""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from exprc.dsl import TensorRef
from exprc.errors import ArgumentError, DTypeError, ExprcError, ShapeError
from exprc.nn.checkpoints import tensor_file
from exprc.nn.checkpoints.tensor_file import StoredFile
from exprc.nn.dtypes import is_float
from exprc.nn.layers.norms import BatchNorm
from exprc.nn.members.collecting import find_members
from exprc.nn.members.search import Member
from exprc.nn.module import Module, check_tied, listed
from exprc.nn.optimizers.loss_scale import FIRST_SCALE
from exprc.nn.optimizers.optimizer import Optimizer, Options, StateKey, checked_option
from exprc.nn.parameter import Buffer, RandomCounter

FORMAT = 2
_RANDOM, _OPTIMIZER = "random/", "optimizer/"  # the prefixes of the names that `state_dict` does not have


def save(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Write all that a run needs to go on bit for bit. A failure leaves an older file at `path` as it was."""
    path = _checked_path(path, model, optimizer)
    held = _held(find_members(model, is_whole=True))
    tensors = [(each.names[0], each.tensor.data) for each in held]
    description: dict[str, Any] = {"format": FORMAT}
    if optimizer is not None:
        names = [each.names[0] for each in _trained(held, optimizer)]
        tensors += [
            (_state_name(None if number is None else names[number], name), state.data)
            for (number, name), state in optimizer.state_buffers.items()
        ]
        description["optimizer"] = {
            "class": type(optimizer).__name__,
            "parameters": _grouped(names, optimizer),
            "groups": optimizer.checked_options(),
        }
    for name, count in Counter([tensor_file.METADATA, *(name for name, _ in tensors)]).items():
        is_valid_text = name.encode(errors="replace").decode() == name
        if count > 1 or not is_valid_text:
            raise ArgumentError("bad-argument", f"a checkpoint cannot hold a tensor named {name!r}. Rename it.")
    tensor_file.write(path, dict(tensors), description)


def load(
    path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None, *, allow_missing: bool = False
) -> None:
    """Read what `save` wrote, or plain safetensors weights. It checks all of the file before it changes anything.

    With `allow_missing`, the parameters and buffers that the file lacks keep their values.
    """
    path = _checked_path(path, model, optimizer)
    found = find_members(model)
    with tensor_file.opened(path) as file:
        stored_format = file.description.get("format", FORMAT)
        if stored_format > FORMAT:
            raise ExprcError(
                "newer-format", f"{path} has format {stored_format}, and this exprc reads up to {FORMAT}. Upgrade it."
            )
        file.check_sums()
        if stored_format == 1:
            known = {member.name for member in found}
            found += [member for member in _format_1_members(model) if member.name not in known]
        held = _held(found)
        sources = _weights(file, held)
        absent = [x for x in held if id(x.tensor) not in sources and not isinstance(x.tensor, RandomCounter)]
        if not allow_missing:
            _check_absent(path, absent, _beyond_format_1(found) if stored_format == 1 else set())
        if unexpected := _unexpected(file, held):
            raise ArgumentError(
                "unexpected-weight", f"{path} has {listed(unexpected)}, which this model has no place for."
            )
        resumption = None if optimizer is None else _Resumption(file, held, absent, optimizer)
        if absent and not allow_missing:
            warnings.warn(
                f"{path} is of format 1, which could not hold {listed([x.names[0] for x in absent])}. The model keeps "
                "its own values for that. Save it again.",
                stacklevel=2,
            )
        try:
            for each in held:
                if id(each.tensor) in sources:
                    _fill(each.tensor, file, sources[id(each.tensor)])
            if resumption is not None:
                resumption.apply()
        except BaseException as error:  # the disk has failed, the file was overwritten in place, or Ctrl-C was pressed
            error.add_note(f"{path} had passed its checks, and is partly loaded. Load a checkpoint again.")
            raise


@dataclass(eq=False)
class _Held:
    """This is a model's parameter or buffer. A shared one has several names, and is stored under the first."""

    tensor: TensorRef
    names: list[str] = field(default_factory=list)


def _held(found: list[Member]) -> list[_Held]:
    """Return each tensor among the members once, with all the names that a file may have for it."""
    held: dict[int, _Held] = {}
    for name, value, *_ in found:
        if isinstance(value, TensorRef):
            prefix = _RANDOM if isinstance(value, RandomCounter) else ""
            held.setdefault(id(value), _Held(value)).names.append(prefix + name)
    return list(held.values())


def _weights(file: StoredFile, held: list[_Held]) -> dict[int, str]:
    """Check each tensor that the file has against the model, and return its name there by the tensor's identity."""
    sources = {}
    for each in held:
        if names := [name for name in each.names if name in file.names]:
            for alias in names[1:]:
                check_tied([(name, file.read(name)) for name in (names[0], alias)])
            _check_fits(file, names[0], each.tensor.shape, each.tensor.dtype)
            each.tensor.data.engine.check_writable(each.tensor.data)
            sources[id(each.tensor)] = names[0]
    return sources


def _unexpected(file: StoredFile, held: list[_Held]) -> list[str]:
    """Return the names of the file's weights that the model has no place for."""
    known = {name for each in held for name in each.names}
    return sorted(name for name in file.names - known if not name.startswith((_RANDOM, _OPTIMIZER)))


def _check_absent(path: Path, absent: list[_Held], excused: set[str]) -> None:
    """Refuse a file that lacks a tensor, unless all of that tensor's names are excused."""
    if missing := [each.names[0] for each in absent if not excused.issuperset(each.names)]:
        raise ArgumentError(
            "missing-weight",
            f"{path} lacks {listed(missing)}. If the model has gained that since, pass allow_missing=True.",
        )


def _format_1_members(value: Any, way: tuple[str, ...] = (), within: tuple[int, ...] = ()) -> Iterator[Member]:
    """Yield the members as format 1 named them: through weak proxies, and with each key as `str` gives it."""
    if isinstance(value, Module | TensorRef):
        yield Member(".".join(way), value, True)
    if id(value) not in within and isinstance(value, Module | dict | list | tuple):
        inner = value.__exprc_attributes__() if isinstance(value, Module) else value
        for key, item in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
            yield from _format_1_members(item, (*way, str(key)), (*within, id(value)))


def _beyond_format_1(found: list[Member]) -> set[str]:
    """Return the names that format 1 had no place for. It held only direct members, and no buffers but BatchNorm's."""
    norms = {member.name for member in found if isinstance(member.value, BatchNorm)}
    return {
        name
        for name, value, is_direct, _ in found
        if not is_direct or (isinstance(value, Buffer) and name.rpartition(".")[0] not in norms)
    }


class _Resumption:
    """A _Resumption checks that the file has this optimizer's state, and loads it. Only `apply` changes anything."""

    def __init__(self, file: StoredFile, held: list[_Held], absent: list[_Held], optimizer: Optimizer) -> None:
        self._file, self._optimizer = file, optimizer
        described, kind = file.description.get("optimizer"), type(optimizer).__name__
        if described is None or described["class"] != kind:
            stored = described["class"] if described else "no optimizer"
            raise ArgumentError("wrong-optimizer", f"{file.path} has the state of {stored}, not of {kind}.")
        names = self._stored_names(described["parameters"], held, absent)
        self._options: list[Options] = [
            {name: checked_option(name, value) for name, value in group.items()} for group in described["groups"]
        ]
        self._sources = self._stored_state(names)
        for (number, name), source in self._sources.items():
            state = optimizer.state_buffers.get((number, name))
            shape = () if number is None else optimizer.parameters[number].shape
            _check_fits(file, source, shape, file.dtype(source) if state is None else state.dtype)
        if file.description["format"] == 1 and self._has_spoiled_sums():
            self._sources = {key: source for key, source in self._sources.items() if key[1] != "accumulated"}

    def _stored_names(self, groups: list[list[str]], held: list[_Held], absent: list[_Held]) -> dict[int, str]:
        """Return the file's name for each of the optimizer's parameters that it has, by the parameter's number."""
        trained, by_name = _trained(held, self._optimizer), {name: each for each in held for name in each.names}
        expected = [[each for each in group if each not in absent] for group in _grouped(trained, self._optimizer)]
        stored = [[by_name.get(name) for name in group] for group in groups]
        if stored != expected:
            raise ArgumentError(
                "wrong-optimizer", f"the optimizer in {self._file.path} has other parameters or groups than this one."
            )
        places = [number for number, each in enumerate(trained) if each not in absent]
        return dict(zip(places, [name for group in groups for name in group], strict=True))

    def _stored_state(self, names: dict[int, str]) -> dict[StateKey, str]:
        """Return the file's name for each buffer of state that it has, a training step's own included.

        It must have those that the update rule needs.
        """
        optimizer, file = self._optimizer, self._file
        options = optimizer.options_by_parameter(self._options)
        needed = {_state_name(None, "step")} | {
            _state_name(parameter, name)
            for number, parameter in names.items()
            for name in optimizer.state_names(optimizer.parameters[number], options[number])
        }
        if missing := sorted(needed - file.names):
            raise ArgumentError(
                "wrong-optimizer", f"{file.path} lacks {listed(missing)}. Was it saved with another precision?"
            )
        kinds = sorted({name.rpartition("/")[2] for name in file.names if name.startswith(_OPTIMIZER)})
        owners = [(None, None), *names.items()]
        candidates = {(number, name): _state_name(owner, name) for number, owner in owners for name in kinds}
        return {key: source for key, source in candidates.items() if source in file.names}

    def _has_spoiled_sums(self) -> bool:
        """Return whether a sum of accumulated gradients is not finite, which a training step does not expect.

        Format 1 could catch a run between an overflow and the update that it cancelled.
        """
        sums = [source for (_, name), source in self._sources.items() if name == "accumulated"]
        return not all(np.isfinite(self._file.read(source)).all() for source in sums)

    def apply(self) -> None:
        for (number, name), source in self._sources.items():
            initial_value = FIRST_SCALE if name == "loss_scale" else 0
            _fill(
                self._optimizer.state_buffer(number, name, initial_value, self._file.dtype(source)), self._file, source
            )
        self._optimizer.restore_state(self._options, loaded=self._sources)


def _checked_path(path: Any, model: Any, optimizer: Any) -> Path:
    if not (
        isinstance(path, str | os.PathLike) and isinstance(model, Module) and isinstance(optimizer, Optimizer | None)
    ):
        raise DTypeError("bad-argument", "a checkpoint takes a path, a module and perhaps an optimizer, in that order.")
    return Path(path).expanduser()


def _trained(held: list[_Held], optimizer: Optimizer) -> list[_Held]:
    """Return the model's entry for each of the optimizer's parameters, in the optimizer's order."""
    by_identity = {id(each.tensor): each for each in held}
    for parameter in optimizer.parameters:
        if id(parameter) not in by_identity:
            raise ArgumentError(
                "wrong-optimizer",
                f"the optimizer has a parameter of shape {parameter.shape} that is not this model's. Keep it in an "
                "attribute of the model.",
            )
    return [by_identity[id(parameter)] for parameter in optimizer.parameters]


def _grouped(items: list[Any], optimizer: Optimizer) -> list[list[Any]]:
    """Split a list that has an item for each of the optimizer's parameters into its groups."""
    remaining = iter(items)
    return [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]


def _state_name(parameter: str | None, name: str) -> str:
    return _OPTIMIZER + (name if parameter is None else f"{parameter}/{name}")


def _check_fits(file: StoredFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse a stored tensor of another shape or kind, or with a value that `dtype` cannot hold."""
    where = f"{name} in {file.path}"
    if file.shape(name) != shape:
        raise ShapeError("weight-shape", f"{where} has shape {file.shape(name)}, and the model needs {shape}.")
    if is_float(file.dtype(name)) != is_float(dtype):
        raise DTypeError("weight-dtype", f"{where} is {file.dtype(name)}, and the model needs {dtype}.")
    if file.dtype(name) != dtype:
        array = file.read(name)
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
        overflows = np.isfinite(converted) != np.isfinite(array) if is_float(dtype) else converted != array
        if overflows.any():
            raise DTypeError("weight-dtype", f"{where} has values that are too large for {dtype}.")


def _fill(target: TensorRef, file: StoredFile, name: str) -> None:
    target.data.engine.write(target.data, file.read(name).astype(target.dtype, copy=False))
