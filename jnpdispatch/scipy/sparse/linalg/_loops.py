"""The iterative solvers that stay in the program, on any device. Each gives ``x`` and ``info``."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax import lax

from ._derivatives import as_linear
from ._host import probe
from ._maps import Map, Product

_norm = jnp.linalg.norm


def _dot(x: Any, y: Any) -> Any:
    return (x.conj() * y).sum()


def cg(a: Map, m: Product, b: Any, x0: Any, target: Any, maxiter: Any) -> Any:
    """JAX's own does not tell whether it converged, and stops on a negative definite matrix."""

    def goes_on(state: Any) -> Any:
        _, residual, _, _, count = state
        return (_dot(residual, residual).real > target**2) & (count < maxiter)

    def step(state: Any) -> Any:
        x, residual, direction, previous, count = state
        z = m(residual)
        weight = _dot(residual, z)
        direction = z + weight / previous * direction
        image = a(direction)
        length = weight / _dot(direction, image)
        return x + length * direction, residual - length * image, direction, weight, count + 1

    start = x0, b - a(x0), jnp.zeros_like(b), jnp.ones((), b.dtype), 0
    x, residual, *_ = lax.while_loop(goes_on, step, start)
    return x, jnp.where(_dot(residual, residual).real <= target**2, 0, maxiter)


def _opaque(f: Product) -> Product:
    """JAX's solvers transpose a product even if nothing is differentiated, and not all allow it."""
    return lambda x: as_linear(f, f, x, len(x))


def _info(a: Map, b: Any, x: Any, target: Any, maxiter: Any) -> Any:
    """Zero if the residual meets the target, or is small and no more than rounding leaves."""
    eps = jnp.finfo(b.dtype).eps
    rounding = 32 * eps * _norm(a(x * probe(len(x), b.dtype)))
    return jnp.where(_norm(b - a(x)) <= target + jnp.minimum(rounding, eps**0.25), 0, maxiter)


def bicgstab(a: Map, m: Product, b: Any, x0: Any, target: Any, maxiter: Any) -> Any:
    x, _ = jax.scipy.sparse.linalg.bicgstab(
        _opaque(a), b, x0, tol=0.0, atol=target, maxiter=maxiter, M=m
    )
    return x, _info(a, b, x, target, maxiter)


def gmres(a: Map, m: Product, b: Any, x0: Any, target: Any, maxiter: Any, restart: int = 20) -> Any:
    """One cycle of JAX's at a time, on a unit residual, since it has absolute thresholds."""
    sample = probe(len(b), b.dtype)
    gain = _norm(a(m(sample))) / _norm(sample)
    preconditioned = _opaque(lambda z: a(m(z)) / gain)

    def goes_on(state: Any) -> Any:
        _, residual, previous, count = state
        return (target < _norm(residual)) & (_norm(residual) < previous) & (count < maxiter)

    def cycle(state: Any) -> Any:
        x, residual, _, count = state
        size = _norm(residual)
        z, _ = jax.scipy.sparse.linalg.gmres(
            preconditioned,
            residual / size,
            # A cycle that stops early adds an error as large as its tolerance.
            tol=jnp.maximum(0.01 * target / size, jnp.finfo(b.dtype).eps),
            restart=restart,
            maxiter=1,
            solve_method="incremental",
        )
        x += size / gain * m(z)
        return x, b - a(x), size, count + 1

    x, *_ = lax.while_loop(goes_on, cycle, (x0, b - a(x0), jnp.full_like(gain, jnp.inf), 0))
    return x, _info(a, b, x, target, maxiter)


LOOPS: dict[str, Any] = {"cg": cg, "bicgstab": bicgstab, "gmres": gmres}


def solve(name: str, options: dict[str, Any], maps: dict[str, Map], arrays: dict[str, Any]) -> Any:
    """Scale the system, so that no square overflows and ``b`` has a norm of one."""
    b, m = jnp.asarray(arrays["b"], maps["A"].dtype), maps.get("M", lambda x: x)
    largest = abs(b).max(initial=0)
    is_zero = largest == 0
    size = jnp.where(is_zero, 1, largest * _norm(b / largest))
    x0 = jnp.where(is_zero, 0, jnp.asarray(arrays.get("x0", 0 * b), b.dtype) / size)
    target = jnp.maximum(arrays["rtol"], arrays["atol"] / size).astype(size.dtype)
    options = {"maxiter": min(10 * len(b), 2**31 - 1)} | options
    x, info = LOOPS[name](maps["A"], m, b / size, x0, target, **options)
    return x * size, info.astype("int32")
