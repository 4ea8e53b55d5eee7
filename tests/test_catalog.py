"""The catalog is complete, and its traits are true."""

import collections

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import _catalog, extend
from jnpdispatch._samples import CASES, M, Sample
from tests.helpers import assert_same, find
from tests.test_namespace import MODULES, functions

EVERYTHING = {
    f"{module}.{name}".removeprefix("jnpdispatch."): f
    for module in MODULES
    for name, f, _ in functions(module)
}


def test_every_function_is_classified_once():
    assert [n for n, f in EVERYTHING.items() if extend.info(f).family.name == "UNCLASSIFIED"] == []
    counts = collections.Counter(name for table in _catalog.TABLES for name in table)
    assert max(counts.values()) == 1
    listed = {name for names in _catalog._traits.MEMBERS.values() for name in names.split()}
    assert listed <= {entry.name for entry in _catalog.CATALOG.values()}


def test_the_conformance_cases_cover_the_array_functions():
    companions = ("nn.", "random.", "scipy.")
    taking_arrays = {
        info.name
        for n, f in EVERYTHING.items()
        if set((info := extend.info(f)).roles.values()) - {extend.AXIS}
        and not n.startswith(companions)
    }
    tested_elsewhere = {
        "array_repr",
        "array_str",
        "can_cast",
        "einsum_path",
        "empty_like",
        "from_dlpack",
        "save",
        "savez",
    }
    assert taking_arrays - {case.name for case in CASES} == tested_elsewhere


def test_roles():
    assert extend.info(np.sum).roles == {
        "a": extend.DATA,
        "axis": extend.AXIS,
        "initial": extend.DATA,
        "where": extend.MASK,
    }
    assert extend.info(np.abs).name == extend.info(np.absolute).name


def calls_with(trait, rng):
    """Each case of a trait's functions, as a function of its data operands, and those."""
    cases = [*CASES, *((n, (M,), {}) for n in EVERYTHING if n.startswith(("nn.", "scipy.")))]
    count = 0
    for name, args, kwargs in cases:
        func = find(np, name)
        if func and (trait is None or trait in extend.info(func).traits):
            args, kwargs = jax.tree.map(
                lambda x: jnp.asarray(x.draw(rng)) if isinstance(x, Sample) else x, (args, kwargs)
            )
            slots = func._dispatcher.parameters.slots(args, kwargs)
            yield extend.Call(func._dispatcher, args, kwargs, slots)
            count += 1
    assert count, "no case has this trait"


def changed(call, change, only=None):
    """The result with the data operands changed."""
    pairs = enumerate(zip(call.operands, call.roles, strict=True))
    return call.apply(
        [change(x) if role is extend.DATA and only in (None, i) else x for i, (x, role) in pairs]
    )


def doubled(tree):
    return jax.tree.map(lambda x: x * 2, tree)


@pytest.mark.parametrize("trait", [extend.ZERO_PRESERVING_UNARY, extend.ZERO_PRESERVING_BINARY])
def test_zero_preserving(trait, rng):
    for call in calls_with(trait, rng):
        assert call.family is extend.ELEMENTWISE
        assert not changed(call, jnp.zeros_like).any(), call


def test_zero_absorbing(rng):
    for call in calls_with(extend.ZERO_ABSORBING, rng):
        assert not any(changed(call, jnp.zeros_like, only=i).any() for i in (0, 1)), call


@pytest.mark.exhaustive
def test_homogeneous(rng):
    for call in calls_with(extend.HOMOGENEOUS, rng):
        assert_same(changed(call, doubled), doubled(call.apply()))


def test_scale_invariant(rng):
    for call in calls_with(extend.SCALE_INVARIANT, rng):
        assert_same(changed(call, doubled), call.apply())


def test_multilinear(rng):
    for call in calls_with(extend.MULTILINEAR, rng):
        for i in range(len(call.operands)):
            assert_same(changed(call, doubled, only=i), doubled(call.apply()))


def test_predicate(rng):
    assert all(call.apply().dtype == bool for call in calls_with(extend.PREDICATE, rng))


def test_metadata(rng):
    for call in calls_with(extend.METADATA, rng):
        assert repr(changed(call, jnp.zeros_like)) == repr(call.apply())


@pytest.mark.exhaustive
def test_flattening(rng):
    for call in calls_with(extend.FLATTENING, rng):
        if call.get("axis") is None:
            flat = call.apply([jnp.ravel(x) if jnp.ndim(x) else x for x in call.operands])
            assert_same(*(jax.tree.map(jnp.ravel, result) for result in (flat, call.apply())))


@pytest.mark.exhaustive
def test_outputs(rng):
    for call in calls_with(None, rng):
        output = extend.info(call.func).output
        if not call.name.startswith(("nn.", "scipy.")) and output.name in ("ARRAY", "ARRAYS"):
            result = (
                jax.eval_shape(call.apply) if call.family is extend.ELEMENTWISE else call.apply()
            )
            assert isinstance(result, list | tuple) == (output.name == "ARRAYS"), call


@pytest.mark.exhaustive
def test_aliases_agree(rng):
    for call in calls_with(None, rng):
        for name, entry in _catalog.CATALOG.items():
            if entry.name == call.name != name and name != "permute_dims" and not call.kwargs:
                numpy.testing.assert_array_equal(EVERYTHING[name](*call.args), call.apply())
