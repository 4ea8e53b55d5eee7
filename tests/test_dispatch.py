"""The six steps of dispatch, and registration."""

import dataclasses
import sys
import threading
import types
import warnings

import jax
import jax.numpy as jnp
import numpy
import pint
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.extend import Dense, RegistrationError
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("scope")


def new_type(name="Box", **declaration):
    cls = dataclasses.make_dataclass(name, ["data"], bases=(extend.Operators,), eq=False)
    return extend.container(jax.tree_util.register_dataclass(cls), **declaration)


def unbox(x):
    return x.data


def test_signature_runs_under_jit_and_by_keyword():
    Box = new_type()
    np.dot.register(Box, Dense)(lambda a, b, **options: (a.data + b, options))
    box = Box(np.ones(2))
    assert jax.jit(lambda a, b: np.dot(a, b)[0])(box, np.ones(2)).tolist() == [2, 2]
    for other in 1, numpy.float32(1), numpy.ones(2):
        result, options = np.dot(b=other, precision="high", a=box)
        assert (result.tolist(), options) == ([2, 2], {"precision": "high"})


def test_signature_gets_later_arguments_by_keyword():
    Box = new_type()
    np.sum.register(Box)(lambda a, **options: options)
    np.clip.register(Box)(lambda a, **options: options)
    np.concatenate.register([(Box, Dense)])(lambda arrays, **options: (len(arrays), options))
    np.einsum.register(Box, Dense)(lambda subscripts, a, b: subscripts)
    assert np.sum(Box(1), 0, where=True) == {"axis": 0, "where": True}
    assert np.clip(Box(1), None, 2) == {"min": None, "max": 2}
    assert np.concatenate([Box(1)] * 3, 1) == (3, {"axis": 1})
    assert np.einsum("i,i", Box(1), 2) == "i,i"


def test_order_of_steps():
    Box, seen = new_type(layer="wrapper", materialize=unbox), []

    def passing(label):
        return lambda *_: seen.append(label) or NotImplemented

    extend.rule(Box, extend.ANY)(passing("any"))
    extend.rule(Box, extend.ELEMENTWISE)(passing("family"))
    extend.rule(Box, extend.ZERO_PRESERVING_UNARY)(passing("trait"))
    extend.rule(Box, np.absolute)(passing("function"))
    np.absolute.register(Box)(passing("signature"))
    with pytest.warns(np.DensifyWarning, match="loses its meaning"):
        assert np.abs(Box(-2.0)) == 2
    assert seen == ["signature", "function", "trait", "family", "any"]
    lines = np.explain(np.abs, Box(1)).splitlines()
    assert lines[0] == "np.abs(Box)"
    for line, word in zip(lines[1:], [*seen[:-1], "any function", "materialize"], strict=True):
        assert word in line
    assert "no container" in np.explain(np.abs, 1)


def test_outermost_layer_owns_the_call():
    layers = ["storage", "lazy", "wrapper", "collection"]
    boxes = [new_type(layer=layer) for layer in layers]
    for Box, layer in zip(boxes, layers, strict=True):
        extend.rule(Box, np.add)(lambda call, layer=layer: layer)
    for i in range(1, 4):
        assert boxes[i](1) + boxes[i - 1](1) == boxes[0](1) + boxes[i](1) == layers[i]


def test_unrelated_types_of_one_layer():
    Left, Right = new_type("Left"), new_type("Right")
    with pytest.raises(np.DispatchError, match=r"ambiguous.*@np.add.register\(Left, Right\)"):
        Left(1) + Right(1)
    np.add.register(Left, Right)(lambda a, b: "settled")
    assert Left(1) + Right(1) == "settled"


def test_ambiguous_signatures():
    Box = new_type()
    np.add.register(Box, object)(lambda a, b: "left")
    np.add.register(object, Box)(lambda a, b: "right")
    assert (Box(1) + 1, 1 + Box(1)) == ("left", "right")
    with pytest.raises(np.DispatchError, match=r"ambiguous.*register\(Box, Box\)"):
        Box(1) + Box(1)


def test_subclass_dispatches_as_nearest_parent():
    Box = new_type()
    Child = type("Child", (Box,), {})
    Grandchild = type("Grandchild", (Child,), {})
    extend.rule(Box, np.sin, np.cos)(lambda call: "parent")
    extend.rule(Child, np.sin)(lambda call: "child")
    assert [np.sin(Box(1)), np.sin(Grandchild(1)), np.cos(Grandchild(1))] == [
        "parent",
        "child",
        "parent",
    ]


def test_unsupported_function_names_the_remedy():
    Box = new_type()
    with pytest.raises(
        np.DispatchError, match=r"np.linalg.det\(Box\).*extend.rule\(Box, np.linalg.det\)"
    ):
        np.linalg.det(Box(1))
    with pytest.raises(np.DispatchError, match="materialize="):
        np.to_dense(Box(1))


def test_a_container_never_reaches_jnp():
    box = new_type()(1)
    calls = [
        lambda: np.sum(np.ones(2), where=box),
        lambda: np.sum(np.ones(2), axis=(box,)),
        lambda: np.arange(box),
        lambda: np.block([[1, [box]]]),
        lambda: np.pad(np.ones(2), 1, constant_values=box),
        lambda: np.add.reduce(box),
    ]
    for call in calls:
        with pytest.raises(np.DispatchError):
            call()


def test_conversion_through_coo():
    Point = new_type(layer="lazy", to_coo=lambda p: (np.ones(1), ([p.data], [p.data]), (3, 3)))
    result = Point(1) + np.sparse.eye(3)
    assert isinstance(result, np.SparseArray)
    assert result.values.tolist() == [1, 2, 1]


class TestDensifyPolicy:
    def test_warns_at_the_caller(self):
        with pytest.warns(np.DensifyWarning, match=r"np.cos\(SparseArray\).*to_dense") as caught:
            np.cos(np.sparse.eye(3))
        assert caught[0].filename == __file__

    def test_a_dense_operand_of_the_same_size_excuses_it(self, never_densify):
        assert_same(np.sparse.eye(3) + np.ones((3, 3)), np.eye(3) + 1)
        with pytest.raises(np.DensifyError):
            np.sparse.eye(3) + np.ones(3)

    def test_limit(self):
        with np.options(densify="allow"), pytest.raises(np.DensifyError, match="densify_limit"):
            np.cos(np.sparse.eye(10**6))
        with np.options(densify_limit=8):
            with pytest.raises(np.DensifyError):
                np.cos(np.lazy.eye(3))
            assert np.cos(np.ArrayView(np.ones(9))[:5]).shape == (5,)
            assert np.to_dense(np.lazy.eye(3)).shape == (3, 3)

    def test_options_are_in_the_cache_key_of_jit(self):
        f, A = jax.jit(np.cos), np.sparse.eye(2)
        with np.options(densify="allow"):
            f(A)
        with np.options(densify="raise"), pytest.raises(np.DensifyError):
            f(A)

    def test_global_and_per_thread(self):
        seen = []
        np.set_options(densify="raise")
        try:
            with np.options(densify="allow"):
                thread = threading.Thread(target=lambda: seen.append(np.get_options()["densify"]))
                thread.start()
                thread.join()
                seen.append(np.get_options()["densify"])
        finally:
            np.set_options(densify="warn")
        assert seen == ["raise", "allow"]

    def test_bad_options_change_nothing(self):
        with pytest.raises(ValueError, match="densify_limit"):
            np.set_options(densify="allow", densify_limit=-1)
        assert np.get_options() == {
            "densify": "warn",
            "densify_limit": 2**28,
            "native": True,
            "kernels": "auto",
        }

    def test_queries_do_not_densify(self, never_densify):
        box = new_type(materialize=lambda b: np.diag(b.data))(np.ones(10**6))
        assert (box.shape, box.dtype, np.ndim(box), np.size(box), np.iscomplexobj(box)) == (
            (10**6,) * 2,
            np.ones(1).dtype,
            2,
            10**12,
            False,
        )


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda Box: extend.container(3), "not a class"),
        (lambda Box: extend.container(numpy.ndarray), "cannot be a container"),
        (lambda Box: extend.container(Box), "already a container"),
        (lambda Box: extend.container(type("T", (), {}), layer="outer"), "layer must be"),
        (lambda Box: np.add.register(Box, 3), "not a class"),
        (lambda Box: np.add.register(Box, jax.Array), "extend.Dense"),
        (lambda Box: np.add.register(Box), "arity"),
        (lambda Box: np.sin.register(Box, Box), "arity"),
        (lambda Box: np.add.register(Box, Box)(lambda a: a), "arity"),
        (lambda Box: np.add.register(Dense, Dense), "needs a container"),
        (lambda Box: np.sin.register(dict), "not a container"),
        (lambda Box: [f.register(Box)(abs) for f in (np.abs, np.absolute)], "already has"),
        (lambda Box: [extend.rule(Box, np.sin)(abs) for _ in "ab"], "replace=True"),
        (lambda Box: extend.rule(Box, jnp.sin), "not jnp.sin"),
        (
            lambda Box: extend.rule(Box, extend.HOMOGENEOUS, extend.ZERO_PRESERVING_UNARY)(abs),
            "overlap.*absolute",
        ),
        (lambda Box: extend.derive(Box, np.sin), "Nothing derives"),
    ],
)
def test_wrong_registrations_fail_at_once(register, message):
    with pytest.raises(RegistrationError, match=message):
        register(new_type())


def test_failed_registration_changes_nothing():
    Box = new_type()
    extend.rule(Box, np.sin)(lambda call: "first")
    with pytest.raises(RegistrationError):
        extend.rule(Box, np.cos, np.sin)(lambda call: "second")
    with pytest.raises(np.DispatchError):
        np.cos(Box(1))
    extend.rule(Box, np.sin, replace=True)(lambda call: "third")
    assert np.sin(Box(1)) == "third"


def test_scope_undoes_registrations():
    class Foreign:
        pass

    assert np.isscalar(Foreign()) is False
    with extend.scope():
        extend.container(Foreign)
        extend.rule(Foreign, np.isscalar)(lambda call: "mine")
        assert np.isscalar(Foreign()) == "mine"
    assert np.isscalar(Foreign()) is False
    assert "Foreign" not in np.isscalar.__doc__


def test_dotted_name_imports_nothing(monkeypatch):
    extend.container("not_yet.inner.Thing", layer="wrapper", materialize=lambda thing: np.ones(2))
    np.add.register("not_yet.inner.Thing", Dense)(lambda a, b: "added")
    assert np.add(1, 1) == 2
    module = types.ModuleType("not_yet.inner")
    module.Thing = type("Thing", (), {})
    monkeypatch.setitem(sys.modules, "not_yet.inner", module)
    with np.options(densify="allow"):
        assert (np.add(module.Thing(), 1), np.sum(module.Thing())) == ("added", 2)


def test_threads_never_see_a_stale_handler():
    boxes, published, faults = [type(f"T{i}", (), {}) for i in range(12)], [], []
    done = threading.Event()

    def call():
        while not done.is_set():
            for cls in boxes:
                np.isscalar(cls())  # so that it is cached as plain until it is registered
            if published:
                cls, version = published[-1]
                try:
                    if np.sin(cls()) < version:
                        faults.append("stale")
                except Exception as error:
                    faults.append(error)
            done.wait(1e-4)

    threads = [threading.Thread(target=call) for _ in range(8)]
    for thread in threads:
        thread.start()
    try:
        for cls in boxes:
            extend.container(cls, materialize=lambda x: np.zeros(1))
            for version in range(4):
                np.sin.register(cls, replace=True)(lambda x, version=version: version)
                published.append((cls, version))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert faults == []


def test_forwarding_to_pint():
    units = pint.UnitRegistry()
    extend.forward_to_numpy("pint.Quantity")
    length = units.Quantity(numpy.array([3.0, 4.0]), "m")
    assert np.sum(length) == units.Quantity(7.0, "m")
    assert np.linalg.norm(length) == units.Quantity(5.0, "m")
    assert np.add(length, units.Quantity(100.0, "cm")).magnitude.tolist() == [4, 5]
    assert np.concatenate([length, length]).units == units.m
    assert np.square(np.blockarray([length]))[0].units == units.m**2
    with pytest.raises(pint.DimensionalityError):
        np.add(length, units.Quantity(1.0, "s"))
    with pytest.raises(np.DispatchError, match="fft"):
        np.fft.fft(length)


def test_dispatchable():
    @extend.dispatchable(family=extend.ELEMENTWISE, traits=(extend.ZERO_PRESERVING_UNARY,))
    def shrink(x, by=0.5):
        """Soft thresholding."""
        return jnp.sign(x) * jnp.maximum(jnp.abs(x) - by, 0)

    assert shrink(2.0) == 1.5
    assert shrink(np.blockarray([[2.0], [[-1.0]]]), by=0.25)[1].tolist() == [[-0.75]]
    assert shrink(np.sparse.eye(3)).values.tolist() == [0.5] * 3
    assert shrink.__doc__.startswith("Soft thresholding.")


def test_functions_of_one_name_do_not_share_handlers():
    def scaling(factor):
        return extend.dispatchable(lambda x: factor * x, family=extend.ELEMENTWISE)

    source = types.ModuleType("theirs")
    source.double = lambda x: 2 * x
    x = np.blockarray([[1.0]])
    for first, second in (scaling(2), scaling(2)), [extend.mirror(source).double for _ in "ab"]:
        first.register(np.SparseArray)(lambda x: "signature")
        extend.rule(np.BlockArray, first)(lambda call: "rule")
        extend.claim(first, parameter="x", when=lambda x: x == "?")(lambda call: "claim")
        assert (first(np.sparse.eye(1)), first(x), first("?")) == ("signature", "rule", "claim")
        with np.options(densify="allow"):
            assert (np.sum(second(np.sparse.eye(1))), second("?")) == (2, "??")
        assert "rule" not in np.explain(second, x).replace("the rule of", "")


def test_a_users_module_with_the_name_of_one_of_ours():
    def norm(x):
        return "theirs"

    norm.__module__, norm.__qualname__ = "linalg", "norm"
    assert extend.dispatchable(norm)(np.lazy.eye(4)) == "theirs"
    assert numpy.linalg.norm(np.lazy.eye(4)) == 2


class TestOperators:
    x = property(lambda self: np.blockarray([[1.0, 2.0], [3.0]]))

    def test_numpy_goes_to_the_table(self):
        assert_same(numpy.sin(self.x), np.sin(self.x))
        assert numpy.sum(self.x) == numpy.add.reduce(self.x, axis=None) == 6
        assert_same(numpy.linalg.norm(self.x), np.sqrt(14.0))
        assert_same(numpy.clip(self.x, a_min=2, a_max=2), 0 * self.x + 2)
        with pytest.raises(np.DispatchError, match="to_dense"):
            numpy.copyto(numpy.ones(3), self.x)

    def test_out_is_refused(self):
        target = numpy.ones(1)
        with pytest.raises(TypeError, match="out="):
            target += self.x
        with pytest.raises(TypeError, match="out="):
            np.sum(self.x, out=target)
        assert target == 1

    def test_unknown_operands_get_their_turn(self):
        class Other:
            def __rpow__(self, _):
                return "theirs"

        assert self.x ** Other() == "theirs"
        with pytest.raises(TypeError):
            _ = self.x == [1, 2]

    @pytest.mark.parametrize(
        "convert", [numpy.asarray, jnp.asarray, jnp.array, jnp.sin, lambda x: np.r_[x, x]]
    )
    def test_no_implicit_conversion(self, convert):
        for x in self.x, np.blockarray([[1.0], [2.0]]), np.sparse.eye(2), np.lazy.eye(2):
            with pytest.raises(TypeError), warnings.catch_warnings(action="ignore"):
                convert(x)

    def test_truth(self):
        with pytest.raises(ValueError, match="ambiguous"):
            bool(self.x > 100)
        assert bool(np.sparse.eye(1)) and not np.blockarray([[0.0]])

    def test_queries(self):
        for x in self.x, np.sparse.eye(2), np.lazy.eye(2):
            assert np.array_repr(x) == np.array_str(x) == repr(x)
            assert np.can_cast(x, "float64") and not np.can_cast(x, "int8")
            assert type(np.asarray(x)) is type(np.array(x)) is type(np.empty_like(x)) is type(x)
        assert np.einsum_path("ij,jk", np.sparse.eye(2), np.eye(2))[0] == [(0, 1)]
