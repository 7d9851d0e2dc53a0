"""Defines the table in which each topic's module lists its formulas. `dispatch.all_formulas` merges the tables."""

from collections.abc import Callable
from typing import Any, TypeVar

Formula = Callable[..., Any]  # It takes an `ExprBuilder`, and then the arguments of NumPy's function.
Decorated = TypeVar("Decorated", bound=Formula)


class FormulaTable(dict[Any, Formula]):
    """The table maps each of NumPy's functions and ufuncs to its formula."""

    def implements(self, *functions: Any) -> Callable[[Decorated], Decorated]:
        """Return a decorator that enters a formula for all of the given functions."""

        def enter(formula: Decorated) -> Decorated:
            self.update(dict.fromkeys(functions, formula))
            return formula

        return enter
