"""The build hook runs this script in place of `scan-exprs`, so that a build needs none of the command line's packages.

Its arguments are the registry's folder, and the fields of a `Recipe` as JSON.
"""

import json
import sys
from pathlib import Path

from exprc.errors import ExprcError
from exprc.precompile.building import build
from exprc.precompile.progress import LoggedProgress
from exprc.precompile.recipe import Recipe
from exprc.support.collector import collect_rarely

if __name__ == "__main__":
    collect_rarely()
    _, folder, fields = sys.argv
    try:
        build(Recipe(**json.loads(fields)), Path(folder), LoggedProgress())
    except ExprcError as error:
        sys.exit(f"[{error.code}] {error.message}")
