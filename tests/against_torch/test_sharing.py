"""PyTorch's and JAX's arrays go in and out without a copy."""

import numpy as np
import pytest

from exprc import DeviceError, jit
from tests.helpers import assert_close, call_at, floats, refused

pytestmark = pytest.mark.torch


def test_torch_tensors_are_read_and_written_in_place():
    import torch

    x, out = torch.arange(6.0).reshape(2, 3).T, torch.zeros(3, 2)

    def add_into(x, out):
        out += x + 1
        return out * 2

    for wrap in (lambda function: function, jit):  # NumPy itself takes no tensor there
        with pytest.raises(TypeError, match="must be of ArrayType"):
            wrap(lambda x, out: np.add(x, 1, out=out))(x, out)
    result = jit(add_into)(x, out)
    assert out.tolist() == (x + 1).tolist() and torch.from_dlpack(result).data_ptr() == result.ctypes.data
    assert jit(lambda x: x)(x).ctypes.data == x.data_ptr()


def test_a_torch_tensor_that_numpy_cannot_see_is_refused_with_its_code():
    import torch

    with refused(DeviceError, "needs-copy", "resolve_neg"):
        jit(np.exp)(torch.tensor([1j]).conj().imag)
    with refused(DeviceError, "needs-copy", "detach"):
        jit(np.exp)(torch.ones(3, requires_grad=True))


def test_jax_arrays_are_shared():
    import jax

    x = jax.numpy.arange(4096.0)
    result = jit(np.sqrt)(x)
    assert jit(lambda x: x)(x).ctypes.data == x.unsafe_buffer_pointer()
    assert jax.dlpack.from_dlpack(result).unsafe_buffer_pointer() == result.ctypes.data
    assert jit(np.sum)(x[:3].astype("bfloat16")) == 3


def assert_keeps_meaning(function, level, *arguments):
    jitted, expected = jit(function), np.asarray(function(*arguments))
    for result in (jitted(*arguments), call_at(level, jitted, *arguments)):
        assert isinstance(result, np.ndarray | np.generic) and result.dtype == expected.dtype
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("level", "function"),
    [
        ("replay", lambda x, ids: (x * 2 + 1).sum(0) / 3),
        ("replay", lambda x, ids: x @ (x * x)),
        ("rerun", lambda x, ids: (x * 2).std()),  # which divides by n - 1
        ("rerun", lambda x, ids: (x * 2).max(1).values + 1),
        ("rerun", lambda x, ids: (x * 2).transpose(0, 1)),
        ("rerun", lambda x, ids: (x * 2).repeat(2, 1)),
        ("rerun", lambda x, ids: x * ids + ids / 2),  # which stays float32
        ("rerun", lambda x, ids: x.view(-1) * x.size(0)),
    ],
)
def test_a_torch_tensor_keeps_its_meaning(level, function):
    import torch

    assert_keeps_meaning(function, level, torch.from_numpy(floats(3, 3)), torch.arange(3))


@pytest.mark.parametrize(
    ("level", "function"),
    [
        ("replay", lambda x, ids: (x - x.mean(0)) / x.std(0)),
        ("rerun", lambda x, ids: (x * 2)[ids + 9]),  # which clamps
        ("rerun", lambda x, ids: (x * 2).at[0].set(5) + 1),
        ("rerun", lambda x, ids: x * ids + ids / 2),  # which stays float32
    ],
)
def test_a_jax_array_keeps_its_meaning(level, function):
    import jax.numpy as jnp

    assert_keeps_meaning(function, level, jnp.asarray(floats(3, 3)), jnp.arange(3))
