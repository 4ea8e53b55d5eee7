"""The sign and the logarithm of a determinant, with derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from ..coordinates import Indices
from ..dynamic.array import is_dynamic
from . import direct, factors
from .exported import unless_exported
from .factors import Factors, Keeper, Method
from .selected_inverse import selected_inverse

DENSE_UP_TO = 64  # rows. There jnp is quicker, and has the derivative of a singular matrix's det.
_COLUMNS_AT_ONCE = 32

How = tuple[Method, Keeper]


def _parity(permutation: Indices) -> int:
    import scipy.sparse.csgraph

    size = len(permutation)
    graph = scipy.sparse.csr_array((numpy.ones(size), permutation, numpy.arange(size + 1)))
    return -1 if (size - scipy.sparse.csgraph.connected_components(graph)[0]) % 2 else 1


def _host_slogdet(found: Factors, values: Indices, *_: Any) -> list[Any]:
    if (lu := found.exact_lu) is None:
        return [0, -numpy.inf] if numpy.isfinite(values).all() else [numpy.nan, numpy.nan]
    pivots = lu.U.diagonal().astype(numpy.promote_types(found.dtype, float))
    sign = numpy.prod(pivots / abs(pivots)) * _parity(lu.perm_r) * _parity(lu.perm_c)
    return [sign / abs(sign), numpy.log(abs(pivots)).sum()]


def _host_weights(coords: Any, found: Factors, values: Indices, *sent: Indices) -> list[Any]:
    if (lu := found.exact_lu) is None:
        return [numpy.full_like(values, numpy.nan)]
    rows, columns = coords or sent
    weights, used = numpy.zeros_like(values), rows < len(lu.perm_c)
    weights[used] = selected_inverse(lu, columns[used], rows[used])
    return [weights]


def _host_cofactors(coords: Any, found: Factors, values: Indices, *sent: Indices) -> list[Any]:
    """They are polynomials in the entries, so a singular matrix has nearly those of a near one."""
    if found.exact_lu is None and numpy.isfinite(values).all():
        rows, columns = coords or sent
        used = rows < found.size
        found = factors.near_singular(values[used], rows[used], columns[used], found.size)
    sign, size = _host_slogdet(found, values)
    (weights,) = _host_weights(coords, found, values.astype(found.dtype), *sent)
    return [sign * numpy.exp(size) * weights]


def _from_factors(
    how: How, matrix: Any, on_host: Callable[..., Any], on_dense: Callable[[Any], Any]
) -> Any:
    arrays, structure = jax.tree.flatten(matrix)
    like = jax.eval_shape(on_dense, matrix)

    def usual(*arrays: Any) -> Any:
        find, sent = direct.finder(jax.tree.unflatten(structure, arrays), *how)
        return call_host(lambda *sent: on_host(find(*sent), *sent), like, *sent)

    def exported(*arrays: Any) -> Any:
        matrix, limit = jax.tree.unflatten(structure, arrays), extend.get_options()["densify_limit"]
        if matrix.size * matrix.dtype.itemsize > limit:
            raise extend.DensifyError(
                f"np.linalg.slogdet({type(matrix).__name__}): an export cannot call SuperLU, so it "
                f"needs a dense array of shape {matrix.shape}, and densify_limit is {limit:,}. "
                "Call np.to_dense if you mean it, or raise the limit with np.options."
            )
        return on_dense(matrix)

    return unless_exported(usual, exported, *arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weights(how: How, matrix: Any) -> Any:
    """``inv(A).T`` at the entries: the gradient of ``log(det(A))``."""
    coords = None if is_dynamic(matrix) else matrix.coords

    def on_dense(matrix: Any) -> list[Any]:
        return [jnp.linalg.inv(np.to_dense(matrix)).T[matrix.coords]]

    return _from_factors(how, matrix, functools.partial(_host_weights, coords), on_dense)[0]


@_weights.defjvp
def _weights_jvp(how: How, primals: Any, tangents: Any) -> Any:
    def by_solving(matrix: Any) -> Any:
        """The same by a solve for each row, which is slow but has derivatives of every order."""
        size, (rows, columns) = len(matrix), map(jnp.asarray, matrix.coords)

        @jax.checkpoint
        def add_rows(weights: Any, start: Any) -> Any:
            units = jnp.eye(size, _COLUMNS_AT_ONCE, -start, matrix.dtype)
            solved = direct.in_program(matrix, units, *how)
            found = solved.at[columns, rows - start].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
            return weights + found, None

        starts = jnp.arange(0, size, _COLUMNS_AT_ONCE)
        return lax.scan(add_rows, jnp.zeros(len(rows), matrix.dtype), starts)[0]

    return jax.jvp(by_solving, primals, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slogdet(how: How, matrix: Any) -> Any:
    return _from_factors(
        how, matrix, _host_slogdet, lambda x: [*jnp.linalg.slogdet(np.to_dense(x))]
    )


@_slogdet.defjvp
def _slogdet_jvp(how: How, primals: Any, tangents: Any) -> Any:
    sign, size = _slogdet(how, *primals)
    change = jnp.sum(_weights(how, *primals) * jax.jvp(lambda x: x.values, primals, tangents)[1])
    return [sign, size], [(change - change.real) * sign, change.real]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cofactors(how: How, matrix: Any) -> Any:
    """The gradient of ``det(A)``, at the entries."""
    coords = None if is_dynamic(matrix) else matrix.coords

    def on_dense(matrix: Any) -> list[Any]:
        slopes = jax.grad(jnp.linalg.det, holomorphic=matrix.dtype.kind == "c")
        return [slopes(np.to_dense(matrix))[matrix.coords]]

    return _from_factors(how, matrix, functools.partial(_host_cofactors, coords), on_dense)[0]


@_cofactors.defjvp
def _cofactors_jvp(how: How, primals: Any, tangents: Any) -> Any:
    _, change = jax.jvp(lambda x: _det(how, x) * _weights(how, x), primals, tangents)
    return _cofactors(how, *primals), change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _det(how: How, matrix: Any) -> Any:
    sign, size = _slogdet(how, matrix)
    return sign * jnp.exp(size).astype(sign.dtype)


@_det.defjvp
def _det_jvp(how: How, primals: Any, tangents: Any) -> Any:
    change = jax.jvp(lambda x: x.values, primals, tangents)[1]
    return _det(how, *primals), jnp.sum(_cofactors(how, *primals) * change)


def _in_program(static: tuple[Callable[..., Any], Method, Any], *arrays: Any) -> Any:
    f, method, structure = static
    return direct.over_batch(functools.partial(f, (method, Keeper())), structure.unflatten(arrays))


def _run(f: Callable[..., Any], matrix: Any, method: Method, dtype: Any) -> Any:
    """An eager call shares one program with the others on its pattern."""
    arrays, structure = jax.tree.flatten(matrix.astype(accumulator(dtype)))
    static = f, method._replace(name="superlu"), structure  # the others do not show their pivots
    if direct.is_staging():
        return _in_program(static, *arrays)
    return extend.run_compiled(_in_program, static, *arrays, weight=4 * arrays[0].nbytes)


def slogdet(matrix: Any, method: Method) -> Any:
    """As ``jnp.linalg.slogdet``."""
    if matrix.shape[-1] <= DENSE_UP_TO:
        return jnp.linalg.slogdet(np.to_dense(matrix))
    like = jax.eval_shape(jnp.linalg.slogdet, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype))
    results = _run(_slogdet, matrix, method, like.sign.dtype)
    return type(like)(*(x.astype(y.dtype) for x, y in zip(results, like, strict=True)))


def det(matrix: Any, method: Method) -> Any:
    """As ``jnp.linalg.det``."""
    dtype = jax.eval_shape(jnp.linalg.det, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)).dtype
    return _run(_det, matrix, method, dtype).astype(dtype)
