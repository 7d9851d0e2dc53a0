"""The gradients of a function or a layer that a scan declares."""

from collections.abc import Callable, Sequence
from typing import Any

from exprc import ComputeEngine, Tensor, dsl, grad, jit, value_and_grad
from exprc.nn.kinds import is_float


def run_gradients(
    engine: ComputeEngine, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """For the first float array or the parameters, and for all together. A result of many numbers meets an array."""
    floats = [1 + number for number, x in enumerate(args) if isinstance(x, Tensor) and is_float(x.dtype)]
    places = (*[0] * bool(getattr(function, "_variables", dict)()), *floats)
    weights: dict[Any, Tensor] = {}

    def loss(function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args, **kwargs)
        if not result.ndim:
            return result
        weight = weights.setdefault(result.shape, engine.create_tensor(result.shape, dtype=result.dtype))
        return (result * dsl.leaf(weight)).sum()

    for chosen in dict.fromkeys([places[:1], places] if places else []):
        for differentiate in (grad, value_and_grad):
            jit(differentiate(loss, chosen), engine=engine)(function, *args)
