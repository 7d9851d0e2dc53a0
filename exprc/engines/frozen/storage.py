"""This module has the storage of a frozen tensor, which nothing but a binding can reach."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from exprc.errors import ArgumentError
from exprc.ir.graph.dtypes import as_dtype

if TYPE_CHECKING:
    from exprc.engines.backend import Backend, Storage
    from exprc.passes.frozen.panels import Panels

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Contents:
    """These are a frozen tensor's elements as they lie at present. A binding lasts as long as its contents do."""

    storage: Storage
    panels: Panels | None  # The storage is dense if this is None.


class FrozenStorage:
    """A FrozenStorage stands in a tensor for the backend's own. No plain executable takes it, so none can write to it.

    It starts dense. The first product that reads it may have it laid out in panels, which then replace the dense array.
    """

    __slots__ = ("__weakref__", "_backend", "contents", "dtype", "is_prepared", "serial", "shape")

    def __init__(self, backend: Backend, dense: Storage, is_prepared: bool = True) -> None:
        self._backend = backend
        self.is_prepared = is_prepared  # Otherwise a graph that reads it gets no folds and no panels.
        self.shape: tuple[int, ...] = tuple(dense.shape)
        self.dtype: Any = dense.dtype
        self.contents = Contents(dense, None)
        self.serial = next(_serials)  # Unlike an identity, this is never used again.

    def dense(self) -> Storage:
        """Return the elements in a dense storage, which the caller must neither write nor hand to a user."""
        contents = self.contents
        if contents.panels is None:
            return contents.storage
        dense = self._backend.allocate(self.shape, as_dtype(self.dtype))
        _in_order_of(contents.panels, dense)[...] = contents.storage.reshape(contents.panels.reordered_digits)
        return dense

    def laid_out(self, panels: Panels | None) -> Contents | None:
        """Return the contents in this layout, or None if they lie in other panels already."""
        contents = self.contents
        if panels and contents.panels is None:
            storage = self._backend.allocate(panels.shape, as_dtype(self.dtype))
            storage.reshape(panels.reordered_digits)[...] = _in_order_of(panels, contents.storage)
            contents = self.contents = Contents(storage, panels)
        return contents if contents.panels == panels else None


def _in_order_of(panels: Panels, dense: Storage) -> Storage:
    """Return a view that lists the elements as the panels do. Only a backend of NumPy arrays asks for panels."""
    return dense.reshape(panels.digits).transpose(panels.order)


def refuse_write(storage: Storage) -> None:
    """Raise an error if the storage, which is about to be written, is frozen."""
    if type(storage) is FrozenStorage:
        raise ArgumentError(
            "frozen-parameter",
            f"this would write to a frozen tensor of shape {storage.shape}. Change the model that nn.freeze was "
            "given, and freeze it again.",
        )
