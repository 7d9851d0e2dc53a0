"""The keys and values that attention keeps between decoding steps."""

from typing import NamedTuple

from exprc.dsl import Expr


class LayerCache(NamedTuple):
    """One layer's share, as a jitted step sees it. Both arrays are (batch, heads, slots, features), a slot a position.

    Slots that are not written yet must be finite, because attention weighs them by zero rather than skipping them.
    """

    keys: Expr
    values: Expr

    def extended(self, positions: Expr, keys: Expr, values: Expr) -> tuple[Expr, Expr]:
        """Write the new positions in place, and give every slot."""
        self.keys[:, :, positions] = keys
        self.values[:, :, positions] = values
        return self.keys, self.values
