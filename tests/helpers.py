"""Comparing with an oracle, eagerly and under jit."""

import contextlib
import doctest
import functools
import os
import runpy
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.containers.sparse.kernels import library

_IS_BUILT = os.environ.get("JNPDISPATCH_EXPECT_NATIVE", str(int(bool(library.library())))) == "1"
HAS_NATIVE = _IS_BUILT and jax.default_backend() == "cpu"
# The options that choose each family of kernels.
KERNELS = {"native": {}, "xla": {"native": False, "kernels": "cpu"}, "xla_gpu": {"kernels": "gpu"}}


def slow(*values):
    """A case that only ``-m exhaustive`` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def dense(tree):
    return jax.tree.map(np.to_dense, tree, is_leaf=extend.is_container)


def assert_same(actual, expected, tolerance=1e-5):
    """The same structure, shapes, dtypes and values."""
    found, wanted = jax.tree.leaves(dense(actual)), jax.tree.leaves(dense(expected))
    assert len(found) == len(wanted) > 0
    for a, b in zip(found, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if numpy.array_equal(a, b):  # the usual case, which needs no wider copies
            continue
        if jnp.issubdtype(a.dtype, jnp.inexact):
            a, b = (numpy.asarray(x).astype(complex) for x in (a, b))
            numpy.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            numpy.testing.assert_array_equal(a, b)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same(jax.tree.leaves(actual), jax.tree.leaves(expected), 0)


def check(f, *args, kind=None, tolerance=1e-5):
    """Check that ``f`` on containers is ``f`` on their dense forms, where ``np`` is ``jnp``."""
    given = dense(args)
    if jax.default_backend() != "cpu":  # on a GPU, JAX has got a product of int8 wrong
        given = jax.device_put(given, jax.devices("cpu")[0])
    expected = jax.jit(f)(*given)
    for run in f, jax.jit(f):
        result = run(*args)
        assert_same(result, expected, tolerance)
        if kind is not None:
            leaves = jax.tree.leaves(result, is_leaf=extend.is_container)
            assert all(isinstance(leaf, kind) for leaf in leaves)
    return result


def find(module, name):
    """A function by its dotted name, or None if this version of JAX lacks it."""
    return functools.reduce(lambda found, part: getattr(found, part, None), name.split("."), module)


def holey(rng, shape, density=0.4, dtype="float32"):
    values = rng.integers(1, 9, shape) * rng.choice([-0.5, 0.5], shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.integers(-2, 3, shape)
    return numpy.asarray(values * (rng.random(shape) < density)).astype(dtype)


@contextlib.contextmanager
def compilations():
    """A list that gains an item for each program that is compiled."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 1)()
    assert seen.pop(), "JAX has renamed its event"
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def temporaries(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def primitives(f, *args):
    return str(jax.make_jaxpr(f)(*args))


def run_doctest(text, name, **names):
    test = doctest.DocTestParser().get_doctest(
        text, {"__name__": "__main__", **names}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    ).run(test)
    assert attempted and not failed


def worked_example(name):
    """One of the manual's worked types, as a module. Running it registers the type anew."""
    path = Path(__file__).parent.parent / "docs" / "examples" / f"{name}.py"
    return types.SimpleNamespace(**runpy.run_path(str(path)))
