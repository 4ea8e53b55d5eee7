"""Rules that run as cached programs."""

import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("scope")


@pytest.fixture
def Box():
    @extend.container(layer="wrapper", materialize=lambda box: box.data)
    class Box(extend.Operators):
        def __init__(self, data):
            self.data = np.asarray(data)

        def restore(self, _, children):
            (self.data,) = children

    extend.pytree(
        Box, flatten=lambda x: ([x.data], None), restore=Box.restore, from_bytes=lambda _: None
    )
    return Box


def test_the_cache_keeps_nothing_of_the_callers():
    axes, widths, picks = [0], [[1, 0], [0, 0]], numpy.array([0])

    def results(x, axes, widths, picks):
        return np.sum(x, axis=axes), np.pad(x, widths), np.take(x, picks, 0)

    for make in np.sparse.asarray, lambda values: np.blockarray([values]):
        results(make(numpy.ones((2, 2), "int32")), axes, widths, picks)
    axes[0], widths[0][0], picks[0] = 1, 3, 1
    values = numpy.arange(1, 5, dtype="float32").reshape(2, 2)  # another dtype is traced again
    fresh = [0], [[1, 0], [0, 0]], numpy.array([0])
    assert_same(results(np.sparse.asarray(values), *fresh), results(values, *fresh))
    assert_same([x[0] for x in results(np.blockarray([values]), *fresh)], results(values, *fresh))


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError, IndexError, np.DispatchError])
def test_a_faulty_rule_runs_once_and_raises(Box, error):
    runs = []

    def rule(call):
        runs.append(call)
        if len(runs) == 1:
            raise error("the fault")
        return 0

    extend.rule(Box, np.sin)(extend.compiled(rule))
    with pytest.raises(error, match="the fault"):
        np.sin(Box(1.0))
    assert len(runs) == 1


@pytest.mark.devices(2)
def test_what_cannot_be_compiled_runs_once_directly(Box):
    traced = []

    def rule(call):
        traced.append(isinstance(call.operands[0].data, jax.core.Tracer))
        return call.operands[0].data

    extend.rule(Box, np.add, np.sum)(extend.compiled(rule))
    apart = [Box(jax.device_put(1.0, device)) for device in jax.devices()[:2]]
    np.add(*apart), np.add(Box(1.0), object()), np.sum(Box(1.0), axis=print), np.add(apart[1], 1)
    assert traced == [False, False, False, True]


def test_a_rule_that_needs_values_must_say_so(Box):
    runs = []

    def rule(call):
        runs.append(call.name)
        return call.map(lambda box: box.data)

    extend.rule(Box, np.nonzero, np.argwhere)(
        extend.compiled(rule, when=lambda c: c.name != "nonzero")
    )
    assert np.nonzero(Box([0, 0, 1]))[0].tolist() == [2]
    with pytest.raises(jax.errors.ConcretizationTypeError):
        np.argwhere(Box([0, 0, 1]))
    assert runs == ["nonzero", "argwhere"]


@pytest.mark.parametrize(
    "f",
    [
        np.where,
        lambda x: np.unique(x, axis=0),
        lambda x: np.repeat(x, np.array([1, 0, 2]), 0),
        lambda x: np.choose(x, [np.ones(3), np.zeros(3)]),
        lambda x: np.einsum(x, [0], [0]),
        lambda x: np.split(x, np.array([1])),
        lambda x: np.delete(x, np.array([1]), 0),
        lambda x: np.ravel_multi_index((x, x), (2, 2)),
    ],
)
def test_functions_that_need_the_values_of_blocks(f):
    x = np.array([1, 0, 1])
    assert_same(f(np.blockarray([x])), jax.tree.map(np.ravel, f(x)))


def test_a_users_function_of_blocks_runs_once_on_their_values():
    runs = []

    @extend.dispatchable(family=extend.ELEMENTWISE)
    def clipped(x):
        runs.append(x)
        return x if x.max() < 2 else 0 * x

    assert [b.tolist() for b in clipped(np.blockarray([[1.0], [3.0]]))] == [[1], [0]]
    assert len(runs) == 2


def test_results_may_mix_arrays_and_constants(Box):
    runs = []
    rule = extend.compiled(lambda call: runs.append(1) or ("a", call.operands[0].data, 3))
    extend.rule(Box, np.sin)(rule)
    assert [np.sin(Box(k)) for k in (1.0, 2.0)] == [("a", 1, 3), ("a", 2, 3)]
    assert len(runs) == 1


@pytest.mark.devices(4)
def test_blocks_on_different_devices_under_eager_transforms():
    x = np.ones(((2, 1), (2, 3)), device=tuple(jax.devices()[1:3]))
    for y in jax.vmap(np.square)(2 * x), jax.jvp(np.square, (2 * x,), (x,))[1]:
        assert np.all(y == 4)


def test_a_subclass_of_a_pytree_is_one_too(Box):
    Child = type("Child", (Box,), {})
    exported = jax.export.export(jax.jit(lambda box: box))(Child([1.0]))
    result = jax.export.deserialize(exported.serialize()).call(Child([2.0]))
    assert (type(result), result.data.tolist()) == (Child, [2])


def test_options(Box):
    extend.rule(Box, np.var)(lambda call: call.options)
    options = np.var(Box(1.0), (-1, 0), keepdims=True)
    assert (options.axis, options.all_axes(3), options.keepdims) == ((-1, 0), (2, 0), True)
    assert (options.dtype, options.k, np.var(Box(1.0), -2).one_axis(3)) == (None, None, 1)
    with pytest.raises(AttributeError, match=r"call.get\('axsi'\)"):
        _ = options.axsi


def test_a_users_function_may_take_an_integer_as_a_length():
    @extend.dispatchable(family=extend.REARRANGEMENT)
    def extended(x, count):
        return np.concatenate([x[:count], np.zeros(count)])

    assert [b.tolist() for b in extended(np.blockarray([[1.0, 2], [3.0]]), 1)] == [[1, 0], [3, 0]]


def test_a_remembered_abstract_result_fits_each_size(scope):
    class Shaped(extend.Operators):
        dtype = numpy.dtype("int8")

        def __init__(self, *shape):
            self.shape = shape

    extend.container(Shaped)
    extend.rule(Shaped, "matmul", "vdot", "argmax")(lambda call: call.abstract().shape)
    for m, n in (2, 3), (3, 2), (7, 7), (1, 9), (0, 4), (10**5, 6):
        assert np.matmul(Shaped(5, m, n), numpy.ones((n, 8))) == (5, m, 8)
        assert np.vdot(Shaped(m, n), Shaped(m * n)) == ()
        with pytest.raises(TypeError, match=rf"\({n},\) and \({n + 1},\)"):
            np.matmul(Shaped(m, n), Shaped(n + 1))
    assert np.argmax(Shaped(2, 3, 4, 5, 6), keepdims=True) == (1,) * 5
