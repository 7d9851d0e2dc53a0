"""`grad` and its relatives. They only mark the graph, and the planner writes the backward pass."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from exprc.dsl import trees
from exprc.dsl.expr import Expr, node_of
from exprc.dsl.jit import Jitted
from exprc.dsl.live import Live, as_variables, live_value
from exprc.dsl.traced_float import TracedFloat
from exprc.dsl.tracing import active, is_array
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir import operations as ir
from exprc.ir.build.arguments import integers
from exprc.ir.build.elementwise import apply, parameter, promote_to
from exprc.ir.build.grid import fit, own_shape, settled
from exprc.ir.build.makers import full
from exprc.ir.nodes import Node, make
from exprc.ir.ops import promote

_differentiating = ContextVar("differentiating", default=False)


def stop_gradient(x: Any) -> Any:
    """`x`, as a constant to `grad`. Anything but an expression is given back as it is."""
    if not isinstance(x, Expr) or x._node.dtype.kind != "f" or (x._node.type.weak and x.ndim):
        return x
    return Expr(make(ir.Mark("constant"), x._node))


def is_differentiating() -> bool:
    return _differentiating.get()


def only_where(mask: Any, x: Any, among: Sequence[Any] = ()) -> Any:
    """`x`, for a formula that is computed everywhere and used under `mask`. Elsewhere its slope may be NaN.

    `among` are all of the formula's operands, which give a Python float its type.
    """
    if not (is_differentiating() and isinstance(x, Expr) and x._node.dtype.kind == "f"):
        return x
    node = promote_to(x._node, promote([node_of(y).type for y in (x, *among)])) if x._node.type.weak else x._node
    return Expr(apply("where", node_of(mask), node, make(ir.Mark("constant"), node)))


def _variable(value: Any) -> Expr:
    """A layer's parameter is its own variable, because the layer reads it and not the function's argument."""
    node = settled(node_of(value))
    if node.dtype.kind != "f":
        raise DTypeError("not-differentiable", f"there is no gradient with respect to {node.dtype}. Use a float type.")
    return value if isinstance(value, Live) else Expr(make(ir.Mark("variable"), node))


def _scalar(value: Any) -> Node:
    if isinstance(value, tuple | list | dict) or value is None:
        raise DTypeError(
            "not-a-scalar", f"grad needs one number, not a {type(value).__name__}. For more results, pass has_aux=True."
        )
    node = node_of(value)
    if node.dtype.kind != "f":
        raise DTypeError("not-differentiable", f"grad needs a float result, not {node.dtype}.")
    if set(shape := own_shape(node)) - {1}:
        raise ShapeError("not-a-scalar", f"grad needs one number, not shape {shape}. Reduce it with sum() or mean().")
    return fit(node, shape)


def with_gradients(call: Callable[[], Any], variables: Sequence[Expr], has_aux: bool = False) -> tuple[Any, list[Expr]]:
    token = _differentiating.set(True)
    try:
        with as_variables([variable for variable in variables if isinstance(variable, Live)]):
            nodes, result = [variable._node for variable in variables], call()
    finally:
        _differentiating.reset(token)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise DTypeError("not-a-pair", "with has_aux=True, the function must return (value, anything else).")
    value = _scalar(result[0] if has_aux else result)
    backward = make(ir.Backward(), value, *nodes)
    return (Expr(value), result[1]) if has_aux else Expr(value), [Expr(make(ir.Gradient(), backward, x)) for x in nodes]


def _differentiated(fn: Callable[..., Any], argnums: Any, has_aux: bool, with_value: bool) -> Jitted:
    if not callable(fn):
        raise DTypeError("not-a-function", f"grad takes a function, not {type(fn).__name__}.")
    places = integers(argnums, "argnums")

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= x < len(args) for x in places) or len({x % len(args) for x in places}) < len(places):
            raise ArgumentError("bad-argnums", f"argnums is {argnums}, and there are {len(args)} positional arguments.")
        given, leaves = [x.copy() if isinstance(x, Live) else x for x in args], list[Any]()
        for module in (args[x] for x in places if hasattr(args[x], "_variables")):
            live_value(lambda module=module: [*map(id, module.parameters())])  # type: ignore[misc]
        named = [args[x]._variables() if hasattr(args[x], "_variables") else args[x] for x in places]
        structure = trees.flatten(tuple(named), leaves)
        variables = [*map(_variable, leaves)]
        for place, marked in zip(places, trees.unflatten(structure, iter(variables)), strict=True):
            given[place] = args[place] if hasattr(args[place], "_variables") else marked
        tracer = active.get()
        value, found = with_gradients(
            lambda: tracer.call(fn, given, kwargs) if tracer else fn(*given, **kwargs), variables, has_aux
        )
        nested = trees.unflatten(structure, iter(found))
        gradient = nested if np.ndim(argnums) else nested[0]
        return (value, gradient) if with_value else (gradient, value[1]) if has_aux else gradient

    return Jitted(functools.wraps(fn, updated=())(differentiated), fn._engine if isinstance(fn, Jitted) else None)


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """A function that gives the gradient of `fn`, which returns one number, for the arguments at `argnums`.

    Such an argument may be nested, or be a module, whose gradient is a dict by its parameters' names. Given arrays or
    tensors, the function runs as if jitted; given expressions, it gives expressions. With `has_aux`, `fn` returns
    (number, anything), and this returns (gradient, that).
    """
    return _differentiated(fn, argnums, has_aux, with_value=False)


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """As `grad`, but the function gives (what `fn` returns, the gradient)."""
    return _differentiated(fn, argnums, has_aux, with_value=True)


def call_with_backward(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    parameters: Sequence[Expr] = (),
) -> Any:
    """`backward(gradient, *args, **kwargs)` gives a gradient, or None, for each of `args` and then of `parameters`."""
    if not is_differentiating():
        return forward(*args, **kwargs)
    is_float = [(isinstance(x, Expr | TracedFloat) or is_array(x)) and node_of(x).dtype.kind == "f" for x in args]
    given = [
        Expr(make(ir.Mark("variable"), settled(node_of(x)))) if y else x for x, y in zip(args, is_float, strict=True)
    ]
    inputs = {n: x._node for n, x in enumerate((*given, *parameters)) if n >= len(args) or is_float[n]}
    if not isinstance(
        result := forward(*(x.copy() if y else x for x, y in zip(given, is_float, strict=True)), **kwargs), Expr
    ):
        raise DTypeError("bad-backward", f"{name} has a backward, so it must return one expression.")
    output = settled(result._node)
    cotangent = make(ir.Mark("cotangent"), output)
    found = backward(Expr(cotangent), *given, **kwargs)
    found, count = found if isinstance(found, tuple | list) else [found], len(args) + len(parameters)
    if len(found) != count:
        what = f"{len(args)} arguments" + f" and then {len(parameters)} parameters" * bool(parameters)
        raise ArgumentError("bad-backward", f"the backward of {name} gives {len(found)} gradients, for {what}.")
    formulas = []
    for number, node in inputs.items():
        formula = (
            full(node.shape, parameter(0), node.dtype) if found[number] is None else settled(node_of(found[number]))
        )
        if formula.shape != node.shape:
            raise ShapeError(
                "bad-backward",
                f"gradient {number} from the backward of {name} has shape {formula.shape}, not {node.shape}.",
            )
        formulas.append(promote_to(formula, node.dtype))
    return Expr(make(ir.Custom(), output, cotangent, *inputs.values(), *formulas))


class CustomGradient:
    """What `custom_grad` returns."""

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any] | None) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward, self._backward = forward, backward

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._backward = function
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = getattr(self, "__name__", "the function")
        if self._backward is None:
            raise ArgumentError("bad-backward", f"{name} has no backward yet. Mark one with @{name}.backward.")
        return call_with_backward(name, self._forward, self._backward, args, kwargs)


def custom_grad(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> CustomGradient:
    """`forward`, with `backward(gradient, *args)` to give the gradient, or None, for each positional argument.

    As a decorator it takes the backward later, by `@function.backward`.
    """
    if not callable(forward):
        raise DTypeError("not-a-function", f"custom_grad takes a function, not {type(forward).__name__}.")
    return CustomGradient(forward, backward)
