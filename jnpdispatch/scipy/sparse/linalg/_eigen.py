"""SciPy's ``eigsh`` and ``eigs``. ``_solvers/eigen.py`` and ``general_eigen.py`` run them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg

from jnpdispatch._solvers import eigen, general_eigen, host
from jnpdispatch._solvers.pencils import Limits, Pencil, Request
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.spaces import Space
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .._mirror import arguments, label, mirrors
from . import _operands
from ._operands import Operand

_SOURCE = scipy.sparse.linalg
_CHOICES = {
    "eigsh": {"which": ("LM", "SM", "LA", "SA", "BE"), "mode": ("normal", "buckling", "cayley")},
    "eigs": {"which": ("LM", "SM", "LR", "SR", "LI", "SI"), "OPpart": ("r", "i")},
}
RUNS = """It runs under ``jit`` and ``vmap``, where a failure to converge gives NaN. Without ``v0``
or ``rng``, the start is the same each time."""


def start_of(v0: Any, rng: Any, space: Space, who: str) -> Any:
    if v0 is not None:
        return _operands.flat_vector(v0, space, who, "v0")
    if rng is None:
        return probe(space.size, float, xp=numpy)
    return numpy.random.default_rng(rng).uniform(-1, 1, space.size)


def limits_of(given: dict[str, Any], size: int) -> Limits:
    return Limits(given.get("tol", 0.0), given.get("maxiter", min(10 * size, 2**30)))


def _check(name: str, a: Operand, others: dict[str, Operand], given: dict[str, Any]) -> None:
    who, k, size = a.who, given.get("k", 6), a.shape[0]
    if k <= 0:
        raise ValueError(f"{who}: k must be greater than 0, not {k}.")
    if k >= size - (name == "eigs") and not isinstance(a.given, numpy.ndarray | jax.Array):
        raise TypeError(f"{who}: k={k} is too many for {size} rows. Use np.linalg.eigh or eig.")
    for key, choices in _CHOICES[name].items():
        if given.get(key, choices[0]) not in choices:
            raise ValueError(f"{who}: {key} must be one of {choices}, not {given[key]!r}.")
    if given.get("ncv", k + 1) <= k:
        raise ValueError(f"{who}: ncv must be greater than k, which is {k}.")
    if "OPinv" in others and "sigma" not in given:
        raise ValueError(f"{who}: OPinv is the inverse of A - sigma * M, so it needs sigma.")
    if "Minv" in others and ("sigma" in given or "M" not in others):
        raise ValueError(f"{who}: Minv needs M, and has no use with sigma.")


def _pencil(a: Operand, others: dict[str, Operand], sigma: Any, dtype: jnp.dtype) -> Pencil:
    if sigma is not None:
        sigma = jnp.asarray(
            sigma, jnp.result_type(jnp.finfo(dtype).dtype, 1j if jnp.iscomplexobj(sigma) else 1.0)
        )
    given = others.get("M"), others.get("OPinv") or others.get("Minv")
    m, inverse = (None if x is None else x.as_flat_map(dtype) for x in given)
    return Pencil(a.as_flat_map(dtype), m, sigma, inverse)


def _eigenpairs(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    who, rng = label(_SOURCE, name), kwargs.pop("rng", None)
    given = {n: x for n, x in arguments(_SOURCE, name, args, kwargs).items() if x is not None}
    rng, a, v0 = given.pop("rng", rng), Operand(given.pop("A"), who), given.pop("v0", None)
    others = _operands.helpers(given, ("M", "Minv", "OPinv"), a)
    _check(name, a, others, given)
    dtype, size, sigma = (
        _operands.working_dtype(a, *others.values()),
        a.shape[0],
        given.get("sigma"),
    )
    start, limits = start_of(v0, rng, a.spaces()[1], who), limits_of(given, size)
    _operands.check_tolerance(who, limits.tol, dtype)
    request = Request(
        *(who, int(given.get("k", 6)), given.get("which", "LM"), given.get("ncv")),
        given.get("mode", "normal") if sigma is not None else "normal",
        bool(given.get("return_eigenvectors", True)),
        fixes_signs=v0 is None and rng is None,
        OPpart=given.get("OPpart"),
    )
    is_for_arpack = name == "eigs" and (is_any_sparse(a.given) or isinstance(a.given, jax.Array))
    if _operands.runs_in_scipy(a, others, (start, sigma, limits), dtype, is_for_arpack):
        operands = {key: x.on_host(dtype) for key, x in {"A": a, **others}.items()}
        shift = None if sigma is None else numpy.asarray(sigma).item()
        w, v = host.eigenpairs(name, request, operands, shift, numpy.asarray(start), limits)
        dtype = jnp.result_type(dtype, 1j) if name == "eigs" else dtype
        w = _operands.as_result(w, dtype if name == "eigs" else jnp.finfo(dtype).dtype)
        return (w, _operands.as_result(v, dtype)) if request.return_eigenvectors else w
    pencil = _pencil(a, others, sigma, dtype)
    request = request if name == "eigs" else request.at_most(size)
    solve = eigen.solve if name == "eigsh" else general_eigen.solve
    found = solve(request, pencil, jnp.asarray(start, pencil.a.dtype), limits)
    if has_failed(found):
        is_singular = sigma is not None and has_failed(pencil.solver()(probe(size, pencil.a.dtype)))
        raise host.singular_shift() if is_singular else host.no_convergence(who)
    return found


def has_failed(found: object) -> bool:
    """Whether it is concrete and not finite. Traced results stay NaN."""
    return not is_traced(found) and not numpy.isfinite(jax.tree.leaves(found)[0]).all()


@mirrors(_SOURCE, f"{RUNS} The values have derivatives, and so do the vectors of simple ones.")
def eigsh(*args: Any, **kwargs: Any) -> Any:
    return _eigenpairs("eigsh", args, kwargs)


@mirrors(_SOURCE, f"{RUNS} The values have first derivatives, and the vectors have none.")
def eigs(*args: Any, **kwargs: Any) -> Any:
    return _eigenpairs("eigs", args, kwargs)
