"""Sparse Jacobians: a nonlinear five-point stencil, against one derivative and against asdex."""

import math
import time

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np

from .race import race, report, summarize
from .sparse import jitted

SIDE = 512


def neighbours(u):
    """Of each point of a flattened square grid, with zero on the boundary."""
    padded = jnp.pad(u.reshape(math.isqrt(u.size), -1), 1)
    around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return [v.ravel() for v in around]


def bratu(u):
    return 4 * u - sum(neighbours(u)) - jnp.exp(u)


def diffusion(u):
    """With a conductivity that depends on the solution, so that every entry varies."""
    return sum((1 + (u + v) ** 2) * (u - v) for v in neighbours(u)) - jnp.exp(u)


def asdex_jacobian():
    """What makes asdex's Jacobian function, or None if asdex is not installed."""
    try:
        import asdex
    except ImportError:
        print("asdex is left out. To race it: pip install asdex")
        return None
    return asdex.jacobian


def set_up(make, f, u):
    """The compiled Jacobian, and the seconds to its first result: detect, colour and compile."""
    start = time.perf_counter()
    compiled = jax.jit(make(f, u))
    jax.block_until_ready(compiled(u))
    return compiled, time.perf_counter() - start


def measure(f, makers, rng):
    u, direction = jnp.asarray(rng.random((2, SIDE**2)))
    derivative = jitted(lambda u, v: jax.jvp(f, (u,), (v,))[1], u, direction)
    contenders, first = {"one derivative": derivative}, {}
    for name, make in makers.items():
        set_up(make, f, u[:64])  # imports, and asdex's compilation of its own code
        compiled, first[name] = set_up(make, f, u)
        contenders[name] = lambda compiled=compiled: compiled(u)
    product = contenders["ours"]() @ direction
    numpy.testing.assert_allclose(product, derivative(), atol=1e-12)
    setting_up = report(f"{f.__name__}: set-up", first)
    return setting_up, report(f"{f.__name__}: Jacobian", race(contenders, wait=True))


def measure_safeguards(rng):
    """What it costs to check a given pattern, and to take a full row in reverse mode."""

    def constrained(u):
        return jnp.append(diffusion(u), jnp.sum(u**2))

    u = jnp.asarray(rng.random(SIDE**2, "float32"))
    pattern = np.sparse.jacobian_pattern(diffusion, u)
    plain = jitted(np.sparse.jacobian(diffusion), u)
    for label, derivative in {
        "with pattern=": np.sparse.jacobian(diffusion, pattern=pattern),
        "with a full row": np.sparse.jacobian(constrained),
    }.items():
        report(label, race({"ours": jitted(derivative, u), "plain": plain}, wait=True))


def run():
    makers = {"ours": lambda f, u: np.sparse.jacobian(f)}
    if peer := asdex_jacobian():
        makers["asdex"] = peer
    rng = numpy.random.default_rng(0)
    with jax.enable_x64(True):
        setting_up, ratios = zip(
            *(measure(f, makers, rng) for f in (bratu, diffusion)), strict=True
        )
    measure_safeguards(rng)
    summarize("Jacobian of a stencil", ratios, "one derivative", 10)
    summarize("Jacobian of a stencil", ratios, "asdex")
    summarize("set-up of a Jacobian", setting_up, "asdex", 0.5)
