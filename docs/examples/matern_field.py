"""A Matérn field, fitted to scattered heights by its likelihood, with its uncertainty.

The data are the heights around the Jacksboro fault, which come with Matplotlib. The field sees a
few of them at random, and none in one patch. Its precision matrix is sparse, so the likelihood, its
gradient, the posterior's standard deviation and a draw from it all come from sparse factors.
"""

import argparse

import jax
import numpy
import scipy.optimize
from images import write_figure
from matplotlib import cbook
from matplotlib.figure import Figure

import jnpdispatch as np


def laplacian(shape):
    """That of a grid whose edges reflect."""
    differences = np.lazy.diff(shape)
    return np.sparse.asarray(differences.T @ differences)


def precisions(logs, L, is_seen):
    """A root of the prior's, and the posterior's, for a length, a deviation and a noise."""
    length, deviation, noise = np.exp(logs)
    root = (L + 8 / length**2 * np.sparse.eye(len(L))) * length / (deviation * (32 * np.pi) ** 0.5)
    return root, root @ root + np.sparse.diags([is_seen / noise**2], [0])


@jax.jit
@jax.value_and_grad
def surprise(logs, L, is_seen, heights):
    """The negative log-likelihood of one height, less a constant. Unseen heights are zero."""
    root, posterior = precisions(logs, L, is_seen)
    solver, pull = np.sparse.factorize(posterior), heights * np.exp(-2 * logs[2])
    fit = pull @ (heights - solver(pull))
    volume = solver.slogdet()[1] - 2 * np.linalg.slogdet(root)[1]
    return (fit + volume) / (2 * is_seen.sum()) + logs[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1, help="between the points of the grid")
    parser.add_argument("--output", default="matern_field.png")
    args = parser.parse_args()

    truth = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
    truth = truth[:: args.stride, :: args.stride]
    (rows, columns), rng = truth.shape, numpy.random.default_rng(0)
    is_seen = rng.random(truth.shape) < 0.05
    is_seen[rows // 3 : rows // 2, columns // 2 : 2 * columns // 3] = False
    level = truth[is_seen].mean()
    data = laplacian(truth.shape), is_seen.ravel(), (is_seen * (truth - level)).ravel()

    start = numpy.log([20.0, 100.0, 10.0])
    bounds = [(0, 7), (0, 9), (0, 7)]  # of the logarithms. Heights are known only to a metre.
    best = scipy.optimize.minimize(surprise, start, data, "L-BFGS-B", jac=True, bounds=bounds).x
    print("A length of {:.0f} cells, heights of {:.0f} m, noise of {:.1f} m".format(*np.exp(best)))

    posterior = precisions(best, *data[:2])[1]
    solver = np.sparse.factorize(posterior)
    mean = level + solver(data[2] * np.exp(-2 * best[2])).reshape(truth.shape)
    draw = mean + solver.sample(jax.random.key(0)).reshape(truth.shape)
    deviation = np.sqrt(np.diagonal(np.lazy.inv(posterior))).reshape(truth.shape)
    errors, spread = (mean - truth)[~is_seen], np.hypot(deviation, np.exp(best[2]))[~is_seen]
    print(f"The unseen heights are missed by {np.sqrt(np.mean(errors**2)):.1f} m")
    print(f"{np.mean(abs(errors) < 1.96 * spread):.1%} of them lie in their 95% intervals")

    figure = Figure(figsize=(10, 7.6), layout="constrained")
    terrain = {"cmap": "terrain", "vmin": truth.min(), "vmax": truth.max()}
    panels = {
        f"The {is_seen.sum():,} heights that it sees": (
            numpy.where(is_seen, truth, numpy.nan),
            terrain,
        ),
        "The posterior's mean": (mean, terrain),
        "Its standard deviation": (deviation, {"cmap": "magma"}),
        "A draw from it": (draw, terrain),
    }
    for axes, (title, (values, style)) in zip(
        figure.subplots(2, 2).flat, panels.items(), strict=True
    ):
        figure.colorbar(
            axes.imshow(values, interpolation="nearest", **style), label="m", shrink=0.8
        )
        axes.set(title=title, xticks=[], yticks=[])
    write_figure(args.output, figure)


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
