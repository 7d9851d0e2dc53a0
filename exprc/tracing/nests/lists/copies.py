"""Gives a nest its own copy of a list from outside, which the runtime makes as each call starts.

If the kernel changes a copy, the runtime writes that back before Python goes on.
"""

from __future__ import annotations

from exprc.ir.serial.kernel import POINTER
from exprc.tracing.nests.boxing import list_recipe
from exprc.tracing.nests.findings import ListType
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.reads import ItemTypes, Step
from exprc.tracing.nests.values import List, Outside, Tuple, Value, from_constant
from exprc.tracing.nests.variables import joined, widen


def as_list(nest: Nest, value: Value) -> Value:
    """Return the copy of a list from outside whose items are all alike, and any other value as it is."""
    outside = nest.outside
    if not isinstance(value, Outside) or type(example := outside.examples[value.read]) is not list:
        return value
    if value.read not in outside.lists:
        item_types = outside.examples[outside.find(Step.ITEM_TYPES, value.read)]
        if item_types is None:
            return value
        outside.find(Step.LENGTH, value.read, False)  # A long loop watches this, in case another thread changes it.
        site, place = (Step.ITEM_TYPES, value.read), outside.word_count
        list_type = _list_type(nest, site, item_types, is_shared=not outside.is_own_list(value.read))
        list_type.estimated_length = len(example) or None
        outside.lists[value.read] = copy = List(list_type, outside.receive(POINTER))
        outside.arguments[value.read] = list_recipe(nest, copy, place)
    return outside.lists[value.read]


def _list_type(nest: Nest, site: tuple[object, ...], item_types: ItemTypes, is_shared: bool) -> ListType:
    list_type = nest.findings.list_type_at(site)
    list_type.is_shared |= is_shared
    if item_types.kinds:
        widen(list_type, _form(nest, site, item_types, is_shared))
    return list_type


def _form(nest: Nest, site: tuple[object, ...], item_types: ItemTypes, is_shared: bool) -> Value:
    if list in item_types.kinds:
        return List(_list_type(nest, (*site, list), item_types.inner[0], is_shared), nest.code.temporary(POINTER))
    if tuple in item_types.kinds:
        return Tuple(
            tuple([_form(nest, (*site, place), each, is_shared) for place, each in enumerate(item_types.inner)])
        )
    return joined([from_constant(kind()) for kind in sorted(item_types.kinds, key=repr)], 0)
