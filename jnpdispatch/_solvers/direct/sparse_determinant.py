"""The determinant of a sparse matrix, from its factors on the host, with derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.containers.linear.map import compiled
from jnpdispatch.containers.sparse.dynamic.array import is_dynamic
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from . import dense, determinants, factors, sparse
from .determinants import Slogdet
from .exported import unless_exported
from .factors import Factors, Settings
from .keeping import Keeper
from .sparse import Sparse

DENSE_UP_TO = 64  # rows, up to which a dense determinant is quicker
_COLUMNS_AT_ONCE = 32

Result = TypeVar("Result")


class _Source(NamedTuple):
    """How one program makes its factors, and where it keeps them."""

    settings: Settings
    keeper: Keeper


class _Entries(NamedTuple):
    """A matrix on the host. The unused slots of a ``DynamicArray`` have rows out of range."""

    values: NDArray
    rows: NDArray
    columns: NDArray


def _host_slogdet(found: Factors, _: _Entries) -> list[ArrayLike]:
    return [*found.slogdet()]


def _host_weights(found: Factors, entries: _Entries) -> list[NDArray]:
    values, rows, columns = entries
    weights = numpy.zeros(len(values), numpy.promote_types(values.dtype, float))
    used = rows < found.size
    weights[used] = found.inverse_at(columns[used], rows[used])
    return [weights]


def _host_cofactors(found: Factors, entries: _Entries) -> list[NDArray]:
    """They are polynomials in the entries, so a singular matrix has nearly those of a near one."""
    if found.is_finite and found.slogdet()[0] == 0:
        used = entries.rows < found.size
        found = factors.near_singular(*(x[used] for x in entries), found.size)
    sign, logabsdet = found.slogdet()
    return [sign * numpy.exp(logabsdet) * _host_weights(found, entries)[0]]


def _from_factors(
    source: _Source,
    matrix: Sparse,
    on_host: Callable[[Factors, _Entries], Sequence[ArrayLike]],
    on_dense: Callable[[Sparse], list[jax.Array]],
) -> list[jax.Array]:
    """What ``on_host`` reads from the factors. An export has no host, and runs ``on_dense``."""
    arrays, structure = jax.tree.flatten(matrix)
    like = jax.eval_shape(on_dense, matrix)
    fixed_coords = () if is_dynamic(matrix) else matrix.coords

    def usual(*arrays: jax.Array) -> list[jax.Array]:
        find, sent = sparse.finder(structure.unflatten(arrays), *source)

        def read(*sent: NDArray) -> Sequence[ArrayLike]:
            return on_host(find(*sent), _Entries(*sent, *fixed_coords))

        return call_host(read, like, *sent)  # type: ignore[no-any-return]

    def exported(*arrays: jax.Array) -> list[jax.Array]:
        matrix, limit = structure.unflatten(arrays), extend.get_options()["densify_limit"]
        if matrix.size * matrix.dtype.itemsize > limit:
            raise extend.DensifyError(
                f"np.linalg.slogdet({type(matrix).__name__}): an export cannot call SuperLU, so it "
                f"needs a dense array of shape {matrix.shape}, and densify_limit is {limit:,}. "
                "Call np.to_dense if you mean it, or raise the limit with np.options."
            )
        return on_dense(matrix)

    return unless_exported(usual, exported, *arrays)


def _change_of_values(primals: tuple[Sparse], tangents: tuple[Sparse]) -> jax.Array:
    return jax.jvp(lambda x: x.values, primals, tangents)[1]  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weights(source: _Source, matrix: Sparse) -> jax.Array:
    """``inv(A).T`` at the entries: the gradient of ``log(det(A))``."""

    def on_dense(matrix: Sparse) -> list[jax.Array]:
        return [jnp.linalg.inv(np.to_dense(matrix)).T[matrix.coords]]

    return _from_factors(source, matrix, _host_weights, on_dense)[0]


@_weights.defjvp
def _change_of_weights(
    source: _Source, primals: tuple[Sparse], tangents: tuple[Sparse]
) -> tuple[jax.Array, jax.Array]:
    def by_solving(matrix: Sparse) -> jax.Array:
        """The weights by a solve for each row, which is slow but has derivatives of every order."""
        size, (rows, columns) = len(matrix), map(jnp.asarray, matrix.coords)

        @jax.checkpoint
        def add_rows(weights: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
            units = jnp.eye(size, _COLUMNS_AT_ONCE, -start, matrix.dtype)
            solved = sparse.in_program(matrix, units, *source)
            found = solved.at[columns, rows - start].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
            return weights + found, None

        starts = jnp.arange(0, size, _COLUMNS_AT_ONCE)
        return lax.scan(add_rows, jnp.zeros(len(rows), matrix.dtype), starts)[0]

    return jax.jvp(by_solving, primals, tangents)  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slogdet(source: _Source, matrix: Sparse) -> Slogdet:
    def on_dense(matrix: Sparse) -> list[jax.Array]:
        return [*jnp.linalg.slogdet(np.to_dense(matrix))]

    return Slogdet(*_from_factors(source, matrix, _host_slogdet, on_dense))


@_slogdet.defjvp
def _change_of_slogdet(
    source: _Source, primals: tuple[Sparse], tangents: tuple[Sparse]
) -> tuple[Slogdet, Slogdet]:
    found = _slogdet(source, *primals)
    change = jnp.sum(_weights(source, *primals) * _change_of_values(primals, tangents))
    return found, determinants.moved(found, change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cofactors(source: _Source, matrix: Sparse) -> jax.Array:
    """The gradient of ``det(A)``, at the entries."""

    def on_dense(matrix: Sparse) -> list[jax.Array]:
        return [dense.cofactors(np.to_dense(matrix))[matrix.coords]]

    return _from_factors(source, matrix, _host_cofactors, on_dense)[0]


@_cofactors.defjvp
def _change_of_cofactors(
    source: _Source, primals: tuple[Sparse], tangents: tuple[Sparse]
) -> tuple[jax.Array, jax.Array]:
    _, change = jax.jvp(lambda x: _det(source, x) * _weights(source, x), primals, tangents)
    return _cofactors(source, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _det(source: _Source, matrix: Sparse) -> jax.Array:
    return _slogdet(source, matrix).determinant()


@_det.defjvp
def _change_of_det(
    source: _Source, primals: tuple[Sparse], tangents: tuple[Sparse]
) -> tuple[jax.Array, jax.Array]:
    change = jnp.sum(_cofactors(source, *primals) * _change_of_values(primals, tangents))
    return _det(source, *primals), change


Function = Callable[[_Source, Sparse], Result]


def _in_program(
    static: tuple[Function[Result], Settings, jax.tree_util.PyTreeDef], *arrays: jax.Array
) -> Result:
    f, settings, structure = static
    of_one = functools.partial(f, _Source(settings, Keeper()))
    return sparse.over_batch(of_one, structure.unflatten(arrays))


def _run(f: Function[Result], matrix: Sparse, settings: Settings, dtype: DTypeLike) -> Result:
    """An eager call shares one program with the others on its pattern."""
    arrays, structure = jax.tree.flatten(matrix.astype(accumulator(dtype)))
    static = f, settings, structure
    if sparse.is_staging():
        return _in_program(static, *arrays)
    return extend.run_compiled(_in_program, static, *arrays, weight=4 * arrays[0].nbytes)  # type: ignore[no-any-return]


def slogdet(matrix: Sparse, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The result that ``jnp.linalg.slogdet`` gives for the dense matrix."""
    if matrix.shape[-1] <= DENSE_UP_TO:
        return jnp.linalg.slogdet(np.to_dense(matrix))  # type: ignore[no-any-return]
    like = jax.eval_shape(jnp.linalg.slogdet, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype))
    results = _run(_slogdet, matrix, settings, like.sign.dtype)
    return type(like)(*(x.astype(y.dtype) for x, y in zip(results, like, strict=True)))  # type: ignore[no-any-return]


_dense_dets = jnp.vectorize(dense.det, signature="(n,n)->()")


def det(matrix: Sparse, settings: Settings) -> jax.Array:
    """The result that ``jnp.linalg.det`` gives for the dense matrix."""
    dtype = jax.eval_shape(jnp.linalg.det, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)).dtype
    if matrix.shape[-1] <= DENSE_UP_TO:
        return compiled(_dense_dets, np.to_dense(matrix).astype(dtype))  # type: ignore[no-any-return]
    return _run(_det, matrix, settings, dtype).astype(dtype)
