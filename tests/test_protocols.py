"""Containers behave as a ``jax.Array`` does towards Python, NumPy and JAX's flags."""

import contextlib
import io
import operator

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.lib.stride_tricks import sliding_window_view
from tests.helpers import assert_same

MATRICES = {
    "sparse": lambda: np.sparse.asarray([[1.0, 2.0], [0.0, 3.0]]),
    "view": lambda: np.ArrayView(np.arange(6.0)).reshape(2, 3)[:, 1:],
    "windows": lambda: sliding_window_view(np.arange(3.0), 2),
    "lazy": lambda: 2 * np.lazy.tri(2),
    "block_matrix": lambda: np.BlockMatrix([[np.ones((1, 1)), None], [None, np.ones((1, 1))]]),
}


@pytest.fixture(params=MATRICES)
def x(request):
    return MATRICES[request.param]()


@contextlib.contextmanager
def looking_for_nans():
    with jax.debug_nans(True), jax.disable_jit():
        yield


@pytest.mark.parametrize(
    ("flag", "spread"),
    [
        (jax.checking_leaks, np.var),
        (looking_for_nans, np.var),
        (lambda: jax.transfer_guard("disallow"), np.sum),  # jnp.var itself moves its ddof
    ],
    ids=["leaks", "nans", "transfers"],
)
def test_debugging_flags(x, flag, spread, scope):
    def results(x):
        return x @ v, spread(x, 0), x**2, np.mean(x), np.nanargmax(x), x + x

    v, dense = np.ones(2), np.to_dense(x)
    with flag():
        found, expected = results(x), results(dense)
    assert_same(found, expected)


def test_a_variance_with_no_freedom_left_is_nan(x):
    for y in x, np.blockarray([x, x])[:1]:
        assert np.isnan(np.var(y, ddof=4)) and np.isnan(np.std(y, correction=9))


class Other:
    def __array_function__(self, *_):
        return "theirs"

    def __array_ufunc__(self, *_):
        return "theirs"


def test_other_types_get_their_turn_in_numpy(x):
    for other in Other(), numpy.ones(2).view(type("WithUnits", (Other, numpy.ndarray), {})):
        assert numpy.concatenate([x, other]) == numpy.add(x, other) == "theirs"


def test_scalars_index_and_format():
    for three in np.sparse.asarray(3), np.ArrayView(np.arange(5))[3], np.lazy.full((), 3):
        assert (operator.index(three), "abcd"[three], f"{three * 0.5:.2f}") == (3, "d", "1.50")
        for bad in three * 0.5, np.broadcast_to(three, 2):
            with pytest.raises(TypeError):
                operator.index(bad)


def test_printing(x):
    assert str(x) == f"{x}" == str(np.to_dense(x)) != repr(x)
    with numpy.printoptions(threshold=3):
        assert str(x) == repr(x)
    shown = []
    jax.jit(lambda y: shown.extend([str(y), str(x)]))(x)
    assert shown == [repr(x), str(x)]
    placeholders = jax.tree.map(lambda _: object(), x)
    assert str(placeholders) == repr(placeholders)
    assert "object" in repr(placeholders)


def test_printing_blocks():
    x = np.blockarray([[[1.0, 2.0], [3.0, 4.0]], np.sparse.asarray([5, 0])])
    assert str(x) == "BlockArray([[[1. 2.]\n             [3. 4.]],\n            [5 0]])"
    assert str(np.blockarray([np.lazy.eye(10**6)])).startswith("BlockArray([LazyArray(")


def test_methods_that_no_function_mirrors(x):
    dense = np.to_dense(x)
    with np.options(densify="allow"):
        assert_same((x.view("int32"), x.byteswap().byteswap()), (dense.view("int32"), dense))
        assert (x.tolist(), x.tobytes()) == (dense.tolist(), dense.tobytes())
    assert (x.devices(), x.is_deleted()) == (dense.devices(), False)
    assert x.block_until_ready().is_ready()
    with pytest.raises(np.DensifyError, match=r"x.tolist\(SparseArray\)"):
        np.sparse.eye(10**6).tolist()


def test_numpy_functions_that_jax_lacks_read_a_view():
    v, text, out = np.ArrayView(np.arange(6.0))[::-2], io.StringIO(), numpy.zeros(3)
    numpy.savetxt(text, v, "%d")
    numpy.copyto(out, v)
    assert (text.getvalue(), out.tolist()) == ("5\n3\n1\n", [5, 3, 1])
    assert numpy.array2string(a=v) == "[5. 3. 1.]"
    with pytest.raises(ValueError, match="read-only"):
        numpy.copyto(v, out)


def test_a_namesake_from_another_library(scope):
    theirs = type("BlockArray", (), {"__module__": "scico.numpy"})()
    x = np.blockarray([[1.0]])
    message = r"scico.numpy.BlockArray is not a jnpdispatch.BlockArray.*BlockArray\(x\)"
    for use in operator.add, operator.eq, np.vdot, lambda a, b: b * a:
        with pytest.raises(np.DispatchError, match=message):
            use(x, theirs)
    np.add.register(np.BlockArray, extend.Dense)(lambda a, b: "settled")
    assert x + theirs == "settled"


@pytest.mark.parametrize(
    "make",
    [np.blockarray, np.BlockMatrix, lambda d: np.BlockMatrix([d]), lambda d: np.blockarray(set(d))],
)
def test_a_mapping_is_not_a_sequence_of_blocks(make):
    with pytest.raises(TypeError, match="takes a sequence of blocks"):
        make({0: np.eye(2), 1: np.eye(2)})


@pytest.mark.parametrize("kind", [np.sparse.asarray, np.sparse.DynamicArray, np.ArrayView])
@pytest.mark.parametrize("mask_kind", [np.sparse.asarray, np.ArrayView])
@pytest.mark.parametrize("value", [False, True])
def test_a_mask_with_no_axes(kind, mask_kind, value):
    def select(x, mask):
        return x[mask], x[1, mask], x.at[mask].set(2)

    dense, mask = jnp.arange(6.0).reshape(2, 3), jnp.array(value)
    with np.options(densify="allow"):
        assert_same(select(kind(dense), mask_kind(mask)), select(dense, mask))
