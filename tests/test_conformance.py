"""The built-in containers against jax.numpy, over the whole catalog, and the kit that does it."""

import dataclasses
import hashlib
import types

import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._samples import CASES
from jnpdispatch.testing import CHECKS, assert_allclose, assert_array_equal, check_container
from tests.left_out import assert_left_out
from tests.samples import BUILT_INS, sparse_oracle

NAMES = list(dict.fromkeys(case.name for case in CASES))
PARTS = 8
FULLY_CHECKED = {
    "sparse": np.SparseArray,
    "dynamic": np.sparse.DynamicArray,
    "view": np.ArrayView,
    "windows": np.ArrayView,
    "lazy_tri": np.LazyArray,
    "block": np.BlockArray,
    "block_matrix": np.BlockMatrix,
}
TYPES = FULLY_CHECKED | dict.fromkeys(["lazy_delta", "lazy_full"], np.LazyArray)


def densifying(cls):
    levels = extend.support_matrix([cls])
    return {name for name in NAMES if levels.get(name, {}).get(cls.__name__) == "densifies"}


def sweep(name, functions, checks):
    make, oracle, skip = BUILT_INS[name]
    report = check_container(make, oracle, checks=checks, functions=functions, skip=skip)
    report.assert_ok()
    tried = set(functions) - set(skip)
    is_traced = name == "dynamic" and "jit" in checks
    assert_left_out("refused", report.refused, tried, "dynamic, traced" if is_traced else name)
    assert_left_out("untested", report.untested, tried, name)


@pytest.mark.parametrize(
    ("name", "part"), [("sparse", 0), ("view", 1), ("block", 2), ("dynamic", 3)]
)
def test_a_sample_of_the_sweep(name, part):
    sweep(name, NAMES[part::PARTS], ["values", "keywords"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BUILT_INS)
@pytest.mark.parametrize("part", range(PARTS))  # outermost, so a worker reuses jnp's programs
def test_the_sweep(name, part):
    eager = ["values"] + ["keywords"] * (name in FULLY_CHECKED)
    traced = ["jit"] * (name != "scipy")  # a SciPy matrix is no pytree
    traced += ["vmap", "grad"] * (name in FULLY_CHECKED)
    functions = set(NAMES[part::PARTS])
    # Functions that only convert take one path, so under transforms a type tries one part of them.
    if part != list(BUILT_INS).index(name) % PARTS:
        converting = set(NAMES) if name == "bcsr" else densifying(TYPES.get(name, np.SparseArray))
        if alike := functions & converting - {"matmul", "dot"}:
            sweep(name, alike, eager)
        functions -= alike
    if functions:
        sweep(name, functions, eager + traced)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(PARTS))
def test_the_sweep_in_tuned_layouts(part, monkeypatch):
    """The samples are too small to be tuned, so the thresholds come down to them."""
    for name, value in {
        "layout.TUNED_FROM": 1,
        "rules.rearrange.TUNED_FROM": 1,
        "layout._CHUNK": 2,
        "layout._LEAST_FILL": 0.5,
        # So that no other test meets these layouts.
        "pattern.hashlib": types.SimpleNamespace(sha256=lambda data: hashlib.sha256(b"low" + data)),
    }.items():
        monkeypatch.setattr(f"jnpdispatch.containers.sparse.{name}", value)
    kept = numpy.array([[1, 1, 0, 1], [0, 1, 0, 0], [1, 0, 1, 1], [1, 0, 1, 1]], bool)

    def make(values):
        return np.sparse.asarray(values * kept) if values.shape[-2:] == (4, 4) else None

    layout = make(numpy.ones((4, 4)))._pattern.layout
    assert [type(found).__name__ for found in layout.parts] == ["Diagonals", "Chunks"]
    assert layout.size > make(numpy.ones((4, 4))).nnz  # it has padding
    levels = extend.support_matrix([np.SparseArray])
    names = [n for n in NAMES if levels.get(n, {}).get("SparseArray") == "keeps structure"]
    report = check_container(
        make, sparse_oracle, checks=["jit", "vmap", "grad"], functions=names[part::PARTS]
    )
    report.assert_ok()
    assert not report.refused
    assert_left_out("untested", report.untested, names[part::PARTS], "tuned")


@pytest.mark.parametrize(
    "name",
    [
        "sparse",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in list(FULLY_CHECKED)[1:]),
    ],
)
def test_operators_and_placeholders(name):
    make, oracle, *_ = BUILT_INS[name]
    report = check_container(make, oracle, checks=["operators", "placeholders"])
    report.assert_ok()
    assert not report.refused


@pytest.fixture
def Box(scope):
    @extend.container(layer="wrapper", materialize=lambda box: box.data)
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(eq=False)
    class Box(extend.Operators):
        data: jax.Array

    return Box


def run(Box, *functions, checks=CHECKS):
    return check_container(lambda x: Box(np.asarray(x)), functions=functions, checks=checks)


def test_a_sound_type_passes_and_refusals_are_apart(Box):
    extend.refuse(Box, np.cos, remedy="Do without.")
    report = run(Box, "sin", "cos", "operator.sub")
    assert (report.right, list(report.refused), report.wrong) == (
        ["sin", "operator.sub", "placeholders"],
        ["cos"],
        {},
    )


def inner(call):
    return call.operands[0].data


@pytest.mark.parametrize(
    ("check", "handler"),
    [
        ("values", lambda call: inner(call)),
        ("values", lambda call: np.sin(inner(call)).astype("complex64")),
        ("values", lambda call: np.sin(inner(call))[None]),
        ("jit", lambda call: np.sin(numpy.asarray(inner(call)))),
        ("grad", lambda call: jax.lax.stop_gradient(np.sin(inner(call)))),
        ("vmap", lambda call: jax.pure_callback(numpy.sin, inner(call), inner(call))),
    ],
)
def test_broken_rules_are_caught(Box, check, handler):
    extend.rule(Box, np.sin)(handler)
    report = run(Box, "sin")
    assert report.wrong["sin"].startswith(check)
    with pytest.raises(AssertionError, match="1 wrong"):
        report.assert_ok()


def test_positional_only_rule_is_caught(Box):
    extend.rule(Box, np.ravel)(lambda call: call.args[0].data.ravel())
    assert run(Box, "ravel").wrong["ravel"].startswith("keywords")


def test_wrong_reflected_operator_is_caught(Box):
    Box.__rsub__ = Box.__sub__
    assert list(run(Box, "operator.sub", "operator.add").wrong) == ["operator.sub"]


def test_converting_in_unflatten_is_caught(Box):
    Box.__init__ = lambda self, data: setattr(self, "data", np.asarray(data))
    assert list(run(Box, checks=["placeholders"]).wrong) == ["placeholders"]


def test_a_factory_with_no_samples_fails():
    with pytest.raises(AssertionError, match="0 right"):
        check_container(lambda x: None).assert_ok()


def test_a_check_that_compared_nothing_is_no_pass(Box):
    extend.rule(Box, extend.ANY)(lambda call: 42)
    with pytest.raises(AttributeError, match="misspelt"):
        check_container(lambda x: Box(np.asarray(x)), lambda box: box.misspelt, functions=["sin"])
    report = run(Box, "argmax", checks=["grad", "placeholders"])
    assert (report.right, report.untested) == (["placeholders"], ["argmax"])
    with pytest.raises(AssertionError, match="1 untested"):
        report.assert_ok()


def test_a_fault_at_run_time_is_laid_to_its_own_check(Box):
    def sin(call):
        traced = isinstance(inner(call), jax.core.Tracer)
        return (
            jax.pure_callback(lambda x: 1 / 0, inner(call), inner(call))
            if traced
            else NotImplemented
        )

    extend.rule(Box, np.sin)(sin)
    assert run(Box, "sin").wrong["sin"].startswith("jit")


def test_assertions_check_structure():
    x = np.blockarray([[[1.0, 2.0], [3.0, 4.0]], [5.0, 6.0, 7.0]])
    big = np.sparse.eye(10**6)
    assert_allclose(x, x + 1e-9)
    assert_array_equal(0 * x, 0)
    assert_array_equal(np.sparse.eye(2), np.lazy.eye(2))
    assert_array_equal(big, big + 0 * np.sparse.eye(10**6, k=1))
    unequal = [
        (x[:1], x),
        (x, np.ravel(x)),
        (x, x + 1),
        (x, x.reshape(-1)),
        (big, big + np.sparse.eye(10**6, k=1)),
        (np.blockarray([1.0]), np.blockarray([[1.0, 1.0]])),
        (np.BlockMatrix.partition(np.eye(3), 1), np.BlockMatrix.partition(np.eye(3), 2)),
    ]
    for pair in unequal:
        with pytest.raises(AssertionError):
            assert_allclose(*pair)
