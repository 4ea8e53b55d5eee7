"""Evaluating expressions with SciPy and with us, and comparing what a user can see of them."""

import contextlib
import warnings

import jax
import numpy
import scipy.sparse

from jnpdispatch.scipy import sparse
from tests.left_out import assert_left_out


def lines(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def assert_agrees(ours, theirs, is_traced=False, any_format=False):
    """Of traced values, more may be stored."""
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_agrees(*pair, is_traced, any_format)
    elif scipy.sparse.issparse(theirs):
        assert type(ours).__name__[3:] == type(theirs).__name__[3:]
        assert any_format or ours.format == theirs.format
        assert_agrees(ours.toarray(), theirs.toarray())
        assert is_traced or {ours.format, theirs.format} & {"dia", "bsr"} or ours.nnz == theirs.nnz
    elif isinstance(theirs, str | numpy.dtype | None):
        assert ours == theirs
    else:
        assert not sparse.issparse(ours)
        assert hasattr(ours, "A1") == isinstance(theirs, numpy.matrix)
        ours, theirs = numpy.asarray(ours), numpy.asarray(theirs)
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        numpy.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12)


def assert_identical(ours, theirs):
    """To the last bit, with the same arrays in the same order."""
    assert type(ours).__name__ == type(theirs).__name__
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif scipy.sparse.issparse(theirs):
        assert type(ours) is getattr(sparse, type(theirs).__name__)
        for name in vars(theirs).keys() & {
            "_shape",
            "data",
            "indices",
            "indptr",
            "coords",
            "offsets",
        }:
            assert_identical(getattr(ours, name), getattr(theirs, name))
        assert_identical(ours.toarray(), theirs.toarray())
    else:
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        numpy.testing.assert_equal(ours, theirs)


def _offered(spellings, names, variant):
    """The results of those that this SciPy has for these operands."""
    results = {}
    for spelling in spellings:
        errors = AttributeError, TypeError, ValueError, NotImplementedError
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            results[spelling] = eval(spelling, names)
    assert_left_out("scipy_spellings", set(spellings) - results.keys(), spellings, variant)
    return results


def check_spellings(names, traceable, concrete=(), is_traced=True, any_format=False, variant=None):
    """``names(module, t)`` gives the operands, whose values are proportional to ``t``."""
    wanted = _offered([*traceable, *concrete], names(scipy.sparse, 1.0), variant)
    faults, static = {}, {}

    @contextlib.contextmanager
    def noting(spelling):
        try:
            yield
        except Exception as error:  # so that one run shows them all
            faults[spelling] = repr(error)[:400]

    def traced(t):
        given, results = names(sparse, t), {}
        for spelling in wanted.keys() & set(traceable):
            with noting(f"{spelling} in jit"):
                result = eval(spelling, given)
                (static if isinstance(result, str | numpy.dtype) else results)[spelling] = result
        return results

    for t in 1.0, jax.numpy.array(1.0):
        given = names(sparse, t)
        for spelling, theirs in wanted.items():
            with (
                noting(f"{spelling} on {type(t).__name__}"),
                warnings.catch_warnings(action="ignore"),
            ):
                if type(t) is float:
                    assert_identical(eval(spelling, given), theirs)
                else:
                    assert_agrees(eval(spelling, given), theirs, False, any_format)
    for spelling, ours in (jax.jit(traced)(1.0) | static if is_traced else {}).items():
        with noting(f"{spelling} in jit"):
            assert_agrees(ours, wanted[spelling], True, any_format)
    assert not faults, "\n".join(f"{spelling}: {error}" for spelling, error in faults.items())
