"""A function with no rule is lifted before its operand is made dense. The oracle is jax.numpy.

``python -m tests.lift.test_fallback`` lists the functions that keep a low-rank matrix factored.
"""

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._dispatch.policy import witness
from jnpdispatch._samples import CASES, Sample
from jnpdispatch.testing import check_container
from tests.helpers import assert_same, find, worked_example

pytestmark = pytest.mark.usefixtures("scope")
RNG = numpy.random.default_rng(0)
LEFT, RIGHT, STACK = (RNG.standard_normal(s, "float32") for s in [(5, 2), (2, 4), (3, 4, 5)])


@pytest.fixture
def W():
    return worked_example("low_rank").LowRank(jnp.asarray(LEFT), jnp.asarray(RIGHT))


CALLS = {
    "einsum": lambda xp, W: xp.einsum("ij,j->i", W, RIGHT[0]),
    "einsum from the left": lambda xp, W: xp.einsum("i,ij", LEFT[:, 0], W),
    "einsum with a stack": lambda xp, W: xp.einsum("bti,ij->btj", STACK, W),
    "einsum in the middle": lambda xp, W: xp.einsum("ij,bjt->tib", W, STACK),
    "einsum that sums": lambda xp, W: xp.einsum("ij->j", W),
    "tensordot": lambda xp, W: xp.tensordot(W, STACK, axes=(1, 1)),
    "inner": lambda xp, W: xp.inner(W, RIGHT),
    "dot": lambda xp, W: xp.dot(W, RIGHT.T, precision="highest"),
    "matmul from the other side": lambda xp, W: xp.matmul(STACK, W),
    "matvec": lambda xp, W: xp.matvec(W, RIGHT),
    "vecmat": lambda xp, W: xp.vecmat(LEFT[:, 0], W),
    "mean": lambda xp, W: xp.mean(W, axis=0),
    "swapaxes": lambda xp, W: xp.swapaxes(W, 0, 1),
    "deg2rad": lambda xp, W: xp.deg2rad(W),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_low_rank_matrix_stays_factored(name, W):
    def ours(W):
        return np.to_dense(CALLS[name](np, W))

    def theirs(W):
        return CALLS[name](jnp, W.left @ W.right)

    def of_batch(f):
        return jax.vmap(f)(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), W))

    def slope(f):
        return jax.grad(lambda W: jnp.sum(jax.jit(f)(W) ** 2))(W).left

    # Beside a dense operand of its size it could be made dense with no warning.
    made_dense = []
    token = witness.set(made_dense.append)
    try:
        eager = [lambda f: f(W)] * 35  # the last of these are compiled
        for run in *eager, lambda f: jax.jit(f)(W), of_batch, slope:
            numpy.testing.assert_allclose(run(ours), run(theirs), rtol=1e-4, atol=1e-4)
    finally:
        witness.reset(token)
    assert made_dense == []


@pytest.mark.parametrize(
    ("weights", "inputs"), [("bfloat16", "float32"), ("float32", "complex64"), ("float32", "int32")]
)
def test_mixed_dtypes_need_no_rule_for_astype(weights, inputs, W, never_densify):
    W = type(W)(jnp.ones((5, 2), weights), jnp.ones((2, 4), weights))
    x, dense = jnp.arange(4).astype(inputs), np.to_dense(W)
    for name in "dot", "inner", "matvec":
        assert_same(getattr(np, name)(W, x), getattr(jnp, name)(dense, x))
    assert_same(np.einsum("ij,j", W, x), jnp.einsum("ij,j", dense, x))
    assert_same(np.vecmat(x, W.T), jnp.vecmat(x, dense.T))


def test_a_huge_one(W):
    huge = type(W)(jnp.ones((10**6, 2)), jnp.ones((2, 10**6)))
    assert np.einsum("ij,j", huge, jnp.ones(10**6))[0] == 2 * 10**6
    for f in np.var, np.isreal, np.ones_like, np.trace, np.sort, np.tril:
        with pytest.raises(np.DensifyError, match=rf"^np\.{f.__name__}\(LowRank\)"):
            f(huge)


@pytest.mark.parametrize("f", [np.var, np.unique, np.nn.relu, np.linalg.norm])
def test_what_cannot_be_lifted_is_converted_with_one_warning(f, W):
    for _ in range(3):
        with pytest.warns(np.DensifyWarning, match=rf"{f.__name__}\(LowRank\)") as caught:
            assert_same(f(W), f(W.left @ W.right))
        assert len(caught) == 1


def test_a_later_rule_is_used(W):
    with pytest.warns(np.DensifyWarning):
        np.fliplr(W)
    extend.rule(type(W), np.flip)(
        lambda c: type(W)(c.operands[0].left, c.operands[0].right[:, ::-1])
    )
    assert_same(np.to_dense(np.fliplr(W)), (LEFT @ RIGHT)[:, ::-1])


def test_rules_that_lead_back_to_the_function_end(W):
    @np.matmul.register(type(W), extend.Dense, replace=True)
    def through_einsum(w, x, **options):
        return np.einsum("ij,j...->i...", w, x)

    with pytest.warns(np.DensifyWarning, match="einsum"):
        assert_same(W @ RIGHT[0], jnp.asarray(LEFT @ RIGHT @ RIGHT[0]))


def test_an_error_names_the_call_and_the_type(W):
    @extend.rule(type(W), np.sum, replace=True)
    def fail(call):
        raise ValueError("no sums today")

    with pytest.raises(ValueError, match=r"^np\.mean\(LowRank\).*no sums today"):
        np.mean(W)
    extend.container(type(W), to_dense=lambda w: w.left @ w.right, replace=True)
    extend.refuse(type(W), np.sum, remedy="Add the factors.", replace=True)
    for _ in range(2):
        with pytest.raises(np.DispatchError, match=r"^np\.mean\(LowRank\).*Add the factors"):
            np.mean(W)
    assert_same(np.inner(W, RIGHT), jnp.asarray(LEFT @ RIGHT @ RIGHT.T))


def test_a_wrapper_gets_only_moves_and_products():
    masked = worked_example("masked")
    m = masked.make(numpy.arange(6.0, dtype="float32").reshape(2, 3))
    for name, arguments in {"swapaxes": (0, 1), "fliplr": (), "rot90": (), "ravel": ()}.items():
        found = masked.to_numpy(getattr(np, name)(m, *arguments))
        assert found.tolist() == getattr(numpy, name)(masked.to_numpy(m), *arguments).tolist()
    # It has a rule for each step of these, and their sum over the size would be wrong.
    for f in np.average, np.nanmean, np.trace, np.cov, np.tril:
        with pytest.raises(np.DispatchError, match=rf"^np\.{f.__name__}\(Masked\)"):
            f(m)
    levels = extend.support_matrix([masked.Masked], ["average", "swapaxes"])
    assert levels == {"average": {"Masked": "refuses"}, "swapaxes": {"Masked": "lifted"}}


def test_a_function_with_no_family_runs_once(W):
    seen = []

    def record(x):
        seen.append(type(x))
        return jnp.sum(x)

    with pytest.warns(np.DensifyWarning):
        extend.dispatchable(record)(W)
    assert len(seen) == 1 and not issubclass(seen[0], jax.core.Tracer)
    assert_same(extend.dispatchable(record, family=extend.STATISTICS)(W), jnp.sum(LEFT @ RIGHT))


def test_it_is_explained(W):
    assert "1. lift its steps onto the rules of LowRank: it keeps" in np.explain(np.mean, W)
    assert "its step sub would make a LowRank dense\n  2. materialize" in np.explain(np.var, W)
    assert "lift" not in np.explain(np.cos, W)
    levels = extend.support_matrix([type(W)], ["matmul", "einsum", "mean", "var", "unique"])
    assert [name for name in levels if levels[name]["LowRank"] == "lifted"] == ["einsum", "mean"]


def test_a_simple_rule_gets_a_simple_axis(W):
    seen = []
    extend.rule(type(W), np.square)(lambda call: call.operands[0])
    extend.rule(type(W), np.sum, replace=True)(lambda call: seen.append(call.options.axis) or 1.0)
    extend.derive(type(W), np.sum)
    np.linalg.norm(W, axis=1), np.linalg.norm(W, axis=-2), np.linalg.norm(W)
    assert seen == [1, 0, None]


def test_a_wrong_derivation_changes_nothing(W):
    with pytest.raises(extend.RegistrationError, match="Nothing derives from sin"):
        extend.derive(type(W), np.sum, np.sin)
    assert not extend.has_rule(W, "linalg.norm")


def test_built_in_types_are_lifted_too(never_densify):
    A = np.sparse.eye(10**5, k=1)
    assert np.fft.fftshift(A).nnz == A.nnz
    assert np.roll(np.sparse.DynamicArray(A), 1, 1).nnz == A.nnz
    assert isinstance(np.diff(np.lazy.aslinear(A)), np.LinearMap)
    blocks = np.BlockMatrix([[jnp.ones((40, 40)), None], [None, jnp.ones((40, 40))]])
    with np.options(densify_limit=1000), pytest.raises(np.DensifyError, match="roll"):
        np.roll(blocks, 1, 0)


def factored(values, cls):
    is_matrix = values.ndim == 2 and values.dtype == "float32"
    return (
        cls(jnp.asarray(values), jnp.eye(values.shape[1], dtype="float32")) if is_matrix else None
    )


def kept_functions(cls):
    """Those that make nothing dense in some case, with a low-rank matrix as one of its arrays."""
    kept = set()
    for name, args, kwargs in CASES:
        samples, structure = jax.tree.flatten((args, kwargs))
        leaves = [jnp.asarray(x.draw(RNG)) if isinstance(x, Sample) else x for x in samples]
        for i, sample in enumerate(samples):
            matrix = factored(leaves[i], cls) if isinstance(sample, Sample) else None
            if matrix is not None and find(np, name) is not None:
                args, kwargs = structure.unflatten([*leaves[:i], matrix, *leaves[i + 1 :]])
                token = witness.set((made_dense := []).append)
                find(np, name)(*args, **kwargs)
                witness.reset(token)
                kept |= set() if made_dense else {name}
    return sorted(kept)


@pytest.mark.exhaustive
def test_every_function_of_a_low_rank_matrix(W):
    kept = kept_functions(type(W))
    assert {"einsum", "inner", "mean", "vecmat", "linalg.multi_dot"} <= set(kept)
    check_container(lambda x: factored(x, type(W)), functions=kept).assert_ok()


if __name__ == "__main__":
    names = kept_functions(worked_example("low_rank").LowRank)
    print(len(names), *names)
