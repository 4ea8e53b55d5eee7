"""Products of structured matrices in turn, against the sum of their times alone."""

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np

from .race import race, spell, summarize

L = np.lazy


def _matrices(n, rng):
    def values(*shape):
        return rng.random(shape, "float32")

    grid = n, n
    return {
        "3x3, wrap": L.convolve(values(3, 3), grid, "wrap"),
        "7x7, same": L.convolve(values(7, 7), grid, "same"),
        "7x7, reflect": L.convolve(values(7, 7), grid, "reflect"),
        "15x15, full": L.convolve(values(15, 15), grid, "full"),
        "a bank of 4": L.aslinear(L.filter_bank(values(4, 1, 5, 5), grid, "wrap"), grid),
        "differences": L.diff(grid),
        "differences, wrap": L.diff(grid, wrap=True),
        "differences, pad": L.diff(grid, pad=True),
        "every second": L.select(grid, np.s_[::2, ::2]),
        "a mask's elements": L.select(grid, values(*grid) < 0.5),
        "weights": L.diag(values(n, 1), grid),
        "fft": L.fft(grid),
    }


def _times(a, blur, x):
    @jax.jit
    def product(a, x):
        return a @ x

    @jax.jit
    @jax.grad
    def slopes(both):
        a, x = both
        return np.sum(np.abs(a @ x) ** 2)

    y, after_blur, gram = a @ x, a @ blur, a.H @ a
    adjoint = a.H
    contenders = {
        "alone": lambda: product(a, x),
        "adjoint": lambda: product(adjoint, y),
        "blur": lambda: product(blur, x),
        "after a blur": lambda: product(after_blur, x),
        "after itself": lambda: product(gram, x),
        "grad": lambda: slopes((a, x)),
    }
    return race(contenders, 3, wait=True)


def run():
    rng, found = numpy.random.default_rng(0), []
    for n in 128, 1024:
        x = jnp.asarray(rng.random((n, n), "float32"))
        blur = L.convolve(rng.random((5, 5), "float32"), (n, n), "wrap")
        for name, a in _matrices(n, rng).items():
            t = _times(a, blur, x)
            both = t["alone"] + t["adjoint"]
            ratios = {
                "after a blur": t["after a blur"] / (t["alone"] + t["blur"]),
                "after itself": t["after itself"] / both,
                "grad": t["grad"] / both,
            }
            shares = "  ".join(f"{label} {ratio:.2g}x" for label, ratio in ratios.items())
            print(
                f"  {name + f', {n}²':28} {spell(t['alone']):>9} {spell(t['adjoint']):>9}  {shares}"
            )
            found.append(ratios)
    for label in found[0]:
        summarize(label, [{"its steps alone": x[label]} for x in found], "its steps alone")
