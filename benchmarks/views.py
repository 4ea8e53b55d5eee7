"""Sliding windows beside a gather and NumPy, and lazy constants."""

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np
from tests.helpers import temporaries

from .race import race, report, spell, summarize

SIDE = 8


def gathered(x, window):
    rows = jnp.arange(len(x) - SIDE + 1)[:, None] + jnp.arange(SIDE)
    return x[rows[:, None, :, None], rows[None, :, None, :]]


def run():
    rng = numpy.random.default_rng(0)
    image, kernel = rng.random((1024, 1024), "float32"), rng.random((SIDE, SIDE), "float32")
    arguments = jnp.asarray(image), jnp.asarray(kernel)
    operations = {
        "max": lambda xp, w, k: w.max((2, 3)),
        "mean": lambda xp, w, k: w.mean((2, 3)),
        "kernel": lambda xp, w, k: xp.einsum("ijkl,kl->ij", w, k),
        "var": lambda xp, w, k: w.var((2, 3)),
    }
    for name, f in operations.items():

        def through(xp, windows, f=f):
            return lambda x, k: f(xp, windows(x, (SIDE, SIDE)), k)

        ours, gather = (
            jax.jit(through(np, np.lib.stride_tricks.sliding_window_view)),
            jax.jit(through(jnp, gathered)),
        )
        on_host = through(numpy, numpy.lib.stride_tricks.sliding_window_view)
        numpy.testing.assert_allclose(ours(*arguments), on_host(image, kernel), rtol=1e-4)
        times = race(
            {
                "ours": lambda f=ours: f(*arguments),
                "gather": lambda f=gather: f(*arguments),
                "NumPy": lambda f=on_host: f(image, kernel),
            },
            5,
            wait=True,
        )
        summarize(
            f"8 x 8 window {name}", [report(name, times)], "gather", None if name == "var" else 0.1
        )
        backward = jax.grad(lambda x, k, f=ours: jnp.sum(f(x, k) ** 2), (0, 1))
        sizes = (temporaries(g, *arguments) / image.nbytes for g in (ours, backward, gather))
        print(
            "  temporaries, in images: {:.1f}; of the gradient {:.1f}; of the gather {:.1f}".format(
                *sizes
            )
        )
    product = jax.jit(np.matmul)
    for make in np.lazy.eye, np.lazy.tri:
        for n in 10**6, 10**7:
            matrix, x = make(n), jnp.ones(n)
            time = race({"ours": lambda matrix=matrix, x=x: product(matrix, x)}, wait=True)["ours"]
            print(
                f"lazy.{make.__name__}({n:,}) @ x: {spell(time)}, temporaries "
                f"{temporaries(product, matrix, x) / x.nbytes:.1f}x x"
            )
