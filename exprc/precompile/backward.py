"""Runs the gradients of a function or a layer, so that the kernels of its backward pass are found too."""

from collections.abc import Callable, Sequence
from typing import Any

from exprc import ComputeEngine, Tensor, dsl, grad, jit, value_and_grad
from exprc.array.protocol import builds
from exprc.nn.dtypes import is_float


@builds
def _weighted_sum(result: dsl.Expr, engine: ComputeEngine) -> dsl.Expr:
    """Reduce a result to one number, with weights that stand for the gradient from whatever would follow it.

    The tracer does not look inside. If it saw the tensor being made, that call would cut the plan in two, and the
    kernels would not be those of a real backward pass.
    """
    return (result * dsl.leaf(engine.create_tensor(result.shape, dtype=result.dtype))).sum()


def run_gradients(
    engine: ComputeEngine, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Differentiate for the parameters (or else the first float array) alone, and then for all of those together."""
    # These are positions among the arguments of `loss`, where the function itself comes first.
    positions = [1 + number for number, value in enumerate(args) if isinstance(value, Tensor) and is_float(value.dtype)]
    has_parameters = bool(getattr(function, "__exprc_parameters__", dict)())
    if has_parameters:
        positions.insert(0, 0)
    if not positions:
        return

    def loss(function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args, **kwargs)
        return _weighted_sum(result, engine) if result.ndim else result

    for chosen in dict.fromkeys([tuple(positions[:1]), tuple(positions)]):
        for differentiate in (grad, value_and_grad):
            jit(differentiate(loss, chosen), engine=engine)(function, *args)
