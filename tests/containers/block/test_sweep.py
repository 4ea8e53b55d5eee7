"""Every function on arrays of several blocks, against the table in docs/blocks.md."""

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._samples import CASES, Sample
from tests.helpers import assert_same, find
from tests.left_out import assert_left_out, pinned

COUNT, PARTS = 3, 4
APART = pinned("several_blocks") | pinned("refused", "block")
KEEP_SHAPES = ("flip", "roll", "put", "place")


def is_on_flat_vector(f, args, kwargs):
    if f.__name__ == "matmul" and all(np.ndim(x[0]) == 1 for x in args):
        return True
    given = jax.tree.map(lambda _: 0, (args, kwargs), is_leaf=extend.is_container)
    call = extend.Call(f._dispatcher, *given, ())
    is_whole = extend.FLATTENING in call.traits or call.name in ("linalg.norm", "allclose")
    return is_whole and call.options.axis is None


def flat(x):
    return jnp.asarray(numpy.concatenate([numpy.ravel(block) for block in x.blocks]))


def on_blocks(f, tree):
    return jax.tree.map(
        lambda x: f(x) if extend.is_container(x) else x, tree, is_leaf=extend.is_container
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(PARTS))
def test_several_blocks(part, rng):
    absent = set()
    for name, args, kwargs in CASES[part::PARTS]:
        f = find(np, name)
        absent |= {name} if f is None else set()
        if f is None or name in APART:
            continue
        args, kwargs = jax.tree.map(
            lambda x: (
                np.blockarray([x.draw(rng) for _ in range(COUNT)]) if isinstance(x, Sample) else x
            ),
            (args, kwargs),
        )
        print(name, kwargs)  # pytest shows it on failure
        found = f(*args, **kwargs)
        if is_on_flat_vector(f, args, kwargs):
            assert isinstance(found, np.BlockArray) == (name in KEEP_SHAPES), name
            pairs = [(on_blocks(flat, found), on_blocks(flat, (args, kwargs)))]
        else:
            pairs = [on_blocks(lambda x, i=i: x[i], (found, (args, kwargs))) for i in range(COUNT)]
        for result, (plain_args, plain_kwargs) in pairs:
            assert_same(result, f.__wrapped__(*plain_args, **plain_kwargs), 1e-4)
    assert_left_out("absent", absent, [case.name for case in CASES[part::PARTS]])
