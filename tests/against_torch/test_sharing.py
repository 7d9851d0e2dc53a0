"""PyTorch's and JAX's arrays go in and out without a copy."""

import numpy as np
import pytest

from exprc import DeviceError, jit
from tests.helpers import refused

pytestmark = pytest.mark.torch


def test_torch_tensors_are_read_and_written_in_place():
    import torch

    x, out = torch.arange(6.0).reshape(2, 3).T, torch.zeros(3, 2)
    result = jit(lambda x, out: np.add(x, 1, out=out) * 2)(x, out)
    assert out.tolist() == (x + 1).tolist() and torch.from_dlpack(result).data_ptr() == result.ctypes.data
    assert jit(lambda x: x)(x).ctypes.data == x.data_ptr()
    with refused(DeviceError, "needs-copy", "resolve_neg"):
        jit(np.exp)(torch.tensor([1j]).conj().imag)
    with refused(DeviceError, "needs-copy", "detach"):
        jit(np.exp)(x.requires_grad_())


def test_jax_arrays_are_shared():
    import jax

    x = jax.numpy.arange(4096.0)
    result = jit(np.sqrt)(x)
    assert jit(lambda x: x)(x).ctypes.data == x.unsafe_buffer_pointer()
    assert jax.dlpack.from_dlpack(result).unsafe_buffer_pointer() == result.ctypes.data
    assert jit(np.sum)(x[:3].astype("bfloat16")) == 3
