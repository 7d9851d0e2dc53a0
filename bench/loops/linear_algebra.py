"""Linear algebra by hand."""

import math

import numpy as np

from bench.loops.field import Field

programs = Field()


@programs.add(lambda rng, n: (rng.normal(size=(2 * n, n)),), small=4, full=200)
def gram_schmidt(a):
    """Factors `a` into Q and R by the modified Gram-Schmidt process."""
    n = a.shape[1]
    q = a.copy()
    r = np.zeros((n, n))
    for j in range(n):
        r[j, j] = np.linalg.norm(q[:, j])
        q[:, j] /= r[j, j]
        for k in range(j + 1, n):
            r[j, k] = np.dot(q[:, j], q[:, k])
            q[:, k] -= r[j, k] * q[:, j]
    return q, r


def rotate(a, p, q):
    """Zeroes a[p, q] and a[q, p] with one plane rotation."""
    theta = (a[q, q] - a[p, p]) / (2 * a[p, q])
    t = math.copysign(1.0, theta) / (abs(theta) + math.sqrt(theta**2 + 1))
    c = 1 / math.sqrt(t**2 + 1)
    s = t * c
    for k in range(len(a)):
        a[k, p], a[k, q] = c * a[k, p] - s * a[k, q], s * a[k, p] + c * a[k, q]
    for k in range(len(a)):
        a[p, k], a[q, k] = c * a[p, k] - s * a[q, k], s * a[p, k] + c * a[q, k]


@programs.add(lambda rng, n: (np.cov(rng.normal(size=(n, 3 * n))),), small=4, full=30)
def jacobi_eigenvalues(matrix, tol=1e-10, max_sweeps=50):
    a = matrix.copy()
    n = a.shape[0]
    for _ in range(max_sweeps):
        off_diagonal = np.sqrt(np.sum(np.triu(a, 1) ** 2))
        if off_diagonal < tol:
            break
        for p in range(n - 1):
            for q in range(p + 1, n):
                if abs(a[p, q]) > 1e-14:
                    rotate(a, p, q)
    return np.sort(np.diag(a))


def _sparse_matrix(rng, n):
    indptr = np.concatenate([[0], np.cumsum(rng.integers(3, 12, n))])
    return rng.random(indptr[-1]), rng.integers(0, n, indptr[-1]), indptr


def csr_matvec(data, indices, indptr, x):
    y = np.zeros(len(indptr) - 1)
    for row in range(len(y)):
        for k in range(indptr[row], indptr[row + 1]):
            y[row] += data[k] * x[indices[k]]
    return y


@programs.add(_sparse_matrix, small=8, full=2000)
def sparse_power_iteration(data, indices, indptr, tol=1e-9):
    """Finds the largest eigenvalue of a matrix in compressed rows, and its vector."""
    n = len(indptr) - 1
    x = np.ones(n) / math.sqrt(n)
    eigenvalue = 0.0
    for _ in range(500):
        y = csr_matvec(data, indices, indptr, x)
        estimate = x @ y
        x = y / np.linalg.norm(y)
        if abs(estimate - eigenvalue) < tol * abs(estimate):
            return estimate, x
        eigenvalue = estimate
    raise RuntimeError("the power iteration did not converge")
