"""Fluids."""

import numpy as np

from bench.loops.field import Field

programs = Field()


def laplacian(f, h):
    return (f[2:, 1:-1] + f[:-2, 1:-1] + f[1:-1, 2:] + f[1:-1, :-2] - 4 * f[1:-1, 1:-1]) / h**2


@programs.add(lambda rng, n: (np.zeros((n, n)), np.zeros((n, n)), rng.uniform(0.9, 1.1), 2 * n), small=6, full=65)
def lid_driven_cavity(psi, omega, lid_speed, steps, viscosity=0.01, dt=0.002):
    """Advances the stream function and the vorticity in place, and returns the velocities."""
    h = 1 / (psi.shape[0] - 1)
    for _ in range(steps):
        for _ in range(20):
            psi[1:-1, 1:-1] = 0.25 * (
                psi[2:, 1:-1] + psi[:-2, 1:-1] + psi[1:-1, 2:] + psi[1:-1, :-2] + h**2 * omega[1:-1, 1:-1]
            )

        omega[0, :] = -2 * psi[1, :] / h**2
        omega[-1, :] = -2 * psi[-2, :] / h**2 - 2 * lid_speed / h
        omega[:, 0] = -2 * psi[:, 1] / h**2
        omega[:, -1] = -2 * psi[:, -2] / h**2

        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = -(psi[1:-1, 2:] - psi[1:-1, :-2]) / (2 * h)
        domega_dx = (omega[1:-1, 2:] - omega[1:-1, :-2]) / (2 * h)
        domega_dy = (omega[2:, 1:-1] - omega[:-2, 1:-1]) / (2 * h)
        omega[1:-1, 1:-1] += dt * (viscosity * laplacian(omega, h) - u * domega_dx - v * domega_dy)
    return u, v


GAMMA = 1.4


def primitives(state):
    density = state[0]
    velocity = state[1] / density
    pressure = (GAMMA - 1) * (state[2] - 0.5 * density * velocity**2)
    return density, velocity, pressure


@programs.add(lambda rng, n: (n, rng.uniform(0.9, 1.1), 0.2), small=10, full=1200)
def shock_tube(cells, left_pressure, end_time, cfl=0.5):
    """Solves Sod's problem with finite volumes and Rusanov's flux."""
    dx = 1.0 / cells
    x = (np.arange(cells) + 0.5) * dx
    state = np.zeros((3, cells))
    state[0] = np.where(x < 0.5, 1.0, 0.125)
    state[2] = np.where(x < 0.5, left_pressure, 0.1) / (GAMMA - 1)

    t = 0.0
    while t < end_time:
        rho, u, p = primitives(state)
        speed = np.abs(u) + np.sqrt(GAMMA * p / rho)
        dt = min(cfl * dx / speed.max(), end_time - t)

        flux = np.vstack((rho * u, rho * u**2 + p, u * (state[2] + p)))
        fastest = np.maximum(speed[:-1], speed[1:])
        face_flux = 0.5 * (flux[:, :-1] + flux[:, 1:]) - 0.5 * fastest * (state[:, 1:] - state[:, :-1])

        state[:, 1:-1] -= dt / dx * (face_flux[:, 1:] - face_flux[:, :-1])
        state[:, 0] = state[:, 1]
        state[:, -1] = state[:, -2]
        t += dt
    return primitives(state)


# The nine velocities of the D2Q9 lattice, their weights, and the index of each one's opposite.
CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


def _flow_past_a_cylinder(rng, n):
    y, x = np.mgrid[:n, : 3 * n]
    f = WEIGHTS[:, None, None] * (1 + 0.3 * CX[:, None, None] + 0.01 * rng.normal(size=(9, n, 3 * n)))
    return f, (x - n) ** 2 + (y - n / 2) ** 2 < (n / 5) ** 2, 0.6, 2 * n


@programs.add(_flow_past_a_cylinder, small=4, full=60)
def lattice_boltzmann(f, obstacle, tau, steps):
    """Advances the populations `f` in place, and returns the speed of the flow."""
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f * CX[:, None, None]).sum(axis=0) / rho
        uy = (f * CY[:, None, None]).sum(axis=0) / rho

        bounced = f[:, obstacle][OPPOSITE]
        for i in range(9):
            cu = CX[i] * ux + CY[i] * uy
            equilibrium = WEIGHTS[i] * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (ux**2 + uy**2))
            f[i] += (equilibrium - f[i]) / tau
        f[:, obstacle] = bounced

        for i in range(9):
            f[i] = np.roll(np.roll(f[i], CX[i], axis=1), CY[i], axis=0)
    return np.sqrt(ux**2 + uy**2)
