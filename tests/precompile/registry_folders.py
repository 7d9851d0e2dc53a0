"""Small registries, scanned from source that a test writes."""

import functools
import itertools
import math
import textwrap
from unittest import mock

from exprc.codegen_cpu.targets import host_targets
from exprc.precompile.building import build
from exprc.precompile.recipe import Recipe
from exprc.precompile.sources import find_launches
from tests import sharing

SCALE = """
    @exprc.anchor(exprc.Spec((4, 8)), 0.5)
    def scale(x, factor):
        return x * factor
"""

_numbers = itertools.count()


def write_source(folder, text):
    """A module with a name of its own."""
    path = folder / f"layers_{next(_numbers)}.py"
    path.write_text(f"import numpy as np\nimport exprc\nfrom exprc import dsl, nn\n{textwrap.dedent(text)}")
    return path


def quick_scan(*sources, dtypes=("float32",)):
    return Recipe([str(source) for source in sources], [host_targets()[-1].name], dtypes)


def scanned(folder, text, dtypes=("float32",)):
    """This starts no workers, which could not use the code that the run has compiled. They have tests of their own."""
    with mock.patch("exprc.precompile.compiling.JOBS_WORTH_WORKERS", math.inf):
        build(quick_scan(write_source(folder, text), dtypes=dtypes), folder / "registry")
    return folder / "registry"


@functools.cache
def scanned_once(text):
    """For a test that only reads the registry, and runs on several engines."""
    return scanned(sharing.new_folder(), text)


def launches_of(source):
    return [launch for found in find_launches([str(source)], ["float32"]) for launch in found.launches]
