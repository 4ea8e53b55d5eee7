"""The benchmark matrices, each with about a requested number of entries."""

import numpy
import pyamg.gallery
import scipy.sparse

from docs.examples.projection import projection_matrix


def stencil_2d(entries):
    return pyamg.gallery.poisson((round((entries / 5) ** 0.5),) * 2)


def stencil_3d(entries):
    return pyamg.gallery.poisson((round((entries / 7) ** (1 / 3)),) * 3)


def elements(entries):
    return pyamg.gallery.linear_elasticity((round((entries / 36) ** 0.5),) * 2)[0]


def elements_shuffled(entries):
    matrix = scipy.sparse.csr_array(elements(entries))
    order = numpy.random.default_rng(0).permutation(matrix.shape[0])
    return matrix[order][:, order]


def tomography(entries):
    size = round((entries * 1.05) ** (1 / 3))
    return projection_matrix(size, size // 2)


def _random_columns(rows, count, rng):
    columns = rng.integers(count, size=rows.size)
    return scipy.sparse.coo_array((rng.random(rows.size), (rows, columns)), shape=(count, count))


def uniform(entries):
    rng = numpy.random.default_rng(0)
    return _random_columns(rng.integers(entries // 10, size=entries), entries // 10, rng)


def power_law(entries):
    rng, count = numpy.random.default_rng(0), entries // 10
    weights = rng.permutation(numpy.arange(1, count + 1) ** -0.8)
    lengths = rng.multinomial(entries, weights / weights.sum())
    return _random_columns(numpy.repeat(numpy.arange(count), lengths), count, rng)


KINDS = [stencil_2d, stencil_3d, elements, elements_shuffled, tomography, uniform, power_law]


def build(kind, entries, dtype):
    """A canonical CSR matrix with 32-bit indices, which is SciPy at its fastest."""
    matrix = scipy.sparse.csr_array(kind(entries)).astype(dtype)
    matrix.sum_duplicates()
    indices, pointers = matrix.indices.astype("int32"), matrix.indptr.astype("int32")
    return scipy.sparse.csr_array((matrix.data, indices, pointers), shape=matrix.shape)
