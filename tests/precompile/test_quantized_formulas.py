import textwrap

import numpy as np
import pytest

import exprc
from tests.helpers import assert_close
from tests.precompile.registry_folders import scanned_once

SOURCE = """
    def linear(x, packed, scales):
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, 32)
        return x @ ((codes.astype(np.float32) - 8) * scales).reshape(len(packed), -1).T

    specs = exprc.Spec((1, 128)), exprc.Spec((64, 64), dtype=np.uint8), exprc.Spec((64, 4, 1))
    anchored = exprc.anchor(*specs)(exprc.jit(linear))
"""


@pytest.mark.sweep
@pytest.mark.parametrize(("columns", "depth"), [(64, 128), (70, 192)])
def test_a_registry_serves_a_quantised_formula_at_any_size(new_process, new_engine, columns, depth):
    names = {"exprc": exprc, "np": np}
    exec(textwrap.dedent(SOURCE), names)
    exprc.load_registry(scanned_once(SOURCE))
    random = np.random.default_rng(0)
    x, scales = random.random((1, depth), np.float32), random.random((columns, depth // 32, 1), np.float32)
    arguments = x, random.integers(0, 256, (columns, depth // 2), np.uint8), scales
    linear = exprc.jit(names["linear"], engine=new_engine(strict=True))
    assert_close(linear(*arguments), names["linear"](*arguments), 1e-4)
