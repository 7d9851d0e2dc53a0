"""Rewrites a graph that reads frozen arrays, so that it reads their folds and panels instead."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.builders.elementwise import promote_to, typed_input
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node, leaf_identity, topological, with_operands
from exprc.passes.driver import run_graph_passes
from exprc.passes.frozen.folding import Formula, find_folds, formula_of, has_run_time_sizes
from exprc.passes.frozen.panels import Panels, PanelWidth, array_in, operand_in, panels_for

_Source: TypeAlias = int | Node  # This is the number of a frozen argument, or a fold.


class Literal(NamedTuple):
    """This is a number in a fold that is no argument of the call."""

    value: float


class Fold(NamedTuple):
    """This is a formula, with the number of the call's argument or else a literal for each of its leaves."""

    formula: Formula
    leaves: tuple[int | Literal, ...]


class Prepared(NamedTuple):
    """This is an array that a specialised graph reads: a frozen argument, by its number, or the result of a fold."""

    source: int | Fold
    panels: Panels | None  # It is dense if this is None.


class Specialised(NamedTuple):
    """This graph's leaves are the arguments that are not frozen, in their order, and then the prepared arrays."""

    roots: list[Node]
    leaves: list[Node]
    prepared: list[Prepared]


def specialise(
    roots: Sequence[Node],
    leaves: Sequence[Node],
    frozen: Mapping[int, Panels | None],
    panel_width: PanelWidth | None,
    by_size: bool,
) -> Specialised:
    """Return the graph on prepared arrays. `frozen` says how each frozen argument lies at present, by its number.

    An array that lies in panels stays so. Without `panel_width`, nothing is folded and no array changes its layout, so
    the kernels are those of a model that is not frozen, which is what a registry holds.
    """
    numbers = {leaf_identity(leaf): number for number, leaf in enumerate(leaves)}

    def is_frozen(node: Node) -> bool:
        return node.typed.is_input and numbers.get(leaf_identity(node)) in frozen

    # The products of convolutions and of backward passes appear only in these passes.
    graph = run_graph_passes(roots, by_size) if panel_width else list(roots)
    folds = find_folds(graph, is_frozen) if panel_width else set()
    order = _outside_folds(graph, folds)
    sources: dict[Node, _Source] = {node: numbers[leaf_identity(node)] for node in order if is_frozen(node)}
    sources |= {fold: fold for fold in folds}
    layouts: dict[_Source, Panels] = {number: panels for number, panels in frozen.items() if panels}
    products = [node for node in order if isinstance(node.operation, ir.Matmul) and node not in folds]
    in_place = _choose_panels(products, sources, layouts, panel_width) if panel_width else {}

    stored: dict[_Source, Node] = {}
    new: dict[Node, Node] = {}
    for node in order:
        if node in sources:
            source, panels = sources[node], layouts.get(sources[node])
            if source not in stored:
                stored[source] = _leaf(
                    node, Prepared(_fold(node, numbers) if node in folds else numbers[leaf_identity(node)], panels)
                )
            array = array_in(stored[source], panels, node.shape) if panels else stored[source]
            new[node] = promote_to(array, node.dtype)
        elif node in in_place:
            (left, right), (source, first) = node.operands, in_place[node]
            operand = promote_to(operand_in(stored[source], first, right.shape), right.dtype)
            new[node] = with_operands(node, (new[left], operand))
        else:
            new[node] = with_operands(node, tuple([new[operand] for operand in node.operands]))
    passed = [leaf for number, leaf in enumerate(leaves) if number not in frozen]
    prepared = [leaf.value for leaf in stored.values()]
    return Specialised([new[root] for root in graph], [*passed, *stored.values()], prepared)


def _leaf(node: Node, prepared: Prepared) -> Node:
    """Return the leaf for the prepared array that holds the node's value."""
    dtype = node.dtype.arithmetic if isinstance(prepared.source, Fold) else node.dtype
    return Node(typed_input(prepared.panels.shape if prepared.panels else node.shape, dtype), (), prepared)


def _choose_panels(
    products: Sequence[Node], sources: Mapping[Node, _Source], layouts: dict[_Source, Panels], panel_width: PanelWidth
) -> dict[Node, tuple[_Source, int]]:
    """Add to `layouts` the panels that suit the first product to read each source.

    Return the products whose right operand is then a run of panels, each with that source and the run's first panel.
    """
    in_place = {}
    for product in products:
        base, views = _through_views(product.operands[1])
        if base in sources and (found := panels_for(base, views, panel_width)):
            panels, first = found
            if layouts.setdefault(sources[base], panels) == panels:
                in_place[product] = sources[base], first
    return in_place


def _outside_folds(roots: Sequence[Node], folds: set[Node]) -> list[Node]:
    """Return the nodes that are left once each fold is a leaf, operands first."""
    order, needed = topological(roots), set(roots)
    for node in reversed(order):
        if node in needed and node not in folds:
            needed.update(node.operands)
    return [node for node in order if node in needed]


def _through_views(node: Node) -> tuple[Node, list[Node]]:
    """Return the node beneath the views whose sizes are fixed, and those views from the innermost on."""
    views: list[Node] = []
    while isinstance(node.operation, ir.Rearrange | ir.Reshape | ir.Slice) and not has_run_time_sizes(node):
        views.insert(0, node)
        node = node.operands[0]
    return node, views


def _fold(node: Node, numbers: Mapping[object, int]) -> Fold:
    formula, leaves = formula_of(node)
    return Fold(formula, tuple([numbers.get(leaf_identity(leaf), Literal(leaf.value)) for leaf in leaves]))
