"""SciPy's ``eigsh``, ``eigs`` and ``svds``. On JAX values, ``_solvers/spectra`` runs them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from jax.typing import ArrayLike

from jnpdispatch._solvers.spectra import arpack, eigen, general_eigen, singular
from jnpdispatch._solvers.spectra.pencils import Limits, Pencil, Request
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.spaces import Space
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.sharded import ShardedMatrix

from .._mirror import Function, falls_through, label
from . import _in_scipy, _operands
from ._in_scipy import Arguments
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
_RUNS = """On JAX values it runs under ``jit`` and ``vmap``, where a failure to converge gives NaN.
Without ``v0`` or ``rng``, the start is then the same each time."""
_PENCIL = "M", "Minv", "OPinv"


def _on_jax_values(derivatives: str) -> Callable[[Function], Callable[..., Any]]:
    return falls_through(
        _SOURCE, f"{_RUNS} {derivatives}", is_ours=lambda values: not _operands.are_numpys(values)
    )


def _read(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    rng = kwargs.pop("random_state" if "random_state" in kwargs else "rng", None)
    return ({} if rng is None else {"rng": rng}) | _operands.given(name, args, kwargs)


def _request(who: str, given: Arguments) -> Request:
    wants_vectors = given.get("return_eigenvectors", given.get("return_singular_vectors", True))
    return Request(
        who=who,
        k=given.get("k", 6),
        which=given.get("which", "LM"),
        ncv=given.get("ncv"),
        mode=given.get("mode", "normal") if "sigma" in given else "normal",
        return_eigenvectors=bool(wants_vectors),
        fixes_signs="v0" not in given and "rng" not in given,
        OPpart=given.get("OPpart"),
    )


def _limits(given: Arguments, size: int) -> Limits:
    return Limits(given.get("tol", 0.0), _operands.most_steps(given.get("maxiter", 10 * size)))  # type: ignore[arg-type]


def _start(given: Arguments, a: Operand, space: Space) -> ArrayLike:
    if "v0" in given:
        return _operands.flat_vector(given["v0"], space, a.who, "v0")
    if "rng" in given:
        return numpy.random.default_rng(given["rng"]).uniform(-1, 1, space.size)
    if isinstance(a.given, ShardedMatrix):  # as a constant, every device would hold all of it
        return a.given._split.by_rows(probe(space.size, "float32"))
    return probe(space.size, float, xp=numpy)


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


def _check_found(found: object, who: str) -> None:
    """Raise SciPy's exception if the values are concrete and not finite. Traced ones stay NaN."""
    if not is_traced(found) and not numpy.isfinite(jax.tree.leaves(found)[0]).all():
        message = (
            f"{who} found no accurate result. Raise maxiter, ncv or tol, or pass sigma. Check too "
            "that the matrix is finite, and Hermitian if it must be."
        )
        raise _SOURCE.ArpackNoConvergence(message, numpy.zeros(0), numpy.zeros((0, 0)))


def _by_scipy(name: str, given: Arguments, dtype: jnp.dtype) -> Any:
    """For concrete values beside a function that needs NumPy. ``v0`` stands for ``rng``."""
    given = {key: x for key, x in given.items() if key != "rng"}
    return _operands.as_results(_in_scipy.call(name, _operands.on_host(given, dtype)), dtype)


def _eigenpairs(name: str, given: Arguments) -> object:
    who = label(_SOURCE, name)
    a, request = Operand(given.pop("A"), who), _request(who, given)
    request = dataclasses.replace(request, k=int(request.k))
    others = _operands.helpers(given, _PENCIL, a)
    _check(name, a, others, given)
    dtype, size = _operands.working_dtype(a, *others.values()), a.shape[0]
    start, limits = _start(given, a, a.spaces()[1]), _limits(given, size)
    sigma = given.get("sigma")
    _operands.check_tolerance(who, limits.tol, dtype)
    if _operands.runs_in_scipy(a, others, (start, sigma, limits), dtype):
        return _by_scipy(name, given | {"A": a, "v0": start} | others, dtype)
    is_stored = all(
        is_any_sparse(x.given) or isinstance(x.given, jax.Array) for x in (a, *others.values())
    )
    is_for_arpack = name == "eigs" and is_stored and others.keys() <= {"M"}
    if is_for_arpack and _operands.runs_in_scipy(a, others, (start, sigma, limits), dtype, True):
        found = _by_arpack(request, a, others.get("M"), sigma, start, limits, dtype)
    else:
        pencil = _pencil(a, others, sigma, dtype)
        start = jnp.asarray(start, pencil.a.dtype)
        if name == "eigs":
            found = general_eigen.solve(request, pencil, start, limits)
        else:
            found = eigen.solve(request.at_most(size), pencil, start, limits)
    _check_found(found, who)
    return found


def _by_arpack(
    request: Request,
    a: Operand,
    m: Operand | None,
    sigma: ArrayLike | None,
    start: ArrayLike,
    limits: Limits,
    dtype: jnp.dtype,
) -> object:
    """``eigs`` of concrete entries, as a program would call it, but with nothing to compile."""
    matrices = a.on_host(dtype), None if m is None else m.on_host(dtype)
    shift = None if sigma is None else numpy.asarray(sigma).item()
    pairs = arpack.eigenpairs(request, *matrices, shift, numpy.asarray(start), limits)
    if pairs is None:
        return numpy.nan
    w, v = (x.astype(complex) for x in pairs)
    return _operands.as_results((w, v) if request.return_eigenvectors else w, dtype)


@_on_jax_values("The values have derivatives, and so do the vectors of simple ones.")
def eigsh(*args: object, **kwargs: object) -> Any:
    return _eigenpairs("eigsh", _read("eigsh", args, kwargs))


@_on_jax_values("The values have first derivatives, and the vectors have none.")
def eigs(*args: object, **kwargs: object) -> Any:
    return _eigenpairs("eigs", _read("eigs", args, kwargs))


@_on_jax_values("The values have derivatives, and so do the vectors of simple ones.")
def svds(*args: object, **kwargs: object) -> Any:
    who, given = "sparse.linalg.svds", _read("svds", args, kwargs)
    a, request = Operand(given.pop("A"), who, False), _request(who, given)
    _check_choices("svds", given)
    k, most = request.k, min(a.shape) - (given.get("solver") != "propack")
    if not (k == int(k) and 0 < k <= most):
        raise ValueError(
            f"{who}: k must be an integer from 1 to {most}, not {k}. See np.linalg.svd."
        )
    dtype, limits, v0 = _operands.working_dtype(a), _limits(given, min(a.shape)), given.get("v0")
    _operands.check_tolerance(who, limits.tol, dtype)
    if _operands.runs_in_scipy(a, {}, (v0, limits), dtype):
        arguments = _operands.on_host({"rng": 0} | given | {"A": a}, dtype)
        return _operands.as_results(_in_scipy.call("svds", arguments), dtype)
    matrix, space = a.as_map(dtype), a.spaces()[a.shape[0] >= a.shape[1]]
    if given.get("solver") == "propack" and v0 is not None and len(v0) != space.size:
        given["v0"] = matrix.H._times(jnp.asarray(v0))  # its start is on the left
    start = jnp.asarray(_start(given, a, space), matrix.dtype)
    found = singular.solve(dataclasses.replace(request, k=int(k)), matrix, start, limits)
    _check_found(found, who)
    if not isinstance(found, tuple):
        return found
    (u, s, v), wanted = found, given.get("return_singular_vectors", True)
    return None if wanted == "vh" else u, s, None if wanted == "u" else v.conj().T
