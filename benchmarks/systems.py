"""The sparse systems on which direct solvers are raced. Each function gives a SciPy CSR array."""

import numpy
import pyamg
import scipy.sparse
import scipy.spatial
import skfem
from skfem.helpers import ddot, div, grad
from skfem.models.elasticity import linear_elasticity


def _canonical(matrix):
    matrix = scipy.sparse.csr_array(matrix)
    matrix.sum_duplicates()
    return matrix


def poisson(*shape):
    return _canonical(pyamg.gallery.poisson(shape))


def _unstructured(side, dimensions):
    """Delaunay's simplices on a grid whose inner points are moved at random, in no order."""
    rng = numpy.random.default_rng(0)
    points = numpy.indices((side,) * dimensions).reshape(dimensions, -1).T / (side - 1)
    is_inner = (points > 0) & (points < 1)
    points = rng.permutation(points + is_inner * rng.uniform(-0.3, 0.3, points.shape) / side)
    cells = scipy.spatial.Delaunay(points).simplices
    volumes = abs(numpy.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]))
    kind = skfem.MeshTri if dimensions == 2 else skfem.MeshTet
    return kind(points.T.copy(), cells[volumes > 1e-12].T.copy())


def elasticity(side, dimensions):
    """Linear elements, clamped on one face."""
    element = skfem.ElementTriP1() if dimensions == 2 else skfem.ElementTetP1()
    basis = skfem.Basis(_unstructured(side, dimensions), skfem.ElementVector(element))
    free = numpy.flatnonzero(basis.doflocs[0] > 0)
    return _canonical(linear_elasticity().assemble(basis)[free][:, free])


def stokes(side):
    """Taylor and Hood's elements in a channel with an open end: a saddle point."""
    velocity = skfem.Basis(_unstructured(side, 2), skfem.ElementVector(skfem.ElementTriP2()))
    pressure = velocity.with_element(skfem.ElementTriP1())
    viscous = skfem.BilinearForm(lambda u, v, _: ddot(grad(u), grad(v))).assemble(velocity)
    ties = skfem.BilinearForm(lambda u, q, _: div(u) * q).assemble(velocity, pressure)
    x, y = velocity.doflocs
    free = numpy.flatnonzero((x > 0) & (y > 0) & (y < 1))
    ties = ties[:, free]
    return _canonical(scipy.sparse.block_array([[viscous[free][:, free], ties.T], [ties, None]]))


def convection(*shape):
    """Central differences with a drift along each axis."""
    matrix = poisson(*shape)
    return _canonical(matrix + 0.7 * (scipy.sparse.triu(matrix) - scipy.sparse.tril(matrix)))


def helmholtz(*shape):
    """Twelve points to a wavelength, with a little absorption."""
    matrix = poisson(*shape)
    return _canonical(matrix - (0.27 + 0.01j) * scipy.sparse.eye_array(matrix.shape[0]))


def matern(*shape):
    """The precision of a Matérn field, which is the square of a shifted Laplacian."""
    root = poisson(*shape) + 0.05 * scipy.sparse.eye_array(numpy.prod(shape))
    return _canonical(root @ root)


def band(size, width):
    offsets = range(-width, width + 1)
    values = [2.0 * width if k == 0 else numpy.cos(k + 0.5) for k in offsets]
    return _canonical(scipy.sparse.diags_array(values, offsets=offsets, shape=(size, size)))


def random_tree(size):
    """A shifted graph Laplacian, whose factors have no fill at all."""
    nodes = numpy.arange(1, size)
    parents = numpy.random.default_rng(0).integers(nodes)
    edges = scipy.sparse.coo_array((-numpy.ones(size - 1), (nodes, parents)), (size, size))
    edges = edges + edges.T
    return _canonical(edges + scipy.sparse.diags_array(1 - edges.sum(1)))


SYSTEMS = {
    "Poisson, 10²": lambda: poisson(10, 10),
    "Poisson, 32²": lambda: poisson(32, 32),
    "Poisson, 100²": lambda: poisson(100, 100),
    "Poisson, 500²": lambda: poisson(500, 500),
    "Poisson, 30³": lambda: poisson(30, 30, 30),
    "Matérn, 150²": lambda: matern(150, 150),
    "elasticity, 2-D": lambda: elasticity(150, 2),
    "elasticity, 3-D": lambda: elasticity(18, 3),
    "Stokes": lambda: stokes(56),
    "convection, 250²": lambda: convection(250, 250),
    "convection, 24³": lambda: convection(24, 24, 24),
    "Helmholtz, 200²": lambda: helmholtz(200, 200),
    "band of 7": lambda: band(100_000, 3),
}
