"""One formula on a local Dask cluster, with and without `jit`: `python -m bench.cluster`."""

import statistics
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import exprc
from exprc.system import SYSTEM

ROUNDS = 5


def formula(x):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return (np.tanh(z) * np.exp(-0.5 * z * z) + np.log1p(np.abs(z)) * np.sin(z)).mean(axis=0)


def main() -> None:
    cluster = LocalCluster(
        n_workers=SYSTEM.usable_cpus(), threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    )
    with cluster, Client(cluster):
        wait(x := da.random.default_rng(0).random((65536, 1024), chunks=(4096, 1024)).persist())
        functions, seconds = {"Dask": formula, "Dask with exprc": exprc.jit(formula)}, {}
        np.testing.assert_allclose(*[function(x).compute() for function in functions.values()], atol=1e-12)
        for _ in range(ROUNDS):
            for name, function in functions.items():
                start = time.perf_counter()
                function(x).compute()
                seconds.setdefault(name, []).append(time.perf_counter() - start)
    plain, ours = map(statistics.median, seconds.values())
    print(f"{x.nbytes >> 20} MB: Dask {plain:.2f} s, with exprc {ours:.2f} s, ratio {plain / ours:.2f}")


if __name__ == "__main__":
    main()
