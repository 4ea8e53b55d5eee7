"""``eigsh`` and ``eigs``: ARPACK on the host, with derivatives."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
import scipy.optimize
import scipy.sparse.linalg

from .._convert import is_traced
from .._mirror import arguments, label, mirrors
from . import _host, _maps, _vectors
from ._derivatives import first_order, lacking, unless
from ._iterative import vector
from ._maps import Explicit, Map
from ._vectors import column_dots

_SOURCE = scipy.sparse.linalg
_TAKES_RNG = "rng" in inspect.signature(_SOURCE.eigsh).parameters
_RUNS = """It runs under ``jit`` and ``vmap``, where a failure to converge gives NaN. Without ``v0``
or ``rng``, the start is the same each time."""


class _Plan(NamedTuple):
    name: str
    k: int
    options: dict[str, Any]
    wants_vectors: bool
    fixes_signs: bool
    is_ordered_as_values: bool = False  # ARPACK's order is another when it gives no vectors

    @property
    def who(self) -> str:
        return label(_SOURCE, self.name)


def signs(vectors: Any) -> Any:
    """Factors that make each column unique, so that the same call gives the same vectors."""
    overlaps = _host.probe(len(vectors), seed=1) @ vectors
    return (
        numpy.exp(-1j * numpy.angle(overlaps))
        if vectors.dtype.kind == "c"
        else numpy.where(overlaps < 0, -1, 1)
    )


def _matching(wanted: Any, offered: Any) -> Any:
    """The index of a different one of the offered values for each that is wanted."""
    return scipy.optimize.linear_sum_assignment(abs(wanted[:, None] - offered) ** 2)[1]


def _arpack(plan: _Plan, operators: dict[str, Any], arrays: dict[str, Any]) -> Any:
    options, sigma = plan.options | ({"rng": 0} if _TAKES_RNG else {}), arrays.get("sigma")
    is_plain = not numpy.iscomplexobj(sigma or 0) or operators["A"].dtype.kind == "c"
    if sigma is None:
        operators = operators | {"A": _host.for_products(operators["A"])}
    elif is_plain and plan.k < operators["A"].shape[0] - 1:
        operators = operators | {"OPinv": _vectors.shifted_inverse(operators, sigma)}
    arpack = functools.partial(getattr(_SOURCE, plan.name), **operators, **arrays, **options)
    found = arpack(k=plan.k, return_eigenvectors=plan.wants_vectors)
    if not (plan.is_ordered_as_values and plan.k > 1):
        return found
    order = _matching(arpack(k=plan.k, return_eigenvectors=False), found[0])
    return found[0][order], found[1][:, order]


def _run(plan: _Plan, maps: dict[str, Map], arrays: dict[str, Any]) -> Any:
    def routine(operators: dict[str, Any], arrays: dict[str, Any]) -> Any:
        found = _arpack(plan, operators, arrays)
        if not plan.wants_vectors:
            return found
        return found[0], found[1] * signs(found[1]) if plan.fixes_signs else found[1]

    size, dtype = maps["A"].shape[0], maps["A"].dtype
    dtype = jnp.result_type(dtype, 1j) if plan.name == "eigs" else dtype
    # For a dense matrix, SciPy gives all of them if ARPACK cannot give so many.
    k = size if plan.k >= size - (dtype.kind == "c") else plan.k
    values = _host.shaped(dtype if plan.name == "eigs" else jnp.finfo(dtype).dtype, k)
    like = (values, _host.shaped(dtype, size, k)) if plan.wants_vectors else values
    return _host.run(routine, like, maps, arrays)


_solve = jax.custom_jvp(_run, nondiff_argnums=(0,))


def _changes(maps: dict[str, Map], d_maps: dict[str, Map], v: Any, is_hermitian: bool) -> Any:
    """``dA @ v`` and ``dM @ v``. A gradient in a Hermitian matrix's entries is Hermitian too."""

    def product(x: Map) -> Any:
        return (x(v) + x.adjoint(v)) / 2 if is_hermitian and isinstance(x, Explicit) else x(v)

    return [jax.jvp(product, [maps[n]], [d_maps[n]])[1] if n in maps else 0 * v for n in "AM"]


def _hermitian_tangents(plan: _Plan, primals: Any, d_maps: Any, w: Any, v: Any) -> Any:
    maps, arrays = primals
    (dav, dmv), mv = _changes(maps, d_maps, v, True), maps.get("M", lambda x: x)(v)
    dw = column_dots(v, dav - w * dmv).real / column_dots(v, mv).real
    if not plan.wants_vectors:
        return dw, None
    used = {name: x for name, x in maps.items() if name != "Minv"}
    z = _vectors.tangents(plan.who, used, arrays.get("sigma"), w, v, dav - w * dmv - dw * mv)
    # The vectors keep their length, which is measured by A in the buckling mode.
    bv, dbv = (w * mv, dav) if plan.options.get("mode") == "buckling" else (mv, dmv)
    growth = (column_dots(bv, z) + column_dots(v, dbv) / 2).real / column_dots(v, bv).real
    return dw, z - growth * v


def _left_vectors(plan: _Plan, operators: dict[str, Any], arrays: Any, w: Any, v: Any) -> Any:
    """Those with ``left.T @ M @ v = I``, or NaN where an eigenvalue is defective."""
    size, a = len(v), operators["A"]
    mv = operators["M"] @ v if "M" in operators else v
    if not numpy.isfinite(w).all():
        return v
    if len(w) == size:
        left = numpy.linalg.pinv(mv, rcond=0).T
    else:
        has_entries = not isinstance(a, _SOURCE.LinearOperator)
        flipped = {n: x.T for n, x in operators.items() if n in "AM" or not has_entries}
        # A few more, since values that tie for the last place may be chosen differently.
        wider = plan._replace(
            k=min(plan.k + 2, size - 2), wants_vectors=True, is_ordered_as_values=False
        )
        if "ncv" in plan.options:
            wider = wider._replace(
                options=plan.options | {"ncv": min(plan.options["ncv"] + 4, size)}
            )
        others, left = _arpack(wider, flipped, arrays)
        if a.dtype.kind != "c":  # nor need a conjugate pair be whole
            is_alone = abs(others.conj()[:, None] - others).min(1) > 1e-6 * abs(others.imag)
            others = numpy.concatenate([others, others[is_alone].conj()])
            left = numpy.concatenate([left, left[:, is_alone].conj()], 1)
        left = left[:, _matching(w, others)]
        left = left @ numpy.linalg.pinv(left.T @ mv, rcond=0).T
    eps = numpy.finfo(a.dtype).eps
    condition = numpy.linalg.norm(left, axis=0) * numpy.linalg.norm(mv, axis=0)
    is_sound = (condition < eps ** (-1 / 3)) & (abs((left * mv).sum(0) - 1) < 0.01)
    return numpy.where(is_sound, left, numpy.nan)


def _general_tangents(plan: _Plan, primals: Any, d_maps: Any, w: Any, v: Any) -> Any:
    maps, arrays = first_order(primals, plan.who)

    def routine(operators: dict[str, Any], sent: Any) -> Any:
        arrays, parts = sent
        w, v = (real + 1j * imaginary for real, imaginary in parts)
        return _left_vectors(plan, operators, arrays, w, v)

    parts = jax.lax.stop_gradient([(x.real, x.imag) for x in (w, v)])
    left = _host.run(routine, _host.shaped(v.dtype, *v.shape), maps, (arrays, parts))
    message = (
        f"{plan.who}: an eigenvalue has no derivative, since it is defective or nearly so, or its "
        "left vector was not found. Ask for others, or for a larger k."
    )
    left = unless(jnp.isnan(left).any() & jnp.isfinite(w).all(), left, message)
    dav, dmv = _changes(primals[0], d_maps, v, False)
    dw = (left * (dav - w * dmv)).sum(0)
    message = f"{plan.who}: the vectors have no derivative. For a Hermitian matrix, use eigsh."
    return dw, lacking(v, dw, message) if plan.wants_vectors else None


@_solve.defjvp
def _derivative(plan: _Plan, primals: Any, tangents: Any) -> Any:
    whole = (
        plan if plan.wants_vectors else plan._replace(wants_vectors=True, is_ordered_as_values=True)
    )
    w, v = _solve(whole, *primals)
    rule = _hermitian_tangents if plan.name == "eigsh" else _general_tangents
    dw, dv = rule(plan, primals, tangents[0], w, v)
    return ((w, v), (dw, dv)) if plan.wants_vectors else (w, dw)


def _eigenpairs(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    who, rng = label(_SOURCE, name), kwargs.pop("rng", None)
    given = {n: x for n, x in arguments(_SOURCE, name, args, kwargs).items() if x is not None}
    rng, a = given.pop("rng", rng), _maps.operand(given.pop("A"), who)
    others = _maps.helpers({n: given.pop(n, None) for n in ("M", "Minv", "OPinv")}, a.shape, who)
    dtype, size, k = _maps.working_dtype(a, *others.values()), a.shape[0], given.pop("k", 6)
    if k <= 0:
        raise ValueError(f"{who}: k must be greater than 0, not {k}.")
    _host.check_tolerance(who, given.get("tol", 0), dtype)
    v0 = given.pop("v0", None)
    start = _host.probe(size, seed=0 if rng is None else rng) if v0 is None else v0
    arrays = {"v0": vector(start, size, who, "v0")}
    arrays |= {"sigma": given.pop("sigma")} if "sigma" in given else {}
    wants_vectors = bool(given.pop("return_eigenvectors", True))
    plan = _Plan(name, k, given, wants_vectors, fixes_signs=v0 is None and rng is None)
    maps = {n: _maps.as_map(x, dtype) for n, x in {"A": a, **others}.items()}
    return (_solve if is_traced(maps, arrays) else _run)(plan, maps, arrays)


@mirrors(_SOURCE, f"{_RUNS} The values have derivatives, and so do the vectors of simple ones.")
def eigsh(*args: Any, **kwargs: Any) -> Any:
    return _eigenpairs("eigsh", args, kwargs)


@mirrors(_SOURCE, f"{_RUNS} The values have first derivatives, and the vectors have none.")
def eigs(*args: Any, **kwargs: Any) -> Any:
    return _eigenpairs("eigs", args, kwargs)
