"""Block arrays, eagerly and in the denoising loop."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import tree_math

import jnpdispatch as np

from .race import race, report, scico, seconds, spell, summarize


def run():
    snp, ratios = scico(), []
    for count, shape in (2, (16,)), (16, (16,)), (256, (16,)), (2, (1024, 1024)):
        arrays = [jnp.full(shape, i + 1.0) for i in range(count)]
        vectors = {
            "ours": (np.blockarray(arrays), np.linalg.norm),
            "tree-math": (tree_math.Vector(arrays), lambda v: jnp.sqrt(v @ v)),
        } | ({"SCICO": (snp.blockarray(arrays), snp.linalg.norm)} if snp else {})
        operations = {
            "x + y": lambda x, norm: x + x,
            "2.0 * x": lambda x, norm: 2.0 * x,
            "norm": lambda x, norm: norm(x),
        }
        for name, f in operations.items():
            times = race(
                {who: lambda f=f, args=args: f(*args) for who, args in vectors.items()},
                wait=shape != (16,),
            )
            ratios.append(report(f"{name}, {count} blocks of {shape}", times))
    for peer in "SCICO", "tree-math":
        summarize("Eager block operation", ratios, peer, 1 / 3)
    for count in 2000, 4000:
        x = np.blockarray(numpy.ones((count, count // 100), "float32"))
        for name, f in {"x + y": lambda x=x: x + x, "norm": lambda x=x: np.linalg.norm(x)}.items():
            print(
                f"{name}, {count} blocks: first call {seconds(f):.2f} s, then "
                f"{spell(race({name: f})[name])}"
            )


def run_denoising():
    sys.path.insert(0, str(Path(__file__).parent.parent / "docs" / "examples"))
    from tv_denoise import STEP, STEPS_PER_ROUND, iterate

    def by_hand_differences(x):
        return jnp.diff(x, axis=0), jnp.diff(x, axis=1)

    @jax.jit
    def by_hand(state, noisy, weight):
        adjoint = jax.linear_transpose(by_hand_differences, noisy)

        def step(_, state):
            x, ahead, dual = state
            pairs = zip(dual, by_hand_differences(ahead), strict=True)
            dual = tuple(jnp.clip(p + STEP * d, -weight, weight) for p, d in pairs)
            new = (x - STEP * adjoint(dual)[0] + STEP * noisy) / (1 + STEP)
            return new, 2 * new - x, dual

        return jax.lax.fori_loop(0, STEPS_PER_ROUND, step, state)

    x = jax.random.uniform(jax.random.key(0), (512, 512))
    dual = 0 * (np.lazy.diff(x.shape) @ x)
    contenders = {
        "ours": lambda: iterate((x, x, dual), x, 0.1),
        "tuples": lambda: by_hand((x, x, dual.blocks), x, 0.1),
    }
    numpy.testing.assert_allclose(*(f()[0] for f in contenders.values()), atol=1e-5)
    summarize(
        "Denoising loop",
        [report("20 steps on 512 x 512", race(contenders, 101, wait=True))],
        "tuples",
        1.05,
    )
