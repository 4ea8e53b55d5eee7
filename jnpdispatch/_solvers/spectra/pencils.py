"""An eigenvalue problem ``A @ v = w * M @ v``, and the operator that a loop sees of it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear.conversion import as_map, flat
from jnpdispatch.containers.linear.map import LinearMap
from jnpdispatch.containers.linear.parts import identity
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.stored import stored_matrix
from jnpdispatch.containers.sparse.construct import eye
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .. import meshes, routes
from ..batches import batch_max
from ..vectors import Linear, dot, epsilon, is_finite, module_of, norm, same

_OF_GIVEN_INVERSE = 1e-4  # the tolerance, since it may well be an iterative solve


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Request:
    """As SciPy's arguments of these names."""

    who: str
    k: int
    which: str
    ncv: int | None = None
    mode: str = "normal"
    return_eigenvectors: bool = True
    fixes_signs: bool = True
    OPpart: str | None = None

    def at_most(self, size: int) -> "Request":
        return dataclasses.replace(self, k=min(self.k, size))


class Limits(NamedTuple):
    tol: jax.typing.ArrayLike
    maxiter: jax.typing.ArrayLike


class Transformed(NamedTuple):
    """The operator whose eigenvalues a loop seeks, as in ARPACK."""

    times: Linear
    weigh: Linear  # the matrix of the inner product in which it is Hermitian
    sigma: jax.Array | None


class Pencil(NamedTuple):
    """``inverse`` is the user's, of ``A - sigma * M`` or without a shift of ``M``."""

    a: LinearMap
    m: LinearMap | None = None
    sigma: jax.Array | None = None
    inverse: LinearMap | None = None

    def mass(self, x: jax.Array) -> jax.Array:
        return x if self.m is None else self.m._times(x)

    def gain(self) -> jax.Array:
        """The size of a typical eigenvalue."""
        sample = probe(self.a.shape[1], self.a.dtype)
        gain = norm(self.a._times(sample)) / norm(self.mass(sample))
        return jnp.where(gain > 0, gain, 1)

    def _shifted(self, sigma: jax.Array) -> LinearMap:
        a, size = stored_matrix(self.a), self.a.shape[0]
        if self.m is None and not is_any_sparse(a):
            return self.a - sigma * flat(identity(size), self.a.dtype)  # type: ignore[no-any-return]
        with jax.core.eval_context():
            m = as_map(eye(size, dtype=self.a.dtype), "") if self.m is None else self.m
        mass = stored_matrix(m)
        if is_any_sparse(a) and is_any_sparse(mass):  # whose indices may be traced
            return as_map(a - sigma * mass, "")  # type: ignore[operator]
        return self.a - sigma * m  # type: ignore[no-any-return]

    def _shifted_solver(self, sigma: jax.Array) -> tuple[Linear, jax.Array]:
        """A solve with ``A - sigma * M``, and its shift. That moves if it is an eigenvalue."""
        # Users move a singular matrix by a tiny shift, which rounding must not undo.
        least = 8 * epsilon(self.a.dtype) * self.gain()
        sigma = jnp.where((sigma != 0) & (abs(sigma) < least), least * jnp.sign(sigma), sigma)
        inverse = routes.inverse(self._shifted(sigma))
        is_singular = ~is_finite(inverse._times(probe(self.a.shape[0], self.a.dtype)))
        step = least + 8 * epsilon(self.a.dtype) * abs(sigma)
        sigma = jnp.where(is_singular, sigma - step, sigma)
        inverse = meshes.cond(
            batch_max(is_singular), lambda: routes.inverse(self._shifted(sigma)), lambda: inverse
        )
        return inverse._times, sigma

    def solver(self) -> tuple[Linear, jax.Array | None]:
        """A solve with what ``inverse`` is the inverse of, and the shift that it really has."""
        if self.inverse is not None:
            return self.inverse._times, self.sigma
        if self.sigma is not None:
            return self._shifted_solver(self.sigma)
        return same if self.m is None else routes.inverse(self.m)._times, None

    def operator(self, mode: str) -> Transformed:
        (solve, sigma), a = self.solver(), self.a._times
        m = same if self.m is None else self.m._times
        if sigma is None:
            return Transformed(lambda x: solve(a(x)), m, sigma)
        if mode == "buckling":
            return Transformed(lambda x: solve(a(x)), a, sigma)
        if mode == "cayley":
            return Transformed(lambda x: solve(a(x) + sigma * m(x)), m, sigma)
        return Transformed(lambda x: solve(m(x)), m, sigma)

    def quotients(self, vectors: jax.Array) -> jax.Array:
        return dot(vectors, self.a._times(vectors)) / dot(vectors, self.mass(vectors))


def tolerance(tol: jax.typing.ArrayLike, has_given_inverse: bool) -> jax.typing.ArrayLike:
    """The tolerance by which the judge takes the eigenpairs."""
    return tol + _OF_GIVEN_INVERSE * has_given_inverse


def order(request: Request, is_shifted: bool, values: jax.Array) -> jax.Array:
    """ARPACK's order. Real values ascend, but with no vectors and no shift the best comes last."""
    xp, which = module_of(values), request.which
    if request.return_eigenvectors or is_shifted or which == "BE":
        return xp.arange(len(values)) if xp.iscomplexobj(values) else xp.argsort(values)  # type: ignore[no-any-return]
    keys = {"M": abs(values), "I": abs(values.imag)}.get(which[1], values.real)
    return xp.argsort(keys if which[0] == "L" else -keys, stable=True)  # type: ignore[no-any-return]


def signs(vectors: jax.Array) -> jax.Array:
    """Factors that make each column unique, so that the same call gives the same vectors."""
    xp = module_of(vectors)
    overlaps = dot(probe(len(vectors), vectors.dtype, 1, xp)[:, None], vectors)
    is_zero = overlaps == 0
    return (overlaps.conj() + is_zero) / (abs(overlaps) + is_zero)


def turn(vectors: jax.Array, changes: jax.Array) -> jax.Array:
    """The rate at which complex columns must turn as they change, to keep what ``signs`` fixed."""
    if not jnp.iscomplexobj(vectors):
        return jnp.zeros(vectors.shape[1], vectors.dtype)
    sample = probe(len(vectors), vectors.dtype, 1)[:, None]
    return -1j * dot(sample, changes).imag / dot(sample, vectors).real
