"""An eager lifted call traces its function each time, but replays it only until it is compiled."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._lift import transform
from tests.helpers import assert_same, compilations, worked_example

pytestmark = pytest.mark.usefixtures("scope")
X = jnp.arange(3.0, dtype="float32")


@pytest.fixture
def W():
    return worked_example("low_rank").LowRank(X[:, None] + 1, X[None] - 1)


def test_the_rules_stop_running_and_the_function_does_not(W):
    replays, traces = [], []

    @np.matmul.register(type(W), extend.Dense, replace=True)
    def multiply(w, x, **options):
        replays.append(1)
        return w.left @ (w.right @ x)

    def layer(W, x):
        traces.append(1)
        return jax.nn.relu(W @ x + 1)

    for scale in range(6):
        given = type(W)(W.left * scale, W.right), X - scale
        assert_same(np.lift(layer)(*given), jax.nn.relu(np.to_dense(given[0]) @ given[1] + 1))
    assert (len(traces), len(replays)) == (6, 2)


def scaling(factor):
    scale = jax.custom_jvp(lambda y: y * factor)
    scale.defjvps(lambda tangent, *_: tangent * factor)
    return scale


CHANGES = {
    "a number": (lambda W, c: (W @ X + 1) * c, [2.0, 3.0]),
    "the sign of zero": (lambda W, c: 1 / ((W @ X) ** 2 * c), [0.0, -0.0]),
    "an array": (lambda W, c: W @ c, [X, X + 1]),
    "a NumPy array": (lambda W, c: W @ c, [numpy.ones(3, "float32"), numpy.zeros(3, "float32")]),
    "an index": (lambda W, c: (W @ X)[c], [numpy.array([0, 1]), numpy.array([2, 1])]),
    "a function": (lambda W, c: c(W @ X), [jnp.sin, jnp.cos]),
    "an axis": (lambda W, c: jnp.sum(W, c), [0, 1]),
    "a constant of a call": (
        lambda W, c: jax.jit(lambda W: W @ c)(W),
        [X, X + 1],
    ),
    "a custom function": (
        lambda W, c: scaling(c)(W @ X),
        [2.0, 3.0],
    ),
    "a key": (lambda W, c: W @ jax.random.normal(c, (3,)), [*map(jax.random.key, range(2))]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_closure_is_seen(name, W):
    (f, values), closure = CHANGES[name], []
    lifted = np.lift(lambda W: f(W, closure[-1]))
    for value in [values[0]] * 3 + [values[1]] * 3 + values:
        closure.append(value)
        assert_same(lifted(W), f(np.to_dense(W), value))


def test_each_call_warns_or_raises(W):
    for _ in range(3):
        with pytest.warns(np.DensifyWarning, match="primitive cos"):
            np.lift(jnp.cos)(W)
    with np.options(densify="raise"), pytest.raises(np.DensifyError):
        np.lift(jnp.cos)(W)


def test_a_rule_may_need_values(W):
    extend.rule(type(W), np.max)(lambda call: jnp.float32(max(call.operands[0].left.tolist())[0]))
    for scale in range(1, 5):
        assert np.lift(jnp.max)(type(W)(W.left * scale, W.right)) == 3 * scale


def test_effects_happen_once_in_each_call(W):
    seen = []
    for _ in range(3):
        np.lift(lambda W: jax.debug.callback(seen.append, W.sum()))(W)
    jax.effects_barrier()
    assert len(seen) == 3


def test_new_patterns_are_neither_compiled_nor_kept():
    def matrix(shift):
        return np.sparse.from_coo(X, (numpy.arange(3), (numpy.arange(3) + shift) % 9), (3, 9))

    lifted = np.lift(lambda A: A.T + A.T)
    lifted(matrix(0))
    with compilations() as seen:
        for shift in range(1, 5):
            A = matrix(shift)
            assert lifted(A).coords[0].tolist() == A.coords[1].tolist()
    pattern = weakref.ref(A._pattern)
    del A
    gc.collect()
    assert not seen and pattern() is None


def test_a_pattern_that_keeps_coming_is_compiled_for(monkeypatch):
    replays, replay = [], transform.replay
    monkeypatch.setattr(transform, "replay", lambda *args: replays.append(1) or replay(*args))
    A = np.sparse.asarray(numpy.triu(numpy.ones((3, 3), "float32")))
    for scale in range(40):
        assert_same(np.lift(lambda A, x: jnp.tanh(A) @ x)(A, X * scale), np.tanh(A) @ (X * scale))
    assert len(replays) == 33
