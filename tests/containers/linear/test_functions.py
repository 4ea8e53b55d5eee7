"""What a map checks of its function, and when two maps share a program."""

import functools

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse.linalg
from jax import lax

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_same, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S, aslinear = np.sparse.asarray, np.lazy.aslinear
B = holey(numpy.random.default_rng(0), (6, 6)) + 9 * numpy.eye(6, dtype="float32")
X = jnp.linspace(1, 2, 6, dtype="float32")


@pytest.mark.parametrize(
    "f",
    [jnp.square, jnp.tanh, jax.nn.relu, jnp.sort, lambda x: x + 1e-6, lambda x: x - jnp.median(x)],
)
def test_a_function_that_is_not_linear(f):
    with pytest.raises(ValueError, match="LinearMap: the function is not linear"):
        np.LinearMap(lambda x: X * f(x), X)
    if f(0 * X).any():  # then only the values can tell, and they are traced
        assert jnp.isnan(jax.jit(lambda w: np.LinearMap(lambda x: w * f(x), X) @ X)(X)).all()
    else:
        with pytest.raises(ValueError, match="not linear"):
            jax.jit(lambda w: np.LinearMap(lambda x: w * f(x), X) @ X)(X)


def squared_in_a_loop(w, x):
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, w * s[1] ** 2), (0, x))[1]


@pytest.mark.parametrize(
    ("f", "nonlinear", "linear"),
    [
        (lambda mask, x: jnp.where(mask, 1.0, 2 * x), X > 1.5, X > 9),
        (lambda w, x: x + w, jnp.arange(6), jnp.zeros(6, int)),
        (lambda w, x: jnp.where(w > 0, 2 * x, 1.0), X - 1.5, X),
        (lambda i, x: x.at[i].get(mode="fill", fill_value=1), jnp.arange(1, 7), jnp.arange(6)),
        (lambda n, x: lax.fori_loop(0, n, lambda _, y: y + 1, x), jnp.int32(2), jnp.int32(0)),
        (squared_in_a_loop, X, 0 * X),
    ],
)
def test_what_only_traced_values_can_tell(f, nonlinear, linear):
    apply = jax.jit(lambda w: np.LinearMap(functools.partial(f, w), X) @ X)
    assert jnp.isnan(apply(nonlinear)).all()
    assert_same(apply(linear), f(linear, X))


def test_a_function_that_is_seen_to_be_linear_is_not_tried_in_the_program():
    def apply(w, indices, matrix):
        def f(x):
            x = jnp.where(indices > 2, w * x[indices], 0).at[indices].add(jnp.cumsum(x) / w)
            x = lax.fori_loop(0, indices[2], lambda _, y: matrix @ jnp.roll(y, 1), x)
            return np.linalg.solve(matrix, jnp.pad(jnp.diff(x), (1, 0)))

        return jax.tree.leaves(np.LinearMap(f, X))

    assert not jax.make_jaxpr(apply)(X, jnp.arange(6), S(B)).eqns[3:]


@pytest.mark.parametrize(
    "slip", [lambda y: -y, lambda y: 0 * y, lambda y: y[::-1], lambda y: y.at[0].set(0), jnp.conj]
)
def test_a_wrong_adjoint(slip):
    def wide(w):
        def adjoint(y):
            return slip(jnp.repeat(w.conj() * y, 2))

        return np.LinearMap(lambda x: w * (x[::2] + x[1::2]), jnp.zeros(600, w.dtype), adjoint)

    w = jnp.linspace(1, 2, 300, dtype="float32") * (1 + 1j)
    with pytest.raises(ValueError, match="LinearMap: adjoint is not the function's adjoint"):
        wide(w)
    assert jnp.isnan(jax.jit(lambda w: np.to_dense(wide(w)))(w)).all()


def test_an_adjoint_with_traced_indices_of_its_own():
    @jax.jit
    def shuffled(order, back):
        return np.LinearMap(lambda x: x[order], X, lambda y: y[back]).T @ X

    order = jnp.array([1, 2, 3, 4, 5, 0])
    assert_same(shuffled(order, jnp.argsort(order)), jnp.roll(X, 1))
    assert jnp.isnan(shuffled(order, order)).all()


def with_rule(slope, is_reverse=False):
    f = (jax.custom_vjp if is_reverse else jax.custom_jvp)(lambda x: 2 * x)
    if is_reverse:
        f.defvjp(lambda x: (2 * x, None), lambda _, y: (slope * y,))
    else:
        f.defjvp(lambda x, change: (f(*x), slope * change[0]))
    return f


def test_maps_that_are_made_anew_share_a_program(compiles):
    solver, dynamic = (np.sparse.factorize(kind(B)) for kind in (S, np.sparse.DynamicArray))
    foreign = scipy.sparse.linalg.aslinearoperator(B)
    in_numpy = linalg.LinearOperator((6, 6), lambda x: B @ numpy.asarray(x), dtype="float32")
    makers = [
        *(lambda _, f=f: f for f in (solver, dynamic, in_numpy.matvec)),
        lambda step: np.sparse.factorize(S(B * step)),
        lambda _: aslinear(foreign),
        lambda _: with_rule(2.0),
        lambda _: with_rule(2.0, is_reverse=True),
    ]
    apply = jax.jit(lambda a: a @ X)
    for make in makers:
        for step in 1, 2, 3:
            f = make(step)
            wanted = f(X)
            compiles.clear()
            assert_same(apply(np.LinearMap(lambda x, f=f: f(x), X)), wanted)
        assert not compiles


@pytest.mark.parametrize("is_reverse", [False, True])
def test_another_rule_is_another_program(is_reverse):
    transposed = jax.jit(lambda a: a.T @ X)
    for slope in 2.0, 2.125:  # too near for the check of the derivative
        assert_same(transposed(np.LinearMap(with_rule(slope, is_reverse), X)), slope * X)


def test_traced_zeros_are_no_offset():
    found = jax.jit(lambda z: np.LinearMap(lambda x: z.at[:3].set(x), X[:3]) @ X[:3])(0 * X)
    assert_same(found, X.at[3:].set(0))
