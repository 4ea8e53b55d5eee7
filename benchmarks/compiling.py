"""How long a solve takes to trace and compile, beside JAX's own ``cg`` on the same map."""

import statistics

import jax
import jax.numpy as jnp
import numpy
from jax.scipy.sparse.linalg import cg

import jnpdispatch as np

from .race import report, seconds, summarize
from .structured import gaussian


def maps_without_a_route(n):
    """Each makes a map on images of n² pixels, from weights of that shape."""
    grid = n, n

    def advection(weights):
        return np.lazy.diag(4 + weights) + np.lazy.convolve(numpy.tri(7) / 28, grid, "same")

    def masked_blur(weights):
        H, D = np.lazy.convolve(gaussian(15, 2.0), grid, "wrap"), np.lazy.diff(grid, wrap=True)
        return H.T @ np.lazy.diag(weights) @ H + 0.1 * D.T @ D

    def function(weights):
        return np.LinearMap(lambda x: (4 + weights) * x - jnp.roll(x, 1, 0) - x[::-1], weights)

    return {"advection": advection, "masked blur": masked_blur, "a function": function}


def compile_time(f, *arguments, rounds=3):
    """From empty caches, so that tracing counts each time."""
    times = []
    for _ in range(rounds):
        jax.clear_caches()
        times.append(seconds(lambda: jax.jit(f).lower(*arguments).compile() and None))
    return statistics.median(times)


def run():
    ratios = []
    for n in 32, 256:  # one is rescued by a dense factorisation, and one by a loop
        b = jnp.asarray(numpy.random.default_rng(0).random((n, n)), "float32")
        for name, make in maps_without_a_route(n).items():
            A = make(b)
            contenders = {"ours": np.linalg.solve, "JAX's cg": lambda A, b: cg(A.__matmul__, b)[0]}
            times = {label: compile_time(f, A, b) for label, f in contenders.items()}
            ratios.append(report(f"{name}, {n}²", times))
    summarize("compiling a solve by a loop", ratios, "JAX's cg", 3)
