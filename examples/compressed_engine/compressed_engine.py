"""A new engine: its tensors are kept compressed, and NumPy computes them one step at a time.

Once this folder is installed, `exprc.open_engine("compressed")` gives one.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import exprc
from exprc import dsl, nn


class Packed(NamedTuple):
    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype


class CompressedEngine(exprc.CustomEngine):
    def upload(self, array: np.ndarray) -> Packed:
        return Packed(zlib.compress(array.tobytes(), level=1), array.shape, array.dtype)

    def download(self, buffer: Packed) -> np.ndarray:
        return np.frombuffer(zlib.decompress(buffer.data), buffer.dtype).reshape(buffer.shape)

    def compile(self, steps: Sequence[exprc.Step], results: Sequence[int]) -> Callable[..., list[Packed]]:
        # An engine takes over the ops that it has code for, and leaves the others to their definition.
        functions = [np.matmul if step.op == "matmul" else step.evaluate for step in steps]

        def run(*inputs: Packed) -> list[Packed]:
            values = [self.download(buffer) for buffer in inputs]
            for step, function in zip(steps, functions, strict=True):
                values.append(function(*(values[place] for place in step.operands)))
            return [self.upload(values[place]) for place in results]

        return run


if __name__ == "__main__":
    engine = CompressedEngine()
    model = nn.Sequential(nn.Linear(8, 16, engine=engine), nn.GELU(), nn.Linear(16, 2, engine=engine))
    print(np.asarray(dsl.compute(engine, model(np.ones((3, 8), np.float32)))))
