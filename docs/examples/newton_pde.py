"""A soap film on a wavy wire: Newton's method on the minimal-surface equation.

    div(grad u / sqrt(1 + |grad u|²)) = 0

Only the residual is written out. np.sparse.jacobian finds its nine-point pattern and its values.
"""

import argparse
import sys

import jax
import numpy
from images import write_figure
from matplotlib.figure import Figure
from tqdm import tqdm

import jnpdispatch as np

TOLERANCE, MOST_STEPS = 1e-10, 50


def outflow(u):
    """Of each inner point, along the first axis. The slopes are taken midway between points."""
    h = 1 / (len(u) - 1)
    along = np.diff(u[:, 1:-1], axis=0) / h
    across = (u[1:, 2:] + u[:-1, 2:] - u[1:, :-2] - u[:-1, :-2]) / (4 * h)
    return np.diff(along / np.sqrt(1 + along**2 + across**2), axis=0) / h


def residual(inner, wire):
    u = wire.at[1:-1, 1:-1].set(inner)
    return outflow(u) + outflow(u.T).T


@jax.jit
def newton_step(inner, wire):
    """Of the whole step and some fractions of it, take the one with the least residual."""
    J = np.sparse.jacobian(residual)(inner, wire)
    step = np.linalg.solve(J, residual(inner, wire).ravel()).reshape(inner.shape)
    trials = inner - 0.5 ** np.arange(8)[:, None, None] * step
    norms = jax.vmap(lambda trial: np.linalg.norm(residual(trial, wire)))(trials)
    return trials[np.argmin(norms)], norms.min()


def solve(start):
    inner = start[1:-1, 1:-1]
    norms = [float(jax.jit(lambda u: np.linalg.norm(residual(inner, u)))(start))]
    with tqdm(desc="Newton", unit="step") as progress:
        while not norms[-1] <= TOLERANCE * norms[0]:
            if len(norms) > MOST_STEPS:
                sys.exit(f"No convergence in {MOST_STEPS} steps. Try a smaller --size.")
            inner, norm = newton_step(inner, start)
            norms.append(float(norm))
            progress.set_postfix_str(f"residual {norms[-1]:.1e}", refresh=False)
            progress.update()
    return start.at[1:-1, 1:-1].set(inner), norms


def draw(path, x, y, film, norms):
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    left, right = figure.add_subplot(121, projection="3d"), figure.add_subplot(122)
    left.plot_surface(x, y, numpy.asarray(film), cmap="viridis")
    left.set(title="The film", xlabel="x", ylabel="y")
    right.semilogy(norms, marker="o")
    right.set(title="Convergence", xlabel="Newton step", ylabel="norm of the residual")
    write_figure(path, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="points along each side")
    parser.add_argument("--output", default="newton_pde.png")
    args = parser.parse_args()
    if args.size < 8:
        parser.error("--size must be at least 8")

    x, y = numpy.meshgrid(*[numpy.linspace(0, 1, args.size)] * 2)
    with jax.enable_x64(True):
        # Its edge is the wire, and the rest is the first guess.
        start = np.asarray(0.1 * (numpy.cos(2 * numpy.pi * x) - numpy.cos(2 * numpy.pi * y)))
        pattern = np.sparse.jacobian_pattern(residual, start[1:-1, 1:-1], start)
        print(f"{pattern.shape[1]:,} unknowns, {pattern.nnz:,} entries in the Jacobian")
        film, norms = solve(start)
    print(f"Residual {norms[0]:.1e} to {norms[-1]:.1e} in {len(norms) - 1} steps")
    draw(args.output, x, y, film, norms)


if __name__ == "__main__":
    main()
