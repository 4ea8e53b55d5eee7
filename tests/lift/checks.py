"""Comparing a lifted function with the function itself, on dense values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from tests.helpers import assert_same, dense, holey

N = 5
X = jnp.linspace(0.5, 2.0, N, dtype="float32")


def matrix(seed=0, shape=(N, N), dtype="float32"):
    return np.sparse.asarray(holey(numpy.random.default_rng(seed), shape, 0.45, dtype))


def factored():
    """A type that is not linear in its leaves, and that takes no batch axes."""

    @extend.container(materialize=lambda m: jnp.outer(m.left, m.right))
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, eq=False)
    class Outer(extend.Operators):
        left: jax.Array
        right: jax.Array

    extend.rule(Outer, np.negative)(lambda call: Outer(-call.args[0].left, call.args[0].right))
    return Outer(X - 1.1, X[::-1])


def of_kind(kind):
    A = matrix()
    return {
        "sparse": lambda: A,
        "dynamic": lambda: np.sparse.DynamicArray(A),
        "view": lambda: np.ArrayView(np.to_dense(A).T).T,
        "windows": lambda: np.lib.stride_tricks.sliding_window_view(jnp.append(X, -X[1:]), N),
        "lazy": lambda: 1.5 * np.lazy.tri(N, dtype="float32"),
        "blocks": lambda: np.BlockMatrix([[A[:3, :3], np.to_dense(A[:3, 3:])], [None, A[3:, 3:]]]),
        "bcoo": A.to_bcoo,
        "factored": factored,
    }[kind]()


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def check_lifted(f, *args, kind=None, eagerly=True):
    expected = jax.jit(f)(*dense(args))
    for run in [np.lift(f)] * eagerly + [jax.jit(np.lift(f))]:
        result = run(*args)
        assert_same(result, expected, 1e-4)
        if kind is not None:
            assert all(isinstance(x, kind) for x in jax.tree.leaves(result, extend.is_container))
    return result


def check_gradient(f, *args, orders=("jit of grad",)):
    """In every floating-point leaf, against the same through ``np.to_dense``."""
    leaves, structure = jax.tree.flatten(args)
    floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)}

    def loss(f):
        def total(floats):
            result = dense(f(*structure.unflatten(floats.get(i, x) for i, x in enumerate(leaves))))
            return sum(jnp.sum(jnp.sin(x + 0.3)) for x in jax.tree.leaves(result))

        return total

    expected = jax.jit(jax.grad(loss(lambda *args: f(*dense(args)))))(floats)
    for order in orders:
        found = {
            "grad": lambda: jax.grad(loss(np.lift(f))),
            "jit of grad": lambda: jax.jit(jax.grad(loss(np.lift(f)))),
            "grad of jit": lambda: jax.grad(jax.jit(loss(np.lift(f)))),
            "forward": lambda: jax.jit(jax.jacfwd(loss(np.lift(f)))),
        }[order]()(floats)
        assert_same(found, expected, 2e-4)
