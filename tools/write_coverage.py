"""Writes the table at the end of docs/numpy.md, which lists what works on expressions.

Run `python tools/write_coverage.py` after adding a formula or an op. A test fails while the page is out of date.
"""

from pathlib import Path
from typing import Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numpy_api import creation, dispatch
from exprc.array.numpy_api.accumulations import ACCUMULATED
from exprc.array.scipy_api import filters, normal, special
from exprc.ir.graph.elementwise.op_table import OPS

PAGE = Path(__file__).parent.parent / "docs/numpy.md"
MARK = "<!-- Written by tools/write_coverage.py -->\n"


def row_title(function: Any) -> str:
    """Return the title of the row that lists a function which has a formula."""
    if isinstance(function, np.ufunc):
        return "Ufuncs"
    return "`np.linalg`" if getattr(np.linalg, function.__name__, None) is function else "Functions"


def page() -> str:
    """Return the text of the page, with everything after `MARK` written afresh."""
    ufuncs = [name for name in OPS if isinstance(getattr(np, name, None), np.ufunc)]
    rows: dict[str, list[str]] = {"Ufuncs": ufuncs, "Functions": [], "`np.linalg`": []}
    for function in dispatch.all_formulas():
        rows[row_title(function)].append(function.__name__)
    reductions = [f"{ufunc.__name__}.reduce" for ufunc in dispatch.REDUCTIONS]
    accumulations = [f"{ufunc.__name__}.accumulate" for ufunc in (np.add, *ACCUMULATED)]
    updates = [f"{ufunc.__name__}.at" for ufunc in dispatch.UPDATES]
    rows["Functions"] += ["bincount", "histogram"]  # The tracer has rules for these.
    rows["Ufuncs' methods"] = [*reductions, *accumulations, *updates, "outer"]
    rows["Makers"] = [function.__name__ for function in creation.MAKERS]
    members = {name for name in vars(Expr) if hasattr(np.ndarray, name) and not name.startswith("_")}
    rows["An array's members"] = list(members - {"item", "tolist"})  # These two give Python values, not expressions.
    rows["`scipy.special`"] = [*special.ufunc_formulas, *special.formulas]
    rows["`scipy.stats.norm`, also frozen"] = list(normal.formulas)
    rows["`scipy.ndimage`"] = list(filters.formulas)
    lines = [f"| {title} | `{' '.join(sorted(names))}` |\n" for title, names in rows.items()]
    prose = PAGE.read_text("utf-8").partition(MARK)[0]
    return "".join([prose, MARK, "\n| Kind | Names |\n|---|---|\n", *lines])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
