"""SciPy's ``svds``. ``_solvers/singular.py`` runs it."""

from typing import Any

import jax.numpy as jnp
import scipy.sparse.linalg

from jnpdispatch._solvers import host, singular
from jnpdispatch._solvers.pencils import Request

from .._mirror import arguments, mirrors
from . import _operands
from ._eigen import RUNS, has_failed, limits_of, start_of
from ._operands import Operand

_SOURCE, _WHO = scipy.sparse.linalg, "sparse.linalg.svds"
_CHOICES = {
    "return_singular_vectors": (True, False, "u", "vh"),
    "which": ("LM", "SM"),
    "solver": ("arpack", "lobpcg", "propack"),
}


def _check(a: Operand, given: dict[str, Any]) -> None:
    for key, choices in _CHOICES.items():
        if given.get(key, choices[0]) not in choices:
            raise ValueError(f"{_WHO}: {key} must be one of {choices}, not {given[key]!r}.")
    k, most = given["k"], min(a.shape) - (given.get("solver") != "propack")
    if not (k == int(k) and 0 < k <= most):
        raise ValueError(
            f"{_WHO}: k must be an integer from 1 to {most}, not {k}. See np.linalg.svd."
        )


@mirrors(_SOURCE, f"{RUNS} The values have derivatives, and so do the vectors of simple ones.")
def svds(*args: Any, **kwargs: Any) -> Any:
    if "random_state" in kwargs:
        kwargs["rng"] = kwargs.pop("random_state")
    given = {n: x for n, x in arguments(_SOURCE, "svds", args, kwargs).items() if x is not None}
    a, given = Operand(given.pop("A"), _WHO, False), {"k": 6} | given
    _check(a, given)
    wanted, dtype = given.pop("return_singular_vectors", True), _operands.working_dtype(a)
    limits, v0, rng = limits_of(given, min(a.shape)), given.get("v0"), given.get("rng")
    _operands.check_tolerance(_WHO, limits.tol, dtype)
    request = Request(
        *(_WHO, int(given["k"]), given.get("which", "LM"), given.get("ncv")),
        return_eigenvectors=bool(wanted),
        fixes_signs=v0 is None and rng is None,
    )
    if _operands.runs_in_scipy(a, {}, (v0, limits), dtype):
        u, s, v = host.triplets(request, a.on_host(dtype), given)
        s = _operands.as_result(s, jnp.finfo(dtype).dtype)
        found = (_operands.as_result(u, dtype), s, _operands.as_result(v, dtype)) if wanted else s
    else:
        matrix, space = a.as_map(dtype), a.spaces()[a.shape[0] >= a.shape[1]]
        if given.get("solver") == "propack" and v0 is not None and len(v0) != space.size:
            v0 = matrix.H._times(jnp.asarray(v0))  # its start is on the left
        start = jnp.asarray(start_of(v0, rng, space, _WHO), matrix.dtype)
        if has_failed(found := singular.solve(request, matrix, start, limits)):  # type: ignore[assignment]
            raise host.no_convergence(_WHO)
    if not wanted:
        return found
    u, s, v = found
    return None if wanted == "vh" else u, s, None if wanted == "u" else v.conj().T
