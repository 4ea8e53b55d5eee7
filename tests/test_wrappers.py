"""A type that adds a meaning to its values never loses that silently. The oracle is numpy.ma."""

import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.scipy import sparse
from jnpdispatch.testing import check_container
from tests.helpers import assert_same, worked_example
from tests.left_out import assert_left_out

pytestmark = pytest.mark.usefixtures("scope")
DATA, KEEP = numpy.array([1, 3, 8], "float32"), numpy.array([True, True, False])
AVERAGES = "mean", "var", "std", "average"


def filled(m):
    return jnp.where(m.keep, m.data, 0)


def masked_type(**declaration):
    @extend.container(layer="wrapper", **declaration)
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, eq=False)
    class Masked(extend.Operators):
        data: jax.Array
        keep: jax.Array
        shape = property(lambda self: self.data.shape)
        dtype = property(lambda self: self.data.dtype)

    return Masked


def give_averages(cls):
    @extend.rule(cls, "sum", *AVERAGES)
    def reduce(call):
        (m,), name = call.operands, call.name.replace("average", "mean")
        return getattr(jnp, name)(m.data, where=m.keep)


@pytest.mark.parametrize("name", AVERAGES)
def test_averages_over_blocks_count_only_what_the_wrapper_counts(name):
    Masked = masked_type(materialize=filled)
    give_averages(Masked)
    m = Masked(jnp.array(DATA), jnp.array(KEEP))
    blocks = np.blockarray([m, np.blockarray([m])])
    with np.options(densify="allow"), pytest.raises(np.DispatchError, match=r"np\.concatenate"):
        getattr(np, name)(blocks)

    @extend.rule(Masked, np.ravel, np.concatenate)
    def move(call):
        return Masked(call.map(lambda m: m.data), call.map(lambda m: m.keep))

    wanted = getattr(numpy.ma, name)(numpy.ma.array([DATA, DATA], mask=[~KEEP, ~KEEP]))
    for run in getattr(np, name), jax.jit(getattr(np, name)):
        assert_same(run(blocks), jnp.asarray(wanted, "float32"))


def test_the_mean_of_a_block_matrix():
    Masked = masked_type(materialize=filled)
    give_averages(Masked)
    with pytest.raises(np.DispatchError, match=r"only Masked knows.*np\.block"):
        np.mean(np.BlockMatrix([[Masked(jnp.array(DATA[None]), jnp.array(KEEP[None]))]]))


@pytest.mark.parametrize("f", [np.mean, lambda m: m + jnp.ones(9)[:, None], lambda m: float(m[2])])
def test_materialising_one_follows_the_policy(f):
    m = masked_type(materialize=filled)(jnp.array(DATA), jnp.array(KEEP))
    with pytest.warns(np.DensifyWarning, match="loses its meaning"):
        f(m)
    with np.options(densify="raise"), pytest.raises(np.DensifyError, match="loses its meaning"):
        f(m)


def test_a_dense_form_for_explicit_use_is_never_taken_implicitly(tmp_path):
    Masked, eye = masked_type(to_dense=filled), np.sparse.eye(3, dtype="float32")
    m, last = Masked(jnp.array(DATA), jnp.array(KEEP)), Masked(jnp.array(8), jnp.array(False))
    for convert in float, int, complex, bool, Masked.item, "{:.1f}".format:
        with pytest.raises(np.DispatchError, match=r"Masked.*np\.to_dense"):
            convert(last)
    for use in (
        eye.with_values,
        np.sparse.factorize(eye),
        np.sparse.preconditioner(eye, "jacobi"),
        lambda m: sparse.linalg.cg(eye, m),
        sparse.csgraph.laplacian,
        lambda m: np.sparse.save(tmp_path / "m", m),
    ):
        with pytest.raises(np.DispatchError, match=r"Masked.*np\.to_dense"):
            use(m)
    assert np.to_dense(m).tolist() == [1, 3, 0]


SOME = ["exp", "add", "sum", "mean", "max", "operator.mul"]


@pytest.mark.parametrize("name", ["masked", "ragged"])
def test_a_worked_type_agrees_with_its_reference(name):
    report = worked_example(name).check(functions=SOME)
    report.assert_ok()
    assert sorted([*report.right, *report.refused]) == sorted([*SOME, "placeholders"])
    assert {"exp", "placeholders"} <= set(report.right)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["masked", "ragged"])
def test_a_worked_type_in_every_function(name):
    example, type_name = worked_example(name), name.title()
    report = example.check()
    report.assert_ok()
    assert len(report.right) > 90
    reference = numpy.ma if name == "masked" else example.ListsOfRows()
    levels = extend.support_matrix([getattr(example, type_name)])
    comparable = {
        function
        for function in (*report.right, *report.refused, *report.untested)
        if function in levels
        and levels[function][type_name] != "refuses"
        and getattr(reference, function, None) is not None
    }
    assert_left_out("worked_types", comparable - set(report.right), comparable, name)


def with_bad_slope(x):
    return x + 0.2 * (x - jax.lax.stop_gradient(x))


def with_nan_gradient(x):
    return jnp.where(x < 5, x, jnp.sqrt(x - 5))


BUGS = {
    "counts the masked": ("mean", "values", lambda m: (m.data.mean(), m.mask.all())),
    "drops the mask": ("negative", "values.*the mask", lambda m: (-m.data, m.mask & False)),
    "has another dtype": ("isnan", "values.*not bool", lambda m: (m.data * 0, m.mask)),
    "has wrong slopes": ("negative", "grad.*slopes", lambda m: (-with_bad_slope(m.data), m.mask)),
    "has no gradient": ("negative", "not finite", lambda m: (-with_nan_gradient(m.data), m.mask)),
    "needs values": ("negative", "jit", lambda m: (-m.data, jnp.array(numpy.asarray(m.mask)))),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_reference_finds_the_bugs_that_a_dense_form_hides(bug):
    masked, (name, message, parts) = worked_example("masked"), BUGS[bug]
    extend.rule(masked.Masked, name, replace=True)(lambda c: masked.Masked(*parts(c.operands[0])))
    module = types.SimpleNamespace(mean=numpy.ma.mean, negative=numpy.negative, isnan=numpy.isnan)
    report = check_container(masked.make, reference=(module, masked.to_numpy), functions=[name])
    assert re.search(message, report.wrong[name])


def test_a_reference_is_a_pair():
    with pytest.raises(TypeError, match="a module and a conversion"):
        check_container(np.sparse.asarray, reference=numpy.ma)
    with pytest.raises(TypeError, match="pass no oracle"):
        check_container(np.sparse.asarray, filled, reference=(numpy.ma, filled))
