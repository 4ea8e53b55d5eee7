"""SciPy's ``eigsh``, ``eigs`` and ``svds``. Files of those names in ``_solvers`` run them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg

from jnpdispatch._solvers import eigen, general_eigen, host, singular
from jnpdispatch._solvers.pencils import Pencil, Request
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.spaces import Space
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .._mirror import label, mirrors
from . import _judged, _operands
from ._judged import Arguments, limits_of
from ._operands import Operand

_SOURCE = scipy.sparse.linalg
_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    "eigsh": {"which": ("LM", "SM", "LA", "SA", "BE"), "mode": ("normal", "buckling", "cayley")},
    "eigs": {"which": ("LM", "SM", "LR", "SR", "LI", "SI"), "OPpart": ("r", "i")},
    "svds": {
        "return_singular_vectors": (True, False, "u", "vh"),
        "which": ("LM", "SM"),
        "solver": ("arpack", "lobpcg", "propack"),
    },
}
_RUNS = """It runs under ``jit`` and ``vmap``, where a failure to converge gives NaN. Without ``v0``
or ``rng``, the start is the same each time."""


def _read(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    rng = kwargs.pop("random_state" if "random_state" in kwargs else "rng", None)
    return ({} if rng is None else {"rng": rng}) | _operands.given(name, args, kwargs)


def _start(given: Arguments, space: Space, who: str) -> jax.typing.ArrayLike:
    if "v0" in given:
        return _operands.flat_vector(given["v0"], space, who, "v0")
    return _judged.start_of(given, space.size)


def _check_choices(name: str, given: Arguments) -> None:
    for key, choices in _CHOICES[name].items():
        if given.get(key, choices[0]) not in choices:
            raise ValueError(
                f"{label(_SOURCE, name)}: {key} must be one of {choices}, not {given[key]!r}."
            )


def _check(name: str, a: Operand, others: dict[str, Operand], given: Arguments) -> None:
    who, k, size = a.who, given.get("k", 6), a.shape[0]
    if k <= 0:
        raise ValueError(f"{who}: k must be greater than 0, not {k}.")
    if k >= size - (name == "eigs") and not isinstance(a.given, numpy.ndarray | jax.Array):
        raise TypeError(f"{who}: k={k} is too many for {size} rows. Use np.linalg.eigh or eig.")
    _check_choices(name, given)
    if given.get("ncv", k + 1) <= k:
        raise ValueError(f"{who}: ncv must be greater than k, which is {k}.")
    if "OPinv" in others and "sigma" not in given:
        raise ValueError(f"{who}: OPinv is the inverse of A - sigma * M, so it needs sigma.")
    if "Minv" in others and ("sigma" in given or "M" not in others):
        raise ValueError(f"{who}: Minv needs M, and has no use with sigma.")


def _pencil(
    a: Operand, others: dict[str, Operand], sigma: jax.Array | None, dtype: jnp.dtype
) -> Pencil:
    if sigma is not None:
        sigma = jnp.asarray(
            sigma, jnp.result_type(jnp.finfo(dtype).dtype, 1j if jnp.iscomplexobj(sigma) else 1.0)
        )
    given = others.get("M"), others.get("OPinv") or others.get("Minv")
    m, inverse = (None if x is None else x.as_flat_map(dtype) for x in given)
    return Pencil(a.as_flat_map(dtype), m, sigma, inverse)


def _has_failed(found: object) -> bool:
    """Whether it is concrete and not finite. Traced results stay NaN."""
    return not is_traced(found) and not numpy.isfinite(jax.tree.leaves(found)[0]).all()


def _eigenpairs(name: str, given: Arguments) -> object:
    request = _judged.request_of(who := label(_SOURCE, name), given)
    if _operands.are_numpys(given.values()):
        return _judged.eigenpairs(name, request, given)
    a, request = Operand(given.pop("A"), who), dataclasses.replace(request, k=int(request.k))
    others = _operands.helpers(given, _judged.PENCIL, a)
    _check(name, a, others, given)
    dtype, size = _operands.working_dtype(a, *others.values()), a.shape[0]
    start, limits, sigma = (
        _start(given, a.spaces()[1], who),
        limits_of(given, size),
        given.get("sigma"),
    )
    _operands.check_tolerance(who, limits.tol, dtype)
    is_for_arpack = name == "eigs" and (is_any_sparse(a.given) or isinstance(a.given, jax.Array))
    if _operands.runs_in_scipy(a, others, (start, sigma, limits), dtype, is_for_arpack):
        given = _operands.on_host(given | {"A": a, "v0": start} | others, dtype)
        return _operands.as_results(_judged.eigenpairs(name, request, given), dtype)
    pencil = _pencil(a, others, sigma, dtype)
    request = request if name == "eigs" else request.at_most(size)
    solve = eigen.solve if name == "eigsh" else general_eigen.solve
    found = solve(request, pencil, jnp.asarray(start, pencil.a.dtype), limits)
    if _has_failed(found):
        is_singular = sigma is not None and _has_failed(
            pencil.solver()(probe(size, pencil.a.dtype))
        )
        raise host.singular_shift() if is_singular else host.no_convergence(who)
    return found


@mirrors(_SOURCE, f"{_RUNS} The values have derivatives, and so do the vectors of simple ones.")
def eigsh(*args: object, **kwargs: object) -> Any:
    return _eigenpairs("eigsh", _read("eigsh", args, kwargs))


@mirrors(_SOURCE, f"{_RUNS} The values have first derivatives, and the vectors have none.")
def eigs(*args: object, **kwargs: object) -> Any:
    return _eigenpairs("eigs", _read("eigs", args, kwargs))


def _triplets(request: Request, given: Arguments) -> Any:
    """``u``, ``s`` and ``v``, or ``s`` alone if the request and the loop allow."""
    if _operands.are_numpys(given.values()):
        return _judged.triplets(request, given)
    a = Operand(given.pop("A"), who := request.who, False)
    _check_choices("svds", given)
    k, most = request.k, min(a.shape) - (given.get("solver") != "propack")
    if not (k == int(k) and 0 < k <= most):
        raise ValueError(
            f"{who}: k must be an integer from 1 to {most}, not {k}. See np.linalg.svd."
        )
    dtype, limits, v0 = _operands.working_dtype(a), limits_of(given, min(a.shape)), given.get("v0")
    _operands.check_tolerance(who, limits.tol, dtype)
    if _operands.runs_in_scipy(a, {}, (v0, limits), dtype):
        found = _judged.triplets(request, _operands.on_host(given | {"A": a}, dtype))
        return _operands.as_results(found, dtype)
    matrix, space = a.as_map(dtype), a.spaces()[a.shape[0] >= a.shape[1]]
    if given.get("solver") == "propack" and v0 is not None and len(v0) != space.size:
        given["v0"] = matrix.H._times(jnp.asarray(v0))  # its start is on the left
    start = jnp.asarray(_start(given, space, who), matrix.dtype)
    result = singular.solve(dataclasses.replace(request, k=int(k)), matrix, start, limits)
    if _has_failed(result):
        raise host.no_convergence(who)
    return result


@mirrors(_SOURCE, f"{_RUNS} The values have derivatives, and so do the vectors of simple ones.")
def svds(*args: object, **kwargs: object) -> Any:
    given = _read("svds", args, kwargs)
    wanted = given.get("return_singular_vectors", True)
    found = _triplets(_judged.request_of("sparse.linalg.svds", given), given)
    if not wanted:
        return found[1] if isinstance(found, tuple) else found
    u, s, v = found
    return None if wanted == "vh" else u, s, None if wanted == "u" else v.conj().T
