"""``svds``, whose triplets are the eigenpairs of ``[[0, A], [A.H, 0]]`` for a derivative."""

from typing import Any

import jax
import jax.numpy as jnp
import scipy.sparse.linalg

from .._convert import is_traced
from .._mirror import arguments, mirrors
from . import _host, _maps, _vectors
from ._eigen import signs
from ._hooks import dense
from ._maps import Map

_SOURCE, _WHO = scipy.sparse.linalg, "sparse.linalg.svds"
_NOTE = """It runs under ``jit`` and ``vmap``, where a failure to converge gives NaN. The values
have derivatives, and so do the vectors of simple ones. Without ``v0`` or ``rng``, the start is the
same each time."""


def _run(options: dict[str, Any], wants_vectors: bool, a: Map, arrays: dict[str, Any]) -> Any:
    def routine(operators: dict[str, Any], arrays: dict[str, Any]) -> Any:
        u, s, vh = _SOURCE.svds(**operators, **arrays, **{"rng": 0} | options)
        factors = 1 if arrays or "rng" in options else signs(u)
        return u * factors, s, vh.conj().T * factors

    (rows, columns), k = a.shape, options["k"]
    values = _host.shaped(jnp.finfo(a.dtype).dtype, k)
    like = _host.shaped(a.dtype, rows, k), values, _host.shaped(a.dtype, columns, k)
    found = _host.run(routine, like, {"A": a}, arrays)
    return found if wants_vectors else found[1]


_solve = jax.custom_jvp(_run, nondiff_argnums=(0, 1))


def _doubled(a: Map, x: Any) -> Any:
    return jnp.concatenate([a(x[a.shape[0] :]), a.adjoint(x[: a.shape[0]])])


@_solve.defjvp
def _derivative(options: dict[str, Any], wants_vectors: bool, primals: Any, tangents: Any) -> Any:
    (a, _), (u, s, v) = primals, _solve(options, True, *primals)
    x = jnp.concatenate([u, v])
    _, change = jax.jvp(lambda a: _doubled(a, x), [a], [tangents[0]])
    ds = _vectors.column_dots(x, change).real / 2
    if not wants_vectors:
        return s, ds
    product = jax.tree_util.Partial(_doubled, a)
    doubled = _maps.program(product, product, (len(x), len(x)), a.dtype)
    dx = _vectors.tangents(_WHO, {"A": doubled}, None, s, x, change - ds * x)
    return (u, s, v), (dx[: len(u)], ds, dx[len(u) :])


@mirrors(_SOURCE, _NOTE)
def svds(*args: Any, **kwargs: Any) -> Any:
    if "random_state" in kwargs:
        kwargs["rng"] = kwargs.pop("random_state")
    given = {n: x for n, x in arguments(_SOURCE, "svds", args, kwargs).items() if x is not None}
    matrix, wanted = (
        _maps.operand(given.pop("A"), _WHO, False),
        given.pop("return_singular_vectors", True),
    )
    if wanted not in (True, False, "u", "vh"):
        raise ValueError(f"{_WHO}: return_singular_vectors must be True, False, 'u' or 'vh'.")
    k, most = given.setdefault("k", 6), min(matrix.shape) - (given.get("solver") != "propack")
    if not (k == int(k) and 0 < k <= most):
        raise ValueError(
            f"{_WHO}: k must be an integer from 1 to {most}, not {k}. See np.linalg.svd."
        )
    given["k"], dtype = int(k), _maps.working_dtype(matrix)
    _host.check_tolerance(_WHO, given.get("tol", 0), dtype)
    a, arrays = _maps.as_map(matrix, dtype), {"v0": dense(given.pop("v0"))} if "v0" in given else {}
    found = (_solve if is_traced(a, arrays) else _run)(given, bool(wanted), a, arrays)
    if not wanted:
        return found
    u, s, v = found
    return None if wanted == "vh" else u, s, None if wanted == "u" else v.conj().T
