"""The determinant of a separable sum, from its factors' eigenvalues, with its gradient.

LAPACK's eigenvalues are accurate only beside the largest. Where that is not enough, as beside a
penalty, the value is NaN, and the rescue answers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import derivatives, meshes
from ..batches import batch_max
from ..direct import dense, determinants
from ..direct.determinants import Slogdet
from ..vectors import epsilon, matmul, nan_unless, squares
from . import separable
from .separable import Factors, Layout, Separable

_MOST_DOUBT = 2  # times the error that rounding the entries would cause
_EVEN_ROWS = 100  # the greatest ratio between the rows of a factor that counts as evenly scaled


class _Given(NamedTuple):
    """What the determinant is a function of. Its slopes come in the same form."""

    matrices: Factors
    scales: list[jax.Array]
    shift: jax.Array


class _Found(NamedTuple):
    value: Slogdet
    slopes: _Given  # of the complex logarithm
    doubt: jax.Array  # about the error in the logarithm
    noise: jax.Array  # about the error that a dense factorisation would make


def _from_eigenpairs(
    layout: Layout, given: _Given, values: Factors, vectors: Factors, inverses: Factors
) -> tuple[_Found, Factors]:
    """The result, with no doubt yet, and its slope in each eigenvalue."""
    dtype = jnp.result_type(given.shift, *values.values())
    inputs = jax.tree.map(lambda x: x.astype(dtype), (values, given.scales, given.shift))
    whole, pull = jax.vjp(functools.partial(separable.spectrum, layout), *inputs)
    in_values, in_scales, in_shift = pull(1 / whole)
    in_matrices = {i: matmul(vectors[i] * in_values[i], inverses[i]).T for i in values}
    value, slopes = determinants.of_values(whole), _Given(in_matrices, in_scales, in_shift)
    if not jnp.iscomplexobj(given.shift):
        value, slopes = jax.tree.map(jnp.real, (value, slopes))
    # The dense matrix has many copies of each entry, whose roundings are independent.
    copies = {axis: whole.size / layout.grid[axis] for axis in values}
    effects = (squares(in_matrices[i] * given.matrices[i]).sum() / copies[i] for i in values)
    of_entries = sum(effects) ** 0.5
    noise = epsilon(dtype) * (abs(jnp.log(abs(whole))).sum() + whole.size**0.5 + of_entries)
    return _Found(value, slopes, jnp.zeros_like(noise), noise), in_values


def _if_hermitian(layout: Layout, given: _Given, vectors: Factors, is_strict: bool) -> _Found:
    """In the basis of the vectors, the factors' diagonals are better eigenvalues than LAPACK's.

    What is left off those diagonals changes the logarithm only to second order. That is the doubt.
    """
    adjoints = {axis: v.conj().T for axis, v in vectors.items()}
    turned = {i: matmul(adjoints[i], matmul(given.matrices[i], vectors[i])) for i in vectors}
    values = {axis: matrix.diagonal().real for axis, matrix in turned.items()}
    found, in_values = _from_eigenpairs(layout, given, values, vectors, adjoints)
    doubt = found.doubt
    for axis, matrix in turned.items():
        top = abs(values[axis]).max() + jnp.finfo(matrix.dtype).tiny  # keeps squares in range

        def of_own(own: jax.Array, axis: int = axis) -> jax.Array:
            return separable.spectrum(layout, values | {axis: own}, given.scales, given.shift)

        whole, rates = jax.jvp(of_own, [values[axis]], [jnp.full_like(values[axis], top)])
        lines = jnp.moveaxis(squares(rates / whole), axis, 0).reshape(len(matrix), -1)
        sensitivities = jnp.sqrt(lines.sum(1))
        couplings = squares(jnp.tril(matrix, -1) / top)
        doubt += (sensitivities[:, None] * couplings * sensitivities).sum()
        if is_strict:  # a value's rounding counts where the sum cancels it
            doubt += epsilon(matrix.dtype) * squares(values[axis] * in_values[axis]).sum() ** 0.5
    return found._replace(doubt=doubt)


def _in_general(layout: Layout, given: _Given, is_strict: bool) -> _Found:
    pairs = {axis: jnp.linalg.eig(matrix) for axis, matrix in given.matrices.items()}
    values, vectors = ({axis: pair[k] for axis, pair in pairs.items()} for k in (0, 1))
    inverses = {i: dense.LU.of(v).dense(v.dtype) for i, v in vectors.items()}
    found, in_values = _from_eigenpairs(layout, given, values, vectors, inverses)
    eps, doubt = epsilon(given.shift.dtype), found.doubt
    for axis, matrix in given.matrices.items():
        rows = abs(matrix).sum(1)
        error = eps * squares(rows.max() * in_values[axis]).sum() ** 0.5
        # With rows of one size, it is no worse than a dense factorisation's by much.
        is_excused = (rows.max() <= _EVEN_ROWS * rows.min()) & (not is_strict)
        doubt += jnp.where(is_excused, 0, error)
    # The value is sound even for a defective matrix, but the slopes are not.
    largest = jnp.stack([abs(x).max() for x in inverses.values()]).max()
    is_diagonalisable = largest < eps**-0.4
    plain_noise = eps * (abs(found.value.logabsdet) + jnp.prod(jnp.array(layout.grid)) ** 0.5)
    return _Found(
        found.value,
        nan_unless(is_diagonalisable, found.slopes),
        doubt,
        jnp.where(is_diagonalisable, found.noise, plain_noise).astype(doubt.dtype),
    )


def _with_slopes(layout: Layout, is_strict: bool, given: _Given) -> tuple[Slogdet, _Given]:
    _, vectors = separable.eigh(given.matrices)  # outside the cond, so that a solve can share it
    are_hermitian = jnp.stack([*map(separable.is_hermitian, given.matrices.values())]).all()
    found = meshes.cond(
        batch_max(~are_hermitian),
        lambda: _in_general(layout, given, is_strict),
        lambda: _if_hermitian(layout, given, vectors, is_strict),
    )
    return nan_unless(found.doubt <= _MOST_DOUBT * found.noise, (found.value, found.slopes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _slogdet(layout: Layout, is_strict: bool, given: _Given) -> Slogdet:
    return _with_slopes(layout, is_strict, given)[0]


@_slogdet.defjvp
def _change(
    layout: Layout, is_strict: bool, primals: tuple[_Given], tangents: tuple[_Given]
) -> tuple[Slogdet, Slogdet]:
    """It needs no derivative of an eigenvector, so it is finite at repeated eigenvalues."""
    fixed = derivatives.first_order(primals[0], "np.linalg.slogdet of a kron or a kronsum")
    found, slopes = _with_slopes(layout, is_strict, fixed)
    changes = jax.tree.map(lambda slope, change: (slope * change).sum(), slopes, tangents[0])
    return found, determinants.moved(found, jax.tree.reduce(jnp.add, changes))


def slogdet(found: Separable, is_strict: bool) -> Slogdet:
    """The determinant, or NaN. ``is_strict`` says that a rescue can answer in its place."""
    return _slogdet(found.layout, is_strict, _Given(found.matrices(), found.scales, found.shift))
