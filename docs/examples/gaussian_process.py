"""A Gaussian process on a grid, with its likelihood maximised.

The data are the heights around the Jacksboro fault, which come with Matplotlib. The process sees
one in nine of them and predicts the others. Its covariance is a Kronecker product plus noise, so
np.linalg.solve and slogdet need only the eigenvectors of two small matrices.
"""

import argparse

import jax
import numpy
import scipy.optimize
from images import write_figure
from matplotlib import cbook
from matplotlib.figure import Figure

import jnpdispatch as np


def matern(a, b, length):
    distance = 3**0.5 * abs(a[:, None] - b) / length
    return (1 + distance) * np.exp(-distance)


def covariance(logs, left, right):
    """Between two grids, each of which is a pair of axes."""
    *lengths, deviation, _ = np.exp(logs)
    return deviation**2 * np.lazy.kron(*map(matern, left, right, lengths))


def with_noise(logs, grid):
    K = covariance(logs, grid, grid)
    return K + np.exp(2 * logs[-1]) * np.lazy.eye(K.shape[0])


@jax.jit
@jax.value_and_grad
def surprise(logs, grid, heights):
    """The negative log-likelihood of one height, less a constant."""
    K = with_noise(logs, grid)
    fit = np.vdot(heights, np.linalg.solve(K, heights))
    return (fit + np.linalg.slogdet(K).logabsdet) / (2 * heights.size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=3, help="between the heights that it sees")
    parser.add_argument("--output", default="gaussian_process.png")
    args = parser.parse_args()

    truth = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
    whole = [np.arange(n, dtype=float) for n in truth.shape]
    grid, seen = [axis[:: args.stride] for axis in whole], truth[:: args.stride, :: args.stride]
    heights, start = seen - seen.mean(), numpy.log([40.0, 40.0, seen.std(), 30.0])
    best = scipy.optimize.minimize(surprise, start, (grid, heights), "L-BFGS-B", jac=True).x
    print(
        "Lengths of {:.1f} and {:.1f} cells, heights of {:.0f}, noise of {:.1f}".format(
            *np.exp(best)
        )
    )

    panels = {f"The {seen.size:,} heights that it sees": seen}
    for name, logs in ("First guess", start), ("Most likely", best):
        weights = np.linalg.solve(with_noise(logs, grid), heights)
        mean = seen.mean() + covariance(logs, whole, grid) @ weights
        panels[f"{name}: an error of {np.sqrt(np.mean((mean - truth) ** 2)):.1f} m"] = mean
    print(*list(panels)[1:], sep="\n")

    figure = Figure(figsize=(13.5, 4.2), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        shown = axes.imshow(values, cmap="terrain", vmin=truth.min(), vmax=truth.max())
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, label="height (m)", shrink=0.85)
    write_figure(args.output, figure)


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
