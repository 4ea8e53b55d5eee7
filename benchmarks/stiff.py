"""A stiff equation through diffrax with our direct solver, against SciPy's BDF, in float64."""

import functools

import diffrax
import jax
import numpy
import scipy.integrate
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.interop.lineax import Direct

from .race import report, summarize
from .solves import best_of, poisson

SIDE, RATE, END = 80, 10.0, 1.0
# The first are SciPy's defaults.
TOLERANCES = [{"rtol": 1e-3, "atol": 1e-6}, {"rtol": 1e-5, "atol": 1e-7}]
# diffrax's default rejects every other step of this problem.
CONTROLLERS = {"default": {}, "PI": {"pcoeff": 0.4, "icoeff": 0.3}}


def run():
    """Allen and Cahn's equation, from a bump."""
    diffusion = -0.1 * (SIDE + 1) ** 2 * poisson((SIDE, SIDE))[0]
    x = numpy.linspace(-1, 1, SIDE + 2)[1:-1]
    start = numpy.exp(-8 * (x[:, None] ** 2 + x**2)).ravel()

    def slope(_, u, diffusion):
        return diffusion @ u + RATE * u * (1 - u**2)

    def jacobian(_, u, diffusion):
        return diffusion + scipy.sparse.diags_array(RATE * (1 - 3 * u**2))

    def by_bdf(**tolerances):
        options = {"jac": jacobian, "args": [diffusion], "t_eval": [END], **tolerances}
        return scipy.integrate.solve_ivp(slope, (0, END), start, "BDF", **options).y[:, -1]

    def by_kvaerno(tolerances, gains, diffusion):
        chord = diffrax.VeryChord(**tolerances, linear_solver=Direct())
        solution = diffrax.diffeqsolve(
            *(diffrax.ODETerm(slope), diffrax.Kvaerno5(root_finder=chord), 0, END, None, start),
            args=diffusion,
            stepsize_controller=diffrax.PIDController(**tolerances, **gains),
        )
        return solution.ys[-1], solution.stats["num_steps"]

    def race(name, tolerances):
        jitted = jax.jit(functools.partial(by_kvaerno, tolerances, CONTROLLERS[name]))
        (ours, steps), theirs = jitted(A), by_bdf(**tolerances)
        times = best_of({"ours": lambda: jitted(A), "BDF": lambda: by_bdf(**tolerances)}, 2)
        ratios = report(f"{name}, rtol={tolerances['rtol']:g}: {steps} steps", times)
        errors = (abs(end - exact).max() for end in (ours, theirs))
        print("    errors: ours {:.1e}, BDF {:.1e}".format(*errors))
        return ratios

    with jax.enable_x64(True):
        A, exact = np.sparse.asarray(diffusion), by_bdf(rtol=1e-9, atol=1e-11)
        for name in CONTROLLERS:
            ratios = [race(name, tolerances) for tolerances in TOLERANCES]
            summarize(f"Kvaerno5 on {SIDE}², {name} controller", ratios, "BDF", 1.5)
