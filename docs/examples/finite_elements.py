"""Find a plate's conductivity from its temperature, with matrices that scikit-fem assembles.

    -div(k grad u) = 1, with u = 0 on the edge

scikit-fem gives each triangle's matrix. The rest is code for SciPy, with one import changed, and
JAX differentiates it in the conductivity k at every node.
"""

import argparse

import jax
import numpy
import scipy.optimize
import skfem
from images import write_figure
from matplotlib.figure import Figure
from skfem.models.poisson import laplace, unit_load

import jnpdispatch as np
from jnpdispatch.scipy import sparse


def temperature_on(mesh):
    """The temperature at the nodes, as a function of the conductivity there."""
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    elements, load = laplace.elemental(basis), unit_load.assemble(basis)
    edge = mesh.boundary_nodes()
    load[edge] = 0

    def temperature(k):
        values = (elements.data.reshape(-1, mesh.nelements) * k[mesh.t].mean(axis=0)).ravel()
        K = sparse.coo_array((values, tuple(elements.indices)), elements.shape).tolil()
        K[edge, :] = 0
        K[edge, edge] = 1
        return sparse.linalg.spsolve(K.tocsr(), load)

    return temperature


def fit(temperature, measured, steps):
    @jax.jit
    @jax.value_and_grad
    def misfit(log_k):
        return np.sum((temperature(np.exp(log_k)) - measured) ** 2) / np.sum(measured**2)

    options = {"maxiter": steps, "ftol": 0, "gtol": 0}
    found = scipy.optimize.minimize(
        misfit, 0 * measured, jac=True, method="L-BFGS-B", options=options
    )
    print(f"Misfit {misfit(0 * measured)[0]:.1e} to {found.fun:.1e} in {found.nit} steps")
    return numpy.exp(found.x)


def draw(path, mesh, fields):
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3), fields.items(), strict=True):
        limits = {} if title == "Temperature" else {"vmin": 0.8, "vmax": 3}
        figure.colorbar(axes.tripcolor(*mesh.p, mesh.t.T, values, **limits))
        axes.set(title=title, aspect="equal")
    write_figure(path, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=40, help="nodes along each side")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", default="finite_elements.png")
    args = parser.parse_args()
    if args.size < 8:
        parser.error("--size must be at least 8")

    mesh = skfem.MeshTri.init_tensor(*[numpy.linspace(0, 1, args.size)] * 2)
    x, y = mesh.p
    true = 1 + 2 * numpy.exp(-((x - 0.3) ** 2 + (y - 0.65) ** 2) / 0.02)
    temperature = temperature_on(mesh)
    measured = temperature(true)  # on NumPy's values, this is SciPy
    with jax.enable_x64(True):
        found = fit(temperature, measured, args.steps)
    before, after = (numpy.linalg.norm(k - true) / numpy.linalg.norm(true) for k in (1, found))
    print(f"Error in the conductivity {before:.1%} to {after:.1%}")
    fields = {"Temperature": measured, "True conductivity": true, "Found": found}
    draw(args.output, mesh, fields)


if __name__ == "__main__":
    main()
