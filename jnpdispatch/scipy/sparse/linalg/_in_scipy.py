"""Handing a call to SciPy's own routine, with its arguments as they were given."""

from typing import Any, TypeAlias

import numpy
import scipy.sparse.linalg
from numpy.typing import NDArray

from jnpdispatch._solvers.iterative import host

from .._base import from_scipy, to_scipy

Arguments: TypeAlias = dict[str, Any]  # by SciPy's names, without those that are None

_HAS_COMPLEX_MINRES = numpy.lib.NumpyVersion(scipy.__version__) >= "1.18.0"


def _unwrapped(given: Arguments) -> Arguments:
    """With SciPy's own classes in place of ours. No value is copied."""
    return {key: to_scipy(x, "sparse.linalg") for key, x in given.items()}


def call(name: str, given: Arguments) -> Any:
    return from_scipy(getattr(scipy.sparse.linalg, name)(**_unwrapped(given)))


def solve(name: str, given: Arguments) -> tuple[NDArray, int]:
    given = _unwrapped(given)
    is_complex = numpy.iscomplexobj(given["b"]) or (
        hasattr(given["A"], "dtype") and numpy.dtype(given["A"].dtype).kind == "c"
    )
    if name == "minres" and is_complex and not _HAS_COMPLEX_MINRES:
        return host.complex_minres(given)
    return host.solve(name, given)


def least_squares(name: str, given: Arguments) -> tuple[object, ...]:
    return host.least_squares(name, _unwrapped(given))


def exponential(a: Any, b: object, interval: Arguments, trace: complex | None) -> NDArray:
    """``expm_multiply``, which in SciPy is right only for an interval that goes forward from 0."""

    def run(time: float, b: object, steps: Arguments) -> NDArray:
        scaled = {"A": a if time == 1 else time * a, "traceA": trace and time * trace}
        return call("expm_multiply", scaled | {"B": b} | steps)

    if not interval or (interval["start"] == 0 and interval["stop"] >= 0):
        return run(1, b, interval)
    start, span = interval["start"], interval["stop"] - interval["start"]
    b = run(start, b, {}) if start else b
    return run(-1 if span < 0 else 1, b, interval | {"start": 0, "stop": abs(span)})
