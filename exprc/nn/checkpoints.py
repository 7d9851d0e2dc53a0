"""Checkpoints: one safetensors file, whose weights other programs can read. docs/training.md has the format."""

import contextlib
import importlib
import json
import os
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exprc.array.live import Live
from exprc.errors import ArgumentError, DTypeError, ExprcError, ShapeError, brief, unreadable
from exprc.nn.kinds import is_float
from exprc.nn.module import Module, check_tied, listed
from exprc.nn.optimizer import Optimizer, checked_option
from exprc.nn.parameter import RandomCounter
from exprc.nn.training import FIRST_SCALE

FORMAT = 1
_RANDOM, _OPTIMIZER = "random/", "optimizer/"
_FLOAT8 = "F8_E4M3"  # which safetensors can write from NumPy, but reads only as bytes

_Arrays: TypeAlias = dict[str, NDArray[Any]]


def save(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Write all that a run needs to go on bit for bit. A failure leaves an older file at `path` as it was."""
    from safetensors.numpy import save as encoded

    path, arrays = _checked_path(path, model, optimizer), _Arrays()
    for state, (name, *_) in _model_names(model):
        arrays[name] = np.asarray(state.data, order="C")
    description: dict[str, Any] = {"format": FORMAT}
    if optimizer is not None:
        names = _parameter_names(model, optimizer)
        arrays |= {_state_name(names, *key): np.asarray(x.data, order="C") for key, x in optimizer._state.items()}
        description["optimizer"] = {
            "class": type(optimizer).__name__,
            "parameters": _grouped(names, optimizer),
            "groups": optimizer._options(),
        }
    text = json.dumps(description | {"crc32": {name: _crc(array) for name, array in arrays.items()}})
    _write_atomically(path, encoded(arrays, {"exprc": text, "exprc.crc32": str(zlib.crc32(text.encode()))}))


def load(path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None) -> None:
    """Read what `save` wrote, or plain safetensors weights. After an error, nothing has changed."""
    path = _checked_path(path, model, optimizer)
    arrays, description = _read(path)
    writes: list[tuple[Live, NDArray[Any]]] = []
    for state, names in _model_names(model):
        found = [(name, arrays.pop(name)) for name in names if name in arrays]
        if not (found or names[0].startswith(_RANDOM)):
            raise ArgumentError("missing-weight", f"{path} lacks {names[0]}.")
        check_tied(found)
        writes += [(state, _fitted(path, *each, state.shape, state.dtype)) for each in found[:1]]
    if unexpected := [name for name in arrays if not name.startswith((_RANDOM, _OPTIMIZER))]:
        raise ArgumentError("unexpected-weight", f"{path} has {listed(unexpected)}, which this model has no place for.")
    if optimizer is not None:
        writes += _restore(path, arrays, description.get("optimizer"), model, optimizer)
    for state, array in writes:
        state.data.engine.write(state.data, array)


def _restore(
    path: Path, arrays: _Arrays, described: Any, model: Module, optimizer: Optimizer
) -> list[tuple[Live, NDArray[Any]]]:
    """Changes the optimizer only once all is checked."""
    names, kind = _parameter_names(model, optimizer), type(optimizer).__name__
    if described is None or described["class"] != kind:
        raise ArgumentError(
            "wrong-optimizer",
            f"{path} has the state of {described['class'] if described else 'no optimizer'}, not of {kind}.",
        )
    if described["parameters"] != _grouped(names, optimizer):
        raise ArgumentError("wrong-optimizer", f"the optimizer in {path} has other parameters or groups than this one.")
    options = [{name: checked_option(name, value) for name, value in group.items()} for group in described["groups"]]
    keys: set[tuple[int | None, str]] = {
        (n, name)
        for n, each in enumerate(optimizer._each(options))
        for name in optimizer._state_names(optimizer._parameters[n], each)
    }
    keys |= {(None, "step")}
    if missing := sorted({_state_name(names, *key) for key in keys} - arrays.keys()):
        raise ArgumentError("wrong-optimizer", f"{path} lacks {listed(missing)}. Was it saved with another precision?")
    kinds = {name.rpartition("/")[2] for name in arrays}  # also a training step's own, and a momentum that is paused
    keys |= {(n, name) for n in (None, *range(len(names))) for name in kinds if _state_name(names, n, name) in arrays}
    found = {}
    for number, name in keys:
        array = arrays[stored := _state_name(names, number, name)]
        dtype = optimizer._state[number, name].dtype if (number, name) in optimizer._state else array.dtype
        found[number, name] = _fitted(
            path, stored, array, () if number is None else optimizer._parameters[number].shape, dtype
        )
    for key in optimizer._state.keys() - found.keys():  # made since the checkpoint
        found[key] = np.full(optimizer._state[key].shape, optimizer._first_values[key], optimizer._state[key].dtype)
    for group, each in zip(optimizer.param_groups, options, strict=True):
        group.update(each)
    return [
        (optimizer._buffer(*key, FIRST_SCALE * (key[1] == "loss_scale"), array.dtype), array)
        for key, array in found.items()
    ]


def _checked_path(path: Any, model: Any, optimizer: Any) -> Path:
    if not (
        isinstance(path, str | os.PathLike) and isinstance(model, Module) and isinstance(optimizer, Optimizer | None)
    ):
        raise DTypeError("bad-argument", "a checkpoint takes a path, a module and perhaps an optimizer, in that order.")
    return Path(path).expanduser()


def _model_names(model: Module) -> list[tuple[Live, list[str]]]:
    """A shared parameter has several names, and is stored under the first."""
    found: dict[int, tuple[Live, list[str]]] = {}
    for name, state in model._state().items():
        found.setdefault(id(state), (state, []))[1].append(_RANDOM + name if isinstance(state, RandomCounter) else name)
    return list(found.values())


def _parameter_names(model: Module, optimizer: Optimizer) -> list[str]:
    names = {id(parameter): name for name, parameter in model._variables().items()}
    if any(id(parameter) not in names for parameter in optimizer._parameters):
        raise ArgumentError("wrong-optimizer", "the optimizer has a parameter that is not this model's.")
    return [names[id(parameter)] for parameter in optimizer._parameters]


def _grouped(names: list[str], optimizer: Optimizer) -> list[list[str]]:
    remaining = iter(names)
    return [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]


def _state_name(parameters: list[str], number: int | None, name: str) -> str:
    return _OPTIMIZER + (name if number is None else f"{parameters[number]}/{name}")


def _crc(array: NDArray[Any]) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(f"{array.dtype.name} {array.shape}".encode()))


def _fitted(path: Path, name: str, array: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.shape != shape:
        raise ShapeError("weight-shape", f"{name} in {path} has shape {array.shape}, and the model needs {shape}.")
    if is_float(array.dtype) != is_float(dtype) or array.dtype.kind == "c":
        raise DTypeError("weight-dtype", f"{name} in {path} is {array.dtype}, and the model needs {dtype}.")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if converted is not array and (np.isinf(converted) != np.isinf(array)).any():
        raise DTypeError("weight-dtype", f"{name} in {path} has values that are too large for {dtype}.")
    return converted


def _read(path: Path) -> tuple[_Arrays, dict[str, Any]]:
    import safetensors

    def damaged(problem: str) -> ExprcError:
        return ExprcError("corrupt-checkpoint", f"{path} is damaged, or is no safetensors file: {problem}.")

    try:
        path.open("rb").close()  # safetensors reports every failure to open as a missing file
        with safetensors.safe_open(path, "numpy") as file:
            names, metadata = file.keys(), file.metadata() or {}
            types = {name: file.get_slice(name).get_dtype() for name in names}
            if {"BF16", _FLOAT8} & {*types.values()}:
                importlib.import_module("ml_dtypes")  # teaches NumPy the types' names
            arrays = {name: file.get_tensor(name) for name in names if types[name] != _FLOAT8}
        if len(arrays) < len(types):
            for name, raw in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
                if types[name] == _FLOAT8:
                    arrays[name] = np.frombuffer(raw["data"], "float8_e4m3fn").reshape(raw["shape"])
    except OSError as error:
        raise unreadable(path, error) from error
    except (
        safetensors.SafetensorError,
        TypeError,
        AttributeError,
    ) as error:  # the last two, for a dtype that NumPy lacks
        raise damaged(brief(error)) from error
    if metadata.keys().isdisjoint(("exprc", "exprc.crc32")):
        return arrays, {}
    if metadata.get("exprc.crc32") != str(zlib.crc32(metadata.get("exprc", "").encode())):
        raise damaged("its description fails its checksum")
    description: dict[str, Any] = json.loads(metadata["exprc"])
    if description["format"] > FORMAT:
        raise ExprcError(
            "newer-format",
            f"{path} has format {description['format']}, and this exprc reads up to {FORMAT}. Upgrade it.",
        )
    found = {name: _crc(array) for name, array in arrays.items()}
    if wrong := sorted({name for name, _ in found.items() ^ description["crc32"].items()}):
        raise damaged(f"the checksum fails for {listed(wrong)}")
    return arrays, description


def _write_atomically(path: Path, contents: bytes) -> None:
    path = Path(os.path.realpath(path))  # so that a link stays one
    unfinished = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with unfinished.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, unfinished)
        os.replace(unfinished, path)
    except OSError as error:
        raise ExprcError("cannot-write", f"cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
