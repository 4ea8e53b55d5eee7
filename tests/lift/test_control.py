"""Nested programs, custom derivatives and effects."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jnpdispatch as np
from tests.helpers import assert_same, temporaries
from tests.lift.checks import N, X, check_gradient, check_lifted, matrix, of_kind, slow

ORDERS = "grad", "jit of grad", "grad of jit"


def until_large(A):
    return lax.while_loop(lambda x: x @ x < A.sum() ** 2 + 50, lambda x: A @ x / 9 + 2 * x, X)


KEEP = {
    "jit": lambda A: jax.jit(lambda B: jax.jit(jnp.tanh)(B) * 2)(A),
    "fixed in a scan": lambda A: lax.scan(
        lambda x, s: (s * A @ x / 5, x.sum()), X, X, reverse=True
    ),
    "carried": lambda A: lax.fori_loop(0, 3, lambda i, B: jnp.sin(B) * i + B, A),
    "stacked": lambda A: lax.map(lambda s: s * A, X).sum((0, 2)),
    "rows": lambda A: lax.map(lambda row: row @ X, A),
    "cond": lambda A: lax.cond(A.sum() > 0, lambda B: 2 * B, lambda B: B.T + B, A),
    "cond with zeros": lambda A: lax.cond(A.sum() < 0, jnp.zeros_like, jnp.negative, A),
    "switch": lambda A: lax.switch(jnp.argmax(A @ X), [jnp.sin, jnp.zeros_like, jnp.tril], A) @ X,
    "checkpoint": lambda A: jax.checkpoint(lambda B, x: (jnp.tanh(B), B @ x))(A, X),
    "platform": lambda A: lax.platform_dependent(A, tpu=jnp.sin, default=jnp.negative),
}
GROW = {
    "from zeros": lambda A: lax.scan(lambda B, s: (B.T + s * A, None), jnp.zeros_like(A), X)[0],
    "once": lambda A: lax.fori_loop(0, 2, lambda _, B: B + A.T, A),
}
FILL = {
    "powers": lambda A: lax.fori_loop(0, 3, lambda _, B: jnp.roll(B, 1, 0) + A, jnp.tril(A, -3)),
    "a dense branch": lambda A: lax.cond(A.sum() > 0, jnp.cos, jnp.sin, A),
    "a dense start": lambda A: lax.fori_loop(0, 2, lambda i, B: i * A, jnp.ones_like(A)),
    "swapped": lambda A: lax.fori_loop(0, 3, lambda _, c: (c[1], c[0] + 1), (A, A)),
}


@pytest.mark.parametrize("kind", ["sparse", "dynamic"])
@pytest.mark.parametrize("name", KEEP)
def test_structure_is_kept(name, kind, never_densify):
    check_lifted(KEEP[name], of_kind(kind), eagerly=kind == "sparse")
    check_gradient(KEEP[name], of_kind(kind))


@pytest.mark.parametrize("name", GROW)
def test_a_pattern_may_grow(name, never_densify):
    check_lifted(GROW[name], matrix(), kind=np.SparseArray)


def test_while(never_densify):
    check_lifted(until_large, matrix())
    halve = functools.partial(lax.while_loop, lambda B: abs(B).max() > 1, lambda B: B / 2)
    check_lifted(halve, matrix(), kind=np.SparseArray)


@pytest.mark.parametrize("name", FILL)
def test_what_has_no_one_structure_densifies(name):
    with pytest.warns(np.DensifyWarning, match="test_control.py"):
        check_lifted(FILL[name], matrix())


@pytest.mark.parametrize(
    "kind", ["dynamic", "factored", *slow("windows", "lazy", "blocks", "bcoo")]
)
def test_other_types(kind, scope):
    def f(A):
        negated = lax.map(lambda _: -A, X)
        return negated, until_large(A), [g(A) for g in (KEEP | GROW | FILL).values()]

    with np.options(densify="allow"):
        check_lifted(f, of_kind(kind), eagerly=False)


def test_keys_cross_loops_and_custom_derivatives(never_densify):
    @jax.custom_jvp
    def noisy(A, key):
        return A * jax.random.normal(key, (N,), A.dtype)

    noisy.defjvp(lambda primals, tangents: (noisy(*primals), 2 * tangents[0]))

    def step(carry, _):
        key, used = jax.random.split(carry[0])
        return (key, noisy(carry[1], used)), None

    check_gradient(lambda A: lax.scan(step, (jax.random.key(0), A), None, 2)[0][1], matrix())


def test_batches(never_densify):
    for A in matrix(), of_kind("dynamic"):
        batch = np.sparse.batch([A, -A])
        check_lifted(lambda As: lax.scan(lambda x, B: (B @ x, jax.nn.relu(B)), X, As), batch)
        check_lifted(lambda As: jnp.tril(As) * jnp.exp(As), batch, kind=type(A))
        found = jax.vmap(np.lift(lambda B: jax.nn.relu(B) @ X))(batch)
        assert_same(found, jax.nn.relu(np.to_dense(batch)) @ X)


def test_checkpoint_still_saves_memory():
    def chain(A, x):
        return functools.reduce(lambda x, _: jnp.sin(A @ x), range(3), x)

    program = jax.make_jaxpr(np.lift(jax.checkpoint(chain)))(matrix(), X)
    assert [x.primitive.name for x in program.eqns] in (["checkpoint"], ["remat2"])


@jax.custom_jvp
def rounded(A):
    return jnp.round(A)


rounded.defjvps(lambda tangent, _, A: 3 * tangent)


@jax.custom_jvp
def spilling(A, x):
    return A * x


spilling.defjvp(lambda primals, tangents: (spilling(*primals), tangents[0].T + tangents[1]))


@jax.custom_vjp
def product(A, x):
    return A @ x


product.defvjp(lambda A, x: (A @ x, (A, x)), lambda r, g: (3 * jnp.outer(g, r[1]), 2 * g @ r[0]))


@jax.custom_vjp
def clipped(A):
    return -A


clipped.defvjp(lambda A: (-A, A), lambda A, g: (jnp.clip(g, -0.2, 0.2) * (A > 0),))


@jax.custom_vjp
def normalised(A):
    return -A


normalised.defvjp(lambda A: (-A, None), lambda _, g: (g / jnp.linalg.norm(g),))

LOCAL = {
    "relu": lambda A, x: jax.nn.relu(A * x) @ x,
    "jvp": lambda A, x: rounded(A) @ x,
    "vjp": lambda A, x: product(A, jnp.sin(x)),
    "vjp in one operand": lambda A, x: product(lax.stop_gradient(A), x),
    "elementwise vjp": lambda A, x: clipped(A) @ x,
    "in a scan": lambda A, x: lax.scan(lambda x, s: (product(rounded(A * s), x) / 9, None), x, x),
}
SPILLING = {"jvp": spilling, "vjp": lambda A, x: normalised(A) @ x}


@pytest.mark.parametrize("kind", ["sparse", "dynamic"])
@pytest.mark.parametrize("name", LOCAL)
def test_custom_derivatives_are_kept(name, kind, never_densify):
    orders = ORDERS if kind == "sparse" else ORDERS[1:]
    check_gradient(LOCAL[name], of_kind(kind), X, orders=orders + ("forward",) * (name == "jvp"))


@pytest.mark.parametrize("kind", ["windows", "factored", *slow("view", "lazy", "blocks", "bcoo")])
def test_custom_derivatives_of_other_types(kind, scope):
    def f(A, x):
        return [g(A, x) for g in (*list(LOCAL.values())[:-1], *SPILLING.values())]

    with np.options(densify="allow"):
        check_gradient(f, of_kind(kind), X)


@pytest.mark.parametrize("kind", ["sparse", "dynamic"])
@pytest.mark.parametrize("name", SPILLING)
def test_a_derivative_that_leaves_the_pattern(name, kind):
    with pytest.warns(np.DensifyWarning, match="tests.lift"):
        check_gradient(SPILLING[name], of_kind(kind), X)
    with pytest.raises(np.DispatchError, match=r"custom derivative.*np\.to_dense"):
        check_gradient(SPILLING[name], of_kind(kind), X, orders=["grad of jit"])


def test_a_type_that_is_no_pytree_keeps_custom_derivatives(scope):
    @np.extend.container(layer="lazy", materialize=lambda box: box.values)
    class Box(np.extend.Operators):
        def __init__(self, values):
            self.values = values

    assert_same(jax.grad(lambda x: np.lift(rounded)(Box(x)).sum())(X), jnp.full_like(X, 3))


def test_a_block_of_integers_has_no_tangent():
    M = np.BlockMatrix([[matrix(), jnp.ones((N, 1), "int16")]])
    check_gradient(lambda M: rounded(M).sum(1), M, orders=["forward"])


def test_higher_derivatives(never_densify):
    def f(A, x):
        return jnp.sum(jnp.sin(jax.nn.relu(A * x) @ x))

    A = matrix()
    assert_same(jax.jit(jax.hessian(np.lift(f), 1))(A, X), jax.hessian(f, 1)(np.to_dense(A), X))
    check_lifted(jax.grad(f, 1), A, X)


def test_a_custom_gradient_is_found_only_at_the_entries():
    n = 10**4
    gradient = jax.grad(lambda A, x: np.lift(product)(A, x).sum())
    assert temporaries(gradient, np.sparse.eye(n), jnp.ones(n)) < 100 * n


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad])
def test_effects_happen_once(transform, capsys):
    @jax.custom_vjp
    def loud(A):
        jax.debug.print("custom")
        return A.sum()

    loud.defvjp(lambda A: (loud(A), A), lambda A, g: (g * A,))

    def f(A):
        jax.debug.print("sum {}", A.sum())
        B = lax.fori_loop(0, 1, lambda _, B: (jax.debug.print("loop"), B + A.T)[1], A)
        B = lax.cond(B.sum() > 0, *[lambda: (jax.debug.print("branch"), B)[1]] * 2)
        return loud(B)

    transform(np.lift(f))(np.sparse.eye(N))
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["branch", "custom", "loop", "sum 5.0"]
