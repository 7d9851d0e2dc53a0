"""This module has `gradcheck`, which compares gradients with finite differences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.array import trees
from exprc.array.expr import Expr
from exprc.array.operands import node_of
from exprc.dsl.computing import compute
from exprc.dsl.gradients import is_array, with_gradients
from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import ComputeEngine
from exprc.engines.runner import runner_of
from exprc.engines.tensor import leaf_node
from exprc.errors import ArgumentError, ExprcError
from exprc.ir.builders.control_flow import outputs_of, placeholder, unrolled
from exprc.ir.builders.elementwise import apply, scalar
from exprc.ir.builders.grid import resolve_grid
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, Parameter, bodies_of, with_bodies
from exprc.ir.graph.dtypes import as_dtype
from exprc.ir.graph.nodes import Node, make, rewrite, topological, with_operands
from exprc.passes.rewrites.grid_views import lower_grid_views

__traceable__ = False  # these functions run plans, so jit calls them with real arrays

STEP = 1e-6
FINE_STEP = 1e-9  # this is tried next, for a function that bends within STEP
MOST_ELEMENTS = 128  # so many elements of an array are checked one by one, and a random direction covers the rest
TOLERANCES = {8: 1e-5, 4: 1e-3, 2: 5e-2, 1: 0.5}  # the key is the size in bytes of the formula's narrowest float


def gradcheck(
    engine: ComputeEngine, layer_or_fn: Callable[..., Any], *inputs: Any, raise_exception: bool = True
) -> bool:
    """Check the gradients that `engine` gives for the float arrays in `inputs`, and for a layer's parameters.

    The finite differences are taken in float64 on the CPU, with what `stop_gradient` marks held still. Return True if
    they agree. Otherwise raise `gradient-mismatch` and name the element, or return False without `raise_exception`.
    """
    runner_of(engine)  # this refuses anything but an engine
    random = np.random.default_rng(0)
    values: list[Any] = []
    structure = trees.flatten(inputs, values)
    given = [Expr(leaf_node(np.array(x))) if is_array(x) else x for x in values]
    variables = {f"input {n}": x for n, x in enumerate(given) if is_array(values[n]) and x._node.dtype.is_inexact}
    variables |= getattr(layer_or_fn, "__exprc_parameters__", dict)()
    if not variables:
        raise ArgumentError("nothing-to-check", "gradcheck needs a float array among the inputs, or a parameter.")

    def objective() -> Any:
        """Return a sum of the outputs with random weights, and the sum of those terms' magnitudes."""
        outputs: list[Any] = []
        trees.flatten(layer_or_fn(*trees.unflatten(structure, iter(given))), outputs)
        floats = [resolve_grid(part) for node in map(node_of, outputs) for part in _float_parts(node)]
        terms = [Expr(x) * np.array(random.standard_normal(x.shape), x.dtype.arithmetic.numpy) for x in floats]
        return sum(x.sum() for x in terms), sum(abs(x).sum() for x in terms)

    # The forward pass may change a layer's state, such as its running statistics, so that is put back.
    state: dict[str, Any] = getattr(layer_or_fn, "__exprc_state__", dict)()
    saved = [(x.data, np.array(x.data)) for x in state.values() if not x.data.is_frozen]
    (value, magnitude), formulas = with_gradients(objective, list(variables.values()), has_aux=True)
    for tensor, before in saved:
        tensor.engine.write(tensor, before)

    gradients = [_widened_array(x) for x in compute(engine, tuple(formulas))]
    largest = max(abs(gradient).max(initial=0) for gradient in gradients)
    reference = _Reference(value._node, magnitude._node)
    for (name, variable), gradient in zip(variables.items(), gradients, strict=True):
        if complaint := reference.disagreement(variable._node, gradient, largest, random):
            if raise_exception:
                raise ExprcError("gradient-mismatch", f"the gradient for {name} is wrong: {complaint}.")
            return False
    return True


def _float_parts(node: Node) -> list[Node]:
    if node.dtype.is_complex:
        return [apply("real", node), apply("imag", node)]
    return [node] if node.dtype.is_inexact else []


def _widened_array(value: Any) -> NDArray[Any]:
    """Return a copy of an array or a tensor, in float64 or complex128 if it holds floats or complex numbers."""
    dtype = as_dtype(value.dtype)
    return np.array(value, dtype.widest.numpy if dtype.is_inexact else None)


def _directions(array: NDArray[Any], random: np.random.Generator) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the directions to check, each after its description: single elements, and then a random one."""
    shape, size = array.shape, array.size
    units = {"in the real part ": 1, "in the imaginary part ": 1j} if array.dtype.kind == "c" else {"": 1}
    for index in sorted(random.permutation(size)[:MOST_ELEMENTS]):
        for part, unit in units.items():
            direction = np.zeros(shape, array.dtype)
            direction.flat[index] = unit
            yield f"{part}at {tuple(map(int, np.unravel_index(index, shape)))}", direction
    mixed = sum(unit * random.standard_normal(shape) for unit in units.values())
    yield "along a random direction", mixed / np.sqrt(max(size, 1))


def _unrolled_for_constants(node: Node, operands: tuple[Node, ...]) -> Node:
    """Unroll a loop that has a `stop_gradient` inside, so that its value can be held still on each trip."""
    if not (isinstance(node.operation, ir.Output) and _has_constant(loop := operands[0].operation)):
        return with_operands(node, operands)
    if not isinstance(loop, ir.Loop) or loop.length is None or loop.stops:
        raise ArgumentError("nothing-to-check", "gradcheck cannot hold a stop_gradient still inside a branch.")
    return rewrite([unrolled(operands[0])[node.operation.number]], _unrolled_for_constants)[0]


def _has_constant(operation: ir.Operation) -> bool:
    inner = [node.operation for body in bodies_of(operation) for node in body.nodes]
    return ir.Mark("constant") in inner or any(map(_has_constant, inner))


class _Reference:
    """A _Reference evaluates the same formula in float64, on copies of its arrays that it is free to perturb."""

    def __init__(self, root: Node, magnitude: Node) -> None:
        self.engine, self.copies = CpuEngine(threads=1, strict=False), dict[int, NDArray[Any]]()
        sizes = [node.dtype.part.size for node in topological([root]) if node.dtype.is_inexact]
        self.tolerance = TOLERANCES[min(sizes)]
        self.root, magnitude = self._in_float64([root, magnitude])
        self.magnitude = float(compute(self.engine, Expr(magnitude)))

    def _in_float64(self, roots: Sequence[Node]) -> list[Node]:
        return rewrite(rewrite(lower_grid_views(roots), _unrolled_for_constants), self._widened)

    def _widened(self, node: Node, operands: Sequence[Node]) -> Node:
        """Return the node in float64. A constant is computed once, and a hand-written backward is dropped."""
        is_float = node.dtype.is_inexact
        if type(node.value) is Parameter:
            return placeholder(node.shape, node.dtype.widest) if is_float else node
        if isinstance(node.operation, ir.Output):
            return outputs_of(operands[0])[node.operation.number]
        if bodies_of(node.operation):
            return make(with_bodies(node.operation, self._widened_body), *operands)
        if node.typed.is_input:
            copy = _widened_array(node.value)
            return leaf_node(self.copies.setdefault(id(node.value), copy))
        if isinstance(node.operation, ir.Scalar) and is_float:
            return scalar(np.float64(node.value))
        if isinstance(node.operation, ir.Cast) and is_float:
            return make(ir.Cast(node.dtype.widest, False), *operands)
        if node.operation == ir.Mark("constant"):
            return leaf_node(compute(self.engine, Expr(operands[0])))
        if isinstance(node.operation, ir.CustomGradient):
            return operands[0]
        return with_operands(node, tuple(operands))

    def _widened_body(self, body: Body) -> Body:
        widened = self._in_float64([*body.parameters, *body.results])
        return Body(widened[: len(body.parameters)], widened[len(body.parameters) :])

    def _slope(self, array: NDArray[Any], direction: NDArray[Any], step: float) -> tuple[float, float]:
        """Return the central difference along `direction`, and a bound on what rounding has added to it."""
        original, ends = array.copy(), []
        for sign in (1, -1):
            array[...] = original + sign * step * direction
            ends.append(float(np.asarray(compute(self.engine, Expr(self.root)))))
        array[...] = original
        return (ends[0] - ends[1]) / (2 * step), 2e-15 * self.magnitude / step

    def _agrees(self, actual: float, expected: float, noise: float, typical: float, largest: float) -> bool:
        """Return whether a claimed slope is within the tolerance of a finite difference.

        A gradient that is truly 0 comes out as what rounding leaves of the largest gradient, so that counts too.
        """
        scale = typical if abs(expected) > noise else max(typical, 0.01 * largest)
        return abs(actual - expected) <= self.tolerance * (abs(expected) + scale) + noise

    def disagreement(
        self, variable: Node, gradient: NDArray[Any], largest: float, random: np.random.Generator
    ) -> str | None:
        """Describe the first place where `gradient` differs from finite differences, or return None."""
        array = self.copies.get(id(variable.value), np.zeros_like(gradient))
        typical = float(np.sqrt(np.mean(abs(gradient) ** 2))) if gradient.size else 0
        for where, direction in _directions(array, random):
            actual = float(np.sum((gradient.conj() * direction).real, where=direction != 0))
            expected, noise = self._slope(array, direction, STEP)
            if self._agrees(actual, expected, noise, typical, largest):
                continue
            finer, _ = self._slope(array, direction, FINE_STEP)
            if not math.isclose(actual, finer, rel_tol=self.tolerance):
                return f"{where} it is {actual:.6g}, and finite differences give {expected:.6g}"
        return None
