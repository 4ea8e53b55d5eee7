"""A parallel-beam projection matrix, for the CT example and the sparse benchmark."""

import numpy
import scipy.sparse


def projection_matrix(size: int, views: int) -> scipy.sparse.csr_array:
    """Each pixel of a square image falls on its two nearest detector cells in each view."""
    cells = int(numpy.ceil(size * numpy.sqrt(2))) + 2
    y, x = numpy.indices((size, size)).reshape(2, 1, -1) - (size - 1) / 2
    angles = numpy.linspace(0, numpy.pi, views, endpoint=False)[:, None]
    position = x * numpy.cos(angles) + y * numpy.sin(angles) + (cells - 1) / 2
    cell = numpy.floor(position).astype(numpy.int32)
    share = (position - cell).astype(numpy.float32)
    rows = cell + cells * numpy.arange(views, dtype=numpy.int32)[:, None]
    pixels = numpy.broadcast_to(numpy.arange(size * size, dtype=numpy.int32), rows.shape)
    coords = numpy.ravel([rows, rows + 1]), numpy.ravel([pixels, pixels])
    return scipy.sparse.csr_array(
        (numpy.ravel([1 - share, share]), coords), shape=(views * cells, size * size)
    )
