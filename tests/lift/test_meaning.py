"""Lifted code gives what it would give on dense arrays, also where those have more to them."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax import lax

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._lift import wrappers
from tests.helpers import assert_same, find, worked_example
from tests.lift.checks import N, X, check_gradient, check_lifted, matrix, of_kind

W = numpy.float32([[0, 1, 1], [0, 0, 0], [1, 0, 0]])
TYPES = [np.sparse.asarray, np.sparse.DynamicArray]


def normalised(A):
    return A / A.sum(1, keepdims=True)


def mended(Q):
    return jnp.where(jnp.isnan(Q), 1 / 3, Q)


LOOKS_FOR_NAN = {
    "where": lambda A: mended(normalised(A)).sum(1),
    "nan_to_num": lambda A: jnp.nan_to_num(normalised(A), nan=2.0),
    "nanmean": lambda A: jnp.nanmean(normalised(A) ** 2),
    "isfinite": lambda A: jnp.isfinite(normalised(A).T).all(0),
    "after a sum": lambda A: mended(normalised(A).sum(1)),
    "after a product": lambda A: jnp.nan_to_num(normalised(A).T @ X[:3]),
    "times inf": lambda A: mended(A * (1 / A.sum(1, keepdims=True))),
    "in other calls": lambda A: jax.jit(mended)(jax.checkpoint(normalised)(A)),
    "in a loop": lambda A: lax.scan(lambda Q, _: (normalised(A), mended(Q)), A, length=2)[1],
    "in a branch": lambda A: mended(lax.cond(A.sum() > 0, normalised, jnp.abs, A)),
    "to choose a branch": lambda A: lax.cond(jnp.isnan(normalised(A)).any(), jnp.sum, jnp.max, A),
}
IS_NOT_CHANGED_BY_NAN = {
    "nan_to_num": lambda A: jnp.nan_to_num(2 * normalised(A)),
    "nansum": lambda A: jnp.nansum(normalised(A), 0),
    "two tests": lambda A: jnp.where(jnp.isnan(Q := normalised(A)) | jnp.isinf(Q), 0, Q),
    "no zero divisor": lambda A: mended(A / 2),
    "a test of another array": lambda A: (mended(X), jnp.where(A != 0, normalised(A), 0)),
}


@pytest.mark.parametrize("make", TYPES)
@pytest.mark.parametrize("name", LOOKS_FOR_NAN)
def test_code_finds_the_nan_that_it_looks_for(name, make):
    with np.options(densify="allow"):
        check_lifted(LOOKS_FOR_NAN[name], make(W))


def test_that_nan_follows_the_policy_and_survives_a_derivative(never_densify):
    A = np.sparse.asarray(W)
    with pytest.raises(np.DensifyError, match="primitive div"):
        np.lift(LOOKS_FOR_NAN["where"])(A)
    divide = jax.custom_jvp(normalised)
    divide.defjvp(lambda primals, tangents: (normalised(*primals), tangents[0]))
    with np.options(densify="allow"):
        found, _ = jax.jvp(np.lift(lambda A: mended(divide(A))), (A,), (A,))
    assert_same(found, mended(normalised(jnp.asarray(W))))


@pytest.mark.parametrize("name", IS_NOT_CHANGED_BY_NAN)
def test_a_test_that_changes_nothing_keeps_the_structure(name, never_densify):
    check_lifted(IS_NOT_CHANGED_BY_NAN[name], np.sparse.asarray(W))


def test_a_softmax_does_not_count_as_looking(never_densify):
    def f(A):
        return jax.nn.log_softmax(jax.nn.softplus(normalised(A) @ jnp.outer(X, X)))

    check_lifted(f, abs(matrix()) + np.sparse.eye(N, dtype="float32"))


def masked_type():
    @extend.container(layer="wrapper", materialize=lambda m: jnp.where(m.keep, m.data, 0))
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, eq=False)
    class Masked(extend.Operators):
        data: jax.Array
        keep: jax.Array

    return Masked


@pytest.mark.parametrize("target", [np.mean, extend.REDUCTION, extend.ANY, "signature"])
def test_a_wrapper_never_gets_another_mean(target, scope):
    def mean(x, **_):
        return jnp.mean(x.data, where=x.keep)

    Masked = masked_type()
    if target == "signature":
        np.mean.register(Masked)(mean)
    else:
        extend.rule(Masked, target)(lambda c: mean(*c.args) if c.name == "mean" else NotImplemented)
    x = Masked(jnp.arange(1.0, 5), jnp.arange(4) < 3)
    assert np.mean(x) == 2
    with np.options(densify="allow"):
        assert np.lift(jnp.sum)(x) == 6
        for run in np.lift(jnp.mean), jax.jit(np.lift(jnp.mean)):
            with pytest.raises(np.DispatchError, match=r"lift\(Masked\).*Call np\.mean outside"):
                run(x)


def test_a_wrapper_with_rules_for_traits_keeps_its_mean(Quantity):
    found = jax.jit(np.lift(jnp.mean))(Quantity(X, (1, 0, 0)))
    assert found.unit == (1, 0, 0)
    assert_same(found.value, X.mean())


@pytest.mark.parametrize("name", wrappers.RECOGNISED)
def test_functions_have_the_steps_that_give_them_away(name):
    f = find(jax if name.startswith("nn.") else jnp, name)
    rest = [0.5] * name.endswith(("quantile", "percentile"))
    assert extend.info(find(np, name)).name == name
    keywords = {"axis": 0, "keepdims": True, "where": W > 0, "ddof": 1, "weights": W + 1}
    taken = inspect.signature(f).parameters.keys() - ({"weights"} if rest else set())
    taken -= {"where"} if name in ("nanmax", "nanmin") else set()  # it needs initial= too
    choices = [{}, *({key: x} for key, x in keywords.items() if key in taken)]
    many = numpy.ones((3, 1001), "bfloat16")  # their count is rounded
    trials = [*((W, x) for x in choices), (W + 1j, {}), (many, {})]
    is_real_only = bool(rest) or name.startswith(("nn.", "ptp")) or name.endswith("median")
    for x, options in trials:
        if not (is_real_only and x.dtype.kind == "c"):
            program = jax.make_jaxpr(lambda x, options=options: f(x, *rest, **options))(x)
            assert name in wrappers.functions_reached(program, [True]), (x.dtype, options)


def in_a_loop(f):
    def run(m, x):
        return lax.scan(lambda total, _: (total, f(m, x)), 0.0, length=2)[1][0]

    return run


KEEP_A_MASK = {
    "a sum of halves": (lambda m, x: jnp.sum(m / 2), lambda m, x: (m / 2).sum()),
    "half a sum": (lambda m, x: jnp.sum(m) / 2, lambda m, x: m.sum() / 2),
    "a sum over an element": (lambda m, x: jnp.sum(m) / x[1], lambda m, x: m.sum() / x[1]),
    "softmax": (lambda m, x: jax.nn.softmax(m), lambda m, x: numpy.exp(m) / numpy.exp(m).sum()),
    "another's mean": (lambda m, x: m - jnp.mean(x), lambda m, x: m - x.mean()),
    "that in a call": (jax.jit(lambda m, x: m * jnp.var(x)), lambda m, x: m * x.var()),
}
LOSE_A_MASK = {
    "mean": lambda m, x: jnp.mean(m),
    "of other data": lambda m, x: jnp.mean(jnp.exp(m.reshape(2, 3) + x[:3]), axis=1),
    "over a mask": lambda m, x: jnp.mean(m, where=x > 1),
    "std": lambda m, x: jnp.std(m),
    "in a call": jax.checkpoint(jax.jit(lambda m, x: jnp.mean(m))),
    "in a branch": lambda m, x: lax.cond(x[0] > 0, jnp.mean, jnp.sum, m),
    "in a loop": in_a_loop(lambda m, x: jnp.mean(m)),
    "a step later": lambda m, x: lax.scan(lambda c, _: (c + m, jnp.mean(c)), x, length=2)[1],
}


@pytest.mark.parametrize("name", KEEP_A_MASK)
def test_a_wrapper_is_lifted_where_its_data_meets_no_such_function(name, scope):
    masked, (f, reference) = worked_example("masked"), KEEP_A_MASK[name]
    x = numpy.arange(1, 7, dtype="float32")
    m = masked.make(x[::-1])
    wanted = numpy.ma.asarray(reference(masked.to_numpy(m), x))
    for run in np.lift(f), jax.jit(np.lift(f)):
        found = masked.to_numpy(run(m, x))
        assert found.mask.tolist() == numpy.ma.getmaskarray(wanted).tolist()
        numpy.testing.assert_allclose(found.compressed(), wanted.compressed(), rtol=1e-5)


@pytest.mark.parametrize("name", LOSE_A_MASK)
def test_a_wrapper_is_refused_where_its_data_meets_one(name, scope):
    x = jnp.arange(1.0, 7)
    with pytest.raises(np.DispatchError, match=r"Masked has its own rule for np\.mean"):
        np.lift(LOSE_A_MASK[name])(worked_example("masked").make(x), x)


def test_a_loop_keeps_a_wrapper_apart_from_other_data():
    program = jax.make_jaxpr(in_a_loop(lambda m, x: jnp.sum(m) + jnp.mean(x)))(X, X)
    assert wrappers.functions_reached(program, [True, False]) == []
    assert "mean" in wrappers.functions_reached(program, [False, True])


def test_changes_to_arguments_are_passed_back():
    def step(state):
        state["total"] = state["total"] + state["A"].sum()
        state["log"].append(state["A"].max())
        del state["spare"]

    A, log = np.sparse.asarray(W), []
    state = {"A": A, "total": 1.0, "log": log, "spare": 0}
    np.lift(step)(state)
    assert state == {"A": A, "total": 4, "log": [1]} and state["log"] is log


def test_a_change_that_cannot_be_passed_back_is_an_error():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Counter:
        A: object
        count: int

    with pytest.raises(np.DispatchError, match=r"changes a Counter.*Return the new state"):
        np.lift(lambda c: setattr(c, "count", c.A.sum()))(Counter(matrix(), 0))


@pytest.mark.parametrize(
    "f",
    [
        lambda A, x: jnp.where(A != 0, (x[:, None] - x) ** -2, 0),
        lambda A, x: A * jnp.log(abs(x[:, None] - x) * x[1]),
        lambda A, x: A * (x[1] / (jnp.arange(3)[:, None] - jnp.arange(3))),
    ],
)
def test_unused_slots_stay_out_of_a_gradient(f, never_densify):
    entries, x = numpy.eye(3, k=1, dtype="float32"), jnp.arange(3.0, dtype="float32")
    found, wanted = (
        jax.grad(lambda x, A=A: np.lift(f)(A, x).sum())(x)
        for A in (np.sparse.DynamicArray(entries, 4), np.sparse.asarray(entries))
    )
    assert numpy.isfinite(wanted).all()
    assert_same(found, wanted)


@pytest.mark.parametrize("kind", ["sparse", "dynamic", "view", "lazy"])
def test_an_unsigned_start(kind):
    def f(A, start):
        rows = jnp.take(A, start[None], 0, mode="clip")
        return lax.dynamic_slice(A, (start, start * 0), (1, N)), rows

    with np.options(densify="allow"):
        check_lifted(f, of_kind(kind), jnp.uint32(2**32 - 1))


def test_a_batched_while_loop(never_densify):
    def solve(A, B):
        return jax.vmap(lambda b: jax.scipy.sparse.linalg.cg(A, b, tol=1e-6)[0])(B)

    A = matrix() @ matrix().T + 9 * np.sparse.eye(N, dtype="float32")
    B = jnp.stack([X, 0 * X, X[::-1]])
    check_lifted(solve, A, B)
    check_gradient(solve, A, B)


def test_a_batched_while_loop_that_carries_a_matrix():
    def halve(A, limit):
        return lax.while_loop(lambda A: abs(A).max() > limit, lambda A: A / 2, A)

    check_lifted(lambda A: jax.vmap(halve, (None, 0))(A, X), matrix())


@pytest.mark.parametrize(
    "f", [jnp.matmul, lambda A, B: A + B.T, lambda A, B: jnp.concatenate([A, B.T])]
)
def test_partitions_that_differ(f):
    M = np.BlockMatrix.partition(matrix(shape=(4, 4)), ([1, 3], [2, 2]))
    with np.options(densify="raise"):
        check_lifted(f, M, M)
    M = np.BlockMatrix.partition(np.eye(4), ([1, 3], [2, 2]))
    check_lifted(f, M, M)


@pytest.mark.parametrize("kind", ["sparse", "dynamic"])
def test_a_divisor_that_is_read_only_at_the_entries(kind, never_densify):
    def f(A):
        return A / (X[:, None] + X), A / (1 + abs(A)), lax.rem(A, X[:, None] * X)

    check_lifted(f, of_kind(kind), kind=type(of_kind(kind)))
    check_gradient(f, of_kind(kind))
