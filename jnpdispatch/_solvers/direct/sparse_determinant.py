"""The determinant of a sparse matrix, and its inverse on its pattern, with their derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.containers.linear.map import compiled
from jnpdispatch.containers.sparse.array import SparseArray, from_coo
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from .. import derivatives
from . import dense, determinants, factors, keeping, multifrontal, on_host, sparse
from .determinants import Slogdet
from .exported import unless_exported
from .factors import Factors, Settings
from .keeping import Keeper
from .kernel import Step
from .on_host import Sparse
from .sparse import Factored

DENSE_UP_TO = 64  # rows, up to which a dense determinant is quicker
_COLUMNS_AT_ONCE = 32

Result = TypeVar("Result")


class _Source(NamedTuple):
    """How one program makes its factors on the host, and where it keeps them."""

    settings: Settings
    keeper: Keeper


def _host_slogdet(found: Factors, *_: object) -> NDArray:
    return numpy.array(found.slogdet())


def _host_weights(found: Factors, pattern: Pattern, _: NDArray) -> NDArray:
    return found.inverse_at(*pattern.coords[::-1])


def _host_cofactors(found: Factors, pattern: Pattern, values: NDArray) -> NDArray:
    """They are polynomials in the entries, so a singular matrix has nearly those of a near one."""
    if found.is_finite and found.slogdet()[0] == 0:
        rows, columns = pattern.coords
        found = factors.near_singular(values, rows, columns, found.size)
    sign, logabsdet = found.slogdet()
    return sign * numpy.exp(logabsdet) * _host_weights(found, pattern, values)  # type: ignore[no-any-return]


def _from_host(
    source: _Source,
    matrix: Sparse,
    of_factors: Callable[[Factors, Pattern, NDArray], NDArray],
    of_dense: Callable[[Sparse], jax.Array],
) -> jax.Array:
    """The vector that ``of_factors`` reads. An export has no host, and runs ``of_dense``."""
    arrays, structure = jax.tree.flatten(matrix)
    like = jax.eval_shape(of_dense, matrix)

    def usual(*arrays: jax.Array) -> list[jax.Array]:
        read, sent = on_host.sending(jax.tree.unflatten(structure, arrays))

        def run(*sent: NDArray) -> NDArray:
            entries = read(*sent)
            found = of_factors(keeping.find(*entries, *source), *entries)
            return numpy.pad(found, (0, like.size - len(found)))  # a DynamicArray's unused slots

        return [call_host(run, like, *sent)]

    def exported(*arrays: jax.Array) -> list[jax.Array]:
        matrix, limit = jax.tree.unflatten(structure, arrays), extend.get_options()["densify_limit"]
        if matrix.size * matrix.dtype.itemsize > limit:
            raise extend.DensifyError(
                f"np.linalg.slogdet({type(matrix).__name__}): an export has no sparse factoriser, "
                f"so it needs a dense array of shape {matrix.shape}, and densify_limit is "
                f"{limit:,}. Call np.to_dense if you mean it, or raise the limit with np.options."
            )
        return [of_dense(matrix)]

    return unless_exported(usual, exported, *arrays)[0]


def _by_kernel(
    step: Step, given: Factored, otherwise: Callable[[], jax.Array], scale: jax.Array | int = 1
) -> jax.Array:
    """``scale`` times the vector that a step of the kernel gives, if there is one that passes."""
    if given.factors is None:
        return otherwise()
    assert isinstance(given.matrix, SparseArray)
    found, passed = multifrontal.step(step, given.matrix, given.factors)
    return sparse.unless_passed(scale * found[:, 0], passed, otherwise)


def _change_of_values(primals: tuple[Factored], tangents: tuple[Factored]) -> jax.Array:
    return derivatives.change(lambda x: x.values, primals[0].matrix, tangents[0].matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weights(source: _Source, given: Factored) -> jax.Array:
    """``inv(A).T`` at the entries: the gradient of ``log(det(A))``."""

    def of_dense(matrix: Sparse) -> jax.Array:
        return jnp.linalg.inv(np.to_dense(matrix)).T[matrix.coords]  # type: ignore[no-any-return]

    by_host = functools.partial(_from_host, source, given.matrix, _host_weights, of_dense)
    return _by_kernel(Step.INVERSE, given, by_host)


@_weights.defjvp
def _change_of_weights(
    source: _Source, primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[jax.Array, jax.Array]:
    def by_solving(given: Factored) -> jax.Array:
        """The weights by a solve for each row, which is slow but has derivatives of every order."""
        matrix = given.matrix
        size, (rows, columns) = len(matrix), map(jnp.asarray, matrix.coords)

        @jax.checkpoint
        def add_rows(weights: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
            units = jnp.eye(size, _COLUMNS_AT_ONCE, -start, matrix.dtype)
            solved = sparse.in_program(given, units, *source)
            found = solved.at[columns, rows - start].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
            return weights + found, None

        starts = jnp.arange(0, size, _COLUMNS_AT_ONCE)
        return lax.scan(add_rows, jnp.zeros(len(rows), matrix.dtype), starts)[0]

    return _weights(source, *primals), jax.jvp(by_solving, primals, tangents)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slogdet(source: _Source, given: Factored) -> Slogdet:
    def of_dense(matrix: Sparse) -> jax.Array:
        return jnp.stack(jnp.linalg.slogdet(np.to_dense(matrix)))

    by_host = functools.partial(_from_host, source, given.matrix, _host_slogdet, of_dense)
    sign, logabsdet = _by_kernel(Step.SLOGDET, given, by_host)
    return Slogdet(sign, logabsdet.real)


@_slogdet.defjvp
def _change_of_slogdet(
    source: _Source, primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[Slogdet, Slogdet]:
    found = _slogdet(source, *primals)
    change = jnp.sum(_weights(source, *primals) * _change_of_values(primals, tangents))
    return found, determinants.moved(found, change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cofactors(source: _Source, given: Factored) -> jax.Array:
    """The gradient of ``det(A)``, at the entries."""

    def of_dense(matrix: Sparse) -> jax.Array:
        return dense.cofactors(np.to_dense(matrix))[matrix.coords]

    by_host = functools.partial(_from_host, source, given.matrix, _host_cofactors, of_dense)
    return _by_kernel(Step.INVERSE, given, by_host, scale=_det(source, given))


@_cofactors.defjvp
def _change_of_cofactors(
    source: _Source, primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[jax.Array, jax.Array]:
    _, change = jax.jvp(lambda x: _det(source, x) * _weights(source, x), primals, tangents)
    return _cofactors(source, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _det(source: _Source, given: Factored) -> jax.Array:
    return _slogdet(source, given).determinant()


@_det.defjvp
def _change_of_det(
    source: _Source, primals: tuple[Factored], tangents: tuple[Factored]
) -> tuple[jax.Array, jax.Array]:
    change = jnp.sum(_cofactors(source, *primals) * _change_of_values(primals, tangents))
    return _det(source, *primals), change


Function = Callable[[_Source, Factored], Result]


def _in_program(
    static: tuple[Function[Result], Settings, jax.tree_util.PyTreeDef], *arrays: jax.Array
) -> Result:
    f, settings, structure = static
    source = _Source(settings, Keeper())
    given = jax.tree.unflatten(structure, arrays)
    return sparse.over_batch(lambda one: f(source, one.completed(settings)), given)


def _run(f: Function[Result], given: Factored, settings: Settings, dtype: DTypeLike) -> Result:
    """An eager call shares one program with the others on its pattern."""
    arrays, structure = jax.tree.flatten(given.astype(jnp.dtype(accumulator(dtype))))
    static = f, settings, structure
    if sparse.is_staging():
        return _in_program(static, *arrays)
    return extend.run_compiled(_in_program, static, *arrays, weight=4 * arrays[0].nbytes)  # type: ignore[no-any-return]


def slogdet(given: Factored, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The result that ``jnp.linalg.slogdet`` gives for the dense matrix."""
    matrix = given.matrix
    if matrix.shape[-1] <= DENSE_UP_TO:
        return jnp.linalg.slogdet(np.to_dense(matrix))  # type: ignore[no-any-return]
    like = jax.eval_shape(jnp.linalg.slogdet, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype))
    results = _run(_slogdet, given, settings, like.sign.dtype)
    return type(like)(*(x.astype(y.dtype) for x, y in zip(results, like, strict=True)))  # type: ignore[no-any-return]


_dense_dets = jnp.vectorize(dense.det, signature="(n,n)->()")


def det(given: Factored, settings: Settings) -> jax.Array:
    """The result that ``jnp.linalg.det`` gives for the dense matrix."""
    matrix = given.matrix
    dtype = jax.eval_shape(jnp.linalg.det, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)).dtype
    if matrix.shape[-1] <= DENSE_UP_TO:
        return compiled(_dense_dets, np.to_dense(matrix).astype(dtype))  # type: ignore[no-any-return]
    return _run(_det, given, settings, dtype).astype(dtype)


def inverse_at(given: Factored, settings: Settings, rows: NDArray, columns: NDArray) -> jax.Array:
    """``inv(A)[rows, columns]`` for one ``SparseArray``.

    The factors give it opposite the matrix's entries. For other places, zeros are stored there.
    """
    matrix = given.matrix
    assert isinstance(matrix, SparseArray)
    own, wanted = matrix._pattern.keys, columns.astype("int64") * len(matrix) + rows
    keys = numpy.union1d(own, wanted)
    if len(keys) > len(own):
        values = jnp.zeros(len(keys), matrix.dtype).at[keys.searchsorted(own)].set(matrix.values)
        given = Factored(from_coo(values, divmod(keys, len(matrix)), matrix.shape))
    weights = _run(_weights, given, settings, multifrontal.working_dtype(matrix.dtype))
    return weights[keys.searchsorted(wanted)]
