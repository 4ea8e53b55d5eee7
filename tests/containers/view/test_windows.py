import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch.lib.stride_tricks import sliding_window_view
from tests.helpers import assert_same, holey, temporaries

WINDOW = (-2, -1)
KERNEL = numpy.arange(15, dtype="float32").reshape(3, 5) / 7 - 1

OPERATIONS = {
    **{
        name: lambda w, name=name: getattr(np, name)(w, WINDOW)
        for name in ["sum", "mean", "max", "min", "prod", "var", "std"]
    },
    "truth": lambda w: (np.any(w > 3, WINDOW) + 2 * np.all(w > -4, WINDOW)) * w[..., 0, 0],
    "more axes": lambda w: np.max(w, (0, 2, 3), keepdims=True),
    "elementwise": lambda w: np.sum(np.abs(w - 1) ** 2, WINDOW),
    "einsum": lambda w: np.einsum("ijkl,kl->ji", w, KERNEL),
    "tensordot": lambda w: np.tensordot(w, np.stack([KERNEL, -KERNEL], -1)),
    "matmul": lambda w: w[:, :, 0] @ KERNEL[0],
    "two views": lambda w: np.einsum("ijkl,ijkl->ij", w, w),
}


def gathered(x, window):
    return x.ravel()[
        numpy.lib.stride_tricks.sliding_window_view(numpy.arange(x.size).reshape(x.shape), window)
    ]


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name, step, rng):
    image = holey(rng, (9, 12), 1)  # with ties

    def through(windows):
        def loss(x):
            y = OPERATIONS[name](windows(x, (3, 5))[::step, ::step])
            return np.vdot(y, np.cos(np.arange(y.size))), y

        return jax.value_and_grad(loss, has_aux=True)

    (_, expected), gradient = jax.jit(through(gathered))(image)
    with np.options(densify_limit=2 * image.nbytes):
        assert_same(
            OPERATIONS[name](sliding_window_view(image, (3, 5))[::step, ::step]), expected, 1e-4
        )
        assert_same(jax.jit(through(sliding_window_view))(image)[1], gradient, 1e-4)


@pytest.mark.parametrize("name", ["mean", "max", "var", "einsum"])
def test_windows_are_never_stored(name):
    image = np.ones((256, 256), "float32")

    def f(x):
        windows = sliding_window_view(x, (8, 8))
        return (
            np.einsum("ijkl,kl", windows, x[:8, :8])
            if name == "einsum"
            else getattr(np, name)(windows, WINDOW)
        )

    assert temporaries(f, image) <= (6 if name == "var" else 3) * image.nbytes
    assert temporaries(jax.grad(lambda x: np.sum(f(x) ** 2)), image) <= 24 * image.nbytes


def test_long_windows(rng):
    signal, kernel = holey(rng, 700, 1), holey(rng, 301, 1)
    ours, theirs = (
        sliding_window_view(signal, 301),
        numpy.lib.stride_tricks.sliding_window_view(signal, 301),
    )
    with np.options(densify_limit=signal.nbytes):
        assert_same(
            (ours @ kernel, ours.min(1), ours.std(1, ddof=1)),
            (theirs @ kernel, theirs.min(1), theirs.std(1, ddof=1)),
        )
        assert_same(jax.grad(lambda k: np.sum(ours @ k))(kernel), theirs.sum(0))


def test_accuracy(rng):
    signal = (1e4 + rng.standard_normal(60)).astype("float32")
    signal[[10, 30, 50]] = numpy.nan, 1e15, numpy.inf
    exact = numpy.lib.stride_tricks.sliding_window_view(signal.astype(float), 6)
    with numpy.errstate(invalid="ignore"):
        for name in "sum", "max", "var":
            assert_same(
                getattr(sliding_window_view(signal, 6), name)(-1),
                getattr(exact, name)(-1).astype("float32"),
            )


def test_unread_elements_do_not_spoil_gradients():
    gradient = jax.grad(lambda x: np.sum(np.log(sliding_window_view(x, 3)[1:])))(
        np.array([0.0, 1, 1, 1, 1, 1])
    )
    assert gradient.tolist() == [0, 1, 2, 3, 2, 1]


@pytest.mark.quick
def test_overlap_add():
    for dtype in "float32", "int32":
        assert sliding_window_view(np.zeros(5, dtype), 3).at[...].add(1).base.tolist() == [
            1,
            2,
            3,
            2,
            1,
        ]
