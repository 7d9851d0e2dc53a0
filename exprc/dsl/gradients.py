"""This module has `grad` and its relatives. They only mark the graph, and the planner writes the backward pass.

The tracer sees into this code as it does a user's, except in the functions that are marked with `builds`.

A module, here, is any object with a method `__exprc_parameters__`, which returns its parameters in a dict by name.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.array import trees
from exprc.array.differentiating import differentiating, is_differentiating
from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.array.protocol import builds, call_back
from exprc.array.tensor_ref import TensorRef, as_variables
from exprc.dsl.assignments import kept_if_finite
from exprc.engines.tensor import Tensor
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders.arguments import integers
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, promote_to, scalar
from exprc.ir.builders.grid import fit, own_shape, resolve_grid
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, make
from exprc.tracing.host_calls.libraries import keeps_library
from exprc.tracing.jit import Jitted


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


@keeps_library
@builds
def stop_gradient(x: Any) -> Any:
    """Return `x` as a constant, which no gradient passes through. Anything but an expression is returned as it is."""
    if not isinstance(x, Expr):
        return x
    is_made_of_indices = x._node.type.weak and x.ndim  # as `row() * 0.5` is
    if not x._node.dtype.is_inexact or is_made_of_indices:
        return x
    return Expr(make(ir.Mark("constant"), x._node))


@keeps_library
@builds
def _variable(value: Any) -> Expr:
    """Return the expression to differentiate by.

    A layer's parameter is its own variable, because the layer reads it and not the function's argument.
    """
    node = resolve_grid(node_of(value))
    if not node.dtype.is_inexact:
        raise DTypeError("not-differentiable", f"there is no gradient with respect to {node.dtype}. Use a float type.")
    return value if isinstance(value, TensorRef) else Expr(make(ir.Mark("variable"), node))


@builds
def _differentiate(function: Callable[[], Any], variables: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """Build the function's value, and a node for each variable's gradient, which the planner expands later."""
    with as_variables([variable for variable in variables if isinstance(variable, TensorRef)]):
        marks = [variable._node for variable in variables]
        _refuse_frozen(marks)
        with differentiating(marks):
            value = _scalar(node_of(call_back(function)))
    backward = make(ir.Backward(), value, *marks)
    return Expr(value), [Expr(make(ir.Gradient(), backward, mark)) for mark in marks]


def _refuse_frozen(marks: Sequence[Node]) -> None:
    for leaf in [operand for mark in marks for operand in mark.operands]:
        if isinstance(leaf.value, Tensor) and leaf.value.is_frozen:
            raise ArgumentError(
                "frozen-parameter",
                f"there is no gradient with respect to a frozen tensor, as this one of shape {leaf.shape} is. "
                "Differentiate the model that nn.freeze was given.",
            )


def _scalar(node: Node) -> Node:
    """Return the node, after checking that it is one float."""
    if node.dtype.kind != "f":
        raise DTypeError("not-differentiable", f"grad needs a real float result, not {node.dtype}.")
    if set(shape := own_shape(node)) - {1}:
        raise ShapeError("not-a-scalar", f"grad needs one number, not shape {shape}. Reduce it with sum() or mean().")
    return fit(node, shape)


def with_gradients(call: Callable[[], Any], variables: Sequence[Expr], has_aux: bool = False) -> tuple[Any, list[Expr]]:
    """Return what `call()` returns, which is one number, and a list of its gradients for `variables`.

    The variables are parameters or buffers that `call` reads. With `has_aux`, it returns (number, anything). Unlike
    `grad`, this jits nothing, and takes back no assignment.
    """
    extras = []

    def objective() -> Any:
        result = call()
        if has_aux:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError("not-a-pair", "with has_aux=True, the function must return (value, anything else).")
            result, extra = result
            extras.append(extra)
        if isinstance(result, tuple | list | dict) or result is None:
            name = type(result).__name__
            raise DTypeError(
                "not-a-scalar", f"grad needs one number, not a {name}. For more results, pass has_aux=True."
            )
        return result

    value, gradients = _differentiate(objective, variables)
    return (value, extras.pop()) if has_aux else value, gradients


@builds
def _places(argnums: Any) -> tuple[tuple[int, ...], bool]:
    """Return the places of the arguments, and whether `argnums` was a single integer."""
    return integers(argnums, "argnums"), not np.ndim(argnums)


def _is_module(value: Any) -> bool:
    return hasattr(value, "__exprc_parameters__")


def _differentiated(fn: Callable[..., Any], argnums: Any, has_aux: bool, with_value: bool) -> Jitted:
    """Return the function that `grad` gives, or with `with_value` the one that `value_and_grad` gives."""
    if not callable(fn):
        raise DTypeError("not-a-function", f"grad takes a function, not {type(fn).__name__}.")
    places, is_single = _places(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        are_in_range = all(-len(args) <= place < len(args) for place in places)
        if not are_in_range or len({place % len(args) for place in places}) < len(places):
            raise ArgumentError("bad-argnums", f"argnums is {argnums}, and there are {len(args)} positional arguments.")
        given = [x.copy() if isinstance(x, TensorRef) else x for x in args]
        chosen = [args[place].__exprc_parameters__() if _is_module(args[place]) else args[place] for place in places]
        leaves: list[Any] = []
        structure = trees.flatten(tuple(chosen), leaves)
        variables = [_variable(leaf) for leaf in leaves]
        for place, marked in zip(places, trees.unflatten(structure, iter(variables)), strict=True):
            given[place] = args[place] if _is_module(args[place]) else marked

        def call() -> tuple[Any, list[Expr]]:
            return with_gradients(lambda: fn(*given, **kwargs), variables, has_aux)

        is_for_module = any(_is_module(args[place]) for place in places)
        value, flat_gradients = kept_if_finite(call, has_aux) if is_for_module else call()
        for held in (given, variables):  # The tracer keeps `call`, and would store a copy of each array that it holds.
            held.clear()
        gradients = trees.unflatten(structure, iter(flat_gradients))
        gradient = gradients[0] if is_single else gradients
        if with_value:
            return value, gradient
        return (gradient, value[1]) if has_aux else gradient

    remake = functools.partial(_differentiated, fn, argnums, has_aux, with_value)
    return Jitted(differentiated, None, False, gradient_of=fn, remake=remake)


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """Return a function that gives the gradient of `fn` for the arguments at `argnums`. `fn` returns one number.

    Such an argument may be nested, or be a module, whose gradient is a dict by its parameters' names. Given arrays or
    tensors, the function runs as if jitted, and given expressions, it gives expressions. With `has_aux`, `fn` returns
    (number, anything), and the function gives (gradient, that).
    """
    return _differentiated(fn, argnums, has_aux, with_value=False)


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """Return a function that gives (what `fn` returns, the gradient). The arguments are those of `grad`."""
    return _differentiated(fn, argnums, has_aux, with_value=True)


def call_with_backward(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    parameters: Sequence[Expr] = (),
) -> Any:
    """Return `forward(*args, **kwargs)`, with a hand-written backward that also covers the `parameters` that it reads.

    `backward(gradient, *args, **kwargs)` returns a gradient, or None, for each of `args` and then for each of
    `parameters`. Errors call the function `name`.
    """
    if not is_differentiating():
        return forward(*args, **kwargs)
    float_places = [place for place, x in enumerate(args) if _is_float(x)]
    given = [_marked(x) if place in float_places else x for place, x in enumerate(args)]
    inputs = [*(given[place] for place in float_places), *parameters]
    # `forward` gets copies, so that `backward` sees the arguments as they were even if `forward` assigns to them.
    output = forward(*(x.copy() if place in float_places else x for place, x in enumerate(given)), **kwargs)
    if not (isinstance(output, Expr | np.generic) or is_array(output)):
        raise DTypeError("bad-backward", f"{name} has a backward, so it must return one expression.")
    count = len(args)
    places = [*float_places, *range(count, count + len(parameters))]  # of `inputs` among what `backward` returns

    def gradients(cotangent: Expr) -> list[Any]:
        found = backward(cotangent, *given, **kwargs)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != count + len(parameters):
            what = f"{count} arguments and then {len(parameters)} parameters" if parameters else f"{count} arguments"
            raise ArgumentError("bad-backward", f"the backward of {name} gives {len(found)} gradients, for {what}.")
        return [found[place] for place in places]

    result = _with_backward(name, output, inputs, places, gradients)
    given.clear()  # the tracer keeps `gradients`, and would compute each array that it holds as a result of the call
    return result


def _is_float(value: Any) -> bool:
    is_numeric = isinstance(value, Expr | np.generic) or is_array(value)
    return isinstance(value, float | complex) or (is_numeric and _holds_floats(value))


@builds
def _holds_floats(value: Any) -> bool:
    return node_of(value).dtype.is_inexact


@builds
def _marked(value: Any) -> Expr:
    return Expr(make(ir.Mark("variable"), resolve_grid(node_of(value))))


@builds
def _with_backward(
    name: str, output: Any, inputs: Sequence[Expr], places: Sequence[int], gradients: Callable[[Expr], list[Any]]
) -> Expr:
    """Return `output` in a node that also holds the formulas which `gradients` gives for the gradients of `inputs`."""
    result, nodes = resolve_grid(node_of(output)), [x._node for x in inputs]
    cotangent = make(ir.Mark("cotangent"), result)
    with differentiating([cotangent]):
        found = call_back(gradients, Expr(cotangent))
    formulas = []
    for place, node, gradient in zip(places, nodes, found, strict=True):
        formula = full(node.shape, scalar(0), node.dtype) if gradient is None else resolve_grid(node_of(gradient))
        if formula.shape != node.shape:
            raise ShapeError(
                "bad-backward",
                f"gradient {place} from the backward of {name} has shape {formula.shape}, not {node.shape}.",
            )
        is_for_real_input = formula.dtype.is_complex and not node.dtype.is_complex
        formulas.append(promote_to(apply("real", formula) if is_for_real_input else formula, node.dtype))
    return Expr(make(ir.CustomGradient(), result, cotangent, *nodes, *formulas))


class CustomGradient:
    """A CustomGradient is a function with a hand-written backward. `custom_grad` makes one."""

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any] | None) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward, self._backward = forward, backward

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Make `function` the backward, and return it, so that this can be used as a decorator."""
        self._backward = function
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = getattr(self, "__name__", "the function")
        if self._backward is None:
            raise ArgumentError("bad-backward", f"{name} has no backward yet. Mark one with @{name}.backward.")
        return call_with_backward(name, self._forward, self._backward, args, kwargs)


def custom_grad(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> CustomGradient:
    """Return `forward` as a function whose gradients come from `backward`.

    `backward(gradient, *args)` returns a gradient, or None, for each positional argument. As a decorator, this takes
    the backward later, by `@function.backward`.
    """
    if not callable(forward):
        raise DTypeError("not-a-function", f"custom_grad takes a function, not {type(forward).__name__}.")
    return CustomGradient(forward, backward)
