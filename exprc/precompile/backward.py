"""The gradients of a function or a layer that a scan declares."""

from collections.abc import Callable, Sequence
from typing import Any

from exprc import ComputeEngine, Tensor, dsl, grad, jit, value_and_grad
from exprc.array.protocol import builds
from exprc.nn.dtypes import is_float


@builds
def _weighted_sum(result: dsl.Expr, engine: ComputeEngine) -> dsl.Expr:
    """Were the tensor made in traced code, that call would cut the plan in two, and its kernels would be others."""
    return (result * dsl.leaf(engine.create_tensor(result.shape, dtype=result.dtype))).sum()


def run_gradients(
    engine: ComputeEngine, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """For the first float array or the parameters, and for all together. A result of many numbers meets an array."""
    floats = [1 + number for number, x in enumerate(args) if isinstance(x, Tensor) and is_float(x.dtype)]
    places = (*[0] * bool(getattr(function, "_variables", dict)()), *floats)

    def loss(function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args, **kwargs)
        return _weighted_sum(result, engine) if result.ndim else result

    for chosen in dict.fromkeys([places[:1], places] if places else []):
        for differentiate in (grad, value_and_grad):
            jit(differentiate(loss, chosen), engine=engine)(function, *args)
