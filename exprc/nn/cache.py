"""The keys and values that attention keeps between decoding steps."""

from typing import NamedTuple

from exprc.dsl import Expr


class LayerCache(NamedTuple):
    """One layer's share, in a jitted step. Both arrays are (batch, heads, slots, features), a slot a position."""

    keys: Expr
    values: Expr

    def extended(self, positions: Expr, keys: Expr, values: Expr) -> tuple[Expr, Expr]:
        """Write the new positions in place, and give every slot."""
        self.keys[:, :, positions] = keys
        self.values[:, :, positions] = values
        return self.keys, self.values
