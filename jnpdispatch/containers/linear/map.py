"""The ``LinearMap`` type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import _varying, extend
from jnpdispatch.extend import namespace as np

from . import function, linearity, storing
from .banks import with_banks
from .entries import Indices
from .expression import expression
from .parts import Conjugated, Part, check_unbatched, within_limits
from .simplify import simplified
from .spaces import Shape, Space, Vector, has_blocks, is_shape, result_space

_WHO = "np.LinearMap"
Result = TypeVar("Result")

_IN_SCIPY = "of jnpdispatch.scipy.sparse.linalg"
_ALTERNATIVES = {
    name: advice
    for names, advice in [
        ("linalg.lstsq linalg.pinv", f"lsmr {_IN_SCIPY}"),
        ("linalg.eigh linalg.eigvalsh", f"eigsh {_IN_SCIPY}"),
        ("linalg.eig linalg.eigvals", f"eigs {_IN_SCIPY}"),
        ("linalg.svd linalg.svdvals linalg.cond linalg.matrix_rank", f"svds {_IN_SCIPY}"),
        ("linalg.norm linalg.matrix_norm", "np.linalg.norm(A, 2)"),
        ("linalg.cholesky linalg.qr", "np.lazy.inv(A)"),
        ("linalg.slogdet linalg.det", "the same call on np.sparse.asarray(A)"),
        ("multiply divide", "a product with np.lazy.diag(d)"),
    ]
    for name in names.split()
}


class Outline(NamedTuple):
    """A map's static data. ``assume_a`` is None, ``"her"`` or ``"pos"``."""

    outputs: Space
    inputs: Space
    dtype: jnp.dtype
    assume_a: str | None = None


def inexact(*dtypes: DTypeLike) -> jnp.dtype:
    return jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes), 1.0)


class LinearMap(extend.Operators):
    """A matrix that is known by its products.

    Sums, multiples, products, stacks and ``np.kron`` of maps are maps, and every solver takes one.
    :func:`jnpdispatch.lazy.aslinear` makes a map of any other matrix.

    Args:
      f: a linear function, written for JAX. The floating-point and the traced arrays that it
        closes over become the map's leaves.
      like: the shape of its operand, which may be nested, or an example of one. An example also
        gives the dtype that ``f`` computes in, and the names of blocks.
      adjoint: the product with the conjugate transpose. By default, JAX derives it.

    Raises:
      TypeError: if ``f`` is not callable, or JAX cannot trace it.
      ValueError: if ``f`` is seen not to be linear, or ``adjoint`` not to be its adjoint.

    Examples:
      >>> D = np.LinearMap(lambda u: np.diff(u, axis=0), (3, 2))
      >>> D.T @ D
      LinearMap(float32[6,6], (3, 2) -> (3, 2): function.T @ function)
      >>> D.shape, D.input_shape, D.output_shape
      ((4, 6), (3, 2), (2, 2))
      >>> print((D.T @ D) @ np.arange(6.0).reshape(3, 2))
      [[-2. -2.]
       [ 0.  0.]
       [ 2.  2.]]
    """

    __module__ = "jnpdispatch"
    __slots__ = ("_outline", "_part")
    _outline: Outline
    _part: Part

    def __init__(
        self,
        f: Callable[[Vector], Vector],
        like: Shape | int | Vector,
        adjoint: Callable[[Vector], Vector] | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(
                f"{_WHO} takes a function, not a {type(f).__name__}. For a matrix, use "
                "np.lazy.aslinear."
            )
        try:
            traced = of_function(f, like, adjoint, _WHO)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                f"{_WHO}: the function hands its operand to NumPy, so JAX cannot trace it. Write "
                "it with jnpdispatch, or pass scipy.sparse.linalg.LinearOperator(shape, matvec, "
                "rmatvec) to np.lazy.aslinear."
            ) from error
        assert isinstance(traced._part, function.Function)
        self._outline, self._part = traced._outline, linearity.checked(traced._part, _WHO)

    @staticmethod
    def _new(part: Part, outline: Outline) -> LinearMap:
        new = object.__new__(LinearMap)
        new._outline, new._part = outline, part
        return new

    def _restore(self, outline: Outline, children: Sequence[Part]) -> None:
        self._outline, (self._part,) = outline, children

    def _with(self, **changes: object) -> LinearMap:
        return self._new(self._part, self._outline._replace(**changes))  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of elements in a result and in an operand."""
        check_unbatched(self._part, most=1)
        return self._part.shape

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the matrix, which is floating-point or complex."""
        return self._outline.dtype

    @property
    def input_shape(self) -> Shape:
        """The shape of an operand: flat, an image's, or nested."""
        return self._outline.inputs.shape

    @property
    def output_shape(self) -> Shape:
        """The shape of the product with such an operand."""
        return self._outline.outputs.shape

    @property
    def T(self) -> LinearMap:
        """The transpose, whose input and output shapes are swapped."""
        check_unbatched(self._part, most=1)
        outputs, inputs, *rest = self._outline
        return self._new(self._part.transposed(), Outline(inputs, outputs, *rest))  # type: ignore[arg-type]

    @property
    def H(self) -> LinearMap:
        """The conjugate transpose."""
        return self.T._conjugated()

    def _conjugated(self) -> LinearMap:
        if not jnp.issubdtype(self.dtype, jnp.complexfloating):
            return self
        part = within_limits(Conjugated(self.shape, self._part), "np.conjugate")
        return self._new(part, self._outline)

    def _simplified(self) -> Part:
        return simplified(self._part, precision=jnp.finfo(extend.accumulator(self.dtype)).dtype)

    def _times(self, x: jax.Array) -> jax.Array:
        """The product with a flat vector or with columns, for code that is being traced."""
        check_unbatched(self._part)
        dtype = jnp.result_type(self.dtype, x)
        return with_banks(self._part).times(_varying.like(x, self).astype(dtype)).astype(dtype)

    def _product(self, x: Vector, who: str) -> Vector:
        """The product with an operand in any shape, as one compiled call."""
        outputs, inputs, *_ = self._outline
        if space := result_space(inputs, outputs, x, who):
            return space.shaped(compiled(LinearMap._times, self, inputs.flat(x, who)), x)
        if has_blocks(x) or np.ndim(x) != 2 or np.shape(x)[0] != inputs.size:
            raise TypeError(
                f"{who}: {self!r} takes the shape {inputs}, or {inputs.size} elements as a vector "
                f"or as columns, and not the shape {np.shape(x)}. For a batch, use jax.vmap."
            )
        return compiled(LinearMap._times, self, jnp.asarray(extend.convert(x, jax.Array, who)))

    def __call__(self, x: Vector) -> Vector:
        """The same as ``self @ x``."""
        return np.matmul(self, x)

    def matvec(self, x: Vector) -> Vector:
        """Multiply by the map, as SciPy's own solvers expect of an operator.

        Args:
          x: a vector, or columns.

        Returns:
          ``A @ x``, which for a NumPy vector is a NumPy array too.
        """
        y = np.matmul(self, x)
        return (
            numpy.array(np.to_dense(y)).ravel()
            if isinstance(x, numpy.ndarray) and x.ndim == 1
            else y
        )

    def rmatvec(self, x: Vector) -> Vector:
        """Multiply by the conjugate transpose, as SciPy's own solvers expect of an operator.

        Args:
          x: a vector, or columns.

        Returns:
          ``A.H @ x``, which for a NumPy vector is a NumPy array too.
        """
        return self.H.matvec(x)

    @property
    def __array_namespace__(self) -> NoReturn:  # type: ignore[override]
        """With one, SciPy would use ``@`` in place of ``matvec``, and write to the result."""
        raise AttributeError("__array_namespace__")

    def __reduce__(self) -> tuple[object, ...]:
        return _from_state, (_to_state(self),)

    def __copy__(self) -> LinearMap:
        return self._with()

    def __deepcopy__(self, _: object) -> LinearMap:
        return self._with()  # nothing in it can change

    def __repr__(self) -> str:
        outputs, inputs, dtype, _ = self._outline
        shapes = (
            "" if inputs.is_flat and outputs.is_flat else f", {inputs.shape} -> {outputs.shape}"
        )
        return f"LinearMap({dtype}[{outputs.size},{inputs.size}]{shapes}: {expression(self._part)})"


def _unflattened(static: tuple[Callable[..., Result], object], *leaves: jax.Array) -> Result:
    f, structure = static
    return f(*jax.tree.unflatten(structure, leaves))  # type: ignore[arg-type]


def compiled(f: Callable[..., Result], *trees: object) -> Result:
    """``f(*trees)`` as one program, from the bounded cache. ``f`` is part of the key."""
    leaves, structure = jax.tree.flatten(trees)
    held = sum(getattr(x, "nbytes", 0) for x in leaves)  # a pattern is about as large as its values
    return extend.run_compiled(_unflattened, (f, structure), *leaves, weight=held)  # type: ignore[no-any-return]


def of_function(
    f: Callable[[Vector], Vector],
    like: Shape | int | Vector,
    adjoint: Callable[[Vector], Vector] | None,
    who: str,
    is_opaque: bool = False,
) -> LinearMap:
    """The map of a function that is taken to be linear."""
    if is_shape(like):
        inputs, dtype = Space.of_shape(like, who), inexact(float)
    else:
        inputs, dtype = Space.of(like), inexact(*map(np.result_type, jax.tree.leaves(like)))
    found: list[Space] = []

    def forward(x: jax.Array) -> jax.Array:
        y = f(inputs.shaped(x))
        found.append(Space.of(y))
        if not found[-1].shapes:
            raise TypeError(f"{who}: the function must return an array or a BlockArray, not {y!r}.")
        return found[-1].flat(y, who)

    def backward(y: jax.Array) -> jax.Array:
        assert adjoint is not None
        x = adjoint(found[-1].shaped(y))
        if not inputs.holds(x, who):
            raise ValueError(
                f"{who}: the adjoint gives the shape {Space.of(x)}, and f takes {inputs}."
            )
        return inputs.flat(x, who)

    part = function.trace(
        forward, None if adjoint is None else backward, inputs.size, dtype, is_opaque
    )
    return LinearMap._new(part, Outline(found[-1], inputs, part.dtype))


def _dense(a: LinearMap) -> jax.Array:
    check_unbatched(a._part)
    return a._part.dense(a.dtype).astype(a.dtype)


def _to_coo(a: LinearMap) -> tuple[jax.Array, tuple[Indices, Indices], tuple[int, int]]:
    check_unbatched(a._part)
    if (found := a._part.entries(extend.accumulator(a.dtype))) is None:
        return NotImplemented  # type: ignore[no-any-return]
    return found.values.astype(a.dtype), (found.rows, found.columns), a.shape


def _to_state(a: LinearMap) -> storing.State:
    check_unbatched(a._part)
    outputs, inputs, dtype, assume_a = a._outline
    return {
        "part": storing.of_part(a._part),
        "outputs": storing.of_space(outputs),
        "inputs": storing.of_space(inputs),
        "dtype": dtype.name,
        "assume_a": assume_a,
    }


def _from_state(state: storing.State) -> LinearMap:
    """Pickles name this function."""
    outputs, inputs = storing.to_space(state["outputs"]), storing.to_space(state["inputs"])
    dtype = inexact(jnp.dtype(state["dtype"]))
    part = storing.to_part(state["part"])
    if part.shape != (outputs.size, inputs.size) or state["assume_a"] not in (None, "her", "pos"):
        raise ValueError("its shapes or its assume_a do not fit its matrix")
    return LinearMap._new(part, Outline(outputs, inputs, dtype, state["assume_a"]))


def _from_file(state: storing.State) -> LinearMap:
    found = _from_state(state)
    storing.check_sizes(found._part, found.dtype)
    return found


extend.pytree(LinearMap, flatten=lambda a: ((a._part,), a._outline), restore=LinearMap._restore)
# A map holds matrices of every other type, and takes a BlockArray as one vector.
extend.container(
    LinearMap,
    layer="collection",
    outranks=[extend.ANY],
    materialize=lambda a: compiled(_dense, a),
    to_coo=_to_coo,
    warns=True,
    alternatives=_ALTERNATIVES,
)
extend.serializable(
    LinearMap,
    "LinearMap",
    to_state=_to_state,
    from_state=_from_file,
    errors=(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)
