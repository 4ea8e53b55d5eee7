"""The stiffest beam for a given amount of material, by gradients through assembly and solve.

It is the right half of the MBB beam, loaded at the top of its middle, on square bilinear elements.
Stiffness is the cube of a filtered density (SIMP), which drives each element to solid or void.
"""

import argparse

import jax
import numpy
from images import write_figure
from matplotlib.figure import Figure
from tqdm import trange

import jnpdispatch as np

VOLUME, POISSON, VOID, MOVE = 0.5, 0.3, 1e-9, 0.2
CORNERS = numpy.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def element_stiffness():
    """Of a square in plane stress, by Gauss's rule with four points."""
    law = numpy.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])
    signs, strains = 2 * CORNERS.T - 1, numpy.zeros((4, 3, 8))
    for B, point in zip(strains, signs.T / 3**0.5, strict=True):
        dx, dy = signs * (1 + signs * point[:, None])[::-1] / 2
        B[0, ::2], B[1, 1::2], B[2, ::2], B[2, 1::2] = dx, dy, dy, dx
    return (strains.mT @ law @ strains).sum(0) / (4 * (1 - POISSON**2))


def beam(width, height):
    """The compliance as a function of the elements' densities, and the density filter."""
    nodes = numpy.arange((width + 1) * (height + 1)).reshape(width + 1, height + 1)
    corners = numpy.stack([nodes[i : i + width, j : j + height].ravel() for i, j in CORNERS], 1)
    dofs, size = (2 * corners[..., None] + [0, 1]).reshape(-1, 8), 2 * nodes.size
    free = numpy.setdiff1d(range(size), [*2 * nodes[0], 2 * nodes[-1, 0] + 1])
    load = numpy.where(free == 2 * nodes[0, -1] + 1, -1.0, 0.0)

    def compliance(density):
        values = (VOID + density**3)[:, None, None] * element_stiffness()
        K = np.sparse.from_coo(values, (dofs[:, :, None], dofs[:, None, :]), (size, size))
        return load @ np.linalg.solve(K[free][:, free], load)

    reach = max(height // 20, 1)
    offsets = range(-reach, reach + 1)
    hat = [reach + 0.5 - abs(k) for k in offsets]
    blur = np.kron(*(np.sparse.diags(hat, offsets, (n, n)) for n in (width, height)))
    return compliance, blur / blur.sum(axis=1)[:, None]


def optimise(width, height, steps):
    compliance, blur = beam(width, height)

    @jax.jit
    def step(x):
        """Scale by the optimality criterion, and bisect for the price that keeps the volume."""
        value, slopes = jax.value_and_grad(lambda x: compliance(blur @ x))(x)
        wanted = x * np.sqrt(np.maximum(-slopes, 0) / blur.sum(axis=0))

        def moved(price):
            return np.clip(np.clip(wanted / np.exp(price), x - MOVE, x + MOVE), 0, 1)

        def bisect(price, change):
            return price + change * np.sign((blur @ moved(price)).mean() - VOLUME), None

        return moved(jax.lax.scan(bisect, 0.0, 16 * 0.5 ** np.arange(30))[0]), value

    x, history = np.full(width * height, VOLUME, float), []
    for _ in (progress := trange(steps, desc="Optimising", unit="step")):
        x, value = step(x)
        history.append(float(value))
        progress.set_postfix_str(f"compliance {history[-1]:.1f}", refresh=False)
    return (blur @ x).reshape(width, height), history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=40, help="in elements")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--output", default="topology_optimisation.png")
    args = parser.parse_args()
    if args.height < 2 or args.steps < 1:
        parser.error("--height must be at least 2, and --steps at least 1")
    with jax.enable_x64(True):
        density, history = jax.device_get(optimise(3 * args.height, args.height, args.steps))
    print(f"Compliance: {history[0]:.1f} to {history[-1]:.1f}, at volume {density.mean():.3f}")
    figure = Figure(figsize=(9.5, 4.2), layout="constrained")
    top, bottom = figure.subplots(2)
    top.imshow(numpy.vstack([density[::-1], density]).T, cmap="gray_r", origin="lower")
    top.set(title="The beam, with its mirrored half", xticks=[], yticks=[])
    bottom.plot(history)
    bottom.set(xlabel="step", ylabel="compliance", ylim=0)
    write_figure(args.output, figure)


if __name__ == "__main__":
    main()
