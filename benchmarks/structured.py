"""Structured matrices, against the same mathematics written out by hand. All of it is jitted."""

import functools

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np
from jnpdispatch.scipy.sparse.linalg import cg

from .race import race, report, scico, summarize

STEPS, RHO, WEIGHT = 50, 0.1, 0.005
rng = numpy.random.default_rng(0)


def agree(contenders, tolerance):
    ours, *others = (jax.tree.leaves(f()) for f in contenders.values())
    for other in others:
        for a, b in zip(ours, other, strict=True):
            assert abs(a - b).max() <= tolerance * abs(a).max(), abs(a - b).max()
    return contenders


def gaussian(size, width):
    bell = numpy.exp(-0.5 * ((numpy.arange(size) - size // 2) / width) ** 2)
    return jnp.asarray(numpy.outer(bell, bell) / bell.sum() ** 2, "float32")


@jax.jit
def admm_with_maps(psf, y):
    H, D = np.lazy.convolve(psf, y.shape, "wrap"), np.lazy.diff(y.shape, wrap=True)
    inverse, data = np.lazy.inv(H.T @ H + RHO * D.T @ D), H.T @ y

    def step(_, state):
        _, z, u = state
        x = inverse @ (data + RHO * (D.T @ (z - u)))
        v = D @ x + u
        u = np.clip(v, -WEIGHT / RHO, WEIGHT / RHO)
        return x, v - u, u

    return jax.lax.fori_loop(0, STEPS, step, (y, D @ y, np.zeros_like(D @ y)))[0]


@jax.jit
def admm_by_hand(psf, y):
    def transfer(kernel, centre):
        return jnp.fft.rfft2(
            jnp.roll(
                jnp.zeros_like(y).at[: len(kernel), : len(kernel.T)].set(kernel), centre, (0, 1)
            )
        )

    h, d = transfer(psf, (-(len(psf) // 2),) * 2), jnp.array([[1.0, -1.0]])
    divisor = abs(h) ** 2 + RHO * (abs(transfer(d, 0)) ** 2 + abs(transfer(d.T, 0)) ** 2)
    data = jnp.fft.irfft2(h.conj() * jnp.fft.rfft2(y), y.shape)

    def differences(x):
        return [jnp.roll(x, -1, axis) - x for axis in (0, 1)]

    def step(_, state):
        _, z, u = state
        w = [a - b for a, b in zip(z, u, strict=True)]
        right = data + RHO * sum(jnp.roll(w[axis], 1, axis) - w[axis] for axis in (0, 1))
        x = jnp.fft.irfft2(jnp.fft.rfft2(right) / divisor, y.shape)
        v = [a + b for a, b in zip(differences(x), u, strict=True)]
        u = [jnp.clip(a, -WEIGHT / RHO, WEIGHT / RHO) for a in v]
        return x, [a - b for a, b in zip(v, u, strict=True)], u

    return jax.lax.fori_loop(0, STEPS, step, (y, differences(y), [jnp.zeros_like(y)] * 2))[0]


def solver_of_scico(psf, y):
    from scico import functional, linop, loss, optimize

    H = linop.CircularConvolve(psf, y.shape, h_center=[len(psf) // 2] * 2)
    return optimize.ADMM(
        loss.SquaredL2Loss(y=y, A=H),
        [WEIGHT * functional.L1Norm()],
        [linop.FiniteDifference(y.shape, circular=True)],
        [RHO],
        x0=y,
        maxiter=STEPS,
        subproblem_solver=optimize.admm.CircularConvolveSolver(),
    )


def bare_steps(solver, y):
    """Without SCICO's set-up, which compiles, and without the statistics of its solve method."""
    solver.x, (solver.z_list, solver.z_list_old) = y, solver.z_init(y)
    solver.u_list = solver.u_init(y)
    for _ in range(STEPS):
        solver.step()
    return solver.x


def deconvolution():
    psf, y = gaussian(15, 2.0), jnp.asarray(rng.random((512, 512)), "float32")
    contenders = {"ours": lambda: admm_with_maps(psf, y), "by hand": lambda: admm_by_hand(psf, y)}
    if scico():
        contenders["SCICO"] = lambda: solver_of_scico(psf, y).solve()
        contenders["SCICO's bare steps"] = functools.partial(bare_steps, solver_of_scico(psf, y), y)
    ratios = [report("50 steps of ADMM, 512², float32", race(agree(contenders, 1e-3), 9))]
    summarize("TV deconvolution", ratios, "by hand", 1.15)
    summarize("TV deconvolution", ratios, "SCICO", 1 / 8)
    summarize("TV deconvolution", ratios, "SCICO's bare steps")


def poisson(n=48):
    line = np.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))
    A, b = np.lazy.kronsum(line, line, line), jnp.asarray(rng.random(n**3))
    matrix = np.sparse.asarray(A)
    M, solve = np.sparse.preconditioner(matrix, "amg"), jax.jit(np.linalg.solve)
    multigrid = jax.jit(lambda A, b, M: cg(A, b, M=M, rtol=1e-10)[0])
    contenders = {"ours": lambda: solve(A, b), "multigrid CG": lambda: multigrid(matrix, b, M)}
    ratios = [report("Poisson, 48³, with our set-up", race(agree(contenders, 1e-8)))]
    summarize("kronsum", ratios, "multigrid CG", 0.1)


def gaussian_process(n=256):
    def covariances(parameters):
        distances = abs(jnp.arange(n)[:, None] - jnp.arange(n))
        return [(1 + distances / scale) * jnp.exp(-distances / scale) for scale in parameters[:2]]

    def with_maps(parameters, y):
        K = np.lazy.kron(*covariances(parameters)) + parameters[2] * np.lazy.eye(y.size)
        return np.vdot(y, np.linalg.solve(K, y)) + np.linalg.slogdet(K).logabsdet

    def by_hand(parameters, y):
        (a, U), (b, V) = map(jnp.linalg.eigh, covariances(parameters))
        values = jnp.outer(a, b) + parameters[2]
        return ((U.T @ y @ V) ** 2 / values + jnp.log(values)).sum()

    given = jnp.array([5.0, 9.0, 0.1]), jnp.asarray(rng.normal(size=(n, n)))
    contenders = {
        name: functools.partial(jax.jit(jax.value_and_grad(f)), *given)
        for name, f in {"ours": with_maps, "by hand": by_hand}.items()
    }
    ratios = [report("likelihood and gradient, 256²", race(agree(contenders, 1e-7), 25))]
    summarize("Gaussian process", ratios, "by hand", 1.15)


def shifted_sums(kernel, x):
    k, (m, n) = len(kernel), x.shape
    x = jnp.pad(x, k // 2, "wrap")
    return sum(kernel[-1 - i, -1 - j] * x[i : i + m, j : j + n] for i, j in numpy.ndindex(k, k))


def xla_convolution(kernel, x):
    return jax.scipy.signal.convolve(jnp.pad(x, len(kernel) // 2, "wrap"), kernel, "valid")


def real_ffts(kernel, x):
    y = jnp.fft.irfft2(jnp.fft.rfft2(kernel, x.shape) * jnp.fft.rfft2(x), x.shape)
    return jnp.roll(y, (-(len(kernel) // 2),) * 2, (0, 1))


def convolutions():
    x, ratios = jnp.asarray(rng.random((512, 512)), "float32"), []
    for size in 3, 5, 7, 9, 11, 13, 17, 33, 65:
        ways = {"ours": lambda kernel, x: np.lazy.convolve(kernel, x.shape, "wrap") @ x}
        ways |= {"FFT": real_ffts} | (
            {"sums": shifted_sums, "XLA": xla_convolution} if size < 20 else {}
        )
        kernel = jnp.asarray(rng.random((size, size)), "float32")
        contenders = {name: functools.partial(jax.jit(f), kernel, x) for name, f in ways.items()}
        found = report(f"a kernel of {size}² on 512², float32", race(agree(contenders, 1e-4)))
        ratios.append({"the best of them": max(found.values())})
    summarize("convolve", ratios, "the best of them", 1.2)


def memory(n=2048):
    """What the compiled program needs beside its operand, as XLA reports it."""
    y, eye = jax.ShapeDtypeStruct((n, n), "float32"), np.lazy.eye(n * n)
    wrapped, plain = np.lazy.diff(y.shape, wrap=True), np.lazy.diff(y.shape)
    H, line = np.lazy.convolve(gaussian(15, 2.0), y.shape, "wrap"), np.lazy.diff(n, 0)
    cases = {
        "product with a convolution": (np.matmul, H),
        "solve by the FFT": (np.linalg.solve, H.T @ H + wrapped.T @ wrapped),
        "solve by the cosine transform": (np.linalg.solve, plain.T @ plain + eye),
        "solve by eigenvectors": (np.linalg.solve, np.lazy.kronsum(*[line.T @ line] * 2) + eye),
    }
    for label, (f, A) in cases.items():
        used = jax.jit(f).lower(A, y).compile().memory_analysis()
        operands = (used.temp_size_in_bytes + used.output_size_in_bytes) / (4 * n * n)
        print(f"  {label + ', 2048²':42} {operands:.1f} operands of memory")


def run():
    deconvolution()
    convolutions()
    memory()
    with jax.enable_x64(True):
        poisson()
        gaussian_process()
