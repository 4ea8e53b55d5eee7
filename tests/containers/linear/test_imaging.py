"""Selections, banks, reflecting edges and weights, against SciPy and NumPy's indexing."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.ndimage
import scipy.sparse.linalg

import jnpdispatch as np
from tests.containers.linear.test_structured import assert_is, close, draw, saved
from tests.solvers.expressions import DENSE, LAZY, matrix_of, scipy_convolve

pytestmark = pytest.mark.usefixtures("never_densify")
L = np.lazy
GRID = 3, 4, 5
MASK = numpy.arange(60).reshape(GRID) % 7 < 3


@pytest.mark.parametrize(
    "index",
    [
        numpy.s_[::2],
        numpy.s_[..., 1::2],
        numpy.s_[::-1, -1, None, 4:0:-3],
        numpy.s_[1, 2, 3],
        numpy.s_[2:2],
        numpy.s_[:, numpy.array([3, 0, 0, -1])],
        numpy.s_[numpy.array([[0], [2]]), :, numpy.array([1, 4])],
        numpy.s_[:, MASK[0]],
        MASK,
        jnp.asarray(MASK[:, 0, 0]),
    ],
)
def test_select_is_numpys_indexing(index, rng):
    x, a = draw(rng, GRID), L.select(GRID, index)
    close(a @ x, x[index])
    assert_is(a, dense := matrix_of(lambda x: x[index], GRID))
    weights = draw(rng, a.shape[:1], is_complex=True)
    close(np.linalg.solve(a.T @ a + L.eye(60), x).ravel(), x.ravel() / (1 + dense.sum(0)))
    close(np.diagonal(a.T @ L.diag(weights) @ a), weights @ dense)


@pytest.mark.parametrize(
    ("shape", "taps"), [((7,), (4,)), ((5, 6), (3, 2)), ((3, 4), (5, 4)), ((11, 12), (11, 10))]
)
def test_reflecting_edges_are_ndimages(shape, taps, rng):
    kernel = draw(rng, taps, is_complex=len(shape) == 1)
    dense = matrix_of(lambda x: scipy.ndimage.convolve(x, kernel, mode="reflect"), shape)
    assert_is(L.convolve(kernel, shape, "reflect"), dense)


@pytest.mark.parametrize("mode", ["full", "same", "valid", "wrap", "reflect"])
@pytest.mark.parametrize(
    ("channels", "taps"), [((2, 3), (3, 2)), ((9, 10), (2, 3)), ((2, 2), (1, 1))], ids=str
)
def test_a_bank_sums_convolutions(mode, channels, taps, rng):
    kernels, x = draw(rng, channels + taps, channels == (2, 3)), draw(rng, (channels[1], 4, 3))

    def by_scipy(x):
        return numpy.array([sum(map(scipy_convolve, x, row, [mode] * len(x))) for row in kernels])

    a = L.filter_bank(kernels, (4, 3), mode)
    close(a @ x, by_scipy(x))
    assert_is(a, matrix_of(by_scipy, x.shape))


def test_padded_differences_and_broadcast_weights(rng):
    x, d = draw(rng, GRID), draw(rng, (4, 1), is_complex=True)
    assert (L.diff(GRID, pad=True) @ x).shape == (GRID,) * 3
    assert_is(L.diff(GRID, pad=True), DENSE.diff(GRID, pad=True))
    close(L.diag(d, GRID) @ x, d * x)
    assert_is(L.diag(d, GRID), DENSE.diag(d, GRID))


@pytest.mark.parametrize("options", [{}, {"wrap": True}, {"pad": True}], ids=str)
def test_second_differences_inside_a_solve(options, rng):
    d, dense = (x.diff((1, 2, 5), **options) for x in (LAZY, DENSE))
    columns = draw(rng, (10, 3))
    close((d.T @ d)._simplified().times(jnp.asarray(columns)), dense.T @ dense @ columns)


MAKERS = {
    "wrap": lambda L, k: L.convolve(k, (5, 4), "wrap"),
    "full": lambda L, k: L.convolve(k, (5, 4), "full"),
    "reflect": lambda L, k: L.convolve(k, (5, 4), "reflect"),
    "few taps": lambda L, k: L.convolve(k[:2, :2], (5, 4), "valid"),
    "bank": lambda L, k: L.filter_bank(k.reshape(2, 2, 3), (10,), "reflect"),
    "weights": lambda L, k: L.select((5, 4), numpy.s_[::2]) @ L.diag(k[:, 0], (5, 4)),
}


@pytest.mark.parametrize("name", MAKERS)
def test_every_transform(name, rng):
    kernels, x = draw(rng, (2, 4, 3), is_complex=name in ("full", "bank")), draw(rng, (2, 20))

    def results(library):
        def loss(kernel, x):
            a = MAKERS[name](library, kernel)
            return (abs(a.conj().T @ (a @ x)) ** 2).sum() / 100

        slopes = jax.grad(loss, (0, 1))
        return (
            jax.vmap(slopes)(kernels, x),
            jax.vmap(slopes, (0, None))(kernels, x[0]),
            jax.vmap(slopes, (None, 0))(kernels[0], x),
            jax.jvp(slopes, (kernels[0], x[0]), (kernels[1], x[1])),
        )

    jax.tree.map(close, *(jax.jit(results, static_argnums=0)(Named(x)) for x in (LAZY, DENSE)))


class Named:
    """A set of constructors with a hash."""

    def __init__(self, library):
        self.__dict__ = vars(library)


def test_a_convolution_inside_the_transforms_of_programs(rng):
    kernel, x = draw(rng, (3, 2)), draw(rng, (20,))
    for mode in "wrap", "full":
        dense = DENSE.convolve(kernel, (5, 4), mode)

        def product(x, kernel=kernel, mode=mode):
            return L.convolve(kernel, (5, 4), mode) @ x

        close(np.to_dense(np.LinearMap(product, 20).T), dense.T)
        jacobian = np.sparse.jacobian(product)(x)
        assert jacobian.nnz == numpy.count_nonzero(dense)
        close(np.to_dense(jacobian), dense)
        of_kernel = np.sparse.jacobian(lambda k, f=product: f(x, k.reshape(3, 2)))(kernel.ravel())
        close(of_kernel @ kernel.ravel(), dense @ x)


def test_files_and_pickles(rng):
    kernel = draw(rng, (4, 3))
    maps = [make(LAZY, kernel) for make in MAKERS.values()]
    for a in *maps, L.select(GRID, MASK), np.real(L.fft(4)):
        for kept in np.load(io.BytesIO(saved(a))), pickle.loads(pickle.dumps(a)):
            assert jax.tree.structure(kept) == jax.tree.structure(a)
            close(np.to_dense(kept), np.to_dense(a))


def test_a_program_does_not_grow_with_the_filters():
    def lines(count, make):
        def solve(kernels, b):
            a = make(kernels)
            return np.linalg.solve(a.T @ a + L.eye(b.size), b)

        given = np.ones((count, 3, 3)), np.ones(count * 64)
        return len(jax.jit(solve).lower(*given).as_text().splitlines())

    def bank(kernels):
        return L.filter_bank(kernels[None], (8, 8), "wrap")

    def stack(kernels):
        return np.hstack([L.convolve(kernel, (8, 8), "wrap") for kernel in kernels])

    assert lines(9, bank) == lines(64, bank)
    assert lines(64, stack) - lines(9, stack) < 10 * 55  # the user's own slices of the kernels


def test_a_long_stack_of_unlike_kernels(rng):
    kernels = [draw(rng, (1 + i % 3, 1 + i % 4)) for i in range(10)]
    for mode in "wrap", "same":
        a, dense = (
            np.hstack([(i + 1) * x.convolve(k, (3, 4), mode) for i, k in enumerate(kernels)])
            for x in (LAZY, DENSE)
        )
        assert_is(a, dense)


def test_functions_that_form_no_matrix(rng):
    kernel, mask = draw(rng, (3, 3), is_complex=True), draw(rng, (5, 6))
    a, dense = (x.diag(mask) @ x.convolve(kernel, (5, 6), "same") for x in (LAZY, DENSE))
    for f in (
        lambda a: a.sum(axis=1),
        lambda a: np.mean(a, 0, keepdims=True),
        np.sum,
        lambda a: a[::2],
        lambda a: a[numpy.array([4, 4, -1]), 3:],
        lambda a: a[:, 7],
        lambda a: a[2, 3],
        lambda a: np.real(a.conj().T @ a),
        lambda a: np.diagonal(np.imag(a)),
        np.linalg.norm,
    ):
        close(np.to_dense(f(a)), f(dense))
    assert all(isinstance(x, np.LinearMap) for x in (a[::2], np.real(a)))


def test_a_row_of_a_map_with_no_adjoint():
    a = L.aslinear(scipy.sparse.linalg.LinearOperator((3, 3), numpy.cumsum, dtype="float32"))
    with np.options(densify="allow"):
        close([a.sum(0), a.sum(1), a[1]], [[3, 2, 1], [1, 2, 3], [1, 1, 0]])


NORMED = {
    "symbol": lambda L, k: L.convolve(k, (5, 6), "wrap"),
    "bank": lambda L, k: L.filter_bank(k[None], (20,), "wrap"),
    "differences": lambda L, k: k[0, 0] * L.diff((5, 6), pad=True),
    "no structure": lambda L, k: L.select((5, 6), numpy.s_[1:]) @ L.convolve(k, (5, 6), "reflect"),
    "thin": lambda L, k: L.convolve(k[0], (4,), "full"),
}


@pytest.mark.parametrize("name", NORMED)
def test_the_spectral_norm(name, rng):
    kernel = draw(rng, (3, 3))
    ours, dense = (
        jax.jit(jax.value_and_grad(lambda k, x=x: np.linalg.norm(NORMED[name](x, k), 2)))
        for x in (LAZY, DENSE)
    )
    jax.tree.map(close, ours(kernel), dense(kernel))
    close(ours(1e20 * kernel)[0] / 1e20, dense(kernel)[0])


def test_the_norm_of_a_large_map():
    close(np.linalg.norm(L.diff((400, 400)), 2), 8**0.5)


@pytest.mark.extra("pylops")
def test_pylops(rng):
    import pylops

    derivative = pylops.FirstDerivative((4, 5), axis=1, dtype="float32")
    a = L.aslinear(derivative)
    assert (a.input_shape, a.output_shape) == ((4, 5), (4, 5))
    x, dense = draw(rng, (4, 5)), derivative.todense()
    close(jax.jit(np.matmul)(a.T, x).ravel(), dense.T @ x.ravel())
    expected = numpy.linalg.solve(dense.T @ dense + numpy.eye(20), x.ravel())
    close(np.linalg.solve(a.T @ a + L.eye(20), x).ravel(), expected)
    with pytest.raises(TypeError, match="linear only over the real"):
        L.aslinear(pylops.Real(4))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: L.select(4, numpy.array([4])), IndexError, r"select.*4 is out of range.*clip"),
        (lambda: L.select((2, 3), (0, -4)), IndexError, r"-4 is out of range for axis 1"),
        (lambda: L.select((2, 3), numpy.ones((3, 2), bool)), IndexError, r"select.*3"),
        (lambda: jax.jit(lambda i: L.select(4, i))(np.arange(2)), TypeError, r"traced.*lazy.diag"),
        (lambda: L.diag(np.ones(3), (3, 4)), ValueError, r"diag.*\(3,\).*\(3, 4\)"),
        (lambda: L.filter_bank(np.ones((2, 3, 3)), (4, 5)), ValueError, r"\(2, 3, 3\).*\(4, 5\)"),
        (lambda: L.diff(4, wrap=True, pad=True), ValueError, "not both"),
        (lambda: L.eye((8, 8)), TypeError, r"np.lazy.eye.*math.prod"),
        (lambda: np.LinearMap(numpy.fft.fft, 4), TypeError, "NumPy.*LinearOperator"),
        (lambda: np.linalg.lstsq(L.diff(9, 0), np.ones(8)), np.DensifyError, "use lsmr"),
        (lambda: np.linalg.svdvals(L.diff(90_000, 0)), np.DensifyError, "use svds"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
