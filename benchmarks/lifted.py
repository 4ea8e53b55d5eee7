"""``np.lift``: against the same code written with ``np``, and the memory of a flax layer."""

import functools
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np

from .race import race, report, spell, summarize
from .sparse import jitted

ROWS, FEATURES, IN_A_ROW, WIDTH = 100_000, 50_000, 20, 64
LIMIT = 1e9  # bytes
EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


def features(rng, columns):
    coords = numpy.arange(ROWS)[:, None], rng.integers(columns, size=(ROWS, IN_A_ROW))
    return np.sparse.from_coo(
        rng.standard_normal((ROWS, IN_A_ROW), "float32"), coords, (ROWS, columns)
    )


def product(xp, A, x, W):
    return A @ x


def layer(xp, A, x, W):
    return xp.tanh(xp.maximum(A * x[:, None], 0) @ W)


def threshold(xp, A, x, W):
    return xp.where(A > 0, A, 0).sum(axis=0)


def activation(xp, A, x, W):
    return (jax.nn if xp is jnp else np.nn).relu(A).T @ x


def shifted(xp, A, x, W):
    return (A + (jnp.eye(ROWS) if xp is jnp else np.sparse.eye(ROWS))) @ x


def iteration(xp, A, x, W):
    return jax.lax.fori_loop(0, 10, lambda _, x: A @ x / xp.linalg.norm(x), x)


def programs(case, xp):
    f = functools.partial(case, xp)
    f = np.lift(f) if xp is jnp else f
    return {"": f, ", gradient": jax.grad(lambda *args: jnp.sum(f(*args) ** 2), (0, 1))}


def run():
    rng = numpy.random.default_rng(0)
    args = features(rng, ROWS), *(jnp.asarray(rng.random(s)) for s in (ROWS, (ROWS, 16)))
    ratios = []
    for case in product, layer, threshold, activation, shifted, iteration:
        lifted, written = programs(case, jnp), programs(case, np)
        for name in lifted:
            contenders = {"ours": jitted(lifted[name], *args), "np": jitted(written[name], *args)}
            ratios.append(report(case.__name__ + name, race(contenders, 41, wait=True)))
    summarize("lifted under jit", ratios, "np", 1.05)
    eager = {"ours": programs(layer, jnp)[""], "np": programs(layer, np)[""]}
    small = args[0][:100, :100], args[1][:100], args[2][:100]
    report(
        "layer on 100 rows, eagerly",
        race({k: functools.partial(f, *small) for k, f in eager.items()}),
    )
    low_rank_network()
    if sys.platform == "linux":
        subprocess.run([sys.executable, "-m", "benchmarks.lifted"], check=True)


def low_rank_network():
    """An eager call of a small equinox MLP whose weights are factored, against quax."""
    import equinox
    import quax

    LowRank = runpy.run_path(str(EXAMPLES / "low_rank.py"))["LowRank"]

    class QuaxLowRank(quax.ArrayValue):
        left: jax.Array
        right: jax.Array

        def materialise(self):
            return self.left @ self.right

        def aval(self):
            return jax.core.ShapedArray((len(self.left), self.right.shape[1]), self.left.dtype)

    @quax.register(jax.lax.dot_general_p)
    def _(w: QuaxLowRank, x: jax.Array, **parameters):
        return w.left @ (w.right @ x)

    def factored(model, cls):
        def weights(model):
            return [layer.weight for layer in model.layers]

        return equinox.tree_at(weights, model, replace_fn=lambda w: cls(w[:, :4], w[:4]))

    ratios = []
    for width, depth in (16, 1), (64, 2), (512, 6):
        model = equinox.nn.MLP(width, width, width, depth, key=jax.random.key(0))
        ours, theirs = np.lift(factored(model, LowRank)), quax.quaxify(factored(model, QuaxLowRank))
        x = jnp.ones(width)
        numpy.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)
        contenders = {"ours": functools.partial(ours, x), "quax": functools.partial(theirs, x)}
        ratios.append(report(f"low-rank MLP, {depth + 1} layers of {width}", race(contenders)))
    summarize("lifted eagerly", ratios, "quax", 2)
    W = LowRank(jnp.ones((64, 4)), jnp.ones((4, 64)))
    x = jnp.ones(64)
    contenders = {"ours": lambda: np.einsum("ij,j", W, x), "its matmul rule": lambda: W @ x}
    report("einsum through lifting, eagerly", race(contenders))


def train():
    """In a process of its own, whose peak includes JAX, flax and making the data."""
    import flax.linen as nn
    import optax

    rng = numpy.random.default_rng(0)
    X, model, optimiser = features(rng, FEATURES), nn.Dense(WIDTH), optax.adam(0.01)
    targets = X @ rng.standard_normal((FEATURES, WIDTH), "float32")

    @np.lift
    def loss(variables, X, targets):
        return optax.l2_loss(model.apply(variables, X), targets).mean()

    @jax.jit
    def step(variables, state, X, targets):
        value, gradient = jax.value_and_grad(loss)(variables, X, targets)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(variables, updates), state, value

    variables = np.lift(model.init)(jax.random.key(0), X)
    state, losses, times = optimiser.init(variables), [], []
    for _ in range(50):
        start = time.perf_counter()
        variables, state, value = step(variables, state, X, targets)
        losses.append(float(value))
        times.append(time.perf_counter() - start)
    with open("/proc/self/status") as status:  # ru_maxrss would count the parent process
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])
    print(
        f"flax Dense({WIDTH}) on {X!r}: loss {losses[0]:.2f} to {losses[-1]:.2f}, "
        f"{spell(numpy.median(times))} a step, peak {peak / 1e6:.0f} MB, target 1 GB: "
        f"{'met' if peak <= LIMIT else 'MISSED'}"
    )


if __name__ == "__main__":
    train()
