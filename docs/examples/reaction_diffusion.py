"""A population that spreads and grows: a stiff equation, and its growth rate found again.

    du/dt = D * laplacian(u) + rate * u * (1 - u)

Only the right-hand side is written out. Each implicit step finds its sparse Jacobian and factorises
it. The rate is then fitted to a noisy picture of the end, by gradients through all the steps.
"""

import argparse

import diffrax
import jax
import numpy
import scipy.optimize
from images import write_figure
from matplotlib.figure import Figure
from tqdm import tqdm

import jnpdispatch as np
from jnpdispatch.interop.diffrax import Sparse

DIFFUSION, RATE, NOISE = 0.01, 6.0, 0.05


def slope(_, u, rate):
    walled = np.pad(u, 1, "edge")
    neighbours = walled[2:, 1:-1] + walled[:-2, 1:-1] + walled[1:-1, 2:] + walled[1:-1, :-2]
    return DIFFUSION * len(u) ** 2 * (neighbours - 4 * u) + rate * u * (1 - u)


def evolve(start, rate):
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-6, pcoeff=0.4, icoeff=0.3)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        Sparse(diffrax.Kvaerno5()),
        t0=0,
        t1=0.8,
        dt0=0.01,
        y0=start,
        args=rate,
        stepsize_controller=controller,
    )
    return solution.ys[-1]


@jax.jit
@jax.value_and_grad
def misfit(rate, start, seen):
    return np.mean((evolve(start, rate[0]) - seen) ** 2)


def fit(start, seen):
    with tqdm(desc="Fitting", unit="solve") as progress:

        def evaluate(rate):
            progress.update()
            return jax.device_get(misfit(rate, start, seen))

        found = scipy.optimize.minimize(evaluate, [2.0], jac=True, bounds=[(0, 20)], tol=1e-7)
    return found.x[0]


def draw(path, pictures):
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for axes, (title, u) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(u, vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    write_figure(path, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--output", default="reaction_diffusion.png")
    args = parser.parse_args()
    if args.size < 8:
        parser.error("--size must be at least 8")

    x, y = numpy.meshgrid(*[numpy.linspace(0, 1, args.size)] * 2)
    start = sum(
        numpy.exp(-200 * ((x - a) ** 2 + (y - b) ** 2)) for a, b in [(0.3, 0.3), (0.7, 0.6)]
    )
    with jax.enable_x64(True):
        run = jax.jit(evolve)
        seen = run(start, RATE) + numpy.random.default_rng(0).normal(0, NOISE, start.shape)
        rate = fit(start, seen)
        pictures = {"Start": start, "Seen at the end": seen, "Fitted": run(start, float(rate))}
    print(f"The rate is {RATE:.3f}, and the fit gives {rate:.3f}")
    draw(args.output, pictures)


if __name__ == "__main__":
    main()
