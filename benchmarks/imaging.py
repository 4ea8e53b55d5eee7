"""Imaging problems, against what an expert writes in plain JAX. All is jitted, in float32."""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
import scipy.ndimage

import jnpdispatch as np

from .race import race, report, summarize

L = np.lazy
SIZES = 256, 1024
HAND = "JAX by hand"
_PRODUCTS = 20  # in a loop


class Problem(NamedTuple):
    """``ours`` and ``by_hand`` take the arrays. A loop by hand also takes its number of steps."""

    ours: object
    by_hand: object
    arrays: tuple


def _gaussian(taps):
    line = numpy.exp(-0.5 * (numpy.linspace(-2, 2, taps)) ** 2)
    return (numpy.outer(line, line) / line.sum() ** 2).astype("float32")


def _image(n, rng):
    """Smooth regions with edges between them."""
    smooth = scipy.ndimage.gaussian_filter(rng.normal(size=(n, n)), n / 40, mode="wrap")
    smooth /= smooth.std()
    return (0.5 + 0.1 * smooth + 0.2 * (smooth > 0.3)).astype("float32")


def _response(kernel, n):
    """The real FFT of centred kernels, on the last two axes."""
    taps = kernel.shape[-1]
    padded = jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 2) + [(0, n - taps)] * 2)
    return jnp.fft.rfft2(jnp.roll(padded, (-(taps // 2),) * 2, (-2, -1)))


def _filtered(response, x):
    return jnp.fft.irfft2(response * jnp.fft.rfft2(x), x.shape[-2:])


def _laplacian(x):
    return 4 * x - sum(jnp.roll(x, shift, axis) for shift in (-1, 1) for axis in (0, 1))


def _cg(product, b, steps):
    return jax.scipy.sparse.linalg.cg(product, b, tol=0.0, maxiter=steps)[0]


def masked_deblurring(n, rng, weight=0.01):
    def ours(kernel, mask, y):
        H, D = L.convolve(kernel, (n, n), "wrap"), L.diff((n, n), wrap=True)
        return np.linalg.solve(H.T @ L.diag(mask) @ H + weight * D.T @ D, H.T @ (mask * y))

    def by_hand(kernel, mask, y, steps):
        h = _response(kernel, n)

        def product(x):
            return _filtered(h.conj(), mask * _filtered(h, x)) + weight * _laplacian(x)

        return _cg(product, _filtered(h.conj(), mask * y), steps)

    kernel, mask = _gaussian(7), (rng.random((n, n)) < 0.7).astype("float32")
    y = scipy.ndimage.convolve(_image(n, rng), kernel, mode="wrap")
    return Problem(ours, by_hand, (kernel, mask, y))


def inpainting(n, rng, weight=0.1):
    def ours(mask, y):
        D = L.diff((n, n), wrap=True)
        return np.linalg.solve(L.diag(mask) + weight * D.T @ D, mask * y)

    def by_hand(mask, y, steps):
        return _cg(lambda x: mask * x + weight * _laplacian(x), mask * y, steps)

    return Problem(ours, by_hand, ((rng.random((n, n)) < 0.3).astype("float32"), _image(n, rng)))


def mri(n, rng, count=4, weight=0.01):
    def ours(coils, mask, b):
        sensing = np.vstack([L.diag(coil) for coil in coils])
        shape = count, n, n
        A = L.diag(mask, shape) @ L.fft(shape, (1, 2), "ortho") @ L.aslinear(sensing, (n, n), shape)
        return np.linalg.solve(A.H @ A + weight * L.eye(n * n), b)

    def by_hand(coils, mask, b, steps):
        def product(x):
            images = jnp.fft.ifft2(mask * jnp.fft.fft2(coils * x))
            return (coils.conj() * images).sum(0) + weight * x

        return _cg(product, b, steps)

    rows, columns = numpy.indices((n, n)) / n - 0.5
    places = 0.6 * numpy.exp(2j * numpy.pi * numpy.arange(count) / count)[:, None, None]
    offsets = rows + 1j * columns - places
    coils = numpy.exp(-2 * abs(offsets) ** 2 + 2j * offsets.real)
    coils = (coils / numpy.linalg.norm(coils, axis=0)).astype("complex64")
    lines = (abs(numpy.fft.fftfreq(n)) < 0.04) | (rng.random(n) < 0.25)
    mask = lines[:, None].astype("float32")
    images = numpy.fft.ifft2(mask * numpy.fft.fft2(coils * _image(n, rng)))
    b = (coils.conj() * images).sum(0).astype("complex64")
    return Problem(ours, by_hand, (coils, mask, b))


def super_resolution(n, rng, weight=0.01):
    def ours(kernel, b):
        A = L.select((n, n), np.s_[::2, ::2]) @ L.convolve(kernel, (n, n), "wrap")
        return np.linalg.solve(A.T @ A + weight * L.eye(n * n), b)

    def by_hand(kernel, b):
        taps, m = len(kernel), n // 2
        h = jnp.fft.fft2(jnp.roll(jnp.pad(kernel, (0, n - taps)), (-(taps // 2),) * 2, (0, 1)))
        spectrum = jnp.fft.fft2(b)
        fold = lambda x: x.reshape(2, m, 2, m).mean((0, 2))  # noqa: E731
        coarse = fold(h * spectrum) / (weight + fold(abs(h) ** 2))
        kept = (spectrum - h.conj() * jnp.tile(coarse, (2, 2)))[:, : m + 1]
        return jnp.fft.irfft2(kept, (n, n)) / weight

    return Problem(ours, by_hand, (_gaussian(7), _image(n, rng)))


def sparse_coding(n, rng, count, weight=1.0):
    def ours(filters, b):
        D = L.filter_bank(filters[None], (n, n), "wrap")
        return np.linalg.solve(D.T @ D + weight * L.eye(b.size), b)

    def by_hand(filters, b):
        d, spectra = _response(filters, n), jnp.fft.rfft2(b)
        fitted = (d * spectra).sum(0) / (weight + (abs(d) ** 2).sum(0))
        return jnp.fft.irfft2(spectra - d.conj() * fitted, (n, n)) / weight

    filters = rng.normal(size=(count, 8, 8)).astype("float32") / 8
    return Problem(ours, by_hand, (filters, rng.normal(size=(count, n, n)).astype("float32")))


def _error(found, exact):
    return numpy.linalg.norm(numpy.asarray(found) - exact) / numpy.linalg.norm(exact)


def _as_accurate(problem):
    """The loop by hand, with the fewest steps that come within twice our error, or its own best."""
    with jax.enable_x64(True):
        wide = [x.astype(numpy.result_type(x, "float64")) for x in problem.arrays]
        exact = numpy.asarray(jax.jit(problem.ours)(*wide))
    ours = _error(jax.jit(problem.ours)(*problem.arrays), exact)
    run, errors, steps = jax.jit(problem.by_hand), {}, 8
    while True:
        errors[steps] = latest = _error(run(*problem.arrays, steps), exact)
        has_stalled = latest < 1e-4 and latest > 0.9 * errors.get(steps * 8 // 9, 1.0)
        if latest <= 2 * ours or has_stalled:
            print(f"  {'':42} errors: {ours:.1e}, and {latest:.1e} in {steps} steps by hand")
            return functools.partial(problem.by_hand, steps=steps)
        steps = -(-steps * 9 // 8)


def _compiled(f, arrays):
    """The program, the seconds from tracing to the end of compiling, and its bytes."""
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        program = jax.jit(lambda *arrays: f(*arrays)).lower(*arrays).compile()
        durations.append(time.perf_counter() - start)
        jax.clear_caches()
    sizes = program.memory_analysis()
    held = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return program, min(durations), held


def _compare(label, problem, is_loop=False):
    by_hand = _as_accurate(problem) if is_loop else problem.by_hand
    arrays = [jnp.asarray(x) for x in problem.arrays]
    (ours, *our_costs), (theirs, *costs) = (_compiled(f, arrays) for f in (problem.ours, by_hand))
    assert _error(ours(*arrays), numpy.asarray(theirs(*arrays))) < 1e-3
    times = race({"ours": lambda: ours(*arrays), HAND: lambda: theirs(*arrays)}, 5, wait=True)
    ratios = report(label, times)
    compiling, memory = (a / b for a, b in zip(our_costs, costs, strict=True))
    print(f"  {'':42} compiling {our_costs[0]:.2f} s, {compiling:.2g}x; memory {memory:.2g}x")
    return ratios | {"its compiling": compiling, "its memory": memory}


def _repeated(step, x):
    return jax.lax.fori_loop(0, _PRODUCTS, lambda _, x: step(x), x)


def _products(n, taps, rng):
    def ours(kernel, x):
        H = L.convolve(kernel, (n, n), "wrap")
        return _repeated(lambda x: H.T @ (H @ x), x)

    def by_hand(kernel, x):
        h = _response(kernel, n)
        return _repeated(lambda x: _filtered(h.conj(), _filtered(h, x)), x)

    return Problem(ours, by_hand, (_gaussian(taps), _image(n, rng)))


def run():
    rng, every = numpy.random.default_rng(0), []

    def group(title, target, cases, is_loop=False):
        found = [
            _compare(f"{name}, {n}²", make(n), is_loop)
            for name, make in cases.items()
            for n in SIZES
        ]
        summarize(title, found, HAND, target)
        every.extend(found)

    def blurs(*sizes):
        return {
            f"H.T @ (H @ x), {k}x{k}": functools.partial(_products, taps=k, rng=rng) for k in sizes
        }

    group("loops of products with small kernels", 0.8, blurs(3, 5, 7, 9))
    group("loops of products with large kernels", 1.2, blurs(11, 31))
    loops = {"deblurring with a mask": masked_deblurring, "inpainting": inpainting, "MRI": mri}
    loops = {name: functools.partial(make, rng=rng) for name, make in loops.items()}
    group("normal equations", 0.8, loops, is_loop=True)
    closed = {"super-resolution": functools.partial(super_resolution, rng=rng)} | {
        f"sparse coding, {k} filters": functools.partial(sparse_coding, rng=rng, count=k)
        for k in (8, 64)
    }
    group("closed forms", 1.5, closed)
    summarize("imaging", every, "its compiling", 3)
    summarize("imaging", every, "its memory", 3)
